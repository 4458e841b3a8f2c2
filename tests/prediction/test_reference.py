"""Rotterdam to GBSG, against R's survival, rms, riskRegression and timeROC."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ohdsi_lite.prediction.develop.develop import develop
from ohdsi_lite.prediction.model import Coding, all_terms, read_predictors
from ohdsi_lite.prediction.people import PersonTable
from ohdsi_lite.prediction.stats.calibration import ERRORS
from ohdsi_lite.prediction.stats.cox import CoxModel, SplineShape, proportional_hazards
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.performance import Performance, brier, optimism, resampled
from ohdsi_lite.prediction.validate.validate import validate
from ohdsi_lite.stats.intervals import Interval
from tests.prediction.breast_cancer import PLANS, gbsg, rotterdam

pytestmark = pytest.mark.slow

TERMS = ["size_20_50", "size_over_50", "nodes_capped", "nodes_spline", "grade_3"]
TERMS += ["pgr_capped", "pgr_spline"]
TIMES = [*(np.arange(6, 60) / 12), 4.99]
RENAMED = {"oe_ratio": "oe", "calibration_slope": "slope"}
RENAMED |= {f"{ours}_range": f"{theirs}_range" for ours, theirs in RENAMED.items()}
EACH_MODEL = pytest.mark.parametrize("name", PLANS)
EACH_DATA = pytest.mark.parametrize("data", ["development", "validation"])


@pytest.fixture(scope="module")
def study(shared):
    folder = shared / "reference" / "survival_validation"
    people = {"development": rotterdam(folder), "validation": gbsg(folder)}
    developed = {name: develop(plan, people["development"]) for name, plan in PLANS.items()}
    models = {name: each.model for name, each in developed.items()}
    both = {"model": models["basic"], "compare_model": models["extended"], "threshold": 0.23}
    return SimpleNamespace(
        **json.loads((folder / "expected.json").read_text()),
        table=lambda name: pd.read_csv(folder / f"{name}.csv"),
        people=people,
        developed=developed,
        models=models,
        at_5={data: validate(rows, 5, times=TIMES, **both) for data, rows in people.items()},
    )


def flattened(tree, prefix=""):
    if not isinstance(tree, dict) or "recomputed" in tree:
        return {prefix.rstrip("."): tree}
    return {k: v for key, sub in tree.items() for k, v in flattened(sub, f"{prefix}{key}.").items()}


def under(tree, path):
    return {
        key.removeprefix(f"{path}."): value
        for key, value in flattened(tree).items()
        if key.startswith(f"{path}.")
    }


def limits(interval):
    return dict(zip(["estimate", "lower", "upper"], interval.as_record().values(), strict=True))


def performance(study, data, name, horizon=5):
    """With the people in the file's order, which the fixed resamples refer to."""
    rows, model = study.people[data], study.models[name]
    values = read_predictors(PersonTable(rows, list(model.predictors)), model.predictors)
    outcomes = AtHorizon(FollowUp(rows.time.to_numpy(), rows.event.to_numpy() == 1), horizon)
    return Performance(outcomes, model.predict(values, horizon)), all_terms(
        values, model.predictors
    )


def description_figures(study):
    found = {"prep.deaths_after_recurrence_censoring": study.people["development"].died_later.sum()}
    for column in ("pgr", "nodes"):
        found[f"prep.{column}_cap"] = study.models["extended"].predictors[column].cap
    for data, rows in study.people.items():
        table = develop(PLANS["basic"], rows, bootstrap=0).apparent.table_one
        classes = ["size_le_20", "size_20_50", "size_over_50", "grade_1_2", "grade_3"]
        validation = study.at_5[data]
        found[f"table1.{data}"] = {
            "n": validation.about.people,
            **dict(zip(classes, table.people[table.level != ""], strict=True)),
            **{
                f"{row.variable}_{what}": getattr(row, what)
                for row in table[table.level == ""].itertuples()
                for what in ("mean", "sd", "median", "min", "max")
            },
        }
        at_five = validation.survival.set_index("time").loc[5.0]
        found[f"km.{data}"] = {
            "survival_5y": limits(Interval(*at_five[["survival", "lb", "ub"]])),
            "median_follow_up": validation.about.median_follow_up,
            "median_survival": validation.about.median_survival,
        }
    return found


