"""Agreement with SelfControlledCaseSeries 6.1.4 on the small workload."""

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.source import open_cdm
from ohdsi_lite.core import Check, Cohort
from ohdsi_lite.stats.ratios import Informative, monthly_instability
from tests.designs.sccs.series import checks, from_cdm, prepare

OUTCOMES = [432791, 4329847, 2009000000, 2009000010, 2009000020]
PRE_EXPOSURE = {"pre_exposure_days": [30], "end_of_observation_days": 30}
VARIANTS = {
    "simple": {},
    "preExposure": PRE_EXPOSURE,
    "splines": PRE_EXPOSURE | {"splines": ["season", "calendar_time"]},
}
ROLES = {1000: "risk", 1001: "pre_exposure", 99: "end_of_observation"}


@pytest.fixture(scope="module")
def data(small_workload, tmp_path_factory):
    definitions = {each: CohortDefinition(conditions=[each]) for each in OUTCOMES}
    definitions[1] = CohortDefinition(drugs=[1308216, 1341927, 1334456])
    with open_cdm(str(small_workload), threads=1, scratch=tmp_path_factory.mktemp("cdm")) as cdm:
        return from_cdm(cdm, definitions)


def sample(data, outcome, variant):
    prepared = prepare(data, washout_days=365, first_outcome_only=True, **VARIANTS[variant])
    return prepared.sample(data.events(Cohort(outcome, "", "")))


def reference(shared, name):
    return pd.read_csv(shared / "workload" / "hades" / "small" / f"sccs_{name}.csv")


def test_estimates_of_every_window(shared, data):
    rows = reference(shared, "estimates").query("covariateId in @ROLES")
    assert len(rows) == 26
    for (outcome, variant), terms in rows.groupby(["outcomeId", "variant"]):
        windows = sample(data, outcome, variant).estimate(detailed=True).tables["sccs_window"]
        by_role = {window["role"]: window for window in windows}
        for term in terms.itertuples():
            ours = by_role[ROLES[term.covariateId]]
            pairs = {"ci_95_ub": term.logUb95}
            if term.outcomeCount:
                pairs |= {"rr": term.logRr, "ci_95_lb": term.logLb95}
            else:
                assert np.isnan(ours["rr"])
                # HADES's bound is where the chance of no event is 14.6%, and the exact one 2.5%.
                # The step between them is least for a Poisson count, and larger for few events.
                drops = np.array([-np.log(0.025), 1.920729])
                least, most = -np.diff(np.log([drops, np.expm1(drops / 20)])).ravel()
                assert least < np.log(ours["ci_95_ub"]) - pairs.pop("ci_95_ub") < most
            found = np.log([ours[key] for key in pairs])
            tolerance = 0.02 if variant == "splines" else 1e-3
            assert found == pytest.approx(list(pairs.values()), abs=tolerance), term
            if variant != "simple":  # there, HADES leaves the always exposed out of its counts
                assert (ours["days"], ours["events"]) == (term.dayCount, term.outcomeCount)


def test_attrition(shared, data):
    for outcome, theirs in reference(shared, "attrition").groupby("outcomeId"):
        steps = sample(data, outcome, "simple").estimate(detailed=True).tables["sccs_attrition"]
        ours = pd.DataFrame(steps)[["subjects", "events", "cases", "days"]].to_numpy()
        assert ours[1:].tolist() == theirs.iloc[1:, 1:5].to_numpy().tolist()
        # In its first row HADES counts a case's days once for each event.
        assert ours[0, :3].tolist() == theirs.iloc[0, 1:4].tolist()


def test_diagnostics_reach_the_same_verdicts(shared, data):
    for row in reference(shared, "diagnostics").itertuples():
        ours = checks(sample(data, row.outcomeId, row.variant))
        assert row.timeStabilityP > 0.05
        assert False not in (row.preExposurePass, row.endOfObservationPass)
        assert len(ours) == 5
        assert {check.status for check in ours.values()} <= {Check.PASS, Check.INCONCLUSIVE}
        assert ours["rare_outcome"].value == pytest.approx(row.outcomeProportion)


def mdrr(events, share):
    return Informative(np.full(events, share)).detectable_ratio()


def test_mdrr_differs_only_by_the_time_that_tells_nothing(shared, data):
    """HADES counts the washout as unexposed time, counts the always exposed, and gives
    every case the same share of time at risk."""
    terms = reference(shared, "estimates").query("covariateId == 1000")
    for row in terms.merge(reference(shared, "diagnostics")).itertuples():
        theirs = mdrr(row.observedOutcomeCount, row.dayCount / row.observedDayCount)
        assert theirs == pytest.approx(row.mdrr, abs=1e-3)
    for row in terms.query("variant == 'simple'").itertuples():
        share = row.dayCount / (row.observedDayCount - 365 * row.personCount)
        ours = checks(sample(data, row.outcomeId, "simple"))["mdrr"].value
        assert 1 < ours / mdrr(row.observedOutcomeCount, share) < 1.2


def test_time_trend_differs_only_by_the_length_of_months(shared, data):
    """HADES takes months to have 31 days, and spreads a case's rate over one month too many."""
    for row in reference(shared, "diagnostics").query("variant == 'preExposure'").itertuples():
        events = data.events(Cohort(row.outcomeId, "", ""))
        first = pd.Series(events.day).groupby(events.person).min().rename("event")
        cases = data.periods.join(first, "person").query("event >= start_day + 365")
        start, end, event = (
            pd.DatetimeIndex(pd.to_datetime(day, unit="D"))
            for day in (cases.start_day + 365, cases.end_day, cases.event)
        )
        opens, closes, hit = ((d.year * 12 + d.month).to_numpy() for d in (start, end, event))
        head, tail = (32 - start.day.to_numpy()) / 31, end.day.to_numpy() / 31
        month = np.arange(opens.min(), closes.max() + 1)[:, None]
        between = (month > opens) & (month < closes)
        weight = np.select([month == opens, month == closes], [head, tail], between)
        expected = weight @ (1 / (closes - opens + head + tail))
        found = monthly_instability((month == hit).sum(axis=1), expected, 1.1)
        ratio, p = found[0], found[1] if found[0] > 1.1 else 1
        assert (ratio, p) == pytest.approx((row.timeStabilityRatio, row.timeStabilityP), abs=1e-3)

        ours = sample(data, row.outcomeId, row.variant).estimate(detailed=True)
        months = ours.tables["sccs_time_trend"]
        assert months.events.tolist() == (month == hit).sum(axis=1).tolist()
        assert months.expected.sum() == pytest.approx(len(cases))
