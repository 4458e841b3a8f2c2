"""Every kind of report, as a reader meets it in Chromium."""

import csv
import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite.results.store import open_results
from tests.report.examples import FORMULA, KINDS, LONG, SCRIPT

pytestmark = pytest.mark.xdist_group("browser")

PHONE, LAPTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 800}
OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"
# What each table's button would save, without a download for each.
EVERY_CSV = """() => {
    const blobs = [];
    URL.createObjectURL = blob => (blobs.push(blob), "");
    HTMLAnchorElement.prototype.click = () => {};
    document.querySelectorAll(".tools button.download").forEach(button => button.click());
    return Promise.all(blobs.map(blob => blob.text()));
}"""
NUMBER = r"-?\d+(\.\d+)?(e[+-]?\d+)?%?"


@pytest.fixture(scope="module")
def tab(browser):
    page, faults = browser.new_page(), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on(
        "request",
        lambda sent: (
            sent.url.startswith("data:")
            or (sent.url.startswith("file:") and sent.is_navigation_request())
            or faults.append(sent.url)
        ),
    )
    return page, faults


@pytest.fixture
def visit(tab, examples):
    """Opens a report. The test fails on any console message, dialog or request."""
    page, faults = tab

    def go(kind):
        page.set_viewport_size(LAPTOP)
        page.emulate_media(media="screen")
        page.goto((examples / f"{kind}.html").as_uri())
        return page

    faults.clear()
    yield go
    assert faults == []


def table(page, name):
    return page.locator(f'.scroll[data-name="{name}"]')


def column(holder, number):
    return holder.locator(f"tbody tr:visible > :nth-child({number})").all_inner_texts()


def download(page, name, form):
    with page.expect_download() as started:
        page.get_by_label(f"Download {name} as {form}", exact=True).click()
    return started.value.suggested_filename, started.value.path().read_bytes()


def saved_rows(page, name):
    _, content = download(page, name, "CSV")
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_works_offline_with_names_as_text_and_fits_a_phone(visit, examples, kind):
    page = visit(kind)
    ids = page.eval_on_selector_all("[id]", "all => all.map(each => '#' + each.id)")
    links = page.eval_on_selector_all(
        "a:not([download])", "all => all.map(each => each.getAttribute('href'))"
    )
    assert len(set(ids)) == len(ids)
    assert set(links) <= set(ids)
    last = page.locator("nav a").last
    last.click()
    assert 0 <= page.locator(last.get_attribute("href")).bounding_box()["y"] < LAPTOP["height"]

    page.evaluate(OPEN_ALL)
    page.locator("[data-packed]:empty").first.wait_for(state="detached")
    text = page.inner_text("body")
    assert SCRIPT in text
    assert page.locator("script").count() == 1
    assert not {"nan", "<NA>", "inf", "NaT", "undefined"} & set(re.split(r"[\s(),.]+", text))
    if kind not in ("steward", "protocol"):
        assert page.locator("main h2").all_inner_texts()[-2:] == ["Methods", "Provenance"]
        assert re.search(r"Seed\s.*fingerprint.*ohdsi-lite \d.*Python 3", text, re.DOTALL)
        opening = ".lead" if kind.endswith("overview") else ".headline"
        assert page.locator("main > section").first.locator(opening).first.is_visible()

    pictures = page.eval_on_selector_all(
        "img",
        "all => Promise.all(all.map(each => (each.loading = 'eager', each.decode())"
        ".then(() => [each.closest('figure').dataset.name, each.alt])))",
    )
    assert all(len(alt) > 20 for _, alt in pictures)
    assert page.locator("figcaption > :first-child > .download").count() == len(pictures)
    in_python = json.loads((examples / "figures.json").read_text())
    if kind in in_python:
        assert {name for name, _ in pictures} <= set(in_python[kind])
        assert len(pictures) + text.count("The figure is the same as") == len(in_python[kind])

    files = page.evaluate(EVERY_CSV)
    assert len(files) == page.locator("table").count() > 0
    for content in files:
        rows = list(csv.reader(io.StringIO(content)))
        assert len({len(row) for row in rows}) == 1
        signed = [cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))]
        assert all(re.fullmatch(NUMBER, cell) for cell in signed)

    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_column_sorts_by_value_in_both_directions_and_back(visit):
    sites = table(visit("meta"), "sites")
    given = column(sites, 1)
    rising = [given[place] for place in np.argsort([2.4, -0.2, 0.9, 0.1, 0.4, 3.1, 0.7])]
    for expected, state in ((rising, "ascending"), (rising[::-1], "descending"), (given, None)):
        sites.get_by_role("button", name="Its ratio").click()
        assert column(sites, 1) == expected
        assert sites.locator("thead th").nth(1).get_attribute("aria-sort") == state


