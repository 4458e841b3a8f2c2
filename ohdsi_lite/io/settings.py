"""The base of every table that users write in a study or site file."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MAX_DAYS = 99_999

ConceptId = Annotated[int, Field(gt=0, lt=2**31)]
Days = Annotated[int, Field(ge=0, le=MAX_DAYS)]
Name = Annotated[str, Field(min_length=1, max_length=200)]


class Settings(BaseModel):
    """Strict, so that a misspelt key or `washout_days = true` is a fault and not a default."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)
