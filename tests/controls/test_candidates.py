import pandas as pd
import pytest

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.controls.checks import EVENTS_FOR_A_DOUBLING, inspect_controls, sufficiency
from ohdsi_lite.controls.evidence import read_evidence
from ohdsi_lite.controls.settings import ControlExposure
from ohdsi_lite.controls.suggestions import Roles, rank_candidates
from ohdsi_lite.stats.power import minimum_detectable_ratio
from testbed.servers import ON_POSTGRES, ON_SPARK
from testbed.timelines import ANGIOEDEMA, ASTHMA, LISINOPRIL, METFORMIN, SEVERE_ASTHMA, THIAZIDE
from tests.controls import choosing as c

pytestmark = pytest.mark.slow

ROLES = Roles(
    arms={"t": CohortDefinition(drugs=[LISINOPRIL]), "c": CohortDefinition(drugs=[THIAZIDE])},
    outcomes={"o": CohortDefinition(conditions=[c.OUTCOME])},
    nesting={"n": CohortDefinition(conditions=[c.KIDNEY_DISEASE])},
)


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    with c.choosing_cdm().open(tmp_path_factory.mktemp("choosing")) as opened:
        yield opened


@pytest.fixture(
    scope="module",
    params=[
        "files",
        pytest.param("postgres", marks=ON_POSTGRES),
        pytest.param("spark", marks=ON_SPARK),
    ],
)
def on_each_engine(request):
    """Between them, its tests run every template of sql/controls."""
    with request.getfixturevalue(request.param).open(c.choosing_cdm().arrow()) as opened:
        yield opened


def ranked(cdm, tmp_path, *texts, kind="outcomes"):
    files = []
    for text in texts:
        (tmp_path / "evidence.csv").write_text(text)
        files.append(read_evidence(tmp_path / "evidence.csv"))
    return rank_candidates(cdm, ROLES, kind, files)


def test_each_rule_drops_its_conditions_and_the_rest_rank_by_prevalence(on_each_engine):
    ranking = rank_candidates(on_each_engine, ROLES, "outcomes", [])
    assert (ranking.persons, ranking.unmapped_records) == (100, 0)
    assert ranking.dropped == {
        "not_standard": 1,
        "too_broad": 1,
        "related_to_outcome": 5,
        "related_to_exposure": 0,
        "nesting_cohort": 1,
        "indication_in_vocabulary": 1,
        "common_before_start": 2,
        "related_to_candidate": 2,
    }
    # Asthma takes in its subtype's people, and bunions are recorded only as observations.
    assert list(ranking.candidates.persons.items()) == [
        *[(c.WART, 70), (ASTHMA, 40), (c.BUNION, 25)],
        *[(c.DIABETES, 12), (c.FORMULA, 4), (ANGIOEDEMA, 2)],
    ]
    assert set(ranking.candidates.evidence) == {"not screened"}


def test_exposures_get_a_like_comparator_and_an_indication_of_both(on_each_engine):
    ranking = rank_candidates(on_each_engine, ROLES, "exposures", [])
    assert {rule: count for rule, count in ranking.dropped.items() if count} == {
        "related_to_exposure": 3,
        "treats_outcome": 1,
        "related_to_candidate": 1,
    }
    proposed = ranking.candidates[["proposed_comparator_id", "proposed_indication_id"]]
    assert proposed.fillna(0).reset_index().to_numpy().tolist() == [
        [METFORMIN, c.GLIPIZIDE, c.DIABETES],
        [c.GLIPIZIDE, c.GLYBURIDE, 0],
        [c.INSULIN, METFORMIN, c.DIABETES],
    ]


def test_controls_are_inspected_for_kin_absence_and_rarity(on_each_engine):
    inspected = inspect_controls(
        on_each_engine,
        [c.WART, c.BUNION, ASTHMA, c.COPD, c.HIVES, c.OUTSIDERS_ONLY, c.SUBTYPE],
        [ControlExposure(target=[drug]) for drug in (c.GLIPIZIDE, c.GLYBURIDE, c.RAMIPRIL)],
        arms=list(ROLES.arms.values()),
        study_outcomes=list(ROLES.outcomes.values()),
        left_out={c.SUBTYPE},
    ).set_index("concept_id")
    assert list(inspected.index[inspected.absent]) == [c.OUTSIDERS_ONLY]
    assert list(inspected.index[~inspected.rare]) == [c.WART, c.OUTSIDERS_ONLY]
    kin = inspected.control_relative
    assert kin[kin > 0].to_dict() == {c.COPD: ASTHMA, c.GLYBURIDE: c.GLIPIZIDE}
    kin = inspected.study_relative
    assert kin[kin > 0].to_dict() == {c.HIVES: c.OUTCOME, c.RAMIPRIL: LISINOPRIL}


def test_the_ranking_is_the_same_however_the_people_fall_into_arms(cdm, tmp_path):
    with c.choosing_cdm(on_ace=lambda number: number < 40).open(tmp_path) as sorted_into_arms:
        other = rank_candidates(sorted_into_arms, ROLES, "outcomes", [])
    pd.testing.assert_frame_equal(other.candidates, ranked(cdm, tmp_path).candidates)


