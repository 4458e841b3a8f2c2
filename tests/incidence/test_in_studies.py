"""Incidence in a study: the file, blinding, the commands and the pages."""

import shutil
import tomllib

import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.errors import InputError
from ohdsi_lite.incidence.arithmetic import COUNTS
from testbed import studies
from testbed import timelines as t
from testbed.commands import as_json

COHORTS = {
    "ace": {"drugs": [t.LISINOPRIL]},
    "angioedema": {"conditions": [t.ANGIOEDEMA], "label": "<b>Swelling</b> $x$"},
}
TABLE = {"targets": ["ace"], "outcomes": ["angioedema"]}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"targets": ["acee"]}, "Did you mean ace"),
        ({"outcomes": [{"cohort": "angioedema", "exclude": "gone"}]}, "'gone'"),
        ({"outcomes": [{"cohort": "angioedema", "clean_window": 3}]}, "clean_window_days"),
        ({"outcomes": [{"cohort": name, "id": 1} for name in COHORTS]}, "the id 1"),
        ({"outcomes": ["angioedema", {"cohort": "angioedema"}]}, "twice"),
        ({"targets": ["angioedema"]}, "times_at_risk"),
        ({"times_at_risk": [{"end": "in a year"}]}, "times_at_risk[1].end"),
        ({"age_breaks": [18]}, "strata"),
        ({"strata": ["age"], "age_breaks": [65, 18]}, "age_breaks"),
        ({"strata": ["race"]}, "strata[1]"),
        ({"study_start": "2020-01-01", "study_end": "2019-01-01"}, "study_start"),
    ],
)
def test_a_fault_names_its_place(change, named):
    with pytest.raises(InputError) as raised:
        ohdsi_lite.check_study({"cohorts": COHORTS, "incidence": {"a": TABLE | change}})
    assert any(f.startswith("incidence") and named in f for f in raised.value.faults)


def test_a_window_that_ends_before_it_starts_is_a_warning_and_a_label_is_no_change():
    def checked(**change):
        return ohdsi_lite.check_study({"cohorts": COHORTS, "incidence": {"a": TABLE | change}})

    assert not checked().warnings
    assert checked(times_at_risk=[{"start": "cohort_end + 1"}]).warnings
    for key, same in (({"label": "New"}, True), ({"clean_window_days": 1}, False)):
        changed = checked(outcomes=[{"cohort": "angioedema", **key}])
        assert (changed.protocol_hash == checked().protocol_hash) == same


@pytest.mark.slow
def test_a_study_of_incidence_alone_runs_is_shared_and_is_combined(small_cdm, tmp_path):
    study = {"cohorts": COHORTS, "incidence": {"a": TABLE | {"strata": ["age", "year"]}}}
    results = ohdsi_lite.run_study(study, cdm=small_cdm, out=tmp_path / "out")
    total, *strata = as_json("results", results.folder, "--incidence")
    assert total["database_id"] == total["source_name"] == total["site"]
    drugs, events = (
        pd.read_parquet(small_cdm / f"{name}.parquet")
        for name in ("drug_exposure", "condition_occurrence")
    )
    drugs = drugs.query("drug_concept_id == @t.LISINOPRIL_TABLET")
    both = drugs.merge(events.query("condition_concept_id == @t.ANGIOEDEMA"), on="person_id")
    during = both.condition_start_date.between(
        both.drug_exposure_start_date, both.drug_exposure_end_date
    )
    assert (total["persons_at_risk"], total["outcomes"]) == (len(drugs), during.sum())
    assert total["gender_name"] is None
    assert total["age_group_id"] is None
    assert len(strata) == len(results.incidence) - 1 > 0
    assert "<b>Swelling" not in results.report.read_text()
    assert len(results.figures) == 1

    bundle = ohdsi_lite.export_bundle(results, "North", tmp_path / "north.zip")
    for _ in range(2):  # its own folder may be written again
        network = ohdsi_lite.combine([bundle], out=tmp_path / "network")
    shared = network.incidence.iloc[0]
    assert shared.site == "North"
    assert shared.rate_lb < total["rate_lb"] + 1 < shared.rate_ub
    assert 'id="incidence"' in network.report.read_text()


