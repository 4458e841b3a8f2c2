"""What a transport analysis found. It holds no row of either population."""

from dataclasses import dataclass, field
from typing import Any

from ohdsi_lite.prediction.stats.interval import Interval
from ohdsi_lite.prediction.transport.stats.comparison import Comparison
from ohdsi_lite.prediction.transport.stats.generators import Shape
from ohdsi_lite.prediction.transport.stats.overlap import Overlap

Estimates = dict[str, Interval]


@dataclass(frozen=True)
class Findings:
    """Of everybody, or of one subgroup."""

    counts: dict[str, int]
    covariates: list[Comparison]
    overlap: Overlap
    models: dict[str, Estimates]  # the model in question comes first
    coefficients: dict[str, dict[str, float]]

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

    def as_record(self) -> dict[str, Any]:
        overlap = self.overlap
        return _record(self.estimates) | {
            "headline": list(self.headline),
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
class Method:
    terms: list[str]
    outcome_terms: list[str]
    bootstrap: int
    seed: int
    imputations: int
    survey_weights: bool
    survey_units: int
    lost: int  # of the source, before the horizon


@dataclass(frozen=True)
class Transport:
    """For a summarised target, `overall` and `subgroups` come from the joint generator."""

    overall: Findings
    subgroups: dict[str, Findings]
    method: Method
    notices: list[str]
    generators: dict[str, Findings] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    fingerprint: str = ""  # of both populations, as they were read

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


def _record(estimates: Estimates) -> dict[str, Any]:
    return {name: interval.as_record() for name, interval in estimates.items()}
