"""Checks our ATLAS cohorts against the SQL that OHDSI's PhenotypeLibrary ships.

    python -m benchmarks.phenotypes PhenotypeLibrary/inst [--count 100] [--ids 61 1071]

Every definition is vetted. Those that span the library's features are then run both ways, each on
a CDM generated from its own concepts, and must give the same people, starts and ends.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
from duckcdm import sqlrender

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ohdsi_lite.cdm.cohorts.atlas_expression import objects
from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.checks import definition_faults
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition, with_files_read
from ohdsi_lite.cdm.source import open_cdm
from ohdsi_lite.errors import InputError
from testbed.seeded_cdm import seeded_tables, write_database

STATISTICS = {
    "cohort": "subject_id BIGINT, cohort_start_date DATE, cohort_end_date DATE",
    "cohort_censor_stats": "lost_count BIGINT",
    "cohort_inclusion": "rule_sequence INT",
    "cohort_inclusion_result": "inclusion_rule_mask BIGINT, person_count BIGINT, mode_id INT",
    "cohort_inclusion_stats": "rule_sequence INT, person_count BIGINT, gain_count BIGINT, "
    "person_total BIGINT, mode_id INT",
    "cohort_summary_stats": "base_count BIGINT, final_count BIGINT, mode_id INT",
}


def features(expression):
    """Each key in use under each kind of object, with its value where that is a choice."""
    logic = {key: value for key, value in expression.items() if key != "ConceptSets"}
    found = {
        (kind, key, value if key in ("Type", "Op", "DateField", "CountColumn") else None)
        for kind, each in objects(logic)
        for key, value in each.items()
        if value and not key.isupper()
    }
    items = [each for kind, each in objects(expression) if kind == "items"]
    return found | {("items", key, None) for each in items for key in each if each[key] is True}


def spanning(definitions, count):
    """Three definitions for each feature, where there are as many, and the rest at random."""
    has = {number: features(each.atlas) for number, each in definitions.items()}
    seen, chosen = Counter(), []
    while has and len(chosen) < count:
        best = max(has, key=lambda number: sum(seen[each] < 3 for each in has[number]))
        if all(seen[each] >= 3 for each in has[best]):
            break
        seen.update(has.pop(best))
        chosen.append(best)
    return chosen + random.Random(0).sample(sorted(has), min(len(has), count - len(chosen)))


def shipped(database, script):
    """The script's entries, and its count of entry events by the rules that they meet."""
    names = dict.fromkeys(("cdm_database_schema", "vocabulary_database_schema"), "cdm.main")
    names |= dict.fromkeys(("target_database_schema", "results_database_schema"), "memory.main")
    rendered = sqlrender.render(script, target_cohort_table="cohort", target_cohort_id=1, **names)
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute(f"ATTACH '{database}' AS cdm (READ_ONLY)")
        for table, columns in STATISTICS.items():
            connection.execute(f"CREATE TABLE {table} (cohort_definition_id BIGINT, {columns})")
        connection.execute(sqlrender.translate(rendered, "duckdb"))
        entries = connection.execute(
            "SELECT subject_id, cohort_start_date - DATE '1970-01-01', "
            "cohort_end_date - DATE '1970-01-01' FROM cohort ORDER BY ALL"
        ).fetchall()
        masks = connection.execute(
            "SELECT inclusion_rule_mask, person_count FROM cohort_inclusion_result "
            "WHERE mode_id = 0"
        ).fetchall()
    return entries, masks


def depends_on_row_order(tables, script, expected):
    backwards = {name: table[::-1] if len(table) else table for name, table in tables.items()}
    with TemporaryDirectory() as folder:
        return shipped(write_database(backwards, Path(folder, "cdm.duckdb")), script)[0] != expected


def compare(definition, script, people):
    """The verdict, the number of entries, and whether inclusion counts were compared."""
    with TemporaryDirectory() as folder:
        tables = seeded_tables([definition.atlas], people)
        database = write_database(tables, Path(folder, "cdm.duckdb"))
        expected, masks = shipped(database, script)
        with open_cdm(str(database), threads=1, scratch=Path(folder)) as cdm:
            if faults := definition_faults(cdm, {"cohort": definition}):
                return f"FAULT {faults[0]}", len(expected), False
            built = build_cohorts(cdm, {1: definition}, of_people_in=None)
    ours = list(built["cohort"].iloc[:, 1:].itertuples(index=False, name=None))
    rules = len(definition.atlas.get("InclusionRules", []))
    wanted = [2**met - 1 for met in range(rules + 1)] if masks else []
    counts = [sum(count for mask, count in masks if mask & bits == bits) for bits in wanted]
    if ours != expected and depends_on_row_order(tables, script, expected):
        return "unsettled: the shipped SQL differs from itself", len(expected), False
    if ours != expected:
        return f"DIFFERENT in {len(set(ours) ^ set(expected))} rows", len(expected), False
    if counts != built["steps"].entries.tolist()[: len(counts)]:
        return "DIFFERENT inclusion counts", len(expected), True
    return "equal" if expected else "empty", len(expected), bool(counts)


def read_library(folder, ids):
    definitions = {}
    files = sorted((folder / "cohorts").glob("*.json"), key=lambda file: int(file.stem))
    files = [file for file in files if not ids or int(file.stem) in ids]
    for file in files:
        try:
            table = with_files_read({"atlas": file.name}, file.parent)
            definitions[int(file.stem)] = CohortDefinition.model_construct(**table)
        except InputError as error:
            print(f"refused: {error.faults[0]}")
    print(f"{len(definitions)} of {len(files)} definitions accepted", flush=True)
    return definitions


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the library's inst folder")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--ids", type=int, nargs="*", default=[])
    parser.add_argument("--people", type=int, default=300)
    options = parser.parse_args()
    definitions = read_library(options.folder, options.ids)
    scripts = {int(file.stem): file for file in (options.folder / "sql").rglob("[0-9]*.sql")}
    definitions = {number: each for number, each in definitions.items() if number in scripts}
    verdicts, covered = Counter(), set()
    for number in spanning(definitions, options.count):
        script = scripts[number].read_text("utf-8", errors="replace")
        verdict, entries, counted = compare(definitions[number], script, options.people)
        print(f"{number:>5} {entries:>6} entries  {verdict}", flush=True)
        verdicts.update([verdict.split()[0], *["with inclusion counts"] * counted])
        if verdict == "equal":
            covered |= features(definitions[number].atlas)
    every = set().union(*(features(each.atlas) for each in definitions.values()))
    print(json.dumps(verdicts), f"{time.process_time():.0f} CPU seconds")
    print(f"{len(covered)} of {len(every)} features are in equal cohorts with entries")
    print("the others:", sorted(every - covered, key=str))
    return bool(verdicts["DIFFERENT"] or verdicts["FAULT"])


if __name__ == "__main__":
    sys.exit(main())
