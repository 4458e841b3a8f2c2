"""The tables of CohortMethod 6's results model that are written and read, with their types."""

import pyarrow as pa

from ohdsi_lite.core import POWER, Check
from ohdsi_lite.network.export.policy import ALLOWED
from ohdsi_lite.network.typed_csv import Types

KEY = ["analysis_id", "target_comparator_id", "outcome_id"]
COUNTS = [
    f"{arm}_{measure}"
    for measure in ("subjects", "days", "outcomes")
    for arm in ("target", "comparator")
]
_EFFECTS = ("rr", "ci_95_lb", "ci_95_ub", "p", "log_rr", "se_log_rr")
# Our name for each of HADES's columns of an effect.
EFFECTS = {name: name for name in _EFFECTS} | {f"calibrated_{n}": f"cal_{n}" for n in _EFFECTS}
# The column of each diagnostic's value. Its status is in <name>_diagnostic.
DIAGNOSTICS = {
    "balance": "max_sdm",
    "shared_balance": "shared_max_sdm",
    "equipoise": "equipoise",
    "generalizability": "generalizability_max_sdm",
    POWER: "mdrr",
    "ease": "ease",
}
STATUSES = {
    Check.PASS.value: "PASS",
    Check.FAIL.value: "FAIL",
    Check.INCONCLUSIVE.value: "NOT EVALUATED",  # HADES has no other word that is not a pass
    Check.NOT_EVALUATED.value: "NOT EVALUATED",
}


def _types(whole: list[str], real: str = "", text: str = "") -> Types:
    kinds = ((whole, pa.int64()), (real.split(), pa.float64()), (text.split(), pa.string()))
    return {name: kind for names, kind in kinds for name in names}


TABLES = {
    "cm_analysis": _types(["analysis_id"], text="description definition"),
    "cm_target_comparator": _types(
        ["target_comparator_id", "target_id", "comparator_id", "nesting_cohort_id"]
    ),
    "cm_target_comparator_outcome": _types(
        ["target_comparator_id", "outcome_id", "outcome_of_interest"], "true_effect_size"
    ),
    "cm_result": _types(
        KEY + COUNTS,
        " ".join(EFFECTS) + " one_sided_p calibrated_one_sided_p llr",
        "target_estimator database_id",
    ),
    "cm_diagnostics_summary": _types(
        [*KEY, "unblind", "unblind_for_evidence_synthesis"],
        " ".join(DIAGNOSTICS.values())
        + " sdm_family_wise_min_p shared_sdm_family_wise_min_p attrition_fraction",
        " ".join(f"{name}_diagnostic" for name in (*DIAGNOSTICS, "attrition")) + " database_id",
    ),
    "cm_likelihood_profile": _types(KEY, "log_rr log_likelihood gradient", "database_id"),
    "cm_attrition": _types(
        [*KEY, "exposure_id", "sequence_number", "subjects"], text="description database_id"
    ),
}

_ASKED = "What was asked, by number. Nothing about patients."
DISCLOSES = dict.fromkeys(TABLES, _ASKED) | {
    name: ALLOWED[ours].discloses
    for name, ours in (
        ("cm_result", "estimate"),
        ("cm_diagnostics_summary", "diagnostic"),
        ("cm_likelihood_profile", "likelihood_profile"),
        ("cm_attrition", "attrition"),
    )
}
