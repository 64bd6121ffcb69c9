"""Inputs that once gave a wrong number, lost work or a raw error, each with its right result."""

import json
import os
import shutil
import tracemalloc
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from conftest import ROOT, tiny_model, tiny_recipe
from sweeping import probe_file, training_file
from torch.testing import assert_close
from transformer_lens import patching
from transformer_lens.head_detector import detect_head
from typer.testing import CliRunner

import sudoku_interp as si
from sudoku_interp import InputError
from sudoku_interp.cli.app import app
from sudoku_interp.cli.localise import _new_folder
from sudoku_interp.report.diagnosis import claim_report_folder
from sudoku_interp.storage.checkpoints import read_checkpoint
from sudoku_interp.sweeps.plan import SweepFile

load = si.HookedSudokuTransformer.from_pretrained
TWINS = si.make_twins(3)
PROBLEMS = TWINS.blocked


def train(out, condition="digits-unpadded", **options):
    options = {"recipe": tiny_recipe(), "steps": 2, "progress": False, "device": "cpu", **options}
    return si.train(condition, out, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    "setting",
    [
        {"positional_embedding_type": "rotary"},
        {"attn_only": True},
        {"normalization_type": None},
        {"gated_mlp": True},
        {"n_key_value_heads": 1},
        {"n_ctx": 128},
    ],
)
def test_a_setting_that_the_model_would_ignore_is_refused(setting):
    with pytest.raises(InputError, match=f"does not take {min(setting)}="):
        si.SudokuConfig(**setting)


@pytest.mark.parametrize(
    "attach",
    [
        lambda m, names: m.add_hook(names, lambda x, hook: x),
        lambda m, names: m.run_with_hooks(m.to_tokens(PROBLEMS), fwd_hooks=[(names, print)]),
        lambda m, names: m.run_with_cache(m.to_tokens(PROBLEMS), names_filter=names),
        lambda m, names: m.add_caching_hooks(names),
    ],
)
def test_hooks_that_could_never_fire_are_refused(model, attach):
    with pytest.raises(InputError, match="set_use_attn_result"):
        attach(model, lambda name: name.endswith("hook_result"))
    with pytest.raises(InputError, match="Did you mean 'hook_embed'"):
        attach(model, "hook_embd")
    with pytest.raises(InputError, match="matches no hook"):
        attach(model, lambda name: False)


@pytest.mark.parametrize("recipe", ["fast-1", "fast-2"])
def test_attributions_add_up_or_are_refused(recipe):
    model, unfolded = (load("digits-unpadded", recipe=recipe, fold_ln=x) for x in (True, False))
    logits, cache = model.run_with_cache(model.to_tokens(PROBLEMS))
    stack, no = cache.decompose_resid(pos_slice=51), model.to_single_token("no")
    for parts in (stack, cache["resid_post", 2][None, :, 51]):
        total = cache.logit_attrs(parts, "no", pos_slice=51).sum(dim=0)
        assert_close(total + model.b_U[no], logits[:, 51, no], atol=1e-4, rtol=0)
    for raw in (cache["mlp_out", 2][None, :, 51], cache.decompose_resid(2, pos_slice=51)):
        with pytest.raises(InputError, match="not passed through the later norms"):
            cache.logit_attrs(raw, "no", pos_slice=51)
    cache = unfolded.run_with_cache(model.to_tokens(PROBLEMS))[1]
    with pytest.raises(InputError, match="fold_ln=True"):
        cache.logit_attrs(cache.decompose_resid(pos_slice=51), "no", pos_slice=51)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_transformer_lens_s_direct_paths_refuse_post_norm_only(norm):
    model = tiny_model(norm, n_layers=2)
    tokens = model.to_tokens(PROBLEMS)
    caches = [model.run_with_cache(tokens)[1]] * 2
    refusal = pytest.raises(ValueError, match="normalized or scaled before the residual add")
    with refusal if norm == "post" else nullcontext():
        patching.get_act_patch_direct_path(model, tokens, *caches, torch.mean, 0, 0, verbose=False)


