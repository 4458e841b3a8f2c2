"""Finding concepts with `ohdsi-lite concepts`."""

import tomllib

import pytest

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from testbed.commands import as_json, command
from testbed.timelines import ASTHMA, LISINOPRIL_TABLET, SEVERE_ASTHMA, Timelines

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    timelines = Timelines()
    source = {"standard_concept": None, "concept_code": "J45.9", "vocabulary_id": "ICD10"}
    timelines.concept(399, "Asthma", "Condition", **source)
    timelines.concept(699, "Parent's asthma, 100%", "Observation")
    timelines.add(
        "concept_relationship", concept_id_1=399, concept_id_2=301, relationship_id="Maps to"
    )
    timelines.add("concept_synonym", concept_id=SEVERE_ASTHMA, concept_synonym_name="Bad wheeze")
    timelines.person(1).condition(ASTHMA, 0).condition(SEVERE_ASTHMA, 1).drug(LISINOPRIL_TABLET, 0)
    timelines.person(2).condition(SEVERE_ASTHMA, 0)
    timelines.person(3).condition(ASTHMA, 0).condition(ASTHMA, 9)
    return timelines.write(tmp_path_factory.mktemp("search"))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["ASTHMA"], [(301, 3), (302, 2), (699, 0), (399, 0)]),
        (["asthma", "--domain", "observation"], [(699, 0)]),
        (["asthma", "--limit", 1], [(301, 3)]),
        (["asthma", "sev"], [(302, 2)]),
        (["wheeze"], [(302, 2)]),
        (["j45.9"], [(301, 3), (399, 0)]),
        (["900"], [(900, 1)]),
        (["'s %"], [(699, 0)]),
        (["_"], []),
    ],
)
def test_matches_come_best_first_with_their_people(words, expected, cdm):
    found = as_json("concepts", *words, "--cdm", cdm)
    assert [(each["concept_id"], each["persons"]) for each in found] == expected


def test_the_line_to_paste_is_a_cohort(cdm):
    line = command("concepts", "severe asthma", "--cdm", cdm).stdout.splitlines()[-1]
    table = tomllib.loads(line)["severe_asthma"]
    assert CohortDefinition.model_validate(table) == CohortDefinition(conditions=[SEVERE_ASTHMA])


def test_an_unknown_domain_is_named(cdm):
    [fault] = as_json("concepts", "a", "--cdm", cdm, "--domain", "pill", exit_code=2)["faults"]
    assert "Choose from: Condition, Device, Drug" in fault
