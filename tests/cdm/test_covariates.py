import random

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.extract import Pasts, extract_covariates
from ohdsi_lite.cdm.covariates.from_cohorts import CovariateCohort
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from testbed import timelines as t
from testbed.timelines import day

pytestmark = pytest.mark.slow


@pytest.fixture
def extract(timelines, tmp_path):
    def extracted(entries=((1, 0),), exposures=(), threads=1, **settings):
        rows = [(person, day(when)) for person, when in entries]
        frame = pd.DataFrame(rows, columns=["person_id", "index_day"], dtype="int64")
        definitions = [CohortDefinition(**each) for each in exposures]
        with timelines.open(tmp_path, threads) as cdm:
            return extract_covariates(cdm, frame, CovariateSettings(**settings), definitions)

    return extracted


def values(covariates, row=0, by="covariate_id"):
    found = zip(covariates.reference[by], covariates.matrix.toarray()[row], strict=True)
    return {key: value for key, value in found if value}


def concepts(covariates, analysis_id, row=0):
    return {each // 1000 for each in values(covariates, row) if each % 1000 == analysis_id}


def assert_same(one, other):
    pd.testing.assert_frame_equal(one.reference, other.reference)
    assert one.matrix.dtype == other.matrix.dtype == np.float32
    assert one.matrix.shape == other.matrix.shape
    for part in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(one.matrix, part), getattr(other.matrix, part))


def test_demographics(timelines, extract):
    timelines.concept(8527, "White", "Race")
    timelines.concept(38003563, "Hispanic", "Ethnicity")
    timelines.person(
        1, 1955, month_of_birth=12, race_concept_id=8527, ethnicity_concept_id=38003563
    )
    timelines.person(2, sex=0, race_concept_id=38003563)
    covariates = extract([(1, "2020-03-31"), (2, "1969-12-31")], include=["demographics"])
    assert list(values(covariates)) == [3007, 13003, 2020006, 8527004, 8532001, 38003563005]
    assert list(values(covariates, 1, "covariate_name")) == [
        "Age: 5 to 9",
        "Index month: December",
        "Index year: 1969",
    ]


def test_windows_hold_both_ends_and_rows_follow_the_entries(timelines, extract):
    timelines.person(1).procedure(t.BIOPSY, 0).procedure(t.BIOPSY, 0).procedure(0, 0)
    entries = [(1, when) for when in (366, 365, 31, 30, 0, -1, 0)] + [(99, 0)]
    covariates = extract(entries, include=["procedures"])
    assert covariates.reference.covariate_id.tolist() == [400502, 400504]
    assert covariates.matrix.toarray().T.tolist() == [
        [0, 1, 1, 1, 1, 0, 1, 0],
        [0, 0, 0, 1, 1, 0, 1, 0],
    ]


def test_windows_can_be_set(timelines, extract):
    timelines.person(1).device(t.STENT, -400, 0).observation(t.SMOKING, -60)
    covariates = extract(
        include=["devices", "observations"], long_term_days=400, short_term_days=60
    )
    assert list(values(covariates, by="covariate_name")) == [
        "Observation in the past 400 days: Smoking",
        "Observation in the past 60 days: Smoking",
        "Device in the past 400 days: Stent",
    ]
    with pytest.raises(ValidationError, match="short_term_days"):
        CovariateSettings(long_term_days=10)


def test_conditions_roll_up_into_specific_groups(timelines, extract):
    timelines.concept(320, "Disorder of airway", "Condition", t.LUNG_DISEASE)
    timelines.concept(192671, "Bleeding", "Condition", t.CLINICAL_FINDING)
    timelines.concept(321, "Wheeze", "Condition", 320)
    timelines.person(1).condition_era(321, -500, -31).condition_era(192671, 0, 9)
    covariates = extract()
    assert concepts(covariates, 210) == {321, t.LUNG_DISEASE, 192671}
    assert concepts(covariates, 212) == {192671}


