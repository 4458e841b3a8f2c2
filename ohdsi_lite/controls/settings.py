"""The `[controls]` table of a study file."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition, EventTable, Occurrence, SetItem
from ohdsi_lite.io.settings import ConceptId, Name, Settings, number_or_name

MAX_CONTROLS = 20_000


def _distinct(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, int) else value


def _as_table(value: Any) -> Any:
    return {"target": value} if isinstance(value, int) else value


Distinct = AfterValidator(_distinct)
# A concept id, or the name of a cohort.
NegativeOutcome = Annotated[ConceptId | Name, number_or_name(ConceptId)]
ConceptIds = Annotated[list[ConceptId], BeforeValidator(_listed)]


class ControlExposure(Settings):
    """Drugs to put in the place of a question's. A design with two arms needs a comparator."""

    target: Annotated[ConceptIds, Field(min_length=1)]
    comparator: ConceptIds = Field(default=[])
    nesting: ConceptIds = Field(default=[])

    def concept_ids(self) -> list[int]:
        return [*self.target, *self.comparator, *self.nesting]


class ExposureControl(ControlExposure):
    # The outcome cohort that it has no effect on; all of the study's if none is named.
    outcome: Name | None = None


class ControlSettings(Settings):
    # A study file may name a file for either list; it is read before this model sees it.
    negative_outcomes: Annotated[list[NegativeOutcome], Distinct] = Field(
        default=[], max_length=MAX_CONTROLS
    )
    # The lines of an ATLAS export that say other than "with its descendants".
    outcome_set: Annotated[list[SetItem], Field(max_length=MAX_CONTROLS)] | None = None
    negative_exposures: Annotated[
        list[Annotated[ExposureControl, BeforeValidator(_as_table)]], Distinct
    ] = Field(default=[], max_length=MAX_CONTROLS)
    positive_effect_sizes: Annotated[list[Annotated[float, Field(gt=1, le=20)]], Distinct] = Field(
        default=[1.5, 2.0, 4.0], max_length=10
    )
    min_events_to_model: Annotated[int, Field(ge=10)] = 100
    min_events_to_inject: Annotated[int, Field(ge=5)] = 25
    descendants: bool = True
    """false takes each negative outcome's concept alone, without its descendants."""
    tables: list[EventTable] = Field(default=[])
    """The tables in which to look for the negative outcomes' concepts. By default all six."""
    occurrence: Occurrence = "days"
    """days: each day with a record is an event. first: a person's earliest. all: each record."""
    overlapping: Literal["leave_out", "as_outcome"] = "leave_out"
    """What becomes of a negative outcome that shares concepts with an outcome of the study.
    as_outcome estimates it as one more outcome, which is blinded and calibrates nothing."""

    def outcome(self, concept: int) -> CohortDefinition:
        """The records that count as a negative outcome."""
        lines = self.outcome_set or []
        own = [line for line in lines if line.concept_id == concept and not line.excluded]
        excluded = [line for line in lines if line.excluded]
        rule: dict[str, Any] = {"tables": self.tables, "occurrence": self.occurrence}
        if not (own or excluded):
            return CohortDefinition(concepts=[concept], descendants=self.descendants, **rule)
        own = own or [SetItem(concept_id=concept, descendants=self.descendants)]
        return CohortDefinition(sets={"concepts": own + excluded}, **rule)

    def for_synthesis(self) -> "ControlSettings":
        """Without the lists, which no positive control depends on."""
        return self.model_copy(
            update={"negative_outcomes": [], "negative_exposures": [], "outcome_set": None}
        )
