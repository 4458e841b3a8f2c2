"""Measuring an analysis's bias on one set of controls, and allowing for it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.scoring import level_rows, metric_rows
from ohdsi_lite.core import Diagnostic, Flags, Floats, LikelihoodProfile
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.results.rows import empty_arms
from ohdsi_lite.stats.calibration import Calibration, Form, Method, cross_validate, fit_calibration
from ohdsi_lite.stats.calibration.controls import is_usable, numbers
from ohdsi_lite.stats.metrics import wald_p
from ohdsi_lite.store.tables import Record, Rows, Tables

PLOTTED_ERRORS = 1.5 * np.linspace(0, 1, 31) ** 2  # closer where the bounds curve
CLEAR_BREACH = 1.25  # times the limit; at the default limit, a bias with an SD of 0.39
Remember = Callable[[Any, Callable[[], Tables]], Tables]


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
        self._about: Record = {"method": method, "form": form}
        controls = rows[["log_rr", "se_log_rr", "family"]].assign(true_log_rr=np.log(rows.true_rr))
        controls["cluster"] = rows.cluster.to_numpy() if "cluster" in rows else None
        imputed = rows.imputed.to_numpy(bool)
        fit_on = rows.left_out.isna().to_numpy() & ~imputed
        used = fit_on & is_usable(controls.log_rr.to_numpy(), controls.se_log_rr.to_numpy())
        outlier = np.zeros(len(rows), bool)
        self.calibration: Calibration | None = None
        self.reason: str | None = None
        try:
            self.calibration = fitted = fit_calibration(
                controls[fit_on], method=method, form=form, profiles=_kept(profiles, fit_on)
            )
        except NotEstimableError as reason:
            self.reason = str(reason)
        else:
            positions = np.flatnonzero(fit_on)
            used[np.delete(positions, list(fitted.dropped))] = True
            outlier[positions[list(fitted.checks.outliers)]] = True

        options: dict[str, Any] = self._about | {"fit_on": fit_on, "profiles": profiles}
        unseen = (remember or (lambda _, compute: compute()))(
            (controls.to_dict("list"), options),
            lambda: {"rows": cross_validate(controls, **options)},
        )["rows"]
        rows = rows.drop(columns=["family", "imputed"]).assign(
            used_for_calibration=used,
            left_out=self._why_left_out(rows, used),
            outlier=outlier,
            **_as_ratios(unseen),
        )
        self.controls, self.imputed = rows[~imputed], rows[imputed]
        self._p_at_truth = unseen.cal_p_at_truth.to_numpy()[~imputed]

    def _why_left_out(self, rows: pd.DataFrame, used: Flags) -> list[str | None]:
        no_trend = self.calibration is not None and not self.calibration.slopes_fitted
        why: list[str | None] = []
        for is_used, true_rr, *reasons in zip(
            used, rows.true_rr, rows.reason, rows.left_out, strict=True
        ):
            if not is_used:
                why.append(next(filter(pd.notna, reasons), "It has no usable standard error."))
            elif no_trend and true_rr != 1:
                why.append("Too few positive controls to fit a trend.")
            else:
                why.append(None)
        return why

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
        if (fitted := self.calibration) is None:
            return Diagnostic.not_evaluated("ease", limit, str(self.reason))
        return ease_diagnostic(fitted, limit)

    def summary(self) -> Record:
        """A row of the calibration table."""
        fitted = self.calibration
        if fitted is None:
            return self._about | {"reason": self.reason}
        row = self._about | asdict(fitted.error_model)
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

    def tables(self) -> dict[str, Rows]:
        tables: dict[str, Rows] = {
            "calibration": [self.summary()],
            "metric": metric_rows(self.controls),
            "imputed_metric": metric_rows(self.imputed),
            "calibration_level": level_rows(self.controls, self._p_at_truth),
        }
        if self.calibration is None:
            return tables
        bounds: dict[str, Floats] = {"se_log_rr": PLOTTED_ERRORS}
        for side, bound, credible in zip(
            ("lower", "upper"),
            self.calibration.significance_bounds(PLOTTED_ERRORS),
            self.calibration.credible_bounds(PLOTTED_ERRORS),
            strict=True,
        ):
            bounds |= {side: bound, f"{side}_lb": credible[:, 0], f"{side}_ub": credible[:, 2]}
        return tables | {"calibration_bound": pd.DataFrame(bounds)}


def ease_diagnostic(fitted: Calibration, limit: float) -> Diagnostic:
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
