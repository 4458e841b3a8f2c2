"""What each site may add to a pool."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Check, Status, Verdict
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.network.bundles import Bundle
from ohdsi_lite.network.hades import reading as hades_reading
from ohdsi_lite.results.schema import Discloses, metadata
from ohdsi_lite.results.schema.network import Role
from ohdsi_lite.results.verdict import unsound
from ohdsi_lite.stats.calibration import fit_calibration
from ohdsi_lite.stats.meta import Curve, Evidence
from ohdsi_lite.store.tables import Tables

KEY = ["analysis", "question_id"]
Key = tuple[str, str]

_LACKS_POWER = "It may lack power, so it joins a pool and has no estimate of its own."


class Member:
    def __init__(self, bundle: Bundle) -> None:
        self.name, self._tables = bundle.site, bundle.tables
        self._from_hades = bundle.manifest["format"] == hades_reading.FORMAT
        self.rows: dict[Key, Any] = {
            (row.analysis, row.question_id): row for row in self._tables["estimate"].itertuples()
        }
        profiles = self._tables["likelihood_profile"]
        self._points = profiles[["log_rr", "log_likelihood", "slope"]].to_numpy(float)
        self._positions = profiles.groupby(KEY).indices
        self._evidence: dict[Key, Evidence] = {}

    def role(self, question: Key) -> Role:
        """It follows from the diagnostics, and never from the site's estimate."""
        if question not in self.rows:
            return Role.ABSENT
        row = self.rows[question]
        if row.verdict not in (Verdict.OPEN, Verdict.POOL_ONLY) or self._is_unsound(row):
            return Role.OVERRIDDEN if row.overridden is True else Role.FAILS
        if self.evidence(question).informative:
            return Role.JOINS if row.verdict == Verdict.OPEN else Role.PROFILE_ONLY
        unblinded = self._from_hades or self._tables["unblinding"].in_force.eq(True).any()
        return Role.WAITING if row.status == Status.BLINDED and not unblinded else Role.NO_EVENTS

    def offers(self, control: Key) -> bool:
        """A control that the site left out stays out, unless all that it lacks is an estimate."""
        if control not in self.rows:
            return False
        row, evidence = self.rows[control], self.evidence(control)
        if row.used_for_calibration is True:
            return evidence.informative
        return not evidence.estimated and evidence.informative and not self._is_unsound(row)

    def evidence(self, key: Key) -> Evidence:
        if key not in self._evidence:
            row, points = self.rows[key], self._points[self._positions.get(key, [])]
            curve = Curve.through(*points.T)
            if row.verdict == Verdict.POOL_ONLY:
                found = Evidence(curve=curve)
            else:
                # A profile that ends before its peak says less than the estimate does.
                grid = points[:, 0]
                cut_short = curve and (row.log_rr < grid.min() or row.log_rr > grid.max())
                found = Evidence(row.log_rr, row.se_log_rr, None if cut_short else curve)
            self._evidence[key] = found
        return self._evidence[key]

    def calibrated(self, question: Key) -> Evidence:
        """By the site's own controls. It is not informative if they give no error model."""
        row, plain = self.rows[question], self.evidence(question)
        if not (plain.needs_profile and plain.curve):
            return Evidence(row.cal_log_rr, row.cal_se_log_rr)
        bias = self._biases.get((row.analysis, row.control_set))
        return Evidence(curve=plain.curve.without_bias(*bias)) if bias else Evidence()

    def shown(self) -> Tables:
        """Its tables, without what would give the estimate of a question that lacks power."""
        estimates, profiles = self._tables["estimate"].copy(), self._tables["likelihood_profile"]
        hidden = estimates.verdict == Verdict.POOL_ONLY
        for column in metadata.tables["estimate"].columns:
            if column.info["discloses"] is Discloses.EFFECT:
                estimates[column.name] = estimates[column.name].mask(hidden)
        estimates.loc[hidden, ["status", "reason"]] = [Status.BLINDED.value, _LACKS_POWER]
        estimates.loc[hidden, "overridden"] = False
        blinded = estimates[estimates.status == Status.BLINDED].set_index(KEY).index
        kept = profiles[~profiles.set_index(KEY).index.isin(blinded)]
        return self._tables | {"estimate": estimates, "likelihood_profile": kept}

    def _is_unsound(self, row: Any) -> bool:
        unmet = self._unmet.get((row.analysis, row.question_id), set())
        unmet = unmet | self._unmet.get((row.analysis, row.exposure_id), set())
        if self._from_hades and not np.isnan(row.true_rr):
            return Check.FAIL in unmet  # HADES does not evaluate the balance of controls
        return bool(unmet)

    @cached_property
    def _unmet(self) -> dict[Key, set[str]]:
        """Statuses, by question or, for what all outcomes share, by exposure."""
        rows = self._tables["diagnostic"]
        rows, unmet = rows[unsound(rows)], dict[Key, set[str]]()
        for row in rows.itertuples():
            key = row.analysis, row.question_id or row.exposure_id
            unmet.setdefault(key, set()).add(row.status)
        return unmet

    @cached_property
    def _biases(self) -> dict[Key, tuple[float, float, float]]:
        """The mean of the bias, the slope and the SD, by analysis and set of controls.

        The SD is that of the 95% limits for an exact estimate, which allow for few controls.
        """
        if self._from_hades:
            return _fitted_biases(self._tables["estimate"])
        bounds = self._tables["calibration_bound"]
        models = self._tables["calibration"].merge(
            bounds[bounds.se_log_rr == 0], on=["analysis", "control_set"]
        )
        models["sd"] = (models.upper - models.lower) / (2 * Z_95)
        return {
            (row.analysis, row.control_set): (row.mean_intercept, row.mean_slope, row.sd)
            for row in models.itertuples()
            if row.mean_slope > 0 and np.isfinite(row.mean_intercept + row.mean_slope + row.sd)
        }


def _fitted_biases(estimates: pd.DataFrame) -> dict[Key, tuple[float, float, float]]:
    negatives = estimates[estimates.used_for_calibration.eq(True) & (estimates.true_rr == 1)]
    biases = {}
    for key, rows in negatives.groupby(["analysis", "control_set"]):
        try:
            fitted = fit_calibration(rows.assign(true_log_rr=0.0, family=None))
        except NotEstimableError:
            continue
        [lower], [upper] = fitted.significance_bounds(0.0)
        biases[key] = fitted.null.mean, 1.0, (upper - lower) / (2 * Z_95)
    return biases