def test_concept_zero_is_no_candidate_and_its_share_is_known(tmp_path):
    timelines = c.choosing_cdm()
    timelines.concept(0, "No matching concept", "Condition")
    rows = timelines.tables["condition_occurrence"]
    rows += [row | {"condition_concept_id": 0} for row in rows]
    with timelines.open(tmp_path) as cdm:
        ranking = rank_candidates(cdm, ROLES, "outcomes", [])
    assert 0 not in ranking.candidates.index
    assert ranking.records == 2 * ranking.unmapped_records > 0


def test_a_concept_with_very_many_descendants_is_too_broad(tmp_path):
    timelines = c.choosing_cdm()
    for concept in range(10_000, 10_500):
        timelines.concept(concept, "A kind of asthma", "Condition", ASTHMA)
    with timelines.open(tmp_path) as cdm:
        found = rank_candidates(cdm, ROLES, "outcomes", []).candidates.index
    assert ASTHMA not in found
    assert SEVERE_ASTHMA in found


def test_candidates_without_evidence_come_first_and_unlisted_ones_are_not_screened(cdm, tmp_path):
    text = (
        "concept_id,literature_count,label_count\n"
        f"{c.WART},2,0\n{c.WART},1,0\n{ANGIOEDEMA},0,0\n{c.FORMULA},0,\n"
        f"{c.LUNG_DISEASE},0,7\n{c.BY_ORGAN},900,0\n"
    )
    found = ranked(cdm, tmp_path, text).candidates
    assert list(found.evidence.items()) == [
        (ANGIOEDEMA, "none found"),
        (c.FORMULA, "partly screened"),
        (c.BUNION, "not screened"),
        (c.DIABETES, "not screened"),
        (ASTHMA, "found on an ancestor"),
        (c.WART, "found"),
    ]
    assert (found.literature_count[c.WART], found.label_on_ancestors[ASTHMA]) == (3, 7)
    assert found.report_count.isna().all()
    assert found.loc[c.BUNION].drop(["persons", "evidence"]).isna().all()


def test_a_relative_without_evidence_is_kept_over_a_commoner_one_with_it(cdm, tmp_path):
    text = f"concept_id,report_count\n{SEVERE_ASTHMA},5\n{ASTHMA},0\n{c.COPD},0\n"
    found = ranked(cdm, tmp_path, text).candidates
    assert (found.index[0], ASTHMA in found.index) == (c.COPD, False)


def test_an_atlas_export_gives_its_counts_and_its_exclusions(cdm, tmp_path):
    text = (
        '"Id","","Name","Publication Count (Exact Concept Match)",'
        '"Publication Count (Descendant Concept Match)","Product Label (Parent Concept Match)",'
        '"FAERS Count (Exact Concept Match)","Drug Induced Concept"\n'
        f'"{c.WART}","","Wart","0","1,204","0","0","N"\n'
        f'"{c.BUNION}","","Bunion","0","0","3","0","N"\n'
        f'"{ANGIOEDEMA}","","Angioedema","0","0","0","0","Y"\n'
        f'"{c.DIABETES}","","Diabetes","0","0","0","0","N"\n'
        f'"{c.FORMULA}","","x","0","0","0","0","N"\n'
    )
    ranking = ranked(cdm, tmp_path, text, f"concept_id,label_count\n{c.DIABETES},0\n")
    assert ranking.dropped["ruled_out_by_atlas"] == 1
    assert list(ranking.candidates.evidence.items()) == [
        (c.DIABETES, "none found"),
        (c.FORMULA, "partly screened"),
        (ASTHMA, "not screened"),
        (c.BUNION, "found on an ancestor"),
        (c.WART, "found on a descendant"),
    ]
    assert ranking.candidates.literature_on_descendants[c.WART] == 1204


def test_a_drug_with_evidence_is_not_proposed_as_a_comparator(cdm, tmp_path):
    text = f"concept_id,label_count\n{c.GLYBURIDE},1\n"
    found = ranked(cdm, tmp_path, text, kind="exposures").candidates
    assert found.proposed_comparator_id[c.GLIPIZIDE] == METFORMIN


def test_the_limit_for_power_is_the_fewest_events_that_show_a_doubling():
    enough, fewer = (minimum_detectable_ratio(EVENTS_FOR_A_DOUBLING - k, 0.5) for k in (0, 1))
    assert enough <= 2 < fewer


@pytest.mark.parametrize(("present", "words"), [(50, "enough"), (49, "few"), (4, "takes 5")])
def test_only_controls_with_records_count_towards_enough(present, words):
    inspected = pd.DataFrame({"kind": "outcomes", "absent": [k >= present for k in range(60)]})
    enough, verdict = sufficiency(inspected, of_exposures=False)
    assert enough == (present >= 50)
    assert words in verdict
