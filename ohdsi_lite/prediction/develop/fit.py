"""The model file's plan for a Cox model, its fit, the checks of its form, and its optimism."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator
from scipy.special import ndtr

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.errors import InputError, NotEstimableError
from ohdsi_lite.io.settings import Name, Settings
from ohdsi_lite.prediction.model import (
    BaselineHazard,
    Coding,
    Death,
    Knots,
    Predictor,
    Rising,
    RiskModel,
    all_terms,
)
from ohdsi_lite.prediction.results import gathered, labelled
from ohdsi_lite.prediction.stats.coarsening import MIN_CELL_COUNT, coarse_centiles
from ohdsi_lite.prediction.stats.cox import (
    CoxModel,
    SplineShape,
    coefficients_over_time,
    proportional_hazards,
)
from ohdsi_lite.prediction.stats.follow_up import AtHorizon
from ohdsi_lite.prediction.stats.performance import CORRECTED, optimism, resamples
from ohdsi_lite.prediction.stats.predictions import Cause, fit_death, terms_for_death
from ohdsi_lite.prediction.time_units import TimeUnit
from ohdsi_lite.prediction.validate.measures import grid
from ohdsi_lite.prediction.validate.result import Validation
from ohdsi_lite.stats.splines import quantile_knots

PLOT_KNOTS = 5
EVENTS_A_TERM = 10


class PlannedPredictor(Coding):
    cap_centile: Annotated[float, Field(gt=50, lt=100)] | None = None
    knot_count: Annotated[int, Field(ge=3, le=7)] | None = None
    # For the plot of the predictor's shape; they do not change the model.
    plot_knots: Knots | None = None

    @model_validator(mode="after")
    def _said_once(self) -> Self:
        if self.cap is not None and self.cap_centile:
            raise ValueError("give cap or cap_centile, not both")
        if self.knots and self.knot_count:
            raise ValueError("give knots or knot_count, not both")
        if self.log and self.plot_knots and self.plot_knots[0] <= 0:
            raise ValueError("with log, plot_knots must be above 0")
        return self

    def settled(self, column: str, values: Floats) -> Coding:
        """With the cap and knots that these people's values give, rounded."""
        coding = Coding(**self.model_dump(include=set(Coding.model_fields)))
        if self.cap_centile:
            bounded = coding.bounded(values)
            centile = np.percentile(bounded, [self.cap_centile], method="inverted_cdf")
            cap = coarse_centiles(centile, bounded).item()
            if cap <= bounded.min():
                raise InputError(f"predictors.{column}: that cap leaves one value. Remove it.")
            coding = coding.model_copy(update={"cap": cap})
        if self.knot_count:
            bounded = coding.bounded(values)
            knots = coarse_centiles(quantile_knots(bounded, self.knot_count), bounded)
            if knots.size < 3:
                raise InputError(
                    f"predictors.{column}: too many people share a value for knots at centiles. "
                    "Give the knots themselves, or none."
                )
            coding = coding.model_copy(update={"knots": knots.tolist()})
        return coding

    def shape_knots(self, bounded: Floats) -> Floats:
        return np.array(self.plot_knots) if self.plot_knots else quantile_knots(bounded, PLOT_KNOTS)


class ModelPlan(Settings):
    name: Name = "Risk model"
    horizon: Annotated[float, Field(gt=0)]
    # Of the horizon and the times; by default, as the header of the times ends.
    time_unit: TimeUnit | None = None
    time: Name = "time"
    event: Name = "event"
    # The ends of the periods in which the model is fitted anew; by default, 1 and 2 horizons.
    epochs: Rising | None = None
    # Columns for Table 1, besides the predictors.
    describe: list[Name] = []
    predictors: Annotated[dict[Name, PlannedPredictor], Field(min_length=1)]

    @model_validator(mode="after")
    def _sound(self) -> Self:
        if self.time in self.predictors or self.event in self.predictors:
            raise ValueError("the time and the event cannot be predictors. Remove them")
        if self.epochs and self.epochs[0] <= 0:
            raise ValueError("epochs must end after time 0")
        return self


