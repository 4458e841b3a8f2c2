"""The common form of these designs' diagnostics and attrition."""

import math
from dataclasses import replace

import numpy as np

from ohdsi_lite.core import Diagnostic, Estimate, Exposure, Integers
from ohdsi_lite.designs.contract import power_diagnostic
from ohdsi_lite.designs.settings import AnalysisSettings, Limits
from ohdsi_lite.stats.power import minimum_detectable_ratio
from ohdsi_lite.store.tables import Record


def ratio_check(name: str, ratio: Estimate, limit: float, what: str, lacking: str) -> Diagnostic:
    """Of a ratio that is 1 in a sound study. It fails once its whole interval is past the limit."""
    if ratio.profile is None:
        return Diagnostic.not_evaluated(name, limit, lacking)
    lower, upper = math.exp(ratio.log_lb), math.exp(ratio.log_ub)
    value = (math.inf if lower else 0.0) if ratio.reason else math.exp(ratio.log_rr)
    passes = lower <= limit and upper >= 1 / limit
    detail = (
        f"{what} is {_number(value)} (95% interval {_number(lower)} to {_number(upper)}). "
        f"The interval {'reaches' if passes else 'lies outside'} the accepted range of "
        f"{1 / limit:.2f} to {limit:.2f}."
    )
    return Diagnostic.judged(name, value, limit, passes, detail)


def _number(value: float) -> str:
    return f"{value:,.2f}" if math.isfinite(value) else "infinite"


def power_check(events: float, exposed_share: float, given: str, limits: Limits) -> Diagnostic:
    mdrr = minimum_detectable_ratio(events, exposed_share)
    reach = f"a ratio of {mdrr:,.2f} or more" if mdrr < 1e6 else "no ratio"
    detail = f"With {given}, {reach} would be detected 80% of the time."
    return replace(power_diagnostic(mdrr, round(events), limits), detail=detail)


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
    nesting = [f"in {exposure.nesting.name}"] if exposure.nesting else []
    text = ", ".join([*settings.describe_restrictions(), *nesting])
    return text[0].upper() + text[1:]
