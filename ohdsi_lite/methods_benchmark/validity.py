"""Which controls of a benchmark have power, and whether a method's intervals can be believed."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import bdtr

from ohdsi_lite.core import Z_95, Check, Floats, Integers
from ohdsi_lite.stats.metrics import ALPHA
from ohdsi_lite.stats.power import Z_POWER

MethodVerdict = Literal[
    "valid", "valid_after_calibration", "inconclusive", "not_valid", "too_few_controls"
]

MIN_NEGATIVES = 20
MAX_ERROR = 0.10
# A method is valid only where its controls rule out this much error, at the 5% level.
RULED_OUT = 0.20


class ErrorRates(NamedTuple):
    """On the controls that have an estimate."""

    negatives: int = 0
    coverage: float = math.nan
    type_1_error: float = math.nan

    @property
    def check(self) -> Check:
        """Whether at most a tenth of its intervals miss, and of its negatives are significant."""
        if self.negatives < MIN_NEGATIVES:
            return Check.NOT_EVALUATED
        worst = round(max(1 - self.coverage, self.type_1_error), 9)
        if not worst <= round(allowed_error(self.negatives), 9):
            return Check.FAIL
        errors = math.floor(worst * self.negatives + 1e-6)
        shown = worst <= MAX_ERROR and bdtr(errors, self.negatives, RULED_OUT) <= ALPHA
        return Check.PASS if shown else Check.INCONCLUSIVE


def expected_count_mdrr(exposed: Integers, with_outcome: Integers, people: Integers) -> float:
    """Armstrong's approximation, from numbers of people in each group of age and sex."""
    expected = max(float((exposed * with_outcome / people).sum()), 0.01)
    return (1 + (Z_95 + Z_POWER) / (2 * math.sqrt(expected))) ** 2


def coverage_given_parents(
    error: Floats, below: Floats, above: Floats, se: Floats, parent_se: Floats
) -> float:
    """The share of intervals, reaching `below` and `above` their estimates, that hold the truth.

    A positive control multiplies its parent's events and so keeps its chance error, though the new
    events narrow its interval. That is widened to the parent's, whose `parent_se` may be NaN.
    """
    narrowed = error / np.fmax(parent_se / se, 1)
    return float(((-above < narrowed) & (narrowed < below)).mean())


def allowed_error(negatives: int) -> float:
    """Twice the nominal share, or more where a flawless method would often exceed that by chance.

    A positive control errs when its parent does, so the negatives are the independent trials.
    """
    by_chance = np.searchsorted(bdtr(np.arange(negatives + 1), negatives, ALPHA), 0.95)
    return max(MAX_ERROR, float(by_chance) / negatives)


def judge_method(before: ErrorRates, after_calibration: ErrorRates) -> MethodVerdict:
    if before.negatives < MIN_NEGATIVES:
        return "too_few_controls"
    if before.check is Check.PASS:
        return "valid"
    if after_calibration.check is Check.PASS:
        return "valid_after_calibration"
    unsure = Check.INCONCLUSIVE in (before.check, after_calibration.check)
    return "inconclusive" if unsure else "not_valid"


def can_judge_any(verdicts: Iterable[str]) -> bool:
    return any(verdict != "too_few_controls" for verdict in verdicts)
