"""Everything that determines a run."""

from dataclasses import asdict, replace
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, InstanceOf

from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.fields import Count, checked
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.positions import SCHEMES
from sudoku_interp.sudoku.sampling import Pool
from sudoku_interp.tasks import model_settings
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.conditions import Condition
from sudoku_interp.tasks.scored_sets import generated_sets
from sudoku_interp.tasks.splits import Split
from sudoku_interp.training.recipes import Recipe

Precision = Literal["float32", "bfloat16"]
_Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]

#: Compiling takes half a minute and saves milliseconds an update, so a shorter run is not repaid.
_UPDATES_TO_REPAY_COMPILING = 20_000
#: Weights times batch size. `fast-3` has less than this, and `paper` more.
_MOST_WORK_OF_A_SMALL_UPDATE = 300_000_000


def best_precision(device: torch.device) -> Precision:
    """bfloat16 where the hardware has it. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return "bfloat16" if native else "float32"


@checked()
class Settings:
    condition: InstanceOf[Condition]
    recipe: InstanceOf[Recipe]
    seed: _Seed
    precision: Precision
    #: An exact number of updates, in place of the recipe's own rule.
    steps: Count | None = None
    #: Where the problems for the final scores come from. A trial of a recipe uses "validation".
    pool: Pool = "test"
    #: A hash of the model that the run began from, if there was one.
    start: str | None = None
    #: Draws the problems, their order and the dropout, where `seed` draws the first weights alone.
    data_seed: _Seed | None = None

    def __post_init__(self) -> None:
        self.condition.split.require_registered()
        if self.data_seed == self.seed:
            object.__setattr__(self, "data_seed", None)
        check_choice("pool", self.pool, ("test", "validation"))
        SCHEMES.find(self.config().positions)
        if self.condition.naked_shift and self.condition.positions == "srl-learned":
            raise InputError(
                "naked_shift would move learned labels past the last one. Set it to 0."
            )

    def config(self) -> SudokuConfig:
        recipe = self.recipe
        chosen = {name: self._reading(name) for name in model_settings.NAMES}
        if chosen["positions"] == "alibi" and recipe.alibi_covers_grid:
            chosen["positions"] = "alibi-whole"
        return SudokuConfig(
            # Rounded up, so that a changed width suits every version of a recipe.
            d_head=-(-recipe.d_model // recipe.n_heads),
            d_model=recipe.d_model,
            n_heads=recipe.n_heads,
            d_mlp=recipe.d_mlp,
            n_layers=recipe.n_layers,
            norm=recipe.norm,
            final_norm=recipe.final_norm,
            dropout=recipe.dropout,
            new_words=self.condition.new_words,
            device="cpu",
            **chosen,
        )

    def _reading(self, name: str) -> Any:
        """Return the condition's own value of a setting, or the recipe's if it has none."""
        own = getattr(self.condition, name)
        return getattr(self.recipe, name) if own is None else own

    @property
    def seed_of_data(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def planned(self) -> int:
        return self.steps or self.recipe.updates

    @property
    def beginning(self) -> list[str]:
        """What the model's provenance says of its first weights, if they were not random."""
        return [f"trained on from the weights {self.start}"] if self.start else []

    @property
    def repays_compiling(self) -> bool:
        return self.planned >= _UPDATES_TO_REPAY_COMPILING

    @property
    def is_small(self) -> bool:
        """Whether runs should share a GPU, which idles while one of them starts or is scored."""
        work = self.config().matrix_weights * self.recipe.batch_size
        return work <= _MOST_WORK_OF_A_SMALL_UPDATE

    def final_sets(self, held_out: Split) -> dict[str, Problems]:
        """Return the problems on which the finished model is scored, given what it never saw."""
        # Seed 0 of the validation pool decides when a run ends, so it cannot also score the run.
        seed, condition = 0 if self.pool == "test" else 1, replace(self.condition, split=held_out)
        return generated_sets(condition, self.recipe.test_size, seed, self.pool)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        condition, recipe = Condition.from_dict(stored["condition"]), Recipe(**stored["recipe"])
        given = stored["seed"], stored["precision"], stored["steps"], stored.get("pool", "test")
        return cls(condition, recipe, *given, stored.get("start"), stored.get("data_seed"))

    def differences(self, other: Self) -> list[str]:
        """Each setting that differs, as "seed is 0, not 1". Of a renamed part, only the name."""
        found, theirs = [], asdict(other)
        for key, mine in asdict(self).items():
            if mine == theirs[key]:
                continue
            if not isinstance(mine, dict):
                found.append(f"{key} is {mine}, not {theirs[key]}".replace("None", "unset"))
            elif mine["name"] != theirs[key]["name"]:
                found.append(f"{key} is {mine['name']}, not {theirs[key]['name']}")
            else:
                changed = [name for name in mine if mine[name] != theirs[key][name]]
                found += [f"{name} is {mine[name]}, not {theirs[key][name]}" for name in changed]
        return found
