"""A model's record of its training, and the checks that every method makes against it."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from sudoku_interp.errors import InputError
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.lens_interface import LensNetwork
from sudoku_interp.model.measuring import check_model
from sudoku_interp.storage.checkpoints import Provenance
from sudoku_interp.tasks.conditions import Condition, get_condition
from sudoku_interp.tasks.experience import Experience
from sudoku_interp.tasks.formats import Format
from sudoku_interp.tasks.splits import Split

BY_HAND = "changed by hand"
_UNTRAINED = Condition("untrained", Split(), naked_lines=5)
_ANY_FORMAT = ContextVar("unseen formats are allowed", default=False)
#: This many numbers of each matrix tell whether it is still the same one.
_SAMPLE = 16


class RecordedNetwork(LensNetwork):
    _provenance: Provenance | None = None

    def __init__(self, cfg: SudokuConfig | None = None) -> None:
        super().__init__(cfg)
        self._first_samples = self._samples()

    @property
    def provenance(self) -> Provenance | None:
        """How the model was trained; None for one built from a config."""
        return self._provenance

    @provenance.setter
    def provenance(self, record: Provenance | None) -> None:
        self._provenance, self._described = record, self._digest()

    def declare_training(self, condition: str | Condition) -> Self:
        """Record that these weights were trained under this condition and on nothing else.

        Use it for weights that come from elsewhere. It returns the model, and `save` keeps it.
        """
        condition = get_condition(condition)
        known = self._current_provenance() or Provenance(condition, {}, None, 0, "unknown")
        experience = Experience.of(condition)
        self.provenance = replace(known, condition=condition, experience=experience, scores={})
        return self

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As in torch. If every matrix is another's, the record of the training is dropped."""
        before = self._samples()
        outcome = super().load_state_dict(state_dict, *args, **kwargs)
        is_replaced = self._provenance and not any(self._unchanged_since(before))
        if is_replaced and self._described != self._digest():
            self._provenance = None
        return outcome

    def _samples(self) -> dict[str, Tensor]:
        matrices = ((name, w) for name, w in self.named_parameters() if w.ndim > 1)
        return {name: w.detach().flatten()[-_SAMPLE:].float().clone() for name, w in matrices}

    def _unchanged_since(self, samples: dict[str, Tensor]) -> list[bool]:
        """Return whether each matrix is as it was, up to a cast to half precision."""
        return [
            now.shape == samples[name].shape
            and torch.allclose(now.cpu(), samples[name].cpu(), rtol=2**-8, atol=1e-7)
            for name, now in self._samples().items()
            if name in samples
        ]

    def _is_untrained(self) -> bool:
        """Return whether the model has no record, and still has the weights that it drew."""
        unchanged = self._unchanged_since(self._first_samples)
        return self._provenance is None and bool(unchanged) and all(unchanged)

    def _digest(self) -> str:
        """Return a hash of the config and the weights."""
        digest = hashlib.sha256(repr(self.cfg.stored()).encode())
        for weight in self.state_dict().values():
            digest.update(weight.to("cpu", torch.float32).contiguous().numpy())
        return digest.hexdigest()

    def _current_provenance(self) -> Provenance | None:
        """Return the provenance, without its scores if they are no longer these weights'."""
        record = self._provenance
        if record is None or self._described == self._digest():
            return record
        return replace(record, scores={}, edits=[*record.edits, BY_HAND])


def experience_of(model: RecordedNetwork) -> Experience | None:
    """Return all that the model was trained on, or None if that is not recorded."""
    check_model(model)
    return model.provenance.experience if model.provenance else None


def has_condition(model: RecordedNetwork) -> bool:
    return experience_of(model) is not None or model._is_untrained()


def condition_of(model: RecordedNetwork) -> Condition:
    """Return the model's condition, holding out only what no training has shown it.

    A model with its first random weights has nothing held out. Any other needs a record.
    """
    if (experience := experience_of(model)) and model.provenance:
        return replace(model.provenance.condition, split=experience.split)
    if model._is_untrained():
        return _UNTRAINED
    raise InputError(
        "this needs to know what the model was trained on and what was held out, and it has no "
        'record of that. Declare it, as in model.declare_training("digits-unpadded"), with a '
        "condition's name or a Condition of your own. model.save(path) then keeps the record."
    )


def held_out_digits(model: RecordedNetwork) -> list[int]:
    """Return the digits that a picture marks as held out. Without a record it marks none."""
    experience = experience_of(model)
    return list(experience.split.held_out_digits) if experience else []


@contextmanager
def allow_unseen_formats() -> Iterator[None]:
    """Let methods run a model on formats that it was never trained on, which they refuse otherwise.

    A model fails on such a format whatever the digit, so compare with a trained digit in it.
    """
    token = _ANY_FORMAT.set(True)
    try:
        yield
    finally:
        _ANY_FORMAT.reset(token)


def require_seen(model: RecordedNetwork, form: Format | None, to_the_end: bool = False) -> None:
    """Refuse a format that the model's record lacks, since a result on it would say nothing."""
    experience = experience_of(model)
    if not form or not experience or _ANY_FORMAT.get() or experience.covers(form, to_the_end):
        return
    alike = [own for own in experience.formats if own.task == form.task]
    raise InputError(
        f"this model was never trained on {form.description}, only on "
        f"{' and '.join(own.description for own in alike or experience.formats)}. To run it on "
        "them all the same, make the call inside `with sudoku_interp.allow_unseen_formats():`."
    )
