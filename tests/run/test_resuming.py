"""A run that resumes, however it was left, gives what a fresh run gives."""

import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest

import ohdsi_lite
from ohdsi_lite import InputError
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import open_results
from ohdsi_lite.run import blinding as answering
from ohdsi_lite.run import tasks, workspace
from ohdsi_lite.run.folder import run_state, select
from ohdsi_lite.run.report import write_report
from ohdsi_lite.store import cache, database
from testbed.outputs import differing, stored, undrawn
from testbed.studies import write_study
from testbed.timelines import ASTHMA

CRUDE = 'design = "cohort_method"'


@undrawn()
def results(study, cdm, out, **options):
    ohdsi_lite.run_study(study, cdm=cdm, out=out, **options)
    return ohdsi_lite.read_results(out).drop(columns="protocol_hash")


def steps(out):
    return run_state(out).steps.set_index("step").cached.drop("results and report").to_dict()


def newly_run(out, before):
    return {name for name, count in steps(out).items() if count != before.get(name)}


def test_a_rerun_computes_nothing_and_repeats_no_row(small_run, small_cdm, tmp_path):
    sql = "SELECT count(*) FROM cohort UNION ALL SELECT count(*) FROM injected_outcome"
    first, before = ohdsi_lite.read_results(small_run), steps(small_run)
    rows = select(small_run, sql, private=True)
    again = results(write_study(tmp_path), small_cdm, small_run)
    pd.testing.assert_frame_equal(again, first[again.columns], check_exact=True)
    assert steps(small_run) == before
    assert select(small_run, sql, private=True) == rows


def test_a_rerun_writes_only_what_is_not_as_it_was_left(small_run, small_cdm, tmp_path):
    study, report = write_study(tmp_path), small_run / "report.html"

    def written_at():
        ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
        return [file.stat().st_mtime_ns for file in (small_run / "results.duckdb", report)]

    written_at()
    (masked := small_run / "report-masked.html").write_text("Of the results as they are")
    assert written_at() == written_at()
    assert masked.exists()
    report.write_text(report.read_text("utf-8").replace("angioedema", "my edit"), "utf-8")
    written_at()
    assert "my edit" not in report.read_text("utf-8")
    assert not masked.exists()
    report.unlink()
    written_at()
    assert "angioedema" in report.read_text("utf-8")


@pytest.mark.usefixtures("drawn_anew")
def test_figures_kept_from_the_last_report_are_those_that_would_be_drawn(
    small_run, small_cdm, tmp_path
):
    study = write_study(tmp_path, ('"stratify", strata = 5', '"match"'))
    ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
    page = (small_run / "report.html").read_bytes()
    assert write_report(small_run, earlier_page="").read_bytes() == page


@pytest.mark.parametrize(
    ("edit", "reused"),
    [
        (
            ('"stratify", strata = 5', '"match"'),
            {"cohorts", "covariates", "propensity models", "rate models"},
        ),
        (("[cohorts]", "seed = 2\n[cohorts]"), {"cohorts", "covariates"}),
        (("+ 1", "+ 30"), {"cohorts", "covariates", "propensity models"}),
        ((CRUDE, f"{CRUDE}\nwashout_days = 900"), {"cohorts"}),
        ((CRUDE, f"{CRUDE}\ncovariates = {{ exclude = [300] }}"), {"cohorts"}),
        (("[controls]", "[controls]\npositive_effect_sizes = [3]"), {"covariates", "rate models"}),
        (("[controls]", "[controls]\nmin_events_to_model = 135"), {"covariates", "rate models"}),
        (("[controls]", '[calibration]\nmethod = "ml"\n[controls]'), {"controls and diagnostics"}),
        (("[controls]", "[diagnostics]\nmax_sdm = 0.9\n[controls]"), {"rate models"}),
        (("[1000, ", "["), {"covariates", "propensity models", "rate models"}),
        (("conditions = [310]", "conditions = [310, 1099]"), {"covariates", "propensity models"}),
    ],
    ids=lambda value: value[1].replace("\n", " ") if isinstance(value, tuple) else "",
)
def test_each_change_bites_and_reuses_the_rest(small_run, small_cdm, tmp_path, edit, reused):
    before, study = steps(small_run), write_study(tmp_path, edit)
    first = ohdsi_lite.read_results(small_run).drop(columns="protocol_hash")
    resumed = results(study, small_cdm, small_run)
    fresh = results(study, small_cdm, tmp_path / "fresh")
    pd.testing.assert_frame_equal(resumed, fresh, check_exact=True)
    assert not resumed.equals(first)
    assert reused.isdisjoint(newly_run(small_run, before))


