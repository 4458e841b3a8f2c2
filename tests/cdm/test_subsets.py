"""Subsets, deaths and first occurrences: on paper, and against loops over every entry."""

import random
from pathlib import Path

import pytest

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.linking import MAX_DEPTH
from ohdsi_lite.cdm.cohorts.subsets import Recipe
from ohdsi_lite.io.digest import digest
from ohdsi_lite.study.reading import parse_study
from testbed import timelines as t
from testbed.timelines import Timelines, day, to_date

pytestmark = pytest.mark.slow

BASES = {
    "drug": {"drugs": [t.LISINOPRIL], "gap_days": 0},
    "asthma": {"conditions": [t.ASTHMA]},
    "biopsy": {"concepts": [t.BIOPSY], "occurrence": "all"},
    "died": {"death": True},
}


def read(cohorts):
    draft = parse_study({"cohorts": BASES | cohorts}, Path())
    return draft.cohorts, [fault for fault in draft.faults if fault.startswith("cohorts")]


def entries(cdm, cohorts, only=None):
    """By name: (person, start, end), in days from day zero."""
    definitions, faults = read(cohorts)
    assert not faults
    names = only or list(definitions)
    built = build_cohorts(
        cdm, {n: definitions[name] for n, name in enumerate(names)}, of_people_in=None
    )
    found = {name: [] for name in names}
    for n, who, start, end in built["cohort"].to_numpy().tolist():
        found[names[n]].append((who, start - day(0), end - day(0)))
    assert built["size"].entries.tolist() == [len(found[name]) for name in names]
    return found


def subset(*steps, of="drug"):
    return {"subset_of": of, "keep": list(steps)}


def test_the_order_of_pick_and_test_decides_and_age_is_a_difference_of_years(timelines, tmp_path):
    person = timelines.person(1, born=2002, month_of_birth=12, observed=[(-10, 500)])
    person.drug(t.LISINOPRIL, 0, 9).drug(t.LISINOPRIL, 400, 430)
    first, observed = {"entry": "first"}, {"observed_days_before": 11}
    cohorts = {
        "first_ever": subset(first, observed),
        "earliest_left": subset(observed, first),
        "just_observed": subset({"observed_days_before": 10, "observed_days_after": 101}),
        "eighteen": subset({"min_age": 18, "max_age": 18, "sex": "female"}),
        "long": subset({"min_duration_days": 10}),
    }
    with timelines.open(tmp_path) as cdm:
        found = entries(cdm, cohorts, only=list(cohorts))
    early, late = [(1, 0, 9)], [(1, 400, 430)]
    assert list(found.values()) == [[], late, early, early, late]


def test_a_first_occurrence_is_the_earliest_in_the_chosen_tables(timelines, tmp_path):
    person = timelines.person(1, observed=[(0, 100)]).procedure(t.ASTHMA, -90)
    person.condition(t.SEVERE_ASTHMA, -50, -40).observation(t.ASTHMA, 5).condition(t.ASTHMA, 5, 9)
    person.dies(300).dies(200)
    rule = {"concepts": [t.ASTHMA], "tables": ["condition_occurrence", "observation"]}
    cohorts = {
        "first": rule | {"occurrence": "first"},
        "alone": rule | {"occurrence": "first", "descendants": False},
        "all": rule | {"occurrence": "all"},
        "days": rule,
    }
    with timelines.open(tmp_path) as cdm:
        found = entries(cdm, cohorts, only=[*cohorts, "died"])
    assert found == {
        "first": [(1, -50, -50)],
        "alone": [(1, 5, 5)],
        "all": [(1, -50, -50), (1, 5, 5), (1, 5, 5)],
        "days": [(1, -50, -40), (1, 5, 9)],
        "died": [(1, 200, 200)],
    }


