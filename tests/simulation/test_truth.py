"""The planted effects and biases, measured by a ratio of first-event rates among new users."""

import math
from dataclasses import replace

import pytest

from ohdsi_lite.simulation.demo_world import FALSE_ALARM, demo_world
from ohdsi_lite.simulation.engine import write_cdm
from ohdsi_lite.simulation.world import DrugEffect, Prescribing, Risk
from tests.simulation.cdm import connect, scalar

pytestmark = pytest.mark.slow

Z = 3.3  # a sound generator strays this far once in a thousand
RATES = """
    WITH first_era AS (
        SELECT person_id, concept_name AS drug, drug_era_start_date AS start,
            drug_era_end_date AS stop,
            lead(drug_era_start_date - 1) OVER turns AS before_next
        FROM drug_era JOIN concept ON concept_id = drug_concept_id
        WHERE concept_name IN ('Fictoprofen', 'Mythoxicam')
        WINDOW turns AS (PARTITION BY person_id ORDER BY drug_era_start_date)
        QUALIFY row_number() OVER turns = 1
    ), first_event AS (
        SELECT person_id, min(condition_start_date) AS onset FROM condition_occurrence
        JOIN concept_ancestor ON descendant_concept_id = condition_concept_id
        JOIN concept ON concept_id = ancestor_concept_id AND concept_name = ?
        GROUP BY ALL
    )
    SELECT count(*) FILTER (onset <= least(stop, before_next)),
        sum(least(stop, before_next, onset) - start)
    FROM first_era LEFT JOIN first_event USING (person_id)
    WHERE onset IS NULL OR onset > start GROUP BY drug ORDER BY drug"""


def errors_from(db, outcome, truth):
    """How many standard errors the crude rate ratio lies above the truth."""
    (a, target_days), (b, comparator_days) = db.execute(RATES, [outcome]).fetchall()
    return math.log(a / target_days / (b / comparator_days) / truth) / math.sqrt(1 / a + 1 / b)


def small_world(effect=1, unmeasured=0, **choice):
    """The demo's drugs and outcomes with little else, and only the given confounding."""
    world = demo_world(effect, unmeasured)
    (pair,) = world.pairs
    choice = {"target_share": 0.5, "risk": Risk(frailty=pair.choice.risk.frailty)} | choice
    return replace(
        world,
        pairs=(replace(pair, choice=Prescribing(**choice)),),
        chart=tuple(
            event
            for event in world.chart
            if event.code.name in ("Osteoarthritis", "Asthma", "Video consultation")
        ),
        negative_controls=(),
    )


def simulated(world, tmp_path, persons=30_000):
    write_cdm(world, tmp_path / "cdm", persons, seed=1)
    return connect(tmp_path / "cdm")


@pytest.mark.parametrize("effect", [0.4, 2])
def test_without_confounding_the_crude_ratio_is_the_truth(tmp_path, effect):
    with simulated(small_world(effect), tmp_path) as db:
        assert abs(errors_from(db, "Stomach bleeding", effect)) < Z
        assert abs(errors_from(db, "Stomach bleeding", 1)) > Z
        assert abs(errors_from(db, "Chest infection", 1)) < Z


def test_the_hazard_is_as_stated_on_the_drug_and_back_to_normal_off_it(tmp_path):
    outcome = replace(FALSE_ALARM, yearly_rate=0.5, risk=Risk(), fatal=0)
    effect = DrugEffect("Fictoprofen", outcome.code.name, 3)
    world = replace(small_world(), outcomes=(outcome,), effects=(effect,))
    with simulated(world, tmp_path, 10_000) as db:
        db.execute("""
            CREATE VIEW era AS SELECT * FROM drug_era JOIN concept ON concept_id = drug_concept_id
            WHERE concept_name = 'Fictoprofen';
            CREATE VIEW event AS SELECT * FROM condition_occurrence
            JOIN concept ON concept_id = condition_concept_id
            WHERE concept_name IN ('Acute bronchitis', 'Pneumonia')""")
        days = scalar(
            db,
            """SELECT sum(observation_period_end_date - observation_period_start_date + 1)
            FROM observation_period""",
        )
        days_on = scalar(db, "SELECT sum(drug_era_end_date - drug_era_start_date + 1) FROM era")
        events = scalar(db, "SELECT count(*) FROM event")
        events_on = scalar(
            db,
            """SELECT count(*) FROM event JOIN era USING (person_id)
            WHERE condition_start_date BETWEEN drug_era_start_date AND drug_era_end_date""",
        )
    for seen, time, rate in [(events_on, days_on, 1.5), (events - events_on, days - days_on, 0.5)]:
        expected = rate * time / 365.25
        assert abs(seen - expected) < Z * math.sqrt(expected)


@pytest.mark.parametrize(
    "confounding",
    [{"unmeasured": 1}, {"risk": Risk(age=3)}, {"chart": {"Asthma": 50}, "target_share": 0.2}],
    ids=["frailty", "age", "recorded condition"],
)
def test_confounding_makes_a_harmless_drug_look_harmful(tmp_path, confounding):
    outcome = replace(FALSE_ALARM, risk=Risk(age=1.5, frailty=1.7, illnesses={"Asthma": 6}))
    world = replace(small_world(**confounding), outcomes=(outcome,))
    with simulated(world, tmp_path) as db:
        assert errors_from(db, "Chest infection", 1) > Z


def test_a_fatal_outcome_ends_the_record_and_a_trend_raises_the_rate(tmp_path):
    world = replace(small_world(), outcomes=(replace(FALSE_ALARM, fatal=1),))
    with simulated(world, tmp_path, 5000) as db:
        events, fatal = db.execute("""
            SELECT count(*), count(*) FILTER (death_date = condition_start_date)
            FROM condition_occurrence JOIN concept ON concept_id = condition_concept_id
            LEFT JOIN death USING (person_id)
            WHERE concept_name IN ('Acute bronchitis', 'Pneumonia')""").fetchone()
        years_later = scalar(
            db,
            """SELECT avg(year(procedure_date)) - (
                SELECT avg(year(condition_start_date)) FROM condition_occurrence)
            FROM procedure_occurrence""",
        )
    assert events == fatal > 500
    assert years_later > 0.5