def test_sorting_knows_signs_limits_thousands_and_missing_values(visit):
    page = visit("meta")
    sites = table(page, "sites")
    rising = ["\N{MINUS SIGN}2.5", "<0.001", "0.001", "0.05", "999", "1,200", "\N{EN DASH}"]
    sites.locator("tbody tr > :nth-child(3)").evaluate_all(
        "(cells, values) => cells.forEach((cell, i) => cell.textContent = values[(i * 3 + 2) % 7])",
        rising,
    )
    sites.get_by_role("button", name="Pooled without it").click()
    assert column(sites, 3) == rising
    sites.get_by_role("button", name="Pooled without it").click()
    assert column(sites, 3) == [*rising[-2::-1], rising[-1]]


def test_a_heading_under_another_sorts_its_own_column(visit):
    page = visit("study")
    page.evaluate(OPEN_ALL)
    balance = table(page, "crude/balance")
    balance.get_by_role("button", name="Target").last.click()
    means = [float(cell) for cell in column(balance, 5)]
    assert means == sorted(means) != means[::-1]


def test_a_filter_hides_rows_on_the_screen_but_not_in_print_or_downloads(visit):
    page = visit("meta")
    page.get_by_placeholder("Filter rows").fill("PHONE wider")
    assert column(table(page, "sites"), 1) == [LONG]
    assert page.inner_text("output") == "1 of 7 rows"
    assert len(saved_rows(page, "sites")) == 7
    page.emulate_media(media="print")
    assert len(column(table(page, "sites"), 1)) == 7


def test_a_saved_table_has_numbers_as_numbers_and_formulas_as_text(visit):
    rows = saved_rows(visit("meta"), "sites")
    names = [SCRIPT, f"'{FORMULA}", "'+x", "'-x", "'@x", 'a "b", c', LONG]
    assert [row["Site"] for row in rows] == names
    limits = [float(rows[0][f"Its ratio{end}"]) for end in (" (lower)", "", " (upper)")]
    assert limits == pytest.approx(np.exp(2.4 + 0.3 * 1.96 * np.array([-1, 0, 1])), abs=0.006)


def test_saved_counts_are_the_stores_and_a_masked_report_saves_only_bands(visit, examples):
    with open_results(examples / "study") as results:
        asked = results["estimate"].query("true_rr.isna()")
    exact = asked[["target_subjects", "comparator_subjects"]].to_numpy(int)
    assert (exact % 50).any()
    for kind, expected in (("study", exact), ("masked", exact // 50 * 50)):
        rows = saved_rows(visit(kind), "angioedema/estimates")
        saved = np.array([[row["People (target)"], row["People (comparator)"]] for row in rows])
        # A case design's people are its cases, which a protected estimate leaves out.
        shown = (saved[:, 0] != "") | (np.arange(len(saved)) < 2) | (kind == "study")
        assert saved[shown, 0].astype(int).tolist() == expected[shown, 0].tolist()
        assert saved[:2, 1].astype(int).tolist() == expected[:2, 1].tolist()
    for content in visit("masked").evaluate(EVERY_CSV):
        for row in csv.DictReader(io.StringIO(content)):
            for name, cell in row.items():
                of_arm = r"( \((?!note|lower|upper)[^()]*\))?"
                if re.fullmatch(rf"(People|Cases|Target|Comparator){of_arm}", name):
                    assert not cell.isdigit() or int(cell) % 50 == 0
                if re.fullmatch(f"Events{of_arm}", name):
                    assert cell == "" or int(cell) >= 50


def test_a_figure_is_saved_as_an_svg_file_of_its_own(visit):
    name, content = download(visit("study"), "angioedema/forest", "SVG")
    assert name == "angioedema-forest.svg"
    assert {"crude", FORMULA} <= set(ElementTree.fromstring(content).itertext())


def test_a_link_opens_the_details_that_hold_its_target(visit):
    page = visit("study")
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = false)")
    table(page, "angioedema/estimates").get_by_role("link", name="stratified").click()
    assert table(page, "stratified/angioedema/attrition").is_visible()


def test_print_has_the_folded_evidence_and_no_controls_and_fits_the_paper(visit):
    page = visit("study")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})  # A4 within its margins
    assert page.locator('figure[data-name="crude/error_model"]').evaluate(
        "f => f.checkVisibility()"
    )
    assert page.locator("nav:visible, .download:visible, input:visible").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 688


@pytest.mark.parametrize(("kind", "shown"), [("study", "figure"), ("overview", ".paged tbody tr")])
def test_a_report_reads_without_javascript(browser, examples, kind, shown):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto((examples / f"{kind}.html").as_uri())
        assert page.locator("button, input, select").count() == 0
        assert page.locator(shown).first.is_visible()
        assert page.locator(".paged tbody tr:visible").count() == 60 * (kind == "overview")
        assert page.get_by_text("Higher risk with").first.is_visible()
        with page.expect_download() as started:
            page.get_by_text("in one CSV file").click()
        assert pd.read_csv(started.value.path(), compression="gzip").cal_rr.notna().any()


def test_a_row_that_is_clicked_stays_lit(visit):
    page = visit("calibration")
    page.evaluate(OPEN_ALL)
    table(page, "controls").get_by_text(FORMULA).click()
    page.mouse.move(5, 5)
    assert page.inner_text('figure[data-name="calibration"] .tip').startswith(f"{FORMULA}: ")
