"""Making the arms comparable, and checking that it worked."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ohdsi_lite.core import Diagnostic, Flags, Floats, Integers
from ohdsi_lite.designs.cohort_method.settings import Adjustment, Matching
from ohdsi_lite.designs.settings import Limits
from ohdsi_lite.stats.adjustment import UNMATCHED, match, stratify, stratum_weights
from ohdsi_lite.stats.balance import Balance

BALANCE_ALPHA = 0.05


@dataclass(frozen=True)
class Adjusted:
    """The rows of the population that are compared, and how."""

    rows: Integers
    treated: Flags
    sets: Integers | None = None
    # Whether the outcome model compares people only within their set.
    conditional: bool = False

    @property
    def strata(self) -> Integers | None:
        return self.sets if self.conditional else None

    def weights(self, *, to_target: bool = False) -> Floats:
        if self.sets is None:
            return np.ones(self.rows.size)
        return stratum_weights(self.sets, self.treated, to_target=to_target)


def adjust(rows: Integers, treated: Flags, score: Floats, adjustment: Adjustment) -> Adjusted:
    """`treated` and `score` are those of `rows`."""
    if isinstance(adjustment, Matching):
        sets = match(score, treated, max_ratio=adjustment.max_ratio, caliper=adjustment.caliper)
        kept = sets != UNMATCHED
        return Adjusted(rows[kept], treated[kept], sets[kept], adjustment.conditions_on_sets)
    if adjustment.method == "stratify":
        return Adjusted(rows, treated, stratify(score, adjustment.strata), conditional=True)
    return Adjusted(rows, treated)


def balance_diagnostic(name: str, after: Balance, names: pd.Series, limits: Limits) -> Diagnostic:
    size = np.nan_to_num(np.abs(after.sdm), posinf=np.inf)
    if not size.size:
        return Diagnostic.not_evaluated(name, limits.max_sdm, "There is no covariate.")
    large = size >= limits.max_sdm
    failing = (
        large if limits.balance_rule == "plain" else large & after.beyond_chance(BALANCE_ALPHA)
    )
    if failing.any():
        worst = np.argmax(size * failing) if np.isfinite(size).all() else np.argmax(size)
        detail = (
            f"{failing.sum():,} of {size.size:,} covariates differ by {limits.max_sdm:g} or more"
            f"{'' if limits.balance_rule == 'plain' else ', beyond chance'}. "
            f"The worst is {names.iloc[worst]}."
        )
    elif large.any():
        detail = (
            f"{large.sum():,} of {size.size:,} covariates differ by {limits.max_sdm:g} or more, "
            "but none by more than chance would give in arms of this size."
        )
    else:
        detail = f"All {size.size:,} covariates differ by less than {limits.max_sdm:g}."
    return Diagnostic.judged(name, float(size.max()), limits.max_sdm, not failing.any(), detail)


def balance_table(reference: pd.DataFrame, before: Balance, after: Balance) -> pd.DataFrame:
    columns = {
        f"{measure}_{when}": getattr(compared, measure)
        for when, compared in (("before", before), ("after", after))
        for measure in ("target_mean", "comparator_mean", "sdm")
    }
    return reference[["covariate_id", "covariate_name"]].assign(**columns)
