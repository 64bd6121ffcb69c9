"""The page as a reader gets it, for every kind of report: its sentences, terms and widths.

Each number that a sentence gives about a picture is checked against the shade or the length that
the browser draws, and not against the record that both come from.
"""

import html
import json
import re
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
from conftest import ROOT

import sudoku_interp as si

pytestmark = pytest.mark.slow

WIDTHS = (1280, 400)
#: The narrow models are quick to diagnose, and fail in the same ways.
MODELS = {
    "digits": ("digits-unpadded", 3, "fast-2"),
    "no failure": ("digits-padded", 0, "fast-1"),
    "columns": ("columns-simultaneous", 0, "fast-2"),
    "rows": ("rows-hs-only", 0, "fast-2"),
    "not learned": ("all-direct", 0, "fast-2"),
}
STORED = {
    path.parent.name + path.name.removeprefix("report"): path
    for path in sorted((ROOT / "tests/stored").glob("*/report*"))
}
KINDS = ["planted", *MODELS, *STORED]
#: Words that a researcher from another project would have to ask about.
JARGON = (
    r"\b(hidden single|naked single|full house|goal cell|queried cell|blocker|peers|strict|"
    r"within distribution|held-out|read-out|question word|twins|twin difference|gap|leakage|route|"
    r"component|patch|localised|distributed|circuit|addressing|transport|matching|fresh)"
)
#: Opens every fold, and lists whatever is wider than its box or is cut off by it.
TOO_WIDE = """(given) => {
  const page = given ?? document;
  page.querySelectorAll("details").forEach((fold) => (fold.open = true));
  const wide = [...page.querySelectorAll("main, main *")].filter((part) => {
    const own = part.getBoundingClientRect(), box = part.parentElement.getBoundingClientRect();
    const overflows = part.clientWidth && part.scrollWidth > part.clientWidth + 1;
    return own.width && (own.left < box.left - 1 || own.right > box.right + 1 || overflows);
  });
  return wide.map((part) => part.outerHTML.slice(0, 80));
}"""


@cache
def diagnose(kind):
    if kind in STORED:
        return si.Diagnosis.load(STORED[kind])
    if kind == "planted":
        return si.localise(si.planted_model(device="cpu"), n_twins=4)
    name, seed, recipe = MODELS[kind]
    model = si.HookedSudokuTransformer.from_pretrained(name, seed, recipe=recipe, device="cpu")
    return si.localise(model, n_twins=4)


@pytest.fixture(scope="module")
def show(browser):
    """Returns a function that loads a kind of report, with every fold open."""
    page = browser.new_page()
    faults = []
    page.on("pageerror", faults.append)

    def load(kind, width=WIDTHS[0]):
        page.set_viewport_size({"width": width, "height": 900})
        page.goto("about:blank")
        page.set_content(diagnose(kind).to_html())
        page.evaluate("document.querySelectorAll('details').forEach((fold) => (fold.open = true))")
        assert faults == []
        return page

    return load


def percents(text):
    return [float(number) for number in re.findall(r"(-?[\d.]+)%", text)]


def shades(cells):
    """Return the attention in percent that each cell's depth of blue stands for."""
    colours = cells.evaluate_all("(all) => all.map((at) => getComputedStyle(at).backgroundColor)")
    return [100 * (float(colour.split(",")[3][:-1]) / 0.85) ** 2 for colour in colours]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_wider_than_its_box(show, kind, width):
    page = show(kind, width)
    assert page.locator("figure").count()
    assert page.evaluate(TOO_WIDE) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(
        "[...document.querySelectorAll('nav a')].every((a) => document.querySelector(a.hash))"
    )


def test_a_figure_that_is_too_wide_would_be_found(show):
    page = show("version-3", 400)
    page.add_style_tag(content="details .bars { min-width: 500px; }")
    assert any("bars" in part for part in page.evaluate(TOO_WIDE))


