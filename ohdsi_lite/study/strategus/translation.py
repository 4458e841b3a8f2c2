"""The study file that the translators of the modules write together."""

from dataclasses import dataclass, field
from typing import Any

from ohdsi_lite.study.strategus.block import Block


@dataclass(frozen=True)
class Control:
    """A row of the negative control resource."""

    concept_id: int
    name: str


@dataclass
class Translation:
    """The shared resources are read first, so a module finds every cohort here."""

    # In the shape of a study file. A module adds to it.
    study: dict[str, Any] = field(
        default_factory=lambda: {"cohorts": {}, "questions": [], "analyses": {}, "controls": {}}
    )
    # By the specification's cohort id: the study's name for each cohort and subset.
    names: dict[int, str] = field(default_factory=dict)
    # By the specification's cohort id too.
    controls: dict[int, Control] = field(default_factory=dict)
    # The control resource's rule, as keys of a cohort, so that a control can be used as one.
    control_rule: dict[str, Any] = field(default_factory=dict)

    def cohort(self, block: Block, key: str) -> str | None:
        """The name of the cohort whose id the key holds. None if it holds none, or is a fault."""
        cohort_id = block.integer(key, None)
        return None if cohort_id is None else self.name(cohort_id, block, key)

    def cohorts(self, block: Block, key: str) -> list[str]:
        return [name for each in block.integers(key) if (name := self.name(each, block, key))]

    def name(self, cohort_id: int, block: Block, key: str) -> str | None:
        """An id that nothing defines is a fault at `key`."""
        if cohort_id not in self.names:
            block.fault(key, f"no cohort has the id {cohort_id}. Add it to sharedResources.")
        return self.names.get(cohort_id)
