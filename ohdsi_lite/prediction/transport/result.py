"""What a transport analysis found, in figures and in plain words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from ohdsi_lite.prediction.results import RiskResult, limits, risk_text
from ohdsi_lite.prediction.time_units import duration
from ohdsi_lite.prediction.transport.stats.generators import Shape
from ohdsi_lite.prediction.transport.stats.overlap import (
    GOOD,
    NONE,
    POOR,
    CovariateShift,
    PopulationOverlap,
)
from ohdsi_lite.prediction.usefulness import CANNOT_TELL, Usefulness
from ohdsi_lite.report.blocks import Block, Heading
from ohdsi_lite.report.formats import MISSING, number
from ohdsi_lite.stats.intervals import Interval

if TYPE_CHECKING:
    from ohdsi_lite.report.page import Page

Estimates = dict[str, Interval]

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
OVERLAP_VERDICTS = {
    GOOD: "Overlap is good, so these are the figures by inverse-odds weighting.",
    POOR: "Overlap is poor, so these are the doubly robust figures, not the weighted ones. "
    "They rest on the outcome model for people whom the source lacks.",
    NONE: "Any figure would be extrapolation. Check that the covariates have the same units and "
    "coding in both, or narrow the target.",
}


@dataclass(frozen=True)
class TransportFindings:
    """Of everybody, or of one subgroup."""

    counts: dict[str, int]
    covariates: list[CovariateShift]
    overlap: PopulationOverlap
    models: dict[str, Estimates]  # the model in question comes first
    coefficients: dict[str, dict[str, float]]
    changes: Estimates  # of the model in question: each estimate less that in the source
    risks: tuple[float, float]  # of the outcome: in the source, and by weighting in the target
    decisions: pd.DataFrame = field(compare=False)  # by weighting, as `validate` gives it

    @property
    def model(self) -> str:
        return next(iter(self.models))

    @property
    def estimates(self) -> Estimates:
        return self.models[self.model]

    @property
    def headline(self) -> Estimates:
        """The Brier score and AUC that the overlap allows: none, if there is too little."""
        estimator = self.overlap.estimator
        names = [f"brier_{estimator}", f"auc_{estimator}"] if estimator else []
        return {name: self.estimates[name] for name in names}

    @property
    def usefulness(self) -> Usefulness | None:
        """None unless the weights can be trusted."""
        return Usefulness(self.decisions) if self.overlap.grade == GOOD else None

    def as_record(self) -> dict[str, Any]:
        overlap, useful = self.overlap, self.usefulness
        return _record(self.estimates) | {
            "headline": list(self.headline),
            "change_from_source": _record({name: self.changes[name] for name in self.headline}),
            "useful_thresholds": useful.as_record() if useful else [],
            "overlap": {"grade": overlap.grade, "reasons": overlap.reasons}
            | {name: check.value for name, check in overlap.checks.items()},
            "counts": self.counts,
            "model": self.model,
            "other_models": {
                name: _record(each) for name, each in self.models.items() if name != self.model
            },
            "coefficients": self.coefficients,
        }


@dataclass(frozen=True)
class TransportMethod:
    terms: list[str]
    outcome_terms: list[str]
    bootstrap: int
    seed: int
    imputations: int
    survey_weights: bool
    survey_units: int
    lost: int  # of the source, before the horizon


@dataclass(frozen=True, repr=False)
class Transport(RiskResult):
    """What `transport` found. It holds no row of either population.

    It prints its answer, and has `figures`, `write_report(path)` and `as_record()`.

    Attributes:
        overall, subgroups: The counts, overlap and estimates of everybody, and of each level of
            `by`. For a summarised target they come from the joint generator.
        generators, shapes: For a summarised target, the findings under each way to simulate it:
            "independent" log-normal numbers, the same made "joint" by the source's correlations,
            or each number's "best_fit" in the source. Their range is not part of the intervals.
        estimates: Every estimator's Brier score and AUC, with `estimate`, `lb` and `ub`.
        headline: The two of those that the overlap allows: none, if there is too little.

    Example:
        >>> ohdsi_lite.transport("cohort.csv", "survey.csv").estimates["auc_iow"]
    """

    overall: TransportFindings
    subgroups: dict[str, TransportFindings]
    method: TransportMethod
    notices: list[str]
    generators: dict[str, TransportFindings] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    fingerprint: str = ""  # of both populations, as they were read
    files: list[str] = field(default_factory=list)
    horizon: float | None = None
    time_unit: str | None = None
    model_name: str = ""  # of a model that scored both populations
    subject: dict[str, str] = field(default_factory=dict)  # the files, and the column of outcomes

    @property
    def within(self) -> str:
        """The horizon, as it follows a verb. It is empty where none is known."""
        return f" within {duration(self.horizon, self.time_unit)}" if self.horizon else ""

    @property
    def estimates(self) -> Estimates:
        return self.overall.estimates

    @property
    def headline(self) -> Estimates:
        return self.overall.headline

    def generator_range(self, measure: str) -> tuple[float, float]:
        values = [each.estimates[measure].estimate for each in self.generators.values()]
        return min(values), max(values)

    def as_record(self) -> dict[str, Any]:
        return self.overall.as_record() | {
            "subgroups": {name: each.as_record() for name, each in self.subgroups.items()},
            "generators": {name: each.as_record() for name, each in self.generators.items()},
            "method": vars(self.method),
            "notices": self.notices,
        }

    @property
    def warnings(self) -> list[str]:
        return self.notices

    def answer(self) -> Iterator[Block]:
        overall, measures = self.overall, ["Brier score", "AUC"]
        yield Heading(headline(overall))
        yield against_the_source(self)
        yield acting(overall)
        yield OVERLAP_VERDICTS[overall.overlap.grade]
        yield from overall.overlap.reasons
        rows = [[name, *map(interval, map(self.estimates.get, keys))] for name, *keys in ESTIMATORS]
        yield pd.DataFrame(rows, columns=[MODELS[overall.model], *measures])
        if len(overall.models) > 1:
            rows = [[MODELS[name], *leading(overall, name)] for name in overall.models]
            yield pd.DataFrame(rows, columns=["Model", *measures])
        for kind, findings in ("Subgroup", self.subgroups), ("Generator", self.generators):
            if rows := [
                [name, *leading(each), each.overlap.grade, estimator(each.overlap)]
                for name, each in findings.items()
            ]:
                yield pd.DataFrame(rows, columns=[kind, *measures, "Overlap", "Estimator"])
        if self.generators:
            yield generator_spread(self)
        yield f"Terms: {', '.join(self.method.terms)}"

    def _page(self) -> "Page":
        from ohdsi_lite.prediction.transport.view import transport_page

        return transport_page(self)


def _record(estimates: Estimates) -> dict[str, Any]:
    return {name: interval.as_record() for name, interval in estimates.items()}


def interval(value: Interval | None) -> str:
    return MISSING if value is None else limits(value, 3)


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


def against_the_source(result: Transport) -> str:
    findings = result.overall
    brier, auc = (number(findings.estimates[f"{m}_source"].estimate, 3) for m in ("brier", "auc"))
    said = f"In the source, the Brier score is {brier} and the AUC {auc}."
    if not findings.headline:
        return said
    of_brier, of_auc = (findings.changes[name] for name in findings.headline)
    errors = _change(of_brier, "its errors are", "the Brier score", "larger", "smaller")
    ranks = _change(of_auc, "its ranking of people is", "the AUC", "better", "worse")
    said += f" In the target, {ranks}, and {errors}."
    if findings.overlap.grade == GOOD:
        in_source, in_target = map(risk_text, findings.risks)
        said += (
            f" Expect {in_target} of the target to have the outcome{result.within}, against "
            f"{in_source} of the source; a Brier score follows how common the outcome is."
        )
    return said


def _change(gap: Interval, subject: str, measure: str, up: str, down: str) -> str:
    if math.isnan(gap.lb):
        return f"{measure} changes by {number(gap.estimate, 3)}"
    way = up if gap.lb > 0 else down if gap.ub < 0 else f"not clearly {up} or {down}"
    span = " to ".join(number(end, 3, apart_from=0) for end in (gap.lb, gap.ub))
    return f"{subject} {way} ({measure} changes by {span})"


def acting(findings: TransportFindings) -> str:
    if useful := findings.usefulness:
        return f"In the target, {useful.sentence[0].lower()}{useful.sentence[1:]}"
    return f"{CANNOT_TELL} for the target, since the source overlaps too little with it."


def overlap_warning(overlap: PopulationOverlap) -> str:
    advice = "Prefer the doubly robust figures." if overlap.estimator else OVERLAP_VERDICTS[NONE]
    return " ".join(["Overlap is poor.", *overlap.reasons, advice])


def generator_spread(result: Transport) -> str:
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
