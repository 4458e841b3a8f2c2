"""Competing deaths, loss that depends on who people are, and verdicts on odd or thin data."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ohdsi_lite import thresholds, validate
from ohdsi_lite.errors import InputError
from ohdsi_lite.prediction.stats.calibration import Recalibration
from ohdsi_lite.prediction.stats.decisions import decision_curve, net_benefit
from ohdsi_lite.prediction.stats.discrimination import Ranking
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.performance import Performance, brier, resampled, resamples
from ohdsi_lite.prediction.stats.predictions import Predictions
from ohdsi_lite.prediction.thresholds import result as words
from ohdsi_lite.prediction.validate.result import verdict
from testbed.risks import simulate_deaths, simulate_risks

pytestmark = pytest.mark.slow

READ = ["time", "event", "risk"]


def follow_up(rows, stratum=None):
    event = rows.event.to_numpy()
    return FollowUp(rows.time.to_numpy(float), event == 1, event == 2, stratum)


def said(rows, horizon=5, **options):
    return verdict(validate(rows, horizon, curves=False, **options), "risk")


def figures(rows, horizon):
    found = validate(rows, horizon, curves=False)
    about, outcomes = found.about, AtHorizon(follow_up(rows), horizon)
    figures = {"n": about.people, "events": about.events, "deaths": about.deaths}
    figures |= {"mean_risk": found.models.mean_risk[0], "ipa": found.interval("ipa").estimate}
    figures["c_index"] = found.interval("uno_c").estimate
    figures["null_brier"] = brier(outcomes, about.observed_risk).estimate
    curve = outcomes.follow_up.kaplan_meier([horizon]).iloc[0]
    se = curve.survival * np.log(curve.survival / curve.lb) / 1.959964
    observed = about.observed_risk + np.array([0, -1.959964, 1.959964]) * se
    intervals = {"observed_risk": observed}
    for name in ("oe_ratio", "auc", "brier", "calibration_intercept", "calibration_slope"):
        intervals[name] = found.interval(name).as_record().values()
    for name, (estimate, lb, ub) in intervals.items():
        parts = {"estimate": estimate, "lb": lb, "ub": ub, "se": (estimate - lb) / 1.959964}
        parts["se_log"] = np.log(ub / estimate) / 1.959964 if name == "oe_ratio" else None
        figures |= {f"{name}.{part}": value for part, value in parts.items()}
    censored = validate(rows.assign(event=rows.event % 2), horizon, curves=False)
    figures["deaths_censored.observed_risk"] = censored.about.observed_risk
    for name in ("oe_ratio", "auc", "brier", "ipa", "uno_c"):
        theirs = name.replace("uno_c", "c_index")
        figures[f"deaths_censored.{theirs}"] = censored.interval(name).estimate
    return figures


def test_every_validation_figure_of_riskregression_and_geepack_is_met(shared):
    folder = shared / "reference/competing_risks"
    expected = json.loads((folder / "expected.json").read_text())["figures"]
    rows, ties = (pd.read_csv(folder / f"{name}.csv") for name in ("risks", "ties_example"))
    own, people = figures(rows, 5), follow_up(rows)
    for threshold in (0.05, 0.1, 0.2, 0.3, 0.4):
        # R leaves out a risk equal to the threshold, which is treated here.
        found = validate(rows, 5, threshold=threshold + 1e-12, curves=False)
        own[f"net_benefit.{threshold}.model"] = found.interval("net_benefit").estimate
        own[f"net_benefit.{threshold}.treat_all"] = found.about.treat_all
    predictions, outcomes = Predictions.of_risks(rows.risk.to_numpy()), AtHorizon(people, 5)
    fit = Recalibration(outcomes, predictions, binary=False).fit(predictions.lp[None, :])
    gap = fit.coefficients - [0, 1]
    own["joint_intercept"], own["joint_chi_square"] = (
        gap[0],
        gap @ np.linalg.solve(fit.covariance, gap),
    )
    own["joint_p"] = np.exp(-own["joint_chi_square"] / 2)
    n, without = len(rows), [people.take(rows.index != i).risk_by(5) for i in range(10)]
    own["pseudo_values_first_10"] = n * outcomes.observed - (n - 1) * np.array(without)
    assert_allclose(outcomes.pseudo_values[:10], own["pseudo_values_first_10"], atol=1e-3)
    ours = {f"risks.{key}": value for key, value in own.items()}
    ours |= {f"ties_example.{key}": value for key, value in figures(ties, 4).items()}
    wanted = [k for k in expected if k.startswith(("risks.", "ties_")) and not k.endswith("_pec")]
    assert len(wanted) > 70
    for key in wanted:
        theirs = expected[key]
        assert_allclose(ours[key], theirs["value"], 0, theirs["tolerance"], err_msg=key)


def test_where_many_die_first_true_risks_hold_and_those_that_ignore_death_do_not():
    rows = simulate_deaths(20_000)
    found = validate(rows[[*READ, "ignoring_death"]], 5, compare_risk="ignoring_death")
    assert verdict(found, "risk").tone == "ready"
    assert verdict(found, "ignoring_death").tone == "caution"
    assert found.interval("oe_ratio", "ignoring_death").ub < 0.8
    assert found.as_record()["death_risk"]["estimate"] == pytest.approx(0.43, abs=0.02)
    at_five = found.survival.set_index("time").loc[5.0]
    assert (1 - at_five.survival, at_five.died) == pytest.approx(
        (found.about.observed_risk, found.about.death_risk)
    )
    for curve in (found.calibration, found.risk_groups):
        own = curve[curve.model == "risk"]
        assert ((own.observed - own.risk).abs() < own.ub - own.lb).all()


def test_thresholds_count_the_dead_as_without_the_event():
    rows = simulate_deaths(20_000)
    found, high = thresholds(rows[READ], 5, at=0.2), rows.risk >= 0.2
    at = found.rows("at_thresholds").iloc[0]
    for name, truth in {
        "sensitivity": high[rows.outcome].mean(),
        "specificity": 1 - high[~rows.outcome].mean(),
        "rr": rows.risk[high].mean() / rows.risk[~high].mean(),
    }.items():
        assert abs(at[name] - truth) < 0.75 * (at[f"{name}_ub"] - at[f"{name}_lb"])
    same = validate(rows[READ], 5, threshold=0.2, curves=False)
    assert at.net_benefit == pytest.approx(same.interval("net_benefit").estimate)
    assert found.interval("oe_ratio").lb == pytest.approx(same.interval("oe_ratio").lb)
    groups, curves = found.rows("groups"), found.rows("kaplan_meier")
    assert_allclose(1 - curves.survival[curves.time == 5], groups.observed_risk)
    assert groups.death_risk @ groups.people / len(rows) == pytest.approx(0.43, abs=0.02)
    scaled = thresholds(
        rows[["time", "event", "ignoring_death"]], 5, risk="ignoring_death", recalibrate="horizon"
    )
    assert scaled.rows("groups").eval("mean_risk * people").sum() / len(rows) == pytest.approx(
        same.about.observed_risk
    )


def test_with_the_dead_kept_at_risk_kaplan_meier_gives_the_incidence():
    people = follow_up(simulate_deaths(5000))
    for time in (1, 5, 7):
        assert people.subdistribution().risk_by(time) == pytest.approx(
            people.risk_by(time), abs=0.002
        )


@pytest.mark.parametrize("strata", [1, 3])
def test_concordance_and_its_influence_against_every_pair(strata):
    rows = simulate_deaths(300).round({"time": 0, "risk": 1})
    people, risk = follow_up(rows, np.arange(300) % strata), rows.risk.to_numpy()
    time, case = people.time, people.event & (people.time <= 4)
    # Of each column's person being followed to just before each row's time.
    parts = [part for _, part in people.strata]
    chance = np.array([p.uncensored[np.searchsorted(p.times, time)] for p in parts])[
        people.stratum
    ].T
    own = chance.diagonal()
    later = (time > time[:, None]) | ((time == time[:, None]) & people.lost)
    dead = people.death & (time <= time[:, None])
    weights = np.zeros((300, 300))
    weights[case] = (later[case] / chance[case] + dead[case] / own) / own[case, None]
    agrees = (np.sign(risk[:, None] - risk) + 1) / 2
    c = (weights * agrees).sum() / weights.sum()
    excess = weights * (agrees - c) / weights.sum()
    found = Ranking(people, risk).uno_c(4)
    assert found.estimate == pytest.approx(c)
    assert_allclose(found.influence(), excess.sum(axis=0) + excess.sum(axis=1), atol=1e-12)


def test_errors_within_strata_match_the_bootstrap():
    rows = simulate_deaths(2000, loss_by_x=0.6)
    outcomes = AtHorizon(follow_up(rows, np.digitize(rows.x, [-0.5, 0.5])), 5)
    risk, names = rows.risk.to_numpy(), ["harrell_c", "uno_c", "auc", "brier", "ipa", "net_benefit"]
    scored = Performance(outcomes, Predictions.of_risks(risk), 0.2)
    drawn = resampled([scored], names, resamples(len(rows), 400, 1))[:, 0]
    errors = [scored.measures[name]().se() for name in names]
    assert_allclose(errors, drawn.std(axis=0), rtol=0.12)  # 400 draws: 3.5% of noise
    row, single = decision_curve(outcomes, risk, [0.2]).iloc[0], net_benefit(outcomes, risk, 0.2)
    assert_allclose(row[["net_benefit", "lb", "ub"]], list(single.interval().as_record().values()))
    curve = outcomes.follow_up.kaplan_meier([5]).iloc[0]
    se = curve.survival * np.log(curve.survival / curve.lb) / 1.959964
    assert se == pytest.approx(np.linalg.norm(outcomes.follow_up.risk_influence(5)))


def errors_from_the_truth(found, rows):
    """In standard errors, from what the same people would have shown had none been lost."""
    whole = validate(pd.DataFrame({"event": rows.outcome, "risk": rows.risk}), threshold=0.2)
    for name in ("oe_ratio", "auc", "brier", "net_benefit"):
        own = found.interval(name)
        yield abs(own.estimate - whole.interval(name).estimate) / (own.ub - own.lb) * 3.92


@pytest.mark.parametrize("death_rate", [0, 0.125])
def test_loss_that_depends_on_the_risk_is_allowed_for(death_rate):
    rows = simulate_deaths(20_000, death_rate=death_rate, loss_by_x=0.8)
    rows["risk"] = rows.risk_by_x
    assert follow_up(rows).risk_by(5) < 0.92 * rows.outcome.mean()
    found = validate(rows[READ], 5, threshold=0.2, curves=False)
    assert max(errors_from_the_truth(found, rows)) < 2
    assert verdict(found, "risk").tone == "ready"
    cut = thresholds(rows[READ], 5, at=0.2)
    assert cut.about.observed_risk == pytest.approx(found.about.observed_risk)
    assert cut.rows("at_thresholds").net_benefit[0] == pytest.approx(
        found.interval("net_benefit").estimate
    )


def test_a_column_that_drives_loss_casts_doubt_until_it_is_named():
    rows = simulate_deaths(20_000, loss_by_z=1.5)
    rows = rows.assign(risk=rows.risk_by_x, z=rows.z.map({0: "no", 1: "yes"}))
    table = rows[[*READ, "z"]]
    assert validate(table, 5, curves=False).about.doubt
    assert said(table).tone == words.verdict(thresholds(table, 5), "risk").tone == "open"
    found = validate(table, 5, threshold=0.2, censoring_on="z", curves=False)
    assert max(errors_from_the_truth(found, rows)) < 2
    assert verdict(found, "risk").tone == "ready"


def test_a_models_predictors_are_allowed_for_unasked():
    rows = simulate_deaths(20_000, loss_by_z=1.5)
    predictors = {"x": {"coefficients": [0.6]}, "z": {"coefficients": [0.01]}}
    model = {"horizon": 5, "baseline_survival": 0.87, "predictors": predictors}
    found = validate(rows[["time", "event", "x", "z"]], model=model, curves=False).about
    assert not found.doubt
    assert found.observed_risk == pytest.approx(rows.outcome.mean(), abs=0.005)
    assert follow_up(rows).risk_by(5) < rows.outcome.mean() - 0.01


def test_columns_that_tell_the_end_of_follow_up_change_nothing():
    rows = simulate_deaths()[READ]
    more = rows.assign(
        days=rows.time * 365, died=rows.event == 2, name=rows.index.map("p{}".format)
    )
    plain, found = (validate(each, 5, curves=False) for each in (rows, more))
    pd.testing.assert_frame_equal(plain.metrics, found.metrics)
    assert not found.about.doubt


def test_nothing_is_claimed_where_a_kind_of_person_is_never_followed_to_the_horizon():
    rows = simulate_deaths(5000)[READ]
    end = np.where(rows.risk > rows.risk.median(), np.linspace(1, 3, len(rows)), np.inf)
    rows = rows.assign(event=rows.event * (rows.time <= end), time=np.minimum(rows.time, end))
    assert validate(rows, 5, curves=False).about.doubt
    assert said(rows).tone == "open"


@pytest.mark.parametrize("verb", [validate, thresholds])
def test_a_column_of_ones_and_twos_needs_its_meaning(verb):
    rows = simulate_risks(500)[READ]
    as_in_r = rows.assign(event=rows.event + 1)
    with pytest.raises(InputError, match="--two-means"):
        verb(as_in_r, 5)
    assert (
        verb(as_in_r, 5, two_means="event").about.observed_risk == verb(rows, 5).about.observed_risk
    )
    share = ((rows.event == 0) & (rows.time <= 5)).mean()
    assert verb(as_in_r, 5, two_means="death").about.observed_risk == pytest.approx(share)
    with pytest.raises(InputError, match="is not 1 or 2"):
        verb(rows, 5, two_means="event")


@pytest.mark.parametrize("kind", ["binary", "in time", "with deaths"])
@pytest.mark.parametrize("certain", [0.0, 1e-200, 1.0])
def test_risks_do_not_hold_if_those_called_certain_are_wrong(kind, certain):
    rows = simulate_deaths(8000, death_rate=0.125 * (kind == "with deaths"))
    horizon = None if kind == "binary" else 5
    rows = rows[READ] if horizon else pd.DataFrame({"event": rows.outcome, "risk": rows.risk})
    assert said(rows, horizon).tone == "ready"
    wrong = rows.index < (100 if certain == 1 else 600)  # too few to move O/E by a tenth
    assert said(rows.assign(risk=rows.risk.mask(wrong, certain)), horizon).tone != "ready"


def test_thresholds_doubt_risks_that_are_right_only_on_average():
    rows = simulate_deaths(8000)[READ]
    certain = 1.0 * (rows.index % 13 < 2)  # at random, with the right mean
    found = thresholds(rows.assign(risk=rows.risk.mask(rows.index < 1500, certain)), 5, at=0.1)
    assert found.interval("oe_ratio").lb < 1 < found.interval("oe_ratio").ub
    assert words.verdict(thresholds(rows, 5, at=0.1), "risk").tone == "ready"
    assert words.verdict(found, "risk").tone == "open"


def test_risks_that_only_round_to_zero_still_hold():
    random = np.random.default_rng(0)
    risk = 1 / (1 + np.exp(-random.normal(-3.5, 2, 20_000)))
    rows = pd.DataFrame({"event": random.random(risk.size) < risk, "risk": risk.round(2)})
    assert (rows.risk == 0).mean() > 0.1
    assert said(rows, None).tone == "ready"


def test_few_events_are_inconclusive():
    rows = simulate_deaths(400)[READ]
    assert said(rows).headline.startswith("Inconclusive")
    assert "inconclusive" in " ".join(words.verdict(thresholds(rows, 5), "risk").findings)


@pytest.mark.parametrize(("risk", "threshold"), [(0.2, 0.2), ("12.3%", 0.123), ("20.1%", 0.201)])
def test_both_commands_treat_a_risk_equal_to_the_threshold(risk, threshold):
    groups = [(0.1, 10), (risk, 35), (0.3, 40), (0.4, 45)]  # events in 100 people
    rows = pd.DataFrame(
        [(1, 1, r) if i < events else (3, 0, r) for r, events in groups for i in range(100)],
        columns=READ,
    )
    truth = pytest.approx((120 - 180 * threshold / (1 - threshold)) / 400)
    found = validate(rows, 2, threshold=threshold)
    assert found.interval("net_benefit").estimate == truth
    assert found.decisions.set_index("threshold").net_benefit[threshold] == truth
    assert thresholds(rows, 2, at=threshold).rows("at_thresholds").net_benefit[0] == truth
