import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, GRID, POST_NORM_QUICK, tiny_model
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp import InputError, Pairs, Site
from sudoku_interp.engine import packing, runner
from sudoku_interp.engine.edits import Edit
from sudoku_interp.engine.sites import HEAD_KINDS, STREAM_KINDS
from sudoku_interp.model.memory import pair_batches
from sudoku_interp.tasks.roles import CELL_ROLES, cell_roles
from sudoku_interp.tasks.vocabulary import NO, YES

TWINS = si.make_twins(5, line=None)
ROLES = [
    "all",
    "cells",
    "text",
    "blocker",
    "other_peers",
    "sos",
    "candidate",
    "row",
    "readout",
    "eos",
]
# The last donor equals its recipient in most places, which the engine skips.
DONORS = [TWINS.with_digit(2).as_naked_singles(lines=lines) for lines in (1, 5)] + [TWINS]


@st.composite
def sites(draw):
    kind = draw(st.sampled_from(STREAM_KINDS + HEAD_KINDS))
    head = draw(st.sampled_from([None, 0, 1])) if kind in HEAD_KINDS else None
    return Site(kind, draw(st.integers(0, 2)), draw(st.sampled_from(ROLES)), head)


@torch.no_grad()
def with_plain_hooks(model, pairs, group):
    """One pair and one token at a time, with TransformerLens's hooks."""
    found = []
    for i in range(len(pairs)):
        _, cache = model.run_with_cache(model.to_tokens(pairs.donor[i]))
        source, hooks = pairs.source[i].tolist(), []
        for site in group:

            def put(value, hook, site=site, i=i, cache=cache, source=source):
                heads = slice(None) if site.head is None else site.head
                for at in np.flatnonzero(pairs.where(site.role)[i]):
                    if site.kind == "pattern":
                        row = cache[hook.name][0, heads, source[at]][..., source]
                        row = row * (torch.tensor(source) >= 0)
                        value[0, heads, at] = row / row.sum(-1, keepdim=True)
                    elif site.kind == "attn_scores":
                        row, own = (
                            cache[hook.name][0, heads, source[at]][..., source],
                            value[0, heads, at],
                        )
                        value[0, heads, at] = row.where(
                            (torch.tensor(source) >= 0) & own.isfinite(), own
                        )
                    else:
                        value[0, at, heads] = cache[hook.name][0, source[at], heads]

            hooks.append((site.hook, put))
        logits = model.run_with_hooks(model.to_tokens(pairs.recipient[i]), fwd_hooks=hooks)
        found.append(logits[0, pairs.readout[i], NO] - logits[0, pairs.readout[i], YES])
    return torch.stack(found).numpy()


@pytest.mark.parametrize(("norm", "positions"), POST_NORM_QUICK)
@settings(max_examples=30)
# Scores for keys that the donor lacks must follow the earlier patch.
@example(groups=[[Site("resid_pre", 0, "all"), Site("attn_scores", 0, "all")]], donor=DONORS[0])
@given(
    groups=st.lists(st.lists(sites(), min_size=1, max_size=3), min_size=1, max_size=3),
    donor=st.sampled_from(DONORS),
)
def test_the_engine_equals_plain_hooks(norm, positions, groups, donor):
    model = tiny_model(norm, positions)
    pairs = Pairs(donor.free, TWINS.blocked, TWINS.line, donor.line)
    result = si.patch(model, pairs, groups)
    expected = [with_plain_hooks(model, pairs, group) for group in groups]
    assert_allclose(result.effect[0] + result.recipient, expected, atol=1e-4)


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
def test_sites_that_share_a_pass_do_not_see_each_other(norm, positions, monkeypatch):
    model = tiny_model(norm, positions)
    # The first two pairs are equal throughout, so their rows are skipped.
    donors = si.Problems.of([TWINS.blocked[:2], TWINS.free[2:].rotate(1)])
    pairs = Pairs(donors, TWINS.blocked, TWINS.line)
    sweep = si.make_sites(model, ["r2c2", "candidate", "readout"], STREAM_KINDS + HEAD_KINDS[:-1])
    sweep = [sweep[i] for i in np.random.default_rng(0).permutation(len(sweep))]
    passes = []
    monkeypatch.setattr(runner, "pack_tokens", lambda model: 400)
    monkeypatch.setattr(runner, "Pack", lambda *args: passes.append(args) or packing.Pack(*args))
    packed = si.patch(model, pairs, sweep).effect
    assert 0 < len(passes) < len(sweep) / 10
    with model.hooks([("hook_embed", lambda value, hook: value)]):
        assert_allclose(packed, si.patch(model, pairs, sweep).effect, atol=1e-4)
    assert np.abs(packed[..., 2:]).max() > 0.01