@pytest.mark.parametrize(
    ("edits", "fitted"),
    [
        ([("[controls]", "[diagnostics]\nmax_ease = 0.01\n[controls]")], set()),
        (
            [
                ("[cohorts]", f"[cohorts]\nasthma = {{ conditions = [{ASTHMA}] }}"),
                ('["angioedema"]', '["asthma", "angioedema"]'),
            ],
            {"asthma"},
        ),
        ([("[1000, 1001, ", "[1001, 1000, ")], set()),
    ],
    ids=["max_ease", "a new outcome", "another order"],
)
def test_only_new_questions_are_fitted(small_run, small_cdm, tmp_path, monkeypatch, edits, fitted):
    study, before = write_study(tmp_path, *edits), steps(small_run)
    seen = watch_outcomes(monkeypatch)
    results(study, small_cdm, small_run)
    assert seen == fitted
    assert newly_run(small_run, before).isdisjoint(
        {"covariates", "propensity models", "rate models"}
    )
    results(study, small_cdm, tmp_path / "fresh")
    assert_same_tables(small_run, tmp_path / "fresh")


def test_a_new_control_is_fitted_alone(small_run, small_cdm, tmp_path, monkeypatch):
    out = tmp_path / "grown"
    results(write_study(tmp_path, ("1003, ", "")), small_cdm, out)
    seen = watch_outcomes(monkeypatch)
    results(write_study(tmp_path), small_cdm, out)
    assert seen == {"Control 1003"}
    assert_same_tables(out, small_run)


def watch_outcomes(monkeypatch):
    seen, answer = set(), tasks._answer

    def watched(prepared, question, *more, **options):
        seen.add(question.outcome.name)
        return answer(prepared, question, *more, **options)

    monkeypatch.setattr(tasks, "_answer", watched)
    return seen


def assert_same_tables(one, other):
    with open_results(one) as ours, open_results(other) as theirs:
        for name in metadata.tables.keys() - {"study"}:
            pd.testing.assert_frame_equal(ours[name], theirs[name], check_exact=True, obj=name)


def test_a_comment_in_a_view_refreshes_the_report_alone(
    small_run, small_cdm, tmp_path, monkeypatch
):
    study, report = write_study(tmp_path), small_run / "report.html"
    ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
    before, written = steps(small_run), report.stat().st_mtime_ns
    monkeypatch.setattr(workspace, "presentation_digest", lambda: "after an edit")
    ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
    assert steps(small_run) == before
    assert report.stat().st_mtime_ns != written


def test_one_changed_record_is_noticed(small_run, small_cdm, tmp_path):
    first = ohdsi_lite.read_results(small_run)
    cdm = shutil.copytree(small_cdm, tmp_path / "cdm")
    drugs = pq.read_table(cdm / "drug_exposure.parquet")
    pq.write_table(drugs.slice(1), cdm / "drug_exposure.parquet")
    changed = results(write_study(tmp_path), cdm, small_run)
    people = [(rows.target_subjects + rows.comparator_subjects).max() for rows in (first, changed)]
    assert people[1] == people[0] - 1


