"""Measuring an analysis's bias on one set of controls, and allowing for it."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from ohdsi_lite.calibration.scoring import level_rows, metric_rows
from ohdsi_lite.core import Diagnostic, Flags, Floats, LikelihoodProfile, remembered
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.results.rows import empty_arms
from ohdsi_lite.stats.calibration import Calibration, Form, Method, cross_validate, fit_calibration
from ohdsi_lite.stats.calibration.controls import is_usable, numbers
from ohdsi_lite.stats.metrics import wald_p
from ohdsi_lite.store.tables import ArrayRows, ArrowTables, Record, Rows, TableBuilder, frame_of

PLOTTED_ERRORS = 1.5 * np.linspace(0, 1, 31) ** 2  # closer where the bounds curve
CLEAR_BREACH = 1.25  # times the limit; at the default limit, a bias with an SD of 0.39
Remember = Callable[[Any, Callable[[], ArrowTables]], ArrowTables]
# They tell how biased an analysis is, and hold nothing of a question.
SCORE_TABLES = ("calibration", "calibration_bound", "calibration_level", "metric", "imputed_metric")
_FIGURES = ["true_rr", "log_rr", "se_log_rr", "ci_95_lb", "ci_95_ub", "p"]
_LABELS = ["family", "cluster", "reason", "left_out"]


class _Ease(NamedTuple):
    ease: float
    largest_ease: float
    n_negative: int
    n_unrelated: int


@dataclass(frozen=True)
class _Controls:
    """All that an assessment reads, so that a cache can keep it and a worker can make it."""

    columns: dict[str, NDArray[Any]]
    method: Method
    form: Form
    profiles: LikelihoodProfile | None

    @property
    def cache_key(self) -> str:
        columns = [
            each.tolist() if each.dtype == object else each for each in self.columns.values()
        ]
        return digest(columns, self.method, self.form, self.profiles)

    @remembered
    def _frame(self) -> pd.DataFrame:
        read = {name: self.columns[name] for name in ("log_rr", "se_log_rr", "family", "cluster")}
        return pd.DataFrame(read | {"true_log_rr": np.log(self.columns["true_rr"])})

    @remembered
    def _fit_on(self) -> Flags:
        return pd.isna(self.columns["left_out"]) & ~self.columns["imputed"]

    @remembered
    def fitted(self) -> Calibration | str:
        """Or why there is no calibration."""
        rows, profiles = self._frame[self._fit_on], _kept(self.profiles, self._fit_on)
        try:
            return fit_calibration(rows, method=self.method, form=self.form, profiles=profiles)
        except NotEstimableError as reason:
            return str(reason)

    def assessed(self) -> ArrowTables:
        """The `SCORE_TABLES`, further columns for the `rows`, and what `ease` is judged by."""
        options: dict[str, Any] = {"method": self.method, "form": self.form}
        unseen = cross_validate(self._frame, fit_on=self._fit_on, profiles=self.profiles, **options)
        figures, real = _as_ratios(unseen), ~self.columns["imputed"]
        rows = pd.DataFrame({name: self.columns[name] for name in _FIGURES} | figures)
        tables = TableBuilder()
        tables.add(
            {
                "calibration": [self._summary()],
                "metric": metric_rows(rows[real]),
                "imputed_metric": metric_rows(rows[~real]),
                "calibration_level": level_rows(rows[real], unseen.cal_p_at_truth.to_numpy()[real]),
            }
        )
        if not isinstance(fitted := self.fitted, str):
            ease = {name: getattr(fitted, name) for name in _Ease._fields}
            tables.add({"calibration_bound": _bounds(fitted), "ease": [ease]})
        return tables.as_arrow() | {"rows": pa.table(self._uses() | figures)}

    def _uses(self) -> dict[str, NDArray[Any]]:
        columns, no_trend = self.columns, False
        used = self._fit_on & is_usable(columns["log_rr"], columns["se_log_rr"])
        outlier, why = np.zeros(used.size, bool), np.full(used.size, None, object)
        if not isinstance(fitted := self.fitted, str):
            positions, no_trend = np.flatnonzero(self._fit_on), not fitted.slopes_fitted
            used[np.delete(positions, list(fitted.dropped))] = True
            outlier[positions[list(fitted.checks.outliers)]] = True
        why[no_trend & (columns["true_rr"] != 1)] = "Too few positive controls to fit a trend."
        why[~used] = "It has no usable standard error."
        for reasons in (columns["left_out"], columns["reason"]):
            why = np.where(~used & pd.notna(reasons), reasons, why)
        return {"used_for_calibration": used, "left_out": why, "outlier": outlier}

    def _summary(self) -> Record:
        about: Record = {"method": self.method, "form": self.form}
        if isinstance(fitted := self.fitted, str):
            return about | {"reason": fitted}
        row = about | asdict(fitted.error_model)
        for name, (lower, _, upper) in fitted.credible_null().items():
            column = name if name == "ease" else f"null_{name}"
            row |= {f"{column}_lb": float(lower), f"{column}_ub": float(upper)}
        return row | {
            "n_negative": fitted.n_negative,
            "n_by_profile": fitted.n_by_profile,
            "n_positive": fitted.n_positive if fitted.slopes_fitted else 0,
            "largest_true_rr": round(float(np.exp(fitted.largest_true_log_rr)), 9),
            "null_mean": fitted.null.mean,
            "null_sd": fitted.null.sd,
            "ease": fitted.ease,
            "non_normality": fitted.checks.non_normality,
            "not_normal": fitted.checks.not_normal,
        }


class Assessment:
    """Controls that share a null with each other and with no others.

    `controls` and `imputed` hold the given rows, each calibrated by a fit without its relatives.
    """

    def __init__(
        self,
        rows: pd.DataFrame,
        method: Method,
        form: Form,
        profiles: LikelihoodProfile | None = None,
        remember: Remember | None = None,
    ) -> None:
        """`rows` have the estimate table's columns, `family`, `imputed`, and `left_out` with any
        reason not to fit on them. `cluster` may be absent."""
        imputed, absent = rows.imputed.to_numpy(bool), np.full(len(rows), None)
        columns = {name: numbers(rows[name]) for name in _FIGURES} | {"imputed": imputed}
        for name in _LABELS:
            columns[name] = rows[name].to_numpy(object, na_value=None) if name in rows else absent
        self._given = given = _Controls(columns, method, form, profiles)
        self._found = remember(given, given.assessed) if remember else given.assessed()
        more = frame_of(self._found["rows"])
        own = rows.drop(columns=["family", "imputed", *more], errors="ignore")
        rows = pd.concat([own, more.set_axis(own.index)], axis="columns")
        self.controls, self.imputed = rows[~imputed], rows[imputed]

    @property
    def calibration(self) -> Calibration | None:
        return None if isinstance(fitted := self._given.fitted, str) else fitted

    @property
    def reason(self) -> str | None:
        """Why there is no calibration."""
        return self.summary().get("reason")

    def calibrated(self, estimates: pd.DataFrame) -> pd.DataFrame:
        """By the fit to all controls. Only estimates of unknown truth get a credible p."""
        if estimates.empty:
            return estimates
        fitted, arms = self.calibration, empty_arms(estimates)
        if arms:
            exact = [arms[i].p if i in arms else np.nan for i in range(len(estimates))]
            estimates = estimates.assign(
                p=np.where(estimates.p.isna(), exact, numbers(estimates.p))
            )
        if fitted is None:
            return estimates
        log_rr, se = estimates.log_rr.to_numpy(float), estimates.se_log_rr.to_numpy(float)
        credible = fitted.credible_p(np.where(estimates.true_rr.isna(), log_rr, np.nan), se)
        calibrated = fitted.apply(log_rr, se).join(fitted.one_sided(log_rr, se))
        for position, arm in arms.items():
            calibrated.loc[position] = pd.Series(fitted.with_empty_arm(arm))
        return estimates.assign(
            **_as_ratios(calibrated),
            cal_p_lb=credible.cal_p_lb.to_numpy(),
            cal_p_ub=credible.cal_p_ub.to_numpy(),
        )

    def diagnostic(self, limit: float) -> Diagnostic:
        if "ease" not in self._found:
            return Diagnostic.not_evaluated("ease", limit, str(self.reason))
        return ease_diagnostic(_Ease(**self._found["ease"].to_pylist()[0]), limit)

    def summary(self) -> Record:
        """A row of the calibration table."""
        [row] = self._found["calibration"].to_pylist()
        return {name: math.nan if value is None else value for name, value in row.items()}

    def tables(self) -> dict[str, Rows]:
        return {name: self._found[name] for name in SCORE_TABLES if name in self._found}


def _bounds(fitted: Calibration) -> ArrayRows:
    bounds: dict[str, Floats] = {"se_log_rr": PLOTTED_ERRORS}
    for side, bound, credible in zip(
        ("lower", "upper"),
        fitted.significance_bounds(PLOTTED_ERRORS),
        fitted.credible_bounds(PLOTTED_ERRORS),
        strict=True,
    ):
        bounds |= {side: bound, f"{side}_lb": credible[:, 0], f"{side}_ub": credible[:, 2]}
    return ArrayRows(bounds)


def ease_diagnostic(fitted: Calibration | _Ease, limit: float) -> Diagnostic:
    """It is a pass only if the controls rule out a clear breach of the limit."""
    ease, largest, unrelated = fitted.ease, fitted.largest_ease, fitted.n_unrelated
    groups = f" in {unrelated} unrelated groups" if 1 < unrelated < fitted.n_negative else ""
    detail = (
        f"Going by {fitted.n_negative} negative controls{groups}, systematic error moves an "
        f"estimate by {ease:.2f} on the log scale, on average."
    )
    ruled_out = largest < CLEAR_BREACH * limit
    if ease < limit and not ruled_out:
        detail += f" They cannot rule out that it is {largest:.2f}."
    if unrelated == 1:
        detail += " They are all related, so other outcomes may have another bias."
    conclusive = ruled_out and unrelated > 1
    return Diagnostic.judged("ease", ease, limit, ease < limit, detail, conclusive=conclusive)


def impute(parents: pd.DataFrame, true_rr: Floats) -> pd.DataFrame:
    """Positive controls as their parents' estimates times `true_rr`, with the same error.

    They suppose that bias does not change with the effect, and so cannot show that it does.
    """
    log_rr, se = parents.log_rr.to_numpy() + np.log(true_rr), parents.se_log_rr.to_numpy()
    ratios = {name: parents[name].to_numpy() * true_rr for name in ("rr", "ci_95_lb", "ci_95_ub")}
    rows = parents.assign(
        true_rr=true_rr, log_rr=log_rr, p=wald_p(log_rr, se), imputed=True, **ratios
    )
    return rows[is_usable(log_rr, se)]


def _kept(profiles: LikelihoodProfile | None, keep: Flags) -> LikelihoodProfile | None:
    if profiles is None:
        return None
    return LikelihoodProfile(profiles.log_rr, profiles.log_likelihood[keep], profiles.slope[keep])


def _as_ratios(calibrated: pd.DataFrame) -> dict[str, Floats]:
    columns = {name: calibrated[name].to_numpy() for name in calibrated}
    as_they_are = ("cal_log_rr", "cal_se_log_rr", "cal_p", "cal_p_upper", "cal_p_lower")
    with np.errstate(over="ignore"):
        return {name: columns[name] for name in as_they_are} | {
            "cal_rr": np.exp(columns["cal_log_rr"]),
            "cal_ci_95_lb": np.exp(columns["cal_log_lb"]),
            "cal_ci_95_ub": np.exp(columns["cal_log_ub"]),
        }
