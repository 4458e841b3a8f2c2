import pytest

from ohdsi_lite.cdm.checks import data_findings, describe
from ohdsi_lite.errors import InputError
from testbed import timelines as t
from testbed.timelines import day

EMPTY = "Empty or absent table"


def test_each_kind_of_dirty_record_is_counted(timelines, tmp_path):
    timelines.person(1, observed=[(0, 100)]).dies(10).dies(20).condition(t.ASTHMA, 40)
    overlapping = timelines.person(2, observed=[(0, 100), (100, 200), (201, 300), (9, 1)])
    overlapping.condition(0, 1).condition(0, 100).condition(t.ASTHMA, -1)
    open_ended = timelines.person(3, observed=[(0, "9999-12-31")])
    open_ended.drug(t.RAMIPRIL, 5, 4).drug(t.RAMIPRIL, 5, days_supply=-30).drug(t.RAMIPRIL, 5)
    open_ended.drug(t.RAMIPRIL, None, 5)
    timelines.person(3, observed=[])
    timelines.person(4, born=None, observed=[])
    t.Person(timelines, 5).observed(0, 1).procedure(t.BIOPSY, 0)
    with timelines.open(tmp_path) as cdm:
        findings = data_findings(cdm).query("check != @EMPTY").set_index(["table", "check"])
    assert findings.rows.to_dict() == {
        ("person", "Repeated person"): 1,
        ("person", "No year of birth"): 1,
        ("observation_period", "No such person"): 1,
        ("observation_period", "Period without dates, or ending before it starts"): 1,
        ("observation_period", "Overlapping periods"): 1,
        ("observation_period", "Implausible period end"): 1,
        ("death", "More than one death"): 1,
        ("drug_exposure", "No date"): 1,
        ("drug_exposure", "No end"): 1,
        ("drug_exposure", "End before start"): 1,
        ("drug_exposure", "Negative days' supply"): 1,
        ("condition_occurrence", "After death"): 1,
        ("condition_occurrence", "Outside observation"): 1,
        ("condition_occurrence", "Concept 0"): 2,
        ("procedure_occurrence", "No such person"): 1,
    }
    assert findings.share["condition_occurrence", "Concept 0"] == 0.5


def test_empty_tables_are_named(timelines, tmp_path):
    timelines.tables["concept_ancestor"] = []
    person = timelines.person(1).drug(t.RAMIPRIL, 0, 1).condition_era(t.ASTHMA, 0, 1)
    person.procedure(t.BIOPSY, 0).measurement(t.GLUCOSE, 0).observation(t.SMOKING, 0)
    with timelines.open(tmp_path) as cdm:
        findings = data_findings(cdm)
    assert set(findings.check) == {EMPTY}
    assert findings.table.tolist() == ["concept_ancestor", "drug_era", "device_exposure"]


def test_a_cdm_without_cdm_source_is_named_after_its_folder(timelines, tmp_path):
    timelines.person(1, observed=[(0, 5)])
    timelines.person(2, observed=[(3, 9)])
    with timelines.open(tmp_path) as cdm:
        described = describe(cdm).to_numpy().tolist()
    assert described == [["cdm", "unknown", "unknown", 2, day(0), day(9)]]


def test_a_cdm_in_which_nobody_is_observed_is_a_fault(timelines, tmp_path):
    timelines.person(1, observed=[])
    t.Person(timelines, 2).observed(0, 1)
    with timelines.open(tmp_path) as cdm, pytest.raises(InputError, match="same person_id"):
        describe(cdm)
