"""The `[benchmark]` table, which makes a study score its analyses on a reference set."""

import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ohdsi_lite.controls.settings import MAX_CONTROLS, ControlExposure, Distinct
from ohdsi_lite.io.settings import ConceptId, Name, Settings
from ohdsi_lite.io.table import UserTable

Label = Annotated[str, Field(min_length=1, max_length=1_000)]


class ReferencePair(ControlExposure):
    # A concept id, unless `Benchmark.outcomes` gives it a cohort.
    outcome_id: ConceptId
    stratum: Label
    # The drug is believed to cause the outcome, by an unknown amount.
    believed_effect: bool = False
    target_name: Label | None = None
    comparator_name: Label | None = None
    nesting_name: Label | None = None
    outcome_name: Label | None = None


class OwnEstimate(Settings):
    question_id: Name
    log_rr: float
    se_log_rr: Annotated[float, Field(gt=0)]


class Benchmark(Settings):
    reference_set: Annotated[list[ReferencePair], Distinct] = Field(
        min_length=1, max_length=MAX_CONTROLS
    )
    outcomes: dict[Name, Name] = Field(default={})
    max_mdrr: Annotated[float, Field(gt=1)] = 1.25
    own_methods: dict[Name, list[OwnEstimate]] = Field(default={})
    # The analysis whose positive controls are exported for a method of one's own.
    export_like: Name | None = None

    def outcome_cohort(self, pair: ReferencePair) -> str | None:
        return self.outcomes.get(str(pair.outcome_id))


def read_own_estimates(path: Path) -> list[dict[str, Any]]:
    """Rows without a finite estimate are left out, and so count as not estimable."""
    table = UserTable(path, {"question_id": [], "log_rr": [], "se_log_rr": []})
    ids, log_rr, se = table.text("question_id"), table.numbers("log_rr"), table.numbers("se_log_rr")
    first = {question: row for row, question in reversed(list(enumerate(ids)))}
    repeated = [row for row, question in enumerate(ids) if first[question] != row]
    table.refuse(repeated, "question_id", "it has a row already. Keep one.")
    table.refuse([row for row, s in enumerate(se) if s < 0], "se_log_rr", "it cannot be negative.")
    return [
        {"question_id": question, "log_rr": estimate, "se_log_rr": error}
        for question, estimate, error in zip(ids, log_rr.tolist(), se.tolist(), strict=True)
        if math.isfinite(estimate) and 0 < error < math.inf
    ]
