import pytest

from ohdsi_lite.cdm.cohorts.checks import definition_faults
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.vocabulary import LACKING, find_concepts
from testbed.timelines import ANGIOEDEMA, Timelines

UNLISTED = 1367571


@pytest.fixture(scope="module")
def cdm(files):
    timelines = Timelines()
    person = timelines.person(1)
    person.drug(UNLISTED, 0, 30)
    person.condition(ANGIOEDEMA, 5)
    with files.open(timelines.arrow()) as opened:
        yield opened


@pytest.mark.parametrize("concept", [UNLISTED, UNLISTED + 1])
def test_the_vocabulary_is_blamed_only_for_a_concept_that_records_use(cdm, concept):
    [fault] = definition_faults(cdm, {"a": CohortDefinition(drugs=[concept])})
    assert (LACKING in fault) == (concept == UNLISTED) == ("source code" not in fault)


@pytest.mark.parametrize("text", [str(UNLISTED), "heparin"])
def test_a_search_says_why_it_may_find_nothing(cdm, text):
    [warning] = find_concepts(cdm, text).attrs["warnings"]
    assert str(UNLISTED) in warning
    assert not find_concepts(cdm, "angioedema").attrs["warnings"]
