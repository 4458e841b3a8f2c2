import random
import subprocess
import sys

import pytest
from pydantic import ValidationError

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.checks import Gap, definition_faults
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from testbed import timelines as t
from testbed.timelines import day

pytestmark = pytest.mark.slow


@pytest.fixture
def build(timelines, tmp_path):
    def built(*definitions, of_people_in=None):
        numbered = {n: CohortDefinition(**each) for n, each in enumerate(definitions, start=1)}
        with timelines.open(tmp_path) as cdm:
            return build_cohorts(cdm, numbered, of_people_in=of_people_in)

    return built


@pytest.fixture
def faults(timelines, tmp_path):
    def found(**definition):
        with timelines.open(tmp_path) as cdm:
            return definition_faults(cdm, {"cohorts.x": CohortDefinition(**definition)})

    return found


def spans(built, cohort=1):
    """(person, start, end), in days from day zero."""
    rows = built["cohort"].to_numpy().tolist()
    return [(who, start - day(0), end - day(0)) for n, who, start, end in rows if n == cohort]


def periods(built):
    return built["observation"][["start_day", "end_day"]].to_numpy().tolist()


ACE = {"drugs": [t.LISINOPRIL, t.RAMIPRIL]}


def test_an_exposure_ends_by_its_end_then_its_supply_then_its_start(timelines, build):
    timelines.person(1).drug(t.LISINOPRIL, 0, 9, days_supply=30)
    timelines.person(2).drug(t.LISINOPRIL, 0, days_supply=30)
    timelines.person(3).drug(t.LISINOPRIL, 0)
    timelines.person(4).drug(t.LISINOPRIL, 0, -5, days_supply=30)
    timelines.person(5).drug(t.LISINOPRIL, 0, days_supply=-30)
    timelines.person(6).drug(t.LISINOPRIL, None, 5)
    assert spans(build(ACE)) == [(1, 0, 9), (2, 0, 29), (3, 0, 0), (4, 0, 29), (5, 0, 0)]


def test_eras_bridge_the_gap_across_ingredients_and_no_further(timelines, build):
    timelines.person(1).drug(t.LISINOPRIL_TABLET, 0, 10).drug(t.RAMIPRIL, 40, 50)
    timelines.person(2).drug(t.LISINOPRIL_TABLET, 0, 10).drug(t.RAMIPRIL, 41, 50)
    built = build(ACE, ACE | {"gap_days": 31})
    assert spans(built) == [(1, 0, 50), (2, 0, 10), (2, 41, 50)]
    assert spans(built, 2) == [(1, 0, 50), (2, 0, 50)]


