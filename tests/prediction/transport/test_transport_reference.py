"""Framingham to NHANES, and a simulated case, against values computed in R."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from threadpoolctl import threadpool_limits

from ohdsi_lite.prediction.transport.stats.estimation import (
    MEASURES,
    Estimation,
    Membership,
    Models,
    Risks,
)
from ohdsi_lite.prediction.transport.stats.generators import Shape, Simulator
from ohdsi_lite.prediction.transport.stats.missing import impute
from ohdsi_lite.prediction.transport.stats.sample import Moments, TargetSummary, design, parse_term
from ohdsi_lite.prediction.transport.summary import summarise_target
from ohdsi_lite.prediction.transport.transport import transport
from ohdsi_lite.stats.newton import Regression
from testbed.populations import pair, sample

pytestmark = pytest.mark.slow

NUMBERS = ["total_cholesterol", "age", "systolic_bp", "hdl", "bmi"]
BINARY = ["bp_treated", "diabetes", "female", "smoker"]
TERMS = [
    "log(hdl)",
    "log(total_cholesterol)",
    "log(age)",
    "log1p(systolic_bp)*not(bp_treated)",
    "log1p(systolic_bp)*bp_treated",
    "smoker",
    "diabetes",
]
PARSED = tuple(map(parse_term, TERMS))
SEXES = {"men": 0, "women": 1}
DESIGN = ["survey_weight", "stratum", "psu"]
STUDY = {"outcome": "cvd", "terms": TERMS, "tailor": True, "by": "female", "bootstrap": 0}
WEIGHT_FIGURES = ("weight_sum_over_target_n", "effective_n", "max_weight_share")


@pytest.fixture(autouse=True)
def _one_thread():
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "transport"


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def agree(expected):
    """Every expected figure under a prefix must be found, and within its tolerance.

    The generators' `seed_recipe` keeps faults that the reference does not spell out in full.
    """

    def check(prefix, found):
        wanted = {
            name.removeprefix(f"{prefix}."): pytest.approx(f["recomputed"], abs=f["tolerance"])
            for name, f in expected["figures"].items()
            if name.startswith(f"{prefix}.") and not name.endswith(".seed_recipe")
        }
        assert wanted
        assert {name: found[name] for name in wanted} == wanted

    return check


@pytest.fixture(scope="module")
def eligible(folder):
    tables = (pd.read_csv(folder / f"{name}.csv") for name in ("framingham", "nhanes"))
    return [table.query("30 < age < 74") for table in tables]


def figures(findings, model=None):
    estimates = findings.models[model or findings.model]
    return {name: value.estimate for name, value in estimates.items()} | {
        name: findings.overlap.checks[name].value for name in WEIGHT_FIGURES
    }


def as_sample(frame, outcome=None):
    people = sample(frame[NUMBERS + BINARY + [outcome] * bool(outcome)], BINARY, outcome)
    return replace(people, is_test=frame.is_test.to_numpy() == 1)


def of_sex(people, sex):
    return people.rows(people.columns["female"] == SEXES[sex])


def complete(frame):
    return frame.dropna(subset=[name for name in NUMBERS + BINARY if name != "bmi"])


def misclassified(fit, model):
    wrong = (fit.risks[model][0].values > 0.5) != fit.source.outcome
    return fit.inverse_odds @ wrong / len(fit.target)


def test_the_table_of_covariates(eligible, agree):
    logged = [t.assign(**{f"log_{name}": np.log(t[name]) for name in NUMBERS}) for t in eligible]
    terms = [*BINARY, *(f"log_{name}" for name in NUMBERS)]
    found = transport(
        *logged, **STUDY | {"terms": terms, "by": None}, ignore=DESIGN, impute=2
    ).overall
    seen = transport(*eligible, **STUDY, ignore=DESIGN, complete_cases=True).overall
    surveyed = transport(*eligible, **STUDY, complete_cases=True).overall
    age, survey_age = (next(c for c in f.covariates if c.name == "age") for f in (seen, surveyed))
    others = {
        "min_age": age.source_range[0],
        "cvd": found.counts["events"],
        "cvd_before_exam": eligible[0].cvd_before_exam.sum(),
        "complete_cases": seen.counts["target"],
        "complete_cases_below_source_min_age": age.outside,
        "share_below_source_min_age_survey": survey_age.outside_share,
    }
    for study, side in (("framingham", "source"), ("nhanes", "target")):
        values = {"n": found.counts[side], **others}
        for covariate in found.covariates:
            spread, name = getattr(covariate, side), covariate.name
            percent = 100 * spread.missing / values["n"]
            values[f"missing_percent.{name.removeprefix('log_')}"] = percent
            if covariate.levels:
                values[name] = round(spread.shares[1] * (values["n"] - spread.missing))
            else:
                parts = (f"{name}.{part}" for part in ("q1", "median", "q3"))
                values |= dict(zip(parts, spread.quartiles, strict=True))
        agree(study, values | {"women": values["female"], "men": values["n"] - values["female"]})


@pytest.mark.parametrize("case", ["unweighted", "survey", "age_44_plus"])
def test_complete_cases(eligible, expected, agree, case):
    source, target = eligible
    options = {"ignore": [] if case == "survey" else DESIGN, "complete_cases": True}
    result = transport(*eligible, **STUDY, **options, within=["age"] * (case == "age_44_plus"))
    for sex, level in SEXES.items():
        found, prefix = result.subgroups[f"female = {level}"], f"complete_case.{case}.{sex}"
        values = {}
        for side in ("source", "target"):
            tested = values[f"n.{side}_test"] = found.counts[f"{side}_evaluated"]
            values[f"n.{side}_train"] = found.counts[side] - tested
        for model in ("plain", "tailored"):
            values |= {f"{model}.{name}": value for name, value in figures(found, model).items()}
        if case == "unweighted":
            people = of_sex(as_sample(source, "cvd"), sex), of_sex(as_sample(complete(target)), sex)
            fit, rng = Estimation(Models(PARSED, PARSED, True), *people), np.random.default_rng(0)
            errors = np.std([fit.redraw(rng)[0][0] for _ in range(400)], axis=0, ddof=1)
            for name, error in zip(MEASURES, errors, strict=True):
                values[f"tailored.bootstrap_se.{name}"] = error
            values |= {f"{m}.misclassification_iow": misclassified(fit, m) for m in fit.risks}
        agree(prefix, values)

        wanted = expected["reference"][f"{prefix}.coefficients"]
        names = {"membership_train": "membership_training", "membership_test": "membership"}
        names |= {"plain": "plain", "tailored": "tailored", "outcome_test": "outcome"}
        for theirs, ours in names.items():
            fitted = list(found.coefficients[ours].values())
            assert fitted == pytest.approx(wanted[theirs], abs=wanted["tolerance"])
        if case != "age_44_plus":
            assert list(found.headline) == ["brier_doubly_robust", "auc_doubly_robust"]
            assert "age outside the source's range" in found.overlap.reasons[0]


@pytest.mark.parametrize("sex", SEXES)
def test_each_test_rows_risk_and_weight(folder, eligible, sex):
    source, target = as_sample(eligible[0], "cvd"), as_sample(complete(eligible[1]))
    fit = Estimation(Models(PARSED, PARSED, True), of_sex(source, sex), of_sex(target, sex))
    rows = pd.read_csv(folder / "expected_test_predictions.csv")
    for (model, side), own in rows[rows.female == SEXES[sex]].groupby(["model", "sample"]):
        risks = fit.risks[model][side == "target"].values
        np.testing.assert_allclose(risks, own.risk, atol=1e-6)
        if side == "source":
            np.testing.assert_allclose(fit.inverse_odds, own.inverse_odds, rtol=1e-5)


def test_imputed(eligible, agree):
    result = transport(*eligible, **STUDY, ignore=DESIGN, impute=10)
    for sex, level in SEXES.items():
        agree(f"imputed.{sex}.tailored", figures(result.subgroups[f"female = {level}"]))


def test_the_published_faults_give_the_published_figures(eligible, agree):
    """Each sex's model is trained on everybody, and its risks are cut at 0.5."""
    everybody, rng = as_sample(eligible[0], "cvd"), np.random.default_rng(0)
    targets = [impute(as_sample(eligible[1]), rng) for _ in range(5)]
    terms = design(PARSED, everybody)[1]
    model = Regression(terms)

    def misclassification(sex, target):
        both = of_sex(everybody, sex), of_sex(target, sex)
        trained = Membership(PARSED, *(each.rows(~each.is_test) for each in both))
        intercept, *slopes = trained.coefficients.values()
        fit = model.logistic(everybody.outcome, np.exp(-intercept - terms @ slopes))
        source, target = (each.rows(each.is_test) for each in both)
        wrong = (model.standardised(design(PARSED, source)[1]) @ fit > 0) != source.outcome
        return Membership(PARSED, source, target).inverse_odds @ wrong / len(target)

    for sex in SEXES:
        found = np.mean([misclassification(sex, target) for target in targets])
        agree(f"seed_recipe.{sex}", {"text": found, "table": found})