def development_figures(study):
    found, basic = {}, study.developed["basic"]
    for row in basic.proportional_hazards.query("period == 'all'").itertuples():
        found[f"ph_test.{row.predictor or 'global'}"] = {
            "chisq": row.chisq,
            "df": row.df,
            "p": row.p,
        }
    for number, (_, rows) in enumerate(basic.epochs.groupby("start"), 1):
        people, events = rows.people.iloc[0], rows.events.iloc[0]
        found[f"epoch_{number}"] = dict(zip(TERMS, rows.coefficient, strict=False))
        found[f"epoch_{number}"] |= {"censored": people - events, "events": events}
    nobody = pd.DataFrame({"size": [0], "nodes": 0, "grade": 0, "pgr": 0})
    for name, each in study.developed.items():
        fit = each.fit.rename(columns={"people": "n", "r2_adjusted_people": "r2_adjusted_n"})
        found[f"fit.{name}"] = fit.iloc[0].to_dict() | {
            theirs: dict(zip(TERMS, each.coefficients[ours], strict=False))
            for theirs, ours in {"coef": "coefficient", "se": "se", "z": "z"}.items()
        }
        found[f"fit.{name}.baseline_survival_5y"] = 1 - each.model.score(nobody).risk[0]
        internal = each.internal.set_index("metric").rename(RENAMED)
        found[f"internal_many_draws.{name}"] = internal.corrected.to_dict()
        scored, terms = performance(study, "development", name)
        draws = study.table("bootstrap_rows").to_numpy().T
        gaps = optimism(scored.outcomes, terms, np.zeros(len(terms)), draws).mean().rename(RENAMED)
        found[f"internal_10_fixed_draws.{name}"] = (internal.apparent - gaps).to_dict()
    return found


def validation_figures(study, data, name):
    five = study.at_5[data]
    before = validate(study.people[data], 4.99, model=study.models[name], curves=False)
    decision = five.decisions.query("model == @name and threshold == 0.23").iloc[0]
    risks = five.models.set_index("model").loc[name]
    scored = performance(study, data, name, 4.99)[0]
    fixed = resampled([scored], ["ipa"], study.table(f"ipa_bootstrap_rows_{data}").to_numpy().T)
    return {
        "risk_mean": risks.mean_risk,
        "risk_variance": risks.sd_risk**2,
        "events_5y": five.about.events,
        "rows_with_zero_expected": scored.time_range.left_out,
        **{metric: limits(five.interval(metric, name)) for metric in ("harrell_c", "uno_c")},
        **{f"{metric}.estimate": five.interval(metric, name).estimate for metric in ERRORS},
        **{
            theirs if "range" in theirs else f"{theirs}_5y": limits(five.interval(ours, name))
            for ours, theirs in RENAMED.items()
        },
        **{f"{m}_5y": five.interval(m, name).estimate for m in ("auc", "brier", "ipa")},
        **{f"{m}_4_99y": limits(before.interval(m)) for m in ("auc", "brier", "ipa")},
        "ipa_4_99y.many_draws": limits(before.interval("ipa")),
        "ipa_4_99y.10_fixed_draws": limits(Interval.percentile(0, fixed)),
        "brier_null_4_99y": brier(scored.outcomes, scored.outcomes.observed).estimate,
        "net_benefit_0_23": {
            "treat_all": five.about.treat_all,
            "model": five.interval("net_benefit", name).estimate,
            "avoided_per_100": decision.avoided_per_100,
        },
    }


