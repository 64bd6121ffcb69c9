"""Mechanistic interpretability for the Sudoku transformer of Nam et al. (2022).

The names here are the public interface. They load on first use, so that importing the package does
not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sudoku_interp.circuits.edge_result import EdgeResult
    from sudoku_interp.circuits.edges import run_edges, trace_edges
    from sudoku_interp.circuits.node_result import CircuitResult
    from sudoku_interp.circuits.nodes import trace_circuit
    from sudoku_interp.circuits.path_result import PathResult
    from sudoku_interp.circuits.paths import attribute_paths, patch_paths
    from sudoku_interp.circuits.subspace_result import SubspaceResult
    from sudoku_interp.circuits.subspace_search import find_subspace
    from sudoku_interp.diagnosis.hypotheses import HypothesisResult, weigh_hypotheses
    from sudoku_interp.engine.interventions import Add, Intervention, Mean, Replace, Resample, Zero
    from sudoku_interp.engine.measure import activations, run
    from sudoku_interp.engine.metrics import token_difference
    from sudoku_interp.engine.result import Result
    from sudoku_interp.engine.sites import Site, make_sites
    from sudoku_interp.engine.verify import verify
    from sudoku_interp.errors import InputError
    from sudoku_interp.extras.across_models import ModelsResult, map_models
    from sudoku_interp.extras.editing.repair import repair
    from sudoku_interp.extras.feature_training import train_features
    from sudoku_interp.extras.model_comparison import ComparisonResult, compare_models
    from sudoku_interp.extras.planted import planted_model
    from sudoku_interp.extras.qk_digit_table import MatchResult, match_digits
    from sudoku_interp.extras.qk_ov_decomposition import SplitResult, split_attention
    from sudoku_interp.extras.sparse_features import Features
    from sudoku_interp.extras.top_examples import ExampleResult, top_examples
    from sudoku_interp.methods.activation_patching import patch, patch_twins, twin_difference
    from sudoku_interp.methods.attention_knockout import force_attention, knock_out
    from sudoku_interp.methods.attention_patterns import (
        AttentionResult,
        RotatedAttention,
        attention_patterns,
        figure_2,
    )
    from sudoku_interp.methods.cross_task_patching import patch_layouts, patch_naked_into_hidden
    from sudoku_interp.methods.digit_rotation import RotationResult, digit_rotation
    from sudoku_interp.methods.direct_logit_attribution import logit_attribution
    from sudoku_interp.methods.evaluation import Evaluation, evaluate
    from sudoku_interp.methods.linear_probing import ProbeResult, linear_probe
    from sudoku_interp.methods.logit_lens import LensResult, logit_lens
    from sudoku_interp.methods.patch_result import PatchResult
    from sudoku_interp.methods.prompt_ablation import ContextResult, cross_contexts
    from sudoku_interp.model.config import SudokuConfig
    from sudoku_interp.model.hooked import HookedSudokuTransformer
    from sudoku_interp.model.memory import memory_budget
    from sudoku_interp.model.positions import Positions
    from sudoku_interp.model.record import allow_unseen_formats
    from sudoku_interp.plotting.board import draw_board
    from sudoku_interp.registry import register
    from sudoku_interp.report.diagnosis import Diagnosis
    from sudoku_interp.report.explorer import Exploration, explore
    from sudoku_interp.report.localise import localise
    from sudoku_interp.storage.shipped import shipped_models, shipped_snapshots
    from sudoku_interp.sudoku.files import read_grids
    from sudoku_interp.sudoku.grid import Grid
    from sudoku_interp.sweeps.run import SweepResult, sweep
    from sudoku_interp.tasks.audit import audit_shortcuts
    from sudoku_interp.tasks.batch import Problems
    from sudoku_interp.tasks.conditions import CONDITIONS, Condition
    from sudoku_interp.tasks.counterfactuals import Counterfactuals, make_counterfactuals
    from sudoku_interp.tasks.generate import (
        full_houses,
        hidden_singles,
        naked_singles,
        task_problems,
    )
    from sudoku_interp.tasks.minimal_pairs import make_minimal_pairs
    from sudoku_interp.tasks.pairs import Pairs
    from sudoku_interp.tasks.replies import Reply
    from sudoku_interp.tasks.singles import FullHouse, HiddenSingle, NakedSingle
    from sudoku_interp.tasks.splits import Scope, Split
    from sudoku_interp.tasks.task import Task
    from sudoku_interp.tasks.twins import Twins, make_twins
    from sudoku_interp.training.recipes import RECIPES, Recipe
    from sudoku_interp.training.run import train
    from sudoku_interp.training.tuning import fine_tune

_MODULES = {
    "errors": ("InputError",),
    "registry": ("register",),
    "plotting.board": ("draw_board",),
    "sudoku.grid": ("Grid",),
    "sudoku.files": ("read_grids",),
    "tasks.task": ("Task",),
    "tasks.singles": ("FullHouse", "HiddenSingle", "NakedSingle"),
    "tasks.batch": ("Problems",),
    "tasks.replies": ("Reply",),
    "tasks.splits": ("Scope", "Split"),
    "tasks.conditions": ("CONDITIONS", "Condition"),
    "tasks.generate": ("full_houses", "hidden_singles", "naked_singles", "task_problems"),
    "tasks.audit": ("audit_shortcuts",),
    "tasks.twins": ("Twins", "make_twins"),
    "tasks.pairs": ("Pairs",),
    "storage.shipped": ("shipped_models", "shipped_snapshots"),
    "model.config": ("SudokuConfig",),
    "model.positions": ("Positions",),
    "model.hooked": ("HookedSudokuTransformer",),
    "model.record": ("allow_unseen_formats",),
    "model.memory": ("memory_budget",),
    "training.recipes": ("RECIPES", "Recipe"),
    "training.run": ("train",),
    "training.tuning": ("fine_tune",),
    "engine.sites": ("Site", "make_sites"),
    "engine.interventions": ("Add", "Intervention", "Mean", "Replace", "Resample", "Zero"),
    "engine.measure": ("activations", "run"),
    "engine.verify": ("verify",),
    "engine.result": ("Result",),
    "methods.evaluation": ("Evaluation", "evaluate"),
    "methods.attention_patterns": (
        "AttentionResult",
        "RotatedAttention",
        "attention_patterns",
        "figure_2",
    ),
    "report.explorer": ("Exploration", "explore"),
    "methods.activation_patching": ("patch", "patch_twins", "twin_difference"),
    "methods.patch_result": ("PatchResult",),
    "methods.cross_task_patching": ("patch_layouts", "patch_naked_into_hidden"),
    "circuits.paths": ("attribute_paths", "patch_paths"),
    "circuits.path_result": ("PathResult",),
    "methods.digit_rotation": ("RotationResult", "digit_rotation"),
    "methods.logit_lens": ("LensResult", "logit_lens"),
    "methods.direct_logit_attribution": ("logit_attribution",),
    "methods.linear_probing": ("ProbeResult", "linear_probe"),
    "methods.attention_knockout": ("force_attention", "knock_out"),
    "circuits.nodes": ("trace_circuit",),
    "circuits.node_result": ("CircuitResult",),
    "methods.prompt_ablation": ("ContextResult", "cross_contexts"),
    "extras.qk_digit_table": ("MatchResult", "match_digits"),
    "extras.qk_ov_decomposition": ("SplitResult", "split_attention"),
    "circuits.edges": ("run_edges", "trace_edges"),
    "circuits.edge_result": ("EdgeResult",),
    "extras.planted": ("planted_model",),
    "circuits.subspace_search": ("find_subspace",),
    "circuits.subspace_result": ("SubspaceResult",),
    "extras.sparse_features": ("Features",),
    "extras.feature_training": ("train_features",),
    "extras.top_examples": ("ExampleResult", "top_examples"),
    "extras.across_models": ("ModelsResult", "map_models"),
    "extras.model_comparison": ("ComparisonResult", "compare_models"),
    "tasks.minimal_pairs": ("make_minimal_pairs",),
    "engine.metrics": ("token_difference",),
    "tasks.counterfactuals": ("Counterfactuals", "make_counterfactuals"),
    "diagnosis.hypotheses": ("HypothesisResult", "weigh_hypotheses"),
    "extras.editing.repair": ("repair",),
    "report.diagnosis": ("Diagnosis",),
    "report.localise": ("localise",),
    "sweeps.run": ("SweepResult", "sweep"),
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
