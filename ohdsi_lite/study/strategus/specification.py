"""A whole specification, as a study file and what there is to say about it."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ohdsi_lite.io.documents import parse_json
from ohdsi_lite.study.strategus.block import Block, Notes, listed
from ohdsi_lite.study.strategus.comparisons import translate_comparisons
from ohdsi_lite.study.strategus.incidence import translate_incidence
from ohdsi_lite.study.strategus.resources import translate_resources
from ohdsi_lite.study.strategus.sccs import translate_sccs
from ohdsi_lite.study.strategus.synthesis import SYNTHESIS, syntheses_of
from ohdsi_lite.study.strategus.translation import Translation

FOR_COMBINE = (
    f"{SYNTHESIS}: it pools the results of sites, and is not run at one. "
    "Give this file to `ohdsi-lite combine`, with the sites' results."
)


def _generator(settings: Block, _: Translation) -> None:
    settings.skip("generateStats")  # What each inclusion rule leaves is always counted.


_MODULES: dict[str, Callable[[Block, Translation], None]] = {
    "CohortGeneratorModule": _generator,
    "CohortMethodModule": translate_comparisons,
    "SelfControlledCaseSeriesModule": translate_sccs,
    "CohortIncidenceModule": translate_incidence,
}


@dataclass(frozen=True)
class Translated:
    study: dict[str, Any]
    faults: list[str]
    warnings: list[str]
    # The names of the modules that are not run.
    not_run: list[str]
    counts: dict[str, int]

    @property
    def is_empty(self) -> bool:
        return "cohorts" not in self.study

    def titled(self, path: Path) -> dict[str, Any]:
        """A specification has no title, so its file's name stands for one."""
        stem = re.sub(r"(?i)(\.json)?(\.gz)?$", "", path.name)
        return {"title": f"Strategus study {stem}".strip()} | self.study

    def as_record(self) -> dict[str, Any]:
        return {"warnings": self.warnings, "not_run": self.not_run, "counts": self.counts}

    @property
    def notices(self) -> list[str]:
        """The warnings, after what is said of the modules that are not run."""
        others = [name for name in self.not_run if name != SYNTHESIS]
        not_run = f"Not run, as ohdsi-lite does not have these modules: {', '.join(others)}."
        return [not_run] * bool(others) + self.warnings


def translate(specification: dict[str, Any], *, apply_overrides: bool = False) -> Translated:
    notes, translation = Notes(), Translation(apply_overrides=apply_overrides)
    whole = Block(specification, "", notes)
    whole.require("moduleSpecifications")
    translate_resources(whole.blocks("sharedResources"), translation)
    names: list[str] = []
    for module in whole.blocks("moduleSpecifications"):
        module.require("module")
        name = module.text("module", "")[:100]
        if name not in _MODULES:
            module.skip()
            if name == SYNTHESIS:
                _vet_synthesis(module, alone=not translation.study["cohorts"])
        elif name in names:
            module.skip()
            module.fault("module", f"{name} is there twice. Put the second in a file of its own.")
        else:
            # Before Strategus 1.0 these named code to download.
            module.skip("version", "remoteRepo", "remoteUsername")
            module.path = name
            _MODULES[name](module.block("settings"), translation)
        names.append(name)
    if SYNTHESIS in names:
        notes.warnings.append(FOR_COMBINE)
    notes.refuse_unread()
    _drop_idle_analyses(translation.study, notes)
    if translation.study["questions"]:  # HADES injects no effects here.
        translation.study["controls"]["positive_effect_sizes"] = []
        # HADES estimates such a control. As a control here, it would show a blinded effect.
        translation.study["controls"]["overlapping"] = "as_outcome"
    study = {key: value for key, value in translation.study.items() if value}
    not_run = [name for name in dict.fromkeys(names) if name and name not in _MODULES]
    return Translated(
        study, _merged(notes.faults), _merged(notes.warnings), not_run, translation.counts
    )


def _vet_synthesis(module: Block, *, alone: bool) -> None:
    """What only the coordinator follows must not stop a site that has cohorts to build."""
    _, found = syntheses_of(module.raw)
    module.notes.warnings += found.warnings
    if alone:
        module.notes.faults += found.faults
    else:
        module.notes.warnings += [f"{fault} `combine` will refuse it." for fault in found.faults]


def _drop_idle_analyses(study: dict[str, Any], notes: Notes) -> None:
    """Exclusions may leave an analysis no estimate."""
    busy = {
        name
        for question in study["questions"]
        for outcome in (*question["outcomes"], *question.get("negative_outcomes", ()))
        for name in (question | question.get("outcome_settings", {}).get(outcome, {}))["analyses"]
    }
    if idle := [name for name in study["analyses"] if name not in busy]:
        notes.warnings.append(f"analysesToExclude: nothing is left to estimate by {listed(idle)}.")
        study["analyses"] = {
            name: table for name, table in study["analyses"].items() if name in busy
        }
        for question in study["questions"]:
            question["analyses"] = [name for name in question["analyses"] if name in busy]


@lru_cache(maxsize=1)
def translate_text(text: str) -> Translated:
    """For the specification that a study keeps. A ValueError says why it cannot be read."""
    if not isinstance(specification := parse_json(text), dict):
        raise ValueError("it is not a JSON object")
    return translate(specification)


def _merged(messages: list[str]) -> list[str]:
    """A message that holds for many elements of a list is given once, with their numbers."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for message in dict.fromkeys(messages):
        place, _, text = message.partition(": ")
        groups[re.sub(r"\[\d+\]", "[]", place), text].append(place)
    return [f"{_places(places)}: {text}" for (_, text), places in groups.items()]


def _places(places: list[str]) -> str:
    parts = zip(*(re.split(r"(?<=\[)(\d+)(?=\])", place) for place in places), strict=True)
    return "".join(_some(list(dict.fromkeys(each))) for each in parts)


def _some(numbers: list[str]) -> str:
    return ", ".join(numbers[:8]) + ", ..." * (len(numbers) > 8)
