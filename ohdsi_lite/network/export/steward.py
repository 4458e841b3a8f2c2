"""The pages that may leave a site. Both are made from masked tables alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from ohdsi_lite.core import Status
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.network.hades.model import MODULES
from ohdsi_lite.report.labels import labelled
from ohdsi_lite.report.page import Page
from ohdsi_lite.run.view.across import Grid
from ohdsi_lite.run.view.comparisons import needs_overview, tally
from ohdsi_lite.run.view.study import StudyView
from ohdsi_lite.store.tables import Tables

_QUESTION = ["analysis", "question_id"]
_ATTRITION_ONLY: dict[str, Any] = {
    "template": "designs/masked.html",
    "view": "ohdsi_lite.designs.common.view.AnalysisView",
}


def steward_page(
    tables: Tables, written: Tables, discloses: Mapping[str, str], minimum: int, *, exact: bool
) -> Page:
    """`written` is `tables` in the layout of the bundle."""
    estimates = labelled(tables)("estimate")
    if "estimate" not in written:
        designs = [module.design for module in MODULES if f"{module.prefix}_result" in written]
        analyses = tables["analysis"].analysis[tables["analysis"].design.isin(designs)]
        estimates = estimates[estimates.analysis.isin(analyses)]
    profiles = pd.MultiIndex.from_frame(tables["likelihood_profile"][_QUESTION])
    profiled = pd.MultiIndex.from_frame(estimates[_QUESTION]).isin(profiles)
    few = (estimates[["target_outcomes", "comparator_outcomes"]].fillna(0) < 0).any(axis=1)
    unseen = profiled & (estimates.status == Status.BLINDED)
    return Page(
        "steward.html",
        about=next(tables["study"].itertuples()),
        minimum=minimum,
        # A results folder holds what a bundle does, under other names.
        holds=set(tables if "database_meta_data" in written else written),
        files=[(name, discloses[name], rows) for name, rows in written.items()],
        questions=estimates.assign(profiled=profiled)[estimates.verdict.notna()],
        controls=int(estimates.verdict.isna().sum()),
        exact=exact,
        small=estimates[few | unseen if exact else estimates.protected.eq(True)],
    )


def masked_page(tables: Tables, minimum: int, *, exact: bool, in_full: bool = True) -> Page:
    """That of many comparisons is an overview, unless it is `in_full`."""
    study = tables["study"].assign(cdm_name=tables["study"].site)
    diagnostics = tables["diagnostic"].assign(detail="")
    rows = labelled(tables | {"study": study, "diagnostic": diagnostics})
    designs = {name: replace(design, **_ATTRITION_ONLY) for name, design in DESIGNS.items()}
    view = StudyView(rows, designs)
    brief = not in_full and needs_overview(rows("estimate"))
    across = {"tally": tally(view.findings), "grid": Grid(view.findings)} if brief else {}
    return Page("masked.html", (), study=view, minimum=minimum, exact=exact, **across)