def test_chunks_and_a_users_hooks_change_nothing(model):
    pairs = Pairs(TWINS.blocked.rotate(1), TWINS.free, TWINS.line)
    sweep = si.make_sites(model, ["candidate", "blocker"])
    expected = si.patch(model, pairs, sweep).effect
    with si.memory_budget(0.002):
        assert len(pair_batches(model, len(pairs))) == 3
        assert_allclose(si.patch(model, pairs, sweep).effect, expected, atol=1e-4)
    with si.memory_budget(1e-6), pytest.raises(InputError, match="over the memory budget"):
        si.patch(model, pairs, sweep)
    shapes = set()
    model.add_hook("blocks.2.hook_resid_post", lambda value, hook: shapes.add(value.shape[1]))
    assert_allclose(si.patch(model, pairs, sweep).effect, expected, atol=1e-4)
    assert min(shapes) > 36
    assert len(model.hook_dict["blocks.2.hook_resid_post"].fwd_hooks) == 1


def test_a_users_hook_is_honoured(model):
    pairs = Pairs(TWINS.blocked.rotate(1), TWINS.free)
    with model.hooks([("blocks.2.hook_resid_post", lambda value, hook: value * 0)]):
        assert_allclose(si.patch(model, pairs).effect, 0, atol=1e-6)


def test_no_hook_remains_after_an_exception(model, monkeypatch):
    def interrupt(*args):
        assert model.is_hooked()
        raise KeyboardInterrupt

    monkeypatch.setattr(Edit, "blended", interrupt)
    with pytest.raises(KeyboardInterrupt):
        si.patch(model, Pairs(TWINS.blocked, TWINS.free), Site("mlp_out", 1, "readout"))
    assert not model.is_hooked()


def test_a_self_patch_changes_nothing_and_a_full_patch_gives_the_donor(model):
    assert_allclose(
        si.patch(model, Pairs(TWINS.blocked, TWINS.blocked, TWINS.line)).effect, 0, atol=1e-4
    )
    result = si.patch(model, Pairs(TWINS.blocked.rotate(2), TWINS.free), Site("resid_pre", 1))
    assert np.abs(result.gap).mean() > 1e-3
    assert_allclose(result.effect[:, 0], result.gap, atol=1e-4)


def test_tokens_are_matched_by_role(model):
    naked = TWINS.as_naked_singles(lines=1)
    pairs = Pairs(naked.blocked, TWINS.blocked, TWINS.line, naked.line)
    mine, theirs = pairs.recipient.tokens, pairs.donor.tokens
    for role in ["cells", *pairs.shared_roles, "answer"]:
        rows, at = np.nonzero(pairs.where(role))
        assert len(rows) == len(pairs) * (36 if role == "cells" else 1)
        assert (mine[rows, at] == theirs[rows, pairs.source[rows, at]]).all()
    notes = " ".join(si.patch(model, pairs, Site("pattern", 0, "readout")).notes)
    assert "Only the recipient has: task, goal_word" in notes
    assert "rescales" in notes


def test_a_sweep_of_every_token_at_every_read_out(model):
    pairs = Pairs(TWINS.blocked.rotate(1), TWINS.free)
    sweep = si.make_sites(model, pairs.token_roles, "mlp_out")
    assert len(sweep) == 3 * 76
    lines = [
        si.patch(model, Pairs(pairs.donor, pairs.recipient, line), sweep) for line in range(1, 6)
    ]
    together = si.patch(model, pairs, sweep, all_lines=True)
    assert_allclose(together.effect, np.mean([r.effect for r in lines], axis=0), atol=1e-4)
    assert_allclose(together.donor, np.mean([r.donor for r in lines], axis=0), atol=1e-4)
    with pytest.raises(InputError, match="same lines"):
        si.patch(model, Pairs(DONORS[0].free, TWINS.free), all_lines=True)


def test_a_custom_metric(model):
    def yes_logit(logits, pairs):
        return logits[:, YES]

    pairs = Pairs(TWINS.blocked.rotate(1), TWINS.free)
    result = si.patch(model, pairs, Site("mlp_out", 0), metric=yes_logit)
    assert result.metric == "yes_logit"
    assert_allclose(
        result.donor[0], model(model.to_tokens(pairs.donor))[:, 51, YES].detach(), atol=1e-5
    )
    with pytest.raises(InputError, match=r"shape \[5\]"):
        si.patch(model, pairs, metric=lambda logits, pairs: logits.mean())


