"""The tasks, their texts and token roles, and the problems, pairs and conditions made of them."""

from sudoku_interp.tasks import singles

__all__ = ["singles"]
