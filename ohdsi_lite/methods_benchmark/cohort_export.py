"""A benchmark's cohorts as files, for a method of the user's own. They stay beside the store."""

import json
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import sqlalchemy as sa

from ohdsi_lite.io.documents import write_csv
from ohdsi_lite.io.writing import written_whole
from ohdsi_lite.results.store import open_results
from ohdsi_lite.store import database, private
from ohdsi_lite.store.folder import OutputFolder

_ROLES = ["target_id", "comparator_id", "nesting_id", "outcome_id"]


class Export(NamedTuple):
    folder: Path
    analysis: str  # in whose time at risk the positive controls' ratios hold


def export_cohorts(out: Path) -> Export:
    """A positive control gets an outcome cohort of its own: its parent's, and the injected."""
    with open_results(out) as results:
        study = json.loads(results["study"].protocol.item())
        pairs, made = results["benchmark_pair"], results["positive_control"]
    like = study["benchmark"].get("export_like") or next(iter(study["analyses"]))
    with database.open_store(OutputFolder(out).private, "private", read_only=True) as connection:
        cohort = database.select(connection, "SELECT * FROM cohort ORDER BY ALL")
        roles = database.read(connection, private.control)
        injected = _injected(connection, like)

    parents = pairs.merge(roles, on="question_id")
    parents["true_rr"] = parents.believed_effect.map({False: 1.0, True: float("nan")})
    parents = parents[["question_id", "stratum", "target", "outcome", *_ROLES, "true_rr"]]
    positives = made[(made.analysis == like) & made.reason.isna()]
    positives = positives[["question_id", "parent_id", "true_rr"]].merge(
        parents.drop(columns="true_rr").rename(columns={"question_id": "parent_id"})
    )
    positives["new_id"] = roles[_ROLES].max().max() + 1 + positives.index

    folder = OutputFolder(out).cohorts
    if not folder.exists():
        OutputFolder(out).make(folder)
    with written_whole(folder / "cohort.csv") as aside:
        _write_cohorts(aside, cohort, positives, injected)
    controls = [parents, positives.assign(outcome_id=positives.new_id)[parents.columns]]
    write_csv(pd.concat(filter(len, controls)), folder / "controls.csv")
    return Export(folder, like)


def _injected(connection: sa.Connection, analysis: str) -> pd.DataFrame:
    table = private.injected_outcome
    columns = (table.c.question_id, table.c.subject_id, table.c.event_date)
    query = sa.select(*columns).where(table.c.analysis == analysis).order_by(*columns)
    return pd.read_sql(query, connection)


def _write_cohorts(
    path: Path, cohort: pa.Table, positives: pd.DataFrame, injected: pd.DataFrame
) -> None:
    """One cohort at a time: 600 copies of common outcomes make millions of rows."""
    options = pyarrow.csv.WriteOptions(quoting_header="none")
    rows_of = injected.groupby("question_id").indices
    with pyarrow.csv.CSVWriter(path, cohort.schema, write_options=options) as writer:
        writer.write(cohort)
        for control in positives.itertuples():
            real = cohort.filter(pc.field("cohort_definition_id") == control.outcome_id)
            added = injected.iloc[rows_of.get(control.question_id, [])]
            for columns in (real.columns[1:], [added.subject_id, *[added.event_date] * 2]):
                ids = pa.repeat(control.new_id, len(columns[0]))
                writer.write(pa.table([ids, *columns], schema=cohort.schema))