def test_eras_are_built_where_their_tables_are_empty(timelines, extract):
    person = timelines.person(1).drug(t.LISINOPRIL_TABLET, -40, -10)
    person.drug(t.LISINOPRIL_WITH_THIAZIDE, 20, 30).drug(t.METFORMIN, -60, days_supply=31)
    person.condition(t.ANGIOEDEMA, -366).condition(t.ASTHMA, -400, -365)
    covariates = extract()
    assert concepts(covariates, 413) == {t.LISINOPRIL, t.ACE_INHIBITORS}
    assert concepts(covariates, 412) == {t.LISINOPRIL, t.ACE_INHIBITORS, t.METFORMIN}
    assert concepts(covariates, 210) == {t.ASTHMA, t.LUNG_DISEASE}


def test_without_ancestors_records_are_their_own_groups(timelines, extract):
    timelines.tables["concept_ancestor"] = []
    timelines.person(1).drug(t.THIAZIDE_TABLET, 0).condition(t.ASTHMA, 0)
    covariates = extract()
    assert concepts(covariates, 410) == {t.THIAZIDE_TABLET}
    assert concepts(covariates, 210) == {t.ASTHMA}


@pytest.mark.parametrize("named", [t.LISINOPRIL, t.LISINOPRIL_TABLET])
def test_the_study_drug_leaks_through_no_product_or_class(named, timelines, extract):
    timelines.person(1).drug(t.LISINOPRIL_TABLET, 0)
    timelines.person(2).drug(t.RAMIPRIL, 0).drug(t.THIAZIDE_TABLET, 0)
    covariates = extract([(1, 0), (2, 0)], [{"drugs": [named]}], include=["drugs"])
    assert values(covariates) == {}
    assert concepts(covariates, 413, row=1) == {t.RAMIPRIL, t.ACE_INHIBITORS, t.THIAZIDE}


@pytest.mark.parametrize("named", [t.LISINOPRIL_WITH_THIAZIDE, 901])
def test_a_combination_takes_its_ingredients_with_it(named, timelines, extract):
    timelines.concept(901, "Combinations", "Drug", standard_concept="C")
    timelines.concept(203, "another combined tablet", "Drug", 901, t.LISINOPRIL, t.THIAZIDE)
    timelines.person(1).drug(t.LISINOPRIL_WITH_THIAZIDE, 0).drug(t.METFORMIN, 0)
    assert concepts(extract(exposures=[{"drugs": [named]}]), 410) == {t.METFORMIN}


def test_exclusions_bite(timelines, extract):
    timelines.person(1).condition(t.SEVERE_ASTHMA, 0).condition(t.ANGIOEDEMA, 0)
    covariates = extract(exclude=[t.ASTHMA, t.FEMALE], exclude_ids=[310212])
    assert concepts(covariates, 210) == {t.ANGIOEDEMA}
    assert concepts(covariates, 212) == concepts(covariates, 1) == set()


def test_results_against_their_range(timelines, extract):
    limits = {"range_low": 4, "range_high": 6}
    for who, value in enumerate([3.9, 4, 6, None, 6.1]):
        timelines.person(who).measurement(t.GLUCOSE, 0, value_as_number=value, **limits)
    timelines.person(5).measurement(t.GLUCOSE, 0, value_as_number=1, range_low=4)
    covariates = extract([(who, 0) for who in range(6)])
    found = [concepts(covariates, 712, row) for row in range(6)]
    assert found == [{5001}, {5002}, {5002}, {5002}, {5003}, set()]


