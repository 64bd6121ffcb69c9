"""One training update, and greedy generation, against plain loops."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from plain import PlainModel
from timing import Row, require_close, timed
from torch import Tensor

import sudoku_interp as si
from sudoku_interp.model.generation import generate
from sudoku_interp.training.loss import task_losses
from sudoku_interp.training.settings import Settings, best_precision
from sudoku_interp.training.trainer import Trainer


def plain_loss(plain: PlainModel, trainer: Trainer, update: int) -> Tensor:
    losses = []
    for data in trainer.data.values():
        grid, text = data.batch(update)
        logits = plain(torch.cat([grid, text[:, :-1]], dim=1))[:, 36 + data.read]
        losses.append(F.cross_entropy(logits.float().mT, text[:, data.read + 1]))
    return torch.stack(losses).sum()


def compare_training(device: torch.device, quick: bool) -> Iterator[Row]:
    precision, repeats = best_precision(device), 2 if quick else 3
    if on_gpu := device.type == "cuda":
        # The first updates compile the step and capture its graph.
        repeats = 20
    small_data = replace(si.RECIPES["paper"], hidden_singles=2000, subtask_problems=2000)
    trainers = [
        Trainer(
            Settings(
                si.CONDITIONS["digits-unpadded"],
                replace(small_data, shared_grids=shared),
                0,
                precision,
            ),
            device,
            compiled=on_gpu,
        )
        for shared in (False, True)
    ]
    errors = []
    for trainer in trainers:
        with torch.no_grad():
            still = si.HookedSudokuTransformer(replace(trainer.model.cfg, dropout=0.0))
            still.load_state_dict(trainer.model.state_dict())
            trainer.model.eval()
            ours = task_losses(trainer.model, list(trainer.batches().values())).sum()
            errors.append(
                require_close("training", ours, plain_loss(PlainModel(still), trainer, 0), 1e-4)
            )
            trainer.model.train()

    plain = PlainModel(trainers[0].model)
    optimiser = torch.optim.Adam(plain.parameters(), small_data.adam_lr, fused=True)

    def plain_update() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = plain_loss(plain, trainers[0], 0)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    peer = timed(plain_update, device, repeats)
    names = {"training, independent batches": 1.15, "training, shared grids": 1.6}
    for (name, target), trainer, error in zip(names.items(), trainers, errors, strict=True):
        run = timed(trainer.update, device, repeats)
        details = {
            "precision": precision,
            "seconds": {"ours": round(run.seconds, 4), "plain": round(peer.seconds, 4)},
            "peak MB": {"ours": run.megabytes, "plain": peer.megabytes},
            "difference in loss": error,
        }
        yield Row(name, peer.seconds / run.seconds, target, details)


@torch.no_grad()
def compare_generation(device: torch.device, quick: bool) -> Iterator[Row]:
    model = si.HookedSudokuTransformer.from_pretrained(
        "digits-unpadded", recipe="fast-1", device=device
    )
    problems, plain = (
        si.hidden_singles(256, si.CONDITIONS["digits-unpadded"].split.trained),
        PlainModel(model),
    )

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
