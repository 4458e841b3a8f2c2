"""A benchmark's results, arranged as its report tells them."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, pairwise

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter, StrMethodFormatter

from ohdsi_lite.calibration.view import METRICS, MetricTable
from ohdsi_lite.methods_benchmark import validity
from ohdsi_lite.report.blocks import Block, Note
from ohdsi_lite.report.figures import (
    BLUE,
    GREY,
    INK,
    LINE,
    VERMILION,
    WIDE,
    Plot,
    canvas,
    legend,
    mark,
    name_points,
    wrapped,
    write_lines,
)
from ohdsi_lite.report.formats import number, percent
from ohdsi_lite.report.lookup import SHARED, Lookup
from ohdsi_lite.store.tables import Record, records
from ohdsi_lite.study import methods_text as study
from ohdsi_lite.surveillance.settings import surveillance_methods
from ohdsi_lite.surveillance.view import SurveillanceView

MOST_PRECISE = 3
# Okabe and Ito's colours, less the yellow.
COLOURS = (BLUE, VERMILION, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", INK, GREY)
MARKERS = "os^DvPX*<>ph"
NOMINAL = {"coverage": 0.95, "type_1_error": 0.05, "auc": 0.5}
LOGARITHMIC = ("mean_precision", "mse")
ROW_INCHES, LEGEND_COLUMNS = 0.21, 4


def method_scores(table: Callable[[str], pd.DataFrame]) -> list[Record]:
    """Each method's verdict and metrics over a benchmark's strata, on its estimable controls."""
    verdicts, metrics = table("benchmark_verdict"), table("benchmark_metric")
    verdicts = verdicts[verdicts.stratum.isna()]
    powered = validity.can_judge_any(verdicts.verdict[verdicts.powered_only])
    verdicts = verdicts[verdicts.powered_only == powered]
    metrics = metrics[metrics.stratum.isna() & metrics.true_rr.isna() & metrics.estimable_only]
    keys = ["analysis", "powered_only"]
    scores = verdicts.drop(columns=["site", "protocol_hash", "stratum"])
    for prefix, rows in (("", metrics[~metrics.calibrated]), ("cal_", metrics[metrics.calibrated])):
        scores = scores.join(rows.set_index(keys).loc[:, "n":].add_prefix(prefix), on=keys)
    return records(scores)


def score_blocks(scores: list[Record]) -> Iterator[Block]:
    shown = ("coverage", "type_1_error", "type_2_error", "auc")
    yield pd.DataFrame(
        {"analysis": method["analysis"], "verdict": method["verdict"].replace("_", " ")}
        | {
            name.replace("_", " "): f"{number(method[name])} ({number(method['cal_' + name])})"
            for name in shown
        }
        for method in scores
    )
    powered = any(method["powered_only"] for method in scores)
    which = "powered controls" if powered else "all controls (too few have power)"
    yield Note(f"On {which} with an estimate. Calibrated values are in brackets.")


@dataclass(frozen=True)
class Score:
    method: str
    metrics: MetricTable
    verdict: str = "too_few_controls"
    believed_effects: int = 0
    believed_effect_auc: float = math.nan
    # Of the negative controls, which every method has: before and after calibration.
    precisions: tuple[float, float] = (math.nan, math.nan)

    @property
    def needs_calibration(self) -> bool:
        return self.verdict == "valid_after_calibration"

    @property
    def usable(self) -> bool:
        return self.verdict == "valid" or self.needs_calibration

    @property
    def precision(self) -> float:
        """In the form in which the method is valid."""
        return self.precisions[self.needs_calibration]

    @property
    def negatives(self) -> int:
        return self.metrics.controls(1.0, calibrated=False, estimable_only=True)

    @property
    def positives(self) -> int:
        return self.metrics.controls(None, calibrated=False, estimable_only=True) - self.negatives


class Scores:
    """On all strata or one, with the power filter or without."""

    def __init__(
        self, methods: list[str], verdicts: pd.DataFrame, metrics: pd.DataFrame, *, powered: bool
    ) -> None:
        self.powered = powered
        self.sizes = sorted(metrics.true_rr.dropna().unique())
        negatives = metrics[metrics.estimable_only & (metrics.true_rr == 1)]
        precision = {(r.analysis, r.calibrated): r.mean_precision for r in negatives.itertuples()}
        rows_of = metrics.groupby("analysis").indices
        judged = {row.analysis: row for row in verdicts.itertuples()}
        self.by_method: dict[str, Score] = {}
        for method in methods:
            table = MetricTable(metrics.iloc[rows_of.get(method, [])])
            if row := judged.get(method):
                before, after = (
                    precision.get((method, stage), math.nan) for stage in (False, True)
                )
                believed = (row.n_believed_effects, row.believed_effect_auc)
                score = Score(method, table, row.verdict, *believed, (before, after))
            else:
                score = Score(method, table)
            self.by_method[method] = score

    @cached_property
    def ranked(self) -> list[Score]:
        """The valid first, and the most precise of those."""
        usable = [score for score in self.by_method.values() if score.usable]
        usable.sort(key=lambda score: -score.precision)
        others = ("inconclusive", "not_valid", "too_few_controls")
        return [*usable, *(score for verdict in others for score in self.with_verdict(verdict))]

    @property
    def most_precise(self) -> list[Score]:
        return [score for score in self.ranked if score.usable][:MOST_PRECISE]

    def with_verdict(self, verdict: str) -> list[Score]:
        return [score for score in self.by_method.values() if score.verdict == verdict]


@dataclass(frozen=True)
class Stratum:
    """All strata together, or one."""

    name: str
    anchor: str
    negatives: int
    powered_negatives: int
    filtered: Scores
    unfiltered: Scores

    @cached_property
    def judged(self) -> Scores:
        """Verdicts rest on the controls with power, unless those are too few for any method."""
        verdicts = (score.verdict for score in self.filtered.by_method.values())
        return self.filtered if validity.can_judge_any(verdicts) else self.unfiltered

    def count(self, scores: Scores) -> int:
        return self.powered_negatives if scores.powered else self.negatives


@dataclass(frozen=True)
class Shortfall:
    """The positive controls that one method lacks."""

    method: str
    made: int
    wanted: int
    reasons: dict[str, int]


class BenchmarkView:
    metrics, rule = METRICS, validity

    def __init__(self, rows: Lookup) -> None:
        self.rows = rows
        self.about = next(rows("study").itertuples())
        self.protocol = json.loads(self.about.protocol)
        self.methods: list[str] = rows("analysis").analysis.tolist()
        self.surveillance = SurveillanceView.of(rows)
        self.pairs = pairs = rows("benchmark_pair")
        self.overall = self._scope("All strata", "all-strata", SHARED, pairs)
        self.strata = [
            self._scope(name, f"stratum-{number}", name, own)
            for number, (name, own) in enumerate(pairs.groupby("stratum", sort=False), 1)
        ]

    def _scope(self, name: str, anchor: str, stratum: str, pairs: pd.DataFrame) -> Stratum:
        tables = [self.rows(f"benchmark_{t}", stratum=stratum) for t in ("verdict", "metric")]
        filtered, unfiltered = (
            Scores(self.methods, *(t[t.powered_only == powered] for t in tables), powered=powered)
            for powered in (True, False)
        )
        negatives = pairs[~pairs.believed_effect]
        powered = int(negatives.powered.sum())
        return Stratum(name, anchor, len(negatives), powered, filtered, unfiltered)

    @property
    def paragraphs(self) -> list[str]:
        """For the methods section."""
        controls, calibration = self.protocol["controls"], self.protocol["calibration"]
        return [
            *study.analyses(self.protocol),
            f"{study.positive_controls(controls)} {study.calibration(**calibration)}",
            *surveillance_methods(self.protocol),
        ]

    def strata_with(self, method: str, *verdicts: str) -> int:
        return sum(scope.judged.by_method[method].verdict in verdicts for scope in self.strata)

    def plot(self, metric: str, name: str, *, powered: bool) -> Plot | None:
        rows = self.rows("benchmark_metric")
        rows = rows[rows.stratum.notna() & rows.true_rr.isna() & rows.estimable_only]
        rows = rows[(rows.powered_only == powered) & rows[metric].notna()]
        dots = rows[["analysis", "stratum", "calibrated"]].assign(value=rows[metric])
        methods = tuple(self.rows("analysis")[["analysis", "design"]].itertuples(False, None))
        strata = tuple(scope.name for scope in self.strata)
        return Plot(metric_plot, dots, methods, strata, metric, name) if len(dots) else None

    @cached_property
    def shortfalls(self) -> list[Shortfall]:
        return [
            Shortfall(
                method, rows.reason.isna().sum(), len(rows), rows.reason.value_counts().to_dict()
            )
            for method, rows in self.rows("positive_control").groupby("analysis", sort=False)
            if rows.reason.notna().any()
        ]

    @cached_property
    def weak_controls(self) -> pd.DataFrame:
        """The pairs without power, or without all their positive controls in some method."""
        made = self.rows("positive_control")
        lacking = made[made.reason.notna()].groupby("parent_id").analysis.nunique()
        pairs = self.pairs.assign(lacking=self.pairs.question_id.map(lacking).fillna(0))
        return pairs[~pairs.powered | (pairs.lacking > 0)]


def metric_plot(
    dots: pd.DataFrame,
    methods: tuple[tuple[str, str], ...],
    strata: tuple[str, ...],
    metric: str,
    name: str,
) -> Figure:
    """`methods` are names with their designs. Too many strata to tell apart all look alike."""
    named = len(strata) <= len(MARKERS)
    looks = list(zip(cycle(COLOURS), MARKERS) if named else [(BLUE, "o")] * len(strata))
    top = 0.45 + 0.2 * -(-len(strata) // LEGEND_COLUMNS) * named
    names = [wrapped(method, 26) or [""] for method, _ in methods]
    inches = ROW_INCHES + LINE * (max(map(len, names)) - 1)
    figure = canvas(WIDE, top + 0.55 + inches * max(len(methods), 3), left=2.05, top=top)
    panels = figure.subplots(1, 2, sharex=True, gridspec_kw={"wspace": 0.1})
    row = dots.analysis.map({method: number for number, (method, _) in enumerate(methods)})
    # Strata sit a little apart, so that equal values do not hide each other.
    nudges = np.linspace(-0.25, 0.25, len(strata)) * (len(strata) > 1)
    for axes, calibrated in zip(panels, (False, True), strict=True):
        stage = "calibrated" if calibrated else "uncalibrated"
        for stratum, (colour, marker), nudge in zip(strata, looks, nudges, strict=False):
            own = (dots.stratum == stratum) & (dots.calibrated == calibrated)
            style = {"color": colour, "markersize": 4.5, "markeredgewidth": 0, "alpha": 0.85}
            axes.plot(dots.value[own], row[own] + nudge, marker, **style)
            texts = (
                f"{method}, {stratum}: {name} {_value(metric, value)}, {stage}"
                for method, value in zip(dots.analysis[own], dots.value[own], strict=True)
            )
            name_points(axes, dots.value[own], row[own] + nudge, texts, dots.analysis[own])
        axes.set_title("After calibration" if calibrated else "Uncalibrated", fontsize=10)
        axes.set_xlabel(name)
        _rule_rows(axes, [design for _, design in methods])
        _scale(axes, metric, dots.value)
    for place, lines in enumerate(names):
        write_lines(panels[0], -0.02, place, [(line, {}) for line in lines])
    if named:
        keys = [(mark(*look), s) for look, s in zip(looks, strata, strict=False)]
        legend(figure, keys, LEGEND_COLUMNS)
    return figure


def _value(metric: str, value: float) -> str:
    return number(value) if metric in (*LOGARITHMIC, "auc") else percent(value)


def _rule_rows(axes: Axes, designs: list[str]) -> None:
    across = axes.get_yaxis_transform()
    axes.hlines(range(0, len(designs), 2), 0, 1, "#f3f5f7", lw=15, transform=across, zorder=0)
    changes = [n + 0.5 for n, (one, other) in enumerate(pairwise(designs)) if one != other]
    axes.hlines(changes, 0, 1, GREY, lw=0.5, transform=across)
    axes.set(yticks=[], ylim=(len(designs) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _scale(axes: Axes, metric: str, values: pd.Series) -> None:
    if metric in NOMINAL:
        axes.axvline(NOMINAL[metric], color=INK, linestyle="--", linewidth=1)
    if metric not in LOGARITHMIC:
        axes.set_xlim(-0.03, 1.03)
        if metric != "auc":
            axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    elif (values > 0).any():
        low, high = values[values > 0].min() / 1.6, values.max() * 1.6
        axes.set(xlim=(low, high), xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