def test_eras_agree_with_painting_the_days(timelines, build):
    draw = random.Random(1)
    expected = []
    for who in range(60):
        person = timelines.person(who)
        covered = set()
        for _ in range(8):
            start = draw.randrange(0, 400, 10)
            end = start + draw.choice([0, 9, 10, 100])
            person.drug(t.LISINOPRIL, start, end)
            covered |= set(range(2 * start, 2 * (end + 30) + 1))  # In half days.
        starts = sorted(half // 2 for half in covered if half - 1 not in covered)
        ends = sorted(half // 2 - 30 for half in covered if half + 1 not in covered)
        expected += [(who, *era) for era in zip(starts, ends, strict=True)]
    draw.shuffle(timelines.tables["drug_exposure"])
    assert spans(build(ACE)) == expected


def test_the_cdms_eras_serve_only_plain_ingredients(timelines, build):
    person = timelines.person(1).drug_era(t.LISINOPRIL, 0, 99).drug_era(t.RAMIPRIL, 90, 200)
    person.drug(t.LISINOPRIL_TABLET, 0, 9).drug(t.LISINOPRIL_WITH_THIAZIDE, 10, 19)
    built = build(
        ACE,
        {"drugs": [t.ACE_INHIBITORS]},
        ACE | {"exclude": [t.THIAZIDE]},
        ACE | {"gap_days": 0},
    )
    assert spans(built, 1) == [(1, 0, 200)]
    assert spans(built, 2) == [(1, 0, 19)]
    assert spans(built, 3) == [(1, 0, 9)]
    assert spans(built, 4) == [(1, 0, 9), (1, 10, 19)]


def test_events_give_a_row_for_each_start(timelines, build):
    person = timelines.person(1).condition(t.ASTHMA, 0).condition(t.SEVERE_ASTHMA, 0, 4)
    person.condition(t.ASTHMA, 1).condition(t.LUNG_DISEASE, 2).procedure(t.BIOPSY, 3)
    built = build(
        {"conditions": [t.ASTHMA]},
        {"conditions": [t.LUNG_DISEASE], "exclude": [t.ASTHMA], "procedures": [t.BIOPSY]},
    )
    assert spans(built) == [(1, 0, 4), (1, 1, 1)]
    assert spans(built, 2) == [(1, 2, 2), (1, 3, 3)]


def test_a_control_is_found_in_any_event_table(timelines, build):
    person = timelines.person(1).observation(t.ASTHMA, 1).measurement(t.ASTHMA, 2)
    person.device(t.ASTHMA, 3).procedure(t.ASTHMA, 4).condition(t.ASTHMA, 5).drug(t.ASTHMA, 6)
    built = build({"concepts": [t.ASTHMA]}, {"conditions": [t.ASTHMA]})
    assert built["size"].entries.tolist() == [6, 1]


def test_visits_are_matched_by_link_and_otherwise_by_date(timelines, build):
    person = timelines.person(1).visit(t.INPATIENT, 0, 5, visit_occurrence_id=1)
    person.visit(t.OUTPATIENT, 2, 2, visit_occurrence_id=2)
    person.condition(t.ASTHMA, 2, visit_occurrence_id=2).condition(t.ASTHMA, 5)
    person.condition(t.ASTHMA, 6).condition(t.ASTHMA, 7, visit_occurrence_id=1)
    timelines.person(2).condition(t.ASTHMA, 3)
    asthma = {"conditions": [t.ASTHMA]}
    built = build(asthma | {"visits": [t.INPATIENT]}, asthma | {"visits": [t.OUTPATIENT]}, asthma)
    assert spans(built) == [(1, 5, 5), (1, 7, 7)]
    assert spans(built, 2) == [(1, 2, 2)]
    assert len(spans(built, 3)) == 5


def test_rows_are_for_chosen_people_and_sizes_for_everyone(timelines, build):
    timelines.person(1).drug(t.RAMIPRIL, -2000).condition(t.ASTHMA, 1).condition(t.ASTHMA, 2)
    timelines.person(2).condition(t.ASTHMA, 1)
    timelines.person(3, born=None).drug(t.RAMIPRIL, 0)
    t.Person(timelines, 4).observed(0, 9).drug(t.RAMIPRIL, 0)
    built = build(ACE, {"conditions": [t.ASTHMA]}, {"devices": [t.STENT]}, of_people_in=[1])
    assert spans(built) == [(1, -2000, -2000)]
    assert spans(built, 2) == [(1, 1, 1), (1, 2, 2)]
    assert built["observation"].person_id.tolist() == [1]
    assert built["size"].to_numpy().tolist() == [[1, 1, 1], [2, 3, 2], [3, 0, 0]]


def test_empty_results_keep_their_types(timelines, build):
    timelines.person(1)
    built = build(of_people_in=[])
    assert built["cohort"].dtypes.tolist() == ["int64", "int64", "int32", "int32"]
    assert built["observation"].dtypes.tolist() == ["int64", "int32", "int32", "int32", "int64"]


def test_overlapping_and_touching_periods_merge_but_gaps_stay(timelines, build):
    observed = [(0, 100), (50, 200), (60, 70), (201, 300), (302, 400), (600, 500), (700, None)]
    timelines.person(1, observed=observed).drug(t.RAMIPRIL, 65)
    built = build(ACE)
    assert periods(built) == [[day(0), day(300)], [day(302), day(400)]]
    assert len(built["cohort"]) == 1


def test_observation_ends_at_the_first_death(timelines, build):
    timelines.person(1, observed=[(0, 100), (200, 300)]).dies(20).dies(10).dies(None)
    assert periods(build(ACE)) == [[day(0), day(10)]]


@pytest.mark.parametrize("end", ["9999-12-31", "2099-12-31"])
def test_an_open_period_ends_with_the_data(end, timelines, build):
    timelines.person(1, observed=[("1965-01-01", end)]).drug(t.RAMIPRIL, 0, end)
    timelines.person(2, observed=[(0, 100)]).condition(t.ASTHMA, 120)
    assert periods(build(ACE, of_people_in=[1])) == [[day("1965-01-01"), day(120)]]


def test_dates_shifted_a_century_are_real(timelines, build):
    timelines.person(1, observed=[("2150-01-01", "2160-01-01")])
    assert periods(build(ACE)) == [[day("2150-01-01"), day("2160-01-01")]]


def test_birth_days_are_completed_and_people_are_not_doubled(timelines, build):
    timelines.person(1, born=1960, sex=None)
    timelines.person(2, born=1961, month_of_birth=2, day_of_birth=30)
    timelines.person(2, born=1962)
    observation = build(ACE)["observation"]
    assert observation.birth_day.tolist() == [day("1960-01-01"), day("1961-02-28")]
    assert observation.gender_concept_id.tolist() == [0, t.FEMALE]


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ({"concepts": [999]}, "concept 999 under concepts is unknown"),
        ({"conditions": [t.ASTHMA], "exclude": [999]}, "999 under exclude is unknown"),
        ({"conditions": [t.LISINOPRIL]}, "List it under drugs"),
        ({"concepts": [t.FEMALE]}, "Gender domain"),
        ({"conditions": [50]}, "not a standard concept"),
        ({"devices": [t.STENT]}, "device_exposure, which is empty or absent"),
        ({"conditions": [t.ASTHMA], "visits": [t.INPATIENT]}, "visit_occurrence, which is empty"),
        ({"drugs": [t.LISINOPRIL_TABLET]}, "drug_exposure, which is empty"),
        ({"conditions": [t.ASTHMA], "exclude": [t.LUNG_DISEASE]}, "exclude removes all of"),
    ],
)
def test_a_definition_that_cannot_work_is_named(definition, message, timelines, faults):
    timelines.concept(50, "Old code", "Condition", standard_concept=None)
    timelines.person(1).condition(t.ASTHMA, 0).drug_era(t.LISINOPRIL, 0, 1)
    [fault] = faults(**definition)
    assert fault.startswith("cohorts.x: ")
    assert message in fault
    assert isinstance(fault, Gap) == ("unknown" in message or "standard" in message)


