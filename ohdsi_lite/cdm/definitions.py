"""What a study file says about cohorts and covariates. Light enough for `--help` to import."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from ohdsi_lite.cdm.schema import ERA_GAP_DAYS
from ohdsi_lite.settings import ConceptId, Days, Settings

# The key of a definition, with the domain of its concepts and the table of its records.
EVENT_KEYS = {
    "drugs": ("Drug", "drug_exposure"),
    "conditions": ("Condition", "condition_occurrence"),
    "procedures": ("Procedure", "procedure_occurrence"),
    "measurements": ("Measurement", "measurement"),
    "observations": ("Observation", "observation"),
    "devices": ("Device", "device_exposure"),
}
ENTRY_KEYS = (*EVENT_KEYS, "concepts")

CovariateGroup = Literal[
    "demographics",
    "conditions",
    "drugs",
    "procedures",
    "devices",
    "measurements",
    "observations",
    "scores",
]


class CohortDefinition(Settings):
    """Who enters a cohort, and when. Every concept stands for its descendants too."""

    drugs: list[ConceptId] = Field(default=[])
    conditions: list[ConceptId] = Field(default=[])
    procedures: list[ConceptId] = Field(default=[])
    measurements: list[ConceptId] = Field(default=[])
    observations: list[ConceptId] = Field(default=[])
    devices: list[ConceptId] = Field(default=[])
    concepts: list[ConceptId] = Field(default=[])
    exclude: list[ConceptId] = Field(default=[])
    visits: list[ConceptId] = Field(default=[])
    gap_days: Days = ERA_GAP_DAYS

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if not self.entry_concepts():
            raise ValueError(f"name at least one concept, under {_either(ENTRY_KEYS)}")
        if self.gap_days != ERA_GAP_DAYS and not self.drugs:
            raise ValueError("gap_days joins drug exposures into eras: name drugs, or remove it")
        return self

    @property
    def has_duration(self) -> bool:
        """Whether entries are spans of time, and not the single days of records."""
        return bool(self.drugs)

    def entry_concepts(self) -> dict[str, list[int]]:
        """The concepts that put a person in the cohort, under each key that has any."""
        return {key: getattr(self, key) for key in ENTRY_KEYS if getattr(self, key)}

    def concept_ids(self) -> list[int]:
        """Every concept that is named, exclusions and visits too."""
        return sorted(set().union(*self.entry_concepts().values(), self.exclude, self.visits))

    def describe(self, names: Mapping[int, str]) -> str:
        def listed(ids: Sequence[int]) -> str:
            return _either([names.get(each, f"concept {each}") for each in dict.fromkeys(ids)])

        entries = [
            f"eras of {listed(ids)}, bridging gaps of up to {self.gap_days} days"
            if key == "drugs"
            else f"days with {_RECORD_WORDS[key]} of {listed(ids)}"
            for key, ids in self.entry_concepts().items()
        ]
        clauses = [", and ".join(entries)]
        if self.exclude:
            clauses.append(f"leaving out {listed(self.exclude)}")
        if self.visits:
            clauses.append(f"only during a visit of the kind {listed(self.visits)}")
        sentence = "; ".join(clauses)
        return f"{sentence[0].upper()}{sentence[1:]} (descendants included)."


class CovariateSettings(Settings):
    include: list[CovariateGroup] = Field(default=list(get_args(CovariateGroup)), min_length=1)
    exclude: list[ConceptId] = Field(default=[])
    exclude_ids: list[Annotated[int, Field(gt=0, lt=2**63)]] = Field(default=[])
    long_term_days: Days = 365
    short_term_days: Days = 30

    @model_validator(mode="after")
    def _windows_nest(self) -> Self:
        if self.short_term_days > self.long_term_days:
            raise ValueError("short_term_days must not be more than long_term_days")
        return self


_RECORD_WORDS = {
    "conditions": "a diagnosis",
    "procedures": "a procedure",
    "measurements": "a measurement",
    "observations": "an observation",
    "devices": "a device record",
    "concepts": "any record",
}


def _either(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]
