"""Photograph the README's picture from the report that `make demo` writes."""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[2]
REPORT = ROOT / "reports/digits-unpadded-seed-3/report.html"

if __name__ == "__main__":
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 900, "height": 800}, device_scale_factor=1.5)
        page.goto(REPORT.as_uri())
        page.locator("#mechanism").screenshot(path=ROOT / "docs/mechanism.png")
