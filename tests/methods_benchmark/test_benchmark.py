"""The benchmark as a user runs it, on two strata of the simulated one."""

import shutil
import tomllib
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.run import tasks
from ohdsi_lite.study.reading import read_study
from testbed.commands import as_json, command
from tests.report.test_study_report import Page

CHOSEN = ("--analysis", "sccs_from_day_0", "--analysis", "cohort_crude")
SETTINGS = 'export_like = "sccs_from_day_0"\nmax_mdrr = 1.5\n'


def write_study(simulated, folder, *, more="", controls="min_events_to_model = 50"):
    rows = pd.read_csv(simulated / "reference_set.csv")
    rows = rows[rows.target_name.isin(["Fablopril", "Dreamoxetine"])].groupby("target_id").head(11)
    rows.to_csv(folder / "reference_set.csv", index=False)
    text = (simulated / "benchmark.toml").read_text()
    text = text.replace("[benchmark]\n", f"[benchmark]\n{SETTINGS}{more}\n")
    (folder / "benchmark.toml").write_text(f"{text}\n[controls]\n{controls}\n")


def run(simulated, folder, *words, exit_code=0):
    where = ("--cdm", simulated / "cdm", "--out", folder / "out", "--threads", 1)
    return as_json("benchmark", folder / "benchmark.toml", *where, *words, exit_code=exit_code)


@pytest.fixture
def finished(simulated_benchmark, made_once, tmp_path):
    def fill(folder):
        write_study(simulated_benchmark, folder)
        run(simulated_benchmark, folder, *CHOSEN, "--export-cohorts")

    return shutil.copytree(made_once("benchmark_run", fill), tmp_path / "run")


def rate_ratios(cohorts):
    """A method of one's own: the rate of events on the target against that on the comparator."""
    dates = ["cohort_start_date", "cohort_end_date"]
    by_id = pd.read_csv(cohorts / "cohort.csv", parse_dates=dates).groupby("cohort_definition_id")

    def events_and_days(exposure, outcome):
        eras, events = by_id.get_group(exposure), by_id.get_group(outcome)
        both = eras.merge(events, on="subject_id", suffixes=("", "_event"))
        during = both.cohort_start_date_event.between(both.cohort_start_date, both.cohort_end_date)
        return during.sum(), ((eras.cohort_end_date - eras.cohort_start_date).dt.days + 1).sum()

    rows = []
    for control in pd.read_csv(cohorts / "controls.csv").itertuples():
        a, a_days = events_and_days(control.target_id, control.outcome_id)
        b, b_days = events_and_days(control.comparator_id, control.outcome_id)
        rows.append((control.question_id, np.log(a / a_days * b_days / b), np.sqrt(1 / a + 1 / b)))
    return pd.DataFrame(rows, columns=["question_id", "log_rr", "se_log_rr"])


def test_init_writes_the_28_variants_that_the_simulation_runs(simulated_benchmark, tmp_path):
    command("init", tmp_path / "b.toml", "--benchmark")
    own, simulated = tmp_path / "b.toml", simulated_benchmark / "benchmark.toml"
    written, expected = (tomllib.loads(path.read_text())["analyses"] for path in (own, simulated))
    assert written == expected
    analyses = read_study(simulated).finish().analyses.values()
    assert len({analysis.model_dump_json() for analysis in analyses}) == 28
    assert Counter(analysis.design for analysis in analyses) == {
        "cohort_method": 6,
        "sccs": 6,
        "self_controlled_cohort": 6,
        "case_control": 4,
        "case_crossover": 6,
    }
    self_controlled = [each for each in analyses if each.design == "self_controlled_cohort"]
    assert not any(each.first_exposure_only for each in self_controlled)
    time_controls = [each for each in analyses if getattr(each, "time_control", False)]
    assert [each.controls_per_case for each in time_controls] == [1, 1]


def test_the_stored_metrics_are_those_of_the_estimates(finished):
    rows = ohdsi_lite.read_results(finished / "out")
    assert set(rows.analysis) == {"sccs_from_day_0", "cohort_crude"}
    rows = rows[(rows.analysis == "sccs_from_day_0") & (rows.control_set == "Dreamoxetine")]
    (stored,) = as_json(
        "query",
        finished / "out",
        "SELECT * FROM benchmark_metric WHERE analysis = 'sccs_from_day_0' AND true_rr IS NULL "
        "AND stratum = 'Dreamoxetine' AND estimable_only AND NOT (powered_only OR calibrated)",
    )
    assert stored["n"] == len(rows) > 11
    assert stored["coverage"] == rows.true_rr.between(rows.ci_95_lb, rows.ci_95_ub).mean()
    assert stored["type_1_error"] == (rows.p[rows.true_rr == 1] < 0.05).mean()


