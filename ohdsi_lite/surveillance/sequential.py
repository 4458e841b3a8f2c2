"""Sequential tests of counts from any tool."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.settings import validated
from ohdsi_lite.io.table import Source, fingerprint
from ohdsi_lite.report.blocks import Block, Reported
from ohdsi_lite.report.formats import counted
from ohdsi_lite.stats.calibration import Method
from ohdsi_lite.stats.calibration.fit import MIN_CONTROLS
from ohdsi_lite.store.tables import Record
from ohdsi_lite.surveillance.counts import calibration_of, likeliest_null, read_counts
from ohdsi_lite.surveillance.maxsprt import NO_BIAS, TIE, BiasMixture, Schedule
from ohdsi_lite.surveillance.settings import MAX_PLANNED_LOOKS, SignalRule
from ohdsi_lite.surveillance.spending import CaseCounts, bias_of, null_columns, take_look
from ohdsi_lite.surveillance.view import SurveillanceView

if TYPE_CHECKING:
    from ohdsi_lite.report.page import Page

_ML = (
    "We tested for a raised risk by the maximised sequential probability ratio test, with a "
    "one-sided alpha of {alpha:g}. As in EmpiricalCalibration, each look took the critical value "
    "of the finished schedule, under the maximum-likelihood null of that look, taken as known."
)


class SequentialTest(Reported):
    """The looks at a table of counts.

    Attributes:
        looks: A row for each outcome and look, with its statistic, critical values and signals.
        scores: The share of controls that signalled, and how soon, by their true ratio.
        warnings: What a reader should know.

    Example:
        >>> sequential("counts.csv", z=2, looks=6).looks.query("cal_signal")
    """

    def __init__(
        self, looks: pd.DataFrame, planned: int, alpha: float, methods: str, warnings: list[str]
    ) -> None:
        self.looks, self.warnings, self._methods = looks, warnings, methods
        named = looks.assign(analysis="", control_set="", question_id=looks.outcome)
        self._view = SurveillanceView(named.assign(name=looks.outcome), planned, alpha)
        self.scores = self._view.scores.drop(columns=["analysis", "control_set"])

    def answer(self) -> list[Block]:
        return list(self._view.blocks())

    def _blocks(self) -> list[Block]:
        return [*self.answer(), *self.warnings]

    def _page(self) -> "Page":
        from ohdsi_lite.report.page import Page

        counts = self.looks[["outcome", "look", "exposed_events", "expected_events"]]
        return Page(
            "sequential.html",
            watch=self._view,
            notices=self.warnings,
            paragraph=self._methods,
            fingerprint=fingerprint([counts[name] for name in counts]),
        )


def sequential(
    counts: Source,
    *,
    z: float | None = None,
    looks: int | None = None,
    alpha: float = 0.05,
    minimum_events: int = 1,
    expected_events: float | None = None,
    per_look: bool = False,
    method: Method = "integrated",
) -> SequentialTest:
    """Test counts for a raised risk at each look, calibrated on the negative controls among them.

    Args:
        counts: A DataFrame or file with `look`, and `observed` and `expected`, or `exposed_cases`
            and `cases`. It may have `outcome`, `z`, and `negative_control` or `true_rr`.
        z: The unexposed people or days for each exposed one, unless it is a column.
        looks: How many looks are planned. By default the last in `counts` is the final one.
        alpha: The chance of a false signal at any look.
        minimum_events: The fewest exposed events that can signal.
        expected_events: The exposed events of an outcome of interest that are expected by the final
            look if there is no effect. By default, events keep their pace.
        per_look: Whether each row counts only what its look adds.
        method: "integrated" allows for the null's uncertainty, and never changes an earlier look.
            "ml" is EmpiricalCalibration's procedure for a finished series.

    Returns:
        The looks, and the scores of the controls.

    Example:
        >>> sequential("counts.csv", z=2, looks=6).write_report("looks.html")
    """
    faults: list[str] = []
    given = {"alpha": alpha, "minimum_events": minimum_events, "expected_events": expected_events}
    if (rule := validated(SignalRule, given, "", faults)) is None:
        raise InputError(faults)
    if method not in ("integrated", "ml"):
        raise InputError(f'method must be "integrated" or "ml", not {method!r}.')
    rows = read_counts(counts, z, per_look=per_look)
    last = int(rows.look.max())
    if looks is not None and looks not in range(last, MAX_PLANNED_LOOKS + 1):
        raise InputError(
            f"--looks must be from {last}, the last look in the counts, to {MAX_PLANNED_LOOKS}. "
            "A surveillance ends with its plan, since all its alpha is then spent."
        )
    planned, warnings = int(looks or last), []
    if method == "ml":
        if planned > last or expected_events or (rows.groupby("outcome").share.nunique() > 1).any():
            raise InputError(
                "--method ml is for a finished series with one z for each outcome, and takes no "
                "--expected-events. Leave it out."
            )
        found, methods = _as_finished(rows, rule), _ML.format(alpha=alpha)
    else:
        found, methods = _look_by_look(rows, planned, rule), rule.describe(planned)
    table = pd.DataFrame(found).sort_values(["outcome", "look"], ignore_index=True)
    if looks is None:
        warnings.append(
            f"Look {last} is taken as the final one. If more will follow, give their planned "
            "number with --looks from the first look on, or false signals will exceed alpha."
        )
    if not table.n_negative.any():
        warnings.append(
            f"Nothing is calibrated: that needs {MIN_CONTROLS} negative controls with an estimate, "
            f"and the counts have {counted(rows.outcome[rows.true_rr == 1].nunique(), 'control')} "
            "with or without one. Bias can raise false signals far above alpha."
        )
    return SequentialTest(table, planned, alpha, methods, warnings)


def _by_look(rows: pd.DataFrame) -> Iterator[tuple[list[Any], pd.DataFrame]]:
    """Each look's rows, and the latest counts of the negative controls by then."""
    for look, now in rows.groupby("look"):
        known = rows[(rows.true_rr == 1) & (rows.look <= look) & (rows["size"] > 0)]
        yield list(now.itertuples()), known.drop_duplicates("outcome", keep="last")


