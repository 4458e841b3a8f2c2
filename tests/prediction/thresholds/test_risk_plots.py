"""Every expected value and curve for the Rotterdam and GBSG cohorts."""

import json

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite.prediction.thresholds.thresholds import thresholds

pytestmark = pytest.mark.slow

ANALYSES = ("rotterdam_a", "rotterdam_b", "gbsg_a", "gbsg_logistic")
RENAMED = {"rr_lb": "rr_lower", "rr_ub": "rr_upper", "lb": "lower", "ub": "upper"}
MEASURES = {
    "roc_auc": "crude_auc",
    "c_index": "c_index",
    "observed_over_cumulative.total": "crude_oe",
    "oe": "oe_over_time",
    "oe_capped": "oe_capped",
}
SINGLE = {
    "observed_over_cumulative.mean": "crude_oe_mean",
    "oe_mean": "oe_over_time_mean",
    "oe_capped_mean": "oe_capped_mean",
    "oe_at_5_years_km": "oe_ratio",
}


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference/risk_plots"


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def rotterdam(folder):
    return pd.read_csv(folder / "rotterdam_risk.csv")


@pytest.fixture(scope="module")
def results(folder, rotterdam):
    """Each analysis as a result and a model. GBSG is cut at the thresholds found in Rotterdam."""
    a = thresholds(rotterdam, 5, risk="risk_a", compare="risk_logistic")
    at, compare_at = a.models[["high", "middle"]].to_numpy()
    gbsg = thresholds(
        folder / "gbsg_risk.csv",
        5,
        risk="risk_a",
        compare="risk_logistic",
        at=at,
        compare_at=compare_at,
    )
    return {
        "rotterdam_a": (a, "risk_a"),
        "rotterdam_b": (thresholds(rotterdam, 5, risk="risk_b"), "risk_b"),
        "gbsg_a": (gbsg, "risk_a"),
        "gbsg_logistic": (gbsg, "risk_logistic"),
    }


def flat(prefix, table, key):
    stacked = table.rename(columns=RENAMED).set_index(key).to_dict("index")
    return {f"{prefix}.{row}.{c}": v for row, cells in stacked.items() for c, v in cells.items()}


def figures_of(result, model):
    about = result.rows("models", model).iloc[0]
    high = result.rows("at_thresholds", model, "crude").iloc[0]
    found = {"thresholds.high": about.high, "thresholds.middle": about.middle}
    found["logrank.chisq"] = about.log_rank_chisq
    found |= flat("logrank", result.rows("groups", model).rename(columns={"people": "n"}), "group")
    found |= flat("key_points", result.rows("key_points", model, "crude"), "point")
    found |= {name: result.interval(ours, model).estimate for name, ours in SINGLE.items()}
    limits = {name: result.interval(m, model).as_record().values() for name, m in MEASURES.items()}
    for name, ours in ("risk_ratio", "rr"), ("sensitivity",) * 2, ("specificity",) * 2:
        limits[name] = high[[ours, f"{ours}_lb", f"{ours}_ub"]]
    for name, values in limits.items():
        found |= {
            f"{name}.{p}": v for p, v in zip(("estimate", "lower", "upper"), values, strict=True)
        }
    return found


def check(expected, section, found):
    wanted = {
        name.removeprefix(f"{section}."): each
        for name, each in expected["figures"].items()
        if name.startswith(f"{section}.")
    }
    assert wanted
    assert {name: found[name] for name in wanted} == {
        name: pytest.approx(
            np.nan if each["recomputed"] is None else each["recomputed"],
            abs=each["tolerance"],
            nan_ok=True,
        )
        for name, each in wanted.items()
    }


def test_no_section_of_the_expected_figures_is_left_out(expected):
    sections = {name.split(".")[0] for name in expected["figures"]}
    assert sections == {*ANALYSES, "recalibration", "options", "marker"}


@pytest.mark.parametrize("analysis", ANALYSES)
def test_figures(expected, results, analysis):
    check(expected, analysis, figures_of(*results[analysis]))