def random_people(rng):
    timelines, people = Timelines(), {}
    for number in range(1, 61):
        cut = rng.randint(-5, 5) * 10
        own = people[number] = {
            "born": rng.randint(1998, 2002),
            "sex": rng.choice([t.MALE, t.FEMALE]),
            "race_concept_id": rng.choice([0, 8527]),
            "ethnicity_concept_id": rng.choice([0, 38003563]),
            "observed": [(-100, cut), (cut + rng.choice([-20, 1, 30]), 100)][: rng.randint(0, 5)],
        }
        person = timelines.person(number, **own)
        for start in rng.sample(range(-120, 120, 20), 4):
            person.drug(t.LISINOPRIL, start, start + rng.choice([0, 10]))
        for start in rng.sample(range(-120, 120, 10), 3):
            person.condition(t.ASTHMA, start, start + rng.choice([0, 10, 90]))
            person.procedure(t.BIOPSY, rng.choice([-10, 0, 10]))
        if number % 3 == 0:
            person.dies(rng.randint(5, 12) * 10)
    return timelines, people


def random_step(rng, names):
    if rng.random() < 0.25:
        return {"entry": rng.choice(["first", "last"])}
    windows = [
        {
            "other": rng.choice(["start", "end"]),
            "since": rng.choice(["start", "end"]),
            "first_day": rng.choice([None, -60, 0]),
            "last_day": rng.choice([None, 0, 40]),
            "negate": rng.random() < 0.2,
        }
        for _ in range(rng.randint(0, 2))
    ]
    others = {rng.choice(["in_any", "in_all"]): rng.sample(names, rng.randint(1, 2))}
    tests = [
        *[others | {"windows": windows, "negate": rng.random() < 0.4}] * 3,
        {"min_age": 19},
        {"max_age": 20},
        {"sex": [t.MALE, 0]},
        {"race": [8527], "ethnicity": [0]},
        {"observed_days_before": rng.choice([0, 20]), "observed_days_after": rng.choice([0, 20])},
        {"start_from": str(to_date(-60)), "start_to": str(to_date(40))},
        {"min_duration_days": 10},
    ]
    return rng.choice(tests) | (rng.choice(tests[3:]) if rng.random() < 0.3 else {})


def by_loops(rows, step, people, built):
    if "entry" in step:
        ordered = sorted(rows, reverse=step["entry"] == "first")
        return sorted({row[0]: row for row in ordered}.values())

    def holds(window, row, other):
        days = other[1 + (window["other"] == "end")] - row[1 + (window["since"] == "end")]
        low, high = window["first_day"], window["last_day"]
        return ((low is None or days >= low) and (high is None or days <= high)) != window["negate"]

    def matches(name, row):
        own = [other for other in built[name] if other[0] == row[0]]
        return any(all(holds(window, row, other) for window in step["windows"]) for other in own)

    def passes(row):
        person, (_, start, end) = people[row[0]], row
        before, after = step.get("observed_days_before", 0), step.get("observed_days_after", 0)
        age = to_date(start).year - person["born"]
        periods = person["observed"]
        traits = {"sex": "sex", "race": "race_concept_id", "ethnicity": "ethnicity_concept_id"}
        return (
            step.get("min_age", age) <= age <= step.get("max_age", age)
            and all(person[column] in step[key] for key, column in traits.items() if key in step)
            and (before == after == 0 or any(a + before <= start <= b - after for a, b in periods))
            and step.get("start_from", "0") <= str(to_date(start)) <= step.get("start_to", "9")
            and end - start >= step.get("min_duration_days", 0)
            and all(
                rule(matches(name, row) for name in step[key]) != step["negate"]
                for key, rule in (("in_any", any), ("in_all", all))
                if key in step
            )
        )

    return [row for row in rows if passes(row)]


