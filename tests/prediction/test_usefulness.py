"""The thresholds at which acting on a model beats treating everyone and nobody."""

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from scipy.stats import binomtest

import ohdsi_lite
from ohdsi_lite.errors import InputError
from ohdsi_lite.prediction.stats.decisions import beats_both, decision_curve
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from testbed.risks import HORIZON, simulate_risks

# Worked on paper, to a horizon of 3. An event is 1, and a death before it 2.
# Of 100 with a risk of 0.6: 20 events at time 1; 40 lost; 10 of the 40 left die; 15 of the 30 left
#   have the event. Their risk is 0.2 + 0.8 * 30/40 * 15/30 = 0.5. It would be 0.6 with the deaths
#   censored, and 0.35 with the lost taken as free of the event.
# Of 100 with a risk of 0.02: 5 events; 55 lost; 16 of the 40 left die; 4 of the 24 left have the
#   event. Their risk is 0.05 + 0.95 * 24/40 * 4/24 = 0.145.
# So treating the first hundred beats treating everyone above 14.5%, and nobody below 50%.
ON_PAPER = {0.6: (20, 40, 10, 15, 15), 0.02: (5, 55, 16, 4, 20)}
ENDS = ((1, 1), (1.5, 0), (2, 2), (2.5, 1), (4, 0))


def on_paper(copies=1):
    rows = [
        (risk, time, event)
        for risk, counts in ON_PAPER.items()
        for (time, event), count in zip(ENDS, counts, strict=True)
        for _ in range(count * copies)
    ]
    return pd.DataFrame(rows, columns=["risk", "time", "event"])


def outcomes_of(rows, horizon):
    event = rows.event.to_numpy()
    return AtHorizon(FollowUp(rows.time.to_numpy(float), event == 1, event == 2), horizon)


def test_the_case_on_paper_allows_for_losses_and_deaths():
    rows = on_paper()
    [row] = decision_curve(outcomes_of(rows, 3), rows.risk.to_numpy(), [0.3]).itertuples()
    assert (row.treated_risk, row.spared_risk) == pytest.approx((0.5, 0.145))
    assert row.net_benefit == pytest.approx(0.5 * (0.5 - 0.5 * 0.3 / 0.7))
    # Greenwood's: 20 of 100 at first, and then 15 of the 40 who were not lost.
    variance = (1 - 15 / 40) ** 2 * 0.2 * 0.8 / 100 + 0.8**2 * (15 / 40) * (25 / 40) / 40
    assert row.treated_risk_ub - row.treated_risk == pytest.approx(1.96 * variance**0.5, rel=0.06)


@pytest.mark.parametrize("analyse", [ohdsi_lite.validate, ohdsi_lite.thresholds])
def test_the_sure_stretch_grows_to_that_on_paper_and_is_said_first(analyse):
    few, many = (analyse(on_paper(copies), 3) for copies in (1, 200))
    assert many.usefulness().sure == [(0.16, 0.49)]  # 15% is within chance of 14.5%
    [(low, high)] = few.usefulness().sure
    assert 0.22 < low < high < 0.38
    said = " ".join(repr(many).split())
    assert "treating nobody at thresholds of risk from 16% to 49%, with 95% confidence" in said


def test_each_side_has_the_risk_of_lifelines_and_without_losses_the_exact_limits():
    rows = simulate_risks(400)
    risk = rows.risk.to_numpy()
    for row in decision_curve(outcomes_of(rows, HORIZON), risk, [0.1, 0.3]).itertuples():
        for found, side in (
            (row.treated_risk, risk >= row.threshold),
            (row.spared_risk, risk < row.threshold),
        ):
            curve = KaplanMeierFitter().fit(rows.time[side], rows.event[side])
            assert found == pytest.approx(1 - curve.predict(HORIZON))
    [row] = decision_curve(outcomes_of(rows.assign(time=1), 1), risk, [0.2]).itertuples()
    spared = rows.event[risk < 0.2]
    exact = binomtest(spared.sum(), len(spared)).proportion_ci()
    assert (row.spared_risk_lb, row.spared_risk_ub) == pytest.approx(exact)


