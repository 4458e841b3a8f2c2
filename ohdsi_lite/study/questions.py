"""A `[[questions]]` table: what is asked, of which analyses, and what it has of its own."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Annotated, Any

from pydantic import Field

from ohdsi_lite.controls.settings import MAX_CONTROLS, Distinct, NegativeOutcome
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.io.settings import ConceptId, Days, Label, Name, Settings, validated

MAX_QUESTIONS = 20_000
MAX_EXPOSURES = 100
MAX_OUTCOMES = 20_000

Names = Annotated[list[Name], Field(min_length=1), Distinct]
# By key, in the form of the stored protocol: the settings in which an outcome leaves its analysis.
OwnSettings = dict[str, Any]


class OutcomeWindow(Settings):
    start: Name | None = None
    """The first day, as in an analysis's time_at_risk."""
    end: Name | None = None
    """The last day, as in an analysis's time_at_risk."""


class OutcomeSettings(Settings):
    analyses: Names | None = None
    """Those of the question's analyses that study it; by default all."""
    prior_outcome_days: Days | None = None
    """Its own look-back, in place of the analysis's."""
    time_at_risk: OutcomeWindow | None = None
    """Its own first or last day at risk, in place of the analysis's."""

    def written(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"analyses"})


class QuestionSettings(Settings):
    target: Name
    comparator: Name | None = None
    nesting: Name | None = None
    outcomes: Annotated[list[Name], Field(max_length=MAX_OUTCOMES)]
    label: Label | None = None
    """Text to show with its answers. It is no part of the protocol hash."""
    analyses: Names | None = None
    """The analyses that answer it; by default all that can."""
    negative_outcomes: (
        Annotated[list[NegativeOutcome], Field(max_length=MAX_CONTROLS), Distinct] | None
    ) = None
    """Its own negative controls, in place of the study's: concept ids and cohorts, or a file."""
    exclude_covariates: list[ConceptId] | None = None
    """Concept ids, or a file of them, to add to each analysis's covariates.exclude."""
    include_covariates: list[ConceptId] | None = None
    """Concept ids, or a file of them, to add to each analysis's covariates.only."""
    outcome_settings: dict[Name, OutcomeSettings] | None = None
    """What an outcome or a negative control has of its own, by its name or concept id. Bias depends
    on these settings, so the controls are estimated again with them. A Strategus results folder has
    no place for those second estimates."""
    # That a site skips a question shows in its bundle, so finer steps would give its counts away.
    min_arm_size: Annotated[int, Field(ge=100, multiple_of=100)] | None = None
    """Skip the question where an arm's cohort has fewer people. A multiple of 100."""

    @property
    def arms(self) -> list[str]:
        return [name for name in (self.target, self.comparator) if name]

    def cohort_names(self) -> list[str]:
        return [*self.arms, *filter(None, [self.nesting]), *self.outcomes]

    def answered_by(self, name: str, settings: AnalysisSettings) -> bool:
        if self.analyses is not None:
            return name in self.analyses
        return bool(self.comparator) or not DESIGNS[settings.design].needs_comparator

    def studies(self, outcome: int | str, analysis: str) -> bool:
        """Whether an analysis that answers the question takes in this outcome or control."""
        chosen = self.of_outcome(outcome).analyses
        return chosen is None or analysis in chosen

    def of_outcome(self, outcome: int | str) -> OutcomeSettings:
        return (self.outcome_settings or {}).get(str(outcome), _NOTHING_OF_ITS_OWN)


_NOTHING_OF_ITS_OWN = OutcomeSettings()


def merged(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, unless they name different methods."""
    if "method" in own and own["method"] != inherited.get("method"):
        return own
    both_tables = {
        key: merged(inherited[key], value)
        for key, value in own.items()
        if isinstance(value, dict) and isinstance(inherited.get(key), dict)
    }
    return inherited | own | both_tables


def with_own(
    settings: AnalysisSettings, written: Mapping[str, Any], faults: list[str]
) -> AnalysisSettings:
    """The analysis with an outcome's settings over its own, a table's key by key."""
    if not written:
        return settings
    table = settings.model_dump(mode="json", exclude_unset=True, exclude={"covariates"})
    changed = validated(type(settings), merged(table, dict(written)), "", faults) or settings
    return changed.model_copy(update={"covariates": settings.covariates})


def own_settings(settings: AnalysisSettings, written: Mapping[str, Any]) -> OwnSettings:
    """Those of the written settings that the analysis does not have anyway."""
    if not written:
        return {}
    usual, own = (
        each.model_dump(mode="json", include=set(written), exclude_none=True)
        for each in (settings, with_own(settings, written, []))
    )
    return {key: value for key, value in own.items() if value != usual[key]}


class _Exposures(Settings):
    exposures: Annotated[list[Name], Field(max_length=MAX_EXPOSURES)]


def expanded(table: Any, where: str, faults: list[str]) -> Iterator[QuestionSettings]:
    """The table's question, or with `exposures` one for each pair of them."""
    if not (isinstance(table, dict) and "exposures" in table):
        yield from filter(None, [validated(QuestionSettings, table, where, faults)])
        return
    rest = dict(table)
    if not (listed := validated(_Exposures, {"exposures": rest.pop("exposures")}, where, faults)):
        return
    names = listed.exposures
    if rest.keys() & {"target", "comparator"}:
        faults.append(f"{where}.exposures: it replaces target and comparator. Remove those.")
    elif len(set(names)) < max(len(names), 2):
        faults.append(f"{where}.exposures: list two or more cohorts, each once.")
    elif first := validated(QuestionSettings, rest | {"target": names[0]}, where, faults):
        for target, comparator in combinations(names, 2):
            yield first.model_copy(update={"target": target, "comparator": comparator})
