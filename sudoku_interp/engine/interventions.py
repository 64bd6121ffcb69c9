"""Interventions as values: a site, and what to do there."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sudoku_interp.engine.edits import Edit, require_one_outcome
from sudoku_interp.engine.lending import Lent, draw_lenders, lend, lend_mean, lending_site
from sudoku_interp.engine.runner import Run
from sudoku_interp.engine.sites import KEY_KINDS, Site
from sudoku_interp.engine.writing import as_steps, late_cells
from sudoku_interp.errors import InputError, check_int, check_type
from sudoku_interp.model.devices import send
from sudoku_interp.model.generation import CachedSteps, Steps
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.sudoku.geometry import N_CELLS, Grids
from sudoku_interp.tasks.batch import AnyProblems, Problems
from sudoku_interp.tasks.formats import LINE_ROLES
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import Subjects

Mask = Bool[np.ndarray, "batch pos"]


class Scene:
    """The model and all the problems of one call, with whatever its interventions can share."""

    def __init__(
        self,
        model: HookedSudokuTransformer,
        pairs: Pairs,
        interventions: Sequence["Intervention"] = (),
    ) -> None:
        self.model = model
        self.pairs = pairs
        self.interventions = interventions
        self.length = pairs.tokens(model.cfg.new_words).shape[1]
        self._for_the_call: dict[Any, Any] = {}
        self._for_the_batch: tuple[Run | None, dict[Any, Any]] = None, {}

    def once(self, key: Any, make: Callable[[], Any], run: Run | None = None) -> Any:
        """Return `make()`, computed once for the whole call, or once for each run."""
        if run is not None and self._for_the_batch[0] is not run:
            self._for_the_batch = run, {}
        known = self._for_the_call if run is None else self._for_the_batch[1]
        if key not in known:
            known[key] = make()
        return known[key]

    def token_axis(self, role: str) -> tuple[int, ...]:
        """Return the most tokens that have a role, or nothing if it is one in every problem."""
        counts = self.once(role, lambda: self.pairs.tokens_with(role).sum(axis=1))
        return () if (counts == 1).all() else (int(counts.max()),)

    def like(self, site: Site) -> Tensor:
        """Return zeros with the shape of the site's whole activation at one token."""
        return self.model.W_U.new_zeros(site.shape(self.model, self.length))

    def gather(self, site: Site, where: Mask, whole: Tensor) -> Float[Tensor, "batch ..."]:
        """Return the site's own values at its tokens, with NaN where a problem has fewer."""
        site.check_tokens(where)
        axis = self.token_axis(site.role)
        order = np.argsort(~where, axis=1, kind="stable")[:, : axis[0] if axis else 1]
        rows = np.arange(len(where))[:, None]
        found = site.narrow(whole[send(rows, whole.device), send(order, whole.device)])
        found[send(~where[rows, order], whole.device)] = torch.nan
        return found if axis else found[:, 0]

    def scatter(self, site: Site, where: Mask, values: Tensor) -> Float[Tensor, "batch pos ..."]:
        """Undo `gather`. What stands at tokens without the role means nothing."""
        values = values if self.token_axis(site.role) else values[:, None]
        rows = np.arange(len(where))[:, None]
        rank = (where.cumsum(axis=1) - 1).clip(min=0)
        return site.widen(
            values[send(rows, values.device), send(rank, values.device)], self.like(site)
        )


