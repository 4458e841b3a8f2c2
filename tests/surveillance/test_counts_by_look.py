import json
import math

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite import InputError, critical_value, sequential
from ohdsi_lite.core import LikelihoodProfile
from ohdsi_lite.stats.profile import GRID, maximise
from ohdsi_lite.surveillance.counts import profiles_of
from ohdsi_lite.surveillance.maxsprt import BiasMixture, Schedule, llr
from ohdsi_lite.surveillance.reshuffling import alpha_charge, own_share
from ohdsi_lite.surveillance.settings import SignalRule
from ohdsi_lite.surveillance.spending import CaseCounts, boundary


@pytest.fixture(scope="module")
def reference(shared):
    return shared / "reference/sequential"


@pytest.mark.slow
def test_ml_follows_the_reference_at_each_look(reference):
    looks = sequential(reference / "looks.csv", z=2, method="ml").looks
    for wanted in json.loads((reference / "expected.json").read_text())["looks"]:
        rows = looks[looks.look == wanted["look"]]
        found, controls = rows[rows.outcome == "41"].iloc[0], rows[rows.true_rr == 1]
        null = wanted["null_mean"], wanted["null_sd"]
        assert (found.null_mean, found.null_sd) == pytest.approx(null, abs=0.002)
        values = [wanted[k] for k in ("llr", "critical_value", "calibrated_critical_value")]
        assert [found.llr, found.critical_value, found.cal_critical_value] == pytest.approx(
            values, abs=1e-6
        )
        assert controls.signal.sum() == wanted["controls_signalled"]
        assert controls.cal_signal.sum() == wanted["controls_signalled_calibrated"]
        assert (found.signal, found.cal_signal) == (found.look >= 4, found.look >= 5)


@pytest.mark.slow
def test_a_later_look_never_changes_an_earlier_one(reference):
    counts = pd.read_csv(reference / "looks.csv")
    whole = sequential(counts, z=2, looks=6)
    early = sequential(counts[counts.look <= 3][::-1], z=2, looks=6).looks
    pd.testing.assert_frame_equal(early, whole.looks.query("look <= 3").reset_index(drop=True))
    assert whole.looks[["alpha_spent", "cal_alpha_spent"]].max().max() <= 0.05 + 1e-12
    crude, calibrated = whole.scores.signalled
    assert calibrated < crude
    assert len(whole.figures) == 2


def test_the_statistic_of_a_cox_model_is_read_from_its_profile(reference):
    people, wanted = (
        pd.read_csv(reference / "cox_look.csv"),
        pd.read_csv(reference / "cox_profile.csv"),
    )
    expected = json.loads((reference / "expected.json").read_text())["llr_from_cox"]
    cases = people[people.event == 1]
    at_risk = people.time.to_numpy() >= cases.time.to_numpy()[:, None]
    treated, others = at_risk @ people.treatment, at_risk @ (1 - people.treatment)

    def likelihood(log_rr):
        risk = treated * math.exp(log_rr)
        exposed = cases.treatment.sum()
        return exposed * log_rr - np.log(risk + others).sum(), exposed - sum(risk / (risk + others))

    estimate = maximise(likelihood)
    assert estimate.log_rr == pytest.approx(expected["log_hr"], abs=1e-6)
    assert CaseCounts.of_profile(estimate.profile).llr == pytest.approx(expected["llr"], abs=1e-6)
    assert [likelihood(x)[0] for x in wanted.point] == pytest.approx(list(wanted.value))


@pytest.mark.parametrize("counts", [(9, 20, 0.2), (5, 5, 0.5), (0, 7, 0.9), (12, 4.5, 0.0)])
def test_a_profile_gives_its_counts_back(counts):
    rows = profiles_of(*(np.array([each], float) for each in counts), GRID)
    profile = LikelihoodProfile(GRID, rows.log_likelihood[0], rows.slope[0])
    assert vars(CaseCounts.of_profile(profile)) == pytest.approx(
        vars(CaseCounts.of(*counts)), abs=1e-8
    )
    exposed, size, share = counts
    third = (size, share / (3 - 2 * share)) if share else (size / 3, 0.0)
    assert CaseCounts.of_profile(profile, 3).llr == pytest.approx(
        llr(float(exposed), *map(float, third))
    )


