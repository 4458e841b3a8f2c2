"""Adding and subtracting a bundle's exact counts, in any number and across its exports."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ohdsi_lite.core import LikelihoodProfile
from ohdsi_lite.network.export.ledger import comes_within
from ohdsi_lite.network.export.noise import Noise
from ohdsi_lite.network.export.protection import protect
from ohdsi_lite.stats.profile import GRID
from tests.network.attacks import MINIMUM

pytestmark = pytest.mark.slow

# The people of each cohort. Everybody has their event on the same day.
COHORTS = {
    "ace": range(500),
    "thiazide": range(500, 1000),
    "other": range(1000, 1500),
    "either": range(1000),
    "stroke": range(14),
    "infarct": range(14, 27),
    "composite": range(30),
    "bleed": range(100, 130),
    # These two share their events in the study, and none of their many outside it.
    "fall": [*range(200, 230), *range(2000, 2200)],
    "fracture": [*range(200, 227), *range(3000, 3200)],
}
ENTRIES = pd.DataFrame(
    [(name, person, 0) for name, people in COHORTS.items() for person in people],
    columns=["cohort", "subject_id", "day"],
)


def row(events, outcome="bleed", window="all", *, control=False, subgroup="", **more):
    target, comparator = events or (None, None)
    return {
        "analysis": window,
        "kind": ("design", window),
        "exposure_id": "e",
        "question_id": outcome + more.get("target", "") + (subgroup and f"@{subgroup}"),
        "target": "ace",
        "comparator": "other",
        "outcome": outcome,
        "verdict": None if control else "open",
        "true_rr": 1.0 if control else np.nan,
        "two_cohorts": True,
        **dict.fromkeys(["target_subjects", "comparator_subjects"], 500),
        **dict.fromkeys(["target_outcomes", "target_informative"], target),
        **dict.fromkeys(["comparator_outcomes", "comparator_informative"], comparator),
    } | more


NOISE = Noise(b"secret", ENTRIES)


def exported(rows, noise=NOISE):
    """For each row, what is shown of the target's events, and whether that is exact."""
    profiles = {}
    for each in (each for each in rows if each["target_outcomes"] is not None):
        a, b = each["target_outcomes"], each["comparator_outcomes"]
        height, slope = (
            a * GRID - (a + b) * np.logaddexp(0, GRID),
            a - (a + b) / (1 + np.exp(-GRID)),
        )
        profiles[_key(each)] = LikelihoodProfile(GRID, height - height.max(), slope)
    table = pd.DataFrame(rows)
    sent = protect(table, profiles, table.two_cohorts, noise, MINIMUM)
    return [
        (sent[key].events[0], False)
        if (key := _key(each)) in sent
        else (each["target_outcomes"], True)
        for each in rows
    ]


def _key(each):
    return each["analysis"], each["question_id"]


def exact(rows):
    return [n for n, is_exact in exported(rows) if is_exact and n is not None]


def small_sums(counts):
    signs = itertools.product((-1, 0, 1), repeat=len(counts))
    return {n for each in signs if 0 < (n := int(np.dot(each, counts))) < MINIMUM}


THREE_LEFT = {
    "a composite and its parts": [
        row((30, 200), "composite"),
        row((14, 90), "stroke"),
        row((13, 60), "infarct"),
    ],
    "adjoining times at risk": [
        row((30, 200), window="year"),
        row((18, 90), window="first half"),
        row((9, 60), window="third quarter"),
    ],
    "four times at risk": [row((n, 10 * n), window=str(n)) for n in (100, 50, 30, 17)],
    "equal parts": [row((31, 200)), row((14, 90), window="a"), row((14, 90), window="b")],
    "a class and its drugs": [
        row((30, 200), target="either"),
        row((14, 200), target="ace"),
        row((13, 200), target="thiazide"),
    ],
    "outcomes alike only in the cohort": [row((30, 200), "fall"), row((27, 100), "fracture")],
    "everyone and the sexes": [
        row((30, 200)),
        row((18, 90), subgroup="women"),
        row((9, 60), subgroup="men"),
    ],
}


@pytest.mark.parametrize("rows", THREE_LEFT.values(), ids=THREE_LEFT)
def test_no_sum_or_difference_of_exact_counts_is_small(rows):
    true = [each["target_outcomes"] for each in rows]
    assert 3 in small_sums(true)
    for order in itertools.permutations(rows):
        assert exact(order) != []
        assert 3 not in small_sums(exact(order))


def test_unexposed_time_is_guarded_against_the_other_cohorts_that_it_holds():
    series = row((50, 30), window="series", two_cohorts=False, kind=("series", ""))
    assert exact([series]) == [50]
    assert exact([series, row((27, 200), target="thiazide")]) == [50]


def test_counts_that_cannot_leave_a_small_one_stay_exact():
    rows = [row((30, 200)), row((14, 90), window="a"), row((60, 400), window="b")]
    assert exact([*rows, row((29, 199), "stroke"), row((28, 198), "infarct")]) == [
        30,
        14,
        60,
        29,
        28,
    ]


@pytest.mark.parametrize("part", ["window", "subgroup"])
def test_a_total_does_not_settle_its_masked_parts(part):
    """Eight in two counts under five are four in each."""
    assert exact([row((8, 50))]) == [8]
    assert exact([row((8, 50)), *(row((4, 25), **{part: name}) for name in "ab")]) == []


def test_a_control_that_left_while_blinded_guards_a_question_that_overlaps_it():
    control = row((30, 200), "composite", control=True)
    blinded = exported([row(None, "stroke"), control])
    opened = exported([row((27, 100), "stroke"), control])
    assert blinded[1] == opened[1] == (30, True)
    assert not opened[0][1]


@pytest.mark.parametrize("events", [(4, 4), (27, 100), (200, 300)])
def test_an_override_changes_nothing_that_has_left(events):
    def rounds(sealed):
        later = [row(sealed, window=name, verdict="sealed") for name in "ab"]
        later.append(row(sealed, subgroup="men", verdict="sealed"))
        return exported([*later, row((30, 200)), row((8, 50), window="c")])[3:]

    assert rounds(None) == rounds(events)


def test_everyone_less_a_subgroup_gains_under_15_points_on_the_few_who_are_left():
    left, rows = np.tile([1, 2, 3, 4], 100), []
    for number, few in enumerate(left):
        rows += [row((40, 200), str(number)), row((40 - few, 100), str(number), subgroup="women")]
    whole, women = np.reshape([n for n, _ in exported(rows)], (-1, 2)).T
    guesses = np.clip(whole - women, 1, 4)
    assert np.mean(guesses == left) < 0.25 + 0.15


@given(st.lists(st.integers(5, 60), max_size=5), st.integers(0, 150))
def test_the_search_finds_what_trying_every_sign_does(terms, value):
    sums = (np.dot(s, terms) for s in itertools.product((-1, 0, 1), repeat=len(terms)) if any(s))
    assert comes_within(4, [value], terms) == any(0 < abs(value + n) <= 4 for n in sums)
