import shutil

import pytest

import ohdsi_lite
from ohdsi_lite import InputError
from ohdsi_lite.designs.cohort_method.comparison import OutcomeSample
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import open_results
from ohdsi_lite.store.columns import Discloses
from testbed import studies
from testbed.outputs import undrawn
from testbed.studies import CONTROLS, RARE_CONTROL, write_study

ALL_CONTROLS = str([*CONTROLS, RARE_CONTROL])


def of_interest(out):
    rows = ohdsi_lite.read_results(out)
    return rows[rows.true_rr.isna()].set_index("analysis")


def stored(out, name):
    with open_results(out) as results:
        return results[name]


def test_a_run_holds_nothing_that_hints_at_a_blinded_effect(small_run):
    rows = of_interest(small_run)
    assert rows.status.tolist() == ["blinded", "blinded"]
    for name, table in metadata.tables.items():
        effects = [c.name for c in table.columns if c.info["discloses"] is Discloses.EFFECT]
        if effects and "question_id" in table.columns:
            frame = stored(small_run, name)
            assert (
                frame.loc[frame.question_id.isin(rows.question_id), effects].isna().all(axis=None)
            )


@undrawn()
def test_a_blinded_effect_is_never_computed(small_cdm, tmp_path, monkeypatch):
    asked, estimate = [], OutcomeSample.estimate

    def watched(self, *, detailed):
        asked.append(detailed)
        return estimate(self, detailed=detailed)

    monkeypatch.setattr(OutcomeSample, "estimate", watched)
    ohdsi_lite.run_study(write_study(tmp_path), cdm=small_cdm, out=tmp_path / "out")
    assert set(asked) == {False}
    ohdsi_lite.unblind(tmp_path / "out", reason="Reviewed")
    assert asked.count(True) == 1


def test_unblinding_opens_only_what_passes(opened_run):
    rows = of_interest(opened_run)
    crude, stratified = rows.loc["crude"], rows.loc["stratified"]
    assert (crude.status, crude.verdict) == ("blinded", "sealed")
    assert "covariate balance" in crude.reason
    assert (stratified.status, stratified.overridden) == ("estimated", False)
    assert stratified.cal_ci_95_lb < 3 < stratified.cal_ci_95_ub
    assert set(stored(opened_run, "kaplan_meier").analysis) == {"stratified"}


@undrawn()
def test_power_and_lagged_attrition_are_exact_only_once_opened(small_run, small_cdm, tmp_path):
    def shown():
        ids = of_interest(small_run).question_id
        power, steps = (
            rows[rows.question_id.isin(ids)]
            for rows in (stored(small_run, name) for name in ("diagnostic", "attrition"))
        )
        assert not steps.duplicated(["analysis", "step"]).any()
        last = steps.sort_values("step").groupby("analysis").target_subjects.last()
        assert last.to_dict() == of_interest(small_run).target_subjects.to_dict()
        return power[power.name == "mdrr"].set_index("analysis").value, last

    lagged = write_study(tmp_path, ("cohort_start + 1", "cohort_start + 90"))
    ohdsi_lite.run_study(lagged, cdm=small_cdm, out=small_run)
    band, everyone = shown()
    assert band.to_dict() == {"crude": 2, "stratified": 2}
    ohdsi_lite.unblind(small_run, reason="Reviewed")
    power, left = shown()
    assert (power.crude, left.crude) == (2, everyone.crude)
    assert 1.25 < power.stratified < 2
    assert left.stratified < everyone.stratified - 20


def test_an_override_opens_all_and_is_marked(overridden_run):
    assert of_interest(overridden_run).overridden.to_dict() == {"crude": True, "stratified": False}
    (record,) = stored(overridden_run, "unblinding").itertuples()
    assert (record.reason, record.override, record.in_force) == ("Curious", True, True)


def test_a_rerun_stays_open_until_the_protocol_changes(overridden_run, small_cdm, tmp_path):
    retitled = write_study(tmp_path, ("A small study", "Another title"))
    with undrawn():
        ohdsi_lite.run_study(retitled, cdm=small_cdm, out=overridden_run)
    assert set(of_interest(overridden_run).status) == {"estimated"}

    edited = write_study(tmp_path, ("strata = 5", "strata = 4"))
    ohdsi_lite.run_study(edited, cdm=small_cdm, out=overridden_run)
    assert set(of_interest(overridden_run).status) == {"blinded"}
    assert stored(overridden_run, "kaplan_meier").empty
    assert stored(overridden_run, "unblinding").in_force.tolist() == [False]
    assert "Curious" in (overridden_run / "report.html").read_text("utf-8")


@undrawn()
def test_other_data_seal_the_study_again(overridden_run, tmp_path):
    other = studies.small_cdm(people=600).write(tmp_path / "other")
    ohdsi_lite.run_study(write_study(tmp_path), cdm=other, out=overridden_run)
    assert set(of_interest(overridden_run).status) == {"blinded"}


@undrawn()
def test_unblinding_needs_neither_the_cdm_nor_the_study_file(small_cdm, tmp_path):
    cdm, study = shutil.copytree(small_cdm, tmp_path / "cdm"), write_study(tmp_path)
    ohdsi_lite.run_study(study, cdm=cdm, out=tmp_path / "out")
    shutil.rmtree(cdm)
    study.unlink()
    ohdsi_lite.unblind(tmp_path / "out", reason="Reviewed")
    assert of_interest(tmp_path / "out").status["stratified"] == "estimated"


def test_too_few_controls_is_not_a_pass(small_run, small_cdm, tmp_path):
    study = write_study(tmp_path, (ALL_CONTROLS, str(CONTROLS[:3])))
    with undrawn():
        ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
    ohdsi_lite.unblind(small_run, reason="Reviewed")
    row = of_interest(small_run).loc["stratified"]
    assert (row.status, row.verdict) == ("blinded", "sealed")
    assert row.reason.startswith("Not evaluated: systematic error.")
    ohdsi_lite.unblind(small_run, reason="Anyway", override=True)
    row = of_interest(small_run).loc["stratified"]
    assert row.rr > 1
    assert row[["cal_rr", "cal_p"]].isna().all()


def test_a_question_that_lacks_only_power_stays_blinded(small_run, small_cdm, tmp_path):
    study = write_study(tmp_path, ("[controls]", "[diagnostics]\nmax_mdrr = 1.01\n[controls]"))
    with undrawn():
        ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
    ohdsi_lite.unblind(small_run, reason="Reviewed")
    row = of_interest(small_run).loc["stratified"]
    assert (row.status, row.verdict) == ("blinded", "pool_only")
    assert row.question_id not in set(stored(small_run, "likelihood_profile").question_id)


def test_a_study_without_blinding_says_so(small_run, small_cdm, tmp_path):
    study = write_study(tmp_path, ("[cohorts]", "blind = false\n[cohorts]"))
    for _ in range(2):
        ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
    assert set(of_interest(small_run).status) == {"estimated"}
    assert stored(small_run, "unblinding").reason.tolist() == ["The study file sets blind = false."]


@undrawn()
def test_a_control_that_is_the_outcome_cannot_reveal_it(small_run, small_cdm, tmp_path):
    study = write_study(tmp_path, ("[1000, ", "[310, 1000, "))
    ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
    assert not (ohdsi_lite.read_results(small_run).outcome_concept_id == 310).any()
    assert "Angioedema (310) is left out" in stored(small_run, "notice").message[0]


def test_unblinding_needs_a_reason(small_run):
    with pytest.raises(InputError, match="--reason is empty"):
        ohdsi_lite.unblind(small_run, reason=" ")
    assert stored(small_run, "unblinding").empty
