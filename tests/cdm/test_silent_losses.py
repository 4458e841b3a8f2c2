"""Definitions and lists that could find other people than their author meant."""

import json

import pandas as pd
import pytest

from ohdsi_lite.cdm.checks import data_findings
from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.checks import definition_faults, remarks
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.extract import drug_eras, extract_covariates
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.errors import InputError
from ohdsi_lite.run.checking import check, study_notices
from ohdsi_lite.run.sites import Site
from ohdsi_lite.study.plan import Plan
from ohdsi_lite.study.reading import read_study
from testbed import timelines as t
from testbed.atlas_json import concept_set, item
from testbed.timelines import day

pytestmark = pytest.mark.slow

RETIRED, ROUNDED = 304, "3.668483e+07"
STUDY = """
[cohorts]
a = {{ drugs = [100] }}
o = {outcome}
[[questions]]
target = "a"
outcomes = ["o"]
[analyses.s]
design = "self_controlled_cohort"
{more}
"""
CONTROLS = '[controls]\nnegative_outcomes = "list.csv"'


def study(folder, outcome="{ conditions = [310] }", more="", **files):
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)
    (folder / "study.toml").write_text(STUDY.format(outcome=outcome, more=more))
    return read_study(folder / "study.toml").finish()


def atlas(kind, *concepts):
    window = {"PriorDays": 0, "PostDays": 0}
    return {
        "ConceptSets": [{"id": 0, "name": "", "expression": concept_set(*map(item, concepts))}],
        "PrimaryCriteria": {
            "CriteriaList": [{kind: {"CodesetId": 0}}],
            "ObservationWindow": window,
        },
    }


@pytest.fixture
def partial_eras(timelines, tmp_path):
    """Only lisinopril has eras, and its own is longer than its exposure."""
    timelines.person(1).drug(t.LISINOPRIL_TABLET, 0, 9).drug_era(t.LISINOPRIL, 0, 12)
    timelines.person(2).drug(t.THIAZIDE_TABLET, 0, 9).drug(t.THIAZIDE_TABLET, 39, 50)
    with timelines.open(tmp_path) as cdm:
        yield cdm


def test_an_ingredient_without_eras_enters_a_cohort(partial_eras):
    both = {1: CohortDefinition(drugs=[t.LISINOPRIL, t.THIAZIDE])}
    found = build_cohorts(partial_eras, both, of_people_in=None)["cohort"]
    assert found.to_numpy().tolist() == [[1, 1, day(0), day(12)], [1, 2, day(0), day(50)]]
    findings = data_findings(partial_eras).set_index("check")
    assert findings.rows["Ingredient without eras"] == 2


def test_an_ingredient_without_eras_is_adjusted_for(partial_eras):
    assert drug_eras(partial_eras, [1, 2]).to_numpy().tolist() == [
        [1, t.LISINOPRIL, day(0), day(12)],
        [2, t.THIAZIDE, day(0), day(50)],
    ]
    entries = pd.DataFrame({"person_id": [1, 2], "index_day": day(20)})
    found = extract_covariates(partial_eras, entries, CovariateSettings(include=["drugs"]), [])
    had = dict(zip(found.reference.covariate_id, found.matrix.toarray().T.tolist(), strict=True))
    assert had[t.LISINOPRIL * 1000 + 412] == [1, 0]
    assert had[t.THIAZIDE * 1000 + 412] == [0, 1]


@pytest.mark.parametrize(("drug", "said"), [(t.LISINOPRIL, 0), (t.THIAZIDE, 1)])
def test_atlas_s_eras_of_such_an_ingredient_are_remarked_on(partial_eras, drug, said):
    definition = CohortDefinition(atlas=atlas("DrugEra", drug))
    assert len(list(remarks(partial_eras, definition))) == said


@pytest.mark.parametrize(
    ("visits", "advised"),
    [([9201], "262"), ([9203], "262"), ([262], "9201"), ([9201, 262], None), ([9202], None)],
)
def test_one_kind_of_admission_without_the_other_is_remarked_on(partial_eras, visits, advised):
    said = list(remarks(partial_eras, CohortDefinition(conditions=[t.ASTHMA], visits=visits)))
    assert [advised in remark for remark in said] == [True] * bool(advised)


