"""Builds a study's cohorts. Those defined by concepts share one scan of each table.

An imported cohort's rows come from an ATLAS definition, a query or a table.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.cohorts import sampling
from ohdsi_lite.cdm.cohorts.atlas import CODESETS, COHORT, cohort_steps, concept_set_select
from ohdsi_lite.cdm.cohorts.atlas_expression import Expression, Json
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import Members, in_atlas_form, set_members, tables_for
from ohdsi_lite.cdm.cohorts.query import END, NEEDED, parse_query
from ohdsi_lite.cdm.cohorts.subsets import BASE_TABLE, Recipe, staged_subsets
from ohdsi_lite.cdm.schema import RECORDS, cdm_columns
from ohdsi_lite.cdm.source import Cdm, render
from ohdsi_lite.cdm.vocabulary import concepts
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest

_TABLE_NUMBERS = {table: number for number, table in enumerate(RECORDS)}
_STEP_TYPES = {
    "cohort_definition_id": "int64",
    "step": "int64",
    "description": "object",
    "entries": "int64",
    "persons": "int64",
}

TABLE_COLUMNS = ("cohort_definition_id", *NEEDED, END)
# By the name of the count in sql/imported/counts.sql.
_CLEANING = {
    "given": "Rows as defined",
    "usable": "Of a known person, with a start date",
    "merged": "Overlapping rows merged",
}


class Step(NamedTuple):
    """What is left of a cohort after one of its own rules."""

    description: str
    entries: int
    persons: int


def build_cohorts(
    cdm: Cdm,
    definitions: Mapping[int, CohortDefinition],
    *,
    of_people_in: Collection[int] | None,
    whole: Collection[int] = (),
    samplings: Collection[sampling.Sampling] = (),
    seed: int = 1,
    labels: Mapping[int, str] | None = None,
    admit: Callable[[int, int], None] | None = None,
) -> dict[str, pd.DataFrame]:
    """The entries, observation and deaths of the people in `of_people_in`, and all cohorts' sizes.

    `samplings` add the people whom they draw by the `seed`, and the `strata` that decide how many.
    `other_entries` are everybody else's in the cohorts `whole`. `steps` is what is left of an
    imported cohort or a subset after each of its own rules. `labels` say whose definition it is
    that the database stops at. `admit` is told the numbers of people and of entries, and may refuse
    them before they are fetched.
    """
    recipe = Recipe(definitions)
    wanted, whole = set(definitions if of_people_in is None else of_people_in), set(whole)
    asked = {
        "cohort_definition_id": pa.array(list(definitions), pa.int64()),
        "selects_people": pa.array([number in wanted for number in definitions], "bool"),
        "is_whole": pa.array([number in whole for number in definitions], "bool"),
    }
    with ExitStack() as stack:
        keep = stack.enter_context
        bases = BASE_TABLE if recipe.rounds else "cohort_entry"
        steps = keep(_staged_bases(cdm, bases, recipe.bases, labels or {}))
        if recipe.rounds:
            tables = keep(staged_subsets(cdm, recipe))
            keep(cdm.staged("cohort_entry", "cohorts/all_stages", tables=tables))
        keep(cdm.uploaded("asked_cohort", pa.table(asked)))
        built, drawn = _drawn(cdm, samplings)
        everyone = of_people_in is None or drawn is None
        lots = {"lots": sampling.LOTS, "coefficients": sampling.coefficients(seed)}
        whom = {"everyone": everyone, "drawn": drawn or {}, "everybody": sampling.EVERYBODY}
        keep(cdm.staged("cohort_person", "cohorts/people", **whom, **lots))
        if admit:
            admit(*cdm.fetch("cohorts/load").to_pylist()[0].values())
        built |= {
            name: cdm.fetch(f"cohorts/{name}", others=False).to_pandas()
            for name in ("cohort", "observation", "death", "size")
        }
        if whole and not everyone:
            built["other_entries"] = cdm.fetch("cohorts/cohort", others=True).to_pandas()
    sizes: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
    sizes.update({n: (rows, people) for n, rows, people in built["size"].to_numpy().tolist()})
    for number, (base, trail) in recipe.trails.items():
        first, *own = (Step(words, *sizes[stage]) for words, stage in trail)
        steps[number] = [*(steps.get(base) or [first]), *own]
    rows = [
        (n, order, *step) for n in definitions for order, step in enumerate(steps.get(n, ()), 1)
    ]
    size = [(number, *sizes[number]) for number in sorted(definitions)]
    return built | {
        "size": pd.DataFrame(size, columns=built["size"].columns, dtype="int64"),
        "steps": pd.DataFrame(rows, columns=list(_STEP_TYPES)).astype(_STEP_TYPES),
    }


def _drawn(
    cdm: Cdm, samplings: Collection[sampling.Sampling]
) -> tuple[dict[str, pd.DataFrame], dict[int, int] | None]:
    """The strata, and the lots that any sample takes of a cohort; None if one takes all."""
    if not samplings:
        return {}, {}
    cohorts, drawn = sampling.counted_cohorts(samplings), dict[int, int]()
    strata = cdm.fetch("cohorts/strata", cohorts=cohorts, everybody=sampling.EVERYBODY).to_pandas()
    for each in samplings:
        if not (one_in := each.one_in(strata)):
            return {"strata": strata}, None
        drawn[each.among] = max(drawn.get(each.among, 0), sampling.lots_drawn(one_in))
    return {"strata": strata}, drawn


@contextmanager
def _staged_bases(
    cdm: Cdm, name: str, definitions: Mapping[int, CohortDefinition], labels: Mapping[int, str]
) -> Iterator[dict[int, list[Step]]]:
    """Keeps the entries of cohorts that are no subsets in `name`, and gives their attrition."""
    recorded = {n: each for n, each in definitions.items() if not each.is_imported}
    rules = _rules(cdm, recorded)
    used = set(rules["table_number"].unique().to_pylist())
    tables = {table: number for table, number in _TABLE_NUMBERS.items() if number in used}
    settings = {
        "cohort_definition_id": pa.array(list(recorded), pa.int64()),
        "gap_days": pa.array([each.gap_days for each in recorded.values()], pa.int32()),
        "occurrence": pa.array([each.occurrence for each in recorded.values()], pa.string()),
        "needs_visit": pa.array([bool(each.named("visits")) for each in recorded.values()], "bool"),
    }
    imported, steps = {}, {}
    with ExitStack() as stack:
        keep = stack.enter_context
        for number, definition in definitions.items():
            if definition.is_imported:
                # The checks and the run both need them, and these are the costly ones.
                stage = partial(staged_entries, cdm, definition=definition)
                try:
                    imported[number], steps[number] = cdm.held(definition.cache_key, stage)
                except InputError as error:
                    where = f"{labels[number]}: " if number in labels else ""
                    raise InputError(where + fault for fault in error.faults) from None
        keep(cdm.uploaded("cohort_setting", pa.table(settings)))
        keep(cdm.uploaded("cohort_concept", rules))
        keep(cdm.staged("cohort_record", "cohorts/records", tables=tables))
        keep(
            cdm.staged(
                "recorded_entry" if imported else name,
                "cohorts/entries",
                occurrences={each.occurrence for each in recorded.values()},
                of_deaths=[number for number, each in recorded.items() if each.death],
            )
        )
        if imported:
            keep(cdm.staged(name, "imported/all_entries", imported=imported))
        yield steps


def _rules(cdm: Cdm, definitions: Mapping[int, CohortDefinition]) -> pa.Table:
    """A row for each concept that a cohort looks for in a table."""
    named = {concept for each in definitions.values() for concept in each.concept_ids()}
    found = Members(cdm, definitions.values())
    known = concepts(cdm, named)
    ingredients = set(known.concept_id[known.concept_class_id == "Ingredient"])
    rows = []
    for number, definition in definitions.items():
        for key in definition.entry_concepts():
            members = found.counted(definition, key)
            sought = dict.fromkeys(tables_for(key, definition, cdm.filled, ingredients), members)
            if "drug_era" in sought:
                lacking = cdm.without_eras
                sought["drug_exposure"] = set(lacking.drug_id[lacking.ingredient_id.isin(members)])
            for table, ids in sought.items():
                rows += [(number, _TABLE_NUMBERS[table], each, key == "drugs") for each in ids]
        visits = found.under(definition, "visits")
        rows += [(number, _TABLE_NUMBERS["visit_occurrence"], each, False) for each in visits]
    schema = pa.schema(
        {
            "cohort_definition_id": pa.int64(),
            "table_number": pa.int32(),
            "concept_id": pa.int64(),
            "makes_eras": pa.bool_(),
        }
    )
    return pa.table([[row[index] for row in rows] for index in range(len(schema))], schema=schema)


@contextmanager
def staged_entries(cdm: Cdm, name: str, definition: CohortDefinition) -> Iterator[list[Step]]:
    """Keeps the cohort's entries in the scratch table `name`, and gives its attrition."""
    with ExitStack() as kept:
        with ExitStack() as working:
            source, steps = _stage_rows(cdm, definition, working)
            has_end = definition.sql is None or definition.has_duration
            values = {"source": source, "has_end": has_end, "id": definition.id}
            working.enter_context(cdm.staged("imported_row", "imported/rows", **values))
            kept.enter_context(cdm.staged(name, "imported/entries"))
            counts = cdm.fetch("imported/counts", entries=name).to_pylist()
        by_stage = {row["stage"]: (row["entries"], row["persons"]) for row in counts}
        given, *cleaned = (Step(words, *by_stage[stage]) for stage, words in _CLEANING.items())
        changed = [
            s for s, before in zip(cleaned, [given, *cleaned], strict=False) if s[1:] != before[1:]
        ]
        if steps:
            given = given._replace(description="After the limit per person and the exit rules")
        yield [*steps, given, *changed] if steps or changed else []