class Intervention:
    """Replace a site's activation with `function` of it.

    The function gets one problem at a time, laid out as `activations` returns a batch of one, and
    returns a tensor of the same shape. So no result depends on how the problems are batched; for a
    value that comes from other problems, see `Mean` and `Replace`. Attention scores that the model
    masks stay masked.
    """

    _sees_every_token = True

    def __init__(self, site: Site, function: Callable[[Tensor], Tensor]) -> None:
        check_type("an intervention's site", site, Site)
        if not callable(function):
            raise InputError(f"an Intervention takes a function, not {function!r}. See Replace.")
        self.site = site
        self.function = function

    @property
    def action(self) -> str:
        """What a table calls it."""
        return (
            type(self).__name__.lower()
            if type(self) is not Intervention
            else getattr(self.function, "__name__", "function")
        )

    def __repr__(self) -> str:
        return f"<{self.action} {self.site}>"

    def _edit(self, scene: Scene, run: Run, at: slice) -> Edit:
        """Return the edit for one run, whose problems are `scene.pairs[at]`."""
        where = run.where(self.site.role)

        def change(old: Tensor) -> Tensor:
            new = self._changed(scene.gather(self.site, where, old))
            return scene.scatter(self.site, where, new.to(old))

        return Edit(self.site, where, change=change)

    def _changed(self, batch: Float[Tensor, "batch ..."]) -> Float[Tensor, "batch ..."]:
        found = [self.function(one) for one in batch.split(1)]
        for new in found:
            if not isinstance(new, Tensor) or new.shape != (1, *batch.shape[1:]):
                got = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
                raise InputError(
                    f"the function at {self.site} gets one problem at a time, and must return a "
                    f"tensor of shape {[1, *batch.shape[1:]]}, not {got}."
                )
        return torch.cat(found)

    def _at(self, role: str) -> Self:
        moved = copy(self)
        moved.site = replace(self.site, role=role)
        return moved

    @staticmethod
    def _while_writing(
        together: Sequence["Intervention"], model: HookedSudokuTransformer, problems: Problems
    ) -> tuple[Steps, CachedSteps | None]:
        """A line's role means every line. A cell's role follows the line that is being written."""
        form = problems.format
        lines = range(1, max(1, form.lines) + 1)
        scenes = [Scene(model, Pairs(problems, problems, line), together) for line in lines]
        each: list[tuple[Intervention, bool]] = []
        for one in together:
            one.site.check(model)
            if not any(scene.pairs.tokens_with(one.site.role).any() for scene in scenes):
                scenes[0].pairs.check_role(one.site.role, needs_donor=False)
            if one.site.role in LINE_ROLES and form.lines:
                each += [(one._at(f"line{line}.{one.site.role}"), False) for line in lines]
            else:
                each.append((one, True))
        tokens = [
            [scene.pairs.tokens_with(one.site.role) for one, follows in each if follows]
            for scene in scenes
        ]
        # Only a line at which some role moves to other tokens needs edits of its own.
        moves = [i for i in range(1, len(scenes)) if not np.array_equal(tokens[i], tokens[i - 1])]

        @lru_cache(maxsize=len(scenes))
        def run_at(line: int, start: int, stop: int) -> Run:
            return Run(model, scenes[line].pairs[start:stop], whole=True)

        def edits_of(at: slice, passed: int) -> list[Edit]:
            edits = []
            first = run_at(0, at.start, at.stop)
            for one, follows in each:
                line = [0, *moves][passed] * follows
                run = run_at(line, at.start, at.stop)
                if not (where := run.where(one.site.role)).any():
                    continue
                if isinstance(one, _FromOthers):
                    # Other problems lend the same values at every line, so they are run once.
                    edits.append(Edit(one.site, where, one._values(scenes[0], first, at)))
                else:
                    edits.append(one._edit(scenes[line], run, at))
            require_one_outcome(edits, model)
            return edits

        by_token = all(
            one._acts_by_token(scenes[line * follows].pairs.tokens_with(one.site.role))
            for one, follows in each
            for line in (0, *moves)
        )
        following = [one for one, follows in each if follows]
        stages = np.array(tokens)[[0, *moves]]
        late = late_cells(model, [one.site for one in following], stages) if moves else None
        alike = _alike_on_cells(problems.grids, following, stages)
        restarts = form.line_positions("row_word")[moves]
        return as_steps(model, edits_of, restarts, by_token, late, alike)

    def _acts_by_token(self, where: Mask) -> bool:
        """Return whether a text may be edited a few words at a time, with the same outcome.

        A function may mix the tokens that it gets, so those must all be read in one step. It may
        also make a pattern look at later tokens.
        """
        is_one_word = where.any(axis=0).sum() == 1
        return self.site.kind not in KEY_KINDS and (is_one_word or not where[:, N_CELLS:].any())


def _alike_on_cells(
    grids: Grids, together: Sequence[Intervention], tokens: Bool[np.ndarray, "stage site n pos"]
) -> Int[np.ndarray, "n"] | None:
    """Number the problems, so that those whose cells come out the same share a number."""
    masks = []
    for index, one in enumerate(together):
        if (cells := tokens[:, index, :, :N_CELLS]).any():
            # These alone give problems on one grid the same values.
            if not isinstance(one, Zero | _FromOthers):
                return None
            masks += list(np.packbits(cells, axis=2))
    return np.unique(np.hstack([grids, *masks]), axis=0, return_inverse=True)[1].ravel()


class _Fixed(Intervention):
    """An intervention whose new values do not depend on the old ones."""

    def __init__(self, site: Site) -> None:
        check_type("an intervention's site", site, Site)
        self.site = site

    def _values(self, scene: Scene, run: Run, at: slice) -> Float[Tensor, "#batch pos ..."]:
        raise NotImplementedError

    def _edit(self, scene: Scene, run: Run, at: slice) -> Edit:
        return Edit(self.site, run.where(self.site.role), self._values(scene, run, at))

    def _acts_by_token(self, where: Mask) -> bool:
        return True


class Zero(_Fixed):
    """Zero ablation: set the site's activation to zero."""

    _sees_every_token = False

    def _values(self, scene: Scene, run: Run, at: slice) -> Tensor:
        shape = self.site.shape(scene.model, run.length)
        return scene.once(shape, lambda: scene.model.W_U.new_zeros(1, run.length, *shape), run)


