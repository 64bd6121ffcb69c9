"""Mechanistic interpretability for the Sudoku transformer of Nam et al. (2022).

The names here are the public interface. They load on first use, so that importing the package does
not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sudoku_interp.errors import InputError
    from sudoku_interp.interp.attention import (
        AttentionResult,
        RotatedAttention,
        attention_patterns,
        figure_2,
    )
    from sudoku_interp.interp.circuit import trace_circuit
    from sudoku_interp.interp.circuit_result import CircuitResult
    from sudoku_interp.interp.contexts import ContextResult, cross_contexts
    from sudoku_interp.interp.diagnosis.localise import localise
    from sudoku_interp.interp.diagnosis.report import Diagnosis
    from sudoku_interp.interp.evaluation import Evaluation, evaluate
    from sudoku_interp.interp.exploration import Exploration, explore
    from sudoku_interp.interp.hypotheses import HypothesisResult, weigh_hypotheses
    from sudoku_interp.interp.lens import LensResult, logit_attribution, logit_lens
    from sudoku_interp.interp.linear import ProbeResult, linear_probe
    from sudoku_interp.interp.matching import MatchResult, match_digits
    from sudoku_interp.interp.mending.repair import repair
    from sudoku_interp.interp.pairs import Pairs
    from sudoku_interp.interp.patch_result import PatchResult
    from sudoku_interp.interp.patching import patch, patch_twins, twin_difference
    from sudoku_interp.interp.path_result import PathResult
    from sudoku_interp.interp.paths import attribute_paths, patch_paths
    from sudoku_interp.interp.rotation import RotationResult, digit_rotation
    from sudoku_interp.interp.sites import Site, make_sites
    from sudoku_interp.interp.splitting import SplitResult, split_attention
    from sudoku_interp.interp.steering import force_attention, knock_out
    from sudoku_interp.interp.transfer import patch_layouts, patch_naked_into_hidden
    from sudoku_interp.interp.twins import Twins, make_twins
    from sudoku_interp.model.config import SudokuConfig
    from sudoku_interp.model.hooked import HookedSudokuTransformer
    from sudoku_interp.model.memory import memory_budget
    from sudoku_interp.storage.shipped import shipped_models
    from sudoku_interp.sudoku.grid import Grid
    from sudoku_interp.sudoku.notations import read_grids
    from sudoku_interp.sweeps.run import SweepResult, sweep
    from sudoku_interp.tasks.audit import audit_shortcuts
    from sudoku_interp.tasks.batch import Problems
    from sudoku_interp.tasks.conditions import CONDITIONS, Condition
    from sudoku_interp.tasks.generate import full_houses, hidden_singles, naked_singles
    from sudoku_interp.tasks.problems import FullHouse, HiddenSingle, NakedSingle
    from sudoku_interp.tasks.replies import Reply
    from sudoku_interp.tasks.splits import Scope, Split
    from sudoku_interp.training.recipes import RECIPES, Recipe
    from sudoku_interp.training.run import train
    from sudoku_interp.training.tuning import fine_tune


_MODULES = {
    "errors": ("InputError",),
    "sudoku.grid": ("Grid",),
    "sudoku.notations": ("read_grids",),
    "tasks.problems": ("FullHouse", "HiddenSingle", "NakedSingle"),
    "tasks.batch": ("Problems",),
    "tasks.replies": ("Reply",),
    "tasks.splits": ("Scope", "Split"),
    "tasks.conditions": ("CONDITIONS", "Condition"),
    "tasks.generate": ("full_houses", "hidden_singles", "naked_singles"),
    "tasks.audit": ("audit_shortcuts",),
    "storage.shipped": ("shipped_models",),
    "model.config": ("SudokuConfig",),
    "model.hooked": ("HookedSudokuTransformer",),
    "training.recipes": ("RECIPES", "Recipe"),
    "training.run": ("train",),
    "training.tuning": ("fine_tune",),
    "sweeps.run": ("SweepResult", "sweep"),
    "interp.evaluation": ("Evaluation", "evaluate"),
    "interp.attention": ("AttentionResult", "RotatedAttention", "attention_patterns", "figure_2"),
    "interp.twins": ("Twins", "make_twins"),
    "interp.sites": ("Site", "make_sites"),
    "interp.pairs": ("Pairs",),
    "interp.patch_result": ("PatchResult",),
    "interp.patching": ("patch", "patch_twins", "twin_difference"),
    "interp.transfer": ("patch_layouts", "patch_naked_into_hidden"),
    "interp.paths": ("attribute_paths", "patch_paths"),
    "interp.path_result": ("PathResult",),
    "model.memory": ("memory_budget",),
    "interp.rotation": ("RotationResult", "digit_rotation"),
    "interp.exploration": ("Exploration", "explore"),
    "interp.lens": ("LensResult", "logit_attribution", "logit_lens"),
    "interp.linear": ("ProbeResult", "linear_probe"),
    "interp.steering": ("force_attention", "knock_out"),
    "interp.circuit": ("trace_circuit",),
    "interp.circuit_result": ("CircuitResult",),
    "interp.contexts": ("ContextResult", "cross_contexts"),
    "interp.matching": ("MatchResult", "match_digits"),
    "interp.splitting": ("SplitResult", "split_attention"),
    "interp.hypotheses": ("HypothesisResult", "weigh_hypotheses"),
    "interp.mending.repair": ("repair",),
    "interp.diagnosis.report": ("Diagnosis",),
    "interp.diagnosis.localise": ("localise",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

__version__ = "0.1.0"
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