def test_no_events_is_no_fault_nor_is_an_old_concept_in_use(timelines, faults):
    timelines.concept(50, "Old code", "Condition", standard_concept=None)
    timelines.person(1).condition(50, 0)
    assert faults(conditions=[50, t.ANGIOEDEMA], concepts=[t.SMOKING]) == []


def test_without_ancestors_only_what_is_recorded_can_be_asked_for(timelines, faults):
    timelines.tables["concept_ancestor"] = []
    person = timelines.person(1).drug(t.LISINOPRIL, 0).drug(t.LISINOPRIL_TABLET, 0)
    person.condition(t.ASTHMA, 0)
    assert faults(conditions=[t.ASTHMA], drugs=[t.LISINOPRIL_TABLET]) == []
    found = faults(conditions=[t.LUNG_DISEASE], drugs=[t.LISINOPRIL])
    assert ["concept_ancestor is empty" in fault for fault in found] == [True, True]
    person.drug_era(t.LISINOPRIL, 0, 1)
    assert faults(drugs=[t.LISINOPRIL]) == []


@pytest.mark.parametrize(
    "given",
    [{}, {"exclude": [1]}, {"drug": [1]}, {"drugs": ["1"]}, {"conditions": [1], "gap_days": 5}],
)
def test_a_definition_without_meaning_is_refused(given):
    with pytest.raises(ValidationError):
        CohortDefinition(**given)


def test_a_definition_reads_as_a_sentence():
    definition = CohortDefinition(drugs=[2, 1], exclude=[3], visits=[4])
    assert definition.concept_ids() == [1, 2, 3, 4]
    assert definition.describe({1: "lisinopril", 2: "ramipril", 4: "Inpatient"}) == (
        "Eras of ramipril or lisinopril, bridging gaps of up to 30 days; leaving out concept 3; "
        "only during a visit of the kind Inpatient (descendants included)."
    )


def test_definitions_import_no_heavy_library():
    code = "import sys, ohdsi_lite.cdm.cohorts.definitions; "
    code += "print({'duckdb', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
