"""A study's sets of controls: which of them count, and what they say about an analysis."""

from collections import defaultdict

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.error_model import Assessment, Remember, impute
from ohdsi_lite.core import LikelihoodProfile
from ohdsi_lite.designs import DIAGNOSTIC_LABELS
from ohdsi_lite.report.formats import listing
from ohdsi_lite.results.derived import of_interest
from ohdsi_lite.results.schema import IMPUTED_EFFECTS
from ohdsi_lite.results.verdict import unsound
from ohdsi_lite.store.tables import Rows
from ohdsi_lite.study.model import CalibrationSettings


class ControlSet(Assessment):
    """The controls of one analysis and comparison."""

    def __init__(
        self,
        estimates: pd.DataFrame,
        diagnostics: pd.DataFrame,
        settings: CalibrationSettings,
        remember: Remember | None,
        profiles: pd.DataFrame | None = None,
        positive_controls: pd.DataFrame | None = None,
    ) -> None:
        """`estimates` has the set's questions of interest too, still blinded. The other tables may
        hold the whole analysis."""
        rows = estimates.assign(
            family=estimates.parent_id.where(estimates.parent_id.notna(), estimates.question_id),
            left_out=_unfit_to_use(estimates, diagnostics),
            imputed=False,
        )[estimates.true_rr.notna()]
        if positive_controls is not None and "reason" in positive_controls:
            unmade = positive_controls[positive_controls.reason.notna()]
            parent = pd.Index(rows.question_id).get_indexer(unmade.parent_id)
            here = parent >= 0
            if len(more := impute(rows.iloc[parent[here]], unmade.true_rr.to_numpy()[here])):
                rows = pd.concat([rows, more])
        curves = None if profiles is None else _profiles_of(rows, profiles)
        super().__init__(rows, settings.method, settings.error_model, curves, remember)

    def tables(self) -> dict[str, Rows]:
        columns = ["exposure_id", "question_id", "true_rr", *IMPUTED_EFFECTS]
        return super().tables() | {"imputed_control": self.imputed[columns]}


def _unfit_to_use(estimates: pd.DataFrame, diagnostics: pd.DataFrame) -> list[str | None]:
    """In a sound analysis, a control whose own people fail a diagnostic says nothing about it.

    An analysis that fails as a whole keeps all its controls, since they are how its bias shows.
    """
    failed = diagnostics[unsound(diagnostics) & diagnostics.exposure_id.isin(estimates.exposure_id)]
    unmet: dict[str, list[str]] = defaultdict(list)  # by question, or by exposure if shared
    for question, exposure, name in zip(
        failed.question_id, failed.exposure_id, failed["name"], strict=True
    ):
        unmet[exposure if pd.isna(question) else question].append(DIAGNOSTIC_LABELS[name])
    ids = zip(estimates.question_id, estimates.exposure_id, strict=True)
    names = pd.Series([unmet[q] or unmet[exposure] for q, exposure in ids], estimates.index)
    fails, asked = names.map(bool), of_interest(estimates)
    # The case designs have no shared diagnostics: they fail as a whole where most outcomes do.
    mostly_fails = fails[asked].all() and fails[estimates.true_rr == 1].mean() > 0.5
    if mostly_fails or all(unmet[exposure] for exposure in estimates.exposure_id[asked]):
        return [None] * len(estimates)
    return [f"It does not pass on {listing(each)}." if each else None for each in names]


def _profiles_of(rows: pd.DataFrame, profiles: pd.DataFrame) -> LikelihoodProfile | None:
    """A row for each control. Only those of the negative controls are filled in."""
    negative = np.flatnonzero(rows.true_rr == 1)
    owner = pd.Index(rows.question_id.iloc[negative]).get_indexer(profiles.question_id)
    here = owner >= 0
    if not here.any():
        return None
    grid, point = np.unique(profiles.log_rr.to_numpy()[here], return_inverse=True)
    values, slopes = np.full((2, len(rows), len(grid)), np.nan)
    values[negative[owner[here]], point] = profiles.log_likelihood.to_numpy()[here]
    slopes[negative[owner[here]], point] = profiles.slope.to_numpy()[here]
    return LikelihoodProfile(grid, values, slopes)
