"""A transport analysis in words, for the page and the terminal."""

import math

from ohdsi_lite.prediction.transport.stats.analysis import TransportAnalysis, TransportFindings
from ohdsi_lite.prediction.transport.stats.overlap import GOOD, NONE, POOR, PopulationOverlap
from ohdsi_lite.report.formats import MISSING, number
from ohdsi_lite.stats.intervals import Interval

# Each with its Brier score and its AUC.
ESTIMATORS = (
    ("In the source", "brier_source", "auc_source"),
    ("Weighted", "brier_iow", "auc_iow"),
    ("Weighted, normalised", "brier_iow_normalised", ""),
    ("Outcome model", "brier_outcome_model", "auc_outcome_model"),
    ("Doubly robust", "brier_doubly_robust", "auc_doubly_robust"),
)
MODELS = {"given": "The given risks", "plain": "The plain model", "tailored": "The tailored model"}
GENERATORS = {
    "independent": "Log-normal covariates, unrelated to each other",
    "joint": "Log-normal covariates, related as they are in the source",
    "best_fit": "Each covariate shaped as in the source, unrelated to each other",
}
CHECKS = {
    "share_outside_source": ("Outside the source", "share of the target, for the worst covariate"),
    "weight_sum_over_target_n": ("Sum of the weights", "over the size of the target"),
    "effective_n": ("Effective sample size", "of the weighted source"),
    "max_weight_share": ("Largest weight", "as a share of all"),
    "max_weighted_difference": ("Difference after weighting", "standardised; the largest"),
}
_VERDICTS = {
    GOOD: "Overlap is good, so these are the figures by inverse-odds weighting.",
    POOR: "Overlap is poor, so these are the doubly robust figures, not the weighted ones. "
    "They rest on the outcome model for people whom the source lacks.",
    NONE: "Any figure would be extrapolation. Check that the covariates have the same units and "
    "coding in both, or narrow the target.",
}


def interval(value: Interval | None) -> str:
    if value is None:
        return MISSING
    limits = f" ({number(value.lb, 3)} to {number(value.ub, 3)})"
    return number(value.estimate, 3) + limits * math.isfinite(value.lb)


def leading(findings: TransportFindings, model: str | None = None) -> list[str]:
    """The headline Brier score and AUC."""
    estimates = findings.models[model or findings.model]
    return [interval(estimates[name]) for name in findings.headline] or [MISSING, MISSING]


def estimator(overlap: PopulationOverlap) -> str:
    return {GOOD: "weighted", POOR: "doubly robust", NONE: MISSING}[overlap.grade]


def headline(findings: TransportFindings) -> str:
    if not findings.headline:
        return "The source is too unlike the target to say how the model will do there."
    return "In the target, expect a Brier score of {} and an AUC of {}.".format(*leading(findings))


def overlap_verdict(overlap: PopulationOverlap) -> str:
    return _VERDICTS[overlap.grade]


def overlap_warning(overlap: PopulationOverlap) -> str:
    advice = "Prefer the doubly robust figures." if overlap.estimator else _VERDICTS[NONE]
    return " ".join(["Overlap is poor.", *overlap.reasons, advice])


def generator_spread(result: TransportAnalysis) -> str:
    """One estimator for all three, so that only the generator differs."""
    overlap = result.overall.overlap
    if not overlap.estimator:
        return "The target was simulated from its summary."
    brier, auc = (
        " to ".join(number(end, 3) for end in result.generator_range(name))
        for name in result.headline
    )
    return (
        f"The target was simulated from its summary. Over the three generators, the "
        f"{estimator(overlap)} Brier score runs from {brier} and the AUC from {auc}. "
        "The intervals do not include that doubt."
    )
