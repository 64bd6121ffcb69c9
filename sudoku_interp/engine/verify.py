"""`verify`: check the fast paths on a user's own model."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sudoku_interp.engine.runner import Run
from sudoku_interp.engine.sites import DEFAULT_KINDS, make_sites
from sudoku_interp.errors import InputError
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.generation import generate
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.kv_cache import KeyValueCache
from sudoku_interp.model.measuring import measuring
from sudoku_interp.model.record import allow_unseen_formats
from sudoku_interp.model.shared_grid import Text, read_texts
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.generate import hidden_singles
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.vocabulary import EOS, FIRST_WORD, PAD


def verify(model: HookedSudokuTransformer) -> None:
    """Raise InputError unless training, generation and patching equal a plain forward pass.

    Use it after you have changed a model's code or written a position scheme. It runs four
    problems in eval mode. It also catches a model that is random there, or that lets a token see a
    later one, since such a model would read the answers that it is trained on.
    """
    problems = hidden_singles(4)
    with measuring(model, "verify"), allow_unseen_formats():
        tokens = model.to_tokens(problems)
        plain = model(tokens)
        drawn = model.drawn_ids(tokens)
        ids = [] if drawn is None else [drawn]
        _require_equal("a second plain pass", model(tokens), plain)
        for length in range(N_CELLS + problems.format.position("question") + 1, tokens.shape[1], 5):
            hidden = F.pad(tokens[:, :length], (0, tokens.shape[1] - length), value=PAD)
            _require_equal(
                "a pass without the later words", model(hidden, *ids)[:, :length], plain[:, :length]
            )
        _check_training(model, problems)
        _check_generation(model, problems, plain, ids)
        _check_patching(model, Pairs(problems.rotate(1), problems, 2))


def _require_equal(what: str, found: Tensor, plain: Tensor) -> None:
    tolerance = max(1e-3, 16 * torch.finfo(plain.dtype).eps) * (1 + float(plain.abs().max()))
    if not (difference := float((found - plain).abs().max())) <= tolerance:
        raise InputError(f"{what} differs from a plain forward pass, by up to {difference:.3g}.")


def _check_training(model: HookedSudokuTransformer, problems: Problems) -> None:
    """Two texts share each grid, as they do in training. The gradients must agree too."""
    each = [model.to_tokens(some) for some in (problems, problems.as_naked_singles())]
    texts = [
        Text(
            x[:, N_CELLS:-1],
            model.position_ids(x)[:, :-1],
            torch.arange(11, x.shape[1] - N_CELLS - 1, device=x.device),
        )
        for x in each
    ]
    weights = [w for w in model.parameters() if w.requires_grad and not w.is_inference()]
    found = []
    with torch.enable_grad():
        plain = [model(x)[:, N_CELLS + text.read] for x, text in zip(each, texts, strict=True)]
        for logits in (read_texts(model, each[0][:, :N_CELLS], texts), plain):
            joined = torch.cat(list(logits), dim=1)
            loss = joined.float().logsumexp(dim=-1).mean()
            gradients = (
                torch.autograd.grad(loss, weights, materialize_grads=True) if weights else ()
            )
            found.append([joined.detach(), *gradients])
    for what, ours, theirs in zip(["pass", *["gradient"] * len(weights)], *found, strict=True):
        _require_equal(f"training's {what}", ours, theirs)


def _check_generation(
    model: HookedSudokuTransformer, problems: Problems, plain: Tensor, drawn: list[Tensor]
) -> None:
    tokens = model.to_tokens(problems)
    if not what_is_changed(model):
        ids = model.position_ids(tokens)
        cache = KeyValueCache(model, tokens[:, :N_CELLS])
        for end in range(problems.format.position("question"), ids.shape[1] + 1):
            new = slice(N_CELLS + cache.words_read, N_CELLS + end)
            logits = cache.extend(tokens[:, N_CELLS : new.stop], ids[:, :end])
            _require_equal("generation's key-value cache", logits, plain[:, new])
    reply = torch.as_tensor(generate(model, problems), device=model.device)
    logits = model(torch.cat([tokens[:, :N_CELLS], reply], dim=1), *drawn)[:, N_CELLS:-1]
    written = np.flatnonzero(problems.format.written(model.cfg.question_supplied)[1:]).tolist()
    is_open = ((reply == EOS).cumsum(dim=1) == 0)[:, written]
    chosen = logits.take_along_dim(reply[:, 1:, None], dim=2)[:, written, 0]
    best = logits[:, written, FIRST_WORD:].amax(dim=-1)
    _require_equal("the word that generation chose", chosen[is_open], best[is_open])


def _check_patching(model: HookedSudokuTransformer, pairs: Pairs) -> None:
    sites = make_sites(model, ["cells", "candidate", "readout"], DEFAULT_KINDS)
    sites = [site for site in sites if not site.head]
    run = Run(model, pairs, {site.hook for site in sites})
    edits = run.patches(sites)[0]
    whole = run.at_read(model(model.to_tokens(pairs.recipient)))
    _require_equal("a pass that stops at the read-out", run.logits, whole)
    for site, logits in zip(
        sites, torch.cat(list(run.rerun([[edits[s]] for s in sites]))), strict=True
    ):
        _require_equal(f"patching {site}", logits, run.at_read(run.forward([edits[site]])[0]))
