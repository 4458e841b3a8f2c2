"""The benchmark's reference set and planted biases, measured by SQL on the written CDM."""

import json
import math

import pandas as pd
import pytest

from testbed.commands import as_json, command
from tests.simulation.cdm import connect

Z = 3.3  # a sound generator strays this far once in a thousand
# A row for each control of a stratum and each event of its outcome.
EVENTS = """
    SELECT target_id, person_id, condition_start_date AS day FROM controls
    JOIN concept ON concept_name = outcome_name
    JOIN condition_occurrence ON condition_concept_id = concept_id
    WHERE ? IN (outcome_name, target_name)
"""


@pytest.fixture(scope="module")
def db(simulated_benchmark):
    db = connect(simulated_benchmark / "cdm")
    db.read_csv(str(simulated_benchmark / "reference_set.csv")).create("controls")
    return db


def z_score(counts):
    one, other = counts
    assert one + other > 100
    return (one - other) / math.sqrt(one + other)


def starts_before_and_after(db, stratum):
    query = f"""
        SELECT count(*) FILTER (day - drug_era_start_date BETWEEN 1 AND 60),
            count(*) FILTER (drug_era_start_date - day BETWEEN 1 AND 60)
        FROM ({EVENTS}) JOIN drug_era USING (person_id) JOIN observation_period USING (person_id)
        WHERE drug_concept_id = target_id AND day - observation_period_start_date > 90
            AND day <= observation_period_end_date
    """
    return db.execute(query, [stratum]).fetchone()


def events_after_starts_and_stops(db, stratum):
    """Exposed on the day and not a year before, and the other way round."""
    query = f"""
        SELECT count(*) FILTER (now AND NOT earlier), count(*) FILTER (earlier AND NOT now) FROM (
            SELECT bool_or(day BETWEEN drug_era_start_date AND drug_era_end_date) AS now,
                bool_or(day - 365 BETWEEN drug_era_start_date AND drug_era_end_date) AS earlier
            FROM ({EVENTS}) JOIN drug_era USING (person_id)
            JOIN observation_period USING (person_id)
            WHERE drug_concept_id = target_id AND day - observation_period_start_date > 730
                AND day <= observation_period_end_date
            GROUP BY person_id, target_id, day
        )
    """
    return db.execute(query, [stratum]).fetchone()


def test_the_reference_set_has_eight_strata_of_25(simulated_benchmark):
    rows = pd.read_csv(simulated_benchmark / "reference_set.csv")
    by_outcome = rows.type == "Exposure control"
    strata = rows.outcome_name.where(by_outcome, rows.target_name)
    truth = json.loads((simulated_benchmark / "truth.json").read_text())
    assert strata.value_counts().to_dict() == dict.fromkeys(truth["strata"], 25)
    assert sorted(rows.outcome_id[by_outcome].unique()) == [1, 2, 3, 4]
    assert len(rows.dropna().drop_duplicates(["target_id", "outcome_id"])) == 200


def test_the_reference_set_has_the_columns_of_the_published_one(simulated_benchmark, shared):
    published = shared / "reference/reference_sets/ohdsi_benchmark_negative_controls.csv"
    own = simulated_benchmark / "reference_set.csv"
    assert list(pd.read_csv(own)) == list(pd.read_csv(published))


def test_symptoms_lead_to_the_target_before_the_outcome_and_a_diagnosis_after_it(db):
    assert z_score(starts_before_and_after(db, "Gut bleeding")) > Z
    assert z_score(starts_before_and_after(db, "Colitis")) < -Z
    assert abs(z_score(starts_before_and_after(db, "Acute pancreatitis"))) < Z


def test_use_is_steady_unless_a_trend_is_planted(db):
    assert abs(z_score(events_after_starts_and_stops(db, "Acute pancreatitis"))) < Z
    assert z_score(events_after_starts_and_stops(db, "Dreamoxetine")) > Z


def test_two_in_five_strokes_end_observation(db):
    fatal, strokes = db.execute("""
        SELECT count(*) FILTER (death_date = condition_start_date), count(*)
        FROM condition_occurrence JOIN concept ON concept_id = condition_concept_id
        LEFT JOIN death USING (person_id) WHERE concept_name = 'Stroke'
    """).fetchone()
    assert abs(fatal - 0.4 * strokes) < Z * math.sqrt(0.4 * 0.6 * strokes)


@pytest.mark.parametrize(
    ("target", "confounded"),
    [("Fablopril", False), ("Inventformin", True), ("Fictoprofen", True)],
)
def test_the_arms_differ_only_where_the_choice_of_drug_is_confounded(db, target, confounded):
    query = """
        WITH own AS (SELECT * FROM controls WHERE target_name = ?), events AS (
            SELECT person_id, count(*) AS n FROM condition_occurrence
            JOIN own ON outcome_id = condition_concept_id GROUP BY ALL
        ), users AS (
            SELECT DISTINCT person_id, drug_concept_id = target_id AS on_target
            FROM drug_era JOIN own ON drug_concept_id IN (target_id, comparator_id)
        )
        SELECT avg(coalesce(n, 0)), var_samp(coalesce(n, 0)) / count(*)
        FROM users LEFT JOIN events USING (person_id) GROUP BY on_target ORDER BY on_target
    """
    (other, other_variance), (own, variance) = db.execute(query, [target]).fetchall()
    z = (own - other) / math.sqrt(variance + other_variance)
    assert z > Z if confounded else abs(z) < Z


def test_kidney_disease_raises_the_shared_outcomes(db):
    """Osteoarthritis gathers in the same ages and sex as kidney disease, and does nothing."""
    query = """
        WITH events AS (
            SELECT person_id, count(*) AS n FROM condition_occurrence JOIN controls
            ON outcome_id = condition_concept_id AND target_name = 'Fablopril' GROUP BY ALL
        ), ill AS (
            SELECT DISTINCT person_id FROM condition_occurrence
            JOIN concept ON concept_id = condition_concept_id AND concept_name = ?
        )
        SELECT avg(coalesce(n, 0)), var_samp(coalesce(n, 0)) / count(*)
        FROM ill LEFT JOIN events USING (person_id)
    """
    (own, variance), (other, other_variance) = (
        db.execute(query, [name]).fetchone()
        for name in ("Chronic kidney disease", "Osteoarthritis")
    )
    assert own - other > Z * math.sqrt(variance + other_variance)


def test_simulate_names_the_edited_files_that_it_kept(tmp_path):
    assert as_json("simulate", "--out", tmp_path, "--persons", 5)["kept"] == []
    (tmp_path / "study.toml").write_text("edited")
    result = command("simulate", "--out", tmp_path, "--persons", 5, "--json")
    assert json.loads(result.stdout)["kept"] == [str(tmp_path / "study.toml")]
    assert f"{tmp_path / 'study.toml'} has your edits" in result.stderr


def test_the_benchmark_takes_no_effect(tmp_path):
    refusal = as_json("simulate", "--out", tmp_path, "--benchmark", "--effect", 3, exit_code=2)
    assert "--effect does not go with --benchmark" in refusal["faults"][0]
