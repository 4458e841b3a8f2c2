"""What the reports say, and the figures that they give to Python."""

from types import SimpleNamespace

import matplotlib
import pandas as pd
import pytest
from matplotlib.figure import Figure

import ohdsi_lite
from ohdsi_lite.prediction.on_cdm.view import pooled_verdict
from ohdsi_lite.run.folder_page import comparison_page
from testbed.risks import HORIZON, simulate_risks
from tests.report.examples import FORMULA, SCRIPT
from tests.report.test_study_report import Page


def sites(*log_rr):
    return pd.DataFrame({"database": list("abc"), "log_rr": log_rr, "se_log_rr": 0.1})


def test_a_design_without_a_comparator_is_not_said_to_have_one(examples):
    text = Page(examples / "study.html").text
    assert f"stratified · {SCRIPT} against thiazide We compared people" in text
    assert f"{FORMULA} · {SCRIPT} In a self-controlled case series" in text
    assert "Analysis “crossover”: the design does not use thiazide" in text
    assert "For crude and stratified, people and events are on the target / on the" in text
    assert "people are cases / controls, and events are exposed / unexposed cases" in text


def test_a_network_tells_its_sites_methods_and_each_designs_own_question(examples, tmp_path):
    ohdsi_lite.combine([examples / "study.zip"], out=tmp_path)
    text = Page(tmp_path / "report.html").text
    assert "We compared people who started the target" in text
    assert f"Q1 · angioedema · {FORMULA} · {SCRIPT} " in text
    assert f"{FORMULA} · {SCRIPT} against" not in text
    assert "the design does not use thiazide" in text


def test_one_comparison_of_a_network_has_a_report_with_the_whole_networks_numbers(examples):
    page = comparison_page(examples / "many_pooled", 2)
    questions = page.values["network"].questions
    assert [(each.number, each.row.comparator) for each in questions] == [
        (n, SCRIPT) for n in (4, 5, 6)
    ]
    assert "Allowing for all 9 answers" in questions[0].conclusion.text
    assert {f"main/{name}/forest" for name in ("alike", "rare")} < set(page.figures())


def test_a_models_methods_say_how_each_predictor_entered(examples):
    text = Page(examples / "development.html").text
    assert "age was entered as a restricted cubic spline with 3 knots." in text
    assert "marker was capped at 5 and log-transformed." in text


def test_a_figure_has_the_stores_values_and_our_style_whatever_the_users(examples):
    figures = ohdsi_lite.open_results(examples / "study").figures
    with matplotlib.rc_context({"font.size": 30}):
        forest = figures["angioedema/forest"]
        assert forest._repr_png_().startswith(b"\x89PNG")
    assert isinstance(forest, Figure)
    assert forest is figures["angioedema/forest"]
    assert {label.get_size() for label in forest.axes[0].get_xticklabels()} == {9.5}
    crude = ohdsi_lite.read_results(examples / "study").query("true_rr.isna()").iloc[0]
    marks = [line.get_xdata()[0] for line in forest.axes[0].lines if line.get_marker() == "o"]
    assert marks[0] == pytest.approx(crude.log_rr)
    with pytest.raises(KeyError, match=r"Choose from .*crude/balance"):
        figures["forest"]


@pytest.mark.parametrize(
    ("log_rr", "headline"),
    [
        ((0.5, 0.55, 0.45), "The pooled ratio is above 1"),
        ((-0.5, -0.55, -0.45), "The pooled ratio is below 1"),
        ((0.05, 0, -0.05), "No clear evidence that the ratio differs from 1"),
        ((1, 1.5, 2), "The pooled ratio is above 1, but the sites disagree"),
    ],
)
def test_a_meta_analysis_opens_with_its_answer(log_rr, headline):
    assert ohdsi_lite.meta(sites(*log_rr))._page().verdicts[0].headline == headline


def test_a_calibration_answers_by_the_calibrated_intervals():
    def verdict(*asked):
        rows = [(f"control {i}", 0.4 + 0.02 * i, 0.0) for i in range(-5, 6)]
        rows += [(name, log_rr, None) for name, log_rr in asked]
        frame = pd.DataFrame(rows, columns=["outcome_name", "log_rr", "true_log_rr"])
        return ohdsi_lite.calibrate(frame.assign(se_log_rr=0.05))._page().verdicts[0]

    assert verdict(("x", 0.4)).headline == "x: no clear difference once bias is allowed for"
    assert verdict(("x", 0.0)).headline == "x: a lower risk once bias is allowed for"
    both = verdict(("bias", 0.4), ("harm", 1.5))
    assert both.headline == "1 of 2 estimates shows a difference once bias is allowed for"
    assert both.findings[0].endswith("leaves out 1 for harm. Before calibration, 2 did.")


def test_a_pooled_risk_model_is_not_said_to_hold_where_its_sites_differ():
    def headline(oe, i2):
        rows = [
            SimpleNamespace(metric=name, n_sites=3, estimate=x, lb=x - 0.1, ub=x + 0.1, i2=i2)
            for name, x in (("auc", 0.75), ("oe_ratio", oe), ("calibration_slope", 1))
        ]
        return pooled_verdict("model", rows).headline

    assert headline(1, 0.1).endswith("the predicted risks hold")
    assert headline(1.5, 0.1).endswith("the predicted risks are too low")
    assert headline(1, 0.9).endswith("differs from site to site")


def test_a_fingerprint_follows_the_values_and_not_the_order_of_the_rows():
    for make, rows, column in (
        (ohdsi_lite.meta, sites(0.1, 0.2, 0.3), "log_rr"),
        (lambda t: ohdsi_lite.validate(t, HORIZON, curves=False), simulate_risks(200), "risk"),
    ):
        changed = rows.assign(**{column: rows[column].mask(rows.index == 0, 0.123)})
        assert make(rows[::-1]).fingerprint == make(rows).fingerprint != make(changed).fingerprint
