"""A CDM made from a study's own cohort definitions, so that its cohorts have people.

    enrolling_cdm(read_study("specification.json").finish(), people=2000).write(folder)

Each person is given the records that one arm's ATLAS definition asks for, and by chance those of
the other cohorts and controls. No exposure has an effect. Frailty raises every risk, shows in the
background conditions, and makes the later arms more likely.
"""

import numpy as np

from ohdsi_lite.cdm.cohorts.atlas_expression import objects
from testbed import timelines as t

_TABLES = {
    "ConditionOccurrence": ("condition_occurrence", "condition_era"),
    "ConditionEra": ("condition_occurrence", "condition_era"),
    "DrugExposure": ("drug_exposure", "drug_era"),
    "DrugEra": ("drug_exposure", "drug_era"),
    "ProcedureOccurrence": ("procedure_occurrence",),
    "Measurement": ("measurement",),
    "Observation": ("observation",),
    "DeviceExposure": ("device_exposure",),
    "VisitOccurrence": ("visit_occurrence",),
}
_BACKGROUND = range(2_000_000_001, 2_000_000_031)
_AT_LEAST, _EXACTLY = 2, 0


def enrolling_cdm(study, people, seed=1, risk=0.15):
    """`risk` is the chance that a person has any one outcome, control or other cohort."""
    world = _World(study, np.random.default_rng(seed))
    for person_id in range(1, people + 1):
        world.enrol(person_id, risk)
    return world.timelines


class _World:
    def __init__(self, study, rng):
        self.cohorts, self.rng, self.timelines = study.cohorts, rng, t.Timelines()
        arms = [name for q in study.questions for name in (q.target, q.comparator) if name]
        self.arms = list(dict.fromkeys(arms))
        self.excluded = {each for q in study.questions for each in q.exclude_covariates or ()}
        self.outcomes = {self._root(name) for q in study.questions for name in q.outcomes}
        taken = {name for arm in self.arms for name in (self._root(arm), *self._required(arm))}
        self.others = [n for n, c in self.cohorts.items() if not c.subset_of and n not in taken]
        self._vocabulary()

    def _root(self, name):
        return self._root(base) if (base := self.cohorts[name].subset_of) else name

    def _required(self, name):
        """The other cohorts that a subset's people must be in."""
        cohort = self.cohorts[name]
        if not cohort.subset_of:
            return []
        steps = [step for step in cohort.keep or () if not step.negate]
        own = [other for step in steps for other in (*(step.in_all or ()), *(step.in_any or ()))]
        return [*map(self._root, own), *self._required(cohort.subset_of)]

    def _vocabulary(self):
        domains = {}
        for cohort in self.cohorts.values():
            domains |= dict.fromkeys(cohort.concepts, "Condition")
            for _, each in objects(cohort.atlas or {}):
                if "CONCEPT_ID" in each:
                    domains[each["CONCEPT_ID"]] = each.get("DOMAIN_ID", "Condition")
        domains |= dict.fromkeys(_BACKGROUND, "Condition")
        known = {row["concept_id"] for row in self.timelines.tables["concept"]}
        for concept in sorted(domains.keys() - known):
            name, domain = f"{domains[concept]} {concept}", domains[concept]
            if domain == "Drug":
                self.timelines.ingredient(concept, name)
            else:
                self.timelines.concept(concept, name, domain, *[291] * (domain == "Condition"))

    def enrol(self, person_id, risk):
        rng, frailty = self.rng, self.rng.normal()
        place = np.clip(rng.uniform() + 0.05 * frailty, 0, 0.999)
        arm, index = self.arms[int(place * len(self.arms))], int(rng.integers(-1400, 700))
        self.last = index + int(rng.integers(400, 1200))
        self.person = self.timelines.person(
            person_id,
            born=int(rng.integers(1940, 1990)),
            sex=int(rng.choice([t.MALE, t.FEMALE])),
            observed=[(index - int(rng.integers(900, 1500)), self.last)],
        )
        self.person.visit(t.OUTPATIENT, index, index)
        for name in self._required(arm):
            self._enter(name, index - 100, before=True)
        self._enter(self._root(arm), index)
        for concept in _BACKGROUND:
            if rng.random() < 0.15 * np.exp(0.3 * frailty):
                self._record("ConditionOccurrence", concept, index - int(rng.integers(1, 365)))
        for name in self.others:
            if rng.random() < risk * np.exp(0.3 * frailty):
                history = name not in self.outcomes and self.cohorts[name].atlas
                days = -rng.integers(1, 365) if history else rng.integers(1, 365)
                self._enter(name, index + int(days))

    def _enter(self, name, day, before=False):
        cohort = self.cohorts[name]
        if cohort.atlas is None:
            for concept in cohort.concepts[:1]:
                self._record("ConditionOccurrence", concept, day)
            return
        self.sets = {each["id"]: each for each in cohort.atlas.get("ConceptSets", [])}
        entries = cohort.atlas["PrimaryCriteria"]["CriteriaList"]
        living = [entry for entry in entries if "Death" not in entry] or entries
        self._event(living[0 if before else self.rng.integers(len(living))], day)
        rules = [rule["expression"] for rule in cohort.atlas.get("InclusionRules", [])]
        for group in (cohort.atlas.get("AdditionalCriteria", {}), *rules):
            self._meet(group, day)

    def _meet(self, group, day):
        """Only what must be present is written. What must be absent mostly is."""
        parts = [*group.get("CriteriaList", []), *group.get("Groups", [])]
        needed = {"ALL": len(parts), "ANY": 1, "AT_LEAST": group.get("Count")}
        for part in parts[: needed.get(group.get("Type"), 0)]:
            if "Criteria" not in part:
                self._meet(part, day)
            elif part["Occurrence"]["Type"] in (_AT_LEAST, _EXACTLY):
                first, last = (
                    end["Coeff"] * end.get("Days", 9999)
                    for end in (part["StartWindow"]["Start"], part["StartWindow"]["End"])
                )
                nearest = int(np.clip(0, first, last))
                for earlier in range(part["Occurrence"]["Count"]):
                    self._event(part["Criteria"], day + max(first, nearest - earlier))

    def _event(self, criterion, day):
        [(kind, details)] = criterion.items()
        if kind == "Death" and day < self.last:
            self.person.dies(day)
        if kind not in _TABLES or "CodesetId" not in details:
            return
        items = self.sets[details["CodesetId"]]["expression"]["items"]
        barred = {item["concept"]["CONCEPT_ID"] for item in items if item.get("isExcluded")}
        concepts = sorted({item["concept"]["CONCEPT_ID"] for item in items} - barred)
        # The study's authors keep the treatments that define an arm out of the covariates.
        concepts = [concept for concept in concepts if concept in self.excluded] or concepts
        columns = {}
        if "ValueAsNumber" in details:
            columns["value_as_number"] = float(details["ValueAsNumber"]["Value"])
        for unit in details.get("Unit", [])[:1]:
            columns["unit_concept_id"] = unit["CONCEPT_ID"]
        self._record(kind, int(self.rng.choice(concepts)), day, **columns)
        self._meet(details.get("CorrelatedCriteria", {}), day)

    def _record(self, kind, concept, day, **columns):
        days = int(self.rng.integers(120, 400)) if kind.startswith("Drug") else 1
        for table in _TABLES[kind]:
            number = {f"{table}_id": len(self.timelines.tables[table]) + 1}
            self.person.record(table, concept, day, min(day + days, self.last), **number, **columns)
