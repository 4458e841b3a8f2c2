import os
import shutil

import pytest

from tests.report.examples import write_examples

# Chromium would otherwise call its makers as it starts.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="session")
def examples(made_once, small_cdm):
    return made_once("reports", lambda folder: write_examples(folder, small_cdm))


@pytest.fixture(scope="module")
def browser():
    """Chromium from the PATH. Without it a test skips, unless OHDSI_LITE_REQUIRE_SERVERS=1."""
    lacking = pytest.fail if os.environ.get("OHDSI_LITE_REQUIRE_SERVERS") == "1" else pytest.skip
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        lacking("needs chromium on the PATH, which .ci/servers installs")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        lacking('needs playwright: pip install -e ".[test]"')
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield browser
        browser.close()