def test_every_engine_keeps_what_loops_over_the_entries_keep(engine):
    rng = random.Random(1)
    timelines, people = random_people(rng)
    cohorts = {}
    for level in range(2):
        names = [*BASES, *cohorts]
        for number in range(60):
            steps = [random_step(rng, names) for _ in range(rng.randint(0, 2))]
            cohorts[f"s{level}_{number}"] = subset(*steps, of=rng.choice(names))
    with engine.open(timelines.arrow()) as cdm:
        found = entries(cdm, dict(reversed(cohorts.items())))
    expected = {name: found[name] for name in BASES}
    for name, cohort in cohorts.items():
        expected[name] = expected[cohort["subset_of"]]
        for step in cohort["keep"]:
            expected[name] = by_loops(expected[name], step, people, expected)
    assert found == expected
    assert [len(found[name]) for name in BASES] == [240, 180, 180, 20]
    assert sum(0 < len(found[n]) < len(found[c["subset_of"]]) for n, c in cohorts.items()) > 40


def test_the_number_of_queries_follows_the_depth_and_not_the_number_of_subsets():
    cohorts = {"new": subset({"entry": "first"}, {"observed_days_before": 365})}
    cohorts |= {f"s{age}": subset({"min_age": age}, of="new") for age in range(500)}
    definitions, _ = read(cohorts)
    recipe = Recipe({age: definitions[f"s{age}"] for age in range(500)})
    assert [len(stages) for stages in recipe.rounds] == [1, 1, 500]


def test_identity_and_cache_key_follow_what_a_subset_rests_on():
    def keys(other="asthma", **changes):
        cohorts = {"a": subset({"in_any": [other]}), "b": subset({"min_age": 18}, of="a")}
        found = read(cohorts | changes)[0]["b"]
        return found.identity, digest([found])

    plain = keys()
    assert keys(drug=BASES["drug"] | {"cohort_id": 7}) == plain
    assert keys(drug=BASES["drug"] | {"label": "Drug"})[0] == plain[0]
    assert keys("renamed", renamed=BASES["asthma"])[0] == plain[0]
    for change in ({"drug": {"drugs": [t.RAMIPRIL]}}, {"asthma": {"conditions": [t.ANGIOEDEMA]}}):
        assert not set(keys(**change)) & set(plain)


@pytest.mark.parametrize(
    ("cohorts", "place"),
    [
        ({"a": subset(of="a")}, "cohorts.a:"),
        ({"a": subset({"in_all": ["b"]}), "b": subset(of="a"), "c": subset(of="b")}, "cohorts."),
        ({"a": subset(of="drugg"), "b": subset(of="a")}, "cohorts.a:"),
        ({"a": subset({"in_any": ["nothing"]})}, "cohorts.a:"),
        ({"a": subset({"entry": "first", "min_age": 18})}, "cohorts.a.keep[1]:"),
        ({"a": subset({}, {"min_age": 65, "max_age": 18})}, "cohorts.a.keep[2]:"),
        ({"a": subset({"negate": True, "sex": "male"})}, "cohorts.a.keep[1]:"),
        ({"a": subset({"sex": "women"})}, "cohorts.a.keep[1]:"),
        ({"a": subset({"in_any": ["died"], "windows": [{"to": 0}]})}, "cohorts.a.keep[1].windows"),
        ({"a": subset() | {"drugs": [1]}}, "cohorts.a:"),
        ({"a": {"keep": [{"entry": "first"}], "drugs": [1]}}, "cohorts.a:"),
        ({"a": {"death": True, "occurrence": "first"}}, "cohorts.a:"),
        ({"a": {"drugs": [1], "occurrence": "first"}}, "cohorts.a:"),
        ({"a": {"conditions": [1], "tables": ["observation"]}}, "cohorts.a:"),
        ({name: {"death": True, "cohort_id": 1} for name in "ab"}, "cohorts.b.cohort_id:"),
        (
            {f"s{n}": subset(of=f"s{n - 1}" if n else "drug") for n in range(3000)},
            f"cohorts.s{MAX_DEPTH}:",
        ),
    ],
)
def test_a_fault_is_told_once_at_its_place(cohorts, place):
    [fault] = read(cohorts)[1]
    assert fault.startswith(place)