def bootstrap_figures(study):
    """R's limits of the calibration errors are percentiles of refits."""
    both = {"model": study.models["basic"], "compare_model": study.models["extended"]}
    found = validate(study.people["validation"], 5, **both, bootstrap=500, curves=False)
    return {
        f"validation.{name}.{metric}": limits(found.interval(metric, name))
        for name in PLANS
        for metric in ERRORS
    }


def misses(expected, found):
    return {
        key: (found.get(key), each["recomputed"])
        for key, each in expected.items()
        if not abs(found.get(key, np.nan) - each["recomputed"]) <= each["tolerance"]
    }


def test_every_published_figure_is_matched_within_its_tolerance(study):
    found = description_figures(study) | development_figures(study)
    for data in study.people:
        found |= {f"{data}.{name}": validation_figures(study, data, name) for name in PLANS}
    found |= bootstrap_figures(study)
    # R leaves out a risk equal to the threshold, which is treated here.
    ties = validate(study.table("ties_example"), 4, threshold=0.2 + 1e-12).as_record()
    ties["net_benefit_0_2"] = ties["net_benefit"]
    found["ties_example.horizon_4"] = {key: each["estimate"] for key, each in ties.items()}
    expected = flattened(study.figures)
    assert len(expected) > 300
    assert misses(expected, flattened(found)) == {}


def test_bootstrap_limits_match_those_of_a_thousand_draws_in_r(study):
    model = study.models["basic"]
    found = validate(study.people["validation"], 4.99, model=model, bootstrap=500, curves=False)
    figures = {"ipa_4_99y.many_draws": limits(found.interval("ipa"))}
    figures = {key: value for key, value in flattened(figures).items() if "estimate" not in key}
    expected = under(study.figures, "validation.basic")
    assert misses({key: expected[key] for key in figures}, figures) == {}


@EACH_DATA
@EACH_MODEL
def test_scores_histograms_and_pairs(study, data, name):
    prepared, model, reference = study.table(data), study.models[name], study.reference
    scores = model.score(study.people[data])
    assert_allclose(scores.lp, prepared[f"lp_{name}"], atol=1e-5)
    assert_allclose(scores.risk, prepared[f"risk_5y_{name}"], atol=1e-6)
    scored, terms = performance(study, data, name)
    assert_allclose(terms.T, prepared[TERMS[: len(terms)]], atol=1e-9)
    hazard = scored.predictions.baseline.at
    expected = hazard(prepared.time_5y + 1e-12) * np.exp(scores.lp - model.center)
    assert_allclose(expected, prepared[f"expected_{name}"], atol=1e-5)
    steps = study.table("baseline_hazard")
    at_zero = hazard(steps.time + 1e-12) * np.exp(-model.center)
    assert_allclose(at_zero, steps[f"cumulative_hazard_{name}"], atol=1e-6)

    own = under(reference, f"{data}.{name}")
    bins = study.at_5[data].histogram.query("model == @name")
    assert bins.people.tolist()[1:-1] == own["risk_histogram_counts"]
    concordant, pairs = scored.ranking.pairs(5)
    counts = [own[f"harrell_pairs.{kind}"] for kind in ("concordant", "discordant", "tied.x")]
    assert (concordant, pairs) == (counts[0] + counts[2] / 2, sum(counts))


@EACH_DATA
def test_survival_and_censoring_curves(study, data):
    expected = study.reference[f"km_curve.{data}"]
    curves = study.at_5[data].survival.set_index("time").loc[expected["time"]]
    assert curves.at_risk.tolist() == expected["at_risk"]
    assert_allclose(curves.survival, expected["survival"], atol=1e-8)
    assert_allclose(curves.uncensored, expected["censoring"], atol=1e-8)


