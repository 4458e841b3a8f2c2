"""A specification's case series, in both shapes."""

import json

import pytest

from ohdsi_lite.study.reading import read_study
from ohdsi_lite.study.strategus.specification import translate

MODULE = "SelfControlledCaseSeriesModule"


@pytest.fixture
def published(shared):
    """The file with its case series alone, and that module's settings."""
    whole = json.loads((shared / "strategus/specs/strategus_testdata.json").read_text("utf-8"))
    [module] = [each for each in whole["moduleSpecifications"] if each["module"] == MODULE]
    return whole | {"moduleSpecifications": [module]}, module["settings"]


def edit(table, path, value):
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        table = table[key]
    table[last] = value


def numbered(study, names):
    return [study.cohorts[name].cohort_id for name in names]


def test_the_published_file_is_two_questions_with_twelve_controls_each(published):
    translated = translate(published[0])
    study = read_study(translated.study).finish()
    assert translated.faults == []
    assert [numbered(study, [q.target, *q.outcomes]) for q in study.questions] == [[1, 3], [2, 3]]
    assert [len(question.negative_outcomes) for question in study.questions] == [12, 12]
    assert study.analyses["sccs_1"].model_dump(exclude_defaults=True) == {
        "design": "sccs",
        "label": "SCCS 18+",
        "id": 1,
        "diagnostics": {},
        "min_age": 18,
        "rounded_ages": True,
        "first_outcome_only": False,
        "time_at_risk": {"start": "cohort_start", "end": "cohort_end + 365"},
        "spline_penalty": "lasso",
        "spline_cases": 100_000,
        "max_cases": 1_000_000,
    }


def test_the_old_shape_has_no_term_for_the_last_days_and_its_p_values_give_way(published):
    whole, settings = published
    settings |= settings.pop("sccsAnalysesSpecifications")
    settings["sccsDiagnosticThresholds"] = {"mdrrThreshold": "Inf", "timeTrendPThreshold": 0.05}
    [analysis] = settings["sccsAnalysisList"]
    del analysis["createIntervalDataArgs"]["endOfObservationEraLength"]
    for era in analysis["createIntervalDataArgs"]["eraCovariateSettings"]:
        del era["preExposure"]
        era["isControlInterval"] = False
    analysis["createStudyPopulationArgs"]["genderConceptIds"] = [8507, 8532]
    analysis["getDbSccsDataArgs"] = {
        "useCustomCovariates": False,
        "useNestingCohort": True,
        "nestingCohortId": 4,
        "studyStartDate": "20100101",
        "studyEndDate": "",
        "exposureIds": "exposureId",
    }
    translated = translate(whole)
    study = read_study(translated.study).finish()
    series = study.analyses["sccs_1"]
    assert translated.faults == []
    assert any("timeTrendPThreshold" in warning for warning in translated.warnings)
    assert (series.end_of_observation_days, series.pre_exposure_days) == (0, [30])
    assert (str(series.study_start), series.study_end) == ("2010-01-01", None)
    assert (series.known_sex, series.diagnostics.max_mdrr) == (True, float("inf"))
    assert numbered(study, [question.nesting for question in study.questions]) == [4, 4]


def test_exclusions_drop_just_the_estimates_that_they_name(published):
    whole, settings = published
    module = settings["sccsAnalysesSpecifications"]
    module["sccsAnalysisList"] += [module["sccsAnalysisList"][0] | {"analysisId": 2}]
    module["analysesToExclude"] = {"exposureId": [2], "outcomeId": [3], "analysisId": [1]}
    study = read_study(translate(whole).study).finish()
    kept = [[q.studies(q.outcomes[0], name) for name in study.analyses] for q in study.questions]
    assert kept == [[True, True], [False, True]]


INTERVALS = "sccsAnalysisList.0.createIntervalDataArgs."


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("controlType", "exposure"),
        ("exposuresOutcomeList.1.exposures.0.trueEffectSize", 2),
        ("sccsDiagnosticThresholds.eventExposureDependenceNullBounds", [0.5, 1.25]),
        ("sccsAnalysisList.0.getDbSccsDataArgs.customCovariateIds", [2]),
        ("sccsAnalysisList.0.getDbSccsDataArgs.studyStartDates", ["20000101", "20100101"]),
        ("sccsAnalysisList.0.createStudyPopulationArgs.restrictTimeToEraId", 2),
        ("sccsAnalysisList.0.fitSccsModelArgs.prior.priorType", "normal"),
        (INTERVALS + "controlIntervalSettings", {"start": -60}),
        (INTERVALS + "eraCovariateSettings.1.includeEraIds", [1]),
        (INTERVALS + "eraCovariateSettings.1.excludeEraIds", [1]),
        (INTERVALS + "eraCovariateSettings.1.firstOccurrenceOnly", True),
        (INTERVALS + "seasonalityCovariateSettings.seasonKnots", [1, 4, 8, 12]),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(published, path, value):
    whole, settings = published
    edit(settings["sccsAnalysesSpecifications"], path, value)
    [fault] = translate(whole).faults
    assert path.rpartition(".")[2] in fault.partition(": ")[0]
