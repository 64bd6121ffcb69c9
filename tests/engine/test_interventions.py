"""Each intervention against the same change made with a TransformerLens hook."""

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import InputError, Site
from sudoku_interp.engine.sites import (
    CELL_KINDS,
    EMBEDDING_KINDS,
    HEAD_KINDS,
    KEY_KINDS,
    KINDS,
    NEURON_KINDS,
)
from sudoku_interp.tasks.vocabulary import NO, YES

PROBLEMS, OTHER = si.hidden_singles(6), si.hidden_singles(2, seed=5)[:1]
LINES = np.array([1, 3, 2, 5, 1, 2])
PAIRS = si.Pairs(PROBLEMS.rotate(1), PROBLEMS, LINES)
READ, EACH = 46 + 5 * LINES, np.arange(6)


@st.composite
def sites(draw):
    kind = draw(st.sampled_from([kind for kind in KINDS if kind not in CELL_KINDS]))
    layer = 0 if kind in EMBEDDING_KINDS else draw(st.integers(0, 2))
    head = draw(st.sampled_from([None, 1])) if kind in HEAD_KINDS else None
    role = draw(st.sampled_from(["readout", "candidate", "cells", "other_copies", "all"]))
    width = 24 if kind in NEURON_KINDS else 8 if kind in HEAD_KINDS else 16
    vectors = np.random.default_rng(draw(st.integers(0, 9))).normal(size=(2, width))
    parts = [{}, {"direction": vectors[0]}, {"subspace": vectors}, {"subspace": vectors.T}]
    parts = [{}] if kind in KEY_KINDS else parts + [{"neuron": 5}] * 2 * (kind in NEURON_KINDS)
    return Site(kind, layer, role, head, **draw(st.sampled_from(parts)))


def by_position(site, value):
    return value.transpose(1, 2) if site.kind in KEY_KINDS else value


def hook_for(site, target):
    """`target` takes the whole activation, positions first, and gives what it should become."""

    def hook(value, hook):
        old = by_position(site, value).clone()
        change = target(old) - old
        if site.kind == "attn_scores":
            change = change.where(old.isfinite(), 0)
        if site.spans:
            span = torch.tensor(site.direction or site.subspace, dtype=old.dtype)
            span = span.reshape(-1, 1) if span.ndim == 1 else span.T if len(span) == 2 else span
            change = change @ span @ torch.linalg.pinv(span)
        chosen = torch.zeros_like(old, dtype=torch.bool)
        at = () if site.head is None else (site.head,)
        at = at if site.neuron is None else (site.neuron,)
        chosen[(*np.nonzero(PAIRS.tokens_with(site.role)), *at)] = True
        return by_position(site, torch.where(chosen, old + change, old))

    return site.hook, hook


@torch.no_grad()
def by_hand(model, hooks):
    logits = model.run_with_hooks(model.to_tokens(PROBLEMS), fwd_hooks=hooks)[EACH, READ]
    return (logits[:, NO] - logits[:, YES]).numpy()


def make(model, name, site):
    """An intervention, and the hook that should equal it."""

    def cached(problems):
        tokens, ids = model.to_tokens(problems), model.position_ids(model.to_tokens(PROBLEMS))
        cache = model.run_with_cache(tokens.expand(len(PROBLEMS), -1), position_ids=ids)[1]
        return by_position(site, cache[site.hook])

    def mean():
        """Each problem gets the mean of all six, run with its own position ids."""
        tokens = model.to_tokens(PROBLEMS)
        caches = [
            model.run_with_cache(tokens, position_ids=ids[None])[1]
            for ids in model.position_ids(tokens)
        ]
        return torch.stack([by_position(site, cache[site.hook]).mean(dim=0) for cache in caches])

    own = si.activations(model, PROBLEMS, site, line=LINES)
    intervention, target = {
        "zero": lambda: (si.Zero(site), torch.zeros_like),
        "mean": lambda: (si.Mean(site), lambda x: cached_mean),
        "resample": lambda: (si.Resample(site, OTHER), lambda x: cached_other),
        "replace": lambda: (si.Replace(site, own / 2), lambda x: cached_own / 2),
        "add": lambda: (si.Add(site, own.clamp(min=-1e9) / 4), lambda x: x + cached_own / 4),
        "function": lambda: (si.Intervention(site, lambda x: x / 2), lambda x: x / 2),
    }[name]()
    cached_own = cached(PROBLEMS)
    cached_other = cached(OTHER)
    cached_mean = mean() if name == "mean" else None
    return intervention, hook_for(site, target)


ACTIONS = st.sampled_from(["zero", "mean", "resample", "replace", "add", "function"])


