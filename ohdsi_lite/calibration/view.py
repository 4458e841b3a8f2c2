"""What the controls of an analysis say about its bias, as reports tell it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ohdsi_lite.calibration import plots
from ohdsi_lite.core import Check, Diagnostic
from ohdsi_lite.designs.declaration import COMMON_GAUGES
from ohdsi_lite.report import formats
from ohdsi_lite.report.blocks import Block, Card, Note
from ohdsi_lite.report.download import for_download
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import (
    RatioInterval,
    arms_of,
    change,
    counted,
    exposure_of,
    listing,
    own_settings_of,
    ratio,
)
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.stats.calibration.model import sd_of
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.methods_text import calibration

_NAMED_QUESTIONS = 5
_MOST_SIZES = 12
_FOREST_ROWS = 100
_POINT = ["log_rr", "se_log_rr"]
_ESTIMATE = [*_POINT, "ci_95_lb", "ci_95_ub"]
_NAMING = ["question_id", "text"]
_PLOTTED = [
    *("question_id", "true_rr", "outlier", "used_for_calibration"),
    *(prefix + name for prefix in ("", "cal_") for name in _ESTIMATE),
]
_ONLY = "only"
_FINDINGS = {1: "a higher risk", -1: "a lower risk", 0: "no clear difference"}

# The column, its name, and how to read it.
METRICS = (
    ("auc", "AUC", "Tells positive from negative controls. 1 is perfect, 0.5 is chance."),
    ("coverage", "Coverage", "95% intervals that include the truth. Should be near 95%."),
    (
        "mean_precision",
        "Mean precision",
        "Geometric mean of 1/SE², where known. Higher is narrower.",
    ),
    ("mse", "Mean squared error", "Of the log ratio. Lower is better."),
    ("type_1_error", "Type 1 error", "Negative controls with p below 0.05. Should be near 5%."),
    ("type_2_error", "Type 2 error", "Positive controls missed at that level. Lower is better."),
    ("non_estimable", "Not estimable", "Controls with no estimate or an unbounded interval."),
)


@dataclass(frozen=True)
class MetricCell:
    value: str = formats.MISSING
    out_of: str = ""


class MetricTable:
    """The rows of `metric` for one analysis and control set."""

    names = METRICS

    def __init__(self, rows: pd.DataFrame) -> None:
        self._rows: dict[tuple[float | None, bool, bool], Any] = {
            (None if pd.isna(r.true_rr) else r.true_rr, r.calibrated, r.estimable_only): r
            for r in rows.itertuples()
        }
        self.sizes = sorted(rows.true_rr.dropna().unique())
        self.stages = sorted(set(map(bool, rows.calibrated)))

    def controls(self, size: float | None, calibrated: bool, estimable_only: bool) -> int:
        row = self._rows.get((size, calibrated, estimable_only))
        return 0 if row is None else int(row.n)

    def cell(
        self, name: str, size: float | None, calibrated: bool, estimable_only: bool
    ) -> MetricCell:
        """`size` is a true ratio, or None for all controls."""
        # HADES's precision, stored for all controls, is another formula under the same name.
        row = self._rows.get((size, calibrated, estimable_only or name == "mean_precision"))
        if row is None or pd.isna(value := getattr(row, name)):
            return MetricCell()
        if name in ("auc", "mean_precision", "mse"):
            return MetricCell(formats.number(value, 3 if name == "mse" else 2), f"n = {row.n:,}")
        negatives = self.controls(1.0, calibrated, estimable_only) if size in (None, 1) else 0
        out_of = {
            "coverage": row.n,
            "type_1_error": negatives,
            "type_2_error": row.n - negatives,
            "non_estimable": self.controls(size, calibrated, estimable_only=False),
        }
        return MetricCell(formats.percent(value), formats.part_of(value, int(out_of[name])))


class Control(NamedTuple):
    row: Any
    uncalibrated: RatioInterval
    calibrated: RatioInterval
    achieved_rr: float

    @property
    def bias(self) -> float:
        """The estimate over the truth."""
        return self.uncalibrated.ratio / self.row.true_rr


def bias_sentence(model: Any) -> str:
    """Of a row of `calibration`."""
    if model.reason is not None:
        return f"The bias of this analysis is unknown. {model.reason}"
    mean, reach = model.null_mean, 1.96 * model.null_sd
    typical = (
        f"{ratio(math.exp(mean))} ({change(math.exp(mean))})" if abs(mean) >= 0.005 else "1.00"
    )
    with np.errstate(over="ignore"):
        low, high = np.exp([mean - reach, mean + reach])
    return (
        f"Where the true ratio is 1, this analysis typically finds {typical}, going by "
        f"{counted(model.n_negative, 'negative control')}. For about 95% of questions, "
        f"bias alone would put the ratio between {ratio(low)} and {ratio(high)}."
    )


def _point_text(name: str, row: Any) -> str:
    truth = f", true ratio {row.true_rr:g}" if row.true_rr != 1 and pd.notna(row.true_rr) else ""
    after = RatioInterval.of(row, "cal_")
    calibrated = f", calibrated {after.text}" if after.known else ""
    return f"{name}{truth}: {RatioInterval.of(row).text}{calibrated}"


class Bias:
    TABLES = (
        *("estimate", "positive_control", "metric", "imputed_metric"),
        *("calibration", "calibration_bound", "calibration_level"),
    )

    def __init__(self, rows: Lookup, analysis: str, control_set: str) -> None:
        keys = {"analysis": analysis, "control_set": control_set}
        estimates = rows("estimate", **keys)
        self._rows = list(estimates.itertuples())
        self._control_rows = [row for row in self._rows if pd.notna(row.true_rr)]
        self._questions = estimates[estimates.true_rr.isna()]
        self._controls = controls = estimates[estimates.true_rr.notna()]
        # A control is known by what sets it apart from the others: its outcome, or its exposure.
        by_exposure = controls.target.nunique() > controls.outcome.nunique()
        names = controls.target if by_exposure else controls.outcome
        self.names = dict(zip(controls.question_id, names, strict=True))
        self._bounds = rows("calibration_bound", **keys).filter(regex="^(se_log_rr|lower|upper)")
        self._levels = rows("calibration_level", **keys)
        made = rows("positive_control", analysis=analysis)
        self._made = made[made.parent_id.isin(controls.question_id)]
        self.model = next(rows("calibration", **keys).itertuples())
        self.calibrated = self.model.reason is None
        self.metrics = MetricTable(rows("metric", **keys))
        self.imputed = MetricTable(rows("imputed_metric", **keys))
        self.outliers = [self.names[id_] for id_ in controls.question_id[controls.outlier.eq(True)]]
        self.has_counts = bool(controls.target_outcomes.notna().any())
        self.negatives = int((controls.true_rr == 1).sum())
        self.positives = len(controls) - self.negatives

    @cached_property
    def subject(self) -> str:
        """The set's own name has the question's comparator, even where the design has none."""
        exposures = set(map(exposure_of, self._rows))
        if len(exposures) != 1:
            return str(self.model.control_set)
        own = next(map(own_settings_of, (row for row in self._rows if pd.isna(row.true_rr))), "")
        return exposures.pop() + f" ({own})" * bool(own)

    @property
    def largest_control(self) -> float:
        return float(self.model.largest_true_rr) if self.calibrated else 1.0

    @property
    def sentence(self) -> str:
        return bias_sentence(self.model)

    @property
    def about(self) -> dict[str, str]:
        """The arms that all its estimates share, or else the name of the set."""
        arms = arms_of(self._rows[0]) if self._rows else {}
        shared = arms if all(arms_of(row) == arms for row in self._rows) else {}
        return shared or {"Controls": self.model.control_set}

    @cached_property
    def _usable(self) -> pd.DataFrame:
        texts = [_point_text(self.names[row.question_id], row) for row in self._control_rows]
        rows = self._controls[_PLOTTED].assign(text=texts)
        return rows[np.isfinite(rows.log_rr + rows.se_log_rr)]

    @property
    def related(self) -> str:
        controls = self._controls
        sizes = controls.cluster[controls.true_rr == 1].value_counts()
        sizes = sizes[sizes > 1]
        if len(sizes) == 0 or not self.calibrated or self.model.method == "ml":
            return ""
        if sizes.max() == self.negatives:
            return "The negative controls are all related, so other outcomes may have another bias."
        return (
            f"Of the negative controls, {sizes.sum():,} fall in {counted(len(sizes), 'cluster')} "
            "of relatives. As far as relatives share their bias, they count as one."
        )

    def effect_size_plot(self) -> Plot | None:
        if not 0 < self._usable.true_rr.nunique() <= _MOST_SIZES:
            return None
        columns = [*_NAMING, "true_rr", *_ESTIMATE, *(f"cal_{name}" for name in _ESTIMATE)]
        return Plot(plots.effect_size_plot, self._usable[columns])

    def calibration_plot(self, numbers: dict[str, int]) -> tuple[Plot | None, int]:
        """With the number of estimates that lie off its scale."""
        negatives = self._usable[self._usable.true_rr == 1]
        questions = self._questions[np.isfinite(self._questions.se_log_rr)]
        estimates = len(negatives) + len(questions)
        negatives = negatives[plots.on_calibration_plot(negatives)]
        questions = questions[plots.on_calibration_plot(questions)]
        if negatives.empty:
            return None, 0
        # Among many questions, only those that stand out are named.
        named = (questions.cal_p < 0.05) | (len(questions) <= _NAMED_QUESTIONS)
        labels = [f"Q{numbers[id_]}" for id_ in questions.question_id]
        by_id = {row.question_id: row for row in self._rows}
        texts = [
            _point_text(f"{label} {row.outcome}", row) + ", does not pass" * bool(row.overridden)
            for label, row in zip(
                labels, map(by_id.__getitem__, questions.question_id), strict=True
            )
        ]
        plot = Plot(
            plots.calibration_plot,
            negatives[_NAMING + _POINT].assign(left_out=negatives.used_for_calibration.eq(False)),
            self._bounds,
            questions[["question_id", *_POINT, "overridden"]].assign(
                label=np.where(named, labels, ""), text=texts
            ),
        )
        return plot, estimates - len(negatives) - len(questions)

    def level_plot(self) -> Plot | None:
        columns = ["true_rr", "calibrated", "alpha", "significant", "coverage"]
        return Plot(plots.level_plot, self._levels[columns]) if len(self._levels) else None

    def error_model_plot(self) -> Plot | None:
        model = self.model
        if not self.calibrated or not model.n_positive:
            return None
        used = self._usable[self._usable.used_for_calibration.eq(True)]
        effect = np.linspace(math.log(used.true_rr.min()), math.log(used.true_rr.max()), 21)
        along = effect if (model.method, model.form) == ("ml", "log-sd") else np.abs(effect)
        line = {
            "true_log_rr": effect,
            "bias": model.mean_intercept + (model.mean_slope - 1) * effect,
            "sd": sd_of(model.spread_intercept + model.spread_slope * along, model.form),
        }
        points = used[[*_NAMING, "true_rr", *_POINT]]
        return Plot(plots.error_model_plot, points, pd.DataFrame(line))

    def forest_plot(self) -> tuple[Plot | None, int]:
        """With the number of negative controls that there is no room for."""
        negatives = self._usable[self._usable.true_rr == 1]
        if negatives.empty:
            return None, 0
        first = negatives.sort_values(["outlier", "se_log_rr"], ascending=[False, True])
        shown = first.head(_FOREST_ROWS).sort_values(_POINT)
        rows = shown[[*_NAMING, *_ESTIMATE, "outlier", "used_for_calibration"]]
        null = (self.model.null_mean, self.model.null_sd) if self.calibrated else (None, None)
        named = rows.assign(name=shown.question_id.map(self.names))
        return Plot(plots.control_forest, named, *null), len(negatives) - len(shown)

    def controls(self) -> list[Control]:
        achieved = dict(zip(self._made.question_id, self._made.achieved_rr, strict=True))
        return [
            Control(
                row,
                RatioInterval.of(row),
                RatioInterval.of(row, "cal_"),
                achieved.get(row.question_id, math.nan),
            )
            for row in self._control_rows
        ]

    def not_made(self) -> pd.DataFrame:
        """The positive controls that could not be synthesized, a row for each parent and reason."""
        return (
            self._made.groupby(["parent_id", "outcome", "reason"], sort=False)
            .agg(sizes=("true_rr", list), events=("observed_events", "first"))
            .reset_index()
        )


class Section:
    """One analysis of a table that was calibrated without a study."""

    gauges = COMMON_GAUGES

    def __init__(self, name: str, tables: Tables, warnings: list[str], ease: Diagnostic) -> None:
        """`tables` are what it has of the results' tables."""
        self.name, self.warnings, self.diagnostic = name, warnings, ease
        rows = Lookup(_as_stored(tables))
        asked = rows("estimate")[rows("estimate").true_rr.isna()]
        self.bias, self.estimates = Bias(rows, _ONLY, _ONLY), rows("estimate")
        self.numbers = {id_: number for number, id_ in enumerate(asked.question_id, 1)}
        self.questions = [
            (row, RatioInterval.of(row), RatioInterval.of(row, "cal_"))
            for row in asked.itertuples()
        ]

    def blocks(self) -> Iterator[Block]:
        yield from self.verdict.blocks()
        if not self.bias.calibrated:
            return
        fit, metrics = self.bias.model._asdict(), self.bias.metrics
        if self.questions:
            yield pd.DataFrame(
                {"Estimate": row.outcome} | formats.ratio_cells(*both)
                for row, *both in self.questions
            )
        yield Note(
            f"Method {fit['method']}, error model {fit['form']}, fitted on {fit['n_negative']:,} "
            f"negative and {fit['n_positive']:,} positive controls:"
        )
        parts = {"null_mean": "Null mean", "null_sd": "Null SD", "ease": "Expected absolute error"}
        lines = [
            (label, f"{fit[key]:.3f} ({fit[key + '_lb']:.3f} to {fit[key + '_ub']:.3f})")
            for key, label in parts.items()
        ]
        lines.append(("Mean slope", f"{fit['mean_slope']:.3f}"))
        yield pd.DataFrame(lines, columns=["On the log scale", "Fit (95% credible interval)"])
        yield pd.DataFrame(
            {"Controls": "Calibrated, each left out" if stage else "Uncalibrated"}
            | {"n": str(metrics.controls(None, stage, True))}
            | {
                label: metrics.cell(name, None, stage, True).value
                for name, label, _ in METRICS
                if name in ("auc", "coverage", "type_1_error", "type_2_error")
            }
            for stage in metrics.stages
        )

    @property
    def verdict(self) -> Card:
        calibrated = [each for each in self.questions if each[2].known]
        if not self.bias.calibrated:
            return Card(self.name, "caution", "Not calibrated", [self.bias.sentence])
        ease = self.diagnostic
        state = {Check.PASS: "passes", Check.FAIL: "fails"}.get(ease.status, "is inconclusive")
        check = f"The check of systematic error, with a limit of {ease.threshold:g}, {state}. "
        check += ease.detail
        if not calibrated:
            headline = "There is no estimate of interest to calibrate"
            return Card(self.name, "open", headline, [check, self.bias.sentence])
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
            if 0 < len(clear) <= _NAMED_QUESTIONS:
                found = f"The calibrated 95% interval leaves out 1 for {listing(clear)}. {found}"
        findings = [found, check, self.bias.sentence]
        if len(clear) < len(calibrated):
            findings.append("An interval that includes 1 does not rule out an effect.")
        return Card(self.name, "effect" if clear else "open", headline, findings)

    @property
    def methods(self) -> str:
        return calibration(self.bias.model.method, self.bias.model.form)


def estimates_of(sections: list[Section]) -> pd.DataFrame:
    return for_download(pd.concat([s.estimates.assign(analysis=s.name or None) for s in sections]))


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