def test_the_shape_of_each_covariate(eligible, expected, agree):
    names = {"norm": "normal", "exp": "exponential", "gamma": "gamma", "lnorm": "log-normal"}
    reference, parameters = expected["reference"], {}
    for name in NUMBERS:
        shape = Shape.of(eligible[0][name].to_numpy(float))
        wanted = reference[f"best_distribution.{name}"]
        assert shape.best == names[wanted["best"]]
        aic = {names[family]: value for family, value in wanted["aic"].items()}
        assert shape.aic == pytest.approx(aic, abs=wanted["tolerance"])
        keys = ("shape", "rate") if shape.best == "gamma" else ("meanlog", "sdlog")
        for key, value in zip(keys, shape.parameters[shape.best], strict=True):
            parameters[f"{name}.{key}"] = value
        if name == "total_cholesterol":
            found = {"skewness": shape.skewness, "kurtosis": shape.kurtosis}
            assert found == pytest.approx(reference["cullen_frey_total_cholesterol"])
    agree("distribution_fit", parameters)


def log_normal(log_mean, log_sd):
    spread = stats.lognorm(log_sd, scale=np.exp(log_mean))
    return Moments(spread.mean(), spread.std())


def published_targets(eligible, expected, generator, count):
    """The published generators, faults and all: ours, given the summaries that they amount to."""
    source, rng = as_sample(eligible[0], "cvd"), np.random.default_rng(0)
    own = summarise_target(np.log(eligible[0][NUMBERS])).covariates
    joint = expected["reference"]["generator_2"]
    logs = {
        1: [(5.24, 0.21), (3.93, 0.24), (4.83, 0.14), (3.93, 0.28), (3.39, 0.23)],
        2: zip(joint["log_means"], (own[name].sd for name in NUMBERS), strict=True),
        3: [(own[name].mean, own[name].sd) for name in NUMBERS],
    }
    told = {name: log_normal(*each) for name, each in zip(NUMBERS, logs[generator], strict=True)}
    if generator == 3:
        shape, rate = Shape.of(source.columns["hdl"]).parameters["gamma"]
        told["hdl"] = Moments(shape / rate, np.sqrt(shape) / rate)
    rates = dict(zip(BINARY, (0.326, 0.165, 0.516, 0.202), strict=True))
    told |= {name: {"0": 1 - rate, "1": rate} for name, rate in rates.items()}
    simulator = Simulator(source, TargetSummary(4000, told))
    for _ in range(count):
        target = simulator.draw({1: "independent", 2: "joint", 3: "best_fit"}[generator], 4000, rng)
        columns = target.columns
        if generator == 2:
            columns |= {name: 1.0 * (rng.random(4000) < rates[name]) for name in BINARY[:2]}
            for name in ("female", "smoker"):
                columns[name] = 1.0 * (
                    joint_predictors(columns) @ list(joint[f"{name}_coefficients"].values()) > 0
                )
        yield target.rows((columns["age"] > 30) & (columns["age"] < 74)).split(rng)