class Replace(_Fixed):
    """Put `values` in place of the site's activation.

    They are one value for every token, one for each problem, or laid out as `activations` returns
    them. A site's own shape decides which: [d_model] is one value for the residual stream.
    """

    def __init__(self, site: Site, values: Any) -> None:
        super().__init__(site)
        try:
            self.values = torch.as_tensor(values).detach().clone()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"values must be a tensor, an array or a number, not {values!r:.60}."
            ) from None

    def _values(self, scene: Scene, run: Run, at: slice) -> Tensor:
        site = self.site
        like = scene.like(self.site)
        values = self.values
        own = site.narrow(like).shape
        tokens = scene.token_axis(site.role)
        n = len(scene.pairs)
        leads = dict.fromkeys([(), (1,), (n,), (1, *tokens), (n, *tokens)])
        lead = values.shape[: max(0, values.ndim - len(own))]
        if lead not in leads or (values.ndim and values.shape[len(lead) :] != own):
            shapes = " or ".join(
                str([*each, *own]) for each in dict.fromkeys([(), (n,), (n, *tokens)])
            )
            raise InputError(f"{self} needs values of shape {shapes}; got {list(values.shape)}.")
        values = (values[at] if lead[:1] == (n,) else values).to(like)
        values = values[:, None] if tokens and len(lead) == 1 else values
        where = run.where(site.role)
        laid_out = scene.scatter(site, where, values.expand(len(where), *tokens, *own))
        if laid_out[send(where, like.device)].isnan().any():
            raise InputError(f"{self} would put NaN at a token.")
        return laid_out

    def _edit(self, scene: Scene, run: Run, at: slice) -> Edit:
        return replace(super()._edit(scene, run, at), looks_ahead=self.site.kind == "pattern")

    def _acts_by_token(self, where: Mask) -> bool:
        return self.site.kind != "pattern"


class Add(Replace):
    """Steering: add `vector` to the site's activation. It takes the shapes that `Replace` does."""

    def __init__(self, site: Site, vector: Any) -> None:
        super().__init__(site, vector)

    def _edit(self, scene: Scene, run: Run, at: slice) -> Edit:
        return replace(super()._edit(scene, run, at), adds=True)


class _FromOthers(_Fixed):
    _sees_every_token = False

    def __init__(self, site: Site, problems: AnyProblems | None = None) -> None:
        super().__init__(site)
        self.problems = None if problems is None else Subjects.of(problems).pairs
        #: Interventions that were given the same object share their activations.
        self._given = problems

    def _source(self, scene: Scene) -> Pairs:
        if self.problems is None:
            return scene.pairs
        formats = {self.problems.format, scene.pairs.format}
        if len(formats - {None}) > 1 or Scene(scene.model, self.problems).length < scene.length:
            raise InputError(
                f"{self} takes each position from problems of the same format, but got {formats}. "
                "To match tokens by role across formats, use patch."
            )
        return self.problems


class Mean(_FromOthers):
    """Mean ablation: give each token the mean activation at its position.

    The mean is over `problems`, or else over all the problems that are being run. Under sorted
    labels it is taken again with each puzzle's own labels, so a few dozen `problems` are quicker.
    """

    def _values(self, scene: Scene, run: Run, at: slice) -> Tensor:
        def means(length: int, lends_to: Grids | None) -> Lent:
            source = self._source(scene)
            if self.problems is None and len(source) < 2:
                raise InputError(
                    "one problem is its own mean. Give Mean other problems to average."
                )
            alike = [x for x in scene.interventions if isinstance(x, Mean)]
            sites = {lending_site(x.site) for x in alike if x._given is self._given}
            return lend_mean(scene.model, source, sites, length, lends_to)

        key = "mean", id(self._given)
        site = lending_site(self.site)
        if scene.model.positions.draws_ids:
            return scene.once(key, lambda: means(run.length, run.pairs.grids), run)[site]
        whole = scene.once(key, lambda: means(scene.length, None))[site]
        width = site.shape(scene.model, run.length)[-1]
        return scene.once((*key, site), lambda: whole[:, : run.length, ..., :width], run)


class Resample(_FromOthers):
    """Resample ablation: give each token the activation at its position in another problem.

    That problem is drawn by `seed`, from `problems` or else from those that are being run. It is
    always on another puzzle, and problems on one puzzle, such as twins, take the same one.
    """

    def __init__(self, site: Site, problems: AnyProblems | None = None, *, seed: int = 0) -> None:
        super().__init__(site, problems)
        self.seed = check_int("the seed", seed, 0, 2**63 - 1)

    def _values(self, scene: Scene, run: Run, at: slice) -> Tensor:
        key = "resample", id(self._given), self.seed
        whole = Site(self.site.kind, self.site.layer)

        def draw() -> Pairs:
            return draw_lenders(scene.pairs.grids, self._source(scene), self.seed)

        def lent() -> Tensor:
            lenders = scene.once(key, draw)[at]
            return lend(scene.model, lenders, [whole], run.length, run.pairs.grids)[whole]

        return self.site.carried(scene.once((*key, whole), lent, run))
