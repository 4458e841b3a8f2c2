"""The report on a table of estimates that were calibrated without a study."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from ohdsi_lite.calibration.view.bias import Bias
from ohdsi_lite.core import Check, Diagnostic
from ohdsi_lite.report.answers import Interval
from ohdsi_lite.report.card import Verdict
from ohdsi_lite.report.formats import listing
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.report.page import Page
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.run.view.methods_text import calibration
from ohdsi_lite.store.tables import Tables

_ONLY = "only"
_NAMED = 5
_FINDINGS = {1: "a higher risk", -1: "a lower risk", 0: "no clear difference"}


class Section(NamedTuple):
    name: str
    warnings: list[str]
    diagnostic: Diagnostic
    bias: Bias
    numbers: dict[str, int]
    questions: list[tuple[Any, Interval, Interval]]

    @property
    def verdict(self) -> Verdict:
        calibrated = [each for each in self.questions if each[2].known]
        if not self.bias.calibrated:
            return Verdict(self.name, "caution", "Not calibrated", [self.bias.sentence])
        check = check_in_words(self.diagnostic)
        if not calibrated:
            headline = "There is no estimate of interest to calibrate"
            return Verdict(self.name, "open", headline, [check, self.bias.sentence])
        clear = [row.outcome for row, _, after in calibrated if after.side]
        changed = any(before.side != after.side for _, before, after in calibrated)
        because = " once bias is allowed for" if changed else ""
        if len(calibrated) == 1:
            ((row, _, after),) = calibrated
            headline = f"{row.outcome}: {_FINDINGS[after.side]}{because}"
            span = "" if after.one_sided else f" (95% interval {after.span})"
            found = f"The calibrated ratio is {after.figure}{span}."
        else:
            headline = (
                f"{len(clear) or 'None'} of {len(calibrated)} estimates "
                f"{'show' if len(clear) > 1 else 'shows'} a difference{because}"
            )
            alarms = sum(bool(before.side) for _, before, _ in calibrated)
            found = f"Before calibration, {alarms or 'none'} did."
            if 0 < len(clear) <= _NAMED:
                found = f"The calibrated 95% interval leaves out 1 for {listing(clear)}. {found}"
        findings = [found, check, self.bias.sentence]
        if len(clear) < len(calibrated):
            findings.append("An interval that includes 1 does not rule out an effect.")
        return Verdict(self.name, "effect" if clear else "open", headline, findings)

    @property
    def methods(self) -> str:
        return calibration(self.bias.model.method, self.bias.model.form)


def check_in_words(ease: Diagnostic) -> str:
    state = {Check.PASS: "passes", Check.FAIL: "fails"}.get(ease.status, "is inconclusive")
    return (
        f"The check of systematic error, with a limit of {ease.threshold:g}, {state}. {ease.detail}"
    )


def calibration_page(
    source: str, fingerprint: str, analyses: Sequence[tuple[str, Tables, list[str], Diagnostic]]
) -> Page:
    """Each analysis is a name, what it has of the results' tables, its warnings and its check."""
    sections = []
    for name, tables, warnings, diagnostic in analyses:
        rows = Lookup(_as_stored(tables))
        asked = rows("estimate")[rows("estimate").true_rr.isna()]
        numbers = {id_: number for number, id_ in enumerate(asked.question_id, 1)}
        questions = [
            (row, Interval.of(row), Interval.of(row, "cal_")) for row in asked.itertuples()
        ]
        sections.append(
            Section(name, warnings, diagnostic, Bias(rows, _ONLY, _ONLY), numbers, questions)
        )
    return Page(
        "calibration.html",
        [each.verdict for each in sections],
        source=source,
        fingerprint=fingerprint,
        sections=sections,
    )


def _as_stored(tables: Tables) -> Tables:
    stored = {}
    for name in Bias.TABLES:
        columns = metadata.tables[name].columns
        frame = tables.get(name, pd.DataFrame()).reindex(columns=columns.keys())
        for column in columns:
            if column.type.python_type in (str, bool):
                cells = frame[column.name].astype(object)
                frame[column.name] = cells.where(cells.notna(), None)
        stored[name] = frame.assign(analysis=_ONLY, control_set=_ONLY)
    stored["estimate"]["overridden"] = False
    return stored
