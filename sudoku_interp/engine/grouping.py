"""A result's table for each group of its examples, which is what `to_frame(by=labels)` gives."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import wraps
from typing import Any, get_args

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from torch import Tensor

from sudoku_interp.errors import InputError, listed

#: The name that the axis of examples has in the annotations of a result's arrays.
_EXAMPLES = "n"


def by_group(result: Any, by: Any, *args: Any, **options: Any) -> pd.DataFrame:
    """Return the result's table for the examples of each label, with the label as `group`."""
    axes = _example_axes(result)
    kept = result._kept_examples
    if kept is None:
        name, axis = next(iter(axes.items()))
        kept = np.ones(getattr(result, name).shape[axis], dtype=bool)
    codes, groups = _groups(by, kept)
    frames = []
    for code, group in enumerate(groups):
        frame = _some(result, axes, np.flatnonzero(codes == code)).to_frame(*args, **options)
        frame.insert(0, "group", [group] * len(frame))
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)


def taking_labels(to_frame: Callable[..., pd.DataFrame]) -> Callable[..., pd.DataFrame]:
    """Return a `to_frame` that does not declare `by` as one that groups, or says why it cannot."""

    @wraps(to_frame)
    def grouped(result: Any, *args: Any, by: Any = None, **options: Any) -> pd.DataFrame:
        if by is None:
            return to_frame(result, *args, **options)
        return by_group(result, by, *args, **options)

    return grouped


def _example_axes(result: Any) -> dict[str, int]:
    """Return each array's axis of examples. An array without one would be equal in every group."""
    axes = {}
    pooled = []
    for field in fields(result) if is_dataclass(result) else ():
        is_array = isinstance(getattr(result, field.name), np.ndarray | Tensor)
        if is_array and field.name not in result._not_in_table:
            annotation, *_ = get_args(field.type) or [field.type]
            names = getattr(annotation, "dim_str", "").split()
            if _EXAMPLES in names:
                axes[field.name] = names.index(_EXAMPLES)
            else:
                pooled.append(field.name)
    if pooled or not axes:
        raise InputError(
            f"this {type(result).__name__} cannot be grouped, because it does not keep "
            f"{pooled[0] if pooled else 'its numbers'} for each example. Run the method on each "
            "group of examples instead."
        )
    return axes


def _groups(by: Any, kept: Bool[np.ndarray, "given"]) -> tuple[Int[np.ndarray, "n"], Any]:
    """Return the number of each kept example's group, and the groups' labels in sorted order."""
    labels = listed(by.tolist() if hasattr(by, "tolist") else by)
    if len(labels) != len(kept):
        raise InputError(
            f"by needs one label for each of the {len(kept)} examples, in the order in which they "
            f"were given; got {len(labels)}. Two twins are one example."
        )
    if not all(map(pd.api.types.is_hashable, labels)) or pd.Series(labels).isna().any():
        raise InputError("each label must be one name, number or tuple, and none may be missing.")
    return pd.Series(labels)[kept].factorize(sort=True)


def _some(result: Any, axes: dict[str, int], which: Int[np.ndarray, "some"]) -> Any:
    arrays = {
        name: getattr(result, name)[(slice(None),) * axis + (which,)] for name, axis in axes.items()
    }
    return replace(result, **arrays)
