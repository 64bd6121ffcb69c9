import numpy as np
import pytest
from conftest import GRID, tiny_model

import sudoku_interp as si

TWIN = si.make_twins(1, line=2).blocked[0]
ODD_NAME = '<img src=x onerror="throw 1"></script>'


@pytest.fixture(scope="module")
def exploration():
    return si.explore({"planted": si.planted_model(), ODD_NAME: tiny_model()}, TWIN)


def test_it_holds_each_model_s_own_replies_and_attention(exploration, tmp_path):
    exploration.save(tmp_path / "e")
    loaded = si.Exploration.load(tmp_path / "e")
    assert loaded._repr_html_() == exploration._repr_html_()
    frame = loaded.to_frame().query("model == 'planted'")
    assert (frame["correct"] != frame["held_out"]).all()
    model, problem = tiny_model(), TWIN.rotate(1 - TWIN.digit)
    _, cache = model.run_with_cache(model.to_tokens(problem))
    stored = loaded.attention[1, 0, 2, :2, 10] / 255
    np.testing.assert_allclose(stored, cache["pattern", 2][0, :, 46], atol=0.002)
    assert ODD_NAME not in loaded._repr_html_()


def test_bad_arguments_are_refused(model):
    with pytest.raises(si.InputError, match="loaded model"):
        si.explore("digits-padded", TWIN)
    with pytest.raises(si.InputError, match="one problem, not 2"):
        si.explore(model, si.hidden_singles(2))


def test_the_patch_is_the_planted_head_and_it_mends_the_replies(exploration):
    assert exploration.patches == [[{"layer": 0, "head": 0, "name": "L0H0's output"}], []]
    assert (exploration.patched_replies[0] == exploration.truths).all()
    assert (exploration.naked_replies[0] == exploration.naked_truths[0]).all()
    idle = si.explore(si.planted_model(), TWIN, patch=si.Site("z", 0, "readout", 1))
    assert (idle.patched_replies == idle.replies).all()
    assert si.explore(si.planted_model(None), TWIN).patches == [[]]
    with pytest.raises(si.InputError, match="a patch needs a Hidden Single"):
        si.explore(si.planted_model(), si.naked_singles(1)[0], patch=si.Site("z", 0))


def weight(page, selector):
    return float(page.get_attribute(selector, "data-weight"))


@pytest.mark.slow
def test_clicks_change_what_is_drawn(exploration, page, tmp_path):
    exploration.save_html(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator(".left .wrong").count() == 0 < page.locator(".right .wrong").count()
    page.select_option('[data-control="leftTask"]', "asked")
    page.select_option('[data-control="left"]', "1")
    page.click('.left [data-at="20"]')
    page.select_option('[data-control="layer"]', "1")
    page.select_option('[data-control="head"]', "0")
    left, right = (f".{side} .chosen .blocker" for side in ("left", "right"))
    assert (weight(page, left), weight(page, right)) == (1, 0)
    page.select_option('[data-control="right"]', "6")
    assert (weight(page, right), page.inner_text(right)) == (1, "6")
    page.select_option('[data-control="head"]', "1")
    assert weight(page, ".left .chosen .queried") == 1
    page.select_option('[data-control="head"]', "5")
    page.select_option('[data-control="model"]', label=ODD_NAME)
    assert page.locator(".left .wrong").count() > 0
    assert page.locator("img").count() == 0


@pytest.mark.slow
def test_it_opens_on_the_fault_and_the_switch_brings_attention_back(exploration, page, tmp_path):
    exploration.save_html(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    chosen = [page.input_value(f'[data-control="{k}"]') for k in ("layer", "head", "leftTask")]
    assert chosen == ["0", "0", "naked"]
    assert "100% to the prompt's digit" in page.inner_text(".left .summary")
    assert page.inner_text(".left .chosen .rows").split() == list("123456")
    assert "L1H0" in page.inner_text(".right .finder")
    blocker = ".right .finder .blocker"
    assert (weight(page, blocker), page.inner_text(".right .heading b")) == (0, "✗ wrong")
    page.focus('[data-control="rightPatched"]')
    page.keyboard.press("Space")
    assert weight(page, blocker) >= 0.5
    assert page.inner_text(".right .heading b") == "✓ right, patched"


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        si.NakedSingle(GRID, 3, [(1, 2)], "padded"),
        si.HiddenSingle(GRID, (1, 2), 3, "row", steps=False),
        si.FullHouse(GRID, (1, 2), 3, "box"),
    ],
    ids=["naked", "direct", "full"],
)
def test_every_format_is_drawn(trained, page, tmp_path, problem):
    with si.allow_unseen_formats():
        si.explore(trained, problem).save_html(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator(".left .chosen .cell").count() == 36
    assert page.locator(".left .token").count() == len(problem.roles)


@pytest.mark.slow
@pytest.mark.parametrize("width", [400, 700, 1280])
def test_the_switch_and_all_that_it_changes_fit_in_a_short_window(
    exploration, page, tmp_path, width
):
    exploration.save_html(tmp_path / "page.html")
    page.set_viewport_size({"width": width, "height": 400})
    page.goto((tmp_path / "page.html").as_uri())
    boxes = [
        page.locator(f".right {part}").bounding_box()
        for part in (".heading b", ".switch", ".chosen", ".finder")
    ]
    assert max(box["y"] + box["height"] for box in boxes) - min(box["y"] for box in boxes) < 320


@pytest.mark.parametrize("name", ["columns-simultaneous", "rows-simultaneous"])
def test_a_held_out_row_or_column_is_shown_beside_its_nearest_trained_problem(name):
    model, split = tiny_model().declare_training(name), si.CONDITIONS[name].split
    held_out, trained = (si.hidden_singles(1, s)[0] for s in (split.held_out, split.trained))
    found = si.explore(model, held_out)
    assert found.to_frame()["held_out"].all()
    differs = (found.trained_truths[0] != found.truths)[:, :11].any(axis=0)
    changed = {found.roles[at] for at in np.flatnonzero(differs)}
    # The goal's column changes too if no other cell of that column can take the digit.
    assert changed - {"goal_column"} == {"house" if split.kind == "columns" else "goal_row"}
    found = si.explore(model, trained)
    assert not found.to_frame()["held_out"].any()
    assert found.trained_goals == [None]