def joint_predictors(columns):
    logs = [np.log(columns[name]) for name in NUMBERS]
    return np.column_stack([np.ones(len(logs[0])), *logs, *(columns[n] for n in BINARY[:2])])


@pytest.mark.parametrize("generator", [1, 2, 3])
def test_generated_targets(eligible, expected, agree, generator):
    source, models = as_sample(eligible[0], "cvd"), Models(PARSED, PARSED, True)
    targets = list(published_targets(eligible, expected, generator, 100))
    for sex in SEXES:
        fits = [Estimation(models, of_sex(source, sex), of_sex(each, sex)) for each in targets]
        brier = np.mean([fit.estimates[0, MEASURES.index("brier_iow")] for fit in fits])
        agree(f"generator_{generator}.{sex}", {"brier_iow": brier})


def test_what_the_joint_generator_takes_from_each_population(eligible, expected):
    wanted, source = expected["reference"]["generator_2"], as_sample(eligible[0], "cvd")
    theirs = summarise_target(np.log(eligible[1][NUMBERS])).covariates
    assert [theirs[name].mean for name in NUMBERS] == pytest.approx(wanted["log_means"])
    own = summarise_target(eligible[0][NUMBERS])
    order = np.argsort(np.argsort(NUMBERS))
    sd = np.log(eligible[0][NUMBERS]).std()
    covariance = Simulator(source, own).correlation[np.ix_(order, order)] * np.outer(sd, sd)
    np.testing.assert_allclose(covariance, wanted["log_covariance"], atol=1e-9)
    model = Regression(joint_predictors(source.columns)[:, 1:])
    for name in ("female", "smoker"):
        fit = model.named(model.logistic(source.columns[name], source.weight), NUMBERS + BINARY[:2])
        coefficients = list(wanted[f"{name}_coefficients"].values())
        assert list(fit.values()) == pytest.approx(coefficients, abs=1e-5)


