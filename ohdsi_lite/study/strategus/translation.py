"""The study file that the translators of the modules write together."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from ohdsi_lite.study.strategus.block import Block

MAX_LABEL = 1_000
_MAX_STEM = 40
_NOBODY = (
    "SELECT person_id AS subject_id, observation_period_start_date AS cohort_start_date "
    "FROM observation_period WHERE 1 = 0"
)


@dataclass
class Translation:
    """The shared resources are read first, so a module finds every cohort here."""

    # In the shape of a study file. A module adds to it.
    study: dict[str, Any] = field(
        default_factory=lambda: {"cohorts": {}, "questions": [], "analyses": {}, "controls": {}}
    )
    # By the specification's cohort id: the study's name for each cohort, subset and control.
    names: dict[int, str] = field(default_factory=dict)
    # By the specification's cohort id too: each negative control's concept.
    controls: dict[int, int] = field(default_factory=dict)
    # Whether an outcome's own look-back and time at risk are used, which HADES never does.
    apply_overrides: bool = False
    counts: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(
            ("cohorts", "subsets", "negative_controls", "comparisons", "cm_analyses"), 0
        )
    )

    def define(self, cohort_id: int, label: str, table: dict[str, Any], stem: str = "") -> str:
        """Adds a cohort, named after `stem` or its label, and its id."""
        name = self.names[cohort_id] = f"{_slug(stem or label)}_{cohort_id}"
        self.study["cohorts"][name] = {"label": as_label(label), "cohort_id": cohort_id} | table
        return name

    def cohort(self, block: Block, key: str) -> str | None:
        """The name of the cohort whose id the key holds. None if it holds none, or is a fault."""
        cohort_id = block.integer(key, None)
        return None if cohort_id is None else self.name(cohort_id, block, key)

    def cohorts(self, block: Block, key: str) -> list[str]:
        return [self.name(each, block, key) for each in block.integers(key)]

    def name(self, cohort_id: int, block: Block, key: str) -> str:
        """HADES finds no rows for an id that nothing defines, and goes on."""
        if cohort_id not in self.names:
            block.warn(
                key,
                f"no cohort has the id {cohort_id}, so it is empty, here as in HADES. "
                "Tell the study's coordinator.",
            )
            nobody = {"sql": {"text": _NOBODY}, "defined_by": []}
            self.define(cohort_id, f"Undefined cohort {cohort_id}", nobody, "undefined")
        return self.names[cohort_id]


def as_label(text: str) -> str:
    return " ".join(text.split())[:MAX_LABEL]


def _slug(label: str) -> str:
    """Without the tags in brackets that ATLAS's names often start with."""
    plain = unicodedata.normalize("NFKD", re.sub(r"^(\s*\[[^]]*\])+", "", label[:MAX_LABEL]))
    words = re.findall(r"[a-z0-9]+", plain.encode("ascii", "ignore").decode().lower())
    stem = "_".join(words)
    if len(stem) > _MAX_STEM:
        stem = stem[: _MAX_STEM + 1].rpartition("_")[0]
    return stem or "cohort"
