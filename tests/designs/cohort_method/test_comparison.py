"""Adjustment, diagnostics and effects on simulated people."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError
from scipy.sparse import csc_array

from ohdsi_lite.controls.positive import Synthesizer
from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.core import Check
from ohdsi_lite.designs.cohort_method import DESIGN
from ohdsi_lite.designs.cohort_method.balance import balance_diagnostic
from ohdsi_lite.designs.cohort_method.propensity import Overlap
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.propensity import balance
from ohdsi_lite.store.columns import Discloses
from testbed.cohort_worlds import EXPOSURE, Population, hint
from testbed.thin_cohorts import ADJUSTMENTS, Cell, measure

pytestmark = pytest.mark.slow

NONE, WEIGHT = {"method": "none"}, {"method": "weight"}
ARMS = ("target", "comparator")
MODELS = ["cox", "poisson", "logistic"]
PUBLISHED = {
    "crude": {"adjustment": NONE},
    "1:1": {"adjustment": {"method": "match"}},
    "variable ratio": {"adjustment": {"method": "match", "max_ratio": 100}},
    "strata": {"adjustment": {"method": "stratify", "strata": 5}},
    "weights": {"adjustment": WEIGHT, "trimming": {"method": "symmetric", "fraction": 0.05}},
    "L1": {"adjustment": {"method": "match", "max_ratio": 100}, "outcome_covariates": True},
}


@pytest.fixture(scope="module")
def big_population():
    return Population(np.random.default_rng(1), people=20_000)


@pytest.fixture
def people(big_population):
    big_population.random = np.random.default_rng(2)
    return big_population


def statuses(analysis):
    return {each.name: each.status for each in analysis.diagnose(detailed=False).diagnostics}


def log_rr(analysis, events):
    return analysis.sample(events).estimate(detailed=False).estimate.log_rr


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("adjustment", ADJUSTMENTS)
def test_each_adjustment_recovers_the_effect_and_balances(people, adjustment, model):
    analysis = people.analysis(adjustment=ADJUSTMENTS[adjustment], outcome_model=model)
    found = analysis.sample(people.outcome(model, 2)).estimate(detailed=False).estimate
    assert abs(found.log_rr - math.log(2)) < 3 * found.se_log_rr < 0.25
    assert set(statuses(analysis).values()) == {Check.PASS}


def test_confounding_shows_in_the_balance_and_covariates_remove_it(people):
    events, crude = people.outcome("cox", 1), people.analysis(adjustment=NONE)
    assert statuses(crude)["shared_balance"] is Check.FAIL
    assert log_rr(crude, events) > 0.15
    assert abs(log_rr(people.analysis(adjustment=NONE, outcome_covariates=True), events)) < 0.15


@pytest.mark.parametrize("variant", PUBLISHED)
def test_only_an_estimate_hints_at_the_effect_and_no_event_is_no_fault(people, variant):
    analysis = people.analysis(**PUBLISHED[variant])
    sample = analysis.sample(Events(np.zeros(0, np.int64)))
    blind = {**analysis.diagnose(detailed=True).tables, **sample.diagnose(detailed=True).tables}
    del blind["propensity_score"]  # stays in the private store
    for name, rows in blind.items():
        declared = metadata.tables[name].columns
        assert Discloses.EFFECT not in {declared[c].info["discloses"] for c in pd.DataFrame(rows)}
    assert "no event" in sample.estimate(detailed=True).estimate.reason


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("adjustment", ["1:1 matching", "10 strata", "ATT weights"])
def test_positive_controls_have_the_intended_ratio(people, adjustment, model):
    """The outcome is so common that a ratio of rates would not do for one of odds."""
    analysis = people.analysis(adjustment=ADJUSTMENTS[adjustment], outcome_model=model)
    parent = people.outcome(model, 1, yearly=0.12)
    design = analysis.data.baseline.tidied.design
    synthesizer = Synthesizer(
        analysis.time_at_risk, parent, ControlSettings(), lambda rates: rates.rates(design), 1
    )
    control = synthesizer.synthesize(4)
    gained = log_rr(analysis, parent.plus(control.injected)) - log_rr(analysis, parent)
    assert control.achieved_rr == pytest.approx(4, rel=0.01)
    assert math.exp(gained) == pytest.approx(4, rel=0.08)


@pytest.mark.parametrize("estimand", ["att", "ate"])
def test_the_risk_difference_is_that_in_the_people_of_the_estimand(people, estimand):
    analysis = people.analysis(adjustment=WEIGHT | {"estimand": estimand}, risk_horizons=[365, 900])
    effect = analysis.sample(people.outcome("cox", 3, yearly=0.2)).estimate(detailed=True)
    year, beyond = pd.DataFrame(effect.tables["risk_difference"]).itertuples()
    hazard = 0.2 * np.exp(people.log_risk[people.treated | (estimand == "ate")])
    assert year.lb < np.mean(np.exp(-hazard) - np.exp(-3 * hazard)) < year.ub < year.lb + 0.05
    assert math.isnan(beyond.difference)


def test_a_fading_effect_shows_as_drift(people):
    sample = people.analysis().sample(people.outcome("cox", 1, early_rr=3))
    (drift,) = sample.estimate(detailed=True).tables["proportional_hazards"]
    assert drift["change"] < 0
    assert drift["p"] < 1e-6


def test_analyses_that_share_their_covariates_diagnose_as_each_does_alone():
    people, strata = Population(np.random.default_rng(3), 1000), {"method": "stratify"}
    events = people.outcome("cox", 1).plus(Events.of(np.arange(200), np.full(200, -5)))
    baseline = people.analysis().data.baseline
    variants = [
        ({"adjustment": strata}, {}),
        ({"adjustment": strata, "time_at_risk": {"end": "cohort_start + 50"}}, {}),
        ({"adjustment": strata}, {"max_sdm": 0.01}),
        ({"adjustment": strata, "balance": {"per_outcome": {"ids": [9]}}}, {}),
        ({"adjustment": strata, "balance": {"overall": {"ids": [9]}}}, {}),
        ({"adjustment": strata | {"strata": 2}}, {}),
        *(({"adjustment": WEIGHT | {"estimand": each}}, {}) for each in ("att", "ate")),
        ({"adjustment": NONE}, {}),
        ({}, {}),
    ]
    for settings, limits in variants:
        own, found = people.analysis(**settings), []
        for covariates in (baseline, own.data.baseline):
            data = replace(own.data, baseline=covariates, limits=DiagnosticThresholds(**limits))
            analysis = DESIGN.prepare(data, own.settings, EXPOSURE)
            whole, one = (
                each.diagnose(detailed=True) for each in (analysis, analysis.sample(events))
            )
            tables = {name: pd.DataFrame(rows).to_csv() for name, rows in whole.tables.items()}
            found.append((repr(whole.diagnostics + one.diagnostics), tables))
        assert found[0] == found[1]


def compared(analysis):
    return analysis.select(np.ones_like(analysis.at_risk)).adjusted


def test_trimming_keeps_the_scores_asked_for_and_shows_in_the_attrition(people):
    analysis = people.analysis(adjustment=NONE, trimming={"method": "symmetric", "fraction": 0.25})
    kept = np.flatnonzero(abs(analysis.score - 0.5) < 0.25)
    assert list(compared(analysis).rows) == list(kept)
    last = analysis.sample(people.outcome("cox", 1)).diagnose(detailed=True).tables["attrition"][-1]
    assert last["description"] == "After trimming"
    assert last["target_subjects"] + last["comparator_subjects"] == kept.size < 20_000


def test_trimming_to_equipoise_keeps_the_people_in_it(people):
    analysis = people.analysis(adjustment=NONE, trimming={"method": "preference"})
    in_equipoise = analysis.diagnose(detailed=False).tables["propensity_summary"].equipoise.item()
    assert compared(analysis).rows.size / 20_000 == in_equipoise < 1


def test_asymmetric_trimming_brings_the_arms_apart_and_its_reverse_together(people):
    def gap(method):
        analysis = people.analysis(adjustment=NONE, trimming={"method": method, "fraction": 0.2})
        adjusted = compared(analysis)
        score = analysis.score[adjusted.rows]
        return score[adjusted.treated].mean() - score[~adjusted.treated].mean()

    assert gap("reverse_asymmetric") < gap("symmetric") < gap("asymmetric")


def test_large_weights_are_capped_or_their_people_dropped(people):
    whole = compared(people.analysis(adjustment=WEIGHT)).weights
    capped = compared(people.analysis(adjustment=WEIGHT | {"max_weight": 1}))
    cut = compared(people.analysis(adjustment=WEIGHT, trimming=WEIGHT | {"max_weight": 1}))
    assert whole.max() > 1
    assert list(capped.weights) == list(np.minimum(whole, 1))
    assert list(cut.weights) == list(whole[whole <= 1])


def test_weights_cost_power(people):
    events = people.outcome("cox", 1)
    crude, weighted = (
        people.analysis(adjustment=each)
        .sample(events)
        .diagnose(detailed=False)
        .diagnostics[1]
        .value
        for each in (NONE, WEIGHT)
    )
    assert weighted > crude + 0.01


def test_weighted_sets_use_the_events_that_conditioning_loses(people):
    events, found = people.outcome("cox", 2, yearly=0.005), {}
    for name in ("variable-ratio matching", "weighted sets"):
        sample = people.analysis(adjustment=ADJUSTMENTS[name]).sample(events)
        counts = sample.estimate(detailed=False).counts
        lost = sum(counts[f"{arm}_outcomes"] - counts[f"{arm}_informative"] for arm in ARMS)
        found[name] = lost, sample.diagnose(detailed=False).diagnostics[1].value
    assert found["variable-ratio matching"][0] > 10 > found["weighted sets"][0]
    assert found["variable-ratio matching"][1] > found["weighted sets"][1]
    outcomes = sample.outcomes
    for arm in (outcomes.treated, ~outcomes.treated):
        assert np.bincount(outcomes.cluster, outcomes.weights * arm) == pytest.approx(1)


@pytest.mark.parametrize("adjustment", ["variable-ratio matching", "ATT weights"])
def test_thin_answers_cover_and_have_the_power_that_they_state(adjustment):
    found = measure(Cell(200, 0.35), adjustment, runs=400, seed=1)
    # Each margin is two standard errors of so few runs beyond the benchmark's own limit.
    assert found["opens"] > 0.8
    assert found["coverage"] > 0.93 - 0.025
    assert found["false_harm"] < 0.04 + 0.02
    assert found["power"] == pytest.approx(found["stated_power"], abs=0.05 + 0.055)


def test_two_blinded_analyses_give_no_hint_of_the_effect():
    assert abs(hint(np.random.default_rng(1), 300, blinded=True)) < 0.2
    assert hint(np.random.default_rng(1), 100, blinded=False) > 0.2


def test_generalizability_is_judged_only_against_a_limit_that_was_set(people):
    assert "generalizability" not in statuses(people.analysis())
    strict = Population(np.random.default_rng(1), max_generalizability_sdm=0.05)
    assert statuses(strict.analysis())["generalizability"] is Check.FAIL
    assert statuses(strict.analysis(adjustment=WEIGHT))["generalizability"] is Check.PASS

    matched = strict.analysis()
    worst = matched.diagnose(detailed=True).tables["generalizability"].iloc[0]
    values, adjusted = strict.covariates[:, worst.covariate_id], compared(matched)
    means = values[strict.treated].mean(), values[adjusted.rows[adjusted.treated]].mean()
    assert (worst.mean_before, worst.mean_after) == pytest.approx(means)


def test_no_match_within_the_caliper_is_a_reason(people):
    analysis = people.analysis()
    analysis.score[:] = np.where(people.treated, 0.9, 0.1)
    assert (
        "caliper" in analysis.sample(people.outcome("cox", 1)).diagnose(detailed=True).not_estimable
    )


def test_tied_scores_leave_fewer_strata_with_a_notice(people):
    analysis = people.analysis(adjustment={"method": "stratify", "strata": 5})
    analysis.score[:] = 0.5
    (notice,) = analysis.diagnose(detailed=True).tables["notice"]
    assert notice["message"] == "Tied scores leave 1 of the 5 strata."


def test_a_large_arm_in_equipoise_does_not_hide_a_small_one_outside():
    treated = np.arange(1000) < 100
    overlap = Overlap(np.where(treated, 0.6, 0.1), treated)
    assert (overlap.summary()["equipoise"], overlap.summary()["target_equipoise"]) == (0.9, 0)
    assert overlap.diagnostic(DiagnosticThresholds()).status is Check.FAIL


@pytest.mark.parametrize(
    ("rule", "prevalences", "weighted", "least", "most"),
    [
        ("plain", (0.3, 0.3), False, 0.98, 1),
        ("beyond_chance", (0.3, 0.3), False, 0, 0.07),
        ("beyond_chance", (0.3, 0.3), True, 0, 0.07),
        ("beyond_chance", (0.01, 0.01), True, 0, 0.07),
        ("beyond_chance", (0.36, 0.3), False, 0.5, 1),
    ],
)
def test_how_often_small_trials_fail_balance(rule, prevalences, weighted, least, most):
    random, treated = np.random.default_rng(1), np.arange(500) < 250
    names, limits = pd.Series(range(20)), DiagnosticThresholds(balance_rule=rule)

    def fails():
        covariates = random.random((500, 20)) < np.where(treated, *prevalences)[:, None]
        weights = random.gamma(2, size=500) if weighted else np.ones(500)
        after = balance(csc_array(covariates, dtype=np.float32), treated, weights)
        return balance_diagnostic("balance", after, names, limits).status is Check.FAIL

    assert least <= np.mean([fails() for _ in range(600)]) <= most


@pytest.mark.parametrize("rule", ["plain", "beyond_chance"])
@pytest.mark.parametrize(("people", "sdm", "passes"), [(250, 0.31, 0), (60, 0, 0), (4000, 0, 1)])
def test_balance_passes_only_where_an_imbalance_would_show(rule, people, sdm, passes):
    random, treated = np.random.default_rng(1), np.arange(2 * people) < people
    names, limits = pd.Series(range(3)), DiagnosticThresholds(balance_rule=rule)

    def status():
        covariates = random.normal(size=(2 * people, 3)) + np.outer(treated, [sdm, 0, 0])
        after = balance(csc_array(covariates, dtype=np.float32), treated, np.ones(2 * people))
        return balance_diagnostic("balance", after, names, limits).status

    assert np.mean([status() is Check.PASS for _ in range(200)]) == pytest.approx(passes, abs=0.01)


def test_a_model_with_too_few_people_to_tell_the_arms_apart_shows_no_equipoise():
    def status(people):
        return (
            Overlap(np.full(people, 0.5), np.arange(people) % 2 == 0)
            .diagnostic(DiagnosticThresholds())
            .status
        )

    assert (status(60), status(1000)) == (Check.INCONCLUSIVE, Check.PASS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"triming": {}}, "triming"),
        ({"trimming": WEIGHT}, "trimming by weight takes"),
        ({"trimming": {"method": "preference", "lower": 0.8}}, "must be below"),
        ({"adjustment": WEIGHT | {"estimand": "itt"}}, "overlap"),
        ({"risk_horizons": [0]}, "risk_horizons"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        DESIGN.settings.model_validate({"design": "cohort_method"} | settings)
