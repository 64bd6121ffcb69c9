"""A run's folder: its settings, its resumable state, its log, its model and its snapshots."""

import json
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from sudoku_interp.errors import InputError
from sudoku_interp.model.scoring import Scores
from sudoku_interp.registry import MissingPluginError
from sudoku_interp.storage import files
from sudoku_interp.storage.checkpoints import MODEL_FILE, read_checkpoint
from sudoku_interp.tasks.conditions import STRICT_SETS
from sudoku_interp.training.recipes import Recipe
from sudoku_interp.training.settings import Settings
from sudoku_interp.training.trainer import Trainer


class RunFolder:
    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.settings_file = self.path / "run.json"
        self.state_file = self.path / "state.safetensors"
        self.model_file = self.path / MODEL_FILE
        self.log_file = self.path / "metrics.jsonl"

    def claimed(self) -> AbstractContextManager[None]:
        return files.claim_folder(self.settings_file, "run")

    def read_settings(self) -> Settings | None:
        if not self.settings_file.exists():
            return None
        stored = files.read_json(self.settings_file, "run")
        try:
            return Settings.from_dict(stored)
        except MissingPluginError as error:
            raise MissingPluginError(f"{self.settings_file} needs a plug-in: {error}") from None
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.settings_file} is damaged ({error!r}).") from None

    def write_settings(self, settings: Settings) -> None:
        files.write_json(self.settings_file, "run", asdict(settings))

    def finished_at(self) -> int | None:
        """The number of updates of the folder's model, if that is a final, scored one."""
        if not self.model_file.exists():
            return None
        provenance = read_checkpoint(self.model_file, header_only=True).provenance
        return provenance.updates if provenance and provenance.scores else None

    def require_own_files(self, settings: Settings) -> None:
        """Refuse a model or a state that some other run, or an edit, has put in the folder."""
        if self.model_file.exists():
            source = read_checkpoint(self.model_file, header_only=True).provenance
            own = settings.condition, settings.recipe, settings.seed, settings.beginning
            if (
                not source
                or (source.condition, Recipe(**source.recipe), source.seed, source.edits) != own
                or source.data_seed != settings.data_seed
            ):
                raise InputError(
                    f"{self.model_file} is {source or 'an untrained model'}, and not this run's "
                    "own model. Move it elsewhere, and the run goes on from its state."
                )
        if not self.state_file.exists():
            return
        header, _ = files.read_arrays(self.state_file, "run-state", header_only=True)
        if "settings" in header:
            stored = replace(Settings.from_dict(header["settings"]), steps=settings.steps)
            is_ours = not stored.differences(settings)
        else:
            is_ours = self._state_matches_model(header["done"])
        if not is_ours:
            raise InputError(f"{self.state_file} belongs to another run. Put this run's own back.")

    def _state_matches_model(self, done: int) -> bool:
        """A version 1 state names no run, but has the weights of the model saved just after it."""
        model = read_checkpoint(self.model_file) if self.model_file.exists() else None
        if not model or (model.provenance and model.provenance.updates < done):
            return True  # A kill came between the two saves.
        _, state = files.read_arrays(self.state_file, "run-state")
        return all(
            np.array_equal(state.get(f"model/{name}", ()), w) for name, w in model.weights.items()
        )

    def curve(self) -> dict[str, list[float | None]]:
        """Return at each validation the update, the summed loss, and each set's accuracy.

        That is of final answers for the strict sets, and of whole sequences for the others.
        """
        log = files.read_arrays(self.state_file, "run-state", header_only=True)[0]["log"]
        curve = {
            "update": [entry["update"] for entry in log],
            "loss": [round(sum(entry["loss"].values()), 4) for entry in log],
        }
        for name in log[-1]["validation"]:
            measure = "final_answer" if name in STRICT_SETS else "whole_sequence"
            scores = (entry["validation"].get(name) for entry in log)
            curve[name] = [score and round(score[measure], 4) for score in scores]
        return curve

    def stints(self) -> list[dict[str, Any]]:
        """Return the device, updates and seconds of each process that has trained here."""
        if not self.state_file.exists():
            return []
        return files.read_arrays(self.state_file, "run-state", header_only=True)[0].get(
            "stints", []
        )

    def snapshot_file(self, update: int) -> Path:
        return self.path / "snapshots" / f"update-{update:06d}.safetensors"

    def restore(self, trainer: Trainer) -> None:
        if self.state_file.exists():
            header, arrays = files.read_arrays(self.state_file, "run-state")
            try:
                trainer.restore(header, arrays)
            except (KeyError, ValueError, RuntimeError) as error:
                raise InputError(f"{self.state_file} does not fit this run ({error}).") from None
        elif self.model_file.exists():
            raise InputError(
                f"{self.path} has a model but no {self.state_file.name} to resume from."
            )

    def save(self, trainer: Trainer, scores: Scores | None = None) -> None:
        """The state goes first: the other files are copies of parts of it."""
        trainer.model.require_finite(f"after update {trainer.done}, the model")
        files.write_arrays(self.state_file, "run-state", *trainer.state())
        lines = "".join(json.dumps(entry) + "\n" for entry in trainer.log)
        files.write_bytes(self.log_file, lines.encode())
        trainer.described(scores).save(self.model_file, overwrite=True)
