import json
import math

import numpy as np
import pytest
from scipy import stats

from ohdsi_lite import InputError, critical_value
from ohdsi_lite.surveillance.maxsprt import NO_BIAS, BiasMixture, Schedule, llr


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "reference/sequential/expected.json").read_text())


def test_statistics_match_the_reference(expected):
    for case in expected["llr_from_counts"]:
        if case["model"] == "poisson":
            found = llr(float(case["observed"]), float(case["expected"]), 0.0)
        else:
            found = llr(float(case["exposed_cases"]), float(case["cases"]), 1 / (1 + case["z"]))
        assert found == pytest.approx(case["llr"], abs=1e-6)


def test_group_values_match_the_reference(expected):
    for case in expected["group_sequential"]:
        names = ("model", "group_sizes", "z", "minimum_events", "alpha", "null_mean", "null_sd")
        value = critical_value(*map(case.get, names))
        assert value == pytest.approx(case["critical_value"], abs=1e-6)

        sizes, mean, sd = np.cumsum(case["group_sizes"], dtype=float), *map(case.get, names[-2:])
        share = 1 / (1 + case["z"]) if "z" in case else 0.0
        plain, biased, doubled = (
            Schedule(sizes, share, bias, case["minimum_events"])
            for bias in (NO_BIAS, *(BiasMixture.normal(mean + math.log(r), sd) for r in (1, 2)))
        )
        counts = biased.signal_counts([value] * len(sizes))
        possible = {float(n): c for c, n in zip(counts, sizes, strict=True) if c <= n or not share}
        assert [possible.get(n) for n in sizes] == case["signal_counts"]
        naive = plain.signal_counts([plain.critical_value(case["alpha"])] * len(sizes))
        found = {
            "next_attainable": min(llr(float(c), n, share) for n, c in possible.items()),
            "attained_alpha": biased.chance_of_signal(counts),
            "power_at_ratio_2": doubled.chance_of_signal(counts),
            "alpha_if_bias_ignored": biased.chance_of_signal(naive),
        }
        for name in found.keys() & case.keys():
            assert found[name] == pytest.approx(case[name], abs=1e-6), (name, case)


@pytest.mark.slow
def test_continuous_values_match_the_published_table(expected):
    for case in expected["continuous_poisson"]:
        size, least = [case["expected_at_end"]], case["minimum_events"]
        found = critical_value("poisson", size, minimum_events=least, continuous=True)
        assert found == pytest.approx(case["recomputed"], abs=1e-6)


def test_a_look_that_adds_nothing_changes_nothing():
    for model, z in (("poisson", None), ("binomial", 2)):
        assert critical_value(model, [0, 9, 0, 9], z) == critical_value(model, [9, 9], z)


def test_one_large_look_is_the_binomial_test():
    schedule = Schedule(np.array([50_000.0]), 0.25)
    assert schedule.next_look([], 0.05)[1] == stats.binom.isf(0.05, 50_000, 0.25) + 1


def test_interpolating_between_many_events_keeps_alpha():
    sizes, bias = np.arange(1.0, 11) * 2000, BiasMixture.normal(0.02, 0.02)
    value = Schedule(sizes, 0.3, bias, rough=True).critical_value(0.05)
    exact = Schedule(sizes, 0.3, bias)
    assert 0.048 < exact.chance_of_signal(exact.signal_counts([value] * 10)) < 0.0505


@pytest.mark.parametrize(
    "given",
    [
        {"model": "normal"},
        {"model": "binomial"},
        {"model": "binomial", "z": 1, "group_sizes": [1.5]},
        {"z": 2},
        {"group_sizes": []},
        {"group_sizes": "many"},
        {"group_sizes": [math.nan]},
        {"group_sizes": [1e9]},
        {"alpha": 0},
        {"null_sd": -1},
        {"minimum_events": 0},
    ],
)
def test_bad_designs_are_refused(given):
    with pytest.raises(InputError):
        critical_value(**{"model": "poisson", "group_sizes": [5]} | given)