def _stage_rows(cdm: Cdm, definition: CohortDefinition, stack: ExitStack) -> tuple[str, list[Step]]:
    if definition.atlas is not None:
        for table, select in cohort_steps(definition.atlas).items():
            stack.enter_context(
                cdm.uploaded(table, _codesets(cdm, definition.atlas))
                if table == CODESETS
                else cdm.staged_select(table, select)
            )
        return COHORT, _inclusion_steps(cdm, definition.atlas)
    if definition.sql is not None:
        select = parse_query(definition.sql.text).select
        stack.enter_context(cdm.staged_select("queried_cohort", select))
        return "queried_cohort", []
    stack.enter_context(cdm.borrowed("site_cohort", str(definition.table), TABLE_COLUMNS))
    return "site_cohort", []


def _codesets(cdm: Cdm, atlas: Json) -> pa.Table:
    """The rows of Circe's own query, which would scan the vocabulary anew for each set."""
    sets = atlas.get("ConceptSets", [])
    members = [sorted(set_members(cdm, each["expression"]["items"])) for each in sets]
    owners = np.array([each["id"] for each in sets], np.int64).repeat([*map(len, members)] or 0)
    return pa.table({"codeset_id": owners, "concept_id": pa.array(chain(*members), pa.int64())})


def _inclusion_steps(cdm: Cdm, atlas: Json) -> list[Step]:
    if not (rules := Expression(atlas).rule_names):
        return []
    [row] = cdm.fetch("imported/inclusion", rules=len(rules)).to_pylist()
    return [
        Step(description, row[f"entries_{met}"], row[f"persons_{met}"])
        for met, description in enumerate(["Entry events", *rules])
    ]