def test_results_with_a_value_concept_have_hadess_ids(timelines, extract):
    timelines.concept(45884084, "Positive", "Meas Value")
    person = timelines.person(1).measurement(t.GLUCOSE, -99, value_as_concept_id=45884084)
    person.observation(t.SMOKING, 0, value_as_concept_id=0)
    reference = extract().reference.query("analysis_id in (714, 716, 806, 808)")
    concept, value = (500 * 2654435769 // 4096) & 1048575, (45884084 * 2654435769 // 1024) & 4194303
    assert reference.covariate_id.tolist() == [concept * 4194304000 + value * 1000 + 714]
    assert reference.covariate_name.tolist() == [
        "Measurement in the past 365 days: Glucose = Positive"
    ]


def test_scores_worked_by_hand(timelines, extract):
    diabetes, type_2, failure, stroke, aids = 201820, 201826, 316139, 381591, 439727
    for concept in (diabetes, failure, stroke, aids):
        timelines.concept(concept, "A condition", "Condition", vocabulary_id="SNOMED")
    timelines.concept(type_2, "Type 2", "Condition", diabetes, vocabulary_id="SNOMED")
    for number, (code, target) in enumerate([("428.0", failure), ("435", stroke), ("434", stroke)]):
        timelines.concept(number + 1, code, "Condition", vocabulary_id="ICD9CM", concept_code=code)
        link = {"concept_id_1": number + 1, "concept_id_2": target, "relationship_id": "Maps to"}
        timelines.add("concept_relationship", **link)
    person = timelines.person(1, born=1945).condition(diabetes, -3000).condition(type_2, -5)
    person.condition(failure, 0).condition(stroke, -1).condition(aids, 1)
    timelines.person(2, born=1956, sex=t.MALE)
    covariates = extract([(1, 0), (2, 0), (2, 366)], include=["scores"])
    assert values(covariates) == {1901: 3, 1902: 2 + 2, 1903: 1 + 1 + 2 + 1, 1904: 1 + 1 + 2 + 1}
    assert [values(covariates, 1), values(covariates, 2)] == [{}, {1904: 1}]
    assert not covariates.reference.is_binary.any()
    assert values(extract(exposures=[{"conditions": [diabetes]}]))[1901] == 2


@pytest.mark.parametrize("entries", [[], [(1, 0)], [(1, 0), (1, -900), (7, 0)]])
@pytest.mark.parametrize("include", [["devices"], ["scores", "demographics", "conditions"]])
def test_tables_give_back_the_same_covariates(entries, include, timelines, extract):
    timelines.person(1, born=1940).condition(t.ASTHMA, 0)
    covariates = extract(entries, include=include)
    assert covariates.matrix.shape == (len(entries), len(covariates.reference))
    assert_same(Covariates.from_tables(covariates.to_tables()), covariates)


def test_row_order_threads_and_batches_change_nothing(timelines, extract, monkeypatch):
    draw = random.Random(1)
    for who in range(40):
        person = timelines.person(who, born=draw.randrange(1930, 2000))
        for _ in range(5):
            person.drug(draw.choice([101, 110, 202]), draw.randrange(-400, 40, 20), days_supply=20)
            person.condition(draw.choice([301, 302, 310]), draw.randrange(-400, 40, 20))
    entries = [(who, when) for who in range(40) for when in (0, -100)]
    before = extract(entries)
    for rows in timelines.tables.values():
        draw.shuffle(rows)
    monkeypatch.setattr("ohdsi_lite.cdm.engines.duckdb.BATCH_ROWS", 7)
    assert_same(extract(entries, threads=4), before)
    assert before.matrix.has_canonical_format
    assert before.reference.covariate_id.is_monotonic_increasing


def test_single_analyses_have_their_own_windows(timelines, extract):
    timelines.person(1).drug_era(t.LISINOPRIL, -200, 0).condition(t.ASTHMA, -200, 0)
    entries = [(1, when) for when in (-200, -199, -20, -19, 1, 2, 900)]
    found = extract(entries, analyses=[101, 103, 403, 405, 407], gap_days=1)
    columns = zip(found.reference.analysis_id, found.matrix.toarray().T.tolist(), strict=True)
    assert dict(columns) == {
        101: [0, 1, 1, 1, 1, 1, 1],  # at any time
        103: [0, 1, 1, 0, 0, 0, 0],  # a diagnosis goes by its first day
        403: [0, 1, 1, 1, 1, 1, 0],  # an era reaches into the window
        405: [0, 1, 1, 1, 1, 0, 0],  # it covers the window's last day
        407: [0, 1, 1, 0, 0, 0, 0],  # it starts in the window
    }


def test_an_era_that_is_built_starts_with_its_first_record(timelines, extract):
    person = timelines.person(1)
    for start in range(-400, 0, 50):
        person.drug(t.LISINOPRIL, start, start + 30)
    assert values(extract(analyses=[402, 406])) == {t.LISINOPRIL * 1000 + 402: 1}


def test_counts_age_and_month(timelines, extract):
    person = timelines.person(1, 1955).procedure(t.BIOPSY, -5).procedure(t.BIOPSY, -4)
    person.procedure(t.STENT, -100).visit(t.INPATIENT, -400, -300).visit(t.OUTPATIENT, 1, 1)
    for when in range(-200, 0):
        person.visit(t.OUTPATIENT, when, when)
    assert values(extract(analyses=[2, 11, 911, 913, 920, 925])) == {
        1002: 65,
        202001011: 1,
        1911: 2,
        1913: 1,
        1920: 201,
        t.OUTPATIENT * 1000 + 925: 30,
    }


def test_lists_of_concepts_follow_their_flags(timelines, extract):
    timelines.person(1).drug_era(t.LISINOPRIL, -9, -5).drug_era(t.METFORMIN, -9, -5)

    def drugs(**settings):
        return concepts(extract(analyses=[402], **settings), 402)

    both, own = {t.LISINOPRIL, t.METFORMIN}, [{"drugs": [t.LISINOPRIL]}]
    assert drugs(exclude=[t.ACE_INHIBITORS]) == drugs(exposures=own) == {t.METFORMIN}
    assert drugs(exclude=[t.ACE_INHIBITORS], exclude_descendants=False) == both
    assert drugs(exposures=own, exclude_exposures=False) == both
    assert drugs(only=[t.ACE_INHIBITORS]) == {t.LISINOPRIL}
    assert drugs(only=[t.ACE_INHIBITORS], only_descendants=False) == set()
    assert drugs(only_ids=[t.METFORMIN * 1000 + 402]) == {t.METFORMIN}
    # Sex is a concept, and an age band is none.
    assert set(extract(analyses=[1, 3], only=[t.METFORMIN]).reference.analysis_id) == {3}


@pytest.mark.parametrize(
    "settings", [{"analyses": [705]}, {"analyses": [1], "include": ["drugs"]}, {"gap_days": 31}]
)
def test_covariates_that_cannot_be_built_are_refused(settings):
    with pytest.raises(ValidationError):
        CovariateSettings(**settings)


def test_covariates_from_a_cohort(timelines, tmp_path):
    timelines.person(1)
    entries = pd.DataFrame({"person_id": [1, 1, 1, 1, 2], "index_day": [0, 1, 30, 46, 30]})
    spans = np.array([(1, 0, 5), (1, 0, 9), (1, 15, 15)]).T
    window = {"cohort": "ill", "days": 30, "gap_days": 1}
    asked = [window, window | {"analysis": 151, "count": True}]
    with timelines.open(tmp_path) as cdm:
        settings = CovariateSettings(analyses=[], cohorts=asked)
        found = extract_covariates(
            cdm, entries, settings, [], [CovariateCohort(7, "Ill", *spans)] * 2
        )
    assert found.reference.covariate_id.tolist() == [7150, 7151]
    assert found.matrix.toarray().T.tolist() == [[0, 1, 1, 0, 0], [0, 1, 2, 0, 0]]


def test_a_cut_from_many_entries_is_what_they_give_alone(timelines, tmp_path):
    first = timelines.person(1, 1940).drug(t.LISINOPRIL_WITH_THIAZIDE, -20, 0)
    first.condition(t.ASTHMA, -5).procedure(t.BIOPSY, -100)
    timelines.person(2).drug(t.LISINOPRIL_TABLET, -3, 9).drug(t.METFORMIN, -200, -100)
    timelines.person(3).drug(t.THIAZIDE_TABLET, 0, 9).device(t.STENT, -40, 0)
    timelines.concept(316139, "Heart failure", "Condition", t.CLINICAL_FINDING)
    timelines.person(4).condition(316139, -9)
    days = {"person_id": [1, 1, 2, 3, 4], "index_day": [day(when) for when in (0, 300, 0, 0, 0)]}
    entries = pd.DataFrame(days)
    settings = CovariateSettings(analyses=[1, 2, 3, 210, 410, 412, 502, 602, 901, 903, 914, 921])
    ace, failure = CohortDefinition(drugs=[t.LISINOPRIL]), CohortDefinition(conditions=[316139])
    cuts = [
        ([0, 2, 2], [], [ace]),
        ([4, 3, 0], [t.ASTHMA], []),
        ([1], [], []),
        ([0, 4], [], [failure]),
    ]
    with timelines.open(tmp_path, 1) as cdm:
        pasts = Pasts(cdm, entries, settings)
        for rows, exclude, exposures in cuts:
            own = settings.model_copy(update={"exclude": exclude})
            alone = extract_covariates(cdm, entries.iloc[rows], own, exposures)
            assert_same(pasts.covariates(np.array(rows), exclude, exposures), alone)
