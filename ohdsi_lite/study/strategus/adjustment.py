"""A CohortMethod analysis's propensity model, the use of its score, and the outcome model."""

from typing import Any

from ohdsi_lite.study.strategus.block import Block

Table = dict[str, Any]

_ESTIMANDS = {"att": "att", "ate": "ate", "ato": "overlap"}
_SCALES = {"standardized logit": "logit_sd", "standardized": "sd", "propensity score": "score"}
_TRIM_METHODS = ("symmetric", "asymmetric", "reverse asymmetric")
_MOST_MATCHES = 999
_CRUDE = {"method": "none"}


def adjustment_tables(analysis: Block, module: Block, v6: bool) -> Table:
    """The keys propensity, trimming, adjustment, outcome_model and outcome_covariates."""
    score, model = analysis.block("createPsArgs"), analysis.block("fitOutcomeModelArgs")
    if not model:
        analysis.refuse("fitOutcomeModelArgs", "an analysis without an outcome model")
    estimand = _ESTIMANDS[score.choice("estimator", _ESTIMANDS, "att")]
    sets = _sets(analysis, model, v6)
    weights = _weights(analysis, model, estimand)
    if sets and weights:
        model.refuse("inversePtWeighting", "weights together with matched sets or strata")
    table: Table = {"adjustment": sets or weights or dict(_CRUDE)} | _outcome_model(model, v6)
    if trimming := _trimming(analysis, v6, weighted=bool(weights)):
        table["trimming"] = trimming
    fit_on = _fit_on(module)
    if score:
        table["propensity"] = fit_on | _propensity(score)
        if not (sets or weights):
            model.warn(
                "inversePtWeighting",
                "people are not matched, stratified or weighted on the score, so the estimate is "
                "crude, and so is the balance that is judged here.",
            )
    elif sets or weights or trimming:
        analysis.fault("createPsArgs", "missing, though the analysis uses a score. Add it.")
    return table


def _fit_on(module: Block) -> Table:
    for_population = module.flag("refitPsForEveryStudyPopulation", True)
    if not module.flag("refitPsForEveryOutcome", False):
        return {} if for_population else {"fit_on": "entries"}
    if not for_population:
        module.fault(
            "refitPsForEveryOutcome", "it needs refitPsForEveryStudyPopulation to be true."
        )
    return {"fit_on": "each_outcome"}


def _propensity(score: Block) -> Table:
    score.skip(
        "stopOnError"
    )  # a model that fails stops nothing, and its questions have no estimate
    table = _penalty(score) | {
        "max_rows": score.integer("maxCohortSizeForFitting", 250_000),
        "only_ids": score.integers("includeCovariateIds"),
        "exclude_ids": score.integers("excludeCovariateIds"),
    }
    table = {key: value for key, value in table.items() if value}
    if not score.flag("errorOnHighCorrelation", True):
        table["check_correlation"] = False
    return table


def _penalty(model: Block) -> Table:
    """The variance of a Laplace prior, or the folds and repeats that choose it."""
    prior, control = model.block("prior"), model.block("control")
    prior.only("priorType", "laplace")
    prior.only("forceIntercept", False)
    if set(prior.integers("exclude")) - {0}:
        prior.refuse("exclude", "covariates that are left unpenalised")
    variance = prior.number("variance", 1.0)
    # Its other keys tune a solver or its search, which end at the same model.
    control.skip()
    if not prior.flag("useCrossValidation", True):
        if variance <= 0:
            prior.fault("variance", "write a number above 0.")
        return {"variance": variance}
    if not control.flag("autoSearch", True):
        control.refuse("autoSearch", "a grid of variances")
    if control and not control.has("seed"):
        control.warn(
            "seed",
            "the cross-validation has no seed, so HADES's scores differ from run to run. Here "
            "they follow the study's seed.",
        )
    return {"folds": control.integer("fold", 10), "repeats": control.integer("cvRepetitions", 10)}


def _one_of(analysis: Block, *keys: str) -> tuple[str, Block]:
    given = [key for key in keys if analysis.block(key)]
    for key in given[1:]:
        analysis.fault(key, f"it cannot be used together with {given[0]}. Keep one.")
        analysis.block(key).skip()
    key = (given or keys)[0]
    return key, analysis.block(key)


