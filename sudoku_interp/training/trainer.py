"""The model, its optimisers, and one update at a time."""

import time
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sudoku_interp.model.devices import device_name, send
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.modes import seeded
from sudoku_interp.model.positions import SCHEMES
from sudoku_interp.model.record import experience_of
from sudoku_interp.model.scoring import Scores, mark_model, summarise, whole_sequence_accuracy
from sudoku_interp.storage.checkpoints import Provenance
from sudoku_interp.tasks.conditions import HELD_OUT, HIDDEN_SETS, USUAL_HELD_OUT, USUAL_WITHIN
from sudoku_interp.tasks.experience import Experience
from sudoku_interp.tasks.scored_sets import Sets, generated_sets, usual_sets
from sudoku_interp.tasks.splits import Split
from sudoku_interp.tasks.vocabulary import FIRST_WORD
from sudoku_interp.training.capture import Backpropagation, CapturedBackpropagation
from sudoku_interp.training.data import TaskData, training_sets
from sudoku_interp.training.loss import Batch, CompiledBackpropagation, backpropagate
from sudoku_interp.training.muon import Muon
from sudoku_interp.training.settings import Settings
from sudoku_interp.training.start import copy_weights


class Trainer:
    def __init__(self, settings: Settings, device: torch.device, compiled: bool = False) -> None:
        self.settings, recipe = settings, settings.recipe
        with seeded(settings.seed):
            self.model = HookedSudokuTransformer(settings.config()).to(device)
        for name, weight in self.model.embed.named_parameters():
            if name in ("W_E", "W_candidate"):
                weight.detach()[FIRST_WORD if name == "W_E" else 0 :] *= recipe.word_scale
        if recipe.equal_layers:
            for block in self.model.blocks[1:]:
                block.load_state_dict(self.model.blocks[0].state_dict())
        sets = training_sets(settings.condition, recipe, settings.seed_of_data)
        self.data = {task: TaskData(p, settings, device) for task, p in sets.items()}
        #: What the model will have seen. It is not known until a starting model's record is in.
        self.experience = None if settings.start else Experience.of(settings.condition)

        # The compiled loss has no plain path.
        is_unchanged = not what_is_changed(self.model)
        self._compiled = CompiledBackpropagation() if compiled and is_unchanged else None
        self._backpropagate: Backpropagation = self._compiled or backpropagate
        # A user's own scheme may read a tensor's values, which a captured graph cannot do.
        is_ours = is_unchanged and self.model.cfg.positions in SCHEMES.built_in
        if device.type == "cuda" and is_ours:
            self._backpropagate = CapturedBackpropagation(self._backpropagate)

        named = dict(self.model.named_parameters())
        self._matrices: dict[str, Tensor] = {
            name: weight
            for name, weight in named.items()
            if name.startswith("blocks") and ".W_" in name
        }
        rest = [(n, w) for n, w in named.items() if not (recipe.muon_lr and n in self._matrices)]
        embeddings = ("embed.", "positions.")
        # A stored run numbers the optimiser's state in this order.
        groups: list[dict[str, Any]] = [
            {
                "params": [p for p in rest if p[0].startswith(embeddings)],
                "share": recipe.embedding_rate,
            },
            {"params": [p for p in rest if not p[0].startswith(embeddings)]},
        ]
        self.optimisers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(groups, recipe.adam_lr, recipe.adam_betas, fused=True)
        ]
        if recipe.muon_lr:
            dtype = getattr(torch, settings.precision)
            self.optimisers.append(
                Muon(self._matrices.items(), recipe.muon_lr, recipe.muon_momentum, dtype)
            )

        self.done = 0
        #: Updates added at the full rate, while validation accuracy was too low to start the decay.
        self.extra = 0
        self.subtasks_first = 0
        if settings.condition.regime == "curriculum":
            self.subtasks_first = round(settings.planned * recipe.curriculum_share)
        self.log: list[dict[str, Any]] = []
        self._earlier_stints: list[dict[str, Any]] = []
        self._began = 0, time.monotonic()
        self._losses: dict[str, list[Tensor]] = {}

    def begin_from(self, first: HookedSudokuTransformer) -> None:
        copy_weights(first, self.model)
        own, earlier = Experience.of(self.settings.condition), experience_of(first)
        self.experience = own.joined(earlier) if earlier else own

    @property
    def held_out(self) -> Split:
        """What neither this run nor its starting model has seen, as far as that is known."""
        return self.experience.split if self.experience else Split()

    @cached_property
    def validation(self) -> Sets:
        condition, n = self.settings.condition, self.settings.recipe.validation_size
        sets = generated_sets(condition, n, pool="validation")
        if self.held_out != condition.split:
            unseen = generated_sets(replace(condition, split=self.held_out), n, pool="validation")
            for name in (HELD_OUT, USUAL_HELD_OUT):
                sets.pop(name, None)
                sets |= {name: unseen[name]} if name in unseen else {}
        return sets

    @property
    def total(self) -> int:
        return self.settings.planned + self.extra

    @property
    def decay_length(self) -> int:
        return round(self.settings.planned * self.settings.recipe.decay_share)

    def rate(self) -> float:
        """The share of the full learning rate that the next update gets."""
        rising = (self.done + 1) / max(1, min(self.settings.recipe.warmup, self.total // 4))
        return min(1.0, rising, (self.total - self.done) / max(1, self.decay_length))

    def batches(self) -> dict[str, Batch]:
        """Each task's examples for the next update."""
        batches: dict[str, Batch] = {}
        for task, data in self.data.items():
            if data.is_main and self.done < self.subtasks_first:
                continue
            grid, text = data.batch(self.done)
            own_grid = None if batches and self.settings.recipe.shared_grids else grid
            ids = self.model.positions.ids(len(text), text.shape[1] - 1, text.device)
            if most := data.most_shift:
                shifts = torch.randint(most + 1, (len(text), 1), device="cpu")
                moved = ids[:, 1:] + send(shifts, text.device)
                ids = torch.cat([ids[:, :1].expand(len(text), 1), moved], dim=1)
            batches[task] = Batch(own_grid, text, ids, data.read, data.weights)
        return batches

    def update(self) -> None:
        recipe = self.settings.recipe
        # Dropout and position labels then depend on the update's number alone, as batches do.
        seeds = np.random.SeedSequence((self.settings.seed_of_data, 2, self.done))
        for optimiser in self.optimisers:
            optimiser.zero_grad()
        with seeded(int(seeds.generate_state(1)[0]), self.model.device):
            batches, half = self.batches(), self.settings.precision == "bfloat16"
            losses = self._backpropagate(self.model, list(batches.values()), half)
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip)
        if lost := recipe.weight_decay * (recipe.muon_lr or recipe.adam_lr) * self.rate():
            for matrix in self._matrices.values():
                matrix.detach().mul_(1 - lost)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * group.get("share", 1) * self.rate()
            optimiser.step()
        self.done += 1
        for task, loss in zip(batches, losses, strict=True):
            self._losses.setdefault(task, []).append(loss)

    @property
    def validation_due(self) -> bool:
        milestones: tuple[int, ...] = (self.total, self.total - self.decay_length)
        if self.settings.recipe.curriculum_accuracy:
            milestones += (self.subtasks_first,)
        return self.done % self.settings.recipe.validate_every == 0 or self.done in milestones

    def validate(self) -> dict[str, Any]:
        """Log the mean losses and greedy accuracies, and add updates if they are too low."""
        losses = {
            task: torch.stack(values).mean().item() for task, values in sorted(self._losses.items())
        }
        if not np.isfinite(list(losses.values())).all():
            raise FloatingPointError(f"the loss is not finite at update {self.done}: {losses}.")
        self.model.eval()
        scores = {
            name: summarise(*mark_model(self.model, p)) for name, p in self.validation.items()
        }
        self.model.train()
        self._losses = {}
        if self.settings.steps is None:
            self._lengthen({name: score["whole_sequence"] for name, score in scores.items()})
        self.log.append({"update": self.done, "loss": losses, "validation": scores})
        return self.log[-1]

    def _lengthen(self, accuracy: dict[str, float]) -> None:
        recipe = self.settings.recipe
        more = min(recipe.validate_every, recipe.max_updates - self.total)
        if self.done == self.subtasks_first and 2 * self.done < recipe.max_updates:
            subtasks = min(value for name, value in accuracy.items() if name not in HIDDEN_SETS)
            if subtasks < recipe.curriculum_accuracy:
                self.subtasks_first += more
                self.extra += more
                return
        if (
            self.done == self.total - self.decay_length
            and accuracy[USUAL_WITHIN] < recipe.decay_accuracy
        ):
            self.extra += more
        if self.done == self.total and self._falls_short():
            self.extra += self.decay_length

    def _falls_short(self) -> bool:
        """Whether another decay is both needed and allowed. Held-out problems have no say."""
        recipe = self.settings.recipe
        if not recipe.goal_accuracy or self.total + self.decay_length > recipe.max_updates:
            return False
        sets = usual_sets(self.settings.condition, recipe.test_size, pool="validation")
        self.model.eval()
        trained = (problems for name, problems in sets.items() if name != USUAL_HELD_OUT)
        short = any(whole_sequence_accuracy(self.model, p) < recipe.goal_accuracy for p in trained)
        self.model.train()
        return short

    def described(self, scores: Scores | None = None) -> HookedSudokuTransformer:
        """The model, with its provenance brought up to date."""
        s = self.settings
        run = s.condition, asdict(s.recipe), s.seed, self.done, s.precision
        self.model.provenance = Provenance(
            *run, scores or {}, s.beginning, s.data_seed, self.experience
        )
        return self.model

    def stints(self) -> list[dict[str, Any]]:
        """Return where and how each process that has worked on this run did so, this one last."""
        device, (first, began) = self.model.device, self._began
        this = {
            "device": device_name(device),
            "torch": torch.__version__,
            "compiled": self._compiled is not None and not self._compiled.failed,
            "updates": self.done - first,
            "seconds": round(time.monotonic() - began, 1),
        }
        return [*self._earlier_stints, this]

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        tensors = {f"model/{name}": weight for name, weight in self.model.state_dict().items()}
        for number, optimiser in enumerate(self.optimisers):
            for index, entries in optimiser.state_dict()["state"].items():
                tensors |= {f"optimiser/{number}/{index}/{k}": v for k, v in entries.items()}
        tensors |= {f"losses/{task}": torch.stack(values) for task, values in self._losses.items()}
        header = {key: getattr(self, key) for key in ("done", "extra", "subtasks_first", "log")}
        header |= {"stints": self.stints(), "settings": asdict(self.settings)}
        header["experience"] = self.experience and asdict(self.experience)
        return header, {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def restore(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            found = {name: array for name, array in arrays.items() if name.startswith(prefix)}
            return {name.removeprefix(prefix): torch.tensor(array) for name, array in found.items()}

        self.model.load_state_dict(under("model/"))
        for number, optimiser in enumerate(self.optimisers):
            state: dict[int, dict[str, Tensor]] = {}
            for name, tensor in under(f"optimiser/{number}/").items():
                index, key = name.split("/")
                state.setdefault(int(index), {})[key] = tensor
            optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
        self._losses = {task: list(v.to(self.model.device)) for task, v in under("losses/").items()}
        self.done, self.extra, self.log = header["done"], header["extra"], header["log"]
        self.subtasks_first = header["subtasks_first"]
        if stored := header.get("experience"):
            self.experience = Experience.from_dict(stored)
        self._earlier_stints, self._began = header.get("stints", []), (self.done, time.monotonic())