def test_a_few_people_without_an_event_prove_nothing():
    rows = pd.DataFrame({"risk": [0.01] * 20 + [0.5] * 200, "event": [0] * 120 + [1] * 100})
    useful = ohdsi_lite.validate(rows, curves=False).usefulness()
    assert useful.likely == (0.02, 0.49)
    assert useful.sure[0][0] == 0.17  # None of 20 rules out only 1 - 0.025 ** (1 / 20) = 16.8%.


def test_risks_that_say_nothing_are_seldom_said_to_help():
    random, thresholds, found = np.random.default_rng(0), np.arange(10, 40) / 100, 0
    for _ in range(100):
        time, lost = random.exponential(4, 400), random.exponential(3, 400)
        rows = pd.DataFrame({"time": np.minimum(time, lost), "event": 1 * (time < lost)})
        curve = decision_curve(outcomes_of(rows, 1), random.uniform(0, 0.5, 400), thresholds)
        found += beats_both(curve)[1].any()
    assert found <= 5


def test_a_stated_prevalence_moves_the_stretch_as_more_controls_would():
    rows = on_paper(20).assign(event=lambda each: 1 * (each.event == 1)).drop(columns="time")
    more = pd.concat([rows, rows[rows.event == 0]])
    weighted = ohdsi_lite.thresholds(rows, at=0.3, prevalence=more.event.mean()).usefulness()
    # 35 of 100 and 9 of 100 become 35 of 165 and 9 of 191.
    assert (
        weighted.likely == ohdsi_lite.thresholds(more, at=0.3).usefulness().likely == (0.05, 0.21)
    )


def test_transport_gives_the_targets_stretch_and_compares_with_the_source():
    """Half of the source is old, and four fifths of the target. The model ignores age."""
    cells = {(0, 0.05): 20, (0, 0.6): 200, (1, 0.05): 120, (1, 0.6): 500}  # events in 1,000
    source = pd.DataFrame(
        [(old, risk, 1 * (i < n)) for (old, risk), n in cells.items() for i in range(1000)],
        columns=["old", "risk", "outcome"],
    )
    target = pd.DataFrame({"old": [0] * 400 + [1] * 1600, "risk": [0.05, 0.6] * 1000})
    found = ohdsi_lite.transport(source, target, bootstrap=100)
    row = found.overall.decisions.set_index("threshold").loc[0.3]
    assert (row.treated_risk, row.spared_risk) == pytest.approx((0.44, 0.1), abs=1e-4)
    assert found.overall.risks == pytest.approx((0.21, 0.27), abs=1e-4)
    [(low, high)] = found.overall.usefulness.sure
    assert 0.11 <= low <= 0.13
    assert 0.39 <= high <= 0.42
    said = " ".join(repr(found).split())
    assert "Expect 27.0% of the target to have the outcome, against 21.0% of the source" in said
    assert "In the source, the Brier score is 0.178 and the AUC 0.711." in said
    assert found.overall.changes["brier_iow"].estimate == pytest.approx(0.18225 - 0.17775, abs=1e-4)
    assert (
        "In the target, its ranking of people is not clearly better or worse (the AUC changes by"
        in said
    )


def test_a_marker_gives_no_stretch():
    found = ohdsi_lite.thresholds(on_paper().rename(columns={"risk": "x"}), 3, marker="x", at=0.3)
    assert "cannot be told from a marker" in " ".join(repr(found).split())


def test_times_take_their_unit_from_the_option_the_header_or_the_model():
    def said(rows, **given):
        return " ".join(repr(ohdsi_lite.validate(rows, 3, curves=False, **given)).split())

    rows = on_paper()
    in_days = rows.rename(columns={"time": "Follow-up (days)"})
    model = {"horizon": 3, "time_unit": "years", "baseline_survival": 0.8}
    model["predictors"] = {"risk": {"coefficients": [1]}}
    assert "within 3 units of time" in said(rows)
    assert "within 3 months" in said(rows, time_unit="months")
    assert "within 3 days" in said(in_days, time="Follow-up (days)")
    assert "within 3 years" in said(rows, model=model)
    with pytest.raises(InputError, match="times are in days, and a model's are in years"):
        said(in_days, time="Follow-up (days)", model=model)
    with pytest.raises(InputError, match="--time-unit takes days, weeks, months or years"):
        said(rows, time_unit="hours")
