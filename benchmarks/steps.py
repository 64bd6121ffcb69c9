"""One training update, and greedy generation, against plain loops."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from sweeps import load
from timing import Row, Size, Timed, require_close, timed
from torch import Tensor

import sudoku_interp as si
from sudoku_interp.model.generation import generate
from sudoku_interp.training.loss import task_losses
from sudoku_interp.training.settings import Settings, best_precision
from sudoku_interp.training.trainer import Trainer


def plain_loss(plain: torch.nn.Module, trainer: Trainer, update: int) -> Tensor:
    losses = []
    for data in trainer.data.values():
        grid, text = data.batch(update)
        logits = plain(torch.cat([grid, text[:, :-1]], dim=1))[:, 36 + data.read]
        losses.append(F.cross_entropy(logits.float().mT, text[:, data.read + 1]))
    return torch.stack(losses).sum()


@torch.no_grad()
def _difference_in_loss(trainer: Trainer) -> float:
    still = si.HookedSudokuTransformer(replace(trainer.model.cfg, dropout=0.0))
    still.load_state_dict(trainer.model.state_dict())
    ours = task_losses(still, list(trainer.batches().values())).sum()
    return require_close("training", ours, plain_loss(still.to_torch(), trainer, 0), 1e-4)


def _timed_updates(update: Callable[[], None], device: torch.device, size: Size) -> Timed:
    """A GPU works ahead of Python, so it is timed on runs of updates. The first run compiles."""
    count, repeats = (30, 4) if device.type == "cuda" else (1, 3 if size == "full" else 2)

    def several() -> None:
        for _ in range(count):
            update()

    run = timed(several, device, repeats)
    return replace(run, seconds=run.seconds / count)


def compare_training(device: torch.device, size: Size) -> Iterator[Row]:
    """One `paper` update. Each row gives its name, target, `shared_grids` and `compiled`."""
    rows = [("independent batches", 1.15, False, False), ("shared grids", 1.6, True, False)]
    if device.type == "cuda":
        rows = [("uncompiled", 1.15, False, False), ("compiled", 1.15, False, True)]
    recipe = replace(si.RECIPES["paper"], hidden_singles=2000, subtask_problems=2000)
    recipe = replace(recipe, batch_size=2) if size == "tiny" else recipe
    precision, condition = best_precision(device), si.CONDITIONS["digits-unpadded"]
    source = Trainer(Settings(condition, recipe, 0, precision), device)
    plain = source.model.to_torch()
    optimiser = torch.optim.Adam(plain.parameters(), recipe.adam_lr, fused=True)

    def plain_update() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = plain_loss(plain, source, 0)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    peer = _timed_updates(plain_update, device, size)
    for name, target, shared, compiled in rows:
        settings = Settings(condition, replace(recipe, shared_grids=shared), 0, precision)
        trainer = Trainer(settings, device, compiled)
        error, run = _difference_in_loss(trainer), _timed_updates(trainer.update, device, size)
        if trainer.stints()[-1]["compiled"] != compiled:
            raise SystemExit("the update could not be compiled; the warning above says why.")
        details = {
            "precision": precision,
            "seconds": {"ours": round(run.seconds, 5), "plain": round(peer.seconds, 5)},
            "peak MB": {"ours": run.megabytes, "plain": peer.megabytes},
            "difference in loss": error,
        }
        yield Row(f"training, {name}", peer.seconds / run.seconds, target, details)


@torch.no_grad()
def compare_generation(device: torch.device, size: Size) -> Iterator[Row]:
    model = load(device)
    problems = si.hidden_singles(256, si.CONDITIONS["digits-unpadded"].split.trained)
    plain = model.to_torch()

    def uncached() -> np.ndarray:
        tokens = model.to_tokens(problems)[:, : 36 + problems.format.position("candidate") + 1]
        while tokens.shape[1] < model.cfg.n_ctx:
            tokens = torch.cat([tokens, plain(tokens)[:, -1:].argmax(dim=-1)], dim=1)
        return tokens[:, 36:].cpu().numpy()

    ours, peer = timed(lambda: generate(model, problems), device, 2), timed(uncached, device)
    require_close("generation", ours.value, peer.value, 0)
    details = {
        "seconds": {"ours": round(ours.seconds, 2), "uncached": round(peer.seconds, 2)},
        "peak MB": {"ours": ours.megabytes, "uncached": peer.megabytes},
    }
    yield Row("generation, batch 256", peer.seconds / ours.seconds, 5, details)


def compare_solve(device: torch.device, size: Size) -> Iterator[Row]:
    """A plain `solve` is the peer here, so a target of 0.5x allows twice its time."""
    model = load(device)
    problems = si.hidden_singles(4 if size == "tiny" else 128)
    head = partial(si.Site, "z", 1, head=1)
    for name, intervention in (
        ("a head zeroed at the read-outs", si.Zero(head("readout"))),
        ("a head zeroed at every token", si.Zero(head("all"))),
        ("the first MLP zeroed", si.Zero(si.Site("mlp_out", 0))),
        ("a head's mean at every token", si.Mean(head("all"))),
        ("a head zeroed at each line's row peers", si.Zero(head("row_peers"))),
        # This changes every token's next layer at each line, which is over twice the matrix work.
        ("a first-layer head zeroed there", si.Zero(si.Site("z", 0, "row_peers", head=1))),
    ):
        solve = partial(model.solve, interventions=[intervention])
        plain, ours = (timed(partial(each, problems), device, 3) for each in (model.solve, solve))
        replies = solve(problems[:4])
        with model.hooks([("hook_embed", lambda value, hook: value)]):
            if replies != solve(problems[:4]):
                raise SystemExit(f"solve with {name}: the replies differ from a plain pass's.")
        details = {
            "seconds": {"ours": round(ours.seconds, 2), "plain solve": round(plain.seconds, 2)},
            "times a plain solve": round(ours.seconds / plain.seconds, 1),
            "replies changed": sum(a != b for a, b in zip(ours.value, plain.value, strict=True)),
        }
        yield Row(f"solve with {name}", plain.seconds / ours.seconds, 0.5, details)
