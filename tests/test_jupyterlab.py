"""A notebook, run in a live JupyterLab on this machine, in real Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import pytest
from conftest import ROOT

NOTEBOOK = "2_attention.ipynb"
MINUTES = 10 * 60_000


def write_setting(folder, name, values):
    path = folder / "@jupyterlab" / f"{name}.jupyterlab-settings"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))


@pytest.fixture
def lab(tmp_path):
    """The address of a server started as `make notebooks` starts it, with its files in tmp_path."""
    pytest.importorskip("jupyterlab", reason="the jupyter extra is not installed")
    shutil.copy(ROOT / "notebooks" / NOTEBOOK, tmp_path)
    names = ("JUPYTER_CONFIG", "JUPYTER_RUNTIME", "JUPYTER_DATA", "JUPYTERLAB_WORKSPACES")
    folders = {f"{name}_DIR": tmp_path / f".{name}" for name in (*names, "JUPYTERLAB_SETTINGS")}
    settings, token = folders["JUPYTERLAB_SETTINGS_DIR"], secrets.token_hex(16)
    write_setting(settings, "apputils-extension/themes", {"adaptive-theme": True})
    write_setting(settings, "notebook-extension/tracker", {"windowingMode": "none"})
    write_setting(settings, "apputils-extension/notification", {"fetchNews": "false"})
    options = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--allow-root"]
    config = f"--config={ROOT / 'notebooks/lab.json'}"
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", config, "--expose-app-in-browser", *options],
        cwd=tmp_path,
        env={**os.environ, **{k: str(v) for k, v in folders.items()}, "JUPYTER_TOKEN": token},
    ) as server:
        try:
            while not (found := list(folders["JUPYTER_RUNTIME_DIR"].glob("jpserver-*.json"))):
                assert server.poll() is None
                time.sleep(0.2)
            time.sleep(1)
            port = json.loads(found[0].read_text())["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/{NOTEBOOK}?token={token}"
        finally:
            server.terminate()


@pytest.mark.slow
def test_a_live_notebook_draws_and_answers_clicks(lab, page):
    page.set_default_timeout(MINUTES)
    page.goto(lab)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
    )
    assert page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    is_dark = page.evaluate("matchMedia('(prefers-color-scheme: dark)').matches")
    assert page.get_attribute("body", "data-jp-theme-light") == str(not is_dark).lower()
    page.wait_for_function(
        "[...document.querySelectorAll('.jp-OutputArea img')]"
        ".filter((image) => image.naturalWidth > 100).length >= 3"
    )

    heads = page.locator(".jp-OutputArea canvas")
    heads.first.wait_for()
    view = page.locator(".jp-OutputArea", has=page.locator("canvas"))
    before = view.inner_text()
    heads.nth(3).click()
    page.wait_for_function(
        "([e, text]) => e.innerText != text", arg=[view.element_handle(), before]
    )

    before = page.inner_text(".si-explorer .left .summary")
    page.click('.si-explorer .right [data-at="2"]')
    assert page.inner_text(".si-explorer .left .summary") != before
    assert page.locator(".si-explorer .left .chosen .cell").count() == 36
    page.click('.si-explorer .right [data-at="20"]')

    menu = '.si-explorer [data-control="layer"]'
    page.select_option(menu, "0")
    page.focus(menu)
    for layer in ("1", "2"):
        page.keyboard.press("ArrowDown")
        assert page.input_value(menu) == layer
    assert "L2H" in page.inner_text(".si-explorer .right .chosen")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.dataset.control") == "head"