def test_transformer_lens_s_idioms(model):
    tokens = model.to_tokens(PROBLEMS)
    loss, cache = model.run_with_cache(tokens, incl_bwd=True, return_type="loss")
    chosen = model(tokens).log_softmax(dim=-1)[:, 36:-1].take_along_dim(tokens[:, 37:, None], 2)
    assert_close(loss, -chosen.mean())
    assert_close(cache["hook_pos_embed_grad"], cache["hook_embed_grad"])
    assert_close(model(tokens, stop_at_layer=-1), cache["resid_pre", 2])
    assert_close(model.W_pos, cache["hook_pos_embed"][0])
    attention = model.blocks[1].attn
    assert_close(model.QK.AB[1], attention.W_Q @ attention.W_K.mT)
    assert_close(model.OV.AB[1], attention.W_V @ attention.W_O)
    assert (model.W_in.shape, model.W_out.shape) == ((3, 16, 24), (3, 24, 16))
    onto = torch.randn(16, 2)
    for project in (cache.stack_neuron_results, cache.get_full_resid_decomposition):
        assert_close(
            *(project(2, pos_slice=51, project_output_onto=x) for x in (onto, onto.double()))
        )


@pytest.mark.parametrize("batched", [True, False])
def test_split_inputs_do_not_change_a_decomposition(batched):
    model, found = tiny_model("pre"), []
    for split in (False, True):
        model.set_use_split_qkv_input(split)
        cache = model.run_with_cache(model.to_tokens(PROBLEMS[0]), remove_batch_dim=not batched)[1]
        found.append(cache.decompose_resid(1, apply_ln=True, pos_slice=-1))
    assert_close(*found)


def test_a_query_with_every_key_masked_attends_to_nothing(model):
    def blind(scores, hook):
        scores[:, 1, 51] = -torch.inf

    tokens = model.to_tokens(PROBLEMS)
    with model.hooks([("blocks.0.attn.hook_attn_scores", blind)]):
        found = si.run(model, PROBLEMS)
        assert model(tokens).isfinite().all()
    np.testing.assert_allclose(
        found, si.run(model, PROBLEMS, [si.Zero(si.Site("z", 0, "readout", 1))]), atol=1e-5
    )


def test_weights_that_are_not_finite_are_refused_everywhere(model, tmp_path):
    model.declare_training("digits-unpadded")
    with pytest.raises(InputError, match="diverged"):
        si.fine_tune(model, PROBLEMS, steps=3, rate=1e30)
    model.save(tmp_path / "m")
    checkpoint = read_checkpoint(tmp_path / "m")
    checkpoint.weights["blocks.1.mlp.b_in"][0] = np.nan
    checkpoint.write(tmp_path / "m")
    model.blocks[1].mlp.b_in.data[0] = np.nan
    for call in (
        lambda: load(tmp_path / "m"),
        lambda: model.save(tmp_path / "n"),
        lambda: si.evaluate(model, n=2),
        lambda: si.localise(model),
    ):
        with pytest.raises(InputError, match=r"blocks\.1\.mlp\.b_in"):
            call()


def test_scores_are_dropped_only_when_the_weights_change(tmp_path):
    model = load("digits-unpadded", device="cpu")
    model.double().save(tmp_path / "same")
    model.W_U.data[0, 0] += 1
    model.save(tmp_path / "edited")
    same, edited = (load(tmp_path / name).provenance for name in ("same", "edited"))
    assert same == model.provenance
    assert (edited.scores, edited.edits) == ({}, ["changed by hand"])


def test_a_model_that_could_not_be_loaded_is_not_saved(model, tmp_path):
    model.blocks[0].mlp.b_in = torch.nn.Parameter(torch.zeros(5))
    with pytest.raises(InputError, match=r"b_in has shape \[5\], where its config gives \[24\]"):
        model.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize("name", ["model", "state", "edited"])
def test_a_run_refuses_another_s_files_and_keeps_them(tmp_path, name, steps):
    own, _ = train(tmp_path / "a"), train(tmp_path / "b", seed=1)
    if name == "edited":
        own.W_U.data *= 2
        own.save(tmp_path / "a/model.safetensors", overwrite=True)
    else:
        shutil.copy(tmp_path / f"b/{name}.safetensors", tmp_path / "a")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"not this run's own model|belongs to another run"):
        train(tmp_path / "a", steps=steps)
    assert contents(tmp_path) == before