@pytest.fixture(scope="module")
def blinded(small_cdm, tmp_path_factory):
    """A question about the older people on lisinopril, and rates that circle round it."""
    study = tomllib.loads(studies.STUDY)
    study["controls"]["positive_effect_sizes"] = []
    study["cohorts"] |= {
        "older": {"subset_of": "ace", "keep": [{"min_age": 50}]},
        "younger": {"subset_of": "ace", "keep": [{"max_age": 49}]},
        "oldest": {"subset_of": "older", "keep": [{"min_age": 70}]},
        "class": {"drugs": [t.ACE_INHIBITORS]},
        "stranger": {"drugs": [t.METFORMIN]},
        "renamed": {"concepts": [t.ANGIOEDEMA]},
        "composite": {"conditions": [t.ANGIOEDEMA, *studies.CONTROLS[:11]]},
        "other": {"conditions": [studies.CONTROLS[11]]},
    }
    study["questions"][0]["target"] = "older"
    study["incidence"] = {
        "by_arm": {
            "targets": ["older", "thiazide", "ace", "younger", "oldest", "class"],
            "outcomes": [
                *("angioedema", "renamed", "composite"),
                {"cohort": "other", "exclude": "angioedema"},
            ],
        },
        "cases": {"targets": ["ace"], "outcomes": ["other"], "subgroups": ["angioedema"]},
        "apart": {"targets": ["stranger"], "outcomes": ["angioedema"]},
    }
    folder = tmp_path_factory.mktemp("blinded")
    return ohdsi_lite.run_study(study, cdm=small_cdm, out=folder / "out")


@pytest.mark.slow
def test_no_rate_counts_a_blinded_question_s_events_under_any_name(blinded):
    rows = blinded.incidence
    free = (rows.incidence == "apart") | ((rows.incidence == "cases") & (rows.subgroup_id == 0))
    assert list(rows.status) == ["computed" if each else "blinded" for each in free]
    assert rows.loc[~free, COUNTS].isna().all(axis=None)
    assert len(blinded.table("incidence")) == free.sum() == 2


@pytest.mark.slow
def test_unblinding_opens_the_rates_of_the_questions_that_it_opens(blinded, tmp_path):
    folder = shutil.copytree(blinded.folder, tmp_path / "out")
    sealed = ohdsi_lite.unblind(folder, reason="A test")
    assert set(sealed.estimates.status) == {"blinded"}
    assert sealed.incidence.status.equals(blinded.incidence.status)
    opened = ohdsi_lite.unblind(folder, reason="A test", override=True)
    assert set(opened.incidence.status) == {"computed"}
    rows = opened.incidence.query("outcome == 'angioedema'").set_index("target").outcomes
    assert rows["older"] + rows["younger"] == rows["ace"] == rows["class"] > 0


@pytest.mark.slow
def test_table_one_is_there_while_blinded_and_for_a_crude_analysis(blinded, small_cdm):
    people, drugs = (
        pd.read_parquet(small_cdm / f"{n}.parquet") for n in ("person", "drug_exposure")
    )
    users = people.merge(drugs.query("drug_concept_id == @t.THIAZIDE_TABLET"), on="person_id")
    age = pd.to_datetime(users.drug_exposure_start_date).dt.year - users.year_of_birth
    rows = blinded.table_one.set_index(["analysis", "characteristic"])
    crude, stratified = rows.loc["crude"], rows.loc["stratified"]
    assert crude.comparator_before["Mean age, years"] == pytest.approx(age.mean())
    assert crude.comparator_before["45 to 49"] == pytest.approx(age.between(45, 49).mean())
    assert set(crude.comparator_people_before) == {len(users)}
    assert crude.sdm_after.equals(crude.sdm_before)
    assert abs(stratified.sdm_after.iloc[0]) < abs(stratified.sdm_before.iloc[0])
