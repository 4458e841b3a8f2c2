"""What an outsider can and cannot learn from a bundle."""

import itertools
import math
import re

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import milp

from ohdsi_lite import export_bundle, run_study, unblind
from ohdsi_lite.network.bundles import read_bundles
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import open_results
from ohdsi_lite.run.folder import select
from testbed.outputs import undrawn
from testbed.timelines import ANGIOEDEMA, LISINOPRIL_TABLET, THIAZIDE_TABLET, Timelines
from tests.network.sharing import members_of

MINIMUM = 5
SEEDS = (1, 2, 3)
OUTCOMES = [ANGIOEDEMA, *range(1000, 1007)]
FIRST_ID = 7_310_000
SECRET = "hunter2"
DAYS_AT_RISK, CONTROLS_PER_CASE, ADDED = 100, 4, 4
ARMS = ("target", "comparator")

STUDY = f"""
[cohorts]
ace = {{ drugs = [100] }}
thiazide = {{ drugs = [200] }}
angioedema = {{ conditions = [310] }}

[[questions]]
target = "ace"
comparator = "thiazide"
outcomes = ["angioedema"]

[controls]
negative_outcomes = {OUTCOMES[1:]}
positive_effect_sizes = [{ADDED}]
min_events_to_model = 10
min_events_to_inject = 5

[analyses.new]
design = "cohort_method"
time_at_risk = {{ start = "cohort_start + 1", end = "cohort_start + {DAYS_AT_RISK}" }}
adjustment = {{ method = "none" }}
outcome_model = "poisson"

[analyses.everyone]
same_as = "new"
remove_prior_outcomes = false

[analyses.curves]
same_as = "new"
outcome_model = "cox"

[analyses.cases]
design = "case_control"
controls_per_case = {CONTROLS_PER_CASE}
match_on_sex = false
"""


def tiny_cdm(seed):
    rng, timelines = np.random.default_rng(seed), Timelines()
    for concept in OUTCOMES[1:]:
        timelines.concept(concept, f"Control {concept}", "Condition", 291)
    chances = rng.uniform(0.01, 0.12, len(OUTCOMES))
    for number in range(int(rng.integers(90, 140))):
        person = timelines.person(FIRST_ID + 7 * number)
        person.drug(LISINOPRIL_TABLET if rng.random() < 0.5 else THIAZIDE_TABLET, 0, 200)
        for concept, chance in zip(OUTCOMES, chances, strict=True):
            if (draw := rng.random()) < chance:
                person.condition(concept, int(rng.integers(1, DAYS_AT_RISK)))
            elif draw < chance + 0.03:
                person.condition(concept, -int(rng.integers(1, 300)))
    return timelines


@pytest.fixture(scope="module", params=SEEDS)
def site(request, made_once):
    """A tiny study, exported blinded and again after an override."""

    def fill(folder):
        cdm = folder / SECRET
        cdm.mkdir()
        tiny_cdm(request.param).write(cdm)
        (folder / "study.toml").write_text(STUDY)
        with undrawn():
            run_study(folder / "study.toml", cdm=cdm, out=folder / "out", threads=1)
        export_bundle(folder / "out", "North", folder / "blinded.zip")
        export_bundle(folder / "out", "North", folder / "blinded-hades.zip", layout="hades")
        unblind(folder / "out", reason=f"The password is {SECRET}", override=True, threads=1)
        export_bundle(folder / "out", "North", folder / "open.zip")
        export_bundle(folder / "out", "North", folder / "open-hades.zip", layout="hades")

    return made_once(f"disclosure-{request.param}", fill)


def exact_tables(site):
    with open_results(site / "out") as results:
        return {name: results[name].copy() for name in metadata.tables}


def naively_masked(tables):
    """Counts from 1 to 4 are hidden, and all else is left as it is."""
    for rows in tables.values():
        for column in rows.filter(regex="subjects|outcomes|entries|persons|events|at_risk"):
            rows[column] = rows[column].mask(rows[column].between(1, MINIMUM - 1), -MINIMUM)
    return tables


