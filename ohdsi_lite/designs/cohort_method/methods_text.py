"""The cohort method, as a paper tells it."""

from ohdsi_lite.designs.common import phrases
from ohdsi_lite.designs.common.phrases import Sentences, Settings, days, share
from ohdsi_lite.io.settings import MAX_DAYS
from ohdsi_lite.report.formats import listing

_IN_BOTH = {
    "truncate": "stayed in the one that they entered first, where their exposure was ended the day "
    "before they entered the other",
    "keep_first": "stayed in the one that they entered first",
    "remove": "were excluded",
    "keep_all": "stayed in both",
}
_WEIGHTS = {
    "att": "estimate the effect in people on the target (ATT)",
    "ate": "estimate the effect in the whole population (ATE)",
    "overlap": "estimate the effect where the cohorts overlap (ATO)",
}
_MODELS = {
    "cox": ("hazard ratio", "Cox model of the time to the first outcome"),
    "poisson": ("rate ratio", "Poisson model of all outcomes"),
    "logistic": ("odds ratio", "logistic model of having the outcome"),
}


def methods(settings: Settings) -> Sentences:
    when = (
        "only while both cohorts were being entered"
        if settings["common_period"]
        else "in any period"
    )
    return {
        "design": "We compared people who started the target with people who started the "
        "comparator, in a cohort design.",
        "exposures": f"We used {phrases.which(settings, 'exposure')}, {when}.",
        "washout": phrases.washout(settings["washout_days"], "the start of exposure"),
        "restrictions": phrases.restrictions(settings, "exposures that started"),
        "both": f"People who entered both cohorts {_IN_BOTH[settings['in_both_cohorts']]}.",
        "prior outcomes": _prior_outcomes(settings),
        "time at risk": _time_at_risk(settings),
        "score": "Propensity scores came from an L1-penalised logistic regression, whose penalty "
        "was chosen by 10-fold cross-validation.",
        "covariates": phrases.covariates(settings["covariates"]),
        "trimming": _trimming(settings.get("trimming")),
        "adjustment": _adjustment(settings["adjustment"]),
        "model": _model(settings),
        "risks": _risks(settings["risk_horizons"]),
    }


def checks(settings: Settings, limits: Settings) -> list[str]:
    chance = (
        " and differed from 0 beyond chance (5% level, Bonferroni-corrected)"
        if limits["balance_rule"] == "beyond_chance"
        else ""
    )
    needs = [
        f"a preference score from 0.3 to 0.7 in at least {share(limits['min_equipoise'])} of each "
        "cohort",
        f"no covariate whose standardized difference reached {limits['max_sdm']:g}{chance}",
    ]
    if limit := limits.get("max_generalizability_sdm"):
        needs.append(
            f"standardized differences below {limit:g} between the people who entered and those "
            "who were compared"
        )
    return needs


def _prior_outcomes(settings: Settings) -> str:
    if not settings["remove_prior_outcomes"]:
        return "People who had had the outcome before were kept."
    reach = settings["prior_outcome_days"]
    back = f", looking back less than {days(reach)} from the start of exposure" * (reach < MAX_DAYS)
    if settings.get("prior_outcomes_before_observation"):
        back += ", even if it was recorded before that period of observation"
    return f"People who had had the outcome before their time at risk were excluded{back}."


def _time_at_risk(settings: Settings) -> str:
    window = settings["time_at_risk"]
    ends = ["at death", "when observation ended"]
    if "study_end" in settings:
        ends.append(f"on {settings['study_end']}")
    repeats = not settings["first_exposure_only"] or settings["in_both_cohorts"] == "keep_all"
    if repeats and settings.get("cut_overlaps"):
        ends.append("when the person's next time at risk began")
    twice = "" if settings.get("cut_overlaps", True) else " Overlapping times at risk both counted."
    if window["max_days"] < MAX_DAYS:
        ends.append(f"{days(window['max_days'])} after it began")
    return (
        f"Time at risk ran {phrases.window(window)}, and stopped early {' or '.join(ends)}; "
        f"people needed at least {days(window['min_days'])} of it.{twice}"
    )


def _trimming(trimming: Settings | None) -> str:
    if trimming is None:
        return "Nobody was trimmed."
    match trimming["method"]:
        case "symmetric":
            kept = (
                f"propensity scores from {trimming['fraction']:g} to {1 - trimming['fraction']:g}"
            )
        case "preference":
            kept = f"preference scores from {trimming['lower']:g} to {trimming['upper']:g}"
        case "weight":
            kept = f"weights of at most {trimming['max_weight']:g}"
        case method:
            kept = (
                f"the range of scores that both had, less the {share(trimming['fraction'])} of "
                f"each who were {'least' if method == 'asymmetric' else 'most'} likely to be in it"
            )
    return f"The cohorts were trimmed to {kept}."


def _adjustment(adjustment: Settings) -> str:
    match adjustment["method"]:
        case "match":
            most, width = adjustment["max_ratio"], adjustment["caliper"]
            ratio = "1:1" if most == 1 else f"in a variable ratio of up to 1:{most}"
            caliper = (
                f"a caliper of {width:g} standard deviations of its logit"
                if width
                else "no caliper"
            )
            return (
                f"People were matched {ratio} on the propensity score, greedily and without "
                f"replacement, with {caliper}."
            )
        case "stratify":
            return f"People were split into {adjustment['strata']} strata at the score's quantiles."
        case "weight":
            cap = f", with weights capped at {c:g}" if (c := adjustment.get("max_weight")) else ""
            whom = _WEIGHTS[adjustment["estimand"]]
            return f"People were weighted by the propensity score to {whom}{cap}."
    return "People were not matched, stratified or weighted on the score."


def _model(settings: Settings) -> str:
    (measure, model), adjustment = _MODELS[settings["outcome_model"]], settings["adjustment"]
    unequal, weighted = adjustment.get("max_ratio", 1) > 1, adjustment["method"] == "weight"
    if adjustment["method"] == "stratify":
        model += ", conditional on the strata"
    elif adjustment.get("conditional", unequal):
        model += ", conditional on the matched sets"
    elif unequal:
        model += ", in which each matched set was a cluster whose comparators shared a weight of 1"
        weighted = True
    if settings["outcome_covariates"]:
        model += ", which adjusted for the covariates under a cross-validated L1 penalty"
    robust = " on each cohort's effective events, scaled to the robust variance" * weighted
    return f"The {measure} came from a {model}, with a 95% profile-likelihood interval{robust}."


def _risks(horizons: list[int]) -> str:
    if not horizons:
        return "No risk differences were estimated."
    when = listing(f"{day:,}" for day in sorted(horizons))
    return (
        f"Uncalibrated risk differences at {when} days were read from Aalen-Johansen curves, with "
        "death as a competing event."
    )
