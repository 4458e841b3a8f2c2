"""Among many people who never use the target, a design studies the users and a sample."""

import numpy as np
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.sampling import EVERYBODY, Sampling, lots, lots_drawn, strata_of
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.run import pipeline
from ohdsi_lite.run.folder import select
from testbed import timelines as t
from testbed.case_worlds import FEW_SICK_USERS, SAMPLED_ANALYSES, World, prepare
from testbed.plain_worlds import as_cdm, events_of, kidney_people
from testbed.studies import LONG_ERAS

ALONE = [name for name, design in DESIGNS.items() if not design.needs_comparator]
RATES = {"injury": 6e-4}


def strata(people, users, nested=()):
    """Each has a count for each year of birth."""
    rows = [
        (cohort, t.FEMALE, year, count)
        for cohort, counts in ((EVERYBODY, people), (1, users), (2, nested))
        for year, count in enumerate(counts)
        if count
    ]
    return pd.DataFrame(rows, columns=["cohort_definition_id", "sex", "birth_year", "people"])


@pytest.mark.parametrize(
    ("counts", "among", "size", "one_in"),
    [
        (strata([199], [1]), EVERYBODY, 100, None),
        (strata([200], [1]), EVERYBODY, 100, 2),
        (strata([1500], []), EVERYBODY, 100, 8),
        (strata([1500], [1]), EVERYBODY, 0, None),
        (strata([9000], [200]), EVERYBODY, 100, 4),
        (strata([9000], [500]), EVERYBODY, 100, None),
        (strata([100_000, 900], [0, 20]), EVERYBODY, 100, 4),  # a drug for infants
        (strata([6400, 1], [20, 1]), EVERYBODY, 100, 32),  # and one user with an odd birth
        (strata([9000], [5], [150]), 2, 100, 1),
        (strata([9000], [5], [450]), 2, 100, 4),
        (strata([199], [5], [150]), 2, 100, None),
    ],
)
def test_the_sample_has_people_enough_in_all_and_for_the_users(counts, among, size, one_in):
    assert Sampling(1, among, size, 10).one_in(counts) == one_in


@pytest.mark.parametrize("step", [1, 10_000, -(2**40)])
def test_lots_are_a_random_draw_whatever_the_pattern_of_the_ids(step):
    ids = np.arange(4000) * step
    drawn = np.array([lots(ids, seed) < lots_drawn(4) for seed in range(300)])
    sizes, neighbours = drawn.sum(axis=1), (drawn[:, 1:] & drawn[:, :-1]).mean()
    assert sizes.mean() == pytest.approx(1000, rel=0.01)
    assert sizes.std() == pytest.approx(np.sqrt(4000 * 3 / 16), rel=0.15)
    assert neighbours == pytest.approx(1 / 16, rel=0.03)


def test_the_engine_fetches_the_users_and_those_whom_the_analysis_draws(tmp_path):
    cdm, ids = t.Timelines(), np.array([-(2**63) + 1, 2**63 - 1, *range(-99 * 2**33, 2**40, 2**33)])
    for number, each in enumerate(ids.tolist()):
        person = cdm.person(each, born=1950 + number % 2).condition(t.ANGIOEDEMA, 9)
        if number < 4:
            person.drug(t.LISINOPRIL, 0, 9)
        if number % 3 == 0:
            person.condition(t.ASTHMA, -9)
    cohorts = {1: CohortDefinition(drugs=[t.LISINOPRIL])}
    cohorts |= {n: CohortDefinition(conditions=[c]) for n, c in ((2, t.ASTHMA), (3, t.ANGIOEDEMA))}
    asked = [Sampling(1, EVERYBODY, 25, 2), Sampling(1, 2, 25, 2)]
    with cdm.open(tmp_path) as opened:
        built = build_cohorts(opened, cohorts, of_people_in=[1], samplings=asked, seed=7)
        whole = build_cohorts(opened, cohorts, of_people_in=None)
    assert [each.one_in(built["strata"]) for each in asked] == [8, 2]
    number, lot = np.arange(ids.size), lots(ids, 7)
    wanted = (number < 4) | (lot < lots_drawn(8)) | ((number % 3 == 0) & (lot < lots_drawn(2)))
    assert built["observation"].person_id.tolist() == sorted(ids[wanted])
    assert built["size"].equals(whole["size"])
    assert built["strata"].to_numpy().tolist() == strata_of(whole, asked).to_numpy().tolist()