def _counts(controls: pd.DataFrame) -> Any:
    return controls[["exposed", "size", "share"]].to_numpy(float).T


def _look_by_look(rows: pd.DataFrame, planned: int, rule: SignalRule) -> Iterator[Record]:
    series: dict[str, list[Record]] = defaultdict(list)
    for now, controls in _by_look(rows):
        fitted = calibration_of(*_counts(controls))
        used = np.delete(controls.outcome.to_numpy(), list(fitted.dropped) if fitted else [])
        for row in now:
            own = rule if math.isnan(row.true_rr) else rule.for_controls()
            counts = CaseCounts.of(row.exposed, row.size, row.share)
            bias = bias_of(fitted, used == row.outcome)
            look = take_look(counts, series[row.outcome], (row.look, planned), own, bias)
            series[row.outcome].append(look)
            yield {"outcome": row.outcome, "true_rr": row.true_rr} | look | null_columns(fitted)


def _as_finished(rows: pd.DataFrame, rule: SignalRule) -> Iterator[Record]:
    sizes = {name: own.to_numpy(float) for name, own in rows.groupby("outcome")["size"]}
    signalled: dict[tuple[str, str], bool] = defaultdict(bool)
    for now, controls in _by_look(rows):
        null = likeliest_null(*_counts(controls)) if len(controls) >= MIN_CONTROLS else None
        bias = null and BiasMixture.normal(null.mean, null.sd)
        about = null_columns(None)
        if null:
            about = {"null_mean": null.mean, "null_sd": null.sd, "n_negative": len(controls)}
        for row in now:
            counts = CaseCounts.of(row.exposed, row.size, row.share)
            look = {"outcome": row.outcome, "true_rr": row.true_rr} | counts.columns(row.look)
            for prefix, its_bias in (("", NO_BIAS), ("cal_", bias)):
                value = math.nan
                if its_bias:
                    schedule = Schedule(
                        sizes[row.outcome], row.share, its_bias, rule.minimum_events
                    )
                    value = schedule.critical_value(rule.alpha)
                above = counts.llr > value + TIE and row.exposed >= rule.minimum_events
                signalled[prefix, row.outcome] |= bool(above)
                look[prefix + "critical_value"], look[prefix + "alpha_spent"] = value, math.nan
                look[prefix + "signal"] = signalled[prefix, row.outcome]
            yield look | about
