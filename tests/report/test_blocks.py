"""Every kind of result shows its answer, with the user's names as text."""

import html
import re

import pytest

import ohdsi_lite
from tests.report import examples
from tests.report.examples import SCRIPT

ANSWERS = {
    "study": "Higher risk with",
    "benchmark": "too few controls",
    "network": "This rests on 3 of 4 sites",
    "risk_study": "Harrell",
    "risk_network": "At a further site",
    "calibration": "fitted on 7 negative",
    "meta": "the sites disagree",
    "validation": "Observed / expected",
    "development": "coefficient",
    "thresholds": "High threshold",
    "transport": "Brier score",
}

pytestmark = pytest.mark.xdist_group("display")


@pytest.fixture(scope="module")
def results(made_once, small_cdm):
    folder = made_once("reports", lambda folder: examples.write_examples(folder, small_cdm))
    stored = [kind for kind in ANSWERS if (folder / kind).is_dir()]
    return {k: ohdsi_lite.open_results(folder / k) for k in stored} | examples._without_a_study()


@pytest.mark.parametrize("kind", ANSWERS)
def test_a_result_shows_its_answer_as_text_and_as_escaped_html(results, kind):
    text, shown = repr(results[kind]), results[kind]._repr_html_()
    assert ANSWERS[kind] in " ".join(text.split())
    assert ANSWERS[kind] in shown
    assert "<script" not in shown
    assert shown.count(html.escape(SCRIPT)) == text.count(SCRIPT)
    assert not re.search(r"\b(nan|NaN|None)\b", text)


def test_a_result_is_still_its_workflow_s_and_gives_its_report(results, tmp_path):
    pooled = results["meta"]
    assert isinstance(pooled, ohdsi_lite.MetaAnalysis)
    assert pooled.n_sites == 7
    assert "Calibration slope" in results["development"].apparent._repr_html_()
    assert all(figure.axes for figure in pooled.figures.values())
    page = pooled.write_report(tmp_path / "page.html").read_text("utf-8")
    framed = re.fullmatch(
        r'<iframe [^<>]*srcdoc="([^"<>]*)"></iframe>', pooled.show_report()._repr_html_()
    )
    assert html.unescape(framed[1]).replace('<base href="about:srcdoc">', "") == page
