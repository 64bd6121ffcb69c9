import io
import json
import subprocess
import sys

import pytest
from conftest import GRID, tiny_recipe

import sudoku_interp as si
from sudoku_interp.cli.app import main

SMALL = ["--recipe", "fast-2"]
QUESTION = ["--grid", GRID, "--cell", "1,2", "--digit", "3", "--house", "row"]
ASK = ["ask", "digits-padded", *SMALL, *QUESTION]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["sudoku-interp", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    return command


def test_grids_reads_standard_input(run, monkeypatch):
    text = f"{GRID}\n{GRID.rotate()}\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.replace(".", "0").encode())))
    assert run("grids", "-").out == text


def test_models(run):
    entries = json.loads(run("models", "--json").out)
    assert [entry["scores"] for entry in entries] == [
        m.provenance.scores for m in si.shipped_models()
    ]
    assert run("models").out.count(" fast-") == len(entries)


def test_ask(run, tmp_path):
    assert "right in every token" in run(*ASK).out
    (tmp_path / "grid.txt").write_text(str(GRID))
    reply = json.loads(run(*ASK, "--grid", "grid.txt", "--json").out)
    assert reply["model"] == reply["solver"]
    assert reply["solver"]["text"] == si.HiddenSingle(GRID, (1, 2), 3, "row").text


def test_train_then_evaluate_and_ask(run, monkeypatch):
    monkeypatch.setitem(si.RECIPES, "fast", tiny_recipe())
    arguments = [
        "train",
        "rows-curriculum",
        "--steps",
        4,
        "--held-out",
        "1,6",
        "--out",
        "run",
        "--json",
    ]
    output = run(*arguments)
    assert "update 4: loss" in output.err
    assert run(*arguments).out == output.out
    scored = json.loads(run("evaluate", "run", "--problems", 6, "--json").out)
    assert scored["scores"] == json.loads(output.out)["scores"]
    assert scored["held_out"] == "goal rows 1 and 6"
    assert "malformed" in run("ask", "run", *QUESTION).out


def test_evaluate_on_puzzles(run, tmp_path):
    (tmp_path / "grids").write_text(str(GRID))
    output = run("evaluate", "digits-padded", *SMALL, "--puzzles", "grids", "--json")
    scores = json.loads(output.out)["scores"]
    questions = 3 * sum(len(GRID.candidates((r, c))) for r in range(1, 7) for c in range(1, 7))
    assert scores["usual_within"]["n"] + scores["usual_held_out"]["n"] == questions


@pytest.mark.slow
def test_localise_takes_the_seed_that_fails_most(run, tmp_path):
    output = run("localise", *SMALL, "--twins", 2, "--json")
    report = json.loads(output.out)
    unpadded = [
        m.provenance
        for m in si.shipped_models()
        if (m.provenance.condition.name, m.recipe) == ("digits-unpadded", "fast-2")
    ]
    worst = min(unpadded, key=lambda record: record.scores["held_out"]["final_answer"])
    assert report["model"]["seed"] == worst.seed
    assert "fails most" in report["finding"][0]
    (folder,) = (tmp_path / "reports").iterdir()
    assert json.loads((folder / "report.json").read_text()) == report
    assert "--overwrite" in run("localise", *SMALL, "--out", folder, status=2).err


@pytest.mark.slow
def test_localise_prints_the_headline_and_a_table_unless_verbose(run, tmp_path):
    si.planted_model().save(path := tmp_path / "planted.safetensors")
    short, long = (run("localise", path, "--twins", 2, *flag).out for flag in ([], ["--verbose"]))
    headline, table, where = short.split("\n\n")
    stored = json.loads(next(tmp_path.glob("reports/*/report.json")).read_text())
    assert headline.split() == stored["headline"].split()
    assert [row.split()[4:6] for row in table.splitlines()[2:]] == [["localised", "L0H0"]] * 2
    assert "report.html" in where
    assert long.startswith(headline)
    assert "Circuit:" in long


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["grids", "absent.txt"], "cannot read absent.txt"),
        (["grids", "."], "cannot read"),
        ([*ASK, "--cell", "12"], "such as 6,2"),
        ([*ASK, "--cell", "1,1"], "must be empty"),
        ([*ASK, "--grid", "absent.csv"], "cannot read absent.csv"),
        ([*ASK, "--grid", "." * 300], "found 300 cells"),
        (["evaluate", "digits"], "unknown model 'digits'"),
        (["evaluate", "digits-padded", *SMALL, "--device", "gpu"], "unknown device 'gpu'"),
        (["localise", "--puzzles", "absent"], "cannot read absent"),
        (["localise", "--seed", "77"], "not 77"),
        (["train", "digit-padded", "--out", "x"], "Did you mean 'digits-padded'"),
        (["train", "all-direct", "--out", "x", "--recipe", "quick"], "unknown recipe"),
        (["train", "all-direct", "--out", "x", "--held-out", "2"], "holds out no rows or digits"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(run, tmp_path, arguments, message):
    output = run(*arguments, status=2)
    assert message in output.err
    assert not output.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["--help"], ["models"], ["grids", "-"]])
def test_light_commands_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sudoku_interp", *arguments]
    done = subprocess.run(command, input=str(GRID), capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "matplotlib", "pandas"}


def test_a_users_control_characters_reach_no_terminal(run, tmp_path, capsys):
    name = "x\x1b[2J\x9b\u202e"
    condition = si.Condition(name, si.Split("digits", (4, 5)))
    si.train(condition, "run", recipe=tiny_recipe(), steps=1)
    outputs = [
        capsys.readouterr(),
        run("evaluate", "run", "--problems", "2"),
        run("localise", "run", "--twins", "2"),
        run("train", "digits-padded", "--out", "run", status=2),
        run("grids", name, status=2),
    ]
    for text in map("".join, outputs):
        assert r"x\x1b[2J\x9b\u202e" in text
        assert not set(text) & set("\x1b\x9b\u202e")


def test_a_name_that_is_shipped_and_also_a_run_here_is_refused(run):
    si.train("digits-hs-only", "digits-padded", recipe=tiny_recipe(), steps=1, progress=False)
    assert "./digits-padded" in run("evaluate", "digits-padded", status=2).err
    few = "--problems", "2"
    assert run("evaluate", "./digits-padded", *few).out.startswith("digits-hs-only")
    assert run("evaluate", "digits-padded", *SMALL, *few).out.startswith("digits-padded")
