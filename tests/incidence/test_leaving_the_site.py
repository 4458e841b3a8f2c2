"""What a curious coordinator can get from shared incidence and Table 1."""

import json

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite.errors import InputError
from ohdsi_lite.incidence.rates import IDS, STRATA
from ohdsi_lite.network.export.descriptive import check_descriptions, masked_descriptions
from ohdsi_lite.network.export.noise import Noise
from ohdsi_lite.network.typed_csv import as_results
from tests.incidence.test_counting import rates_of
from tests.network.attacks import MINIMUM, verdict

pytestmark = pytest.mark.slow

OUTCOMES, TARGETS = range(100, 500), {1: 24, 2: 300}
MEN, WOMEN = 8507, 8532
KEY = ["target_cohort_definition_id", "outcome_id"]


def shared(tables, secret=b"s" * 32, minimum=MINIMUM):
    study = pd.DataFrame({"protocol": [json.dumps({"analyses": ANALYSES})]})
    stored = as_results({n: rows.assign(site="a") for n, rows in tables.items()} | {"study": study})
    entries = pd.DataFrame({"cohort": ["c0"], "subject_id": [1], "day": [1]})
    return as_results(masked_descriptions(stored, Noise(secret, entries), minimum))


@pytest.fixture(scope="module")
def exact():
    """The worst case: everybody has the same days at risk, and a case costs a known number."""
    rng, entries, periods = np.random.default_rng(3), [], []
    for target, people in TARGETS.items():
        ids = 1000 * target + np.arange(people)
        entries += [(target, person, 0, 0) for person in ids]
        # One person is far older than the rest.
        periods += [(p, -9, 999, -9000 - 20000 * (p == ids[0]), (MEN, WOMEN)[p % 2]) for p in ids]
        for outcome in OUTCOMES:
            men = rng.choice(ids[::2], rng.integers(0, 5), replace=False)
            women = rng.choice(ids[1::2], rng.integers(0, min(people // 2, 25)), replace=False)
            entries += [(outcome, person, 5, 5) for person in women]
            entries += [(outcome, person, 60, 60) for person in men]
    table = {
        "targets": [f"c{n}" for n in TARGETS],
        "outcomes": [{"cohort": f"c{n}", "clean_window_days": 30} for n in OUTCOMES],
        "times_at_risk": [{"end": f"cohort_start + {days}"} for days in (98, 49, 97, 96)],
        "strata": ["age", "sex"],
    }
    return rates_of({"a": table}, entries, periods)


def row(tables, sex=0, tar=1):
    rows = tables["incidence"].query("age_group_id.isna() and tar_id == @tar")
    return (
        rows[rows.gender_id.fillna(0) == sex].set_index(KEY).select_dtypes("number").astype(float)
    )


def test_few_people_have_no_row_and_few_cases_no_figure(exact):
    rows = shared(exact)["incidence"]
    both = rows.merge(exact["incidence"], on=[*IDS, *STRATA], suffixes=("", "_true"))
    assert len(both) == len(rows) < len(exact["incidence"])
    assert both.persons_at_risk_pe_true.min() >= 2 * MINIMUM
    assert (both.persons_at_risk == both.persons_at_risk_true // MINIMUM * MINIMUM).all()
    few = both[both.person_outcomes_true < MINIMUM]
    assert set(few.person_outcomes) == {-MINIMUM}
    told = ["outcomes", "person_days", "incidence_rate_p100py", "rate_ub", "proportion_ub"]
    assert few[told].isna().all(axis=None)
    # Every small count, none included, leaves the same row.
    men = row(shared(exact), MEN).loc[2].drop(columns=["outcome_id"], errors="ignore")
    assert len(men.drop_duplicates()) == 1


def test_no_subtraction_settles_a_small_count_of_cases(exact):
    """The men's cases are few. An estimate may give the exact total of both sexes."""
    sent = shared(exact)
    total, women, early = row(sent), row(sent, WOMEN), row(sent, tar=2)
    longer = [row(sent, tar=tar).outcomes for tar in (1, 3, 4)]
    lost = {
        name: (rows.person_days_pe - rows.person_days) / 30
        for name, rows in (("total", total), ("women", women))
    }
    by_rate = total.incidence_rate_p100py * total.person_days / 36525
    cells = pd.DataFrame(
        {
            "count": row(exact, MEN).outcomes,
            "by_strata": total.outcomes - women.outcomes,
            "by_times_at_risk": total.outcomes - early.outcomes,
            "by_averaging": sum(longer) / 3 - (women.outcomes + early.outcomes) / 2,
            "by_the_estimate": row(exact).outcomes - women.outcomes,
            "by_rate_and_time": by_rate - women.outcomes,
            "by_proportion": total.incidence_proportion_p100p * total.persons_at_risk / 100
            - women.person_outcomes,
            "by_clean_windows": lost["total"] - lost["women"],
            "by_clean_windows_and_the_estimate": row(exact).outcomes - lost["women"],
        }
    ).query("count > 0")
    for attack in cells.columns[1:]:
        gain, sure = verdict(cells, attack)
        assert gain < 15, attack
        assert not sure, attack
    unprotected = cells.assign(plain=row(exact).outcomes - row(exact, WOMEN).outcomes)
    assert verdict(unprotected, "plain")[1]


def test_an_exact_total_over_two_hidden_strata_does_not_say_four_and_four(exact):
    """As it would if they were hidden just when they are small."""
    sent, total = shared(exact), row(exact).outcomes
    hidden = (row(sent, MEN).person_outcomes < 0) & (row(sent, WOMEN).person_outcomes < 0)
    assert row(exact, MEN).outcomes[hidden & total.between(8, 9)].nunique() > 1


def test_only_the_secret_changes_the_noise_and_rates_stay_near_the_truth(exact):
    first, again, other = (shared(exact, s * 32)["incidence"] for s in (b"a", b"a", b"b"))
    assert first.equals(again)
    assert not first.equals(other)
    sent, true = row({"incidence": first}).loc[2], row(exact).loc[2]
    true = true[true.outcomes >= 10]
    sent = sent.loc[true.index].set_axis(true.index)
    rates = sent.incidence_rate_p100py / true.incidence_rate_p100py
    assert rates.mean() == pytest.approx(1, abs=0.03)
    assert true.incidence_rate_p100py.between(sent.rate_lb, sent.rate_ub).mean() > 0.98


def test_a_bundle_with_a_rate_twice_or_without_its_interval_is_refused(exact):
    sent = shared(exact)
    check_descriptions(sent)
    rows = sent["incidence"]
    for altered in (pd.concat([rows, rows[:1]]), rows.assign(rate_ub=np.nan)):
        with pytest.raises(InputError):
            check_descriptions(sent | {"incidence": altered})


ANALYSES = {
    "matched": {"design": "cohort_method", "adjustment": {"method": "match", "max_ratio": 10}}
}


def table_one(before, after, people=(203, 199), weight=1):
    """Of the target, with these numbers of people who have each characteristic."""
    rows = pd.DataFrame({"covariate_id": np.arange(len(before)), "characteristic": "x"})
    rows = rows.assign(analysis="matched", exposure_id="e", is_binary=True, line=rows.index + 1)
    for when, having, n in zip(("before", "after"), (before, after), people, strict=True):
        for arm, times in (("target", 1), ("comparator", 10)):
            rows[f"{arm}_people_{when}"], rows[f"{arm}_having_{when}"] = n * times, having
            rows[f"{arm}_{when}"] = weight * np.array(having) / (n * times)
    return shared({"table_one": rows})["table_one"].set_index("covariate_id")


def test_table_one_tells_nothing_of_a_few_people():
    rng = np.random.default_rng(0)
    before, dropped = rng.integers(10, 195, 2000), rng.integers(1, MINIMUM, 2000)
    sent = table_one(before, before - dropped)
    counts = [sent[f"target_{w}"] * sent[f"target_people_{w}"] for w in ("before", "after")]
    gain, sure = verdict(pd.DataFrame({"count": dropped, "told": counts[0] - counts[1]}), "told")
    assert gain < 20
    assert not sure
    # Ten matches each would give the exact number in the target.
    assert set(sent.comparator_people_after) == {10 * sent.target_people_after[0]}

    few = table_one([0, 1, 4, 50, 203, 202], [0, 1, 4, 4, 199, 198])
    assert list(few.index) == [3, 4, 5]
    assert list(few.line) == [1, 2, 3]
    assert np.isnan(few.target_after[3])
    assert np.isnan(few.sdm_after[3])
    assert few.loc[[4, 5], ["target_before", "target_after", "sdm_before"]].isna().all(axis=None)
    assert table_one([3], [3], weight=20).empty
    assert table_one([20], [20], people=(49, 49)).target_before.isna().all()


def test_table_one_has_no_line_that_all_but_a_few_people_have():
    lacking = np.array([0, 1, MINIMUM - 1, MINIMUM])
    rows = pd.DataFrame({"covariate_id": lacking, "characteristic": "rare: missing"})
    rows = rows.assign(analysis="matched", exposure_id="e", is_binary=True, line=rows.index + 1)
    for when in ("before", "after"):
        for arm in ("target", "comparator"):
            rows[f"{arm}_people_{when}"], rows[f"{arm}_having_{when}"] = 203, 203 - lacking
            rows[f"{arm}_{when}"] = 1 - lacking / 203
    assert shared({"table_one": rows})["table_one"].covariate_id.tolist() == [MINIMUM]