def test_nothing_is_wider_than_its_box_in_firefox(tmp_path):
    """Playwright cannot drive a stock Firefox, so a page of frames prints its own verdict."""
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed")
    frames = "".join(
        f'<iframe title="{kind}" width="{width}" srcdoc="{html.escape(diagnose(kind).to_html())}">'
        "</iframe>"
        for kind in KINDS
        for width in WIDTHS
    )
    script = f"""onload = () => dump("\\nfound " + JSON.stringify(
      [...document.querySelectorAll("iframe")].map(({{ title, contentWindow: frame }}) => [
        title, frame.innerWidth, ({TOO_WIDE})(frame.document),
        frame.document.querySelectorAll(".si-explorer .side").length,
      ])) + "\\n")"""
    (tmp_path / "all.html").write_text(f"<meta charset=utf-8>{frames}<script>{script}</script>")
    settings = ("browser.dom.window.dump.enabled", "network.dns.disabled")
    (tmp_path / "user.js").write_text("".join(f'user_pref("{name}", true);\n' for name in settings))
    options = ["--headless", "--offline", "--profile", tmp_path, "--screenshot", tmp_path / "a.png"]
    command = [program, *options, (tmp_path / "all.html").as_uri()]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)
    assert json.loads(re.search(r"(?m)^found (.*)", printed.stdout)[1]) == [
        [kind, width, [], 2 * ("explorer" in diagnose(kind).results)]
        for kind in KINDS
        for width in WIDTHS
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_each_term_is_defined_once_and_no_raw_name_is_shown(show, kind):
    page = show(kind)
    text = page.inner_text("main").lower()
    defined = [term.lower() for term in page.locator("dfn").all_inner_texts()]
    assert len(defined) == len(set(defined))
    assert set(re.findall(JARGON, text)) <= set(defined)
    assert not re.search(r"resid_|mlp_out|\breadout\b|other_|_word\b|queried_cell|line\d\.", text)


@pytest.mark.parametrize("kind", KINDS)
def test_each_bar_is_as_long_as_its_number_on_a_labelled_scale(show, kind):
    for figure in show(kind).locator("figure:has(.bars)").all():
        scale = figure.locator(".axis div")
        assert scale.inner_text().split() == ["0", "100%"]
        whole = scale.bounding_box()["width"]
        values = figure.locator(".value").all_inner_texts()
        for bar, value in zip(figure.locator(".track i").all(), values, strict=True):
            drawn = 100 * bar.bounding_box()["width"] / whole
            assert drawn == pytest.approx(abs(percents(value)[0]), abs=1)


@pytest.mark.parametrize("kind", ["planted", "digits", "no failure"])
def test_the_caption_of_the_six_boards_gives_their_shades(show, kind):
    figure = show(kind).locator("#rotations")
    drawn = np.array(shades(figure.locator(".grid .blocker")))
    titles = figure.locator(".boards b").all_inner_texts()
    is_held_out = np.array(["held out" in title for title in titles])
    assert np.flatnonzero(is_held_out).tolist() == [3, 4]
    caption = figure.locator("figcaption").inner_text()
    *trained, first, second = percents(caption)
    expected = [drawn[~is_held_out].min(), drawn[~is_held_out].max(), *drawn[is_held_out]]
    assert [trained[0], trained[-1], first, second] == pytest.approx(expected, abs=1.5)
    assert percents(figure.locator(".boards").inner_text()) == pytest.approx(drawn, abs=1.5)
    assert "fed the right text" in caption


@pytest.mark.parametrize("kind", ["planted", "digits", "version-6"])
def test_the_reason_for_the_failure_gives_the_lengths_of_its_bars(show, kind):
    page = show(kind)
    full = int(re.search(r"0 to (\d+) logits", page.inner_text("#routes figcaption"))[1])
    scale = full / page.locator("#routes u").first.bounding_box()["width"]
    lengths = [bar.bounding_box()["width"] * scale for bar in page.locator("#routes i").all()]
    written = np.array(page.locator("#routes .amount").all_inner_texts(), dtype=float)
    assert abs(written) == pytest.approx(lengths, abs=0.3)
    whole, *rows = written.reshape(-1, 3)
    best = int(np.argmax([trained for trained, _, _ in rows]))
    label = page.locator("#routes .label").all_inner_texts()[2 + best]
    text = page.inner_text("p:has(+ #routes)")
    assert f"{label.removeprefix('Only through ')} carries trained digits" in text.lower()
    told = [float(number) for number in re.findall(r"-?\d+\.\d", text)]
    assert told[:6] == [*rows[best][:2], *whole[:2], rows[best][2], whole[2]]


@pytest.mark.parametrize("kind", ["planted", "digits", "columns", "version-3"])
def test_the_first_picture_and_the_explorer_show_the_blamed_head(show, kind):
    page = show(kind)
    caption = page.inner_text("#mechanism figcaption")
    head = re.search(r"L(\d)H(\d)", caption)
    assert head[0] in page.inner_text(".headline")
    opened = tuple(page.input_value(f'[data-control="{menu}"]') for menu in ("layer", "head"))
    assert opened == head.groups()
    claims = re.findall(r"(word \d+|the grid|the later words) \((\d+)%\)", caption)
    prompts = page.locator("#mechanism .prompt").all()
    elsewhere = page.locator("#mechanism .elsewhere").all_inner_texts()
    for (place, share), prompt, rest in zip(claims, prompts, elsewhere, strict=True):
        drawn = {f"word {at}": each for at, each in enumerate(shades(prompt.locator(".word")))}
        drawn |= zip(("the grid", "the later words"), percents(rest), strict=True)
        assert [drawn[place], max(drawn.values())] == pytest.approx([int(share)] * 2, abs=1.5)


@pytest.mark.parametrize("kind", ["planted", "digits", "columns", "rows"])
def test_the_example_is_held_out_and_its_caption_counts_its_wrong_words(show, kind):
    page = show(kind)
    count = re.search(r"(\d+) words? (is|are) not", page.inner_text("#example figcaption"))[1]
    assert int(count) == page.locator("#example .slip").count() > 0
    assert page.locator(".right .token.wrong").count() == int(count)
    assert page.inner_text('[data-control="right"] option:checked').endswith("held out")
    assert page.inner_text(".left .heading b") == "✓ right"
    assert page.locator("#rotations").count() == (kind in ("planted", "digits"))


@pytest.mark.parametrize("kind", ["planted", "digits", "columns", "rows", "version-2"])
def test_the_circuit_shows_every_blamed_unit_and_the_falls_that_its_text_gives(show, kind):
    page = show(kind)
    text = page.inner_text("#circuit ~ p")
    blamed = " ".join(page.locator(".part.blamed > b").all_inner_texts())
    named = re.search(r"Patching blames (.*?)\.", text)[1]
    for unit in re.split(", | and ", named):
        assert unit in blamed or re.sub(r"layer (\d)'s", r"L\1", unit) in blamed
    cards = [" ".join(card.split()) for card in page.locator(".part:has(.falls)").all_inner_texts()]
    told = re.findall(r"(L\dH\d at [^(.]*?) \(to (.*?), from (\d+%) to (\d+%)\)", text)
    assert len(told) == min(len(cards), 2)
    assert len(cards) <= 2 or f"falls in {len(cards)} heads" in text
    falls = sorted(-np.diff(percents(card))[0] for card in cards)
    for name, role, before, after in told:
        (card,) = (card for card in cards if card.startswith(name))
        assert card.endswith(f"{role}: {before} → {after}")
        assert -np.diff(percents(card))[0] >= falls[-len(told)] - 1