@pytest.mark.parametrize("analysis", ANALYSES[1:])
def test_key_points_of_the_other_analyses(expected, results, analysis):
    found = figures_of(*results[analysis])
    points = expected["reference"][f"{analysis}.key_points"]
    assert len(points) == 6
    for point, cells in points.items():
        ours = [found[f"key_points.{point}.{name}"] for name in cells]
        np.testing.assert_allclose(ours, np.array(list(cells.values()), float), atol=1e-6)


@pytest.mark.parametrize("analysis", ANALYSES)
def test_groups(expected, results, analysis):
    result, model = results[analysis]
    by_model = result.rows("groups", model).expected_by_model
    np.testing.assert_allclose(by_model, expected["reference"][f"{analysis}.expected_by_group"])
    theirs = pd.DataFrame(expected["reference"][f"{analysis}.km_by_group"])
    curves = result.rows("kaplan_meier", model).rename(columns=RENAMED)
    ours = theirs[["group", "time"]].astype({"time": float}).merge(curves)
    pd.testing.assert_frame_equal(ours[list(theirs)], theirs, check_dtype=False, rtol=1e-7)


def test_sweep(folder, results):
    theirs = pd.read_csv(folder / "expected_threshold_sweep.csv")
    ours = results["rotterdam_a"][0].rows("sweep", basis="crude").rename(columns=RENAMED)
    np.testing.assert_allclose(ours[list(theirs)], theirs, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("table", ["cumulative", "events_over_time"])
def test_curves(folder, results, table):
    curves = pd.read_csv(folder / f"expected_{table}.csv").set_index("analysis")
    for analysis, theirs in curves.rename(columns={"cumulative_risk": "expected"}).groupby(level=0):
        result, model = results[analysis]
        np.testing.assert_allclose(result.rows(table, model, "crude")[list(theirs)], theirs, 1e-6)


def test_recalibration(expected, rotterdam):
    found = {}
    for name, column in (
        ("cox_index_a", {"cox_index": "index_a"}),
        ("logistic", {"risk": "risk_logistic"}),
    ):
        result = thresholds(rotterdam, 5, recalibrate="follow-up", **column)
        row = result.rows("recalibration").set_index("method").loc["follow-up"]
        found |= {f"{name}.{part}": value for part, value in row.items()}
        assert result.about.horizon == row.interval
        assert result.interval("crude_oe").estimate == pytest.approx(1)
        assert result.interval("oe_over_time").estimate == pytest.approx(row.oe_after)
    check(expected, "recalibration", found)


def test_options(expected, rotterdam):
    stated = thresholds(rotterdam, 5, risk="risk_a", at=0.3, prevalence=0.2)
    by_misses = thresholds(rotterdam, 5, risk="risk_a", rates=(0.1, 0.2)).models.iloc[0]
    at, totals = (stated.rows(table, basis="crude") for table in ("at_thresholds", "cumulative"))
    found = {
        "prevalence_0_2.non_event_multiplier": stated.about.non_event_weight,
        "prevalence_0_2.net_benefit_at_0_3": at.net_benefit_per_row[0],
        "prevalence_0_2.cumulative_risk_total": totals.expected.iloc[-1],
        "false_negative_rate.threshold_0_1": by_misses.middle,
        "false_negative_rate.threshold_0_2": by_misses.high,
    }
    check(expected, "options", found)
    assert at.treat_all[0] == pytest.approx(0.2 - 0.8 * 0.3 / 0.7)
    by_rates = 0.2 * at.sensitivity[0] - 0.8 * (1 - at.specificity[0]) * 0.3 / 0.7
    assert at.net_benefit[0] == pytest.approx(by_rates)


def test_markers(expected, rotterdam):
    result, found = thresholds(rotterdam, 5, marker="nodes", compare="pgr"), {}
    for name in result.names:
        high = result.rows("at_thresholds", name, "crude").iloc[0].to_dict()
        high["sign"], high["threshold_high"] = (
            result.rows("models", name).sign[0],
            high["threshold"],
        )
        high["roc_auc"] = result.interval("crude_auc", name).estimate
        found |= {f"{name}.{part}": value for part, value in high.items()}
    check(expected, "marker", found)