@pytest.mark.parametrize("share", [0.0, 0.25])
@pytest.mark.parametrize("sizes", [[10, 20, 30, 40], [2, 3, 90, 400], [50, 50, 51, 52]])
def test_alpha_is_kept_whatever_the_pace(sizes, share):
    bias, past, spent = BiasMixture.normal(0.2, 0.2), [], 0.0
    for look, size in enumerate(sizes, 1):
        now, rule = CaseCounts.of(0, size, share), SignalRule(expected_events=10)
        value, more = boundary(now, past, 0.05 - spent, (look, 4), rule, bias)
        past, spent = [*past, (now.information, value)], spent + more
    rng, added = np.random.default_rng(0), np.diff(sizes, prepend=0)
    ratio = np.exp(rng.normal(0.2, 0.2, (200_000, 1)))
    odds = ratio * share / (1 - share)
    counts = (
        rng.binomial(added, odds / (1 + odds)) if share else rng.poisson(added * ratio)
    ).cumsum(1)
    least = Schedule(np.array(sizes, float), share).signal_counts([min(v, 1e6) for _, v in past])
    assert 0.03 < spent <= 0.05
    assert (counts >= least).any(axis=1).mean() == pytest.approx(spent, abs=0.002)


def test_looks_that_follow_the_plan_start_as_maxsprt():
    value, _ = boundary(CaseCounts.of(0, 5), [], 0.05, (1, 10), SignalRule())
    assert llr(10.0, 5.0, 0.0) < value < llr(11.0, 5.0, 0.0)
    assert llr(10.0, 5.0, 0.0) <= critical_value("poisson", [5] * 10) < llr(11.0, 5.0, 0.0)


def test_an_arm_without_events_signals_if_there_are_enough():
    counts = pd.DataFrame({"look": [1, 2], "cases": [0, 7], "exposed_cases": [0, 7]})
    looks = sequential(counts, z=1).looks
    assert list(looks.signal) == [False, True]
    assert looks.llr[1] == pytest.approx(7 * math.log(2))
    assert not sequential(counts, z=1, minimum_events=8).looks.signal.any()


@pytest.mark.parametrize("share", [0.0, 0.32])
def test_noise_between_looks_is_measured_and_charged_for(share):
    rng, information = np.random.default_rng(3), 5.0 * np.arange(1, 13)
    steps, own = rng.standard_normal((2, 50_000, 12))
    growing = steps.cumsum(axis=1) * math.sqrt(5)
    scores = math.sqrt(1 - share) * growing + np.sqrt(share * information) * own
    controls = [
        [
            {"information": i, "expected_events": i, "exposed_events": 1.2 * i + u}
            for i, u in zip(information, row, strict=True)
        ]
        for row in scores[:500]
    ]
    found = own_share(controls)
    assert found == pytest.approx(share, abs=0.04)
    level = 1 - 0.05 / alpha_charge(found, 12, 0.05)
    limit = np.quantile((growing / np.sqrt(information)).max(axis=1), level)
    crossed = (scores / np.sqrt(information) > limit).any(axis=1)
    assert crossed.mean() == pytest.approx(0.05, abs=0.006)


def test_counts_can_be_given_per_look():
    added = pd.DataFrame({"look": [1, 3], "observed": [4, 2], "expected": [1.5, 1]})
    assert list(sequential(added, per_look=True).looks.expected_events) == [1.5, 2.5]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"cases": [9, 5]}, {}),
        ({"exposed_cases": [1, 12]}, {}),
        ({"exposed_cases": [1, 2.5]}, {}),
        ({"cases": [4, None]}, {}),
        ({"look": [1, 1]}, {}),
        ({"true_rr": [1, 2]}, {}),
        ({"z": [1, 1]}, {}),
        ({"observed": [1, 2], "expected": [1, 2]}, {}),
        ({}, {"z": None}),
        ({}, {"z": math.nan}),
        ({}, {"looks": 1}),
        ({}, {"alpha": 2}),
        ({}, {"looks": 3, "method": "ml"}),
    ],
)
def test_bad_counts_are_refused(columns, options):
    counts = pd.DataFrame({"look": [1, 2], "cases": [4, 9], "exposed_cases": [1, 3]} | columns)
    with pytest.raises(InputError):
        sequential(counts, **{"z": 1} | options)
