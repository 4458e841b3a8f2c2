"""Every table of a threshold analysis, for one model or for two that are compared."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.outcomes import Followed, few_people
from ohdsi_lite.prediction.results import gathered, labelled
from ohdsi_lite.prediction.stats.calibration import oe_variance
from ohdsi_lite.prediction.stats.decisions import decision_curve, risk_scale, threshold_steps
from ohdsi_lite.prediction.stats.discrimination import Ranking
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.performance import ipa
from ohdsi_lite.prediction.thresholds.result import CRUDE, HORIZON, Thresholds
from ohdsi_lite.prediction.thresholds.stats import (
    ByHorizon,
    crude_auc,
    crude_sweep,
    cumulative,
    events_over_time,
    hazard_of,
    key_points,
    log_rank,
    mean_ratio,
    non_event_weight,
    poisson_ratio,
    threshold_grid,
    with_exact_limits,
    with_net_benefit,
)
from ohdsi_lite.stats.intervals import Interval

CURVE_POINTS = 200
_WORKING = ["effective_cases", "effective_controls"]


@dataclass(frozen=True)
class WeightedCohort:
    people: FollowUp
    horizon: float
    prevalence: float | None
    doubt: str | None = None

    @cached_property
    def outcomes(self) -> AtHorizon:
        return AtHorizon(self.people, self.horizon)

    @cached_property
    def exposed(self) -> FollowUp:
        """For comparing rates: those whose hazards add up to the cumulative incidence."""
        return self.people.subdistribution()

    @cached_property
    def non_event_weight(self) -> float:
        return non_event_weight(self.people.event, self.prevalence) if self.prevalence else 1.0

    @cached_property
    def weights(self) -> Floats:
        return np.where(self.people.event, 1.0, self.non_event_weight)

    @cached_property
    def observed_risk(self) -> float:
        return ByHorizon(self.outcomes, np.zeros(len(self.people)), self.weights).risk_between()

    def deaths(self, score: Floats) -> ByHorizon:
        """Its risks are those of dying without the event."""
        return ByHorizon(AtHorizon(self.people.of_death(), self.horizon), score, self.weights)


@dataclass(frozen=True)
class Scored:
    """`score` and `cuts` are the user's values times `sign`, so that higher is always worse."""

    name: str
    score: Floats
    cuts: Floats  # one or two, rising
    rates: tuple[float, ...]  # empty where the cuts were given
    marker: bool
    sign: int


def analyse(
    cohort: WeightedCohort,
    models: Sequence[Scored],
    recalibrated: str | None,
    *,
    binary: bool = False,
    unit: str | None = None,
) -> Thresholds:
    analyses = [_Analysis(cohort, model) for model in models]
    tables = gathered(
        (table, labelled(rows, model=each.model.name))
        for each in analyses
        for table, rows in each.tables()
    )
    if len(analyses) == 2:
        first, second = analyses
        gaps = {"auc": second.auc - first.auc, "c_index": second.c_index - first.c_index}
        tables["differences"] = pd.DataFrame(
            {"model": second.model.name, "measure": name, **gap.interval().as_record()}
            for name, gap in gaps.items()
        )
    outcomes = cohort.outcomes
    if not models[0].marker:
        steps = threshold_steps(risk_scale([each.score for each in models]))
        curves = (
            labelled(decision_curve(outcomes, each.score, steps, cohort.weights), model=each.name)
            for each in models
        )
        tables["decisions"] = pd.concat(curves, ignore_index=True)
    sample = {
        "people": len(cohort.people),
        "events": int(cohort.people.event.sum()),
        "events_by_horizon": int(outcomes.case.sum()),
        "lost": int((~outcomes.case & ~outcomes.control).sum()),
        "observed_risk": cohort.observed_risk,
        "horizon": float(cohort.horizon),
        "time_unit": unit,
        "binary": binary,
        "marker": models[0].marker,
        "prevalence": cohort.prevalence or math.nan,
        "non_event_weight": cohort.non_event_weight,
        "recalibrated": recalibrated,
        **Followed(outcomes, cohort.doubt).as_record(),
    }
    if cohort.prevalence and outcomes.competing:
        died = cohort.deaths(np.zeros(len(cohort.people))).risk_between()
        sample |= {"death_risk": died, "death_risk_lb": math.nan, "death_risk_ub": math.nan}
    notices = list(_notices(cohort, models, tables["groups"], binary))
    return Thresholds(
        sample=pd.DataFrame([sample]),
        notices=pd.DataFrame({"message": notices}, dtype=object),
        **tables,
    )


