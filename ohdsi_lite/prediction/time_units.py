"""The unit of a table's times: where it is learnt, and how it is said."""

import re
from collections.abc import Iterable
from typing import Any, Literal, cast, get_args

from ohdsi_lite.errors import InputError

TimeUnit = Literal["days", "weeks", "months", "years"]
UNITS: tuple[str, ...] = get_args(TimeUnit)
DAYS_IN = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
_IN_A_HEADER = re.compile(rf"({'|'.join(UNITS)})\W*$", re.IGNORECASE)


def unit_of(given: str | None, header: str, of_models: Iterable[str | None]) -> TimeUnit | None:
    """As given, or as the header of the times ends, or else the models'. All must agree."""
    if given is not None and given not in UNITS:
        raise InputError(f"--time-unit takes {', '.join(UNITS[:-1])} or {UNITS[-1]}, not {given}.")
    ending = _IN_A_HEADER.search(header)
    own = given or (ending[1].lower() if ending else None)
    known = list(dict.fromkeys(filter(None, [own, *of_models])))
    if known[1:]:
        whose = "The table's times are" if own else "One model's times are"
        raise InputError(
            f"{whose} in {known[0]}, and {'a' if own else 'the other'} model's are in {known[1]}. "
            "Convert them, so that all have one unit."
        )
    return cast(TimeUnit, known[0]) if known else None


def duration(time: float, unit: Any) -> str:
    """A `unit` that is no text is unknown."""
    figure = f"{time:,.0f}" if time >= 1000 else f"{time:.4g}"
    if isinstance(unit, str):
        return f"{figure} {unit.removesuffix('s') if time == 1 else unit}"
    return f"{figure} {'unit' if time == 1 else 'units'} of time"


def time_axis(unit: Any) -> str:
    return f"{unit.capitalize()} of follow-up" if isinstance(unit, str) else "Units of time"