@pytest.fixture(scope="module")
def sick_users():
    """So common an outcome that an estimate's error is far below the effect of a wrong sample."""
    world = World(FEW_SICK_USERS, np.random.default_rng(0), 100_000)
    return world.data(world.end), world.outcome(2, scale=10)


@pytest.mark.parametrize("name", SAMPLED_ANALYSES)
def test_the_sample_estimates_what_everybody_does(sick_users, name):
    """One in 32 leaves users a quarter of the people, who would distort any rate of the others."""
    data, events = sick_users
    settings = SAMPLED_ANALYSES[name] | {"first_outcome_only": False}
    whole, part = (
        prepare(data, one_in=one_in, **settings).sample(events).estimate(detailed=False).estimate
        for one_in in (None, 32)
    )
    if name in ("self-controlled cohort", "case-crossover", "risk interval"):
        assert part.log_rr == pytest.approx(whole.log_rr, abs=1e-9)
    else:
        assert abs(part.log_rr - whole.log_rr) < 3 * np.hypot(part.se_log_rr, whole.se_log_rr)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("case series", "rare_outcome"),
        ("case-control", "case_balance"),
        ("historical comparator", "earlier_rate"),
    ],
)
def test_a_check_on_the_population_is_not_swayed_by_its_users(sick_users, name, check):
    data, events = sick_users
    settings = SAMPLED_ANALYSES[name] | {"first_outcome_only": name == "case series"}
    whole, part = (
        next(
            each.value for each in found.diagnose(detailed=False).diagnostics if each.name == check
        )
        for found in (prepare(data, one_in=n, **settings).sample(events) for n in (None, 32))
    )
    assert part == pytest.approx(whole, rel=0.05 if name == "case series" else 0.15)


@pytest.mark.slow
def test_a_cdm_and_plain_tables_give_one_sample_whoever_else_is_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "write_report", lambda out, _: (out / "report.html").touch())
    rng = np.random.default_rng(2)
    people = kidney_people(rng, 2000)[0].assign(egfr=np.nan, age=60)
    people["exposure"] = np.where(people.person_id <= 150, "new", "old")
    before, after = people.start - pd.Timedelta("1200D"), people.end + pd.Timedelta("600D")
    events = events_of(rng, people.assign(start=before + pd.Timedelta("400D"), end=after), RATES)
    cdm, cohorts = as_cdm(people, events)
    for row, first, last in zip(cdm.tables["observation_period"], before, after, strict=True):
        row["observation_period_start_date"] = first.date()
        row["observation_period_end_date"] = last.date()
    born = pd.Timestamp(t.DAY_ZERO.year - 60, 1, 1)
    sampled = {"sample_size": 400, "sample_per_user": 2}
    analyses = {name: {"design": name} | sampled | LONG_ERAS.get(name, {}) for name in ALONE}
    study = {"blind": False, "questions": [{"target": "new", "outcomes": ["injury"]}]}
    on_cdm = ohdsi_lite.run_study(
        study | {"analyses": analyses, "cohorts": cohorts},
        cdm=cdm.write(tmp_path / "cdm"),
        out=tmp_path / "on_cdm",
    )
    plain = ohdsi_lite.run_study(
        study | {"analyses": analyses | {"all": {"design": "case_control", "sample_size": 0}}},
        people=people.assign(observation_start=before, observation_end=after, birth_date=born),
        events=events,
        out=tmp_path / "plain",
    )
    expected, found = (each.table("estimate").set_index("analysis") for each in (on_cdm, plain))
    assert set(found.status) == {"estimated"}
    # The two name their cohorts apart, so they draw other controls.
    alike = ["sccs", "self_controlled_cohort", "case_crossover", "historical_comparator"]
    for column in ("log_rr", "se_log_rr", "comparator_subjects", "comparator_outcomes"):
        assert found[column][alike].tolist() == pytest.approx(expected[column][alike].tolist())
    unexposed = found.comparator_outcomes
    assert unexposed["case_control"] == pytest.approx(unexposed["all"] / 4, rel=0.2)
    assert on_cdm.table("notice").message.str.contains("a random 1 in 4 other people").any()
    fetched = select(
        str(tmp_path / "on_cdm"), "SELECT DISTINCT subject_id FROM cohort", private=True
    )
    assert fetched.num_rows < 700
