"""Which controls of a benchmark have power, and whether a method's intervals can be believed."""

import math
from collections.abc import Mapping
from typing import Literal

from ohdsi_lite.core import Z_95, Integers
from ohdsi_lite.stats.power import Z_POWER

MethodVerdict = Literal["valid", "valid_after_calibration", "not_valid", "too_few_controls"]

MIN_NEGATIVES = 20
MIN_COVERAGE = 0.90
MAX_TYPE_1_ERROR = 0.10


def expected_count_mdrr(exposed: Integers, with_outcome: Integers, people: Integers) -> float:
    """Armstrong's approximation, from numbers of people in each group of age and sex."""
    expected = max(float((exposed * with_outcome / people).sum()), 0.01)
    return (1 + (Z_95 + Z_POWER) / (2 * math.sqrt(expected))) ** 2


def judge_method(
    n_negative: int, before: Mapping[str, float] | None, after: Mapping[str, float] | None
) -> MethodVerdict:
    """From the metrics of estimable controls, before and after calibration."""

    def keeps_its_promise(metrics: Mapping[str, float] | None) -> bool:
        if metrics is None:
            return False
        return metrics["coverage"] >= MIN_COVERAGE and metrics["type_1_error"] <= MAX_TYPE_1_ERROR

    if n_negative < MIN_NEGATIVES:
        return "too_few_controls"
    if keeps_its_promise(before):
        return "valid"
    return "valid_after_calibration" if keeps_its_promise(after) else "not_valid"