class Coordinator:
    """Writes all that it can tell from the tables as an integer program, and asks which small
    counts have only one possible value. It knows the masking rule and the protocol."""

    def __init__(self, tables, *, rounded):
        self.tables, self.rounded = tables, rounded
        self.facts, self.wanted = [], {}
        self.estimates = tables["estimate"].query("true_rr.isna() or true_rr == 1")
        for row in self.estimates.itertuples():
            self.read_counts(row)
            if row.analysis == "cases":
                self.read_matching(row)
                continue
            self.read_positive_controls(row)
            self.read_attrition(row)
            self.read_curves(row)
            if row.analysis != "curves":
                self.read_days(row)
            if row.analysis == "new":
                self.read_other_analysis(row)

    def know(self, terms, low, high=None):
        self.facts.append((terms, low, low if high is None else high))

    def published(self, terms, count):
        if pd.isna(count):
            return
        if count < 0:
            self.know(terms, 0 if self.rounded else 1, MINIMUM - 1)
        else:
            self.know(terms, count, count + (MINIMUM - 1) * self.rounded)

    def rows(self, table, row, key="question_id"):
        rows = self.tables[table]
        return rows[(rows.analysis == row.analysis) & (rows[key] == row.question_id)]

    def read_counts(self, row):
        for column in (f"{arm}_{what}" for arm in ARMS for what in ("subjects", "outcomes")):
            count = getattr(row, column)
            if self.rounded and "outcomes" in column and pd.notna(count) and count > 0:
                told = (MINIMUM, math.inf) if row.protected else (count,)
                self.know({cell(row, column): 1}, *told)
                continue
            capped = self.rounded and (row.analysis, column) == ("cases", "comparator_subjects")
            if capped and pd.notna(count) and count >= CONTROLS_PER_CASE * row.target_subjects:
                self.know({cell(row, column): 1}, count, math.inf)
            else:
                self.published({cell(row, column): 1}, count)
            if pd.notna(count) and count < 0:
                self.wanted["masked", cell(row, column)] = {cell(row, column): 1}

    def read_matching(self, row):
        cases, controls = (cell(row, f"{arm}_subjects") for arm in ARMS)
        self.know({cases: CONTROLS_PER_CASE, controls: -1}, 0, math.inf)
        self.know({cases: -1} | {cell(row, f"{arm}_outcomes"): 1 for arm in ARMS}, 0)
        for step in self.rows("attrition", row).tail(1).itertuples():
            drawn = step.comparator_entries
            if not self.rounded:
                self.published({cases: CONTROLS_PER_CASE}, drawn)
            elif pd.notna(drawn):
                self.know({cases: CONTROLS_PER_CASE}, drawn, math.inf)

    def read_positive_controls(self, row):
        if row.analysis != "curves":
            for child in self.rows("estimate", row, "parent_id").itertuples():
                self.published({cell(row, "target_outcomes"): ADDED}, child.target_outcomes)

    def read_attrition(self, row):
        steps = self.rows("attrition", row)
        for arm in ARMS:
            left = [cell(row, f"{arm} step {n}") for n in steps.step[:-1]]
            left += [cell(row, f"{arm}_subjects")] * (len(steps) > 0)
            for name, step in zip(left, steps.to_dict("records"), strict=True):
                self.published({name: 1}, step[f"{arm}_subjects"])
                self.published({name: 1}, step[f"{arm}_entries"])  # each person enters once
            for before, after in itertools.pairwise(left):
                self.know({before: 1, after: -1}, 0, math.inf)
                self.wanted["attrition", after] = {before: 1, after: -1}

    def read_curves(self, row):
        for arm, curve in self.rows("kaplan_meier", row).groupby("arm"):
            if self.rounded:  # each step holds at least two bands of events
                self.know({cell(row, f"{arm}_outcomes"): 1}, 2 * MINIMUM * len(curve), math.inf)
                continue
            ended = (1 - curve.survival.iloc[-1]) * curve.at_risk.iloc[0]
            self.know({cell(row, f"{arm}_outcomes"): 1}, round(ended))

    def read_days(self, row):
        for arm in ARMS:
            days, people = getattr(row, f"{arm}_days"), getattr(row, f"{arm}_subjects")
            # Days that only repeat the published count say nothing more.
            if pd.notna(days) and days != people * DAYS_AT_RISK:
                self.know({cell(row, f"{arm}_subjects"): DAYS_AT_RISK}, days)

    def read_other_analysis(self, row):
        for column in (f"{arm}_{what}" for arm in ARMS for what in ("subjects", "outcomes")):
            self.know({cell(row, column): 1, ("curves", row.question_id, column): -1}, 0)
            more = {("everyone", row.question_id, column): 1, cell(row, column): -1}
            self.know(more, 0, math.inf)
            self.wanted["other analysis", cell(row, column)] = more

    def recovered(self):
        """Each kind of count of 1 to 4 that has only one possible value, with that value."""
        found = {}
        for (kind, name), terms in self.wanted.items():
            facts = [fact for fact in self.facts if next(iter(fact[0]))[1] == name[1]]
            names = sorted({key for fact in facts for key in fact[0]})
            matrix = [[fact[0].get(key, 0) for key in names] for fact in facts]
            bounds = matrix, [fact[1] for fact in facts], [fact[2] for fact in facts]
            aim = np.array([terms.get(key, 0) for key in names])
            least = milp(aim, constraints=bounds, integrality=1)
            assert least.success, "the coordinator's facts contradict each other"
            if 0 < round(least.fun) < MINIMUM:
                most = milp(-aim, constraints=bounds, integrality=1)
                if most.success and round(-most.fun) == round(least.fun):
                    found[kind, name] = round(least.fun)
        return found


