"""The model file: which Cox model to fit, before any coefficient is known."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.settings import Name, Settings
from ohdsi_lite.prediction.predictors import Coding, Knots, Rising
from ohdsi_lite.prediction.stats.coarsening import coarse_centiles
from ohdsi_lite.stats.splines import quantile_knots

PLOT_KNOTS = 5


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
