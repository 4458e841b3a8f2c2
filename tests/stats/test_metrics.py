import json
import math
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ohdsi_lite.core import Z_95
from ohdsi_lite.stats.metrics import method_metrics, rank_auc

TABLES = [
    "tiny",
    "complete",
    "non_estimable",
    "intervals_only",
    "own_p_values",
    "negatives_only",
    "reversed_method",
    "protective_controls",
    "tied_estimates",
    "southworth",
    "graham",
    "benchmark_extract",
]


def reference(shared, name):
    folder = shared / "reference" / "metrics"
    table = pd.read_csv(folder / f"{name}.csv")
    if "ci_95_lb" in table:
        with np.errstate(divide="ignore"):
            table = table.assign(log_lb=np.log(table.ci_95_lb), log_ub=np.log(table.ci_95_ub))
    if "se_log_rr" not in table:
        table["se_log_rr"] = (table.log_ub - table.log_lb) / (2 * Z_95)
    columns = ["log_rr", "se_log_rr", "true_log_rr", "log_lb", "log_ub", "p"]
    arguments = {column: table[column] for column in columns if column in table}
    return arguments, json.loads((folder / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", TABLES)
def test_matches_method_evaluation(shared, name):
    arguments, entry = reference(shared, name)
    expected = entry["unrounded"] | {
        "n": entry["n"],
        "auc": entry["extra"]["auc_higher_is_positive"],
    }
    expected = {key: math.nan if value is None else value for key, value in expected.items()}
    assert asdict(method_metrics(**arguments)) == pytest.approx(expected, rel=1e-9, nan_ok=True)


@pytest.mark.parametrize("name", TABLES)
def test_estimable_rows_match_the_reference(shared, name):
    arguments, entry = reference(shared, name)
    found = method_metrics(**arguments, estimable_only=True)
    expected = entry["extra"]
    assert found.mse == pytest.approx(expected["mse_estimable"], rel=1e-9)
    assert found.mean_precision == pytest.approx(
        expected["geometric_mean_precision_estimable"], rel=1e-9
    )


def test_missing_estimates_flatter_the_default_but_not_the_estimable_rows():
    controls = ([0.5, 0, math.nan, math.nan], [0.1, 0.2, math.nan, math.inf], [0, 0, 0, 0])
    every = method_metrics(*controls)
    assert (every.n, every.coverage, every.type_1_error) == (4, 0.75, 0.25)
    assert every.mean_precision == pytest.approx(6.16, abs=0.005)
    some = method_metrics(*controls, estimable_only=True)
    assert (some.n, some.coverage, some.type_1_error) == (2, 0.5, 0.5)
    assert some.mean_precision == pytest.approx(50)
    assert every.non_estimable == some.non_estimable == 0.5


def test_metrics_that_need_positive_controls_are_undefined_without_them():
    found = method_metrics([0.1, 0.2], [0.1, 0.1], [0, 0])
    assert math.isnan(found.auc)
    assert math.isnan(found.type_2_error)


def test_a_backwards_method_has_an_auc_of_zero():
    assert method_metrics([0.5, 0.6, 0.1, 0.2], [0.1] * 4, [0, 0, 0.7, 0.7]).auc == 0


@pytest.mark.parametrize("estimable_only", [False, True])
def test_no_controls_leave_everything_undefined(estimable_only):
    found = asdict(method_metrics([0.3], [0.1], [math.nan], estimable_only=estimable_only))
    assert found.pop("n") == 0
    assert all(map(math.isnan, found.values()))


def test_a_standard_error_of_zero_is_no_estimate():
    found = method_metrics([-18, 0.1], [0, 0.1], [0, 0])
    assert (found.non_estimable, found.type_1_error) == (0.5, 0)


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.integers(0, 5), min_size=1))
def test_auc_is_the_share_of_pairs_in_order(positives, negatives):
    wins = [(a > b) + (a == b) / 2 for a in positives for b in negatives]
    labels = [True] * len(positives) + [False] * len(negatives)
    assert rank_auc(positives + negatives, labels) == pytest.approx(np.mean(wins))
