"""Small ATLAS definitions over the concepts of tests/timelines.py."""

from testbed.timelines import ASTHMA, LISINOPRIL, THIAZIDE


def item(concept, **flags):
    return {"concept": {"CONCEPT_ID": concept}, "includeDescendants": True} | flags


def concept_set(*items):
    return {"items": list(items)}


def rule(name, kind, number, count):
    """At least `count` earlier records of the concept set, or with a count of 0, none."""
    criterion = {
        "Criteria": {kind: {"CodesetId": number}},
        "StartWindow": {"Start": {"Coeff": -1}, "End": {"Days": 0, "Coeff": 1}},
        "Occurrence": {"Type": 2 if count else 0, "Count": count},
    }
    return {"name": name, "expression": {"Type": "ALL", "CriteriaList": [criterion]}}


def new_users(**changes):
    sets = {"ACE": LISINOPRIL, "Asthma": ASTHMA, "Thiazide": THIAZIDE}
    return {
        "ConceptSets": [
            {"id": number, "name": name, "expression": concept_set(item(concept))}
            for number, (name, concept) in enumerate(sets.items())
        ],
        "PrimaryCriteria": {
            "CriteriaList": [{"DrugExposure": {"CodesetId": 0}}],
            "ObservationWindow": {"PriorDays": 365, "PostDays": 0},
            "PrimaryCriteriaLimit": {"Type": "First"},
        },
        "InclusionRules": [
            rule("Has asthma", "ConditionOccurrence", 1, 1),
            rule("No thiazide", "DrugExposure", 2, 0),
        ],
        "EndStrategy": {"CustomEra": {"DrugCodesetId": 0, "GapDays": 30, "Offset": 0}},
    } | changes


def with_entry(criterion):
    expression = new_users()
    expression["PrimaryCriteria"]["CriteriaList"] = [criterion]
    return expression