def test_both_kinds_of_admission_can_be_named_where_the_cdm_knows_one(timelines, tmp_path):
    timelines.person(1).drug(t.LISINOPRIL, 0).condition(t.ANGIOEDEMA, 0).visit(t.INPATIENT, 0)
    study(tmp_path, "{ conditions = [310], visits = [9201, 262] }")
    place = Site("", str(timelines.write(tmp_path / "cdm")), 1)
    checked = check(read_study(tmp_path / "study.toml"), place)
    assert not [notice for notice in study_notices(checked) if "262" in notice]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_set_and_a_list_agree_on_a_retired_concept(timelines, tmp_path, is_recorded):
    timelines.concept(RETIRED, "Retired", "Condition", standard_concept=None)
    timelines.person(1).condition(t.ASTHMA, 0).condition(RETIRED if is_recorded else t.ASTHMA, 1)
    listed = CohortDefinition(conditions=[t.ASTHMA, RETIRED])
    as_set = CohortDefinition(sets={"conditions": [{"concept_id": c} for c in listed.conditions]})
    with timelines.open(tmp_path) as cdm:
        faults = [definition_faults(cdm, {"x": each}) for each in (listed, as_set)]
        imported = CohortDefinition(atlas=atlas("ConditionOccurrence", t.ASTHMA, RETIRED))
        assert len(list(remarks(cdm, imported))) == 1
    assert faults[0] == faults[1]
    assert len(faults[0]) == (not is_recorded)


@pytest.mark.parametrize(
    ("lines", "people"),
    [
        ([(t.ASTHMA, False, True)], {t.ASTHMA: [1, 2]}),
        ([(t.ASTHMA, False, False)], {t.ASTHMA: [1]}),
        ([(t.ASTHMA, False, True), (t.SEVERE_ASTHMA, True, False)], {t.ASTHMA: [1]}),
        ([(t.ASTHMA, False, True), (t.BIOPSY, False, True), (t.ASTHMA, True, True)], {400: [3]}),
    ],
)
def test_atlas_s_list_of_controls_means_what_it_does_there(timelines, tmp_path, lines, people):
    timelines.person(1).condition(t.ASTHMA, 0)
    timelines.person(2).condition(t.SEVERE_ASTHMA, 0)
    timelines.person(3).procedure(t.BIOPSY, 0)
    rows = [f"7,{concept},{excluded},{below},FALSE".upper() for concept, excluded, below in lines]
    text = "\n".join(["Concept Set ID,Concept ID,Exclude,Descendants,Mapped", *rows])
    plan = Plan(study(tmp_path, more=CONTROLS, list_csv=text), {}, ())
    with timelines.open(tmp_path) as cdm:
        built = build_cohorts(cdm, plan.definitions, of_people_in=None)["cohort"]
    controls = [question.outcome for question in plan.questions if question.true_rr == 1]
    assert people == {
        each.concept_id: built.subject_id[built.cohort_definition_id == each.id].tolist()
        for each in controls
    }


def test_lists_of_several_comparisons_are_refused_unless_they_are_the_same(tmp_path):
    header = "targetId,comparatorId,outcomeId\n1,2,100\n1,2,101\n"
    with pytest.raises(InputError, match="2 different lists of controls, by targetId"):
        study(tmp_path, more=CONTROLS, list_csv=header + "1,4,100\n1,4,102")
    same = study(tmp_path, more=CONTROLS, list_csv=header + "3,4,101\n3,4,100")
    assert same.controls.negative_outcomes == [100, 101]


def with_id(document, text):
    return json.dumps(document).replace("123456", text)


QUERY = "SELECT person_id AS subject_id, measurement_date AS cohort_start_date FROM measurement"
PLACES = {
    "study": lambda n: {"outcome": f"{{ conditions = [{n}] }}"},
    "listed controls": lambda n: {"more": f"[controls]\nnegative_outcomes = [{n}]"},
    "controls": lambda n: {"more": CONTROLS, "list_csv": f"concept_id\n{n}"},
    "exposures": lambda n: {
        "more": '[controls]\nnegative_exposures = "list.csv"',
        "list_csv": f"target_id,target_concept_ids\n5,6;{n}",
    },
    "set": lambda n: {
        "outcome": '{ conditions = "a.json" }',
        "a_json": with_id(concept_set(item(123456)), n),
    },
    "atlas": lambda n: {
        "outcome": '{ atlas = "a.json" }',
        "a_json": with_id(atlas("ConditionOccurrence", 123456), n),
    },
    "wrapped atlas": lambda n: {
        "outcome": '{ atlas = "a.json" }',
        "a_json": json.dumps({"expression": with_id(atlas("ConditionOccurrence", 123456), n)}),
    },
    "sql": lambda n: {
        "outcome": '{ sql = "a.sql" }',
        "a_sql": f"{QUERY} WHERE value_as_number > 1.5e+06 AND measurement_concept_id IN (1, {n})",
    },
}


@pytest.mark.parametrize("place", PLACES)
def test_a_rounded_id_is_refused_in_every_kind_of_file(tmp_path, place):
    study(tmp_path, **PLACES[place]("36684827"))
    with pytest.raises(InputError, match="lost digits") as refusal:
        study(tmp_path, **PLACES[place](ROUNDED))
    assert "36684830" not in str(refusal.value)


def test_a_rounded_id_is_refused_in_a_reference_set(tmp_path):
    (tmp_path / "set.csv").write_text(f"target_id,outcome_id\n1,{ROUNDED}")
    (tmp_path / "study.toml").write_text('[benchmark]\nreference_set = "set.csv"')
    assert "lost digits" in read_study(tmp_path / "study.toml").faults[0]
