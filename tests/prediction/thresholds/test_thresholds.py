"""Thresholds against cases on paper, other code and a known truth, and as a user meets them."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2
from statsmodels.duration.survfunc import survdiff

import ohdsi_lite
from ohdsi_lite.prediction.stats.decisions import net_benefit
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.losses import Losses
from ohdsi_lite.prediction.thresholds.result import verdict
from ohdsi_lite.prediction.thresholds.stats import ByHorizon, log_rank, with_exact_limits
from ohdsi_lite.prediction.thresholds.view import smoothed
from testbed.commands import as_json, command
from testbed.risks import simulate_risks

pytestmark = pytest.mark.slow

SMALL = "time,event,risk\n1,0,.9\n2,1,.8\n4,0,.5\n2,1,.4\n4,1,.3\n5,0,.2\n5,0,.1\n"


@pytest.fixture(scope="module")
def people():
    """With tied times and tied risks."""
    return simulate_risks(1500).round({"time": 1, "risk": 2})


@pytest.fixture
def small(tmp_path):
    (tmp_path / "people.csv").write_text(SMALL)
    return tmp_path / "people.csv"


def test_a_case_on_paper_leads_with_the_figures_that_respect_censoring(small):
    document = as_json("thresholds", small, "--horizon", 3, "--at", 0.5)
    (by_horizon,), (crude,) = document["at_thresholds"], document["crude_at_thresholds"]
    # Half of the three high people have the event by then, and a quarter of the other four.
    on_paper = {"rr": 2, "ppv": 0.5, "sensitivity": 0.6, "specificity": 2 / 3, "net_benefit": 0}
    assert {name: by_horizon[name] for name in on_paper} == pytest.approx(on_paper)
    assert crude["rr"] == pytest.approx((1 / 3) / (2 / 4))
    assert document["middle"] is None
    printed = command("thresholds", small, "--horizon", 3, "--at", 0.5).stdout
    assert printed.index("By the horizon") < printed.index("Ignoring censoring")


def test_without_censoring_the_two_bases_agree_limits_included(people):
    followed = people.assign(time=people.time.where(people.event == 1, 13))
    result = ohdsi_lite.thresholds(followed, 12.5)
    by_horizon, crude = (result.rows("at_thresholds", basis=b) for b in ("horizon", "crude"))
    pd.testing.assert_frame_equal(by_horizon, crude, rtol=1e-9)


def test_net_benefit_and_greenwoods_variance_agree_with_validation(people):
    result = ohdsi_lite.thresholds(people, 5, at=0.295).rows("at_thresholds").iloc[0]
    everyone, high = (
        FollowUp(people.time.to_numpy(), people.event.to_numpy() == 1),
        people.risk > 0.295,
    )
    theirs = net_benefit(AtHorizon(everyone, 5), people.risk.to_numpy(), 0.295)
    assert result.net_benefit == pytest.approx(theirs.estimate)
    sides = [everyone.take(rows.to_numpy()) for rows in (high, ~high)]
    variance = sum(np.square(each.risk_influence(5) / each.risk_by(5)).sum() for each in sides)
    assert np.log(result.rr_ub / result.rr) == pytest.approx(1.96 * np.sqrt(variance))


def test_limits_cover_the_truth_when_censoring_depends_on_the_group():
    random, covered = np.random.default_rng(0), []
    truth = {"rr": 3, "sensitivity": 0.18 / 0.32, "specificity": 0.56 / 0.68}
    for _ in range(200):
        high = random.random(500) < 0.3
        event = random.exponential(-1 / np.log1p(-np.where(high, 0.6, 0.2)))
        lost = random.exponential(np.where(high, 1, 3))
        outcomes = AtHorizon(FollowUp(np.minimum(event, lost), event < lost), 1)
        covered.append(ByHorizon(outcomes, high * 1.0, np.ones(500)).sweep(np.ones(1)))
    rows = with_exact_limits(pd.concat(covered, ignore_index=True))
    for name, value in truth.items():
        assert 0.91 < ((rows[f"{name}_lb"] < value) & (value < rows[f"{name}_ub"])).mean() < 0.995


@pytest.mark.parametrize("at", [(0.3,), (0.2, 0.4), (0.2, 0.999)])
def test_log_rank_agrees_with_statsmodels(people, at):
    ours = ohdsi_lite.thresholds(people.assign(risk=people.risk.clip(upper=0.9)), 5, at=at).models
    groups = np.searchsorted(at, people.risk.clip(upper=0.9), side="right")
    chisq = survdiff(people.time, people.event, groups)[0]
    assert ours.log_rank_chisq[0] == pytest.approx(chisq)
    assert ours.log_rank_p[0] == pytest.approx(
        chi2.sf(chisq, np.unique(groups).size - 1), rel=1e-6, abs=0
    )


def test_a_group_that_leaves_before_the_first_event_takes_no_part_in_the_log_rank_test():
    time, group = np.arange(1.0, 13), np.array([0, 0, 1, 1, 2, 1, 1, 2, 1, 2, 2, 2])
    found = log_rank(FollowUp(time, group > 0), group, 3)
    assert (found.chisq, found.p) == pytest.approx(survdiff(time[2:], np.ones(10), group[2:]))
    assert found.df == 1


def test_a_stated_prevalence_is_the_same_as_repeating_those_without_the_event(people, monkeypatch):
    # Repeating the censored makes loss depend on the risk, in the one table alone.
    monkeypatch.setattr(Losses, "within_strata", lambda *_: None)
    whole = pd.concat([people, *[people[people.event == 0]] * 2])
    stated = ohdsi_lite.thresholds(people, 5, at=0.3, prevalence=whole.event.mean())
    repeated = ohdsi_lite.thresholds(whole, 5, at=0.3)
    for basis, columns in ("horizon", ["rr", "ppv", "net_benefit"]), ("crude", ["net_benefit"]):
        tables = (each.rows("at_thresholds", basis=basis)[columns] for each in (stated, repeated))
        pd.testing.assert_frame_equal(*tables)
    for name in "oe_ratio", "oe_over_time", "crude_oe":
        assert stated.interval(name).estimate == pytest.approx(repeated.interval(name).estimate)


def test_recalibration_recovers_a_doubled_hazard():
    sicker = simulate_risks(8000, hazard_ratio=2)
    assert "risks are too low" in " ".join(
        verdict(ohdsi_lite.thresholds(sicker, 5), "risk").findings
    )
    result = ohdsi_lite.thresholds(sicker, 5, recalibrate="horizon")
    assert result.recalibration.gain[0] == pytest.approx(2, rel=0.06)  # three standard errors
    assert result.interval("oe_ratio").estimate == pytest.approx(1)


def test_row_order_changes_nothing(people):
    first, second = (ohdsi_lite.thresholds(each, 5) for each in (people, people[::-1]))
    for name, table in first.tables().items():
        pd.testing.assert_frame_equal(table, second.tables()[name], check_exact=True)


def test_a_protective_marker_is_cut_in_its_own_unit(people):
    result = ohdsi_lite.thresholds(people.assign(youth=100 - people.age), 5, marker="youth", at=30)
    assert result.groups.people.iloc[-1] == (people.age >= 70).sum()
    assert verdict(result, "youth").headline.startswith("People with youth of 30 or less had")


def test_a_group_that_is_not_followed_to_the_horizon_has_no_risk(small):
    result = ohdsi_lite.thresholds(small, 3, at=0.85)
    assert result.rows("at_thresholds").ppv.isna().all()
    assert "nobody in the high group is followed" in " ".join(result.notices.message)
    assert "cannot be split" in verdict(result, "risk").headline


def test_smoothing_keeps_a_straight_line():
    x = np.linspace(0, 1, 30) ** 2
    x, y = smoothed(x, 3 - 2 * x)
    np.testing.assert_allclose(y, 3 - 2 * x)


def test_the_report_opens_with_the_answer_and_keeps_names_as_text(people, tmp_path):
    named = people.assign(**{"<b>$x$": people.age / 200})
    ohdsi_lite.thresholds(named, 5, compare="<b>$x$", report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert page.count("<img") == 2 * 7 + 3
    assert page.index("times the risk of the rest") < page.index("<img")
    assert "<b>$x$" not in page


def test_a_constant_marker_gets_three_plots_and_says_that_it_splits_nobody(people, tmp_path):
    ohdsi_lite.thresholds(people.assign(x=7), 5, marker="x", report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert page.count("<img") == 3
    assert "nobody is in the low group" in page


@pytest.mark.parametrize(
    ("text", "options", "messages"),
    [
        (
            SMALL + "3,2,45\n,1,.2\n",
            [],
            ["outside 0 to 1 in line 9 (45)", "time is missing in line 10"],
        ),
        (SMALL.replace(",1,", ",0,"), [], ["has no events"]),
        (SMALL.replace(",0,", ",1,"), [], ["all 7 rows have the event"]),
        (SMALL, ["--horizon", 9], ["past all follow-up"]),
        (SMALL, ["--at", 20, "--rate", 90], ["not both", "0.2, not 20", "0.9, not 90"]),
        (SMALL, ["--prevalence", 1, "--compare-at", 0.2], ["prevalence", "needs its column"]),
        (SMALL, ["--marker", "risk", "--recalibrate", "yes"], ["not yes", "A marker has no"]),
        (SMALL, ["--compare", "other"], ["other"]),
        ("time,event,risk\n1,1,0\n2,1,0\n5,0,.1\n", ["--recalibrate", "horizon"], ["exactly 0"]),
    ],
)
def test_bad_input_is_told_with_its_cause(small, text, options, messages):
    small.write_text(text)
    told = command("thresholds", small, "--horizon", 3, *options, exit_code=2).stderr
    assert [message for message in messages if message not in told] == []
