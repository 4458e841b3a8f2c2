"""Imported cohorts in a whole study."""

import json

import duckdb
import pandas as pd
import pytest

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.extract import drugs_left_out, extract_covariates
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.controls.hierarchy import overlaps
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.errors import InputError
from ohdsi_lite.run.pipeline import run_study
from testbed.atlas_json import concept_set, item, new_users, rule
from testbed.commands import as_json, command
from testbed.outputs import undrawn
from testbed.studies import CONTROLS, STUDY, small_cdm, write_study
from testbed.timelines import ANGIOEDEMA, LISINOPRIL, LISINOPRIL_TABLET, METFORMIN, THIAZIDE, day

pytestmark = pytest.mark.slow

QUERY = """SELECT person_id AS subject_id, condition_start_date AS cohort_start_date
FROM condition_occurrence
WHERE condition_concept_id = 310 AND condition_source_value IS NULL"""
CRUDE = STUDY[: STUDY.index("[analyses.stratified]")].replace(
    "[controls]", "[controls]\npositive_effect_sizes = []"
)
IMPORTED = [
    ("{ drugs = [100] }", '{ atlas = "ace.json" }'),
    ("{ drugs = [200] }", '{ drugs = "thiazide.json" }'),
    ("{ conditions = [310] }", '{ sql = "angioedema.sql" }'),
]


@pytest.fixture
def people():
    timelines = small_cdm(300)
    for row in timelines.tables["condition_occurrence"]:
        row["condition_source_value"] = None
    return timelines


@pytest.fixture
def files(tmp_path):
    ace = new_users(InclusionRules=[rule("No <thiazide>", "DrugExposure", 2, 0)])
    (tmp_path / "ace.json").write_text(json.dumps(ace))
    (tmp_path / "thiazide.json").write_text(json.dumps(concept_set(item(THIAZIDE), item(777))))
    (tmp_path / "angioedema.sql").write_text(QUERY)
    return list(tmp_path.iterdir())


@undrawn()
def test_imported_cohorts_give_our_estimates_and_are_never_stale(people, files, tmp_path):
    def estimate(out, *edits, remove=()):
        study = write_study(tmp_path, *edits, text=CRUDE)
        command("run", study, "--cdm", people.write(tmp_path / "cdm"), "--out", tmp_path / out)
        for file in remove:
            file.unlink()
        command("unblind", tmp_path / out, "--reason", "to compare", "--override")
        [row] = [each for each in as_json("results", tmp_path / out) if each["true_rr"] is None]
        return row["log_rr"], row["target_outcomes"], row["comparator_outcomes"]

    ours = estimate("ours")
    assert estimate("imported", *IMPORTED) == ours
    assert ours[0] is not None
    for row in people.tables["condition_occurrence"]:
        if row["condition_concept_id"] == ANGIOEDEMA and row["person_id"] % 2:
            row["condition_source_value"] = "ruled out"
    assert estimate("imported", *IMPORTED, remove=files)[1] < ours[1]


@pytest.mark.usefixtures("files")
def test_inclusion_rules_lead_the_attrition_of_every_design(people, tmp_path):
    others = DESIGNS.keys() - {"cohort_method"}
    more = "".join(f'\n[analyses.{design}]\ndesign = "{design}"\n' for design in others)
    text = CRUDE.replace(str(CONTROLS)[1:-1] + ", ", "") + more
    study, cdm = write_study(tmp_path, *IMPORTED, text=text), people.write(tmp_path / "cdm")
    with undrawn():
        command("run", study, "--cdm", cdm, "--out", tmp_path / "out")
    command("unblind", tmp_path / "out", "--reason", "To count the cases", "--override")
    with duckdb.connect(tmp_path / "out" / "results.duckdb", read_only=True) as results:
        found = results.execute(
            "SELECT analysis, list(description ORDER BY step), list(step ORDER BY step), "
            "first(target_subjects ORDER BY step) FROM (FROM attrition UNION ALL BY NAME "
            "SELECT *, subjects AS target_subjects FROM sccs_attrition) GROUP BY analysis"
        ).fetchall()
    users = sum(r["drug_concept_id"] == LISINOPRIL_TABLET for r in people.tables["drug_exposure"])
    assert {row[0] for row in found} == {"crude", *others}
    for _, descriptions, steps, first in found:
        assert descriptions[:2] == ["ace: Entry events", "ace: No <thiazide>"]
        assert steps == list(range(1, len(steps) + 1))
        assert (len(steps) > 3, first) == (True, users)
    assert "ace: No &lt;thiazide&gt;" in (tmp_path / "out" / "report.html").read_text()

    said = command("check", study, "--cdm", cdm).stdout
    assert all(f"      {line}\n" in said for line in QUERY.splitlines())
    assert f"No <thiazide>: {users} entries" in said
    assert "777" in said[said.index("Warnings") :]


