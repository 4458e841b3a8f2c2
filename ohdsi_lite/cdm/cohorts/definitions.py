"""What a study file says about cohorts. Light enough for `--help` to import."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from ohdsi_lite.cdm.cohorts.atlas_expression import Expression
from ohdsi_lite.cdm.cohorts.steps import MAX_STEPS, SubsetStep, either
from ohdsi_lite.cdm.schema import ERA_GAP_DAYS
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest, short_digest
from ohdsi_lite.io.documents import parse_json, read_json_text, read_text
from ohdsi_lite.io.settings import ConceptId, Days, Label, Name, Settings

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
CONCEPT_KEYS = (*ENTRY_KEYS, "exclude", "visits")
_TABLE_NAME = re.compile(r"\w+(\.\w+){0,2}", re.ASCII)

# These say how a cohort is shown and numbered, and nothing of who is in it.
DISPLAY_KEYS = {"label", "cohort_id"}

EventTable = Literal[
    "condition_occurrence",
    "observation",
    "procedure_occurrence",
    "measurement",
    "device_exposure",
    "drug_exposure",
]
Occurrence = Literal["days", "first", "all"]

_ENDINGS = {"atlas": ".json", "sql": ".sql"} | dict.fromkeys(CONCEPT_KEYS, ".json")


class SetItem(Settings):
    """A line of a concept set, with the meaning that ATLAS gives it."""

    concept_id: Annotated[int, Field(ge=0, lt=2**31)]
    excluded: bool = False
    descendants: bool = False
    mapped: bool = False

    def describe(self, names: Mapping[int, str]) -> str:
        extras = ["descendants"] * self.descendants + ["source concepts"] * self.mapped
        name = names.get(self.concept_id, f"concept {self.concept_id}")
        return f"{name} with its {' and '.join(extras)}" if extras else f"{name} alone"


class Query(Settings):
    text: str

    @field_validator("text")
    @classmethod
    def _only_reads(cls, text: str) -> str:
        from ohdsi_lite.cdm.cohorts.query import parse_query

        with _as_value_error():
            parse_query(text)
        return text


@dataclass(frozen=True)
class _Links:
    """What a subset takes from the cohorts that it names."""

    identity: str
    cache_key: str
    inputs: Mapping[str, "CohortDefinition"] = field(compare=False, repr=False)


class CohortDefinition(Settings):
    """Who enters a cohort, and when. A concept in a list stands for its descendants too."""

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
    # The content of the concept-set files that the keys above name.
    sets: dict[str, list[SetItem]] = Field(default={})
    atlas: dict[str, Any] | None = None
    sql: Query | None = None
    table: str | None = None
    id: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    # The concepts whose records a query's or a table's entries stand for. They select nothing.
    defined_by: list[ConceptId] | None = None
    descendants: bool = True
    """false takes the listed concepts alone, without their descendants."""
    tables: list[EventTable] = Field(default=[])
    """The tables in which to look for what concepts lists. By default all six."""
    occurrence: Occurrence = "days"
    """days makes an entry for each day with a record, which lasts until the latest end of that
    day's records. first takes a person's earliest record, even outside observation, and all takes
    each record; those entries last one day."""
    death: bool = False
    """true makes an entry on the day of each person's death."""
    exposure: Name | None = None
    """On plain tables, the rows of people that have this exposure."""
    outcome: Name | None = None
    """On plain tables, the rows of events that have this outcome."""
    subset_of: Name | None = None
    """The cohort whose entries the steps under keep choose from."""
    keep: list[SubsetStep] = Field(default=[], max_length=MAX_STEPS)
    """A subset's steps, in order. Each picks a person's first or last entry, or tests entries."""
    label: Label | None = None
    """What reports show in place of the name. It is not part of the protocol hash."""
    cohort_id: Annotated[int, Field(ge=0, lt=2**53)] | None = None
    """Its cohort_definition_id in the private store. Such a cohort is always built, and all its
    entries are stored. It is not part of the protocol hash."""
    _links: _Links | None = PrivateAttr(default=None)

    @field_validator("atlas")
    @classmethod
    def _compiles(cls, expression: dict[str, Any] | None) -> dict[str, Any] | None:
        from ohdsi_lite.cdm.cohorts.atlas import vetted

        with _as_value_error():
            return None if expression is None else vetted(expression)

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if (self.table is None) != (self.id is None):
            advice = ". To number any other cohort, write cohort_id" * (self.table is None)
            raise ValueError(
                'table and id go together: { table = "results.cohort", id = 7 }' + advice
            )
        if self.keep and self.subset_of is None:
            raise ValueError("keep needs subset_of. Name the cohort that it chooses from")
        if self.table is not None and not _TABLE_NAME.fullmatch(self.table):
            raise ValueError("write table as name or schema.name, in letters, digits and _")
        if self.defined_by is not None and not self.is_opaque:
            raise ValueError("defined_by goes only with sql or table. Remove it")
        if self.is_imported or self.death or self.subset_of or self.is_plain:
            fields = type(self).model_fields.items()
            changed = [key for key, each in fields if getattr(self, key) != each.default]
            given = [k for k in changed if k not in ("id", "defined_by", "keep", *DISPLAY_KEYS)]
            if len(given) > 1:
                raise ValueError(f"{' and '.join(given)} cannot be combined. Keep one of them")
        else:
            self._check_lists()
        return self

    def _check_lists(self) -> None:
        for key, items in self.sets.items():
            if key not in CONCEPT_KEYS or getattr(self, key):
                raise ValueError(f"sets.{key} must stand in place of {either(CONCEPT_KEYS)}")
            if all(item.excluded for item in items):
                raise ValueError(f"the concept set under {key} includes nothing. Add a concept")
        if not self.entry_concepts():
            raise ValueError(
                f"name at least one concept, under {either(ENTRY_KEYS)}, "
                "or give atlas, sql, table, death or subset_of"
            )
        if self.gap_days != ERA_GAP_DAYS and not self.has_duration:
            raise ValueError("gap_days joins drug exposures into eras: name drugs, or remove it")
        if self.tables and not self.named("concepts"):
            raise ValueError("tables says where to look for concepts: list some, or remove it")
        if self.occurrence != "days" and self.has_duration:
            raise ValueError(
                "occurrence is for single records. For a first era, make a subset with "
                'keep = [{ entry = "first" }]'
            )
        if not self.descendants and not self.listed_ids():
            raise ValueError(
                "descendants is for lists of ids, as a set has its own flags. Remove it"
            )

    @property
    def input_names(self) -> list[str]:
        """The cohorts that a subset names."""
        others = [name for step in self.keep for name in step.others]
        return list(dict.fromkeys([self.subset_of, *others])) if self.subset_of else []

    def linked_to(self, cohorts: Mapping[str, "CohortDefinition"]) -> Self:
        """A subset that stands alone, since it holds the cohorts that it names."""
        if self.subset_of is None:
            return self
        inputs = {name: cohorts[name] for name in self.input_names}
        steps = [step.model_dump(mode="json", exclude_defaults=True) for step in self.keep]
        keys = {name: (each.cache_key, each.label) for name, each in inputs.items()}
        unnamed = [
            step
            | {k: [inputs[n].identity for n in step[k]] for k in {"in_any", "in_all"} & {*step}}
            for step in steps
        ]
        linked = self.model_copy()
        linked._links = _Links(
            short_digest(inputs[self.subset_of].identity, unnamed),
            digest(self.subset_of, steps, keys),
            inputs,
        )
        return linked

    @property
    def inputs(self) -> Mapping[str, "CohortDefinition"]:
        return self._links.inputs if self._links else {}

    @property
    def input_labels(self) -> dict[str, str]:
        return {name: each.label or name for name, each in self.inputs.items()}

    @property
    def root(self) -> "CohortDefinition":
        """The cohort whose entries these are, and so whose concepts: no subset changes them."""
        return self if self.subset_of is None else self.inputs[self.subset_of].root

    @property
    def identity(self) -> str:
        """Follows who is in the cohort, and no name. Seeds are made from it."""
        return self._links.identity if self._links else self.cache_key[:12]

    @property
    def cache_key(self) -> str:
        """Also follows the names and labels in a subset, which its attrition shows."""
        if self._links:
            return self._links.cache_key
        return digest(self.model_dump(exclude_defaults=True, exclude=DISPLAY_KEYS))

    @property
    def sole_concept(self) -> int | None:
        """The concept that the cohort is of, if it names just one."""
        named = [concept for ids in self.entry_concepts().values() for concept in ids]
        return named[0] if len(named) == 1 else None

    @property
    def is_imported(self) -> bool:
        """Whether the entries come from ATLAS's logic, a query or a table."""
        return self.atlas is not None or self.is_opaque

    @property
    def is_plain(self) -> bool:
        """Whether the entries are rows of plain tables."""
        return bool(self.exposure or self.outcome)

    @property
    def is_opaque(self) -> bool:
        """Whether only `defined_by` can tell which concepts make the entries."""
        return self.sql is not None or self.table is not None

    @property
    def has_duration(self) -> bool:
        """Whether entries are spans of time, and not the single days of records."""
        if self.subset_of is not None:
            return self.root.has_duration
        if self.atlas is not None:
            return Expression(self.atlas).has_duration
        if self.sql is not None:
            from ohdsi_lite.cdm.cohorts.query import parse_query

            return parse_query(self.sql.text).has_end
        return self.table is not None or bool(self.exposure or self.named("drugs"))

    def named(self, key: str) -> list[int]:
        """The concepts that a key's list or set includes by name."""
        if key in self.sets:
            return [item.concept_id for item in self.sets[key] if not item.excluded]
        return list(getattr(self, key))

    def entry_concepts(self) -> dict[str, list[int]]:
        """The named concepts under each key that puts a person in the cohort."""
        return {key: ids for key in ENTRY_KEYS if (ids := self.named(key))}

    def concept_ids(self) -> list[int]:
        """Every concept that is named, exclusions and visits too."""
        in_sets = {item.concept_id for items in self.sets.values() for item in items}
        return sorted(self.listed_ids() | in_sets | Expression(self.atlas or {}).concept_ids())

    def listed_ids(self) -> set[int]:
        """The concepts in plain lists, which stand for their descendants too."""
        return set(self.defined_by or ()).union(*(getattr(self, key) for key in CONCEPT_KEYS))

    def describe(self, names: Mapping[int, str]) -> str:
        """A sentence. A query follows it in full, on lines of its own."""
        if self.subset_of is not None:
            shown = self.input_labels
            kept = "; then ".join(step.describe(shown) for step in self.keep) or "every entry"
            return f"A subset of {shown[self.subset_of]}: {kept}."
        if self.exposure:
            return f"The rows of people whose exposure is “{self.exposure}”."
        if self.outcome:
            return f"The rows of events whose outcome is “{self.outcome}”."
        if self.death:
            return "The day of death."
        if self.atlas is not None:
            return Expression(self.atlas).describe()
        told = f", defined by {self._listed('defined_by', names)}" if self.defined_by else ""
        if self.sql is not None:
            return f"The rows of this query{told}.\n{self.sql.text}"
        if self.table is not None:
            return f"Cohort {self.id} of the site's table {self.table}{told}."
        entries = [
            f"eras of {self._listed(key, names)}, bridging gaps of up to {self.gap_days} days"
            if key == "drugs"
            else f"days with {_RECORD_WORDS[key]} of {self._listed(key, names)}"
            + (f" in {either(self.tables)}" if key == "concepts" and self.tables else "")
            for key in self.entry_concepts()
        ]
        clauses = [", and ".join(entries)]
        if self.named("exclude"):
            clauses.append(f"leaving out {self._listed('exclude', names)}")
        if self.named("visits"):
            clauses.append(f"only during a visit of the kind {self._listed('visits', names)}")
        if self.occurrence != "days":
            clauses.append(_OCCURRENCE_WORDS[self.occurrence])
        sentence = "; ".join(clauses)
        ending = "" if self.sets else f" (descendants {'not ' * (not self.descendants)}included)"
        return f"{sentence[0].upper()}{sentence[1:]}{ending}."

    def _listed(self, key: str, names: Mapping[int, str]) -> str:
        ids = dict.fromkeys(getattr(self, key))
        if not self.sets:
            return either([names.get(each, f"concept {each}") for each in ids])
        items = self.sets.get(key) or [
            SetItem(concept_id=each, descendants=self.descendants) for each in ids
        ]
        included = either([item.describe(names) for item in items if not item.excluded])
        excluded = [item.describe(names) for item in items if item.excluded]
        return f"{included} (but not {either(excluded)})" if excluded else included


