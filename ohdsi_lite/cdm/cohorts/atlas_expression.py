"""What can be told from a vetted ATLAS definition without compiling it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

# These say when or where, and leave the what to the criteria nested in them.
_SETTINGS = ("VisitOccurrence", "VisitDetail", "ObservationPeriod", "PayerPlanPeriod")
_AT_MOST = 1


def table_of(kind: str) -> str:
    """drug_exposure for DrugExposure."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()


def objects(value: Any, key: str = "") -> Iterator[tuple[str, Json]]:
    """Every JSON object in `value`, with the key that it is under."""
    if isinstance(value, dict):
        yield key, value
        for inner_key, inner in value.items():
            yield from objects(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            yield from objects(inner, key)


@dataclass(frozen=True)
class Expression:
    json: Json

    @property
    def rule_names(self) -> list[str]:
        rules = enumerate(self.json.get("InclusionRules", []), 1)
        return [rule.get("name", "").strip() or f"Rule {number}" for number, rule in rules]

    @property
    def has_duration(self) -> bool:
        offset = self.json.get("EndStrategy", {}).get("DateOffset")
        if offset is None or self._era_gap:
            return True
        return bool(offset.get("DateField") == "EndDate" or offset.get("Offset"))

    def concept_ids(self) -> set[int]:
        """The concepts in its concept sets."""
        found = objects(self.json.get("ConceptSets", []))
        return {each["CONCEPT_ID"] for key, each in found if key == "concept"}

    def set_items(self, number: int) -> list[Json]:
        items: list[Json] = self._set(number)["expression"]["items"]
        return items

    def entry_sets(self) -> set[int]:
        """The concept sets that say what the cohort is of, as opposed to who qualifies."""
        era = self.json.get("EndStrategy", {}).get("CustomEra")
        found = {era["DrugCodesetId"]} if era else set()
        waiting = list(self.json["PrimaryCriteria"]["CriteriaList"])
        while waiting:
            [(kind, criterion)] = waiting.pop().items()
            if kind in _SETTINGS:
                waiting += _required(criterion.get("CorrelatedCriteria", {}))
            else:
                found.update(_sets_of(criterion))
        return found

    def describe(self) -> str:
        primary = self.json["PrimaryCriteria"]
        events = " or ".join(dict.fromkeys(map(self._event, primary["CriteriaList"])))
        which = primary.get("PrimaryCriteriaLimit", {}).get("Type", "First").lower()
        clauses = [f"ATLAS definition: {'each' if which == 'all' else f'the {which}'} {events}"]
        window = primary["ObservationWindow"]
        before, after = window.get("PriorDays", 0), window.get("PostDays", 0)
        if before or after:
            clauses.append(f"observed for {before:,} days before and {after:,} after")
        if "AdditionalCriteria" in self.json:
            clauses.append("with further entry criteria")
        if rules := self.rule_names:
            clauses.append("inclusion rules: " + ", ".join(f'"{name}"' for name in rules))
        kept = self.json.get("ExpressionLimit", {}).get("Type", "First").lower()
        if kept != "all" and which == "all":
            clauses.append(f"only a person's {kept} such event")
        clauses.append(f"until {self._exit()}")
        if censoring := self.json.get("CensoringCriteria"):
            clauses.append(f"or until a {' or '.join(dict.fromkeys(map(self._event, censoring)))}")
        if self._era_gap:
            clauses.append(f"bridging gaps of up to {self._era_gap:,} days")
        if dates := self.json.get("CensorWindow"):
            first, last = dates.get("StartDate", "any date"), dates.get("EndDate", "any date")
            clauses.append(f"cut to the time from {first} to {last}")
        return "; ".join(clauses) + "."

    @property
    def _era_gap(self) -> int:
        return int(self.json.get("CollapseSettings", {}).get("EraPad", 0))

    def _set(self, number: int) -> Json:
        return next(each for each in self.json["ConceptSets"] if each["id"] == number)

    def _set_name(self, number: int) -> str:
        return f'"{self._set(number).get("name", f"concept set {number}")}"'

    def _event(self, wrapper: Json) -> str:
        [(kind, criterion)] = wrapper.items()
        sets = " and ".join(map(self._set_name, _sets_of(criterion)))
        limits = [
            table_of(key).replace("_", " ")
            for key, value in criterion.items()
            if value is True or (value and isinstance(value, list | dict))
        ]
        words = table_of(kind).replace("_", " ") + (f" of {sets}" if sets else "")
        return f"{words} (limited by: {', '.join(limits)})" if limits else words

    def _exit(self) -> str:
        strategy = self.json.get("EndStrategy", {})
        if (era := strategy.get("CustomEra")) is not None:
            drug, gap = self._set_name(era["DrugCodesetId"]), era.get("GapDays", 0)
            late = f"{era['Offset']:,} days after " if era.get("Offset") else ""
            return f"{late}the end of exposure to {drug}, with gaps of up to {gap:,} days"
        if (offset := strategy.get("DateOffset")) is not None:
            anchor = "end" if offset.get("DateField") == "EndDate" else "start"
            return f"{offset.get('Offset', 0):,} days after its {anchor}"
        return "the end of observation"


def _sets_of(criterion: Json) -> list[int]:
    return [
        number for key, number in criterion.items() if key.endswith(("CodesetId", "SourceConcept"))
    ]


def _required(group: Json) -> list[Json]:
    """The criteria whose records count in favour of an event."""
    if group.get("Type") == "AT_MOST":
        return []
    return [
        each["Criteria"]
        for each in group.get("CriteriaList", [])
        if each["Occurrence"].get("Type") != _AT_MOST and each["Occurrence"].get("Count")
    ] + [criterion for inner in group.get("Groups", []) for criterion in _required(inner)]
