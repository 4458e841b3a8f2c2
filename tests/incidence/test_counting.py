"""The counts against CohortIncidence's fixtures, and against a count made day by day."""

import json
from datetime import date
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ohdsi_lite.core import Cohort
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.incidence.arithmetic import COUNTS, binomial_limits, poisson_limits
from ohdsi_lite.incidence.rates import IDS, STRATA, incidence_tables
from ohdsi_lite.incidence.settings import IncidenceSettings
from ohdsi_lite.study.strategus.block import Block, Notes
from ohdsi_lite.study.strategus.incidence import translate_incidence
from ohdsi_lite.study.strategus.translation import Translation

FIXTURES = [
    *("cleanWindow", "cohortSubgroup", "invalidTar", "multiOutcome", "noExcludeOutcome"),
    *("partialExclude", "personExclude", "singleOutcome", "strataAll", "strataByAge"),
    *("strataByAgeBreakList", "strataByGender", "tarSettings", "tempTable"),
]
ENTRY = ["cohort_definition_id", "subject_id", "start_day", "end_day"]
PERIOD = ["person_id", "start_day", "end_day", "birth_day", "gender_concept_id"]


def days(text):
    return int(np.datetime64(text[:10], "D").astype(int))


def rates_of(tables, entries, periods):
    """Cohort n is named cn."""
    frames = {"cohort": (entries, ENTRY), "observation": (periods, PERIOD)}
    data = StudyData.of({k: pd.DataFrame(v, columns=c) for k, (v, c) in frames.items()}, {})
    asked = {name: IncidenceSettings.model_validate(table) for name, table in tables.items()}
    names = {name for each in asked.values() for name in each.cohort_names()}
    return incidence_tables(asked, {n: Cohort(int(n[1:]), n, n) for n in names}, data)


def translated(design):
    notes, t = Notes(), Translation(names={n: f"c{n}" for n in range(1, 1000)})
    translate_incidence(Block({"irDesign": design}, "settings", notes), t)
    notes.refuse_unread()
    return t.study.get("incidence"), notes