def fingerprint(cdm: Cdm, definitions: Iterable[CohortDefinition]) -> str:
    """The CDM's fingerprint, extended to all else that these cohorts read."""
    columns: dict[str, set[str]] = defaultdict(set)
    site_cohorts = set()
    for definition in definitions:
        if definition.table is not None:
            site_cohorts.add((definition.table, definition.id))
        for table, read in columns_read(definition):
            columns[table].update(read)
    parts = [cdm.fingerprint()]
    faults = []
    for table, read in sorted(columns.items()):
        try:
            select = f"SELECT {', '.join(sorted(read))} FROM {table}"
            parts.append(cdm.fingerprint_of(select, table))
        except InputError as error:
            faults += error.faults
    if faults:
        raise InputError(faults)
    parts += [_table_fingerprint(cdm, table, number) for table, number in sorted(site_cohorts)]
    return digest(parts) if len(parts) > 1 else parts[0]


def _table_fingerprint(cdm: Cdm, table: str, number: int | None) -> str:
    if not set(TABLE_COLUMNS) <= set(cdm.columns(table) or ()):
        return "unusable"  # The checks that follow name the fault, along with the study's others.
    with cdm.borrowed("site_cohort", table, TABLE_COLUMNS):
        rows = render("imported/rows", source="site_cohort", has_end=True, id=number)
        return cdm.fingerprint_of(rows)


def columns_read(definition: CohortDefinition) -> Iterator[tuple[str, Iterable[str]]]:
    if definition.sql is not None:
        for table in parse_query(definition.sql.text).tables:
            yield table, cdm_columns()[table]
    selects = [concept_set_select(in_atlas_form(items)) for items in definition.sets.values()]
    if definition.atlas is not None:
        selects += cohort_steps(definition.atlas).values()
    words = set(re.findall(r"\w+", " ".join(selects)))
    for table in words & cdm_columns().keys():
        yield table, words.intersection(cdm_columns()[table])
