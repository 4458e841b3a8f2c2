"""Chromium and Firefox behind the few things that a reader does."""

import json
import shutil
import warnings
from contextlib import contextmanager
from importlib.util import find_spec

from testbed.servers import need

HEIGHT = 900
# What each script may use. `settled` waits until the page has answered and been laid out.
HELPERS = """
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const words = (node) => node.textContent.replace(/\\s+/g, " ").trim();
const frame = () => new Promise(requestAnimationFrame);
const settled = async () => { await frame(); await frame(); await frame(); };
const until = async (holds) => { for (let n = 0; n < 600 && !holds(); n++) await frame(); };
const svgOf = (image) => new TextDecoder().decode(
    Uint8Array.from(atob(image.src.split(",")[1]), (letter) => letter.charCodeAt(0)));
const middle = (node) => {
    const { left, top, width, height } = node.getClientRects()[0];
    return [Math.round(left + width / 2), Math.round(top + height / 2)];
};
const saved = async (buttons) => {
    const blobs = [];
    URL.createObjectURL = (blob) => (blobs.push(blob), "");
    HTMLAnchorElement.prototype.click = () => {};
    for (const button of buttons) HTMLElement.prototype.click.call(button);
    await until(() => blobs.length === buttons.length);
    return Promise.all(blobs.map((blob) => blob.text()));
};
"""


class Reader:
    def run(self, script, *arguments):
        """`script` is the body of an async function, which finds the arguments in `given`."""
        whole = f"(async (given) => {{{HELPERS}{script}}})({json.dumps(arguments)})"
        return json.loads(self._evaluate(f"{whole}.then((found) => JSON.stringify(found ?? null))"))


class Chromium(Reader):
    def __init__(self, page):
        self._page, self._evaluate = page, page.evaluate
        self.point_at, self.click = page.mouse.move, page.mouse.click
        self.press = page.keyboard.press

    def open(self, path):
        self._page.goto(path.as_uri())

    def resize(self, width):
        self._page.set_viewport_size({"width": width, "height": HEIGHT})


class Firefox(Reader):
    """Its window is never narrower than about 500 pixels, which still has a phone's layout."""

    def __init__(self, driver):
        self._driver = driver

    def open(self, path):
        self._driver.navigate(path.as_uri())

    def resize(self, width):
        self._driver.set_window_rect(width=width, height=HEIGHT + 85)

    def _evaluate(self, promise):
        script = f"{promise}.then(arguments[0], (error) => arguments[0](`failed: ${{error}}`))"
        found = self._driver.execute_async_script(script, sandbox=None)
        assert not found.startswith("failed: "), found
        return found

    def _mouse(self, x, y):
        mouse = self._driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        return mouse.pointer_move(x, y, duration=0)

    def point_at(self, x, y):
        self._mouse(x, y).perform()

    def click(self, x, y):
        self._mouse(x, y).click().perform()

    def press(self, key):
        from marionette_driver.keys import Keys

        code = getattr(Keys, key.replace("Arrow", "Arrow_").upper())
        self._driver.actions.sequence("key", "keyboard").key_down(code).key_up(code).perform()


@contextmanager
def firefox(workspace):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    need(program, "firefox-esr on the PATH, which .ci/servers installs")
    need(find_spec("marionette_driver"), 'marionette-driver: pip install -e ".[test]"')
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The driver leaves files open as it starts.
        from marionette_driver.marionette import Marionette

        driver = Marionette(
            bin=program,
            app="fxdesktop",
            port=0,
            headless=True,
            workspace=str(workspace),
            gecko_log=str(workspace / "firefox.log"),
        )
    try:
        driver.start_session()
        driver.timeout.script = 120
        yield Firefox(driver)
    finally:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            profile = driver.instance.profile
            driver.cleanup()
            profile.cleanup()
            profile.restore = False  # or it would try again as Python exits