_RECORD_WORDS = {
    "conditions": "a diagnosis",
    "procedures": "a procedure",
    "measurements": "a measurement",
    "observations": "an observation",
    "devices": "a device record",
    "concepts": "any record",
}
_OCCURRENCE_WORDS = {"first": "only a person's first", "all": "each record counted"}


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ValueError(" ".join(error.faults).removesuffix(".")) from None


def with_files_read(table: Any, folder: Path) -> Any:
    """The table with each file's content in place of its name, so that the study stands alone."""
    if not isinstance(table, dict):
        return table
    read, faults = dict(table), []
    for key, name in table.items():
        if key not in _ENDINGS or not isinstance(name, str):
            continue
        if not name.lower().endswith(_ENDINGS[key]):
            ids = ", or list concept ids in square brackets" * (key in CONCEPT_KEYS)
            faults.append(f"{key}: name a file that ends in {_ENDINGS[key]}{ids}.")
            continue
        try:
            # In JSON from ATLAS, only names have letters that another encoding could change.
            read_file = read_text if key == "sql" else read_json_text
            _read_into(read, key, read_file(folder / name.replace("\\", "/")))
        except InputError as error:
            faults += [f"{key} = {name!r}: {fault}" for fault in error.faults]
    if faults:
        raise InputError(faults)
    return read