@pytest.mark.parametrize("name", FIXTURES)
def test_cohort_incidence_s_fixtures_are_met(shared, name):
    design, given, expected = (
        json.loads((shared / "strategus" / "incidence" / f"{name}{part}.json").read_text())
        for part in ("Test", "_PREP", "_VERIFY")
    )
    people = {row["person_id"]: row for row in given.pop("cdm.person")}
    periods = [
        (
            row["person_id"],
            *(days(row[f"observation_period_{end}_date"]) for end in ("start", "end")),
            days(f"{people[row['person_id']]['year_of_birth']:04}-01-01"),
            people[row["person_id"]]["gender_concept_id"],
        )
        for row in given.pop("cdm.observation_period")
        if row["person_id"] in people
    ]
    entries = [
        (
            *(row[key] for key in ENTRY[:2]),
            *(days(row[f"cohort_{end}_date"]) for end in ("start", "end")),
        )
        for rows in given.values()
        for row in rows
    ]
    tables, notes = translated(design)
    assert not notes.faults
    [rows] = expected.values()
    columns = [*IDS, *STRATA, *COUNTS, "incidence_proportion_p100p", "incidence_rate_p100py"]
    ours, theirs = (
        each.reindex(columns=columns).astype(float).sort_values([*IDS, *STRATA]).to_numpy()
        for each in (rates_of(tables, entries, periods)["incidence"], pd.DataFrame(rows))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def day_by_day(entries, periods, offsets, clean, first, last):
    """Target 1, outcome 2, exclusion 3 and subgroup 4, with sets of days."""
    found = {}
    for person in {row[0] for row in periods}:
        own = {n: [(s, e) for c, p, s, e in entries if (c, p) == (n, person)] for n in range(1, 5)}
        windows = []
        for (start, end), (p, seen, gone, born, sex) in product(own[1], periods):
            if p == person and seen <= start <= gone and start + offsets[0] >= seen:
                span = set(range(start + offsets[0], min(end + offsets[1], gone) + 1))
                span = span.union(*(other for other, *_ in windows if other & span))
                windows = [w for w in windows if not w[0] & span] + [(span, born, sex)] * bool(span)
        removed = {day for s, e in own[2] for day in range(s + 1, e + clean + 1)}
        removed |= {day for s, e in own[3] for day in range(s, e + 1)}
        for span, born, sex in windows:
            if not first <= (start := min(span)) <= last:
                continue
            span = {day for day in span if day <= last}
            year, birth = (date.fromordinal(719163 + day).year for day in (start, born))
            age = 1 + (year - birth >= 30) + (year - birth >= 50)
            groups = [0, 1] if any(s <= start <= e for s, e in own[4]) else [0]
            for key in product(groups, (0, age), (0, sex), (0, year)):
                for when, kept in (("_pe", span), ("", span - removed)):
                    cases = sum(s in kept for s, _ in own[2])
                    row = found.setdefault(key, {name: [] for name in COUNTS})
                    row["person_days" + when] += [len(kept)]
                    row["outcomes" + when] += [cases]
                    row["persons_at_risk" + when] += [person] * bool(kept)
                    row["person_outcomes" + when] += [person] * bool(cases)
    sums = ("person_days", "outcomes")
    return {
        key: [sum(v) if name.startswith(sums) else len(set(v)) for name, v in row.items()]
        for key, row in found.items()
    }


@pytest.mark.parametrize(("offsets", "clean"), [((0, 0), 0), ((-30, 45), 20), ((5, 60), 9999)])
def test_counts_equal_those_made_day_by_day(offsets, clean):
    """With several periods a person, entries outside them, and windows that overlap or touch."""
    rng, entries, periods = np.random.default_rng(clean), [], []
    for person in range(1, 61):
        who = int(rng.integers(-25000, -3000)), int(rng.choice([8507, 8532]))
        ends = np.sort(rng.choice(np.arange(0, 1200, 5), 4, replace=False)).tolist()
        periods += [(person, *ends[:2], *who), (person, *ends[2:], *who)]
        for cohort, most in ((1, 9), (2, 6), (3, 2), (4, 4)):
            starts = rng.choice(np.arange(0, 1200, 10), rng.integers(most), replace=False)
            entries += [(cohort, person, s, s + int(rng.choice([0, 9, 10, 90]))) for s in starts]
    table = {
        "targets": ["c1"],
        "outcomes": [{"cohort": "c2", "clean_window_days": clean, "exclude": "c3"}],
        "times_at_risk": [
            {"start": f"cohort_start {offsets[0]:+}", "end": f"cohort_end + {offsets[1]}"}
        ],
        "subgroups": ["c4"],
        "strata": ["age", "sex", "year"],
        "age_breaks": [30, 50],
        "study_start": "1970-03-01",
        "study_end": "1972-09-30",
    }
    rows = rates_of({"a": table}, entries, periods)["incidence"]
    rows = rows[rows.persons_at_risk_pe > 0]
    keys = rows[["subgroup_id", *STRATA]].fillna(0).itertuples(index=False, name=None)
    ours = dict(zip(keys, rows[COUNTS].to_numpy().tolist(), strict=True))
    assert ours == day_by_day(entries, periods, offsets, clean, 59, days("1972-09-30"))
    assert rows.outcomes_pe.max() > 0


def test_the_intervals_are_the_exact_ones():
    # Garwood's, as tabled.
    expected = [[0, 0.0253, 4.7954], [3.6889, 5.5716, 18.3904]]
    np.testing.assert_allclose(poisson_limits([0, 1, 10]), expected, atol=1e-4)
    pairs = [(0, 7), (3, 40), (7, 7), (1, 1)]
    expected = [stats.binomtest(*pair).proportion_ci() for pair in pairs]
    np.testing.assert_allclose(np.transpose(binomial_limits(*np.transpose(pairs))), expected)


DESIGN = {
    "targetDefs": {"id": 1, "name": "T"},
    "outcomeDefs": [{"id": 7, "cohortId": 2, "cleanWindow": 5}, {"id": 8, "cohortId": 3}],
    "timeAtRiskDefs": {"id": 3, "start": {"dateField": "end", "offset": -1}},
    "analysisList": {"targets": 1, "outcomes": 7, "tars": 3},
    "strataSettings": {"byAge": True, "ageBreaks": 18},
    "studyWindow": {},
}


def test_a_design_is_read_in_r_s_forms():
    tables, notes = translated(DESIGN)
    assert not notes.faults
    assert tables["ci_1"] == {
        "targets": ["c1"],
        "outcomes": [{"id": 7, "cohort": "c2", "clean_window_days": 5}],
        "times_at_risk": [{"id": 3, "start": "cohort_end - 1", "end": "cohort_end"}],
        "strata": ["age"],
        "age_breaks": [18],
    }


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"firstAtRisk": True}, "firstAtRisk"),
        ({"outcomeDefs": {"id": 7, "cohortId": 2, "washout": 3}}, "washout"),
        ({"outcomeDefs": {"id": 7}}, "cohortId"),
        ({"outcomeDefs": [{"id": 7, "cohortId": 2}] * 2}, "outcomeDefs[2].id"),
        ({"analysisList": {"targets": 1, "outcomes": 7, "tars": 4}}, "tars"),
        ({"strataSettings": {"byAge": True}}, "ageBreaks"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(change, named):
    assert any(named in fault for fault in translated(DESIGN | change)[1].faults)
