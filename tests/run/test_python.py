import pickle
import subprocess
import sys
import tomllib
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.io.progress import watching
from testbed.outputs import undrawn
from testbed.studies import CONTROLS, RARE_CONTROL, STUDY, write_study

EFFECTS = ["rr", "p", "cal_rr", "target_outcomes", "comparator_outcomes"]


def test_every_public_name_loads_and_is_offered_for_completion():
    assert all(getattr(ohdsi_lite, name) for name in ohdsi_lite.__all__)
    assert dir(ohdsi_lite) == sorted(ohdsi_lite.__all__)
    assert not hasattr(ohdsi_lite, "run_all")


def test_a_dict_is_the_same_study_as_its_file(tmp_path):
    path = write_study(tmp_path, text=STUDY + "study_end = 2020-02-01")
    study = tomllib.loads(STUDY)
    study["controls"]["negative_outcomes"] = pd.Series([*CONTROLS, RARE_CONTROL])
    study["cohorts"]["ace"]["drugs"] = (np.int64(100),)
    study["analyses"]["stratified"]["study_end"] = date(2020, 2, 1)
    assert ohdsi_lite.check_study(study).protocol_hash == ohdsi_lite.check_study(path).protocol_hash


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"sed": 1}, "Did you mean seed?"),
        ({"seed": {1}}, "holds a set"),
        ({"seed": np.nan}, "seed"),
    ],
)
def test_a_faulty_dict_gives_faults_and_no_call_stack(change, fault):
    with pytest.raises(ohdsi_lite.InputError, match=fault) as raised:
        ohdsi_lite.check_study(tomllib.loads(STUDY) | change)
    assert raised.value._render_traceback_() == [f"InputError: {raised.value}"]


def test_check_gives_the_cohorts_and_the_study_in_words(small_cdm):
    checked = ohdsi_lite.check_study(tomllib.loads(STUDY), cdm=small_cdm)
    assert checked.cohorts.persons[:2].sum() == 2400
    assert "Does ace, against thiazide," in repr(checked)


@undrawn()
def test_nothing_shows_an_effect_until_it_is_unblinded(small_run):
    results = ohdsi_lite.open_results(small_run)
    assert results.estimates[EFFECTS].isna().all(axis=None)
    assert results.controls.query("true_rr == 1").rr.notna().sum() >= len(CONTROLS)
    assert "ready to be unblinded" in repr(results)
    blinded = set(results.figures)

    ohdsi_lite.unblind(results, reason="A test")
    crude, stratified = results.estimates.itertuples()
    assert (crude.status, stratified.status) == ("blinded", "estimated")
    assert f"{stratified.cal_rr:.2f} ({stratified.cal_ci_95_lb:.2f} to" in results._repr_html_()
    revealed = {"angioedema/forest", "stratified/angioedema/kaplan_meier"}
    assert set(results.figures) - blinded == revealed
    assert results.figures["angioedema/forest"].axes


def test_side_tables_have_names_beside_their_ids(demo_run):
    results = ohdsi_lite.open_results(demo_run.unblinded)
    curves, checks = results.table("kaplan_meier"), results.table("diagnostic")
    assert set(curves.outcome) == {"stomach_bleeding", "chest_infection"}
    assert set(zip(checks.target, checks.comparator, strict=True)) == {
        ("fictoprofen", "mythoxicam")
    }
    assert checks.outcome.isna().equals(checks.question_id.isna())
    joined = results.query(
        "SELECT outcome FROM kaplan_meier JOIN estimate USING (analysis, question_id)"
    )
    assert curves.outcome.value_counts().equals(joined.outcome.value_counts())


def test_a_figure_is_found_by_its_cohorts_key_or_by_its_words(demo_run):
    figures = ohdsi_lite.open_results(demo_run.unblinded).figures
    assert figures["stomach_bleeding/forest"] is figures["stomach bleeding/forest"]


def test_an_override_is_marked_in_the_frame_and_in_the_display(demo_run):
    results = ohdsi_lite.open_results(demo_run.unblinded)
    assert results.estimates.query("analysis == 'crude'").overridden.all()
    rows = results._repr_html_().split("<tr>")
    assert any("<td>crude</td>" in row and "<td>opened by override</td>" in row for row in rows)


def test_each_question_has_its_own_and_its_shared_diagnostics(demo_run):
    checks = ohdsi_lite.open_results(demo_run.blinded).diagnostics
    names = checks.groupby(["analysis", "outcome"]).name.agg(sorted).tolist()
    usual = ["balance", "ease", "equipoise", "mdrr", "shared_balance", "value_balance"]
    assert names == [usual] * 6
    assert "shared_balance" in set(checks.query("analysis == 'crude' and status == 'fail'").name)


def test_tables_and_queries_are_frames(small_run):
    results = pickle.loads(pickle.dumps(ohdsi_lite.open_results(small_run)))
    assert results.table("analysis").analysis.tolist() == ["crude", "stratified"]
    assert results.query("SELECT persons FROM study").persons.item() == 2400
    with pytest.raises(ohdsi_lite.InputError, match="Did you mean estimate"):
        results.table("estimates")


@undrawn()
def test_results_never_give_those_of_a_later_study_in_their_folder(small_run, small_cdm):
    earlier, study = ohdsi_lite.unblind(small_run, reason="A test"), tomllib.loads(STUDY)
    del study["analyses"]["stratified"]
    later = ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
    assert later.estimates.analysis.tolist() == ["crude"]
    assert later.report == Path(later, "report.html")
    for use in (lambda: earlier.estimates, lambda: ohdsi_lite.unblind(earlier, reason="A test")):
        with pytest.raises(ohdsi_lite.InputError, match="another protocol"):
            use()
    assert "another protocol" in earlier._repr_html_()
    assert "informed by results" in later._repr_html_()


def test_a_notebook_gets_one_escaped_bar_that_is_cleared_after_a_failure(monkeypatch):
    shown = []
    handle = SimpleNamespace(update=lambda bundle, raw: shown.append(bundle["text/html"]))
    ipython = SimpleNamespace(
        get_ipython=lambda: SimpleNamespace(kernel=None),
        display=SimpleNamespace(display=lambda *_, **__: handle),
    )
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setattr("ohdsi_lite.io.progress.SECONDS_BETWEEN_UPDATES", 0)

    def job(asked):
        with watching(asked) as progress, progress.stage("<b>", 4) as advance:
            advance(3)
            raise KeyboardInterrupt

    for asked in (ohdsi_lite.Progress(), None):
        with pytest.raises(KeyboardInterrupt):
            job(asked)
    bar = '<div><progress value="%d" max="4"></progress> &lt;b&gt;</div>'
    assert shown == [bar % 0, bar % 3, ""]


def test_a_cdm_opens_in_a_notebook_that_lacks_ipywidgets(tmp_path):
    """DuckDB looks for a notebook once in a process, and only if that has no main file."""
    probe = """
import sys
from types import SimpleNamespace
shell = SimpleNamespace(config={"IPKernelApp": {}})
sys.modules.update(IPython=SimpleNamespace(get_ipython=lambda: shell), ipywidgets=None)
from ohdsi_lite.cdm.connection import connect
print(*connect(1, sys.argv[1]).execute("SELECT current_setting('enable_progress_bar')").fetchone())
"""
    assert subprocess.check_output([sys.executable, "-c", probe, tmp_path]).strip() == b"False"