@pytest.mark.parametrize(("norm", "positions"), [ARCHITECTURES[1], *ARCHITECTURES[-3:]])
@settings(max_examples=40)
@given(chosen=st.lists(st.tuples(ACTIONS, sites()), min_size=1, max_size=2))
def test_interventions_equal_hooks_in_run_and_in_a_sweep(norm, positions, chosen):
    spanning = [site.hook for _, site in chosen if site.spans]
    assume(len(set(spanning)) == len(spanning))
    model = tiny_model(norm, positions)
    interventions, hooks = zip(*(make(model, *each) for each in chosen), strict=True)
    expected = [by_hand(model, list(some)) for some in (hooks, hooks[:1], hooks[-1:])]
    with si.memory_budget(0.004):
        assert_allclose(si.run(model, PROBLEMS, interventions, line=LINES), expected[0], atol=2e-4)
    result = si.patch(
        model, PAIRS.with_donor(PROBLEMS), [interventions, interventions[0], interventions[-1]]
    )
    assert_allclose(result.effect[0] + result.recipient, expected, atol=2e-4)


@pytest.mark.parametrize("scheme", ["sinusoidal", "srl", "srl-learned"])
def test_mean_ablating_what_holds_only_a_word_and_its_position_changes_nothing(scheme):
    model = tiny_model(positions=scheme)
    idle = [Site("pos_embed", 0, "text"), Site("q", 0, "row_word")]
    sweep = [si.Mean(site) for site in (*idle, Site("embed", 0, "cells"))]
    effects = np.abs(si.patch(model, si.Pairs(PROBLEMS, PROBLEMS), sweep).effect[0]).max(axis=1)
    assert (effects[:2] < 1e-5).all()
    assert effects[2] > 1e-3


@pytest.mark.parametrize("positions", ["sinusoidal", "srl-learned"])
@settings(max_examples=15)
@given(chosen=st.lists(sites(), min_size=1, max_size=3))
def test_several_sites_give_what_the_model_s_cache_holds(positions, chosen):
    model = tiny_model(positions=positions)
    cache = model.run_with_cache(model.to_tokens(PROBLEMS))[1]
    found = si.activations(model, PROBLEMS, chosen, line=LINES)
    assert list(found) == list(dict.fromkeys(chosen))
    for site, values in found.items():
        where = si.Pairs(PROBLEMS, PROBLEMS, LINES).tokens_with(site.role)
        expected = site.narrow(by_position(site, cache[site.hook])[torch.tensor(where)])
        assert_close(values[~values.isnan()], expected.flatten(), atol=1e-4, rtol=1e-4)


def test_twins_are_patched_from_each_other(model):
    twins = si.make_twins(3, line=None)
    head = Site("z", 1, "readout", 0)
    result = si.patch(model, twins, [head, Site("embed", 0, "cells"), si.Zero(head)])
    into_blocked, into_free = (
        si.patch(model, si.Pairs(*sides, twins.line), head).effect[0, 0]
        for sides in ((twins.free, twins.blocked), (twins.blocked, twins.free))
    )
    whole = si.twin_difference(model, twins)
    zeroed = si.run(model, twins, [si.Zero(head)])
    expected = [into_blocked - into_free, -2 * whole, zeroed - whole]
    assert_allclose(result.effect[0], expected, atol=1e-5)
    assert_allclose(result.gap[0], -2 * whole, atol=1e-5)
    assert result.metric == "twin difference"


@given(site=sites())
def test_a_donor_s_patch_reaches_every_kind_of_site(site):
    model = tiny_model()
    donors = by_position(site, model.run_with_cache(model.to_tokens(PAIRS.donor))[1][site.hook])
    result = si.patch(model, PAIRS, site)
    expected = by_hand(model, [hook_for(site, lambda x: donors)])
    assert_allclose(result.effect[0, 0] + result.recipient[0], expected, atol=2e-4)


def test_two_interventions_at_one_site_act_in_order(model):
    site = Site("mlp_out", 1, "readout")
    zero, add = si.Zero(site), si.Add(site, torch.arange(16.0))
    first, second, alone, nothing = (
        si.run(model, PROBLEMS, each)
        for each in ([zero, add], [add, zero], [si.Replace(site, np.arange(16))], [zero])
    )
    assert_allclose([first, second], [alone, nothing], atol=1e-5)
    assert abs(first - second).min() > 1e-3


