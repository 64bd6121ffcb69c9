"""Roles of one's own, the peers by house, and the sites of a cell's row and column."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import sudoku_interp as si
from sudoku_interp import InputError, Site
from sudoku_interp.tasks.vocabulary import NO, YES

TWINS = si.make_twins(8, line=None)
PROBLEMS = si.hidden_singles(6)
PAIRS = si.Pairs(PROBLEMS[::-1], PROBLEMS)
ROW, COLUMN = np.divmod(np.arange(36), 6)
HOUSE = {"row": ROW, "column": COLUMN, "box": ROW // 2 * 2 + COLUMN // 3}


def queried(problems, lines):
    return problems.cells[np.arange(len(problems)), lines - 1]


def blockers(problems, lines):
    cell = queried(problems, lines)[:, None]
    near = np.any([house == house[cell] for house in HOUSE.values()], axis=0)
    return near & (problems.grids == problems.digits[:, None]) & (np.arange(36) != cell)


def digit_token(problems, lines):
    return np.arange(problems.tokens.shape[1]) == 36 + problems.format.position("candidate")


BLOCKER = si.Role("mine", blockers)
DIGIT = si.Role("digit", digit_token)


def swept(model, role):
    sites = si.make_sites(model, role, ["resid_pre", "v"])
    return si.patch_twins(model, TWINS.as_naked_singles().with_digit(1), TWINS, sites).effect


USES = {
    "patch": lambda m, r: si.patch(m, TWINS, si.make_sites(m, r, "resid_pre")).effect,
    "patch_twins": swept,
    "knock_out": lambda m, r: si.knock_out(m, TWINS, r).effect,
    "activations": lambda m, r: si.activations(m, TWINS, Site("z", 1, r)),
    "run": lambda m, r: si.run(m, TWINS, [si.Mean(Site("resid_pre", 1, r))]),
    "attention": lambda m, r: si.attention_patterns(m, TWINS, r).weights,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("role", "name"), [(BLOCKER, "blocker"), (DIGIT, "candidate")])
def test_a_role_of_ones_own_acts_as_the_built_in_role_with_the_same_tokens(model, use, role, name):
    with si.memory_budget(0.01):
        assert_allclose(USES[use](model, role), USES[use](model, name), atol=1e-5)


def test_a_role_of_ones_own_acts_while_the_model_writes(trained):
    def reply(*roles):
        zeros = [si.Zero(Site("embed", 0, role)) for role in roles]
        return trained.solve(TWINS.blocked[0], interventions=zeros).text

    assert reply(DIGIT) == reply("candidate") != reply()


def test_two_roles_of_one_name_are_not_confused(model):
    sites = [Site("resid_pre", 1, si.Role("same", f)) for f in (blockers, digit_token)]
    expected = [Site("resid_pre", 1, role) for role in (BLOCKER, DIGIT)]
    assert_array_equal(
        si.patch(model, PAIRS, sites).effect, si.patch(model, PAIRS, expected).effect
    )


def test_a_result_keeps_the_name_of_a_role_and_a_pickle_keeps_its_function(model, tmp_path):
    result = si.patch(model, TWINS, Site("resid_pre", 0, BLOCKER))
    result.save(tmp_path / "result")
    loaded = si.Result.load(tmp_path / "result")
    assert loaded.to_frame().equals(result.to_frame())
    assert loaded.to_frame()["role"].tolist() == ["mine"]
    with pytest.raises(InputError, match="give the Role and not its name"):
        si.patch(model, TWINS, loaded.groups)
    assert pickle.loads(pickle.dumps(BLOCKER)).function is blockers


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("blocker", blockers, "name of a built-in role"),
        ("mine", None, "takes a name and a function"),
        ("mine", lambda problems, lines: problems.grids, "must return bools of shape"),
        ("mine", lambda problems, lines: np.zeros(36, bool), "no token"),
        ("mine", lambda problems, lines: problems.grids > problems.grids[-1], "alone than in a"),
    ],
)
def test_a_bad_role_is_refused(model, name, function, message):
    with pytest.raises(InputError, match=message):
        si.activations(model, PROBLEMS, Site("z", 0, si.Role(name, function)))


@pytest.mark.parametrize("house", HOUSE)
def test_peers_share_a_house_with_the_queried_cell_and_hold_its_blocker(house):
    twins = si.make_twins(40, line=None)
    cell = queried(twins.blocked, twins.line)[:, None]
    mask = si.Pairs(twins.free, twins.blocked, twins.line).tokens_with(f"{house}_peers")
    assert_array_equal(mask[:, :36], (HOUSE[house] == HOUSE[house][cell]) & (np.arange(36) != cell))
    assert not mask[:, 36:].any()
    changed = (twins.blocked.grids != twins.free.grids).argmax(axis=1)
    shares = {name: each[changed] == each[cell[:, 0]] for name, each in HOUSE.items()}
    assert (shares["box"] & shares["row"]).any()
    shares["box"] &= ~shares["row"] & ~shares["column"]
    assert_array_equal(twins.blocking_house == house, shares[house])


@pytest.mark.parametrize("kind", ["row_embed", "column_embed"])
@torch.no_grad()
def test_a_cells_row_and_column_are_sites(model, kind):
    table = model.embed.W_row[ROW] if kind == "row_embed" else model.embed.W_column[COLUMN]
    assert si.activations(model, PROBLEMS, Site(kind, 0)).equal(table.expand(6, -1, -1))
    site = Site(kind, 0, "queried_cell")

    def by_hand(new):
        def hook(value, hook):
            value[np.arange(6), PROBLEMS.cells[:, 0]] = new

        logits = model.run_with_hooks(model.to_tokens(PROBLEMS), fwd_hooks=[(site.hook, hook)])
        return logits[:, 51, NO] - logits[:, 51, YES]

    cases = [
        (si.Zero(site), 0),
        (si.Replace(site, table[35]), table[35]),
        (si.Intervention(site, torch.neg), -table[PROBLEMS.cells[:, 0]]),
    ]
    for intervention, new in cases:
        assert_allclose(si.run(model, PROBLEMS, [intervention]), by_hand(new), atol=1e-5)
    written = model.solve(PROBLEMS[0], interventions=[si.Zero(Site(kind, 0))])
    with model.hooks([(site.hook, lambda value, hook: value * 0)]):
        assert written.text == model.solve(PROBLEMS[0]).text
    with pytest.raises(InputError, match="only cells have"):
        si.run(model, PROBLEMS, [si.Zero(Site(kind, 0, "candidate"))])