ACE_QUERY = f"""SELECT person_id AS subject_id, drug_exposure_start_date AS cohort_start_date,
    drug_exposure_end_date AS cohort_end_date
FROM drug_exposure WHERE drug_concept_id = {LISINOPRIL_TABLET}"""


@pytest.mark.parametrize(
    ("ace", "fault"),
    [
        ('{ sql = "ace.sql" }', "cohorts.ace.defined_by: missing"),
        ('{ table = "cohort", id = 1 }', "cohorts.ace.defined_by: missing"),
        ('{ sql = "ace.sql", defined_by = [777] }', "777 under defined_by is unknown"),
        ("{ drugs = [100], defined_by = [100] }", "goes only with sql or table"),
        ('{ sql = "fails.sql", defined_by = [] }', "cohorts.ace: .*logarithm"),
    ],
)
def test_a_faulty_imported_exposure_is_named(tmp_path, ace, fault):
    (tmp_path / "ace.sql").write_text(ACE_QUERY)
    (tmp_path / "fails.sql").write_text(ACE_QUERY + " AND ln(person_id - 5) > 0")
    study = write_study(tmp_path, ("{ drugs = [100] }", ace))
    with pytest.raises(InputError, match=fault):
        run_study(study, cdm=small_cdm(20).write(tmp_path / "cdm"), out=tmp_path / "out", threads=1)


@pytest.mark.parametrize(
    "exposure",
    [
        {"atlas": new_users()},
        {"sql": {"text": ACE_QUERY}, "defined_by": [LISINOPRIL_TABLET]},
        {"table": "cohort", "id": 1, "defined_by": [LISINOPRIL]},
    ],
)
def test_an_imported_exposures_own_drug_is_no_covariate_or_control(timelines, tmp_path, exposure):
    timelines.person(1).drug(LISINOPRIL_TABLET, -5, 9).drug(THIAZIDE, -5, 9)
    entries = {"person_id": [1], "index_day": [day(0)]}
    exposure, settings = CohortDefinition(**exposure), CovariateSettings(include=["drugs"])
    with timelines.open(tmp_path) as cdm:
        found = extract_covariates(cdm, pd.DataFrame(entries), settings, [exposure])
        assert {LISINOPRIL, THIAZIDE}.intersection(found.reference.concept_id) == {THIAZIDE}
        assert {LISINOPRIL, THIAZIDE}.intersection(drugs_left_out(cdm, exposure, [])) == {
            LISINOPRIL
        }
        assert list(overlaps(cdm, [LISINOPRIL, METFORMIN], {"a": exposure})) == [(LISINOPRIL, "a")]


@pytest.mark.parametrize(
    ("count", "more", "exit_code"),
    [
        (1, "", 0),
        (0, "", 2),
        (
            1,
            'b = { subset_of = "ace", cohort_id = 8, keep = [{ in_any = ["a"], negate = true }] }',
            2,
        ),
    ],
    ids=["left empty", "excludes nobody", "excludes nobody from a subset"],
)
def test_a_numbered_cohort_may_read_an_empty_table_only_if_that_leaves_it_empty(
    people, tmp_path, count, more, exit_code
):
    expression = new_users(InclusionRules=[rule("Eras", "ConditionEra", 1, count)])
    (tmp_path / "a.json").write_text(json.dumps(expression))
    cohorts = f'[cohorts]\na = {{ atlas = "a.json", cohort_id = 7 }}\n{more}'
    study = write_study(tmp_path, ("[cohorts]", cohorts), text=CRUDE)
    said = command("check", study, "--cdm", people.write(tmp_path / "cdm"), exit_code=exit_code)
    assert "reads condition_era" in " ".join((said.stdout + said.stderr).split())