def test_activations_are_laid_out_by_role(model):
    cache = model.run_with_cache(model.to_tokens(PROBLEMS))[1]

    def read(*site, **part):
        return si.activations(model, PROBLEMS, Site(*site, **part), line=LINES)

    assert_close(read("post", 2, "readout", neuron=17), cache["post", 2][EACH, READ, 17])
    assert_close(read("pattern", 1, "readout", 0), cache["pattern", 1][EACH, 0, READ])
    assert_close(read("z", 0, "cells"), cache["z", 0][:, :36])
    assert_close(
        read("embed", 0, "candidate", direction=3 * torch.eye(16)[4]), cache["embed"][:, 46, 4]
    )
    assert_close(read("q", 1, "r1c2", 1, subspace=torch.eye(8)[2:5]), cache["q", 1][:, 1, 1, 2:5])
    copies, where = read("resid_pre", 1, "other_copies"), PAIRS.tokens_with("other_copies")
    assert len(set(where.sum(axis=1))) > 1
    assert_close(copies[~copies[..., 0].isnan()], cache["resid_pre", 1][where])


def test_resampling_takes_each_value_from_another_puzzle(model):
    site = Site("resid_post", 2, "readout")
    plain, resampled = (si.run(model, PROBLEMS, each) for each in ([], [si.Resample(site, seed=3)]))
    sources = abs(resampled[:, None] - plain).argmin(axis=1)
    assert_allclose(resampled, plain[sources], atol=1e-5)
    assert (sources // 2 != EACH // 2).all()


def test_in_solve_a_line_s_role_applies_at_every_line(trained):
    yes = trained.tokens_to_residual_directions("yes")
    steer = si.Add(Site("resid_post", 2, "readout"), 1000 * yes)
    for reply in trained.solve(PROBLEMS, interventions=[steer]):
        words = reply.text.split()
        assert [words[at] for at in PROBLEMS.format.line_positions("answer")] == ["yes"] * 5
        assert words[:16] == reply.problem.text.split()[:16]
    one_line = si.Add(Site("resid_post", 2, "line2.readout"), 1000 * yes)
    assert trained.solve(PROBLEMS[0], interventions=[one_line]).text.split()[16:22:5] == [
        "no",
        "yes",
    ]
    assert not trained.is_hooked()
    assert trained.solve(PROBLEMS[0]).correct


def test_in_solve_a_cell_s_role_follows_the_line_being_written(trained):
    naked = si.make_twins(6, line=None).with_digit(1).as_naked_singles()
    # This removes the digit from whichever cells block the line under study.
    blank = si.Add(Site("embed", 0, "blocker"), trained.W_E[0] - trained.W_E[1])
    replies = trained.solve(naked.blocked, interventions=[blank])
    first = [
        reply.text.split()[3 + 5 * line] for reply, line in zip(replies, naked.line, strict=True)
    ]
    assert len(set(naked.line)) > 2
    assert first == ["yes"] * 6


@si.allow_unseen_formats()
def test_a_reply_may_outrun_an_intervention_s_format(trained):
    direct = si.hidden_singles(2, si.Scope(digits=(1,)), steps=False)
    same = si.Intervention(Site("pattern", 0), lambda x: x)
    assert trained.solve(direct, interventions=[same]) == trained.solve(direct)
    assert "can_contain" in trained.solve(direct[0]).text


def test_every_patching_function_takes_a_metric_that_sees_the_unpatched_logits(trained):
    def doubled(logits, pairs, unpatched):
        assert unpatched.shape == logits.shape == (len(pairs), 29)
        return 2 * (logits[:, NO] - logits[:, YES])

    twins, head = si.make_twins(3).with_digit(4), Site("pattern", 1, "readout")
    path = Site("z", 0, "all", 1), Site("q", 1)
    for call in (
        lambda **m: si.run(trained, twins, [si.Zero(head)], **m),
        lambda **m: si.twin_difference(trained, twins, **m),
        lambda **m: si.patch(trained, PAIRS, head, **m).effect,
        lambda **m: si.patch_twins(trained, twins.with_digit(1), twins, head, **m).leakage,
        lambda **m: si.patch_naked_into_hidden(trained, twins, head, **m).gap,
        lambda **m: si.patch_layouts(trained, twins, head, **m).effect,
        lambda **m: si.knock_out(trained, twins, "blocker", head, **m).effect,
        lambda **m: si.force_attention(trained, twins, "candidate", head, **m).donor,
        lambda **m: si.patch_paths(trained, PAIRS, *path, **m).effect,
        lambda **m: si.attribute_paths(trained, PAIRS, *path, **m).effect,
    ):
        usual = call()
        assert abs(usual).max() > 1e-3
        assert_allclose(call(metric=doubled), 2 * usual, atol=0.05 * abs(usual).max())

    def moved(logits, pairs, unpatched):
        return (logits - unpatched)[:, NO] - (logits - unpatched)[:, YES]

    result = si.patch(trained, PAIRS, head, metric=moved)
    assert not result.recipient.any()
    assert_allclose(result.effect, si.patch(trained, PAIRS, head).effect, atol=1e-4)


def test_pairs_of_any_tokens_equal_pairs_of_problems(model):
    tokens = [model.to_tokens(side) for side in (PAIRS.donor, PROBLEMS)]
    pairs = si.Pairs.from_tokens(*tokens, readout=READ, roles={"digit": 46})
    roles = {"digit": "candidate", "position44": "house", "readout": "readout", "r2c2": "r2c2"}
    ours, theirs = (
        si.patch(model, each, si.make_sites(model, names, ["z", "pattern"]))
        for each, names in ((pairs, roles), (PAIRS, roles.values()))
    )
    assert_allclose(ours.effect, theirs.effect, atol=1e-5)
    assert_allclose(
        si.patch_paths(model, pairs).effect, si.patch_paths(model, PAIRS).effect, atol=1e-5
    )
    unnamed = si.patch(model, si.Pairs.from_tokens(*tokens, readout=51)).to_frame()
    assert set(unnamed["role"]) == {f"position{at}" for at in range(36, 52)}


def test_a_sweep_s_table_says_what_was_done_and_survives_saving(model, tmp_path):
    neuron, plane = (
        Site("post", 2, "readout", neuron=7),
        Site("z", 0, "row", 1, subspace=np.eye(8)[:2]),
    )
    si.patch(model, PAIRS, [neuron, si.Zero(neuron), [si.Mean(plane), neuron]]).save(tmp_path / "r")
    result = si.PatchResult.load(tmp_path / "r")
    assert list(result.to_frame()["site"]) == [
        "L2N7 post at readout",
        "zero L2N7 post at readout",
        "mean L0H1 subspace at row + L2N7 post at readout",
    ]
    assert result.groups[2] == (plane, neuron)
    assert "image/png" in result._repr_html_()


STREAM = Site("resid_pre", 1, "readout")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: si.Replace(STREAM, np.zeros(15)), r"shape \[16\] or \[6, 16\]; got \[15\]"),
        (lambda: si.Replace(STREAM, np.zeros((5, 16))), r"got \[5, 16\]"),
        (lambda: si.Replace(STREAM, np.nan), "would put NaN"),
        (lambda: si.Add(STREAM, "far"), "must be a tensor"),
        (lambda: si.Intervention(STREAM, lambda x: None), "not NoneType"),
        (lambda: si.Intervention(STREAM, lambda x: x / 0 * 0), "not numbers"),
        (lambda: si.Mean(STREAM, si.naked_singles(4)), "the same format"),
        (lambda: si.Resample(STREAM, PROBLEMS[:1]), "at least two puzzles"),
        (lambda: si.Zero(Site("post", 0, neuron=24)), "from 0 to 23, not 24"),
        (lambda: si.Zero(Site("z", 0, neuron=1)), "has no neurons"),
        (lambda: si.Zero(Site("embed", 1)), "from 0 to 0"),
        (lambda: si.Zero(Site("z", 0, direction=np.ones(16))), "vectors of 8 numbers"),
        (lambda: si.Zero(Site("z", 0, subspace=np.ones((2, 8)))), "independent"),
        (lambda: si.Zero(Site("z", 0, 51)), "role must be str"),
        (lambda: si.Zero(Site("z", 0, "read_out")), "Did you mean 'readout'"),
        (lambda: STREAM, r"try Zero\(site\)"),
    ],
)
def test_an_intervention_that_cannot_work_is_refused(model, make, message):
    with pytest.raises(InputError, match=message):
        si.run(model, PROBLEMS, [make()])


TWINS, FRESH = (si.make_twins(12, line=None, seed=seed).with_digit(2) for seed in (1, 2))


def test_a_function_gets_one_problem_at_a_time(trained):
    site = si.Site("z", 2, "readout")
    mean = si.Intervention(site, lambda x: x.mean(0).expand_as(x))
    assert_allclose(si.run(trained, TWINS, [mean]), si.run(trained, TWINS), atol=1e-4)


def test_directions_that_overlap_cannot_both_be_set(model):
    a, b, c = (
        si.Site("resid_pre", 1, direction=v) for v in ([1] * 16, [1] + [0] * 15, [0, 1] + [0] * 14)
    )
    with pytest.raises(si.InputError, match="not orthogonal"):
        si.run(model, TWINS, [si.Zero(a), si.Zero(b)])
    with pytest.raises(si.InputError, match="not orthogonal"):
        model.solve(TWINS.free, interventions=[si.Zero(a), si.Zero(b)])
    plane = si.Site("resid_pre", 1, subspace=[b.direction, c.direction])
    both = si.run(model, TWINS, [si.Zero(b), si.Zero(c)])
    assert_allclose(both, si.run(model, TWINS, [si.Zero(plane)]), atol=1e-5)
