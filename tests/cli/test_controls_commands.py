import pandas as pd
import pytest

from ohdsi_lite.io.documents import write_workbook
from ohdsi_lite.io.table import read_table
from testbed.commands import as_json, command
from testbed.studies import write_study
from testbed.timelines import ANGIOEDEMA, ASTHMA
from tests.controls import choosing as c

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    return c.choosing_cdm().write(tmp_path_factory.mktemp("choosing"))


def suggesting(folder, cdm, *edits):
    study = write_study(folder, *edits, text=c.STUDY)
    return ["controls", "suggest", study, "--cdm", cdm, "--out", folder / "candidates.csv"]


def test_a_sheet_is_written_reviewed_and_read_back(cdm, tmp_path):
    printed = command(*suggesting(tmp_path, cdm))
    assert "No candidate has been screened" in printed.stderr
    assert 'negative_outcomes = "candidates.csv"' in printed.stdout
    file, check = tmp_path / "candidates.csv", ["check", tmp_path / "study.toml", "--cdm", cdm]
    sheet = pd.read_csv(file, dtype=str, keep_default_na=False)
    # The two small counts are 4 and 2, so in order of count they would be the other way round.
    assert sheet[["concept_name", "persons", "percent"]].tail(3).to_numpy().tolist() == [
        ["Diabetes", "12", "12.0"],
        ["Angioedema", "<5", ""],
        ["'=1+1", "<5", ""],
    ]
    assert "has not been reviewed" in as_json(*check, exit_code=2)["faults"][0]

    sheet.assign(decision=["reject"] + ["accept"] * 5).to_csv(file, sep=";", index=False)
    checked = as_json(*check)
    assert (checked["negative_controls"], checked["enough_controls"]) == (5, False)

    reviewed = file.read_bytes()
    assert "may hold a review" in command(*suggesting(tmp_path, cdm), exit_code=2).stderr
    assert file.read_bytes() == reviewed


def test_a_workbook_is_written_reviewed_and_read_back(cdm, tmp_path):
    file, edit = tmp_path / "candidates.xlsx", ("candidates.csv", "candidates.xlsx")
    words = suggesting(tmp_path, cdm, edit)[:-1]
    assert ".xlsx" in command(*words, tmp_path / "candidates.xls", exit_code=2).stderr
    command(*words, file)
    sheet = read_table(file, {"concept_id": []}).frame
    assert sheet[["concept_name", "persons"]].iloc[-1].tolist() == ["=1+1", "<5"]
    write_workbook(sheet.assign(decision=["reject"] + ["accept"] * 5), file)
    assert as_json("check", tmp_path / "study.toml", "--cdm", cdm)["negative_controls"] == 5


def test_json_is_masked_too_and_accounts_for_every_concept(cdm, tmp_path):
    found = as_json(*suggesting(tmp_path, cdm), "--top", 5, "--min-cell-count", 11)
    assert [(row["concept_id"], row["persons"]) for row in found["candidates"]][-1] == (
        ANGIOEDEMA,
        -11,
    )
    assert found["considered"] == 19 == sum(found["dropped"].values()) + found["beyond_top"] + 5


def test_reviewed_exposures_become_the_study_s_controls(cdm, tmp_path):
    edit = ("negative_outcomes", "negative_exposures")
    command(*suggesting(tmp_path, cdm, edit), "--kind", "exposures")
    file = tmp_path / "candidates.csv"
    pd.read_csv(file).assign(decision="accept").to_csv(file, index=False)
    assert as_json("check", tmp_path / "study.toml", "--cdm", cdm)["negative_controls"] == 3


def test_an_outcome_of_unknown_concepts_is_named(cdm, tmp_path):
    (tmp_path / "outcome.sql").write_text(
        "SELECT person_id AS subject_id, condition_start_date AS cohort_start_date "
        f"FROM condition_occurrence WHERE condition_concept_id = {c.OUTCOME}"
    )
    edit = (f"conditions = [{c.OUTCOME}]", 'sql = "outcome.sql"')
    warnings = as_json(*suggesting(tmp_path, cdm, edit))["warnings"]
    assert warnings[0].startswith("The concepts of swelling are not known")


@pytest.mark.parametrize("kind", ["outcomes", "exposures"])
def test_a_cdm_with_nothing_to_suggest_gives_an_empty_sheet(tmp_path, kind):
    timelines = c.Timelines()
    timelines.concept(c.OUTCOME, "Outcome", "Condition")
    timelines.concept(c.KIDNEY_DISEASE, "Kidney disease", "Condition")
    timelines.person(1).drug(c.LISINOPRIL, 0).drug(c.THIAZIDE, 9)
    timelines.person(2).condition(c.OUTCOME, 0).condition(c.KIDNEY_DISEASE, 0)
    words = suggesting(tmp_path, timelines.write(tmp_path / "cdm"))
    assert "Wrote 0 candidates" in command(*words, "--kind", kind).stdout


def test_all_faults_come_at_once_and_nothing_is_written(cdm, tmp_path):
    words = suggesting(tmp_path, cdm, ('target = "ace"', 'target = "aec"'))
    faults = as_json(*words, "--top", 0, "--evidence", tmp_path / "no.csv", exit_code=2)["faults"]
    assert len(faults) == 3
    assert not (tmp_path / "candidates.csv").exists()


def test_check_sums_up_doubtful_controls_in_a_line_for_each_doubt(cdm, tmp_path):
    controls = [c.WART, ASTHMA, c.COPD, c.HIVES, c.UNRECORDED, c.OUTSIDERS_ONLY, c.BUNION]
    study = write_study(tmp_path, ('"candidates.csv"', str(controls)), text=c.STUDY)
    assert [w.split(": ")[1] for w in as_json("check", study, "--cdm", cdm)["warnings"]] == [
        "1 of 7 negative outcomes (Hives).",
        "1 of 7 negative outcomes (COPD and Asthma).",
        "2 of 7 negative outcomes (Condition 350; Condition 351).",
        "4 of 7 negative outcomes (Asthma; COPD; Hives; ...).",
        "5. That is few, and will widen the calibrated intervals; 50 to 100 are usual.",
    ]
