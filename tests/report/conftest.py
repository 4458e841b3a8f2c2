import shutil
from importlib.util import find_spec

import pytest

from testbed.servers import need
from tests.report.examples import write_examples

# Chromium would otherwise call its makers as it starts.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="session")
def examples(made_once, small_cdm):
    return made_once("reports", lambda folder: write_examples(folder, small_cdm))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    need(chromium, "chromium on the PATH, which .ci/servers installs")
    need(find_spec("playwright"), 'playwright: pip install -e ".[test]"')
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield browser
        browser.close()