def test_an_interrupted_run_says_so_and_resumes(small_run, small_cdm, tmp_path, monkeypatch):
    study = write_study(tmp_path, ('"stratify", strata = 5', '"match"'))
    old = ohdsi_lite.read_results(small_run)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(answering, "ControlSet", interrupt)
        ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
    assert "did not finish" in run_state(small_run).warning
    pd.testing.assert_frame_equal(ohdsi_lite.read_results(small_run), old)
    with pytest.raises(InputError, match="did not finish"):
        ohdsi_lite.unblind(small_run, reason="Too soon")

    before = steps(small_run)
    resumed = results(study, small_cdm, small_run)
    assert newly_run(small_run, before) == {"calibrations"}
    pd.testing.assert_frame_equal(resumed, results(study, small_cdm, tmp_path / "fresh"))


@undrawn()
def test_after_an_upgrade_unblinding_recomputes_from_the_same_cdm(
    small_run, opened_run, monkeypatch
):
    monkeypatch.setattr(cache, "code_digest", lambda: "a later release")
    ohdsi_lite.unblind(small_run, reason="Reviewed")
    pd.testing.assert_frame_equal(*map(ohdsi_lite.read_results, (small_run, opened_run)))
    assert steps(small_run) == steps(opened_run)


def test_the_cdm_is_left_as_it_was(small_cdm, tmp_path):
    cdm = shutil.copytree(small_cdm, tmp_path / "cdm")
    before = {file: file.read_bytes() for file in cdm.iterdir()}
    with pytest.raises(InputError, match="inside the CDM"):
        ohdsi_lite.run_study(write_study(tmp_path), cdm=cdm, out=cdm / "out")
    ohdsi_lite.run_study(write_study(tmp_path), cdm=cdm, out=tmp_path / "out")
    assert {file: file.read_bytes() for file in cdm.iterdir()} == before
    left = {file.name for file in (tmp_path / "out").iterdir()}
    assert left == {"private", "results.duckdb", "report.html"}
    private = {file.name for file in (tmp_path / "out" / "private").iterdir()}
    assert private - {"store.lock", "vocabulary"} == {"store.duckdb", "steps"}
    assert (tmp_path / "out" / "private").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", ["results.duckdb", "report.html"])
def test_a_file_that_no_run_wrote_is_not_replaced(small_cdm, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="is not of a run"):
        ohdsi_lite.run_study(write_study(tmp_path), cdm=small_cdm, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_unblinding_keeps_the_settled_tables_and_gives_what_a_rewrite_gives(
    small_run, small_cdm, tmp_path, monkeypatch
):
    ohdsi_lite.run_study(write_study(tmp_path), cdm=small_cdm, out=small_run)
    twin, written, insert = shutil.copytree(small_run, tmp_path / "twin"), set(), database.insert

    def watched(connection, table, *more, **same):
        written.add(table.name)
        insert(connection, table, *more, **same)

    monkeypatch.setattr(database, "insert", watched)
    ohdsi_lite.unblind(small_run, reason="Reviewed")
    ohdsi_lite.unblind(small_run, reason="All of them", override=True)
    settled = {"covariate_balance", "calibration", "metric"}
    assert "estimate" in written
    assert not settled & written
    (twin / "results.duckdb").unlink()
    ohdsi_lite.unblind(twin, reason="All of them", override=True)
    assert settled < written
    assert differing(stored(small_run), stored(twin)) == []
    for name in ("cohort", "injected_outcome", "propensity_score", "pool_profile"):
        ours, theirs = (select(str(o), f"FROM {name}", private=True) for o in (small_run, twin))
        assert ours == theirs


@undrawn()
def test_an_interrupted_unblinding_shows_and_can_be_taken_up(small_run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):  # noqa: PT012
        patch.setattr(answering, "ControlSet", None)
        ohdsi_lite.unblind(small_run, reason="First try")
    assert run_state(small_run).state == "interrupted"
    ohdsi_lite.unblind(small_run, reason="Second try")
    assert select(small_run, "FROM unblinding", private=False).num_rows == 2
