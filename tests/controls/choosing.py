"""A CDM in which each rule for choosing controls has a concept to catch."""

from testbed.timelines import (
    ANGIOEDEMA,
    ASTHMA,
    LISINOPRIL,
    LISINOPRIL_TABLET,
    LISINOPRIL_WITH_THIAZIDE,
    LUNG_DISEASE,
    METFORMIN,
    RAMIPRIL,
    SEVERE_ASTHMA,
    THIAZIDE,
    THIAZIDE_TABLET,
    Timelines,
)

BY_ORGAN = 291
SWELLING, OUTCOME, SUBTYPE, HIVES, SHARES_A_SUBTYPE = 320, 321, 322, 323, 324
COPD, WART, BUNION, FORMULA, SOURCE_CODE = 303, 330, 331, 332, 333
HYPERTENSION, MILD_HYPERTENSION, HEART_FAILURE, KIDNEY_DISEASE, DIABETES = 340, 341, 342, 343, 344
UNRECORDED, OUTSIDERS_ONLY, UNOBSERVED = 350, 351, 352
GLIPIZIDE, GLYBURIDE, ANTIDOTE, INSULIN = 220, 221, 230, 240

STUDY = f"""
[cohorts]
ace = {{ drugs = [{LISINOPRIL}] }}
thiazide = {{ drugs = [{THIAZIDE}] }}
swelling = {{ conditions = [{OUTCOME}] }}
kidney = {{ conditions = [{KIDNEY_DISEASE}] }}

[[questions]]
target = "ace"
comparator = "thiazide"
nesting = "kidney"
outcomes = ["swelling"]

[controls]
negative_outcomes = "candidates.csv"

[analyses.crude]
design = "cohort_method"
adjustment = {{ method = "none" }}
"""

# How many of the 100 people have each, long after they start on day 0.
CONDITIONS = {
    **{BY_ORGAN: 1, SWELLING: 9, OUTCOME: 9, SUBTYPE: 9, HIVES: 9, SHARES_A_SUBTYPE: 9},
    **{ASTHMA: 30, SEVERE_ASTHMA: 40, COPD: 20, WART: 70, FORMULA: 4, ANGIOEDEMA: 2},
    **{MILD_HYPERTENSION: 8, HEART_FAILURE: 8, KIDNEY_DISEASE: 8, DIABETES: 12, SOURCE_CODE: 50},
}
DRUGS = {METFORMIN: 40, GLIPIZIDE: 30, GLYBURIDE: 20, INSULIN: 10, RAMIPRIL: 9, ANTIDOTE: 9}


def choosing_cdm(on_ace=lambda number: number % 2):
    timelines = _vocabulary()
    for number in range(100):
        person = timelines.person(number + 1)
        person.drug(LISINOPRIL_TABLET if on_ace(number) else THIAZIDE_TABLET, 0, 30)
        for concept, persons in CONDITIONS.items():
            if number < persons:
                person.condition(concept, 200)
        for concept, persons in DRUGS.items():
            if number < persons:
                person.drug(concept, 300, 330)
        if number < 10:
            person.condition(HYPERTENSION, -30 if number else 0).condition(UNOBSERVED, 1001)
            # One short of the share that makes an indication, and one a day too early.
            person.condition(DIABETES, -5 if number else -31)
        if number < 25:
            person.observation(BUNION, -400).observation(BUNION, 400)
    timelines.person(101).condition(OUTSIDERS_ONLY, 5).condition(WART, 5)
    return timelines


def _vocabulary():
    timelines = Timelines()
    for concept, name, *parents in [
        (SWELLING, "Swelling", BY_ORGAN),
        (OUTCOME, "Swelling of lip", SWELLING),
        (HIVES, "Hives", SWELLING),
        (SHARES_A_SUBTYPE, "Allergy", BY_ORGAN),
        (SUBTYPE, "Allergic swelling of lip", OUTCOME, SHARES_A_SUBTYPE),
        (COPD, "COPD", LUNG_DISEASE),
        (FORMULA, "=1+1", BY_ORGAN),
        (HYPERTENSION, "Hypertension", BY_ORGAN),
        (MILD_HYPERTENSION, "Mild hypertension", HYPERTENSION),
        (HEART_FAILURE, "Heart failure", BY_ORGAN),
        (KIDNEY_DISEASE, "Kidney disease", BY_ORGAN),
        (DIABETES, "Diabetes", BY_ORGAN),
        *((c, f"Condition {c}", BY_ORGAN) for c in (UNRECORDED, OUTSIDERS_ONLY, UNOBSERVED)),
    ]:
        timelines.concept(concept, name, "Condition", *parents)
    timelines.concept(800, "A class of another kind", "Condition", standard_concept="C")
    timelines.concept(WART, "Wart", "Condition", BY_ORGAN, 800)
    timelines.concept(BUNION, "Bunion", "Condition", BY_ORGAN, 800)
    timelines.concept(SOURCE_CODE, "A source code", "Condition", standard_concept=None)

    atc = {"vocabulary_id": "ATC", "standard_concept": "C"}
    timelines.concept(901, "Glucose lowering", "Drug", concept_code="A10B", **atc)
    timelines.concept(902, "Sulfonylureas", "Drug", 901, concept_code="A10BB", **atc)
    timelines.add(
        "concept_ancestor",
        ancestor_concept_id=901,
        descendant_concept_id=METFORMIN,
        min_levels_of_separation=2,
    )
    timelines.ingredient(GLIPIZIDE, "glipizide", 902)
    timelines.ingredient(GLYBURIDE, "glyburide", 902)
    timelines.ingredient(ANTIDOTE, "antidote")
    timelines.ingredient(INSULIN, "insulin")
    for first, relationship, second in [
        (LISINOPRIL_TABLET, "Has FDA-appr ind", 7001),
        (7001, "Ind/CI - SNOMED", HEART_FAILURE),
        (LISINOPRIL_WITH_THIAZIDE, "May treat", WART),
        (ANTIDOTE, "May treat", SWELLING),
        (METFORMIN, "RxNorm - NDFRT eq", 7002),
        (7002, "May treat", 7003),
        (7003, "NDFRT - SNOMED eq", DIABETES),
        (GLIPIZIDE, "May treat", DIABETES),
        (INSULIN, "May treat", DIABETES),
    ]:
        timelines.add(
            "concept_relationship",
            concept_id_1=first,
            relationship_id=relationship,
            concept_id_2=second,
        )
    return timelines
