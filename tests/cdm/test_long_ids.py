"""Ids that floats would confuse, through a whole study."""

import duckdb
import pytest

from testbed.commands import as_json, command
from testbed.outputs import undrawn
from testbed.studies import CONTROLS, RARE_CONTROL, STUDY, small_cdm, write_study

pytestmark = pytest.mark.slow

FIRST = 2**53


@undrawn()
def test_injected_outcomes_and_counts_are_those_of_short_ids(tmp_path):
    study = write_study(
        tmp_path,
        (str([*CONTROLS, RARE_CONTROL]), "[1000]\npositive_effect_sizes = [4]"),
        ("[controls]", "[controls]\nmin_events_to_model = 10\nmin_events_to_inject = 5"),
        text=STUDY[: STUDY.index("[analyses.stratified]")],
    )
    found = []
    for offset in (0, FIRST):
        timelines, out = small_cdm(400), tmp_path / f"out{offset}"
        for row in (
            row for rows in timelines.tables.values() for row in rows if "person_id" in row
        ):
            row["person_id"] += offset
        timelines.add("condition_occurrence", person_id=None, condition_concept_id=1000)
        cdm = timelines.write(tmp_path / f"cdm{offset}", "csv")
        command("run", study, "--cdm", cdm, "--out", out)
        with duckdb.connect(out / "private" / "store.duckdb", read_only=True) as private:
            injected = private.execute(
                "SELECT subject_id - ?, event_date FROM injected_outcome ORDER BY ALL", [offset]
            ).fetchall()
        found.append((injected, as_json("results", out)))
    assert found[0] == found[1]
    assert {person % 2 for person, _ in found[1][0]} == {0, 1}
