"""Small Strategus specifications, as R writes them, for the small CDM of `testbed.studies`."""

import json

from testbed import timelines as t
from testbed.atlas_json import item
from testbed.studies import CONTROLS


def cohort(cohort_id, name, kind, concept):
    expression = {
        "ConceptSets": [{"id": 0, "expression": {"items": [item(concept)]}}],
        "PrimaryCriteria": {
            "CriteriaList": [{kind: {"CodesetId": 0}}],
            "ObservationWindow": {"PriorDays": 0, "PostDays": 0},
            "PrimaryCriteriaLimit": {"Type": "First"},
        },
    }
    return {"cohortId": cohort_id, "cohortName": name, "cohortDefinition": json.dumps(expression)}


def subset(number, *operators, **more):
    named = {"name": f"subset {number}", "definitionId": number, "subsetOperators": operators}
    return json.dumps(named | {"identifierExpression": "targetId * 1000 + definitionId"} | more)


def in_cohort(cohort_id, **more):
    kind = {"subsetType": "CohortSubsetOperator", "cohortCombinationOperator": "any"}
    return kind | {"cohortIds": cohort_id} | more


def analysis(number, days):
    covariates = {"DemographicsGender": True, "attr_fun": "getDbDefaultCovariateData"}
    return {
        "analysisId": number,
        "description": f"Crude, {days} days",
        "getDbCohortMethodDataArgs": {"covariateSettings": covariates},
        "createStudyPopArgs": {
            "removeSubjectsWithPriorOutcome": True,
            "priorOutcomeLookback": 99999,
            "riskWindowStart": 1,
            "startAnchor": "cohort start",
            "riskWindowEnd": days,
            "endAnchor": "cohort start",
        },
        "fitOutcomeModelArgs": {"modelType": "cox", "stratified": False},
    }


def small_specification():
    adults = {"subsetType": "DemographicSubsetOperator", "ageMin": 18, "ageMax": 99999}
    controls = [
        {
            "cohortId": str(number),
            "cohortName": f"Control {number}",
            "outcomeConceptId": f"  {each}",
        }
        for number, each in enumerate(CONTROLS[:5], 101)
    ]
    outcomes = [{"outcomeId": 3, "outcomeOfInterest": True, "trueEffectSize": None}]
    outcomes += [{"outcomeId": int(each["cohortId"]), "trueEffectSize": 1} for each in controls]
    comparison = {"targetId": 1001, "comparatorId": 2, "outcomes": outcomes}
    settings = {
        "cmAnalysisList": [analysis(1, 365), analysis(2, 90)],
        "targetComparatorOutcomesList": [comparison],
    }
    return {
        "sharedResources": [
            {
                "cohortDefinitions": [
                    cohort(1, "[Study] Lisinopril", "DrugExposure", t.LISINOPRIL),
                    cohort(2, "Thiazide", "DrugExposure", t.THIAZIDE),
                    cohort(3, "Angioœdème", "ConditionOccurrence", t.ANGIOEDEMA),
                ],
                "subsetDefs": [subset(1, adults)],
                "cohortSubsets": [{"cohortId": 1001, "subsetId": 1, "targetCohortId": 1}],
            },
            {
                "negativeControlOutcomes": {
                    "negativeControlOutcomeCohortSet": controls,
                    "occurrenceType": "first",
                    "detectOnDescendants": True,
                }
            },
        ],
        "moduleSpecifications": [
            {"module": "CohortGeneratorModule", "settings": {"generateStats": True}},
            {"module": "CohortMethodModule", "settings": settings},
        ],
        "attr_class": "AnalysisSpecifications",
    }
