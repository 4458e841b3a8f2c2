import csv
import json
import tomllib

import pytest

from ohdsi_lite.simulation import engine, simulate
from tests.simulation.cdm import connect, scalar

pytestmark = pytest.mark.slow

PERSONS = 2500
# Table, prefix of its concept columns, first day, last day.
DATED = [
    ("visit_occurrence", "visit", "visit_start_date", "visit_end_date"),
    ("condition_occurrence", "condition", "condition_start_date", "condition_end_date"),
    ("drug_exposure", "drug", "drug_exposure_start_date", "drug_exposure_end_date"),
    ("procedure_occurrence", "procedure", "procedure_date", "procedure_end_date"),
    ("device_exposure", "device", "device_exposure_start_date", "device_exposure_end_date"),
    ("measurement", "measurement", "measurement_date", "measurement_date"),
    ("observation", "observation", "observation_date", "observation_date"),
    ("condition_era", "condition", "condition_era_start_date", "condition_era_end_date"),
    ("drug_era", "drug", "drug_era_start_date", "drug_era_end_date"),
]


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "CHUNK_PERSONS", 1000)  # so that ids must carry over between chunks
        return simulate(tmp_path_factory.mktemp("simulation"), persons=PERSONS, effect=3)


@pytest.fixture(scope="module")
def db(simulation):
    with connect(simulation.cdm) as connection:
        yield connection


@pytest.mark.parametrize(
    "table", ["person", "observation_period", "concept"] + [t[0] for t in DATED]
)
def test_ids_are_unique(db, table):
    assert scalar(db, f"SELECT count(DISTINCT {table}_id) = count(*) AND count(*) > 0 FROM {table}")


@pytest.mark.parametrize(("table", "prefix", "start", "end"), DATED)
def test_records_are_of_their_domain_and_inside_one_period(db, table, prefix, start, end):
    sound = f"""
        SELECT count(*) FROM {table}
        JOIN person USING (person_id) JOIN observation_period USING (person_id)
        JOIN concept ON concept_id = {prefix}_concept_id AND lower(domain_id) = '{prefix}'
        WHERE observation_period_start_date <= {start} AND {start} <= {end}
          AND {end} <= observation_period_end_date"""
    assert scalar(db, sound) == scalar(db, f"SELECT count(*) FROM {table}")


@pytest.mark.parametrize(("table", "start"), [(t[0], t[2]) for t in DATED[1:7]])
def test_records_belong_to_a_visit_on_their_day_unless_refills(db, table, start):
    linked = f"""
        SELECT count(*) FROM {table} JOIN visit_occurrence USING (visit_occurrence_id, person_id)
        WHERE visit_start_date = {start}"""
    counted = "visit_occurrence_id" if table == "drug_exposure" else "*"
    assert scalar(db, linked) == scalar(db, f"SELECT count({counted}) FROM {table}") > 0


def test_every_concept_in_use_is_in_the_vocabulary(db):
    columns = db.execute("""
        SELECT table_name, column_name FROM information_schema.columns
        WHERE column_name LIKE '%concept_id' AND table_name NOT IN ('cdm_source', 'vocabulary')
        """).fetchall()
    assert columns
    for table, column in columns:
        unknown = (
            f"SELECT count(*) FROM {table} WHERE {column} NOT IN (SELECT concept_id FROM concept)"
        )
        assert scalar(db, unknown) == 0, column


def test_everyone_is_observed_and_some_come_back_after_a_gap(db):
    assert scalar(db, "SELECT count(DISTINCT person_id) FROM observation_period") == PERSONS
    gaps, shortest = db.execute("""
        SELECT count(gap), min(gap) FROM (
            SELECT observation_period_start_date - lag(observation_period_end_date)
                OVER (PARTITION BY person_id ORDER BY observation_period_start_date) AS gap
            FROM observation_period)""").fetchone()
    assert gaps > 0.05 * PERSONS
    assert shortest > 30


def test_observation_ends_at_death(db):
    ending = """
        SELECT count(*) FROM death JOIN (
            SELECT person_id, max(observation_period_end_date) AS death_date
            FROM observation_period GROUP BY ALL) USING (person_id, death_date)"""
    assert scalar(db, ending) == scalar(db, "SELECT count(*) FROM death") > 0.01 * PERSONS


def eras_day_by_day(records):
    """Eras worked out the slow way, as (person, concept, start, end, records, days without)."""
    eras = []
    for person, concept, start, end in sorted(records):
        if not eras or eras[-1][0] != (person, concept) or start > max(eras[-1][1]) + 30:
            eras.append([(person, concept), set(), 0])
        eras[-1][1].update(range(start, end + 1))
        eras[-1][2] += 1
    return [
        (*key, min(days), max(days), count, max(days) - min(days) + 1 - len(days))
        for key, days, count in eras
    ]


def day(column):
    return f"{column} - DATE '1970-01-01'"


