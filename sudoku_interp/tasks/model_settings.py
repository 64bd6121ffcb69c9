"""The settings that a condition chooses, and that the config of its model then holds."""

from sudoku_interp.fields import Amount

#: The name of a position scheme, such as "sinusoidal", "alibi" or "srl".
PositionScheme = str
#: Multiplies ALiBi's usual slopes.
AlibiScale = Amount
#: Whether a candidate digit has its own embedding, apart from row and column numerals.
OwnDigits = bool
#: Whether `can_contain` or `is_filled` is part of the prompt, and not written by the model.
QuestionSupplied = bool
#: Whether the cells attend to the prompt, up to its digit, as well as to each other.
GridSeesPrompt = bool

NAMES = ("positions", "alibi_scale", "own_digits", "question_supplied", "grid_sees_prompt")
