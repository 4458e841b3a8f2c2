"""Reading an evidence-synthesis file, which says how the sites' results are to be pooled."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ohdsi_lite.errors import InputError
from ohdsi_lite.stats.meta import Method, Prior
from ohdsi_lite.study.strategus.block import Block, Notes, listed
from ohdsi_lite.study.strategus.files import read_specification

SYNTHESIS = "EvidenceSynthesisModule"
# HADES's random effects are those of R's meta package, which estimates tau by REML.
_METHODS: dict[str, Method] = {
    "BayesianMetaAnalysis": "bayesian",
    "RandomEffectsMetaAnalysis": "reml",
    "FixedEffectsMetaAnalysis": "fixed",
}
_DESIGNS = {"CohortMethod": "cohort_method", "SelfControlledCaseSeries": "sccs"}
_APPROXIMATIONS = ("normal", "adaptive grid", "grid with gradients")
# By our names: each limit's key, HADES's default, and the one method that HADES judges it for.
_LIMITS = {
    "mdrr": ("mdrrThreshold", 10.0, None),
    "ease": ("easeThreshold", 0.25, None),
    "i2": ("i2Threshold", 0.4, "reml"),
    "tau": ("tauThreshold", 0.6931, "bayesian"),
    "balance": ("sdmThreshold", None, None),
}
_PRIOR_RANGES = ((0.1, 10.0), (0.05, 2.0))  # over which the quadrature has been checked


@dataclass(frozen=True)
class Synthesis:
    """One way to pool. An empty list of ids means all."""

    id: int
    description: str
    design: str
    database_ids: list[str]
    analysis_ids: list[int]
    controls: Literal["outcome", "exposure"]
    method: Method
    by_profiles: bool
    prior: Prior
    limits: dict[str, float]
    balance_alpha: float | None


def read_syntheses(path: Path) -> tuple[list[Synthesis], list[str]]:
    """With warnings. Any other module in the file is for the sites."""
    file = Block(read_specification(path), "", Notes())
    raw = [
        each for each in file.blocks("moduleSpecifications") if each.raw.get("module") == SYNTHESIS
    ]
    if len(raw) != 1:
        raise InputError(
            f"{path} has {len(raw)} modules named {SYNTHESIS}, and `combine` needs one. Give the "
            "study's evidence-synthesis file, or none. Its specification is for `run`."
        )
    found, notes = syntheses_of(raw[0].raw)
    if notes.faults:
        raise InputError(f"{path}: {fault}" for fault in dict.fromkeys(notes.faults))
    return found, list(dict.fromkeys(notes.warnings))


def syntheses_of(module: dict[str, Any]) -> tuple[list[Synthesis], Notes]:
    notes = Notes()
    settings = Block(Block(module, "", Notes()).block("settings").raw, SYNTHESIS, notes)
    settings.require("evidenceSynthesisAnalysisList")
    thresholds = settings.block("esDiagnosticThresholds")
    found = [_synthesis(b, thresholds) for b in settings.blocks("evidenceSynthesisAnalysisList")]
    if len({each.id for each in found}) < len(found):
        settings.fault("evidenceSynthesisAnalysisList", "two analyses have one id. Change one.")
    for name, (key, _, method) in _LIMITS.items():
        unjudged = [each.id for each in found if method and name not in each.limits]
        if unjudged and thresholds.has(key):
            kind = next(kind for kind, ours in _METHODS.items() if ours == method)
            words = (
                f"as in HADES, it limits only a {kind}, and so not synthesis {listed(unjudged)}."
            )
            thresholds.warn(key, words)
    notes.refuse_unread()
    return found, notes


def _synthesis(block: Block, thresholds: Block) -> Synthesis:
    source = block.block("evidenceSynthesisSource")
    block.require("evidenceSynthesisAnalysisId")
    source.require("sourceMethod")
    methods = [_METHODS[kind] for kind in block.texts("attr_class") if kind in _METHODS]
    if len(methods) != 1:
        block.fault("attr_class", f"name one of {', '.join(_METHODS)}.")
    method = methods[0] if methods else "bayesian"
    usual = "normal" if method == "reml" else "adaptive grid"
    by_profiles = source.choice("likelihoodApproximation", _APPROXIMATIONS, usual) != "normal"
    if by_profiles and method == "reml":
        source.refuse("likelihoodApproximation", "profiles in a RandomEffectsMetaAnalysis")
    if not by_profiles:
        source.warn(
            "likelihoodApproximation",
            "a normal approximation leaves out a site with an empty arm, and is biased where "
            "events are few.",
        )
    block.only("alpha", 0.05)
    if block.flag("robust", False):
        block.refuse("robust", "random effects from a t distribution")
    # The posterior is integrated exactly, so there is no chain to set. df is for `robust`.
    block.skip("chainLength", "burnIn", "subSampleFrequency", "seed", "df", "showProgressBar")
    limits = {}
    for name, (key, default, only) in _LIMITS.items():
        if (limit := thresholds.number(key, default)) is not None and limit <= 0:
            thresholds.fault(key, "write a number above 0.")
        if limit and only in (None, method):
            limits[name] = limit
    if (alpha := thresholds.number("sdmAlpha", None)) is not None and not 0 < alpha < 1:
        thresholds.fault("sdmAlpha", "write a number between 0 and 1.")
    number = block.integer("evidenceSynthesisAnalysisId", 0)
    on_exposures = block.choice("controlType", ("outcome", "exposure"), "outcome") == "exposure"
    return Synthesis(
        number,
        block.text("evidenceSynthesisDescription", f"Synthesis {number}"),
        _DESIGNS[source.choice("sourceMethod", _DESIGNS, "CohortMethod")],
        source.texts("databaseIds"),
        source.integers("analysisIds"),
        "exposure" if on_exposures else "outcome",
        method,
        by_profiles,
        _prior(block),
        limits,
        alpha,
    )


def _prior(block: Block) -> Prior:
    if not (given := block.numbers("priorSd")):
        return Prior()
    pairs = zip(given, _PRIOR_RANGES, strict=False)
    if len(given) != 2 or not all(low <= sd <= high for sd, (low, high) in pairs):
        block.refuse("priorSd", "priors other than an SD of 0.1 to 10, and then one of 0.05 to 2")
        return Prior()
    return Prior(*given)
