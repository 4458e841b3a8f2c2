"""One answer for each estimand, alike in the terminal, JSON, a notebook and the report."""

import shutil

import duckdb
import pytest

import ohdsi_lite
from ohdsi_lite.calibration.control_sets import ControlSet
from ohdsi_lite.core import Check, Diagnostic
from testbed.commands import as_json, command
from testbed.outputs import undrawn
from testbed.studies import STUDY, write_study

OTHER_ESTIMANDS = """
[analyses.women]
same_as = "stratified"
sex = "female"

[analyses.lagged]
same_as = "stratified"
time_at_risk = { start = "cohort_end + 1", end = "cohort_start + 9999" }

[analyses.sccs]
design = "sccs"
splines = []
max_outcome_prevalence = 1.0
"""
NO_POSITIVES = ("[controls]", "[controls]\npositive_effect_sizes = []")


def everywhere(out):
    page = (out / "report.html").read_text("utf-8")
    return [command("results", out).stdout, repr(ohdsi_lite.open_results(out)), page]


def asked(out):
    return {row["analysis"]: row for row in as_json("results", out) if row["verdict"]}


def with_systematic_error(monkeypatch, status):
    check = Diagnostic("ease", 0.1, 0.25, status, "")
    monkeypatch.setattr(ControlSet, "diagnostic", lambda *_: check)


def test_a_subgroup_a_lag_and_a_case_series_do_not_answer_for_the_question(small_cdm, tmp_path):
    text = STUDY.replace("[analyses.crude]", "[analyses.crude]\nprimary = true") + OTHER_ESTIMANDS
    text += "[diagnostics]\nmax_ease = 9.0"
    out = tmp_path / "out"
    with undrawn():
        ohdsi_lite.run_study(write_study(tmp_path, NO_POSITIVES, text=text), cdm=small_cdm, out=out)
    document = as_json("unblind", out, "--reason", "A test")
    everyone, women, lagged, series = document["answers"]
    rows = asked(out)
    assert [name for name, row in rows.items() if row["primary"]] == ["crude"]
    # The primary analysis fails, and the sound one beside it does not take its place.
    assert rows["stratified"]["cal_ci_95_lb"] > 1
    assert everyone["answer"].startswith("Blinded")
    assert (everyone["rests_on"], rows["stratified"]["cal_q"]) == ([], None)
    assert (women["rests_on"], lagged["rests_on"]) == (["women"], ["lagged"])
    assert women["estimand"].startswith("Women")
    assert lagged["answer"].startswith("No clear")
    assert (series["comparator"], series["rests_on"]) == (None, ["sccs"])
    assert series["cal_q"] == rows["sccs"]["cal_q"] >= rows["sccs"]["cal_p"]
    assert ohdsi_lite.open_results(out).answers.answer.tolist() == [
        each["answer"] for each in document["answers"]
    ]
    for text in everywhere(out):
        assert "women only" in text.lower()
        assert "up to 0.15" in " ".join(text.split())


def test_an_estimand_has_one_primary_analysis(tmp_path):
    both = [(f"[analyses.{n}]", f"[analyses.{n}]\nprimary = true") for n in ("crude", "stratified")]
    [fault] = as_json("check", write_study(tmp_path, *both), exit_code=2)["faults"]
    assert "analyses.stratified.primary" in fault
    command("check", write_study(tmp_path, *both, ("same_as", 'sex = "male"\nsame_as')))


def test_an_inconclusive_check_blocks_nothing_and_is_never_a_pass(small_run, monkeypatch):
    with_systematic_error(monkeypatch, Check.INCONCLUSIVE)
    [answer] = as_json("unblind", small_run, "--reason", "A test")["answers"]
    assert answer["rests_on"] == ["stratified"]
    assert "systematic error" in answer["inconclusive"]
    assert "systematic error" in asked(small_run)["stratified"]["inconclusive"]
    for text in everywhere(small_run):
        assert "nconclusive" in text
        assert "passes its diagnostics" not in text


@pytest.fixture
def upgraded(opened_run):
    """As a version with no record of what it showed, and another estimator, would leave it."""
    assert not asked(opened_run)["stratified"]["recomputed"]
    with duckdb.connect(opened_run / "private" / "store.duckdb") as store:
        store.execute("DELETE FROM first_shown")
    with duckdb.connect(opened_run / "results.duckdb") as results:
        results.execute("UPDATE estimate SET rr = 7.77 WHERE verdict = 'open'")
    return opened_run


def test_what_was_unblinded_stays_open_and_shows_how_it_changed(upgraded, monkeypatch):
    with_systematic_error(monkeypatch, Check.FAIL)
    for _ in range(2):
        said = command("unblind", upgraded, "--reason", "Again")
        assert "recomputed" in said.stderr
        crude, stratified = asked(upgraded).values()
        assert (crude["status"], crude["recomputed"]) == ("blinded", False)
        assert (stratified["status"], stratified["verdict"]) == ("estimated", "sealed")
        assert (stratified["recomputed"], stratified["cal_q"]) == (True, None)
        for text in everywhere(upgraded):
            assert "7.77" in text
            assert "no longer passes" in text
            assert "opened by override" not in text.lower()
        shutil.move(upgraded / "results.duckdb", upgraded.parent / "lost.duckdb")


@undrawn()
def test_another_protocol_is_sealed_whatever_was_shown_before(upgraded, small_cdm, tmp_path):
    ohdsi_lite.run_study(write_study(tmp_path, NO_POSITIVES), cdm=small_cdm, out=upgraded)
    assert {row["status"] for row in asked(upgraded).values()} == {"blinded"}
    assert not any("7.77" in text for text in everywhere(upgraded)[:2])