def _sets(analysis: Block, model: Block, v6: bool) -> Table:
    """Matched sets or strata."""
    keys = ["matchOnPsArgs", "stratifyByPsArgs"]
    keys += [] if v6 else ["matchOnPsAndCovariatesArgs", "stratifyByPsAndCovariatesArgs"]
    key, block = _one_of(analysis, *keys)
    conditional = model.flag("stratified", False)
    if not block:
        if conditional:
            model.fault("stratified", "there are no matched sets or strata. Make it false.")
        return {}
    if key.startswith("match"):
        return _matching(
            block, model, block.integers("matchCovariateIds" if v6 else "covariateIds")
        )
    table: Table = {
        "method": "stratify",
        "strata": block.integer("numberOfStrata", 10 if v6 else 5),
    }
    if (base := block.choice("baseSelection", ("all", "target", "comparator"), "all")) != "all":
        table["quantiles_of"] = base
    if exact := block.integers("stratificationCovariateIds" if v6 else "covariateIds"):
        table["exact"] = exact
    if conditional or model.flag("inversePtWeighting", False):
        return table
    model.warn(
        "stratified",
        "it is false, so the strata never reach the outcome model and the estimate is crude, as "
        "in HADES. HADES reports balance as if stratified. Here it is judged as analysed, so the "
        "questions may stay blinded.",
    )
    return dict(_CRUDE)


def _matching(block: Block, model: Block, exact: list[int]) -> Table:
    most = min(block.integer("maxRatio", 1) or _MOST_MATCHES, _MOST_MATCHES)
    table: Table = {
        "method": "match",
        "max_ratio": most,
        "caliper": block.number("caliper", 0.2),
        "conditional": model.flag("stratified", False),
    }
    scale = _SCALES[block.choice("caliperScale", _SCALES, "standardized logit")]
    if exact:
        table["exact"] = exact
        if scale == "logit_sd" and table["caliper"]:
            scale = "logit_sd_on_score"
            block.warn(
                "caliperScale",
                "with exact matching, HADES applies the logit's caliper to the score itself, "
                "which lets in pairs that are far apart. This is followed.",
            )
    if scale != "logit_sd":
        table["caliper_scale"] = scale
    if block.flag("allowReverseMatch", False):
        table["reverse"] = True
    if most > 1 and not table["conditional"]:
        table["weighted"] = False
        model.warn(
            "stratified",
            "it is false under variable-ratio matching. As in HADES, the sets are then neither "
            "conditioned on nor weighted, which leaves confounding. Balance is judged likewise.",
        )
    return table


def _weights(analysis: Block, model: Block, estimand: str) -> Table:
    truncation = analysis.block("truncateIptwArgs")
    cap = truncation.number("maxWeight", 10.0)
    model.skip("bootstrapReplicates")
    weighted, robust = model.flag("inversePtWeighting", False), model.flag("bootstrapCi", False)
    if robust and weighted:
        model.warn("bootstrapCi", "the interval is from the robust variance, not from resampling.")
    elif robust:
        model.refuse("bootstrapCi", "a bootstrap interval without weights")
    elif weighted:
        model.warn(
            "inversePtWeighting",
            "as in HADES, the interval takes the weights for counts, so it need not cover the "
            "truth 95% of the time.",
        )
    table = {"method": "weight", "estimand": estimand, "robust": robust}
    return table | ({"max_weight": cap} if truncation else {}) if weighted else {}


def _trimming(analysis: Block, v6: bool, *, weighted: bool) -> Table:
    """Version 5 has a block for each rule, and version 6 a key."""
    old = [] if v6 else ["trimByPsToEquipoiseArgs", "trimByIptwArgs"]
    name, block = _one_of(analysis, "trimByPsArgs", *old)
    if not block:
        return {}
    method = block.choice("trimMethod", _TRIM_METHODS, "symmetric") if v6 else "tails"
    bounds_key = "equipoiseBounds" if v6 else "bounds"
    rules: list[Table] = []
    if (fraction := block.number("trimFraction", None)) is not None:
        rules.append({"method": method.replace(" ", "_"), "fraction": fraction})
    if len(bounds := block.numbers(bounds_key)) == 2:
        rules.append({"method": "preference", "lower": bounds[0], "upper": bounds[1]})
    elif bounds:
        block.fault(bounds_key, "write two numbers.")
    if (most := block.number("maxWeight", None)) is not None:
        rules.append({"method": "weight", "max_weight": most})
        if not weighted:
            block.refuse("maxWeight", "trimming by weight in a model without weights")
            return {}
    if len(rules) != 1:
        analysis.refuse(name, "trimming by no rule, or by several at once")
    return rules[0] if rules else {}


def _outcome_model(model: Block, v6: bool) -> Table:
    family = model.choice("modelType", ("cox", "logistic", "poisson"), "cox" if v6 else "logistic")
    # These say where the likelihood is written down for pooling, and change no estimate.
    model.skip("profileBounds", "profileGrid")
    if not model.flag("useCovariates", False):
        model.skip("prior", "control", "includeCovariateIds", "excludeCovariateIds")
        return {"outcome_model": family}
    penalty = _penalty(model)
    if penalty.get("folds") != 10:
        model.refuse("prior", "an outcome model's penalty that is not chosen on 10 folds")
    elif penalty["repeats"] > 1:
        model.warn("control", "the outcome model's cross-validation is done once, not repeated.")
    return {"outcome_model": family, "outcome_covariates": True}