class _Analysis:
    def __init__(self, cohort: WeightedCohort, model: Scored) -> None:
        self.cohort, self.model, self.people = cohort, model, cohort.people
        self.by_horizon = ByHorizon(cohort.outcomes, model.score, cohort.weights)
        ranking = Ranking(cohort.people, model.score)
        self.auc, self.c_index = ranking.auc(cohort.outcomes), ranking.harrell_c(math.inf)
        # Highest first.
        self.cuts = dict(zip(("high", "middle"), model.cuts[::-1].tolist(), strict=False))

    def tables(self) -> Iterator[tuple[str, pd.DataFrame]]:
        model, event = self.model, self.people.event
        measures = {
            "auc": self.auc.interval().within(0, 1),
            "c_index": self.c_index.interval().within(0, 1),
            "crude_auc": crude_auc(model.score, event),
        }
        lowest_case = model.score[self.cohort.outcomes.case].min()
        grid = np.union1d(threshold_grid(model.score), [*model.cuts, lowest_case])
        whole = self._rows(HORIZON, grid if model.marker else np.union1d(grid, [0.5]))
        yield from self._swept(HORIZON, whole[whole.threshold >= lowest_case])
        distinct = np.unique(model.score[model.score >= model.score[event].min()])
        yield from self._swept(CRUDE, self._rows(CRUDE, distinct))
        yield from self._groups()
        if not model.marker:
            yield from self._calibration(whole, measures)
        records = ({"measure": name, **each.as_record()} for name, each in measures.items())
        yield "measures", pd.DataFrame(records)

    def _rows(self, basis: str, thresholds: Floats) -> pd.DataFrame:
        if basis == HORIZON:  # its cells are weighted already
            rows, weight = self.by_horizon.sweep(thresholds), 1.0
        else:
            rows = crude_sweep(self.model.score, self.people.event, thresholds)
            weight = self.cohort.non_event_weight
        return rows if self.model.marker else with_net_benefit(rows, weight)

    def _swept(self, basis: str, swept: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
        targets = {f"at_{name}": cut for name, cut in self.cuts.items()}
        targets |= {} if self.model.marker else {"at_half": 0.5}
        chosen = with_exact_limits(self._rows(basis, self.model.cuts[::-1]))
        for table, rows in {
            "sweep": swept,
            "key_points": key_points(swept, targets),
            "at_thresholds": labelled(chosen, cut=list(self.cuts)),
        }.items():
            rows = rows.drop(columns=_WORKING).assign(threshold=self._shown(rows.threshold))
            yield table, labelled(rows, basis=basis)

    def _groups(self) -> Iterator[tuple[str, pd.DataFrame]]:
        model, cohort = self.model, self.cohort
        names, edges = ["low", *reversed(self.cuts)], [-math.inf, *model.cuts, math.inf]
        group = np.searchsorted(model.cuts, model.score, side="right")
        test = log_rank(cohort.exposed, group, len(names))
        table = labelled(test.groups, group=names)
        table["observed_risk"] = list(map(self.by_horizon.risk_between, edges, edges[1:]))
        if cohort.outcomes.competing:
            table["death_risk"] = list(
                map(cohort.deaths(model.score).risk_between, edges, edges[1:])
            )
        if not model.marker:
            totals = pd.Series(np.bincount(group, cohort.weights, len(names)))
            risks = np.bincount(group, cohort.weights * model.score, len(names))
            table["mean_risk"] = risks / totals
            exposure = cohort.weights * self._rate() * cohort.exposed.time
            table["expected_by_model"] = np.bincount(group, exposure, len(names))
        yield "groups", table
        times = _curve_times(self.people.times[-1], cohort.horizon)
        for number in np.unique(group):
            curve = self.people.take(group == number).kaplan_meier(times)
            curve.loc[curve.at_risk == 0, ["survival", "lb", "ub"]] = math.nan
            yield "kaplan_meier", labelled(curve, group=names[number])
        about = {
            "sign": model.sign,
            **{name: self._shown(self.cuts.get(name, math.nan)) for name in ("high", "middle")},
            "rates": ", ".join(f"{rate:g}" for rate in model.rates),
            **{f"log_rank_{part}": getattr(test, part) for part in ("chisq", "df", "p")},
        }
        yield "models", pd.DataFrame([about])

    def _calibration(
        self, swept: pd.DataFrame, measures: dict[str, Interval]
    ) -> Iterator[tuple[str, pd.DataFrame]]:
        """Adds its ratios to `measures`."""
        risk, cohort, events = self.model.score, self.cohort, self.people.event.sum()
        crude = cumulative(risk, self.people.event, cohort.weights)
        falling = swept.iloc[::-1]
        above = np.searchsorted(-crude.risk, -falling.threshold, side="right")
        totals = {
            "risk": falling.threshold,
            "expected": np.append(0.0, crude.expected)[above],
            "observed": falling.true_positives,
        }
        for basis, rows in (HORIZON, pd.DataFrame(totals).dropna()), (CRUDE, crude):
            yield "cumulative", labelled(rows, basis=basis)
        curve = events_over_time(cohort.exposed, self._rate(), cohort.weights)
        yield "events_over_time", curve

        if mean_risk := float(np.average(risk, weights=cohort.weights)):
            ratio, variance = cohort.observed_risk / mean_risk, oe_variance(cohort.outcomes)
            measures["oe_ratio"] = Interval.log_normal(ratio, math.sqrt(variance))
        if not cohort.prevalence:
            measures["ipa"] = ipa(cohort.outcomes, risk).interval().within(-math.inf, 1)
        for name, observed, predicted, counts in (
            ("oe_over_time", curve.observed, curve.expected, curve.events.to_numpy()),
            ("oe_capped", curve.observed, curve.expected_capped, curve.events.to_numpy()),
            ("crude_oe", crude.observed, crude.expected, None),
        ):
            measures[name] = poisson_ratio(events, predicted.iloc[-1])
            measures[f"{name}_mean"] = mean_ratio(observed.to_numpy(), predicted.to_numpy(), counts)

    def _rate(self) -> Floats:
        return hazard_of(self.model.score) / self.cohort.horizon

    def _shown(self, threshold: float | pd.Series) -> float | pd.Series:
        return self.model.sign * threshold + 0.0  # never minus zero


def _curve_times(longest: float, horizon: float) -> Floats:
    """Multiples of a round step, so that the numbers at risk can stand under round times."""
    step = 10.0 ** math.floor(math.log10(longest / CURVE_POINTS))
    step *= next(size for size in (5, 2, 1) if longest / (step * size) >= CURVE_POINTS - 1)
    return np.union1d(np.round(np.arange(longest / step) * step, 12), [horizon, longest])


def _notices(
    cohort: WeightedCohort, models: Sequence[Scored], groups: pd.DataFrame, binary: bool
) -> Iterator[str]:
    yield from few_people(cohort.outcomes, " by the horizon" * (not binary))
    for model in models:
        if len(model.rates) > model.cuts.size:
            yield f"{model.name}: both rates give the same threshold, so there are two groups."
        if model.sign < 0:
            yield f"{model.name} is lower in people with the event, so low values are high risk."
    for row in groups.itertuples():
        if not row.people:
            yield f"{row.model}: nobody is in the {row.group} group. Choose another threshold."
        elif math.isnan(row.observed_risk):
            yield (
                f"{row.model}: nobody in the {row.group} group is followed to the horizon, so its "
                "risk by then is unknown. Choose an earlier horizon or another threshold."
            )
