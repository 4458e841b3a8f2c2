"""A small CDM with every kind of dirty record, and calls that run every SQL template on it."""

import random
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import Mock, patch

import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm import source
from ohdsi_lite.cdm.checks import data_findings, describe
from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.checks import has_rows
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import Members, set_members
from ohdsi_lite.cdm.cohorts.sampling import EVERYBODY, Sampling
from ohdsi_lite.cdm.covariates.extract import drug_eras, extract_covariates
from ohdsi_lite.cdm.covariates.latest_values import latest_values
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.cdm.reading_ahead import read_ahead
from ohdsi_lite.cdm.vocabulary import about, find_concepts, ingredients, mapped_to
from ohdsi_lite.controls.checks import persons_with
from ohdsi_lite.controls.hierarchy import ConceptHierarchy
from testbed import timelines as t
from testbed.atlas_json import new_users

HEART_FAILURE = 316139
PEOPLE = [-(2**63) + 1, 2**53 + 1, 2**63 - 1, *range(1, 40)]
DRUGS = [t.LISINOPRIL_TABLET, t.LISINOPRIL_WITH_THIAZIDE, t.THIAZIDE, t.METFORMIN, 0, None]
CONDITIONS = [t.ASTHMA, t.SEVERE_ASTHMA, t.ANGIOEDEMA, HEART_FAILURE, 0]
WITH_IDS = ("drug_exposure", "condition_occurrence", "observation_period")
COHORTS = {
    1: CohortDefinition(drugs=[t.LISINOPRIL]),
    2: CohortDefinition(drugs=[t.THIAZIDE], gap_days=7, exclude=[t.LISINOPRIL_WITH_THIAZIDE]),
    3: CohortDefinition(conditions=[t.ASTHMA], visits=[t.INPATIENT]),
    4: CohortDefinition(concepts=[t.BIOPSY, t.GLUCOSE, t.SMOKING, t.STENT, t.ANGIOEDEMA]),
}
QUERY = """
SELECT person_id AS subject_id, condition_start_date AS cohort_start_date,
    condition_end_date + INTERVAL 1 MONTH AS cohort_end_date
FROM condition_occurrence
"""
ENTRIES = pd.DataFrame(
    [(person, t.day(when)) for person in PEOPLE for when in (0, 200)],
    columns=["person_id", "index_day"],
)


def small_cdm():
    timelines = t.Timelines()
    timelines.person(1, month_of_birth=5).drug(t.LISINOPRIL_TABLET, 0, 29, quantity=30.0)
    timelines.person(2).measurement(t.GLUCOSE, 0, value_as_number=0.1)
    return timelines.arrow()


def dirty_cdm(*, with_eras):
    timelines, draw = t.Timelines(), random.Random(1)
    _add_vocabulary(timelines)
    for number in [*PEOPLE, 1]:
        person = timelines.person(
            number,
            born=None if number == 2 else draw.randrange(1930, 2000),
            sex=draw.choice([t.MALE, t.FEMALE, None]),
            observed=[(-900, draw.randrange(-100, 50)), (0, draw.choice([800, "2099-12-31", -5]))],
            month_of_birth=draw.choice([2, 12, 13, None]),
            day_of_birth=draw.choice([1, 30, None]),
        )
        for _ in range(draw.choice([0, 0, 0, 1, 2])):
            person.dies(draw.randrange(300))
        _add_records(person, draw, with_eras)
    _add_records(t.Person(timelines, 999), draw, with_eras)
    t.Person(timelines, None).drug(t.THIAZIDE, 0).condition(t.ASTHMA, None)
    t.Person(timelines, 3).drug(t.THIAZIDE, "0001-01-01", "9999-12-31")
    for table, rows in timelines.tables.items():
        for number, row in enumerate(rows if table in WITH_IDS else ()):
            row[f"{table}_id"] = number
    return timelines.arrow()


def _add_vocabulary(timelines):
    timelines.add("cdm_source", cdm_source_name=" Größe ", cdm_version="5.4", vocabulary_version="")
    timelines.concept(HEART_FAILURE, "Heart failure", "Condition", 291, vocabulary_id="SNOMED")
    timelines.concept(t.ASTHMA, "asthma, again", "Condition", t.LUNG_DISEASE)
    treats = {"concept_id_1": t.LISINOPRIL_TABLET, "concept_id_2": 1}
    timelines.add("concept_relationship", **treats, relationship_id="May treat")
    for number, code in enumerate(["428.0", "V42", "e800", "E850"], start=1):
        timelines.concept(number, code, "Condition", vocabulary_id="ICD9CM", concept_code=code)
        link = {"concept_id_1": number, "concept_id_2": HEART_FAILURE}
        timelines.add("concept_relationship", **link, relationship_id="Maps to")


def _add_records(person, draw, with_eras):
    for _ in range(12):
        day = draw.randrange(-400, 400)
        end = draw.choice([None, day - 3, day, day + 29, day + 90])
        link = {"visit_occurrence_id": draw.choice([None, 0, 1, 2])}
        person.drug(draw.choice(DRUGS), day, end, days_supply=draw.choice([None, -1, 0, 30]))
        person.condition(draw.choice(CONDITIONS), day + draw.randrange(5), end, **link)
        person.visit(draw.choice([t.INPATIENT, t.OUTPATIENT]), day, end, **link)
        person.procedure(t.BIOPSY, day).device(t.STENT, day, end)
        person.observation(t.SMOKING, day, value_as_concept_id=draw.choice([None, 0, t.ASTHMA]))
        value = {"value_as_number": draw.choice([None, 0.1, 0.3, 2.5]), "range_low": 0.3}
        person.measurement(t.GLUCOSE, day, **value, range_high=draw.choice([None, 1.0]))
        if with_eras:
            person.drug_era(draw.choice([t.LISINOPRIL, t.METFORMIN]), day, end)
            person.condition_era(draw.choice(CONDITIONS), day, end)