def _read_into(table: dict[str, Any], key: str, text: str) -> None:
    # Imported here, since most studies name no file and the parsers are slow to load.
    from ohdsi_lite.cdm.cohorts.atlas import vetted, vetted_items
    from ohdsi_lite.cdm.cohorts.query import parse_query

    if key == "sql":
        parse_query(text)
        table[key] = {"text": text.strip()}
        return
    expression = _expression(text)
    if key == "atlas":
        if "items" in expression:
            raise InputError("This is a concept set. Name it under a key such as conditions.")
        table[key] = vetted(expression)
        return
    if "PrimaryCriteria" in expression:
        raise InputError("This is a cohort definition. Name it under atlas.")
    items = [
        {
            "concept_id": item["concept"]["CONCEPT_ID"],
            "excluded": item.get("isExcluded", False),
            "descendants": item.get("includeDescendants", False),
            "mapped": item.get("includeMapped", False),
        }
        for item in vetted_items(expression)
    ]
    del table[key]
    if isinstance(sets := table.get("sets", {}), dict):
        table["sets"] = sets | {key: items}


def _unboxed(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _expression(text: str) -> dict[str, Any]:
    """WebAPI wraps the expression in an object with its name, sometimes as text."""
    try:
        found = _unboxed(parse_json(text))
        if isinstance(found, dict):
            found = _unboxed(found.get("expression", found))
        if isinstance(found, str):
            found = parse_json(found)
    except ValueError as error:
        raise InputError(f"This is not valid JSON: {error}. Export it from ATLAS again.") from None
    if not isinstance(found, dict):
        raise InputError("This is not an ATLAS export. Copy the JSON from ATLAS's Export tab.")
    return found
