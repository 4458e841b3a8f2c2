"""The common form of the diagnostics and attrition of designs without a comparator."""

import math

import numpy as np
from scipy.special import betainc

from ohdsi_lite.core import Diagnostic, Estimate, Exposure, Integers
from ohdsi_lite.designs.contract import RARITY, power_diagnostic
from ohdsi_lite.designs.settings import AnalysisSettings, DiagnosticThresholds
from ohdsi_lite.stats.calibration.empty_arm import exact_bound
from ohdsi_lite.stats.metrics import ALPHA
from ohdsi_lite.stats.ratios import Informative
from ohdsi_lite.store.tables import Record


def ratio_check(name: str, ratio: Estimate, limit: float, what: str) -> Diagnostic:
    """Of a ratio that is 1 in a sound study. It fails once its whole interval is past the limit.

    It passes only if it is within the limit, and its interval rules out a breach twice as large.
    """
    if math.isnan(ratio.log_lb):
        detail = f"{what} cannot be told from so little data."
        return Diagnostic.judged(name, math.nan, limit, True, detail, conclusive=False)
    lower, upper, edge = *exact_ends(ratio), math.log(limit)
    value = math.copysign(math.inf, lower + upper) if ratio.reason else ratio.log_rr
    reaches = max(lower, -upper) <= edge
    conclusive = abs(value) <= edge and max(upper, -lower) <= 2 * edge
    detail = (
        f"{what} is {_number(value)} (95% interval {_number(lower)} to {_number(upper)}). "
        f"The interval {'reaches' if reaches else 'lies outside'} the accepted range of "
        f"{1 / limit:.2f} to {limit:.2f}"
        f"{', but does not rule out a breach that matters' * (reaches and not conclusive)}."
    )
    return Diagnostic.judged(name, _ratio(value), limit, reaches, detail, conclusive=conclusive)


def exact_ends(ratio: Estimate) -> tuple[float, float]:
    """With no event on one side, chance alone would cross the profile's bound one time in seven."""
    if ratio.profile is None or math.isfinite(ratio.log_lb) == math.isfinite(ratio.log_ub):
        return ratio.log_lb, ratio.log_ub
    bound = exact_bound(ratio.profile, 1 if math.isfinite(ratio.log_lb) else -1)
    return min(ratio.log_lb, bound), max(ratio.log_ub, bound)


def _ratio(log_ratio: float) -> float:
    return math.exp(log_ratio) if log_ratio < 700 else math.inf


def _number(log_ratio: float) -> str:
    return f"{_ratio(log_ratio):,.2f}".replace("inf", "infinite")


def rarity_check(count: int, people: int, limit: float, what: str) -> Diagnostic:
    share = count / max(people, 1)
    # The chance of so few, were the share twice the limit.
    chance = 1 - betainc(count + 1, max(people - count, 1e-9), min(2 * limit, 1))
    detail = (
        f"{share:.1%} {what}. Where each has one event at most, "
        f"the design holds only for a rare outcome: {limit:.0%} or less."
    )
    return Diagnostic.judged(
        RARITY, share, limit, share <= limit, detail, conclusive=chance <= ALPHA / 2
    )


def power_check(
    events: Informative, limits: DiagnosticThresholds, *, exact_test: bool = False
) -> Diagnostic:
    mdrr = events.detectable_ratio(exact_test=exact_test)
    return power_diagnostic(mdrr, events.chance.size, limits)


def thinned(count: int) -> Integers:
    """Evenly spaced rows, a power of two of them: a blinded plot must not give their number."""
    kept = 1 << count.bit_length() >> 1
    return np.arange(kept) * count // max(kept, 1)


def count_people(person: Integers) -> int:
    return int(np.count_nonzero(np.bincount(person)))


def attrition_step(description: str, person: Integers) -> Record:
    return {
        "description": description,
        "target_subjects": count_people(person),
        "target_entries": person.size,
    }


def numbered(steps: list[Record]) -> list[Record]:
    return [step | {"step": number} for number, step in enumerate(steps, 1)]


def describe_restrictions(settings: AnalysisSettings, exposure: Exposure) -> str:
    nesting = [f"in {exposure.nesting.label}"] if exposure.nesting else []
    text = ", ".join([*settings.describe_restrictions(), *nesting])
    return text[0].upper() + text[1:]