class Call(NamedTuple):
    templates: set[str]
    sql: str
    rows: pa.Table | None


@contextmanager
def recording(cdm):
    """Notes each query that reaches the engine, the templates that it came from, and its rows."""
    engine, environment = cdm._engine, source._environment()
    fetch, stream, create = engine.fetch, engine.stream, engine.create
    calls, loaded = [], Mock(wraps=environment.get_template)

    def note(sql, rows):
        names = {call.args[0] for call in loaded.call_args_list}
        calls.append(Call(names, sql, rows if rows else None))
        loaded.reset_mock()
        return rows

    def streamed(sql):
        batches = list(stream(sql))
        note(sql, pa.Table.from_batches(batches) if batches else None)
        return iter(batches)

    def created(name, sql):
        create(name, sql)
        if loaded.called:
            note(sql, fetch(f"SELECT * FROM {name}"))

    recorders = {"fetch": lambda sql: note(sql, fetch(sql)), "stream": streamed, "create": created}
    with patch.multiple(engine, **recorders), patch.object(environment, "get_template", loaded):
        yield calls


def _from_records(cdm):
    describe(cdm)
    data_findings(cdm)
    drug_eras(cdm, PEOPLE[:-3])
    step = {"sex": "female", "min_age": 1, "observed_days_before": 1, "in_any": ["a"]}
    subset = CohortDefinition(subset_of="a", keep=[step]).linked_to({"a": COHORTS[1]})
    more = {11: subset, 12: CohortDefinition(death=True)}
    more |= {13: CohortDefinition(concepts=[t.ASTHMA], occurrence="first")}
    build_cohorts(cdm, COHORTS | more, of_people_in=[1, 3], whole=[12], admit=Mock())
    with patch.object(Sampling, "one_in", return_value=2):
        samplings = [Sampling(3, among, 5, 1) for among in (EVERYBODY, 4)]
        build_cohorts(cdm, COHORTS, of_people_in=[3], samplings=samplings)
    extract_covariates(cdm, ENTRIES, CovariateSettings(), [])
    extract_covariates(cdm, ENTRIES, CovariateSettings(analyses=[101, 407, 923], gap_days=1), [])
    cdm.fetch("checks/recorded", table="drug_exposure")
    cdm.fetch("checks/last_day")
    ingredients(cdm, DRUGS[:3])
    glucose = CohortDefinition(measurements=[t.GLUCOSE])
    latest_values(cdm, ENTRIES.assign(first_day=t.day(-200)), glucose, [0.3, 3], [0])
    about(cdm, "covariates/units", [t.GLUCOSE], lowest=0.2, highest=1e15)
    rows = ENTRIES[["person_id", "index_day"]].assign(row_id=range(len(ENTRIES)))
    with cdm.uploaded("covariate_entry", pa.Table.from_pandas(rows, preserve_index=False)):
        cdm.fetch("covariates/common_values", days=365, gap=0, least=2)


def _from_eras(cdm):
    """The templates that take another path where the CDM has eras."""
    drug_eras(cdm, PEOPLE)
    build_cohorts(cdm, {1: COHORTS[1]}, of_people_in=None)
    extract_covariates(cdm, ENTRIES, CovariateSettings(include=["drugs"]), [])


def _imported(cdm):
    expression = new_users()
    del expression["InclusionRules"][1], expression["EndStrategy"]
    atlas = CohortDefinition(atlas=expression)
    build_cohorts(cdm, {1: atlas, 2: CohortDefinition(sql={"text": QUERY})}, of_people_in=None)
    Members(cdm, [atlas]).entering(atlas)
    mapped_to(cdm, [1])
    set_members(cdm, [{"concept": {"CONCEPT_ID": HEART_FAILURE}, "includeMapped": True}])
    has_rows(cdm, "death")
    find_concepts(cdm, "ASTHMA", "conditions", limit=2)
    find_concepts(cdm, "428.0")


def _controls(cdm):
    wanted = [t.LISINOPRIL, t.CLINICAL_FINDING, t.LUNG_DISEASE, t.SEVERE_ASTHMA, t.BIOPSY]
    people = pa.table({"person_id": PEOPLE[:20], "first_day": [t.day(100)] * 20})
    read_ahead(cdm, wanted, [])
    ConceptHierarchy(cdm, wanted)
    own, others = ["condition_occurrence"], ["observation", "procedure_occurrence"]
    with (
        cdm.uploaded("wanted", pa.table({"concept_id": wanted})),
        cdm.uploaded("study_person", people),
    ):
        cdm.fetch("controls/indications")
        persons_with(cdm, wanted, own + others, days_before=30)
        cdm.fetch("controls/recorded", own=own, others=others, domain="Procedure")
        cdm.fetch("controls/unmapped", table="drug_exposure")


LEGS = {"records": _from_records, "eras": _from_eras, "imported": _imported, "controls": _controls}


def tour(host, leg):
    with host.open(dirty_cdm(with_eras=leg == "eras")) as cdm, recording(cdm) as calls:
        LEGS[leg](cdm)
    return calls
