"""How big a model is and how it is optimised. Any recipe trains any condition."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from sudoku_interp.errors import check_int
from sudoku_interp.fields import AS_TUPLE, Amount, Count, Share, checked
from sudoku_interp.registry import Registry
from sudoku_interp.sudoku.sampling import MOST_CLUMPING
from sudoku_interp.tasks.generate import EMPTY_CELL_ODDS, MOST_PROBLEMS

_Size = Annotated[Count, Field(le=MOST_PROBLEMS)]
_Beta = Annotated[float, Field(ge=0, lt=1)]


@checked()
class Recipe:
    """A named recipe never changes: a better one gets the next version."""

    name: str
    d_model: Count
    n_heads: Count
    d_mlp: Count
    n_layers: Count
    norm: Literal["pre", "post"]
    final_norm: bool
    dropout: Share

    #: Examples of each task in an update.
    batch_size: _Size
    #: Whether each grid of a batch carries one text of every task, so that it is computed once.
    shared_grids: bool
    #: Sizes of the data sets. With shared grids, each subtask has one problem a Hidden Single.
    hidden_singles: _Size
    hidden_singles_alone: _Size
    subtask_problems: _Size
    #: The weight of a yes or no in the loss; other tokens weigh 1.
    answer_weight: Amount

    adam_lr: Amount
    adam_betas: Annotated[tuple[_Beta, _Beta], AS_TUPLE]
    #: Muon's rate on the blocks' matrices. At 0, Adam trains them too.
    muon_lr: Amount
    muon_momentum: Share
    #: The largest gradient norm, or 0 for no clipping.
    clip: Amount

    updates: Count
    warmup: Annotated[int, Field(ge=0)]
    #: The share of `updates` over which the rate falls linearly to zero.
    decay_share: Share
    #: The decay waits for this whole-sequence validation accuracy, up to `max_updates` in all.
    decay_accuracy: Share
    max_updates: int
    #: The share of `updates` for which a curriculum trains the subtasks alone.
    curriculum_share: Share

    validate_every: Count
    validation_size: _Size
    test_size: _Size = 2000

    #: A run that ends below this validation accuracy on any trained task goes back to the full
    #: rate and decays again, up to `max_updates` in all.
    goal_accuracy: Share = 0.0
    #: A curriculum keeps to the subtasks until both reach this validation accuracy, for at most
    #: half of `max_updates`.
    curriculum_accuracy: Share = 0.0
    #: Adam's rate on the embeddings, as a multiple of `adam_lr`.
    embedding_rate: Amount = 1.0
    #: An update shrinks the blocks' matrices by this times their learning rate.
    weight_decay: Amount = 0.0
    #: How much likelier a Naked Single in training is to ask about an empty cell than a filled one.
    empty_cell_odds: Annotated[float, Field(ge=0.001)] = EMPTY_CELL_ODDS
    #: How strongly a training grid's clues may gather in some rows, columns and digits.
    clumping: Annotated[Amount, Field(le=MOST_CLUMPING)] = 0.0
    #: Multiplies ALiBi's usual slopes, unless the condition has a scale of its own.
    alibi_scale: Amount = 1.0
    #: The standard deviation of the words' first embeddings. The cells' is 1.
    word_scale: Amount = 1.0
    #: Whether `can_contain` or `is_filled` is part of the prompt, unless the condition says.
    question_supplied: bool = False
    #: Whether a condition's "alibi" covers the cells as well as the words, as "alibi-whole" does.
    alibi_covers_grid: bool = False
    #: Whether every layer starts with the same weights, as in `torch.nn.TransformerEncoder`.
    equal_layers: bool = False
    #: Whether the loss also covers the supplied words that follow its start. It starts after the
    #: word "digit", or in a Naked Single after the first cell's column number.
    loss_on_supplied: bool = False

    def __post_init__(self) -> None:
        check_int("max_updates", self.max_updates, self.updates)

    def _register(self, name: str) -> "Recipe":
        return RECIPES.add(name, replace(self, name=name))


FAST_1 = Recipe(
    name="fast-1",
    d_model=128,
    n_heads=4,
    d_mlp=256,
    n_layers=3,
    norm="post",
    final_norm=True,
    dropout=0.0,
    batch_size=48,
    shared_grids=True,
    hidden_singles=110_000,
    hidden_singles_alone=110_000,
    subtask_problems=110_000,
    answer_weight=4.0,
    adam_lr=3e-3,
    adam_betas=(0.9, 0.98),
    muon_lr=0.005,
    muon_momentum=0.95,
    clip=1.0,
    updates=2200,
    warmup=50,
    decay_share=0.3,
    decay_accuracy=0.9,
    max_updates=6000,
    curriculum_share=2 / 7,
    validate_every=110,
    validation_size=200,
)

FAST_2 = replace(
    FAST_1,
    name="fast-2",
    d_model=160,
    n_heads=10,
    d_mlp=160,
    batch_size=32,
    hidden_singles=80_000,
    answer_weight=1.5,
    muon_lr=0.002,
    updates=800,
    warmup=10,
    decay_share=0.5,
    max_updates=10_000,
    curriculum_share=0.25,
    validate_every=100,
    validation_size=64,
    goal_accuracy=0.992,
    curriculum_accuracy=0.9,
    embedding_rate=0.2,
    empty_cell_odds=2.5,
    clumping=4,
    alibi_scale=4,
)

PAPER = Recipe(
    name="paper",
    d_model=256,
    n_heads=8,
    d_mlp=1024,
    n_layers=3,
    norm="post",
    final_norm=False,
    dropout=0.1,
    batch_size=192,
    shared_grids=False,
    hidden_singles=50_000,
    hidden_singles_alone=110_000,
    subtask_problems=30_000,
    answer_weight=1.0,
    adam_lr=1e-4,
    adam_betas=(0.9, 0.999),
    muon_lr=0.0,
    muon_momentum=0.0,
    clip=0.0,
    updates=70_000,
    warmup=0,
    decay_share=0.0,
    decay_accuracy=0.0,
    max_updates=70_000,
    curriculum_share=2 / 7,
    validate_every=1000,
    validation_size=500,
    empty_cell_odds=1.0,
    question_supplied=True,
    alibi_covers_grid=True,
    equal_layers=True,
    loss_on_supplied=True,
)

FAST_3 = replace(
    PAPER,
    name="fast-3",
    batch_size=96,
    adam_lr=3e-4,
    warmup=100,
    shared_grids=True,
    hidden_singles=80_000,
    clumping=4,
    updates=2000,
    decay_share=0.75,
    decay_accuracy=0.9,
    goal_accuracy=0.992,
    max_updates=30_000,
    curriculum_share=0.25,
    curriculum_accuracy=0.95,
    validate_every=250,
    validation_size=128,
)

RECIPES = Registry(
    "recipe",
    {"fast": FAST_3, "fast-1": FAST_1, "fast-2": FAST_2, "fast-3": FAST_3, "paper": PAPER},
)


def get_recipe(recipe: str | Recipe) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else RECIPES.find(recipe)
