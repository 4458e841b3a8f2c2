"""One CohortMethod analysis: each key is honoured, or refused by name."""

import pytest

from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings
from ohdsi_lite.study.strategus.block import Block, Notes
from ohdsi_lite.study.strategus.cohort_method import limits_table, translate_analysis
from ohdsi_lite.study.strategus.translation import Translation

SEX = {"DemographicsGender": True, "Hfrs": False}
DATA, MODEL, SCORE = "getDbCohortMethodDataArgs", "fitOutcomeModelArgs", "createPsArgs"
USUAL = {
    DATA: {"covariateSettings": SEX, "removeDuplicateSubjects": "keep first"},
    SCORE: {"estimator": "ato"},
    MODEL: {"modelType": "cox"},
    "computeSharedCovariateBalanceArgs": {"maxCohortSize": 0},
}
CONDITIONAL, WEIGHTED = {MODEL: {"stratified": True}}, {MODEL: {"inversePtWeighting": True}}


def translated(changes, v6=True):
    raw = {key: USUAL.get(key, {}) | changes.get(key, {}) for key in USUAL | changes}
    notes, translation = Notes(), Translation(names={7: "ill"})
    table = translate_analysis(Block(raw, "", notes), Block({}, "", notes), v6, translation)
    notes.refuse_unread()
    return table, notes


def places(messages):
    return [message.partition(":")[0].rpartition(".")[2] for message in messages]


@pytest.mark.parametrize(
    ("v6", "changes", "key", "expected"),
    [
        (True, {}, "first_exposure_only", True),
        (False, {DATA: {"removeDuplicateSubjects": False}}, "in_both_cohorts", "keep_all"),
        (False, {"trimByPsArgs": {"trimFraction": 0.1}}, "trimming", {"method": "tails"}),
        (True, {"trimByPsArgs": {"trimFraction": 0.1}}, "trimming", {"method": "symmetric"}),
        (False, {"trimByPsToEquipoiseArgs": {"bounds": [0.2, 0.6]}}, "trimming", {"upper": 0.6}),
        (False, WEIGHTED | {"trimByIptwArgs": {"maxWeight": 4}}, "trimming", {"max_weight": 4}),
        (
            True,
            WEIGHTED | {"truncateIptwArgs": {"maxWeight": 4}},
            "adjustment",
            {"estimand": "overlap", "max_weight": 4, "robust": False},
        ),
        (
            True,
            {"matchOnPsArgs": {"maxRatio": 0, "allowReverseMatch": True}},
            "adjustment",
            {"max_ratio": 999, "reverse": True, "conditional": False, "weighted": False},
        ),
        (
            False,
            CONDITIONAL | {"stratifyByPsAndCovariatesArgs": {"covariateIds": 8532001}},
            "adjustment",
            {"strata": 5, "exact": [8532001]},
        ),
        (True, {"stratifyByPsArgs": {"numberOfStrata": 5}}, "adjustment", {"method": "none"}),
        (False, {"createStudyPopArgs": {"minDaysAtRisk": 0}}, "time_at_risk", {"min_days": 0}),
        (
            True,
            {"createStudyPopulationArgs": {"riskWindowStart": 9, "endAnchor": "cohort start"}},
            "time_at_risk",
            {"start": "cohort_start", "end": "cohort_start", "min_days": 2},
        ),
        (
            True,
            {
                "computeCovariateBalanceArgs": {
                    "covariateFilter": {"analysisId": [3, 1], "covariateIds": [None, "1001; 2,3"]}
                }
            },
            "balance",
            {"per_outcome": {"analyses": [3], "ids": [1001, 2, 3]}},
        ),
    ],
)
def test_settings_are_honoured(v6, changes, key, expected):
    table, notes = translated(changes, v6)
    assert notes.faults == []
    found = CohortMethodSettings.model_validate(table).model_dump()[key]
    assert (found | expected if isinstance(expected, dict) else expected) == found


def test_covariates_from_cohorts_join_the_others():
    cohorts = {
        "attr_fun": "getDbCohortBasedCovariatesData",
        "analysisId": 49,
        "covariateCohorts": {"cohortId": [7], "cohortName": ["Ill"]},
        "valueType": "count",
        "endDay": -1,
    }
    table, notes = translated({DATA: {"covariateSettings": [SEX, cohorts]}})
    found = CohortMethodSettings.model_validate(table).covariates
    assert (notes.faults, found.analyses) == ([], [1])
    assert found.model_dump()["cohorts"] == [
        {"cohort": "ill", "analysis": 49, "days": 365, "gap_days": 1, "count": True}
    ]


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({DATA: {"covariateSettings": SEX | {"Hfrs": True}}}, "Hfrs"),
        ({DATA: {"covariateSettings": SEX | {"temporal": True}}}, "temporal"),
        ({DATA: {"covariateSettings": SEX | {"endDays": 1}}}, "endDays"),
        ({DATA: {"covariateSettings": {"attr_fun": "system('x')", "a": 1}}}, "attr_fun"),
        ({DATA: {"covariateSettings": [SEX, SEX | {"endDays": -1}]}}, "covariateSettings"),
        ({DATA: {"genderConceptIds": [8507, 8551]}}, "genderConceptIds"),
        ({SCORE: {"prior": {"priorType": "normal"}}}, "priorType"),
        ({SCORE: {"prior": {"exclude": [0, 1002]}}}, "exclude"),
        ({MODEL: {"interactionCovariateIds": [8532001]}}, "interactionCovariateIds"),
        ({MODEL: {"useCovariates": True, "excludeCovariateIds": [1]}}, "excludeCovariateIds"),
        (CONDITIONAL, "stratified"),
        ({"matchOnPsArgs": {"matchColumns": ["age"]}}, "matchColumns"),
        ({"matchOnPsArgs": {"maxRatio": 1}, "stratifyByPsArgs": {"x": 1}}, "stratifyByPsArgs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, key):
    assert places(translated(changes)[1].faults) == [key]


@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        ({"matchOnPsArgs": {"maxRatio": 1}}, []),
        ({"matchOnPsArgs": {"maxRatio": 4}}, ["stratified"]),
        ({"matchOnPsArgs": {"matchCovariateIds": 8532001}}, ["caliperScale"]),
        ({"stratifyByPsArgs": {"numberOfStrata": 5}}, ["stratified"]),
        (WEIGHTED, ["inversePtWeighting"]),
    ],
)
def test_what_is_unsound_in_hades_is_a_warning(changes, keys):
    assert places(translated(changes)[1].warnings) == keys


def test_limits_follow_hades_rules():
    table = limits_table(Block({"sdmAlpha": 0.01}, "", Notes()), v6=False)
    assert (table["balance_rule"], table["balance_alpha"]) == ("beyond_limit", 0.01)
    assert (table["equipoise_rule"], table["max_generalizability_sdm"]) == ("pooled", 1)
