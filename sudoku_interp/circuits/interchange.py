"""Interchange interventions: whether some sites carry the variables of a causal model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.tools.analysis.interchange import random_basis

from sudoku_interp.circuits.interchange_result import InterchangeResult
from sudoku_interp.engine.measure import measure
from sudoku_interp.engine.runner import Run
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError, check_choice, check_int, check_type, listed
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.sudoku.geometry import DIGITS
from sudoku_interp.tasks.batch import AnyProblems
from sudoku_interp.tasks.causal_model import CausalModel
from sudoku_interp.tasks.counterfactuals import Drawn, Pool, draw_balanced, make_pools, pair_up
from sudoku_interp.tasks.generate import how_many
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.roles import Line
from sudoku_interp.tasks.vocabulary import NO, NUMERAL, YES

Sites = tuple[Site, ...]
_RANDOM_SETS = 3
#: A yes or no, the new one and the donor's make eight kinds of pair.
_KINDS = 8


def interchange(
    model: HookedSudokuTransformer,
    rules: CausalModel,
    alignment: Mapping[str, Site | Sequence[Site]],
    problems: AnyProblems,
    n: int = 256,
    *,
    donors: AnyProblems | None = None,
    line: Line = 1,
    donor_line: Line | None = None,
    role: str | None = None,
    seed: int = 0,
) -> InterchangeResult:
    """Return how often patching a variable's sites gives the output that `rules` predict.

    `alignment` gives the sites of each variable to test, and they are patched together. Each gets
    `n` pairs, rounded up to a multiple of eight and balanced as `make_counterfactuals` does. The
    model's output is its choice between yes and no at the read-out of `line`. If the last variable
    is a number, `role` names the token before that word, such as "row_word".
    """
    check_model(model)
    own, theirs = make_pools(rules, problems, donors, line, donor_line)
    aligned = _checked(model, rules, alignment)
    n = _KINDS * -(-how_many(n) // _KINDS)
    seed = check_int("the seed", seed, 0)
    is_yes_or_no = own.answers.dtype == bool
    if role is None and not is_yes_or_no:
        raise InputError(
            f"the output {rules.output!r} is a number, so say which token it follows, as in "
            'role="row_word". For a yes or no, return bools.'
        )
    drawn = [_draw(rules, variable, own, theirs, n, seed) for variable in aligned]
    outputs = []
    for sites, some in zip(aligned.values(), drawn, strict=True):
        rng = np.random.default_rng(seed)
        controls = [_random_like(model, sites, rng) for _ in range(_RANDOM_SETS)]
        groups = [sites, *(each for each in controls if set(each) != set(sites))]
        outputs.append(_outputs(model, _crossed(own, theirs, some), groups, role, is_yes_or_no))
    recipients, lenders, answers = (np.stack(each) for each in zip(*drawn, strict=True))
    # Of each four pairs that were run, the first two were drawn and the others are crossed.
    is_drawn = np.arange(2 * n) % 4 < 2
    plain = [each[:, is_drawn] for each in outputs]
    random_sites = np.full(answers.shape, np.nan)
    for index, each in enumerate(plain):
        if len(each) > 3:
            random_sites[index] = (each[3:] == answers[index]).mean(axis=0)
    return InterchangeResult(
        variables=list(aligned),
        sites=[list(map(str, sites)) for sites in aligned.values()],
        recipients=recipients,
        donors=lenders,
        expected=answers.astype(int),
        expected_in_recipient=own.answers[recipients].astype(int),
        expected_in_donor=theirs.answers[lenders].astype(int),
        in_recipient=np.stack([each[0] for each in plain]),
        in_donor=np.stack([each[1] for each in plain]),
        patched=np.stack([each[2] for each in plain]),
        with_other_donor=np.stack([each[2, ~is_drawn] for each in outputs]),
        random_sites=random_sites,
        puzzles=own.puzzles,
        donor_puzzles=theirs.puzzles,
    )


def _checked(
    model: HookedSudokuTransformer,
    rules: CausalModel,
    alignment: Mapping[str, Site | Sequence[Site]],
) -> dict[str, Sites]:
    if not isinstance(alignment, Mapping) or not alignment:
        raise InputError('the alignment must name at least one variable, as {"digit": [site]}.')
    for variable, sites in alignment.items():
        check_choice("variable", variable, rules.variables)
        for site in listed(sites):
            check_type(f"each site of {variable!r}", site, Site, "For a subspace, give found.site.")
            site.check(model)
        if not listed(sites):
            raise InputError(f"the variable {variable!r} needs at least one site.")
    return {variable: tuple(listed(sites)) for variable, sites in alignment.items()}


def _draw(rules: CausalModel, variable: str, own: Pool, theirs: Pool, n: int, seed: int) -> Drawn:
    """Return balanced pairs in a random order. The order of the problems changes none of them."""
    rng = np.random.default_rng(seed)
    orders = [Pairs(pool.problems, pool.problems, pool.lines).order for pool in (own, theirs)]
    drawn = draw_balanced(rules, variable, own[orders[0]], theirs[orders[1]], n, rng)
    mixed = rng.permutation(n)
    return Drawn(
        orders[0][drawn.recipients[mixed]], orders[1][drawn.donors[mixed]], drawn.answers[mixed]
    )


def _crossed(own: Pool, theirs: Pool, drawn: Drawn) -> Pairs:
    """Return each two pairs, followed by the same two with their donors exchanged.

    The runner runs a problem once if it is repeated in a batch, so this control costs little.
    """
    recipients = drawn.recipients.reshape(-1, 2)[:, [0, 1, 0, 1]]
    donors = drawn.donors.reshape(-1, 2)[:, [0, 1, 1, 0]]
    return pair_up(own, theirs, recipients.ravel(), donors.ravel())


def _outputs(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    groups: list[Sites],
    role: str | None,
    is_yes_or_no: bool,
) -> Int[np.ndarray, "row n"]:
    """Return the model's output in the recipients, in the donors, and under each group's patch."""
    read = pairs.readout if role is None else pairs.positions(role)
    if role is not None:
        pairs.check_role(role)
    for site in groups[0]:
        pairs.check_role(site.role)
        where = pairs.where(site.role)
        if not (where & (np.arange(where.shape[1]) <= read[:, None])).any():
            raise InputError(f"{site} comes after the token at which the output is read.")
    words = [NO, YES] if is_yes_or_no else [NUMERAL + digit for digit in DIGITS]
    _require_one_of(words, pairs, read, role)

    def choice(logits: Float[Tensor, "variant batch 1 d_vocab"], run: Run) -> Tensor:
        return logits[:, :, 0, words].argmax(dim=-1)

    chosen = measure(model, pairs, groups, choice, read=read[:, None], with_donors=True)
    return chosen if is_yes_or_no else chosen + 1


def _require_one_of(
    words: list[int], pairs: Pairs, read: Int[np.ndarray, "n"], role: str | None
) -> None:
    following = np.roll(pairs.tokens(), -1, axis=1)[np.arange(len(pairs)), read]
    if not np.isin(following, words).all():
        wanted = "a yes or no" if YES in words else "a number"
        raise InputError(
            f"the causal model's output is {wanted}, but the word after {role or 'readout'!r} is "
            "not. `role` names the token just before the output."
        )


def _random_like(model: HookedSudokuTransformer, sites: Sites, rng: np.random.Generator) -> Sites:
    """Return sites of the same kinds, layers and roles, with the narrowest choice in each redrawn.

    A direction or a subspace is turned at random, and a feature, neuron or head becomes another.
    A whole stream or MLP has no like, and stays as it is.
    """
    seed = int(rng.integers(2**31))
    stand_ins: dict[tuple[str, int], dict[int, int]] = {}
    found = []
    for site in sites:
        if site.direction is not None or site.subspace is not None:
            found.append(_turned(model, site, seed))
        elif (unit := _unit(site)) is None:
            found.append(site)
        else:
            if (key := (unit, site.layer)) not in stand_ins:
                alike = [each for each in sites if (_unit(each), each.layer) == key]
                stand_ins[key] = _others(model, alike, unit, rng)
            found.append(replace(site, **{unit: stand_ins[key][getattr(site, unit)]}))  # type: ignore[arg-type]
    return tuple(found)


def _unit(site: Site) -> str | None:
    return next((u for u in ("feature", "neuron", "head") if getattr(site, u) is not None), None)


def _others(
    model: HookedSudokuTransformer, sites: list[Site], unit: str, rng: np.random.Generator
) -> dict[int, int]:
    """Return a stand-in for each unit of these sites, from outside them as far as that can be."""
    if unit == "feature":
        count = min(len(site.autoencoder.frequency) for site in sites)
    else:
        count = model.cfg.n_heads if unit == "head" else model.cfg.d_mlp
    taken = sorted({getattr(site, unit) for site in sites})
    order = sorted(rng.permutation(count).tolist(), key=lambda each: each in taken)
    return dict(zip(taken, order, strict=False))


def _turned(model: HookedSudokuTransformer, site: Site, seed: int) -> Site:
    """Return a site under a random rotation. One seed keeps orthogonal subspaces orthogonal."""
    width = site.shape(model, 1)[-1]
    turned = replace(site, head=None).narrow(random_basis(width, width, seed))
    if site.direction is not None:
        return replace(site, direction=turned)
    return replace(site, subspace=turned.T)