@pytest.mark.parametrize("puzzles", [None, [GRID, GRID.rotate(1)]])
def test_twins_differ_in_one_blocker(puzzles):
    twins = si.make_twins(200, line=None, puzzles=puzzles)
    each, differ = np.arange(len(twins)), twins.blocked.grids != twins.free.grids
    assert set(twins.line) == {1, 2, 3, 4, 5}
    assert (differ.sum(axis=1) == 1).all()
    assert (differ == (cell_roles(twins.blocked, twins.line) == CELL_ROLES.index("blocker"))).all()
    assert not twins.blocked.line_answers[each, twins.line - 1].any()
    assert twins.free.line_answers[each, twins.line - 1].all()
    for blocked, free, line in zip(twins.blocked, twins.free, twins.line, strict=True):
        end = blocked.roles.index(f"line{line}.answer")
        assert blocked.text.split()[:end] == free.text.split()[:end]
    assert len(set(twins.puzzles)) == (1 if puzzles else 200)
    assert twins.dropped > 0


def test_a_copied_answer_is_leakage_and_not_repair(trained):
    twins = si.make_twins(12).with_digit(1)
    sweep = [Site("resid_post", 2, "readout"), Site("resid_pre", 1, "candidate")]
    result = si.patch_twins(trained, twins.as_naked_singles(), twins, sweep)
    assert_allclose(result.recipient[0], si.twin_difference(trained, twins), atol=1e-3)
    assert result.recipient.mean() > 5
    assert_allclose(result.leakage[0, 0], result.donor[0] - result.recipient[0], atol=1e-3)
    assert abs(result.leakage[0, 1].mean()) < 0.2 * result.donor.mean()


def test_both_experiments_run_both_ways(trained):
    twins, site = si.make_twins(6).with_digit(4), Site("resid_post", 2, "readout")
    transfer, layouts = (
        si.patch_naked_into_hidden(trained, twins, site),
        si.patch_layouts(trained, twins, site),
    )
    assert transfer.directions == ["naked into hidden", "hidden into naked"]
    assert layouts.directions == ["unpadded into padded", "padded into unpadded"]
    for result in (transfer, layouts):
        assert_allclose(result.donor, result.recipient[::-1], atol=1e-3)
        assert_allclose(result.effect[:, 0], result.donor - result.recipient, atol=1e-3)
    within = np.mean(
        [si.twin_difference(trained, twins.with_digit(d)) for d in (1, 2, 3, 6)], axis=0
    )
    assert_allclose(transfer.gap[0], within - transfer.recipient[0], atol=1e-3)


def test_a_gap_near_zero_gives_no_ratio(model):
    frame = si.patch_twins(model, TWINS, TWINS, Site("z", 0, "row", 1)).to_frame()
    assert frame["recovery"].isna().all()


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (lambda: Site("z", 3), "layer must be .* 0 to 2, not 3"),
        (lambda: Site("z", 0, head=2), "head must be .* 0 to 1, not 2"),
        (lambda: Site("mlp_out", 0, head=0), "has no heads"),
        (lambda: Site("resid", 0), "Did you mean 'resid_"),
        (lambda: Site("z", 0, "read_out"), "Did you mean 'readout'"),
        (lambda: Site("z", 0, "goal_row"), "no counterpart"),
        (lambda: Site("z", 0, "blocker"), "nothing would be patched"),
        (lambda: [], "at least one site"),
    ],
)
def test_a_patch_that_cannot_work_is_an_error(model, site, message):
    pairs = Pairs(TWINS.as_naked_singles().free, TWINS.free, TWINS.line)
    with pytest.raises(InputError, match=message):
        si.patch(model, pairs, site())


def test_bad_pairs_and_training_mode_are_errors(model):
    with pytest.raises(InputError, match="cannot pair 2 donors with 5"):
        Pairs(TWINS.blocked[:2], TWINS.free)
    with pytest.raises(InputError, match="no lines to align"):
        Pairs(si.hidden_singles(5, steps=False), TWINS.free)
    with pytest.raises(InputError, match="eval mode"):
        si.patch(model.train(), Pairs(TWINS.blocked, TWINS.free))
