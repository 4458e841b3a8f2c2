"""The registry of designs. Each declares itself in the `__init__.py` of its folder."""

import json
from collections.abc import Mapping

from ohdsi_lite.designs import (
    case_control,
    case_crossover,
    cohort_method,
    historical_comparator,
    sccs,
    self_controlled_cohort,
    self_controlled_risk_interval,
)
from ohdsi_lite.designs.declaration import Design
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.designs.words import Estimand, StoredSettings

DESIGNS: dict[str, Design] = {
    module.__name__.rpartition(".")[2]: module.DESIGN
    for module in (
        cohort_method,
        sccs,
        self_controlled_cohort,
        case_control,
        case_crossover,
        historical_comparator,
        self_controlled_risk_interval,
    )
}

DESIGN_TABLES = {name: kinds for d in DESIGNS.values() for name, kinds in d.tables.items()}
# The tables that have rows while a question is blinded and again later, and what tells rows apart.
STAND_INS = {"diagnostic": "name", "attrition": "step"} | {
    name: key for d in DESIGNS.values() for name, key in d.stand_ins.items()
}
DIAGNOSTIC_LABELS = {name: g.label for d in DESIGNS.values() for name, g in d.gauges.items()}

_WHO = ("counting", "washout", "eligibility")
_MAIN_TOPICS = ("design", *_WHO, "time at risk", "comparison", "adjustment", "model")


def describe_analysis(settings: AnalysisSettings) -> str:
    """An analysis in brief: the main sentences of its methods, and any that are not the default."""
    design = DESIGNS[settings.design]
    told, usual = (
        design.methods(each.model_dump(mode="json", exclude_none=True))
        for each in (settings, design.settings(design=settings.design))
    )
    return " ".join(said for on, said in told.items() if on in _MAIN_TOPICS or said != usual[on])


def estimand_of(name: str, analyses: Mapping[str, StoredSettings], own: object = None) -> Estimand:
    """`own` is an estimate's `own_settings`."""
    try:
        settings = {**analyses[name], **(json.loads(own) if isinstance(own, str) else {})}
        return DESIGNS[settings["design"]].estimand(settings)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        # An export of HADES, or a bundle with settings that we lack, votes with no other.
        return Estimand((f"as analysis “{name}” defines it",))


def measure_of(name: str, analyses: Mapping[str, StoredSettings]) -> str:
    try:
        return DESIGNS[analyses[name]["design"]].measure(analyses[name])
    except (KeyError, TypeError):  # a bundle may name a design or model that we lack
        return "ratio"


def is_primary(name: str, analyses: Mapping[str, StoredSettings]) -> bool:
    return isinstance(settings := analyses.get(name), Mapping) and settings.get("primary") is True
