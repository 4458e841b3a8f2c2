import pytest

from testbed.commands import as_json, command
from testbed.studies import STUDY, write_study

pytestmark = pytest.mark.slow

FIXED_KEYS = (
    "analysis target comparator outcome outcome_concept_id true_rr status reason target_subjects "
    "comparator_subjects target_outcomes comparator_outcomes log_rr se_log_rr rr ci_95_lb ci_95_ub "
    "p cal_rr cal_ci_95_lb cal_ci_95_ub cal_p"
)


def test_the_demo_shows_a_real_effect_and_a_false_alarm(tmp_path):
    answer = as_json("demo", "--out", tmp_path)
    assert answer["report"] == str(tmp_path / "report.html")
    rows = answer["questions"]
    assert {row["status"] for row in rows if row["analysis"] == "crude"} == {"blinded"}
    real, false_alarm = (row for row in rows if row["analysis"] == "stratified")
    assert real["cal_ci_95_lb"] > 1
    assert false_alarm["p"] < 0.05 < false_alarm["cal_p"]


def test_results_have_the_fixed_keys_and_whole_counts(small_run):
    rows = as_json("results", small_run)
    assert all(row.keys() >= set(FIXED_KEYS.split()) for row in rows)
    blinded, control = rows[:2]
    assert (blinded["status"], blinded["true_rr"], blinded["target_outcomes"]) == (
        "blinded",
        None,
        None,
    )
    assert (control["outcome"], control["outcome_concept_id"], control["true_rr"]) == (
        "Control 1000",
        1000,
        1,
    )
    assert isinstance(control["target_outcomes"], int)


def test_run_unblind_status_report_and_query(small_run, small_cdm, tmp_path):
    (tmp_path / "site.toml").write_text(f"name = 'North'\ncdm = '{small_cdm}'\n")
    ran = command(
        "run", write_study(tmp_path), "--site", tmp_path / "site.toml", "--out", small_run
    )
    assert "ready to be unblinded" in ran.stdout
    assert "Calibrating" in ran.stderr
    opened = command("unblind", small_run, "--reason", "Reviewed").stdout
    assert "calibrated (95% CI)" in opened
    assert "No effect was estimated" not in opened
    assert "Reviewed" in command("status", small_run).stdout
    assert [row["estimated"] for row in as_json("status", small_run)["analyses"]] == [0, 1]
    assert "Control 1000" in command("results", small_run, "--controls").stdout
    (small_run / "report.html").unlink()
    command("report", small_run)
    assert "A small study" in (small_run / "report.html").read_text("utf-8")
    assert as_json("query", small_run, "SELECT site FROM study") == [{"site": "North"}]
    assert as_json("query", small_cdm, "SELECT count(*) AS n FROM person") == [{"n": 2400}]
    assert "cohort_definition" in command("query", small_run, "SHOW TABLES", "--private").stdout


@pytest.mark.parametrize("verb", ["check", "run"])
def test_faults_of_the_file_and_of_the_cdm_come_in_one_message(small_cdm, tmp_path, verb):
    edits = (
        ("strata = 5", "strat = 5"),
        ("[100]", "[424242]"),
        ("[200]", "[301]"),
        ("1000,", "9201,"),
    )
    more = ["--out", tmp_path / "out"] if verb == "run" else []
    study = write_study(tmp_path, *edits)
    message = command(verb, study, "--cdm", small_cdm, *more, exit_code=2).stderr
    for part in [
        "4 faults",
        "Did you mean strata?",
        "424242",
        "cohorts.thiazide: concept 301",
        "concept 9201",
    ]:
        assert part in message
    assert not (tmp_path / "out").exists()


def test_check_says_what_a_sound_study_does(small_cdm, tmp_path):
    words = command("check", write_study(tmp_path), "--cdm", small_cdm).stdout
    for part in ["2,400 people", "Eras of lisinopril", "Does ace, against thiazide,", "No faults."]:
        assert part in words
    assert "Empty or absent table (device_exposure)." in words


def test_check_names_a_question_s_nesting_cohort(tmp_path):
    cohort = ("[cohorts]", "[cohorts]\nasthma = { conditions = [300] }")
    study = write_study(tmp_path, cohort, ("[[questions]]", '[[questions]]\nnesting = "asthma"'))
    assert "In people with asthma, does ace, against thiazide," in command("check", study).stdout


def test_unblind_says_why_it_opened_nothing(small_run, small_cdm, tmp_path):
    study = write_study(tmp_path, text=STUDY.split("[analyses.stratified]")[0])
    command("run", study, "--cdm", small_cdm, "--out", small_run)
    assert "No effect was estimated" in command("unblind", small_run, "--reason", "x").stdout


def test_an_empty_arm_gets_a_reason_and_the_others_finish(small_run, small_cdm, tmp_path):
    text = STUDY + '[analyses.children]\nsame_as = "stratified"\nmax_age = 10\n'
    rows = as_json("run", write_study(tmp_path, text=text), "--cdm", small_cdm, "--out", small_run)
    assert [row["status"] for row in rows["questions"]] == ["blinded", "blinded", "not_estimable"]
    assert "Nobody is left" in rows["questions"][2]["reason"]


def test_init_writes_a_sound_study_and_never_over_one(tmp_path):
    command("init", tmp_path)
    assert "No faults in the file" in command("check", tmp_path / "study.toml").stdout
    assert "exists already" in command("init", tmp_path / "study.toml", exit_code=2).stderr


@pytest.mark.parametrize(
    "words", [["results"], ["status"], ["report"], ["unblind", "--reason", "x"]]
)
def test_a_folder_without_a_study_is_a_fault(tmp_path, words):
    assert "holds no" in as_json(*words, tmp_path, exit_code=2)["faults"][0]
    assert not list(tmp_path.iterdir())


def test_the_demo_keeps_out_of_a_real_study_s_folder(small_run):
    assert "another CDM" in command("demo", "--out", small_run, exit_code=2).stderr


def test_a_damaged_private_store_is_a_message_and_leaves_the_results_readable(small_run):
    store = small_run / "private" / "store.duckdb"
    content = store.read_bytes()
    store.write_bytes(content[:20_000] + bytes(len(content) - 20_000))
    assert str(store) in command("unblind", small_run, "--reason", "x", exit_code=2).stderr
    assert as_json("results", small_run)[0]["status"] == "blinded"
