"""How alike the adjusted arms are: to each other, and to the people who entered."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.covariates.catalogue import MISSING
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.core import ARM_NAMES, Check, Diagnostic, Flags, Floats, Integers
from ohdsi_lite.designs.cohort_method.propensity import Adjusted
from ohdsi_lite.designs.cohort_method.settings import CovariateList
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.stats.power import effective_size
from ohdsi_lite.stats.propensity import Balance, balance, compare, weighted_sums
from ohdsi_lite.store.tables import Record

ONE_SIDED_Z = 1.645
MOST_CHANGED = 10
_NAMES = ["covariate_id", "covariate_name"]


@dataclass(frozen=True)
class CovariateBalance:
    """`covariates` and `treated` are those of the whole population."""

    covariates: Covariates
    treated: Flags
    adjusted: Adjusted

    def balance(self) -> Balance:
        return balance(
            self.covariates.matrix, self.treated, self.weights(), self.covariates.missing
        )

    def weights(self) -> Floats:
        return self._for_everyone(self.adjusted.balancing_weights())

    def balance_table(self, person: Integers, judged: Covariates) -> pd.DataFrame:
        known = self.covariates.reference
        matrix, missing = self.covariates.matrix, self.covariates.missing
        before = balance(matrix, self.treated, np.ones(self.treated.size), missing)
        columns = {
            f"{measure}_{when}": getattr(compared, measure)
            for when, compared in (("before", before), ("after", self.balance()))
            for measure in ("target_mean", "comparator_mean", "sdm")
        }
        for when, rows in (("before", np.arange(person.size)), ("after", self.adjusted.rows)):
            chosen = np.zeros((person.size, 2))
            for place, entries in enumerate(self._first_entries(person, rows).values()):
                chosen[entries, place] = 1
            for arm, having in zip(ARM_NAMES, weighted_sums(matrix, chosen)[0, :, 0], strict=True):
                columns[f"{arm}_having_{when}"] = np.where(known.is_binary, having, np.nan)
        return known[[*_NAMES, "is_binary"]].assign(
            covariate_analysis_id=known.analysis_id,
            is_judged=known.covariate_id.isin(judged.reference.covariate_id),
            **columns,
        )

    def arm_sizes(self, person: Integers, scored: Integers) -> Record:
        stages = {"before": np.arange(person.size), "scored": scored, "after": self.adjusted.rows}
        sizes = {
            f"{arm}_people_{when}": entries.size
            for when, rows in stages.items()
            for arm, entries in self._first_entries(person, rows).items()
        }
        plain = 1 / sizes["target_people_after"] + 1 / sizes["comparator_people_after"]
        weights, treated = self.adjusted.balancing_weights(), self.adjusted.treated
        weighted = sum(1 / effective_size(weights[arm]) for arm in (treated, ~treated))
        return sizes | {"design_effect": weighted / plain}

    def _first_entries(self, person: Integers, rows: Integers) -> dict[str, Integers]:
        """Both `person` and `rows` are sorted."""
        arms = {"target": rows[self.treated[rows]], "comparator": rows[~self.treated[rows]]}
        return {arm: own[np.diff(person[own], prepend=-1) != 0] for arm, own in arms.items()}

    def generalizability(self, *, of_target: bool) -> pd.DataFrame:
        """The covariates in which the people compared differ most from those who entered."""
        entered = self.treated if of_target else np.ones_like(self.treated)
        weights = self.adjusted.weights
        compared = self._for_everyone(1.0 if weights is None else weights)
        matrix, missing = self.covariates.matrix, self.covariates.missing
        change = compare(matrix, compared * entered, entered.astype(np.float64), missing)
        table = self.covariates.reference[_NAMES].assign(
            population="target" if of_target else "both arms",
            mean_before=change.comparator_mean,
            mean_after=change.target_mean,
            sdm=np.where(np.isnan(change.sdm), 0, change.sdm),
        )
        # The two sexes change by as much, and rounding must not decide their order.
        order = np.argsort(-table.sdm.abs().round(12).to_numpy(), kind="stable")
        return table.iloc[order[:MOST_CHANGED]]

    def _for_everyone(self, weights: Floats | float) -> Floats:
        everyone = np.zeros(self.treated.size)
        everyone[self.adjusted.rows] = weights
        return everyone


def listed_covariates(covariates: Covariates, listed: CovariateList | None) -> Covariates:
    if listed is None:
        return covariates
    known = covariates.reference
    return covariates.of_columns(
        known.analysis_id.isin(listed.analyses) | known.covariate_id.isin(listed.ids)
    )


def balance_diagnostic(
    name: str, after: Balance, names: pd.Series, limits: DiagnosticThresholds
) -> Diagnostic:
    size = np.fmax(np.abs(after.sdm), 0)
    if not size.size:
        return Diagnostic.not_evaluated(name, limits.max_sdm, "There is no covariate.")
    large, plain = size >= limits.max_sdm, limits.balance_rule == "plain"
    failing = large
    if large.any() and limits.balance_rule == "beyond_chance":
        failing = large & after.beyond_chance(limits.balance_alpha)
    elif large.any() and not plain:
        failing = large & after.beyond_limit(limits.max_sdm, limits.balance_alpha)
    # No correction for their number: to pass, every covariate must be shown to be close.
    possible = np.max(
        size + ONE_SIDED_Z * after.se * np.where(np.isnan(after.thinning), 1, after.thinning)
    )
    conclusive = not large.any() and float(possible) < 2 * limits.max_sdm
    compared = size.size - np.count_nonzero(np.isnan(after.thinning))
    differ = f"of {compared:,} covariates differ by {limits.max_sdm:g} or more"
    if failing.any():
        worst = names.iloc[np.argmax(np.where(failing, size, 0))]
        detail = (
            f"{failing.sum():,} {differ}{'' if plain else ', beyond chance'}. The worst is {worst}."
        )
    elif large.any():
        detail = f"{large.sum():,} {differ}, but arms of this size cannot tell that from chance."
    else:
        detail = f"All {compared:,} covariates differ by less than {limits.max_sdm:g}."
    if not (conclusive or failing.any()):
        detail += f" A true difference of up to {possible:.2f} is not ruled out."
    value, passes = float(size.max()), not failing.any()
    return Diagnostic.judged(name, value, limits.max_sdm, passes, detail, conclusive=conclusive)


def unused_balance(
    values: CovariateBalance, person: Integers, limits: DiagnosticThresholds
) -> tuple[Diagnostic, pd.DataFrame]:
    """Of values that the score never saw, among the people who have them."""
    known = values.covariates.reference
    judged = (known.analysis_id != MISSING).to_numpy()
    after = values.balance()
    kept = {key: each[judged] for key, each in vars(after).items() if isinstance(each, np.ndarray)}
    names = known.covariate_name[judged]
    found = balance_diagnostic("value_balance", replace(after, **kept), names, limits)
    advice = " The score did not use it. Add it under covariates.values."
    detail = found.detail.replace("covariates", "measurements' values", 1)
    table = values.balance_table(person, values.covariates)[judged]
    return (
        replace(found, detail=detail + advice * (found.status is Check.FAIL)),
        table.filter(regex="^covariate_name|mean_|^sdm_"),
    )


def generalizability_diagnostic(most_changed: pd.DataFrame | None, limit: float) -> Diagnostic:
    if most_changed is None or most_changed.empty:
        return Diagnostic.not_evaluated("generalizability", limit, "There is nothing to compare.")
    worst = most_changed.iloc[0]
    size = float(abs(worst.sdm))
    detail = f"The people compared differ most from those who entered in {worst.covariate_name}."
    return Diagnostic.judged("generalizability", size, limit, size < limit, detail)
