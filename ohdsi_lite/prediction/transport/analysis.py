"""The whole analysis: complete or simulate the data, fit, bootstrap, and judge the overlap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.decisions import risk_scale, threshold_steps
from ohdsi_lite.prediction.transport.result import (
    Estimates,
    Transport,
    TransportFindings,
    TransportMethod,
)
from ohdsi_lite.prediction.transport.stats.decisions import WeightedSides, weighted_curve
from ohdsi_lite.prediction.transport.stats.estimation import MEASURES, Estimation, Models
from ohdsi_lite.prediction.transport.stats.generators import (
    GENERATORS,
    JOINT,
    RiskRecipe,
    Simulator,
)
from ohdsi_lite.prediction.transport.stats.missing import impute
from ohdsi_lite.prediction.transport.stats.overlap import (
    compare,
    judge_overlap,
    outside_source,
)
from ohdsi_lite.prediction.transport.stats.sample import RISK, PersonRows, TargetSummary, spelled
from ohdsi_lite.stats.intervals import Interval
from ohdsi_lite.stats.power import effective_size

SIMULATED_TARGETS = 20
MAX_SIMULATED_ROWS = 10_000
MIN_RISK_EXPLAINED = 0.99
MIN_EVENTS_PER_TERM = 5
MIN_FREEDOM = 4
# Each use has its own stream, so that asking for subgroups, say, changes no other number.
_SPLIT, _IMPUTE, _SIMULATE, _BOOTSTRAP = range(4)

Pair = tuple[PersonRows, PersonRows]


@dataclass(frozen=True)
class TransportPlan:
    models: Models
    by: str | None
    within: tuple[str, ...]
    imputations: int  # 0 where nothing is missing
    bootstrap: int
    seed: int

    def rng(self, use: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, use])


@dataclass(frozen=True)
class Data:
    """The two populations as they are described, and the complete versions that are analysed."""

    described: Pair
    versions: list[Pair]

    def where(self, name: str, level: int) -> "Data":
        def chosen(pair: Pair) -> Pair:
            source, target = (sample.rows(sample.columns[name] == level) for sample in pair)
            return source, target

        return Data(chosen(self.described), [chosen(pair) for pair in self.versions])


def transport_to_rows(source: PersonRows, target: PersonRows, plan: TransportPlan) -> Transport:
    splitting, imputing = plan.rng(_SPLIT), plan.rng(_IMPUTE)
    source, target = source.in_order().split(splitting), target.in_order().split(splitting)
    versions = [
        (impute(source, imputing), impute(target, imputing)) for _ in range(plan.imputations)
    ]
    described = _restricted(source, target, plan)
    notices = []
    if plan.within:
        notices.append(
            f"{len(target) - len(described[1]):,} of the target's {len(target):,} rows are outside "
            f"the source's range of {', '.join(plan.within)} and were left out. The figures hold "
            "for the rest."
        )
    data = Data(described, [_restricted(*pair, plan) for pair in versions] or [described])
    return _transport(data, plan, notices)


def transport_to_summary(
    source: PersonRows, summary: TargetSummary, plan: TransportPlan
) -> Transport:
    splitting, imputing = plan.rng(_SPLIT), plan.rng(_IMPUTE)
    source = source.in_order().split(splitting)
    sources = [impute(source, imputing) for _ in range(plan.imputations)] or [source]
    simulator = Simulator(sources[0], summary)
    recipe = RiskRecipe(plan.models.terms, sources[0]) if RISK in source.columns else None
    size = min(summary.n, MAX_SIMULATED_ROWS)

    def simulated(generator: str) -> Data:
        rng, versions = plan.rng(_SIMULATE), []
        for complete in sources * math.ceil(SIMULATED_TARGETS / len(sources)):
            target = simulator.draw(generator, size, rng).split(rng)
            if recipe:
                target = replace(target, columns={**target.columns, RISK: recipe.draw(target, rng)})
            versions.append(_restricted(complete, target, plan))
        return Data((source, versions[0][1]), versions)

    notices = []
    if plan.within:
        notices.append(
            f"Simulated people outside the source's range of {', '.join(plan.within)} were left "
            "out. The figures hold for the rest."
        )
    if recipe and recipe.explained < MIN_RISK_EXPLAINED:
        notices.append(
            f"The terms explain {recipe.explained:.1%} of the variance in the log-odds of risk, so "
            "the simulated risks are approximate, and with them the outcome-model and doubly "
            "robust figures. Summarise all the model's predictors, and give its own terms."
        )
    result = _transport(simulated(JOINT), plan, notices)
    generators = {
        name: result.overall if name == JOINT else _findings(simulated(name), plan)
        for name in GENERATORS
    }
    return replace(result, generators=generators, shapes=simulator.shapes)


def _restricted(source: PersonRows, target: PersonRows, plan: TransportPlan) -> Pair:
    for name in plan.within:
        target = target.rows(~outside_source(name, source, target))
    return source, target


def _transport(data: Data, plan: TransportPlan, notices: list[str]) -> Transport:
    (source, target), overall, subgroups = data.described, _findings(data, plan), {}
    if plan.by:
        for place, level in enumerate(source.levels[plan.by]):
            name = f"{plan.by} = {level}"
            try:
                subgroups[name] = _findings(data.where(plan.by, place), plan)
            except NotEstimableError as reason:
                notices.append(f"There is no estimate for {name}: {reason}.")
    for name, each in {"the source": overall, **subgroups}.items():
        events, size = each.counts["events_evaluated"], each.counts["source_evaluated"]
        terms = len(each.coefficients["outcome"]) - 1
        if min(events, size - events) < MIN_EVENTS_PER_TERM * terms:
            notices.append(
                f"In {name}, {events:,} events in {size:,} rows are too few to fit {terms} terms "
                "well, so the outcome-model and doubly robust figures are unsteady."
            )
    method = TransportMethod(
        [spelled(term) for term in plan.models.terms],
        [spelled(term) for term in plan.models.outcome_terms],
        plan.bootstrap,
        plan.seed,
        plan.imputations,
        bool(np.ptp(target.weight)),
        target.clusters.stratum_of_unit.size if target.clusters else 0,
        int(source.lost.sum()),
    )
    return Transport(overall, subgroups, method, notices)


def _findings(data: Data, plan: TransportPlan) -> TransportFindings:
    fits = [Estimation(plan.models, *pair) for pair in data.versions]
    (source, target), first = data.described, fits[0]
    covariates = [
        compare(name, source, target, first)
        for name in source.columns
        if not any(np.isnan(sample.columns[name]).all() for sample in data.described)
    ]
    if not covariates:
        raise NotEstimableError("no covariate is known in both the source and the target")
    counts = {
        "source": len(source),
        "events": int(np.nansum(source.outcome)),
        "target": len(target),
        "source_evaluated": len(first.source),
        "events_evaluated": int(first.source.outcome.sum()),
        "target_evaluated": len(first.target),
    }
    coefficients = {
        model: pd.DataFrame([fit.coefficients[model] for fit in fits]).mean().to_dict()
        for model in first.coefficients
    }
    overlap = judge_overlap(fits, covariates)
    models, changes, curve = _resampled(fits, plan)
    in_source = float(np.average(first.source.outcome, weights=first.source.weight))
    in_target = np.mean([np.average(f.source.outcome, weights=f.odds_weight) for f in fits])
    risks = in_source, float(in_target)
    return TransportFindings(
        counts, covariates, overlap, models, coefficients, changes, risks, curve
    )


def _stretch(fit: Estimation, resamples: int) -> float:
    """Centiles of few resamples lie too far in, and a variance that few people carry needs a t."""
    squares = (fit.odds_weight / fit.odds_weight.max()) ** 2
    freedom = max(effective_size(squares), MIN_FREEDOM)
    reached = 0.5 + 0.475 * (resamples - 1) / (resamples + 1)
    return float(stdtrit(freedom, 0.975) / ndtri(reached))


def _resampled(
    fits: Sequence[Estimation], plan: TransportPlan
) -> tuple[dict[str, Estimates], Estimates, pd.DataFrame]:
    """Each model's estimates, and of the first its changes from the source and decision curve."""
    risks = [next(iter(fit.risks.values()))[0].values for fit in fits]
    thresholds = threshold_steps(risk_scale(risks[:1]))
    sides = [
        WeightedSides(risk, fit.source.outcome, thresholds)
        for fit, risk in zip(fits, risks, strict=True)
    ]
    mean, draws = _draws(fits, sides, plan)
    size, shape = fits[0].estimates.size, fits[0].estimates.shape
    found, drawn = mean[:size].reshape(shape), draws[:, :size].reshape(-1, *shape)
    models = {
        model: {
            measure: Interval.percentile(found[row, column], drawn[:, row, column]).within(
                0, math.inf if measure == "brier_iow" else 1
            )
            for column, measure in enumerate(MEASURES)
        }
        for row, model in enumerate(fits[0].risks)
    }
    changes = {}
    for column, measure in enumerate(MEASURES):
        source = MEASURES.index(f"{measure.partition('_')[0]}_source")
        gap = found[0, column] - found[0, source]
        changes[measure] = Interval.percentile(gap, drawn[:, 0, column] - drawn[:, 0, source])
    by_side = mean[size:].reshape(-1, thresholds.size)
    sides_drawn = draws[:, size:].reshape(-1, *by_side.shape)
    sizes = np.min([s.sizes(fit.odds_weight) for s, fit in zip(sides, fits, strict=True)], axis=0)
    return models, changes, weighted_curve(thresholds, by_side, sides_drawn, sizes)


