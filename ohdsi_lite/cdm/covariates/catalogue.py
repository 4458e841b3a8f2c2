"""The covariate analyses that can be built, with FeatureExtraction's names and ids."""

import hashlib
from dataclasses import dataclass
from typing import Literal

CovariateGroup = Literal[
    "demographics",
    "conditions",
    "drugs",
    "procedures",
    "devices",
    "measurements",
    "observations",
    "scores",
]
Term = Literal["AnyTimePrior", "LongTerm", "MediumTerm", "ShortTerm", "Overlapping"]

DEFAULTS: dict[CovariateGroup, tuple[int, ...]] = {
    "demographics": (1, 3, 4, 5, 6, 7),
    "conditions": (210, 212),
    "drugs": (410, 412, 413),
    "procedures": (502, 504),
    "devices": (602, 604),
    "measurements": (702, 704, 710, 712, 714, 716),
    "observations": (802, 804, 806, 808),
    "scores": (901, 902, 903, 904),
}
DEMOGRAPHICS = {
    1: "DemographicsGender",
    2: "DemographicsAge",
    3: "DemographicsAgeGroup",
    4: "DemographicsRace",
    5: "DemographicsEthnicity",
    6: "DemographicsIndexYear",
    7: "DemographicsIndexMonth",
    11: "DemographicsIndexYearMonth",
}
SCORES = {901: "CharlsonIndex", 902: "Dcsi", 903: "Chads2", 904: "Chads2Vasc"}
# Of covariates that a study names itself.
NUMBER, FLAG, MISSING = 961, 962, 963

_BOUNDED: tuple[Term, ...] = ("LongTerm", "MediumTerm", "ShortTerm")
_OF_EVENTS: tuple[Term, ...] = ("AnyTimePrior", *_BOUNDED)
_OF_ERAS: tuple[Term, ...] = (*_OF_EVENTS, "Overlapping")


@dataclass(frozen=True)
class History:
    """One way to read a table's records. It has an analysis for each of its windows."""

    name: str
    label: str
    table: str
    first_id: int
    terms: tuple[Term, ...] = _OF_EVENTS
    # What a covariate stands for, if not one concept.
    form: Literal["group", "range", "value", "distinct", "count", "count by concept"] | None = None
    # Whether an era must start in the window, and not just reach into it.
    starts: bool = False

    @property
    def analyses(self) -> dict[int, Term]:
        return dict(enumerate(self.terms, self.first_id))


def _of_eras(domain: str, base: int) -> list[History]:
    table, started = f"{domain.lower()}_era", f"{domain} started"
    return [
        History(f"{domain}Era", f"{domain} era", table, base + 1, _OF_ERAS),
        History(
            f"{domain}EraStart", f"{domain} era started", table, base + 6, _BOUNDED, None, True
        ),
        History(f"{domain}GroupEra", domain, table, base + 9, _OF_ERAS, "group"),
        History(f"{domain}GroupEraStart", started, table, base + 14, _BOUNDED, "group", True),
    ]


def _distinct(what: str, table: str, first_id: int) -> History:
    label = f"Different {what.lower()}s"
    return History(f"Distinct{what}Count", label, table, first_id, _BOUNDED, "distinct")


HISTORIES = (
    History("ConditionOccurrence", "Diagnosis", "condition_occurrence", 101),
    *_of_eras("Condition", 200),
    History("DrugExposure", "Drug record", "drug_exposure", 301),
    *_of_eras("Drug", 400),
    History("ProcedureOccurrence", "Procedure", "procedure_occurrence", 501),
    History("DeviceExposure", "Device", "device_exposure", 601),
    History("Measurement", "Measurement", "measurement", 701),
    History("MeasurementRangeGroup", "Measurement", "measurement", 709, form="range"),
    History("MeasurementValueAsConcept", "Measurement", "measurement", 713, form="value"),
    History("Observation", "Observation", "observation", 801),
    History("ObservationValueAsConcept", "Observation", "observation", 805, form="value"),
    _distinct("Condition", "condition_era", 905),
    _distinct("Ingredient", "drug_era", 908),
    _distinct("Procedure", "procedure_occurrence", 911),
    _distinct("Measurement", "measurement", 914),
    _distinct("Observation", "observation", 917),
    History("VisitCount", "Visits", "visit_occurrence", 920, _BOUNDED, "count"),
    History("VisitConceptCount", "Visits", "visit_occurrence", 923, _BOUNDED, "count by concept"),
)
TERMS = {number: term for kind in HISTORIES for number, term in kind.analyses.items()}
ANALYSIS_NAMES = (
    DEMOGRAPHICS
    | {number: kind.name + term for kind in HISTORIES for number, term in kind.analyses.items()}
    | SCORES
)


def own_id(name: str, analysis: int = FLAG) -> int:
    """It stays under 2**53, so that JSON and spreadsheets keep its digits."""
    return (1 + int.from_bytes(hashlib.sha256(name.encode()).digest()[:5]) // 2) * 1000 + analysis
