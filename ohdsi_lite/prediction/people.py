"""Reading a table with a row for each person, from a file or a DataFrame, with every fault told."""

import math
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.parse import MISSING, parse_number
from ohdsi_lite.io.table import Source, header_key, read_table

MAX_BYTES = 1_000_000_000
MAX_ROWS = 20_000_000
MAX_ROWS_NAMED = 10
MAX_WORDS, MAX_OTHERS = 20, 50
OTHER_HEADERS = {
    "time": ("follow_up", "follow_up_time", "survival_time"),
    "event": ("outcome", "status", "outcome_count"),
    "risk": ("predicted_risk", "prediction"),
}
_PLP_RISK = "value"


class PersonTable:
    """Each getter notes its column's faults; `check` raises them all. Trust no value before it."""

    def __init__(
        self,
        source: Source,
        required: Sequence[str],
        optional: Sequence[str] = (),
        name: str = "The table",
    ) -> None:
        needed, others = ({n: OTHER_HEADERS.get(n, ()) for n in ns} for ns in (required, optional))
        if "risk" in needed:
            needed["risk"] += (_PLP_RISK,)
        self._table = table = read_table(
            source, needed, others, name=name, max_bytes=MAX_BYTES, max_rows=MAX_ROWS
        )
        self.name, self.text, self.faults = table.name, table.text, list[str]()
        # The columns that were not asked for, by key. They can be read under their own headers.
        self.headers = {header_key(header): header for header in table.other_headers}
        self.categorical = {header_key(str(c)) for c in table.frame.select_dtypes("category")}
        self.file = Path(source).name if isinstance(source, str | PathLike) else ""
        self._check_plp_form()

    def _check_plp_form(self) -> None:
        """Only in PatientLevelPrediction's table does so vague a header mean a risk."""
        is_plp = self._table.header("outcome_count") is not None
        if "risk" in self and header_key(self._table.spelt("risk")) == _PLP_RISK and not is_plp:
            raise InputError(f"{self.name} has no column risk. If value holds it, name that one.")
        kind = self._table.header("evaluation_type") if is_plp else None
        if kind and len(sets := sorted(set(self.text(kind)))) > 1:
            raise InputError(
                f"{self.name}: {kind} mixes {', '.join(sets[:MAX_ROWS_NAMED])}, so people repeat, "
                "and some were used to fit the model. Keep the rows of one, such as Test."
            )

    def __len__(self) -> int:
        return len(self._table)

    def __contains__(self, column: str) -> bool:
        return column in self._table

    def header(self, *names: str) -> str | None:
        """The table's own spelling of the first of these among `headers`."""
        return self._table.header(*(name for name in names if header_key(name) in self.headers))

    def spelt(self, column: str) -> str:
        """The header of a column that was asked for."""
        return self._table.spelt(column)

    def subject(self, event: str) -> dict[str, str]:
        """What a report's figures and downloads say that they are of."""
        return {"Data": self.file, "Outcome column": self.spelt(event)}

    def check(self) -> None:
        if self.faults:
            raise InputError(self.faults)

    def numbers(self, column: str, *, allow_missing: bool = False, coded: bool = False) -> Floats:
        """Yes and no read as 1 and 0. If `coded`, other value labels read as their codes."""
        try:
            values = self._table.numbers(column)
        except InputError as error:
            try:
                values = np.array(self._table.flags(column), np.float64)
            except InputError:
                if not coded or (codes := self._table.codes(column)) is None:
                    self.faults += error.faults
                    return np.full(len(self), math.nan)
                values = codes
        if not allow_missing:
            self._refuse_missing(np.isnan(values), column)
        self.refuse(np.isinf(values), column, "is infinite", "Correct it.")
        return np.where(np.isinf(values), math.nan, values)

    def times(self, column: str = "time") -> Floats:
        time = self.numbers(column)
        self.refuse(time < 0, column, "is negative", "Count time from the start of follow-up.")
        return time

    def outcomes(self, column: str = "event", two_means: str | None = None) -> tuple[Flags, Flags]:
        """Who had the event, and who died without it. R writes 1 for censored, 2 for the event."""
        values, before = self.numbers(column, coded=True), len(self.faults)
        if header_key(self._table.spelt(column)) == header_key("outcome_count") and not two_means:
            values = np.where(values >= 2, 1, values)  # A second event is no death.
        if two_means not in (None, "death", "event"):
            self.faults.append(f"--two-means takes death or event, not {two_means}.")
        codes, advice = (0, 1, 2), "Write 0 for censored, 1 for the event and 2 for death first."
        if two_means == "event":
            codes, advice = (1, 2, -1), "With --two-means event, write 1 for censored."
        known = codes[:2] if two_means == "event" else codes
        cause = f"is not {', '.join(map(str, known[:-1]))} or {known[-1]}"
        self.refuse(~np.isin(values, known) & ~np.isnan(values), column, cause, advice)
        event, death = values == codes[1], values == codes[2]
        if two_means is None and death.any() and event.any() and (event | death).all():
            self.faults.append(
                f"{self.name}: {column} holds only 1 and 2, which is ambiguous. If 1 is censored "
                "and 2 the event, as in R, give --two-means event. If 1 is the event and 2 a death "
                "before it, with nobody censored, give --two-means death."
            )
        elif not event.any() and len(self.faults) == before and not np.isnan(values).any():
            self.faults.append(
                f"{self.name} has no events: {column} is {codes[1]} in none of its {len(self):,} "
                f"rows. Write {codes[1]} for those who had the event."
            )
        return event, death

    def risks(self, column: str = "risk", *, allow_missing: bool = False) -> Floats:
        risk = self.numbers(column, allow_missing=allow_missing)
        if "%" in self._table.spelt(column) and not self._percentages(column).any():
            if (risk > 1).any():
                risk = risk / 100
            else:
                self.faults.append(
                    f"{self.name}: {column} is headed as a percentage, but no value is above 1. "
                    "Write % after each value, or give probabilities and take % out of the header."
                )
        advice = "Give a probability: divide percentages by 100."
        self.refuse((risk < 0) | (risk > 1), column, "is outside 0 to 1", advice)
        # 12.3 / 100 is a last digit away from 0.123, with which it must tie.
        with np.errstate(over="ignore"):
            short = np.round(risk, 8)
        return np.where(np.abs(short - risk) <= np.spacing(np.minimum(risk, 0.5)), short, risk)

    def measurements(self, column: str) -> Floats:
        """Numbers in a model's own unit, in which 6.5% could be 6.5 or 0.065."""
        advice = "Write the bare number, in the model's unit: 6.5 or 0.065 for 6.5%."
        self.refuse(self._percentages(column), column, "is a percentage", advice)
        return self.numbers(column, coded=True)

    def categories(self, column: str, levels: Sequence[str | float]) -> Integers:
        """Each person's place among the levels, whatever the case or the spelling of a number."""
        places = {level_key(level): place for place, level in enumerate(levels)}
        codes, cells = pd.factorize(np.array(self.text(column), dtype=object))
        found = np.array([places.get(level_key(cell), -1) for cell in cells])[codes]
        if (found < 0).all() and (stored := self._table.codes(column)) is not None:
            # A model may know the codes behind value labels, and not the labels.
            found = np.array([places.get(code, -1) for code in stored.tolist()])
        missing = np.array([cell.lower() in MISSING for cell in cells])[codes] & (found < 0)
        self._refuse_missing(missing, column)
        advice = f"Write one of: {', '.join(map(str, levels))}."
        self.refuse((found < 0) & ~missing, column, "is not a level of the model", advice)
        return found

    def covariate(self, column: str) -> list[Floats]:
        """Its numbers, or a 0 or 1 for each of its few words. What is missing stands apart."""
        try:
            values = self._table.numbers(column)
        except InputError:
            codes, words = pd.factorize(np.array(self.text(column), dtype=object), sort=True)
            if words.size > MAX_WORDS:
                raise InputError(
                    f"{self.name}: {column} holds neither numbers nor at most {MAX_WORDS} words."
                ) from None
            return [1.0 * (codes == code) for code in range(words.size)]
        missing = np.isnan(values)
        return [np.where(missing, -math.inf, values), *([1.0 * missing] * bool(missing.any()))]

    def other_covariates(self, order: Integers) -> dict[str, list[Floats]]:
        """Of the first columns that were not asked for, those that can be read."""
        found = {}
        for header in self._table.other_headers[:MAX_OTHERS]:
            with suppress(InputError):
                found[header] = [each[order] for each in self.covariate(header)]
        return found

    def refuse(self, bad: Flags, column: str, cause: str, advice: str) -> None:
        """Note one fault that names these rows, if there is any."""
        rows = np.flatnonzero(bad)
        if not rows.size:
            return
        cells = self.text(column)
        named = ", ".join(
            f"{self._table.lines[row]}" + (f" ({cells[row][:40]})" if cells[row] else "")
            for row in rows[:MAX_ROWS_NAMED]
        )
        more = f" and {rows.size - MAX_ROWS_NAMED:,} more" * (rows.size > MAX_ROWS_NAMED)
        where = self._table.unit + "s" * (rows.size > 1)
        self.faults.append(f"{self.name}: {column} {cause} in {where} {named}{more}. {advice}")

    def _percentages(self, column: str) -> Flags:
        if self._table.is_numeric(column):
            return np.zeros(len(self), bool)
        return np.array([cell.endswith("%") for cell in self.text(column)])

    def _refuse_missing(self, missing: Flags, column: str) -> None:
        self.refuse(
            missing, column, "is missing", "Fill in or impute the value, or remove the row."
        )


def horizon_faults(name: str, time: Floats, event: Flags, horizon: float) -> list[str]:
    """Why the risk by this horizon cannot be judged on these people, if it cannot."""
    if not 0 < horizon < math.inf:
        return [f"The horizon must be above 0, not {horizon:g}."]
    unit = "in the unit of the time column"
    if horizon > time.max():
        return [
            f"{name}: the horizon {horizon:g} is past all follow-up: the longest of its "
            f"{time.size:,} rows ends at {time.max():.10g}. Choose an earlier one, {unit}."
        ]
    case = event & (time <= horizon)
    if not case.any():
        return [
            f"{name} has no events by the horizon {horizon:g}: the first is at "
            f"{time[event].min():g}. Choose a later one, {unit}."
        ]
    if not (~case & (time >= horizon)).any():
        return [
            f"{name}: nobody reaches the horizon {horizon:g} without the event. "
            "Choose an earlier one."
        ]
    return []


def level_key(level: str | float) -> str | float:
    text = unicodedata.normalize("NFKC", str(level)).strip().casefold()
    try:
        return parse_number(text)
    except ValueError:
        return text
