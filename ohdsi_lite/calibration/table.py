"""Calibration without a study: a table of estimates in, the same table calibrated out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.error_model import Assessment, impute
from ohdsi_lite.calibration.estimate_table import EstimateTable
from ohdsi_lite.calibration.grouping import RowGroups
from ohdsi_lite.core import Diagnostic
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.table import fingerprint
from ohdsi_lite.report.blocks import Block, Reported
from ohdsi_lite.stats.calibration import ErrorModel, Form, Method, Null
from ohdsi_lite.stats.metrics import ALPHA
from ohdsi_lite.store.tables import Record, TableBuilder, Tables

if TYPE_CHECKING:
    from ohdsi_lite.calibration.view import Section
    from ohdsi_lite.report.page import Page

IMPUTED_SIZES = (1.5, 2.0, 4.0)
_CALIBRATED = ["cal_rr", "cal_ci_95_lb", "cal_ci_95_ub", "cal_p"]
_MORE = ["cal_log_rr", "cal_se_log_rr", "cal_p_upper", "cal_p_lower", "cal_p_lb", "cal_p_ub"]
_IMPUTED = "It is imputed from a negative control, and so no new evidence."
_BLINDED = "The site's diagnostics keep it blinded."
FLAGS = {
    "outlier": "lies further out than the other negative controls can account for, and may not "
    "be negative after all",
    "disagreement": "has a calibrated p and an interval that disagree on significance, as they "
    "come from separate fits",
}


@dataclass(frozen=True)
class CalibratedAnalysis:
    """Without enough controls there is a `reason`, and no null, EASE or error model."""

    by: dict[str, str]
    reason: str | None
    null: Null | None
    ease: float | None
    error_model: ErrorModel | None
    diagnostic: Diagnostic  # the check of systematic error, at a study's default limit
    summary: Record = field(repr=False)  # with counts and credible intervals
    estimates: pd.DataFrame = field(repr=False)
    metrics: pd.DataFrame = field(repr=False)
    warnings: list[str]
    # The tables that a study would store, such as calibration_level.
    tables: Tables = field(repr=False)

    @property
    def name(self) -> str:
        return ", ".join(f"{c} {value.removeprefix(f'{c} ')}" for c, value in self.by.items())


@dataclass(frozen=True, repr=False)
class CalibratedTable(Reported):
    """What `calibrate` gives.

    Attributes:
        estimates: Every row in the order given, with `cal_rr`, its interval and `cal_p`.
        analyses: For each group of `by`, its `null`, `ease`, `error_model` and `metrics`.

    Example:
        >>> calibrate("estimates.csv").analyses[0].ease
    """

    source: str
    analyses: list[CalibratedAnalysis]
    estimates: pd.DataFrame = field(repr=False)
    fingerprint: str = field(repr=False)

    @property
    def warnings(self) -> list[str]:
        return [f"{a.name}: {text}" if a.by else text for a in self.analyses for text in a.warnings]

    def answer(self) -> Iterator[Block]:
        for section in self._sections():
            yield from section.blocks()

    def _blocks(self) -> list[Block]:
        return [*self.answer(), *self.warnings]

    def _page(self) -> "Page":
        from ohdsi_lite.calibration.view import estimates_of
        from ohdsi_lite.report.page import Page

        sections = self._sections()
        cards = [each.verdict for each in sections]
        about = {"source": Path(self.source).name, "fingerprint": self.fingerprint}
        estimates = estimates_of(sections)
        return Page("calibration.html", cards, sections=sections, estimates=estimates, **about)

    def _sections(self) -> "list[Section]":
        from ohdsi_lite.calibration.view import Section  # matplotlib is slow to load

        return [Section(a.name, a.tables, a.warnings, a.diagnostic) for a in self.analyses]


def calibrate(
    estimates: pd.DataFrame | str | PathLike[str],
    *,
    method: Method = "integrated",
    error_model: Form = "sd",
    by: str | Sequence[str] = (),
    one_analysis: bool = False,
) -> CalibratedTable:
    """Calibrate estimates from any tool, on the controls among them.

    Args:
        estimates: A DataFrame or file with `log_rr`, `se_log_rr` and `true_log_rr` (missing for an
            estimate of interest), or with ratios and intervals, or with HADES's columns. Or
            a results folder of HADES, or its zip.
        method: "integrated" allows for the uncertainty of the fit; "ml" is as in HADES.
        error_model: Which spread of the bias is linear in the effect: "sd", "variance", "log-sd".
        by: Columns for each of whose values the rows are calibrated apart.
        one_analysis: Accept a table that seems to mix analyses, since its rows do share a null.

    Returns:
        The calibrated rows, and what the controls say about the bias.

    Example:
        >>> calibrate("estimates.csv", by="analysis").estimates
    """
    for name, value, choices in (("method", method, Method), ("error_model", error_model, Form)):
        if value not in get_args(choices):
            raise InputError(
                f"{name} must be one of {', '.join(get_args(choices))}: not {value!r}."
            )
    table = EstimateTable(estimates if isinstance(estimates, pd.DataFrame) else Path(estimates))
    by = [by] if isinstance(by, str) else by
    # HADES's tables say which estimates share their controls.
    groups = _groups(table, [*table.hades.by, *by] if table.hades else by)
    if not (one_analysis or table.hades):
        for keys, rows in groups:
            _refuse_several_analyses(table, keys, rows)
    analyses = [_calibrate(table, keys, rows, method, error_model) for keys, rows in groups]
    if all(each.reason for each in analyses):
        raise InputError(
            f"{table.name}{f', {each.name}' if each.by else ''}: {each.reason} A negative control "
            "has true_log_rr 0, or true_rr 1."
            for each in analyses
        )
    positions = np.concatenate([rows.index for _, rows in groups])
    every = pd.concat([each.estimates for each in analyses]).iloc[np.argsort(positions)]
    used = fingerprint(table.estimates[name] for name in ("log_rr", "se_log_rr", "true_rr"))
    return CalibratedTable(table.name, analyses, every, used)


def _groups(table: EstimateTable, by: Sequence[str]) -> list[tuple[dict[str, str], pd.DataFrame]]:
    if absent := [name for name in by if not table.header([name])]:
        raise InputError(f"{table.name} has no column {name} to split it by." for name in absent)
    if not (headers := list(dict.fromkeys(table.headers(by)))):
        return [({}, table.estimates)]
    if RowGroups(table, table.estimates).parts_controls(headers):
        raise InputError(
            f"Split by {' and '.join(headers)}, {table.name} has positive controls apart from "
            "every negative one, so the calibration would lose them. Split it by columns in "
            "which a positive control has its parent's value."
        )
    groups = table.estimates.groupby([table.labels(header) for header in headers], sort=False)
    return [(dict(zip(headers, values, strict=True)), rows) for values, rows in groups]


def _refuse_several_analyses(table: EstimateTable, by: dict[str, str], rows: pd.DataFrame) -> None:
    if sign := RowGroups(table, rows).sign_of_several_analyses():
        evidence, columns = sign
        options = " ".join(
            f'--by "{name}"' if " " in name else f"--by {name}"
            for name in [*by, *(columns or ["COLUMN"])]
        )
        raise InputError(
            f"{table.name} seems to hold several analyses, and each needs a null of its own: "
            f"{evidence}. Split it with {options}, or give --one-analysis if it is just one."
        )


def _calibrate(
    table: EstimateTable, by: dict[str, str], rows: pd.DataFrame, method: Method, form: Form
) -> CalibratedAnalysis:
    related = RowGroups(table, rows)
    imputed = related.shifted_copies()
    if header := table.header(["imputed"]):
        imputed |= np.array(table.flags(header))[rows.index] & (rows.true_rr != 1).to_numpy()
    rows = rows.assign(
        question_id=rows.index.astype(str),
        outcome=related.names(),
        family=related.families(),
        cluster=related.clusters(),
        imputed=imputed & rows.true_rr.notna(),
        reason=[None if known else "It has no estimate." for known in np.isfinite(rows.log_rr)],
        left_out=[_IMPUTED if each else None for each in imputed],
    )
    blinded = table.hades.blinded[rows.index] if table.hades else pd.Series(False, rows.index)
    if table.hades:
        rows.loc[table.hades.unsound[rows.index], "left_out"] = "It fails a diagnostic."
        rows.loc[blinded, "reason"] = _BLINDED
    controls = rows[rows.true_rr.notna()]
    assessment = Assessment(_with_imputed(controls), method, form)
    unseen = assessment.controls
    whole = assessment.calibrated(rows).reindex(columns=[*rows, *_CALIBRATED, *_MORE])
    whole = whole.assign(
        left_out=unseen.left_out.reindex(rows.index).mask(rows.imputed, _IMPUTED),
        cal_flag=_flags(whole, unseen),
        **{f"loo_{name}": unseen[name] for name in _CALIBRATED},
    )

    builder = TableBuilder()
    builder.add(assessment.tables() | {"estimate": unseen})
    builder.add({"estimate": whole[whole.true_rr.isna()].drop(columns=["left_out", "cal_flag"])})
    tables = builder.build()
    fitted, given = assessment.calibration, table.given.iloc[rows.index]
    derived = [name for name in table.estimates if name not in given]
    added = [*derived, *_CALIBRATED, *_MORE, *(f"loo_{name}" for name in _CALIBRATED)]
    texts = {
        name: whole[name].astype(object).where(whole[name].notna(), None).to_numpy()
        for name in ("left_out", "cal_flag")
    }
    return CalibratedAnalysis(
        by=by,
        reason=assessment.reason,
        null=fitted.null if fitted else None,
        ease=fitted.ease if fitted else None,
        error_model=fitted.error_model if fitted else None,
        diagnostic=assessment.diagnostic(DiagnosticThresholds().max_ease),
        summary=assessment.summary(),
        estimates=given.assign(**{name: whole[name].to_numpy() for name in added}, **texts),
        metrics=tables.get("metric", pd.DataFrame()),
        warnings=_warnings(assessment, whole[~blinded])
        + [f"Estimates of interest left out: {blinded.sum():,}. {_BLINDED}"] * int(blinded.any()),
        tables=tables,
    )


def _with_imputed(controls: pd.DataFrame) -> pd.DataFrame:
    """A table without positive controls gets imputed ones, which show its power."""
    if (controls.true_rr != 1).any() or controls.empty:
        return controls
    controls = controls.assign(family=controls.family.fillna("\n" + controls.question_id))
    parents = controls.loc[controls.index.repeat(len(IMPUTED_SIZES))]
    return pd.concat([controls, impute(parents, np.resize(IMPUTED_SIZES, len(parents)))])


def _flags(rows: pd.DataFrame, controls: pd.DataFrame) -> pd.Series:
    excludes_1 = (rows.cal_ci_95_lb > 1) | (rows.cal_ci_95_ub < 1)
    flags = pd.Series(None, rows.index, object)
    flags[(rows.cal_p < ALPHA) != excludes_1] = "disagreement"
    flags[controls.index[controls.outlier]] = "outlier"
    return flags


def _warnings(assessment: Assessment, rows: pd.DataFrame) -> list[str]:
    fitted = assessment.calibration
    if fitted is None:
        return [str(assessment.reason)]
    asked = rows[rows.true_rr.isna()]
    flagged = rows[(rows.cal_flag == "outlier") | (rows.cal_flag.notna() & rows.true_rr.isna())]
    warnings = [f"{row.outcome} {FLAGS[row.cal_flag]}." for row in flagged.itertuples()]
    if fitted.checks.not_normal:
        warnings.append("The negative controls' bias is not normal, as calibration supposes.")
    warnings += [
        f"{count:,} of the controls {'is' if count == 1 else 'are'} left out. {why}"
        for why, count in Counter(rows.left_out.dropna()).items()
    ]
    if lacking := int(asked.cal_p.isna().sum()):
        warnings.append(f"Estimates of interest with no usable standard error: {lacking:,}.")
    positives = rows[rows.true_rr.notna() & (rows.true_rr != 1) & rows.left_out.isna()]
    orphans = positives[~positives.family.isin(rows.family[rows.true_rr == 1].dropna())]
    if fitted.method == "integrated" and len(orphans):
        warnings.append(
            f"Positive controls with no known parent: {len(orphans):,}, such as "
            f"{orphans.outcome.iloc[0]}. That makes intervals wider. Add a column `family`, with "
            "one label for a negative control and the positive ones made from it."
        )
    if fitted.slopes_fitted and (asked.cal_log_rr > fitted.largest_true_log_rr).any():
        warnings.append("An estimate lies beyond the largest positive control: it is extrapolated.")
    return warnings
