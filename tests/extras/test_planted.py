"""Each instrument must find what was planted, and nothing else."""

import numpy as np
import pytest

import sudoku_interp as si
from sudoku_interp.report.wording import HYPOTHESES

DIGIT_HEAD, ROW_HEAD = si.Site("z", 0, "readout", 0), si.Site("z", 0, "readout", 1)
BLOCKER_HEAD, DECIDER = si.Site("z", 1, "readout", 0), si.Site("mlp_out", 1, "readout")
TRAINED, HELD_OUT = 3, 4
TWINS = si.make_twins(8, line=None)
FAILING = TWINS.with_digit(HELD_OUT)


@pytest.fixture(scope="module")
def sound():
    return si.planted_model(None, device="cpu")


def named(frame, column, label="site", least=0.5):
    return set(frame[frame[column].abs() > least][label])


def test_the_fault_is_in_held_out_hidden_singles_alone(faulty, sound):
    for model, held_out in ((faulty, False), (sound, True)):
        scores = si.evaluate(model, n=16).scores
        right = {name: scores[name]["whole_sequence"] == 1 for name in scores}
        assert (right["within"], right["naked_single"], right["held_out"]) == (True, True, held_out)


def test_patching_names_the_faulty_head(faulty, sound):
    sites = si.make_sites(faulty, ["candidate", "question", "row", "readout"], ["z", "mlp_out"])
    found, none = (si.patch_naked_into_hidden(m, FAILING, sites) for m in (faulty, sound))
    frame = found.to_frame().query("direction == 'naked into hidden'")
    assert named(frame, "repair", least=0.05) == {str(DIGIT_HEAD)}
    # The head that finds the blocker restores the answer too, but only by copying it.
    assert str(BLOCKER_HEAD) in named(frame, "leakage")
    assert (none.effect[0] - none.leakage[0]).mean(axis=1).max() < 0.1
    assert none.to_frame()["repair"].isna().all()


def test_path_patching_names_the_one_path(faulty, sound):
    pairs = si.Pairs(FAILING.as_naked_singles().blocked, FAILING.blocked, FAILING.line)
    senders = [si.Site("z", 0, "readout", head) for head in range(faulty.cfg.n_heads)]
    for model, expected in ((faulty, {f"{DIGIT_HEAD} > L1H0 q at all"}), (sound, set())):
        frame = si.patch_paths(model, pairs, senders).to_frame()
        frame["path"] = frame["sender"] + " > " + frame["receiver"]
        assert named(frame, "effect", "path") == expected


def test_ablation_treats_digits_unequally_only_in_the_fault_s_route(faulty, sound):
    def unequal(model):
        result = si.digit_rotation(model, TWINS.blocked, ["zero"], role="all")
        frame = result.to_frame().query("ablation == 'zero'")
        change = frame.pivot_table("margin_change", ["layer", "head"], "digit")
        lost = change[TRAINED] - change[HELD_OUT]
        return set(change.index[lost.abs() > 0.5]), change

    heads, change = unequal(faulty)
    # Only without the faulty head, or the head that it feeds, do all digits fare alike.
    idle = {head for head in heads if abs(change.loc[head, HELD_OUT]) < 0.1}
    assert idle == {(site.layer, site.head) for site in (DIGIT_HEAD, BLOCKER_HEAD)}
    assert unequal(sound)[0] == set()


def test_knock_out_and_forcing_name_the_heads_that_look(faulty):
    working = TWINS.with_digit(TRAINED)
    for to, head in (("candidate", "L0H0"), ("row", "L0H1"), ("blocker", "L1H0")):
        frame = si.knock_out(faulty, working, to).to_frame()
        assert named(frame, "recovery", least=0.05) == {f"{head} pattern at readout"}
    frame = si.force_attention(faulty, FAILING, "candidate").to_frame()
    assert named(frame, "recovery", least=0.05) == {"L0H0 pattern at readout"}
    assert frame["recovery"].max() == pytest.approx(1, abs=0.02)
    # Forced onto that cell, the head sees a clue in both twins.
    frame = si.force_attention(faulty, FAILING, "blocker").to_frame()
    assert named(frame, "recovery", least=0.05) == set()


def test_lens_and_attribution_name_the_deciding_mlp(sound):
    for probe in (si.logit_lens, si.logit_attribution):
        assert named(probe(sound, TWINS).to_frame(), "value", "label", 0.1) == {"L1 MLP"}


def test_probes_find_each_fact_where_it_is_written(faulty):
    train, test = si.make_twins(40, line=None, seed=1), si.make_twins(16, line=None, seed=2)
    tests = {"trained": test.with_digit(TRAINED), "held out": test.with_digit(HELD_OUT)}
    blocked = si.linear_probe(faulty, "blocked", train.with_digit(1), tests)
    expected = [[0.5, 0.5, 0.5, 1, 1], [0.5] * 5]
    np.testing.assert_allclose(blocked.accuracy, expected, atol=0.04)
    assert blocked.control.max() < 0.85
    digit = si.linear_probe(faulty, "candidate", train.as_naked_singles(), tests)
    fetched = digit.points.index("L0 attention")
    assert digit.accuracy[0, fetched] == 1
    assert max(digit.accuracy[0, fetched - 1], digit.accuracy[1, fetched]) < 0.6


@pytest.mark.slow
def test_the_traced_circuit_is_the_planted_one(sound):
    twins, fresh = (si.make_twins(24, line=None, seed=seed) for seed in (1, 2))
    circuit = si.trace_circuit(sound, twins, fresh, keep=0.9, steps=60)
    jobs = {site: (circuit.job(i), circuit.reads(i)[:1]) for i, site in enumerate(circuit.sites)}
    assert jobs.pop(DIGIT_HEAD) == ("carries the digit", ["candidate"])
    assert jobs.pop(ROW_HEAD) == ("carries the row", ["row"])
    assert jobs.pop(BLOCKER_HEAD) == ("finds the blocker", ["blocker"])
    assert jobs.pop(DECIDER) == ("works out the answer", [])
    # The decider must also know that the cell is empty, and that an answer is due.
    assert set(jobs) <= {si.Site("z", 1, "readout", 1), si.Site("mlp_out", 0, "readout")}
    assert circuit.faithfulness["value"] > 0.9
    assert circuit.random.max() < 0.1 * circuit.whole.mean()
    assert circuit.plot().axes


@pytest.mark.slow
def test_localise_names_the_faulty_head_and_clears_the_sound_model(faulty, sound):
    diagnosis = si.localise(faulty, n_twins=4)
    assert diagnosis.verdict == "localised"
    for case in diagnosis.report["cases"]:
        assert [(c["layer"], c["head"]) for c in case["repair"]["components"]] == [(0, 0)]
    assert si.localise(sound, n_twins=2).verdict == "no failure"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["addressing", "transport", "matching", "context"])
def test_localise_names_each_planted_fault_and_no_other(fault):
    diagnosis = si.localise(si.planted_model(fault, device="cpu"), n_twins=4)
    for case in diagnosis.report["cases"]:
        verdicts = {row["hypothesis"]: row["verdict"] for row in case["hypotheses"]}
        assert [name for name in verdicts if verdicts[name] == "supported"] == [fault]
    said = {name for name, words in HYPOTHESES.items() if words[1:] in diagnosis.headline}
    assert said == {fault} - {"addressing"}
    assert ("looks most at word 0, <SOS>" in diagnosis.headline) == (fault == "addressing")