class FittedPlan:
    """The model is fitted to follow-up cut at the horizon. The checks of form see all of it."""

    def __init__(self, plan: ModelPlan, outcomes: AtHorizon, values: Mapping[str, Floats]) -> None:
        self._plan, self._outcomes, self._values = plan, outcomes, values
        self._codings = {c: each.settled(c, values[c]) for c, each in plan.predictors.items()}
        self.terms = all_terms(values, self._codings)
        self._names: list[str] = []
        self._places: dict[str, list[int]] = {}
        for column, coding in self._codings.items():
            start = len(self._names)
            self._names += coding.term_names(column)
            self._places[column] = list(range(start, len(self._names)))
        self._cox = CoxModel(outcomes.until_horizon, self.terms)
        try:
            self._fit = self._cox.fit()
        except NotEstimableError as reason:
            raise InputError(self._faults(reason)) from None
        if faults := list(self._rare()):
            raise InputError(faults)
        event, death = Cause.of(self._cox, self._fit.coefficients), None
        self._of_death: Flags | None = None
        if outcomes.competing:
            # The pair's risks follow the whole of both baselines, so it is coarse from the start.
            event, death = event.coarse(plan.horizon), self._death()
        self.model = RiskModel(
            name=plan.name,
            horizon=plan.horizon,
            time_unit=plan.time_unit,
            predictors={
                column: Predictor(**dict(self._codings[column]), coefficients=own)
                for column, own in self._by_predictor(event).items()
            },
            center=event.center,
            baseline_hazard=BaselineHazard.of(event.baseline),
            death=death,
        )

    def _by_predictor(self, cause: Cause) -> dict[str, list[float]]:
        return {column: cause.coefficients[own].tolist() for column, own in self._places.items()}

    def _death(self) -> Death:
        people = self._outcomes.until_horizon, self.terms
        enough = self._outcomes.died.sum() >= EVENTS_A_TERM
        self._of_death = terms_for_death(*people) if enough else np.zeros(len(self._names), bool)
        cause = fit_death(*people, self._of_death).coarse(self._plan.horizon)
        steps = BaselineHazard.of(cause.baseline)
        return Death(
            coefficients=self._by_predictor(cause), center=cause.center, baseline_hazard=steps
        )

    def _rare(self) -> Iterator[str]:
        """A coefficient that rests on a few people tells whether they had the event, and when."""
        why = f"Under {MIN_CELL_COUNT} people must not have a coefficient of their own."
        for column, coding in self._codings.items():
            counts = pd.Series(coding.bounded(self._values[column])).value_counts()
            for place, name in enumerate(coding.classes):
                if (count := counts.get(place, 0)) < MIN_CELL_COUNT:
                    yield f"predictors.{column}: '{name}' has {count}. {why} Merge that class."
            if not coding.classes and (count := counts.sum() - counts.max()) < MIN_CELL_COUNT:
                yield f"predictors.{column}: only {count} differ from the rest. {why} Remove it."

    def tables(
        self, outcomes: AtHorizon, apparent: Validation, bootstrap: int, seed: int
    ) -> dict[str, pd.DataFrame]:
        """`outcomes` are those that `apparent` rests on, which may allow for unequal loss."""
        draws = resamples(outcomes.case.size, bootstrap, seed)
        gaps = optimism(outcomes, self.terms, self._fit.coefficients, draws, self._of_death)
        internal = pd.DataFrame(
            {
                "metric": CORRECTED,
                "apparent": [apparent.interval(metric).estimate for metric in CORRECTED],
                "optimism": gaps.mean().to_numpy(),
            }
        )
        if self.model.death:  # the measures over the time range need a single hazard
            internal = internal[~internal.metric.str.endswith("_range")]
        se = np.sqrt(self._fit.covariance.diagonal())
        z = self._fit.coefficients / se
        terms = {"term": self._names, "coefficient": self._fit.coefficients, "se": se, "z": z}
        notices = self._notices(bootstrap - len(gaps))
        return {
            "fit": pd.DataFrame([self._summary(apparent) | {"refits": len(gaps)}]),
            "coefficients": pd.DataFrame(terms).assign(p=2 * ndtr(-np.abs(z))),
            "internal": internal.assign(corrected=internal.apparent - internal.optimism),
            "notices": pd.DataFrame({"message": notices}, dtype=object),
            **gathered([*self._shapes(), *self._drift(), *self._epochs()]),
        }

    def _faults(self, reason: NotEstimableError) -> list[str]:
        faults = []
        for column, coding in self._codings.items():
            values = self._values[column]
            for place, name in enumerate(coding.classes):
                if not self._outcomes.case[values == place].any():
                    faults.append(
                        f"predictors.{column}: none of the {np.sum(values == place):,} people in "
                        f"'{name}' has an event by the horizon. Merge that class with another."
                    )
            try:
                CoxModel(self._outcomes.until_horizon, coding.terms(values)).fit()
            except NotEstimableError as own:
                if not any(fault.startswith(f"predictors.{column}:") for fault in faults):
                    faults.append(f"predictors.{column}: {own} Remove or recode it.")
        return faults or [f"The model cannot be fitted. {reason} Remove a predictor."]

    def _summary(self, apparent: Validation) -> dict[str, Any]:
        people, events, terms = self.terms.shape[1], self._cox.event_times.size, len(self._names)
        null, score = self._cox.at_zero
        chisq = 2 * (self._fit.log_likelihood - null)
        return {
            "people": people,
            "events": events,
            "terms": terms,
            "log_likelihood": self._fit.log_likelihood,
            "lr_chisq": chisq,
            "score_chisq": score,
            "center": self.model.center,
            "dxy": 2 * apparent.interval("harrell_c").estimate - 1,
            "r2_nagelkerke": math.expm1(-chisq / people) / math.expm1(2 * null / people),
            "r2_adjusted_people": -math.expm1((terms - chisq) / people),
            "r2_adjusted_events": -math.expm1((terms - chisq) / events),
        }

    def _notices(self, failed: int) -> list[str]:
        notices, events, terms = [], self._cox.event_times.size, len(self._names)
        if events < EVENTS_A_TERM * terms:
            notices.append(f"{events:,} events are few for {terms} terms. Expect overfitting.")
        if self._of_death is not None and not self._of_death.all():
            unused = ", ".join(np.array(self._names)[~self._of_death])
            notices.append(f"The deaths are too few to show an effect of {unused} on death.")
        if failed:
            notices.append(
                f"The model could not be fitted to {failed:,} of the resamples, so its optimism "
                "is understated. Merge rare classes, or use fewer terms."
            )
        return notices

    def _shapes(self) -> Iterator[tuple[str, pd.DataFrame]]:
        for column, coding in self._codings.items():
            bounded = coding.bounded(self._values[column])
            knots = coding.scaled(self._plan.predictors[column].shape_knots(bounded))
            if coding.classes or min(knots.size, np.unique(bounded).size) < 3:
                continue
            with suppress(NotEstimableError):
                x = coding.scaled(bounded)
                shape = SplineShape(self._outcomes.follow_up, x, knots)
                shown = grid(bounded)
                curve = shape.at(coding.scaled(shown), float(np.median(x)))
                yield "shapes", labelled(curve, predictor=column, value=shown)
                test = shape.against_line.as_record()
                yield "linearity", pd.DataFrame([{"predictor": column, **test}])

    def _drift(self) -> Iterator[tuple[str, pd.DataFrame]]:
        groups = self._places | {"": list(range(len(self._names)))}
        whole = CoxModel(self._outcomes.follow_up, self.terms)
        for period, cox in {"horizon": self._cox, "all": whole}.items():
            with suppress(NotEstimableError):
                fit = cox.fit(self._fit.coefficients)
                tests = proportional_hazards(cox, fit, groups)
                rows = [{"predictor": name, **test.as_record()} for name, test in tests.items()]
                yield "proportional_hazards", labelled(pd.DataFrame(rows), period=period)
                if cox is whole:
                    times = grid(cox.event_times)
                    curves = coefficients_over_time(cox, fit, times)
                    for name, curve, one in zip(self._names, curves, fit.coefficients, strict=True):
                        yield "drift", labelled(curve, term=name, time=times).assign(constant=one)

    def _epochs(self) -> Iterator[tuple[str, pd.DataFrame]]:
        people, horizon = self._outcomes.follow_up, self._plan.horizon
        for start, end in pairwise([0, *(self._plan.epochs or [horizon, 2 * horizon]), math.inf]):
            still = people.time > (start or -1)
            if not still.any():
                return
            epoch = people.take(still).cut(end)
            rows = pd.DataFrame({"term": self._names, "coefficient": math.nan, "se": math.nan})
            with suppress(NotEstimableError):
                fit = CoxModel(epoch, self.terms[:, still]).fit()
                rows["coefficient"], rows["se"] = fit.coefficients, fit.covariance.diagonal() ** 0.5
            counts = {"people": len(epoch), "events": epoch.event.sum()}
            yield "epochs", labelled(rows, start=float(start), end=end, **counts)
