"""The `[controls]` table of a study file."""

from typing import Annotated

from pydantic import AfterValidator, Field

from ohdsi_lite.settings import ConceptId, Settings

MAX_CONTROLS = 5_000

_Distinct = AfterValidator(lambda values: list(dict.fromkeys(values)))


class ControlSettings(Settings):
    # A study file may name a CSV file here; it is read before this model sees it.
    negative_outcomes: Annotated[list[ConceptId], Field(max_length=MAX_CONTROLS), _Distinct] = (
        Field(default=[])
    )
    positive_effect_sizes: Annotated[
        list[Annotated[float, Field(gt=1, le=20)]], Field(max_length=10), _Distinct
    ] = Field(default=[1.5, 2.0, 4.0])
    min_events_to_model: Annotated[int, Field(ge=10)] = 100
    min_events_to_inject: Annotated[int, Field(ge=5)] = 25
