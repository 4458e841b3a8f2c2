"""A study is what to ask. It names no database, so it can be shared."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, SerializeAsAny

from ohdsi_lite.cdm.cohorts.definitions import DISPLAY_KEYS, CohortDefinition
from ohdsi_lite.cdm.cohorts.linking import counting_events, with_inputs
from ohdsi_lite.controls.settings import MAX_CONTROLS, ControlExposure, ControlSettings, Distinct
from ohdsi_lite.designs.settings import AnalysisSettings, DiagnosticThresholds
from ohdsi_lite.incidence.settings import MAX_TABLES, IncidenceSettings
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.settings import ConceptId, Label, Name, Settings
from ohdsi_lite.io.table import read_table
from ohdsi_lite.prediction.on_cdm.settings import PredictionSettings
from ohdsi_lite.stats.calibration import Form, Method
from ohdsi_lite.study.questions import MAX_QUESTIONS, QuestionSettings
from ohdsi_lite.study.subgroups import MAX_SUBGROUPS, SubgroupSettings
from ohdsi_lite.surveillance.settings import SurveillanceSettings

MAX_COHORTS = 20_000
MAX_ANALYSES = 500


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
    table = read_table(path, {"question_id": [], "log_rr": [], "se_log_rr": []})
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


class CalibrationSettings(Settings):
    method: Method = "integrated"
    error_model: Form = "sd"
    # Which kind of control calibrates the questions, in a study that has both.
    controls: Literal["outcomes", "exposures"] | None = None


class PoolingSettings(Settings):
    """What a pool of sites must meet before `combine` shows it."""

    max_i2: Annotated[float, Field(gt=0, le=1)] | None = None
    max_tau: Annotated[float, Field(gt=0)] | None = None


class Study(Settings):
    title: Annotated[str, Field(min_length=1, max_length=1_000)] = "Untitled study"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1
    blind: bool = True
    cohorts: dict[Name, CohortDefinition] = Field(default={}, max_length=MAX_COHORTS)
    questions: list[QuestionSettings] = Field(default=[], max_length=MAX_QUESTIONS)
    benchmark: Benchmark | None = None
    controls: ControlSettings = ControlSettings()
    calibration: CalibrationSettings = CalibrationSettings()
    diagnostics: DiagnosticThresholds = DiagnosticThresholds()
    pooling: PoolingSettings = PoolingSettings()
    analyses: dict[Name, SerializeAsAny[AnalysisSettings]] = Field(
        default={}, max_length=MAX_ANALYSES
    )
    subgroups: dict[Name, SubgroupSettings] = Field(default={}, max_length=MAX_SUBGROUPS)
    surveillance: SurveillanceSettings | None = None
    predictions: dict[Name, PredictionSettings] = Field(default={}, max_length=MAX_ANALYSES)
    incidence: dict[Name, IncidenceSettings] = Field(default={}, max_length=MAX_TABLES)
    # The JSON of the Strategus specification that this study is the translation of.
    specification: str | None = None

    @property
    def calibrates_on_exposures(self) -> bool:
        if self.calibration.controls:
            return self.calibration.controls == "exposures"
        return bool(self.controls.negative_exposures and not self.negative_outcomes())

    @property
    def is_plain(self) -> bool:
        """Whether it runs on plain tables, and not on a CDM."""
        return any(each.is_plain for each in self.cohorts.values())

    def controls_of(self, question: QuestionSettings) -> Sequence[int | str]:
        own = question.negative_outcomes
        return self.controls.negative_outcomes if own is None else own

    def negative_outcomes(self) -> list[int | str]:
        """The study's, and those that a question has of its own."""
        own = (each for question in self.questions for each in question.negative_outcomes or ())
        return list(dict.fromkeys([*self.controls.negative_outcomes, *own]))

    def limits_of(self, analysis: str) -> DiagnosticThresholds:
        settings = self.analyses.get(analysis)  # a benchmark's own method has none
        return (settings and settings.diagnostics) or self.diagnostics

    def cohort_names(self) -> list[str]:
        """The cohorts in use; the file may define more."""
        names = [name for question in self.questions for name in question.cohort_names()]
        if benchmark := self.benchmark:
            names += filter(None, map(benchmark.outcome_cohort, benchmark.reference_set))
        names += [name for each in self.subgroups.values() for name in each.cohort_names()]
        names += [name for each in self.predictions.values() for name in each.cohort_names()]
        names += [name for each in self.incidence.values() for name in each.cohort_names()]
        return list(dict.fromkeys(names))

    def named_controls(self) -> list[str]:
        """The cohorts that serve as negative outcomes."""
        return [each for each in self.negative_outcomes() if isinstance(each, str)]

    def blinded_cohorts(self) -> set[str]:
        """The subsets whose sizes would hint at an effect while every question is blinded."""
        pairs = (
            (arm, outcome)
            for question in self.questions
            for arm in filter(None, (question.target, question.comparator))
            for outcome in question.outcomes
        )
        return counting_events(self.cohorts, pairs) if self.blind else set()

    def cohorts_built(self) -> list[str]:
        """Those in use, those with a cohort_id, and all that they are made from."""
        numbered = [name for name, each in self.cohorts.items() if each.cohort_id is not None]
        listed = (
            each for analysis in self.analyses.values() for each in analysis.covariates.cohorts
        )
        used = [*self.cohort_names(), *self.named_controls(), *numbered]
        return with_inputs([*used, *(each.cohort for each in listed)], self.cohorts)

    def to_json(self) -> str:
        """In the shape of a study file, with defaults filled in and no file left to read."""
        unused = {
            key for key in ("predictions", "incidence", "subgroups") if not getattr(self, key)
        }
        return json.dumps(self.model_dump(mode="json", exclude_none=True, exclude=unused))

    @property
    def protocol_hash(self) -> str:
        """Follows all that is asked. Defaults are left out, so that a new setting keeps it."""
        asked: dict[str, Any] = self.model_dump(
            mode="json", exclude_defaults=True, exclude={"title", "specification"}
        )
        if controls := asked.get("controls", {}).get("negative_outcomes"):
            controls.sort(key=lambda each: (isinstance(each, str), each))
        for cohort in asked.get("cohorts", {}).values():
            for key in DISPLAY_KEYS:
                cohort.pop(key, None)
        for question in asked.get("questions", []):
            question.get("negative_outcomes", []).sort(key=str)
        for labelled in (*asked.get("questions", []), *asked.get("analyses", {}).values()):
            for key in ("label", "id"):
                labelled.pop(key, None)
        for table in asked.get("incidence", {}).values():
            for named in (*table["outcomes"], *table.get("subgroups", ())):
                named.pop("label", None)
        for subgroup in asked.get("subgroups", {}).values():
            subgroup.pop("label", None)
        offset = 0
        for prediction in asked.get("predictions", {}).values():
            offset ^= int(prediction["model"].pop("hash_offset", "0"), 16)
        return f"{int(digest(asked)[:16], 16) ^ offset:016x}"