def test_means_over_fresh_samples(expected):
    wanted, count = expected["reference"]["simulated_over_100_fresh_samples"], 10
    options = {"outcome_terms": ["x1", "x1^2", "x2", "x3"], "bootstrap": 0}
    found = [
        figures(transport(*pair(8000, 5000, seed), **options).overall) for seed in range(count)
    ]
    for name, mean in wanted["mean"].items():
        error = wanted["sd"][name] * np.sqrt(1 / count + 1 / 100)
        assert np.mean([each[name] for each in found]) == pytest.approx(mean, abs=3 * error)


@pytest.mark.parametrize("membership", ["right", "wrong"])
@pytest.mark.parametrize("outcome", ["right", "wrong"])
def test_the_simulated_case(folder, agree, membership, outcome):
    result = transport(
        folder / "sim_source.csv",
        folder / "sim_target.csv",
        terms=["x1"] * (membership == "right") + ["x2", "x3"],
        outcome_terms=["x1", "x1^2"] * (outcome == "right") + ["x2", "x3"],
        bootstrap=0,
    )
    agree(f"simulated.membership_{membership}.outcome_{outcome}", figures(result.overall))
    if "right" in (membership, outcome):
        robust = result.estimates["brier_doubly_robust"].estimate
        assert robust == pytest.approx(0.1895, abs=2 * 0.003)


def test_the_simulated_survey(folder, agree):
    files = folder / "sim_source.csv", folder / "sim_target_survey.csv"
    options = {"outcome_terms": ["x1", "x1^2", "x2", "x3"], "bootstrap": 0}
    agree("simulated.survey", figures(transport(*files, **options).overall))
    ignoring = transport(*files, **options, ignore=["survey_weight"])
    agree("simulated.survey_weights_ignored", figures(ignoring.overall))


def test_defaults_recover_the_true_brier_score(folder, expected):
    result = transport(folder / "sim_source.csv", folder / "sim_target.csv", bootstrap=200)
    spread = expected["reference"]["simulated_over_100_fresh_samples"]["sd"]
    for name in ("brier_iow", "brier_iow_normalised", "brier_doubly_robust", "auc_iow"):
        found, truth = result.estimates[name], 0.1895 if "brier" in name else 0.7914
        assert found.lb < truth < found.ub
        assert (found.ub - found.lb) / 3.92 == pytest.approx(spread[name], rel=0.25)
    assert list(result.headline) == ["brier_iow", "auc_iow"]


@pytest.mark.parametrize(
    ("side", "means"), [("source", (0, 0, 0.3)), ("target", (0.7, -0.3, 0.55))]
)
def test_the_true_values_by_quadrature(agree, side, means):
    grid = np.linspace(-6, 6, 401)
    z1, z2, x3 = (each.ravel() for each in np.meshgrid(grid, grid, [0, 1]))
    weight = stats.norm.pdf(z1) * stats.norm.pdf(z2) * np.where(x3, means[2], 1 - means[2])
    x1, x2, weight = z1 + means[0], z2 + means[1], weight / weight.sum()
    truth = expit(-1.6 + 0.9 * x1 + 0.5 * x2 + 0.6 * x3 + 0.3 * x1**2)
    risks = Risks(expit(-1.3 + 0.8 * x1 + 0.6 * x2 + 0.3 * x3))
    found = {"brier": weight @ risks.loss(truth), "auc": np.divide(*risks.pairs(weight, truth))}
    agree(f"simulated.true_{side}", found | {"prevalence": weight @ truth})