def cell(row, column):
    return row.analysis, row.question_id, column


def test_a_curious_coordinator_undoes_naive_masking(site):
    found = Coordinator(naively_masked(exact_tables(site)), rounded=False).recovered()
    assert {kind for kind, _ in found} == {"masked", "attrition", "other analysis"}
    truth = exact_tables(site)["estimate"].set_index(["analysis", "question_id"]).sort_index()
    for (kind, (*question, column)), count in found.items():
        assert kind != "masked" or truth[column][tuple(question)] == count


@pytest.mark.parametrize("bundle", ["blinded.zip", "open.zip"])
def test_a_curious_coordinator_recovers_no_small_count_from_a_bundle(site, bundle):
    coordinator = Coordinator(read_bundles([site / bundle])[0].tables, rounded=True)
    assert sum(kind == "masked" for kind, _ in coordinator.wanted) > 10
    assert coordinator.recovered() == {}


def test_people_and_days_are_rounded_and_small_counts_masked(site):
    shown, exact = read_bundles([site / "open.zip"])[0].tables, exact_tables(site)
    assert (exact["estimate"].true_rr > 1).any()
    for name, rows in shown.items():
        assert not rows.filter(like="outcomes").isin(range(MINIMUM)).any(axis=None)
        for column in rows.filter(regex="subjects|entries|persons|events|cases|at_risk"):
            counts = rows[column].dropna()
            assert ((counts % MINIMUM == 0) & (counts != 0) & (counts >= -MINIMUM)).all(), name
    rows = shown["estimate"]
    fixed = rows.query("analysis == 'new' and true_rr == 1")
    assert fixed.target_days[fixed.protected].isna().all()
    assert (fixed.target_days == fixed.target_subjects * DAYS_AT_RISK).all()
    assert rows.query("true_rr > 1").filter(regex="subjects|outcomes|days").isna().all(axis=None)
    matched = rows.query("analysis == 'cases'").dropna(subset="comparator_subjects")
    assert (matched.comparator_subjects <= CONTROLS_PER_CASE * matched.target_subjects).all()
    assert shown["diagnostic"].query("name != 'ease'").value.isna().all()


def test_no_bundle_holds_a_person_a_date_a_password_or_a_blinded_effect(site):
    people = select(site / "out", "SELECT * FROM cohort", private=True).to_pandas()
    ids = set(people.subject_id.astype(str))
    dates = set(pd.concat([people.cohort_start_date, people.cohort_end_date]).astype(str))
    rows = exact_tables(site)["estimate"]
    # A control with the same few events has the same ratio, and may show it.
    own = ~rows.rr.round(6).isin(rows.rr[rows.true_rr.notna()].round(6))
    effects = rows.loc[own, ["rr", "log_rr"]]
    digits = [
        f"{abs(x):.12f}"[:9] for x in effects.to_numpy().ravel() if abs(x - round(x, 4)) > 1e-7
    ]
    for bundle in site.glob("*.zip"):
        text = b"\n".join(members_of(bundle).values()).decode()
        assert ids.isdisjoint(re.findall(r"(?<![\w.])\d+", text))
        assert dates.isdisjoint(re.findall(r"\d{4}-\d\d-\d\d", text))
        assert SECRET not in text
        assert site.name not in text
        assert not any(each in text for each in digits)
    assert digits
    asked = read_bundles([site / "blinded.zip"])[0].tables["estimate"].query("true_rr.isna()")
    assert asked.filter(regex="outcomes|days|rr$|ci_95").isna().all(axis=None)