def test_a_version_1_state_from_another_run_is_refused(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/version-3/run", tmp_path / "run")
    shutil.copy(ROOT / "tests/stored/version-2/run/state.safetensors", folder)
    with pytest.raises(InputError, match="belongs to another run"):
        si.train("digits-own-tokens", folder, recipe="tiny", steps=6)


def test_localise_claims_its_folder_before_any_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert _new_folder("a b") != _new_folder("a b")
    monkeypatch.setattr("sudoku_interp.report.localise.localise", pytest.fail)
    with claim_report_folder(tmp_path / "out", overwrite=False):
        done = CliRunner().invoke(app, ["localise", "--out", "out"])
    assert "another process is writing a report" in str(done.exception)

    def read_only(path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "touch", read_only)
    assert isinstance(
        CliRunner().invoke(app, ["localise", "--out", "out"]).exception, PermissionError
    )


def test_a_tilde_is_the_home_folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model.save("~/m.safetensors")
    si.logit_lens(load("~/m.safetensors"), TWINS).save("~/r")
    si.explore(model, PROBLEMS[0]).save_html("~/e.html")
    assert len(si.LensResult.load("~/r").labels) == 7
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    with pytest.raises(InputError, match="exists already"):
        model.save("~/m.safetensors")


def test_what_a_kill_left_half_written_is_removed(model, tmp_path):
    train(tmp_path)
    (left := tmp_path / ".state.safetensors.0123abcd.partial").touch()
    train(tmp_path)
    assert not left.exists()
    (left := tmp_path / ".m.0123abcd.partial").touch()
    os.utime(left, (0, 0))
    model.save(tmp_path / "m")
    assert not left.exists()


@pytest.mark.slow
def test_numpy_s_numbers_work_in_every_setting(tmp_path):
    recipe = tiny_recipe(d_mlp=np.int32(8), adam_lr=np.float32(0.01), shared_grids=np.True_)
    condition = si.Condition("c", si.Split("digits", np.array([4, 5])), naked_lines=np.int64(2))
    for _ in range(2):
        model = train(
            tmp_path / "run", condition, recipe=recipe, seed=np.int64(1), steps=np.int64(2)
        )
    si.HookedSudokuTransformer(si.SudokuConfig(d_model=np.int64(8), dropout=np.float32(0))).save(
        tmp_path / "m"
    )
    si.fine_tune(model, PROBLEMS, steps=np.int64(1), seed=np.int64(1), rate=np.float32(0.01)).save(
        tmp_path / "n"
    )
    si.localise(model, n_twins=np.int64(2), sample_seed=np.int64(1)).save(tmp_path / "report")
    assert load(tmp_path / "n").provenance.seed == 1


def test_training_ignores_the_caller_s_modes_and_shows_any_name_as_typed(tmp_path, capsys):
    condition = replace(si.CONDITIONS["all-direct"], name="lr[/3] a:cat:b")
    plain = train(tmp_path / "a", condition, precision="float32")
    with torch.inference_mode(), torch.autocast("cpu"):
        found = train(tmp_path / "b", condition, precision="float32", progress=True)
    assert_close(found.state_dict(), plain.state_dict())
    train(tmp_path / "b", condition, steps=3, progress=True)
    assert capsys.readouterr().err.count("lr[/3] a:cat:b") == 3


def test_lone_values_stand_for_lists_and_cells_have_roles(trained):
    assert si.Scope(digits=4, houses="row") == si.Scope((4,), houses=("row",))
    split, attention = (
        si.split_attention(trained, TWINS, "blocker"),
        si.attention_patterns(trained, si.Problems.of([TWINS.blocked])),
    )
    blocked = si.split_attention(trained, PROBLEMS, "blocker").attention
    np.testing.assert_allclose(
        blocked,
        attention.by_role()[:, :, attention.role_names.index("blocker")].mean(-1),
        atol=1e-5,
    )
    assert split.attention.max() > 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.run_with_cache(m.to_tokens(PROBLEMS), incl_bwd=True), 'return_type="loss"'),
        (lambda m: m(m.to_tokens(PROBLEMS), attention_mask=None), "takes no attention_mask"),
        (lambda m: m.generate("1..4"), "model.solve"),
        (lambda m: detect_head(m, "text", "previous_token_head"), "attention_patterns"),
        (lambda m: si.patch(m, TWINS), "see patch_twins"),
        (lambda m: si.patch_paths(m, TWINS), r"Pairs\(donor, recipient\)"),
        (lambda m: si.twin_difference(m, PROBLEMS), "make_twins"),
        (lambda m: si.patch_naked_into_hidden(m, PROBLEMS), "make_twins"),
        (lambda m: si.knock_out(m, PROBLEMS, "blocker"), "make_twins"),
        (lambda m: si.match_digits(m, PROBLEMS), "make_twins"),
        (lambda m: si.trace_circuit(m, PROBLEMS, PROBLEMS), "make_twins"),
        (lambda m: si.weigh_hypotheses(m, PROBLEMS, TWINS, 4), "make_twins"),
        (lambda m: si.split_attention(m, TWINS, "other_peers"), "exactly one token"),
        (lambda m: si.evaluate("digits-unpadded"), "from_pretrained loads one"),
        (lambda m: si.repair(load("digits-unpadded"), layers=7), "from 0 to 2, not 7"),
        (lambda m: si.localise(m, n_twins=100_000_000), "from 2 to 100000"),
        (lambda m: tiny_recipe(test_size=60_000_000), "test_size must be"),
    ],
)
def test_a_wrong_call_gets_a_refusal_that_names_our_way(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_a_bfloat16_checkpoint_is_refused(model, tmp_path):
    model.save(tmp_path / "m")
    with safetensors.safe_open(tmp_path / "m", "pt") as file:
        safetensors.torch.save_file(model.bfloat16().state_dict(), tmp_path / "n", file.metadata())
    with pytest.raises(InputError, match="holds bfloat16"):
        load(tmp_path / "n")


def test_a_sweep_keeps_tiny_and_infinite_numbers_and_notices_a_changed_helper(tmp_path):
    code = (
        "from helper import TINY\n"
        "def measure(model):\n"
        "    return {'a': TINY, 'b': float('inf'), 'c': float('nan')}"
    )
    (tmp_path / "helper.py").write_text("from deeper import TINY")
    (tmp_path / "deeper.py").write_text("TINY = 1.23e-14")
    path = probe_file(tmp_path, code)
    si.sweep(path, device="cpu", progress=False)
    table = pd.read_csv(tmp_path / "probes-results/table.csv")
    np.testing.assert_array_equal(table[["a", "b", "c"]], [[1.23e-14, np.inf, np.nan]])
    (tmp_path / "unrelated.py").write_text("")
    assert si.sweep(path, progress=False).skipped
    (tmp_path / "deeper.py").write_text("TINY = 1")
    with pytest.raises(InputError, match=r"deeper\.py had other content"):
        si.sweep(path)

    (record,) = (tmp_path / "probes-results/records").iterdir()
    stored = json.loads(record.read_text())
    del stored["settings"]["helpers"]
    record.write_text(json.dumps(stored))
    assert si.sweep(path, progress=False).skipped
    del stored["columns"]
    record.write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"is damaged .*columns"):
        si.sweep(path)


def test_a_sweep_s_pattern_matches_shipped_names(tmp_path):
    (tmp_path / "s.toml").write_text('[[probe]]\nprobes = "evaluate"\nmodels = ["rows-*"]')
    found = {job.labels["condition"] for job in SweepFile.read(tmp_path / "s.toml").jobs({})}
    assert found == {"rows-hs-only", "rows-simultaneous", "rows-curriculum"}


def test_huge_inputs_are_refused_before_they_are_expanded(tmp_path):
    numbers = list(range(1, 10_001))
    path = training_file(tmp_path, f"vary = {{warmup = {numbers}, clip = {numbers}}}")
    SweepFile.read(path)
    tracemalloc.start()
    with pytest.raises(InputError, match="at most 10,000 jobs"):
        si.sweep(path)
    assert tracemalloc.get_traced_memory()[1] < 50e6
    tracemalloc.stop()
    (tmp_path / "line").write_text("1." * 9_500_000)
    with pytest.raises(InputError, match="line 1 is over 200,000 characters"):
        si.read_grids(tmp_path / "line")
