"""The plan of a surveillance."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field, field_validator

from ohdsi_lite.io.settings import Date, Settings
from ohdsi_lite.report.formats import counted

MAX_PLANNED_LOOKS = 120


class SignalRule(Settings):
    alpha: Annotated[float, Field(ge=0.001, le=0.25)] = 0.05
    minimum_events: Annotated[int, Field(ge=1, le=1_000)] = 1
    expected_events: Annotated[float, Field(gt=0, le=100_000)] | None = None

    def for_controls(self) -> "SignalRule":
        """Their events are of any frequency, so they are projected at their own pace."""
        return self.model_copy(update={"expected_events": None})

    def describe(self, looks: int) -> str:
        size = f", or to {self.expected_events or 0:g} expected events if that was more"
        return (
            f"We tested for a raised risk at up to {counted(looks, 'look')}, by the maximised "
            f"sequential probability ratio test, with an overall one-sided alpha of {self.alpha:g}"
            f" and at least {counted(self.minimum_events, 'exposed event')} for a signal. Each "
            "look took the critical value at which it and the looks to come would spend the alpha "
            f"that was left, projecting events at their pace so far"
            f"{size if self.expected_events else ''}. Calibrated critical values allowed for the "
            "bias that the negative controls showed at that look."
        )


class SurveillanceSettings(SignalRule):
    looks: list[Date] = Field(min_length=1, max_length=MAX_PLANNED_LOOKS)

    @field_validator("looks")
    @classmethod
    def _in_order(cls, looks: list[Date]) -> list[Date]:
        if any(later <= earlier for earlier, later in pairwise(looks)):
            raise ValueError("give each date once, the earliest first")
        return looks

    def in_words(self) -> str:
        span = " to ".join(dict.fromkeys(map(str, (self.looks[0], self.looks[-1]))))
        return (
            f"{counted(len(self.looks), 'look')} ({span}), with an overall alpha of {self.alpha:g}."
        )


def surveillance_methods(protocol: Mapping[str, Any]) -> list[str]:
    if "surveillance" not in protocol:
        return []
    plan = SurveillanceSettings.model_validate(protocol["surveillance"])
    dates = ", ".join(map(str, plan.looks))
    return [f"{plan.describe(len(plan.looks))} A look used only the data up to its date: {dates}."]
