"""What must hold in a bundle's tables before they are pooled. Its sender writes the checksums."""

import json

import numpy as np
import pandas as pd

from ohdsi_lite.core import DIAGNOSTIC_LABELS, Check, Status, Verdict
from ohdsi_lite.io.zips import damaged
from ohdsi_lite.store.tables import Tables

KEY = ["analysis", "question_id"]


def check_tables(tables: Tables, site: str, protocol_hash: str) -> None:
    for name, frame in tables.items():
        if len(frame) and not ((frame.site == site) & (frame.protocol_hash == protocol_hash)).all():
            raise damaged(f"the table {name} has rows of another site or protocol")
    estimates, diagnostics = tables["estimate"], tables["diagnostic"]
    profiles, analyses = tables["likelihood_profile"], tables["analysis"].analysis
    named = [*KEY, "exposure_id", "control_set", "target", "outcome"]
    asked = estimates[estimates.true_rr.isna() & ~estimates.believed_effect.eq(True)]
    ratios = estimates[["rr", "ci_95_lb", "ci_95_ub", "se_log_rr", "cal_rr", "cal_se_log_rr"]]
    requirements = {
        "it does not describe one study": _is_one_study(tables["study"]),
        "it has no estimates": len(estimates) + len(tables["prediction"]) > 0,
        "an analysis is there twice": analyses.is_unique,
        "an estimate does not say what it is of": estimates[named].notna().all(axis=None),
        "an estimate is there twice": not estimates.duplicated(KEY).any(),
        "an estimate is of an unknown analysis": estimates.analysis.isin(analyses).all(),
        "an estimate has an unknown status": estimates.status.isin(list(Status)).all(),
        "a question has an unknown verdict": asked.verdict.isin(list(Verdict)).all(),
        "a ratio or standard error is negative": not (ratios < 0).any(axis=None),
        "a true ratio is not positive": not (estimates.true_rr <= 0).any(),
        "a blinded question has an effect": (
            estimates.log_rr[estimates.status == Status.BLINDED].isna().all()
        ),
        "a diagnostic is unknown": diagnostics.name.isin(list(DIAGNOSTIC_LABELS)).all(),
        "a diagnostic has an unknown status": diagnostics.status.isin(list(Check)).all(),
        "a likelihood profile has a gap": (
            np.isfinite(profiles[["log_rr", "log_likelihood"]]).all(axis=None)
        ),
        "a likelihood profile has a point twice": not profiles.duplicated([*KEY, "log_rr"]).any(),
    }
    for fault, holds in requirements.items():
        if not holds:
            raise damaged(fault)


def _is_one_study(study: pd.DataFrame) -> bool:
    try:
        return len(study) == 1 and isinstance(json.loads(study.protocol[0])["analyses"], dict)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False