@EACH_DATA
@EACH_MODEL
def test_discrimination_over_time_and_decision_curves(study, data, name):
    own = "data == @data and model == @name"
    expected = study.table("expected_discrimination_over_time").query(own)
    for metric in ("harrell_c", "uno_c", "auc"):
        found = study.at_5[data].over_time.query("model == @name and metric == @metric")
        assert_allclose(found.estimate, expected[metric], atol=1e-5)
        assert_allclose((found.ub - found.estimate) / 1.959964, expected[f"{metric}_se"], atol=1e-3)
    expected = study.table("expected_decision_curves").query(own)
    found = study.at_5[data].decisions.query("model == @name")
    columns = ["threshold", "treat_all", "net_benefit", "avoided_per_100"]
    assert_allclose(found[columns], expected[columns], atol=1e-5)


@EACH_MODEL
def test_calibration_curves(study, name):
    scored, reference = performance(study, "validation", name)[0], flattened(study.reference)
    expected = study.table("expected_calibration_curve").query("model == @name")
    found = scored.curve.at(scored.predictions.lp)
    assert_allclose(found[["risk", "observed"]], expected[["risk", "observed"]], atol=1e-5)
    assert_allclose(found[["lb", "ub"]], expected[["lower", "upper"]], atol=1e-3)
    spline = f"validation.{name}.calibration_spline"
    assert_allclose(
        scored.curve.fit.coefficients[1:], reference[f"{spline}.coefficients"], atol=1e-5
    )
    knots = np.log(-np.log1p(-scored.curve.at(scored.curve.knots).risk))
    assert_allclose(knots, reference[f"{spline}.knots"], atol=1e-5)

    tertiles = np.quantile(scored.predictions.lp, [0, 1 / 3, 2 / 3, 1])
    assert_allclose(tertiles, reference[f"validation.{name}.oe_by_lp_spline.knots"], atol=1e-5)
    expected = study.table("expected_oe_by_lp").query("model == @name")
    found = scored.time_range.oe_by_lp(expected.lp.to_numpy())
    assert_allclose(found.oe, expected.oe, atol=1e-5)
    assert_allclose(found[["lb", "ub"]], expected[["lower", "upper"]], atol=1e-3)


@pytest.mark.parametrize("column", ["pgr", "nodes"])
def test_the_shape_of_a_predictor(study, column):
    expected = study.reference[f"nonlinearity.{column}_capped"]
    people = performance(study, "development", "basic")[0].outcomes.follow_up
    coding = Coding(cap=study.models["extended"].predictors[column].cap)
    x = coding.bounded(study.people["development"][column].to_numpy(float))
    shape = SplineShape(people, x, np.array(expected["knots"], float))
    assert_allclose(shape.fit.coefficients, expected["coefficients"], atol=1e-5)
    curve = shape.at(np.array(expected["x"], float), 0.0)
    assert_allclose(curve.estimate, expected["log_hazard_ratio_against_zero"], atol=1e-5)
    reported = study.developed["extended"].linearity.set_index("predictor").chisq[column]
    assert reported == pytest.approx(expected["lr_chisq_against_linear"], abs=1e-5)


def test_schoenfeld_residuals_and_the_test_of_each_term(study):
    expected, (scored, terms) = (
        study.reference["ph_test_fit"],
        performance(study, "development", "basic"),
    )
    cox = CoxModel(scored.outcomes.follow_up, terms)
    fit = cox.fit()
    assert_allclose(fit.coefficients, list(expected["coefficients"].values()), atol=1e-4)
    groups = {name: [i] for i, name in enumerate(TERMS[:5])} | {"GLOBAL": range(5)}
    tests = proportional_hazards(cox, fit, groups)
    found = {name: test.chisq for name, test in tests.items()}
    assert found == pytest.approx(expected["per_column_chisq"], abs=1e-4)
    early = cox.scaled_schoenfeld(fit)[:, cox.event_times <= 1].mean(axis=1)
    assert_allclose(early, list(expected["mean_scaled_schoenfeld_first_year"].values()), atol=1e-4)