def test_drug_eras_follow_from_the_exposures(db):
    records = db.execute(f"""
        SELECT person_id, concept_id, {day("drug_exposure_start_date")},
            {day("drug_exposure_start_date")} + days_supply - 1
        FROM drug_exposure JOIN concept_ancestor ON descendant_concept_id = drug_concept_id
        JOIN concept ON concept_id = ancestor_concept_id AND concept_class_id = 'Ingredient'
        """).fetchall()
    eras = db.execute(f"""
        SELECT person_id, drug_concept_id, {day("drug_era_start_date")},
            {day("drug_era_end_date")}, drug_exposure_count, gap_days
        FROM drug_era ORDER BY ALL""").fetchall()
    assert eras == eras_day_by_day(records)


def test_condition_eras_follow_from_the_occurrences(db):
    records = db.execute(f"""
        SELECT person_id, condition_concept_id, {day("condition_start_date")},
            {day("condition_end_date")}
        FROM condition_occurrence""").fetchall()
    eras = db.execute(f"""
        SELECT person_id, condition_concept_id, {day("condition_era_start_date")},
            {day("condition_era_end_date")}, condition_occurrence_count
        FROM condition_era ORDER BY ALL""").fetchall()
    assert eras == [era[:5] for era in eras_day_by_day(records)]


def test_people_refill_restart_and_switch(db):
    shares = db.execute("""
        SELECT avg(refills::INT), avg((eras > drugs)::INT), avg((drugs = 2)::INT) FROM (
            SELECT max(drug_exposure_count > 1 AND gap_days > 0) AS refills, count(*) AS eras,
                count(DISTINCT concept_id) AS drugs
            FROM drug_era JOIN concept ON concept_id = drug_concept_id
            WHERE concept_name IN ('Fictoprofen', 'Mythoxicam') GROUP BY person_id)""").fetchone()
    assert all(0.05 < share < 0.95 for share in shares)


def test_recorded_conditions_are_deep_enough_for_covariates(db):
    grouped = """
        SELECT count(DISTINCT condition_occurrence_id) FROM condition_occurrence
        JOIN concept_ancestor ON descendant_concept_id = condition_concept_id
        WHERE ancestor_concept_id = 441840 AND min_levels_of_separation > 2"""
    assert scalar(db, grouped) == scalar(db, "SELECT count(*) FROM condition_occurrence")


def test_recorded_drugs_roll_up_through_an_ingredient_and_four_classes(db):
    lines = db.execute("""
        SELECT DISTINCT list(
            if(vocabulary_id = 'ATC', length(concept_code)::TEXT, concept_class_id)
            ORDER BY min_levels_of_separation)
        FROM concept_ancestor JOIN concept ON concept_id = ancestor_concept_id
        WHERE descendant_concept_id IN (SELECT drug_concept_id FROM drug_exposure)
        GROUP BY descendant_concept_id""").fetchall()
    assert lines == [(["Clinical Drug", "Ingredient", "5", "4", "3", "1"],)]


def test_invented_concepts_have_local_ids(db):
    invented = "SELECT min(concept_id) FROM concept WHERE vocabulary_id IN ('Simulated', 'ATC')"
    assert scalar(db, invented) >= 2_000_000_000


def test_measurements_fall_below_within_and_above_their_range(db):
    places = db.execute("""
        SELECT DISTINCT (value_as_number >= range_low)::INT + (value_as_number > range_high)::INT
        FROM measurement ORDER BY 1""").fetchall()
    assert places == [(0,), (1,), (2,)]


def test_visits_ethnicity_and_source_are_filled(db):
    visits = db.execute("SELECT DISTINCT visit_concept_id FROM visit_occurrence ORDER BY 1")
    assert visits.fetchall() == [(9201,), (9202,)]
    assert scalar(db, "SELECT count(DISTINCT ethnicity_concept_id) FROM person") == 2
    assert db.execute("SELECT cdm_version FROM cdm_source").fetchall() == [("5.4",)]


def test_study_controls_and_truth_agree_with_the_cdm(db, simulation):
    names = dict(db.execute("SELECT concept_id, concept_name FROM concept").fetchall())
    study = tomllib.loads(simulation.study.read_text())
    truth = json.loads(simulation.truth.read_text())
    with (simulation.study.parent / study["controls"]["negative_outcomes"]).open() as file:
        controls = {int(row["concept_id"]): row["concept_name"] for row in csv.DictReader(file)}

    assert "Simulated" in study["title"]
    assert names[study["cohorts"]["fictoprofen"]["drugs"][0]] == "Fictoprofen"
    assert names[study["cohorts"]["stomach_bleeding"]["conditions"][0]] == "Stomach bleeding"
    assert truth["outcomes"] == {"stomach_bleeding": 3, "chest_infection": 1}
    assert list(truth["outcomes"]) == study["questions"][0]["outcomes"]
    assert len(controls) == 50
    assert controls.items() <= names.items()
    assert truth["negative_controls"] == dict.fromkeys(controls.values(), 1)