def _draws(
    fits: Sequence[Estimation], sides: Sequence[WeightedSides], plan: TransportPlan
) -> tuple[Floats, Floats]:
    """The estimates and then the sides' figures, with bootstrap draws shared among the versions."""

    def flat(version: int, estimates: Floats, odds_weight: Floats) -> Floats:
        return np.append(estimates, sides[version].figures(odds_weight))

    estimates = np.array([flat(i, fit.estimates, fit.odds_weight) for i, fit in enumerate(fits)])
    mean, rng = estimates.mean(axis=0), plan.rng(_BOOTSTRAP)
    # Imputations stay apart by just enough to give Rubin's total variance. Simulated targets
    # differ by sampling, which the bootstrap has counted already.
    m = plan.imputations
    apart = np.zeros_like(estimates)
    for first in range(m):
        apart[first::m] = (estimates[first::m].mean(axis=0) - mean) * math.sqrt((m + 1) / (m - 1))
    draws, stretch = np.empty((plan.bootstrap, mean.size)), _stretch(fits[0], plan.bootstrap)
    for draw in range(plan.bootstrap):
        version = draw % len(fits)
        error = flat(version, *fits[version].redraw(rng)) - estimates[version] + apart[version]
        draws[draw] = mean + stretch * error
    return mean, draws
