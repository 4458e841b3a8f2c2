"""A benchmark's cohorts as files, for a method of the user's own. They stay beside the store."""

import json
from pathlib import Path

import pandas as pd

from ohdsi_lite.files import write_csv
from ohdsi_lite.store import database, private
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.results import open_results


def export_cohorts(out: Path) -> Path:
    """A positive control gets an outcome cohort of its own: its parent's, and the injected."""
    with open_results(out) as results:
        study = json.loads(results["study"].protocol.item())
        pairs, made = results["benchmark_pair"], results["positive_control"]
    like = study["benchmark"].get("export_like") or next(iter(study["analyses"]))
    with database.open_store(OutputFolder(out).private, "private", read_only=True) as connection:
        cohort, roles, injected = (
            database.read(connection, table)
            for table in (private.cohort, private.control, private.injected_outcome)
        )
        last_id = database.read(connection, private.cohort_definition).cohort_definition_id.max()

    parents = pairs[["question_id", "stratum", "target", "outcome"]].merge(roles)
    parents["true_rr"] = pairs.believed_effect.map({False: 1.0, True: None})
    positives = made.loc[
        (made.analysis == like) & made.reason.isna(), ["question_id", "parent_id", "true_rr"]
    ]
    inherited = parents.drop(columns="true_rr").rename(columns={"question_id": "parent_id"})
    positives = positives.merge(inherited).assign(new_id=lambda rows: last_id + 1 + rows.index)

    copied = positives[["outcome_id", "new_id"]].merge(
        cohort, left_on="outcome_id", right_on="cohort_definition_id"
    )
    added = injected[injected.analysis == like].merge(positives[["question_id", "new_id"]])
    added = added.assign(cohort_start_date=added.event_date, cohort_end_date=added.event_date)
    new = [
        rows.assign(cohort_definition_id=rows.new_id)[cohort.columns] for rows in (copied, added)
    ]
    controls = [parents, positives.assign(outcome_id=positives.new_id)[parents.columns]]

    folder = out / "cohorts"
    folder.mkdir(0o700, exist_ok=True)
    write_csv(pd.concat(filter(len, [cohort, *new])), folder / "cohort.csv")
    write_csv(pd.concat(filter(len, controls)), folder / "controls.csv")
    return folder