def test_a_method_of_ones_own_is_scored_on_the_exported_cohorts(simulated_benchmark, finished):
    own = rate_ratios(finished / "out" / "cohorts")
    own.iloc[1:].to_csv(finished / "mine.csv", index=False)
    write_study(simulated_benchmark, finished, more='own_methods = { mine = "mine.csv" }')
    # The analysis whose positive controls were exported runs even when it is not asked for.
    scores = run(simulated_benchmark, finished, "--analysis", "cohort_crude")["methods"]
    assert [method["analysis"] for method in scores] == ["cohort_crude", "sccs_from_day_0", "mine"]

    rows = ohdsi_lite.read_results(finished / "out")
    rows = rows[rows.analysis == "mine"].set_index("question_id").loc[own.question_id]
    assert rows.status.tolist() == ["not_estimable", *["estimated"] * (len(own) - 1)]
    assert rows.log_rr.tolist()[1:] == pytest.approx(own.log_rr.tolist()[1:])
    assert rows.cal_rr[1:].notna().all()
    # Injection starts after the washout and this method does not, so it sees less than all.
    gain = (rows.rr / rows.parent_id.map(rows.rr) - 1) / (rows.true_rr - 1)
    assert gain.count() >= 20
    assert gain.dropna().between(0.5, 1.05).all()
    assert "mine" in Page(finished / "out" / "report.html").text


def test_estimates_of_another_benchmark_are_refused(simulated_benchmark, finished):
    (finished / "mine.csv").write_text("question_id,log_rr,se_log_rr\nq123,0.1,0.2\n")
    write_study(simulated_benchmark, finished, more='own_methods = { mine = "mine.csv" }')
    (fault,) = run(simulated_benchmark, finished, *CHOSEN, exit_code=2)["faults"]
    assert "such as q123, are not of this benchmark" in fault


def test_an_interrupted_benchmark_resumes(simulated_benchmark, finished, tmp_path, monkeypatch):
    prepare, prepared = tasks.prepare, []

    def counting(task, inputs):
        prepared.append(task.analysis)
        if len(prepared) == 3:
            raise KeyboardInterrupt
        return prepare(task, inputs)

    def start():
        study, cdm = tmp_path / "benchmark.toml", simulated_benchmark / "cdm"
        options = {"analyses": CHOSEN[1::2], "threads": 1, "progress": Progress()}
        ohdsi_lite.run_benchmark(study, cdm=cdm, out=tmp_path / "out", **options)

    monkeypatch.setattr(tasks, "prepare", counting)
    write_study(simulated_benchmark, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        start()
    start()
    assert len(prepared) == 5  # four tasks, and only the interrupted one twice
    resumed, fresh = (ohdsi_lite.read_results(folder / "out") for folder in (tmp_path, finished))
    pd.testing.assert_frame_equal(resumed, fresh)


def test_the_report_opens_with_the_verdicts_that_the_command_gives(simulated_benchmark, finished):
    scores = run(simulated_benchmark, finished, *CHOSEN)["methods"]
    page = Page(finished / "out" / "report.html")
    titles = {
        "valid": "Valid as they are",
        "valid_after_calibration": "Valid after calibration",
        "not_valid": "Not valid",
    }
    for verdict, title in titles.items():
        names = " and ".join(m["analysis"] for m in scores if m["verdict"] == verdict)
        assert (f"{title} {names}" in page.text.partition("Judged on")[0]) == bool(names)
    assert f"{round(scores[1]['coverage'] * scores[1]['n'])} of {scores[1]['n']}" in page.text
    assert "Too rare: modelling its rate takes 50 events." in page.text
    assert {"sccs_from_day_0", "Dreamoxetine", "After calibration"} <= set(
        page.figures("Coverage")[0]
    )


def test_believed_effects_are_ranked_against_negative_controls(simulated_benchmark, tmp_path):
    write_study(simulated_benchmark, tmp_path, controls="positive_effect_sizes = []")
    pairs = pd.read_csv(tmp_path / "reference_set.csv").iloc[[*range(8), *range(11, 16)]]
    pairs = pairs.assign(ground_truth=[0] * 8 + [1] * 5, stratum="<b>$one$</b>")
    pairs.to_csv(tmp_path / "set.csv", index=False)
    options = ("--analysis", "sccs_from_day_0", "--reference", tmp_path / "set.csv")
    (score,) = run(simulated_benchmark, tmp_path, *options, "--export-cohorts")["methods"]
    exported = pd.read_csv(tmp_path / "out" / "cohorts" / "controls.csv")
    assert exported.true_rr.isna().tolist() == [False] * 8 + [True] * 5

    rows = ohdsi_lite.read_results(tmp_path / "out")
    auc = np.greater.outer(*(rows.log_rr[rows.believed_effect == b].array for b in (True, False)))
    assert score["believed_effect_auc"] == pytest.approx(auc.mean())
    page = Page(tmp_path / "out" / "report.html")
    assert f"{auc.mean():.2f} 5 and 8" in page.text
    assert "There are too few controls to judge any method" in page.text
    assert "<b>$one$" not in page.html


@pytest.mark.parametrize(
    "name", ["ohdsi_benchmark_negative_controls", "omop_reference_set", "euadr_reference_set"]
)
def test_a_published_set_on_a_cdm_without_its_concepts(simulated_benchmark, shared, tmp_path, name):
    write_study(simulated_benchmark, tmp_path)
    published = shared / "reference" / "reference_sets" / f"{name}.csv"
    refusal = run(simulated_benchmark, tmp_path, "--reference", published, exit_code=2)
    (fault,) = refusal["faults"]
    assert "none of its exposures is in this CDM's vocabulary" in fault
