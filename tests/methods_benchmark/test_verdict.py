"""Verdicts on ratios of simulated counts, whose bias is known."""

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite.methods_benchmark.scoring import _scores
from ohdsi_lite.results.rows import estimate_columns
from ohdsi_lite.stats.ratios import Rate, rate_ratio


def controls(bias):
    """Positive controls multiply the exposed events that were seen, as injection does."""
    counts = np.random.default_rng(1).poisson([100, 1000], (200, 2))
    rows = pd.DataFrame(
        {"question_id": f"{n} {rr}", "parent_id": f"{n} 1" if rr > 1 else None, "true_rr": rr}
        | estimate_columns(rate_ratio(Rate(round(exposed * rr**bias), 1), Rate(other, 10)))
        for n, (exposed, other) in enumerate(counts)
        for rr in (1, 1.5, 2, 4)
    )
    uncalibrated = ["cal_log_rr", "cal_se_log_rr", "cal_p", "cal_ci_95_lb", "cal_ci_95_ub"]
    return rows.assign(believed_effect=False, **dict.fromkeys(uncalibrated, np.nan))


@pytest.mark.parametrize(("bias", "verdict"), [(1, "valid"), (0.8, "not_valid")])
def test_the_chance_error_that_positive_controls_inherit_fails_no_method(bias, verdict):
    scores = _scores(controls(bias))
    assert scores["benchmark_metric"][0]["coverage"] < 0.9
    assert scores["benchmark_verdict"][0]["verdict"] == verdict
