"""The new-user cohort method: people who start the target against people who start another."""

from ohdsi_lite.designs import timeline, words
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings
from ohdsi_lite.designs.declaration import COMMON_GAUGES, Design, Gauge
from ohdsi_lite.designs.timeline import Stretch, Timeline
from ohdsi_lite.designs.words import Estimand, Sentences, StoredSettings, days, share
from ohdsi_lite.io.settings import MAX_DAYS
from ohdsi_lite.report.formats import counted, listing
from ohdsi_lite.store.columns import (
    COUNT,
    EFFECT,
    EFFECT_COUNT,
    FLAG,
    ID,
    SETTING,
    SUMMARY,
    TALLY,
    TEXT,
)

RISKS = ["target_risk", "comparator_risk", "difference", "lb", "ub"]
CENTILES = (10, 25, 50, 75, 90)
# Why a living person's time at risk ends. Of two reasons on one day, the first counts.
ENDINGS = {
    "window": "The full time at risk had passed",
    "observation": "Observation ended",
    "study": "The study ended",
    "reentry": "The next time at risk began",
    "exposure": "Exposure ended",
}
_ARMS = ("target", "comparator")
_TABLES = {
    "propensity_summary": {
        "covariates": TALLY,
        "covariates_in_model": TALLY,
        "non_zero": TALLY,
        "penalty": SUMMARY,
        "auc": SUMMARY,
        "equipoise": SUMMARY,
        "target_equipoise": SUMMARY,
        "comparator_equipoise": SUMMARY,
    },
    "propensity_model": {"covariate_id": ID, "covariate_name": TEXT, "coefficient": SUMMARY},
    "preference_score": {
        "preference": SETTING,
        "target_density": SUMMARY,
        "comparator_density": SUMMARY,
    },
    "covariate_balance": {
        "covariate_id": ID,
        "covariate_name": TEXT,
        **dict.fromkeys(["target_mean_before", "comparator_mean_before", "sdm_before"], SUMMARY),
        **dict.fromkeys(["target_mean_after", "comparator_mean_after", "sdm_after"], SUMMARY),
        "se_after": SUMMARY,  # in a bundle or a pool, that of sdm_after
        "covariate_analysis_id": ID,
        "is_binary": FLAG,
        "is_judged": FLAG,  # by the check of balance
        # Those whose first entry has it.
        **{f"{arm}_having_{when}": COUNT for when in ("before", "after") for arm in _ARMS},
    },
    # The same for the values of common measurements that are no covariates.
    "value_balance": {
        "covariate_name": TEXT,
        **dict.fromkeys(["target_mean_before", "comparator_mean_before", "sdm_before"], SUMMARY),
        **dict.fromkeys(["target_mean_after", "comparator_mean_after", "sdm_after"], SUMMARY),
    },
    # Distinct people. The design effect is what the weights do to a difference's variance.
    "arm_size": {
        **{f"{arm}_people_{w}": COUNT for w in ("before", "scored", "after") for arm in _ARMS},
        "design_effect": SUMMARY,
    },
    # A share or mean by arm, the arm's people, and those of them who have the characteristic.
    "table_one": {
        "line": ID,
        "heading": TEXT,
        "characteristic": TEXT,
        "covariate_id": ID,
        "analysis_id": ID,
        "is_binary": FLAG,
        **{
            f"{name}_{when}": kind
            for when in ("before", "after")
            for names, kind in (
                (("target", "comparator", "sdm"), SUMMARY),
                (("target_people", "comparator_people"), COUNT),
                (("target_having", "comparator_having"), COUNT),
            )
            for name in names
        },
    },
    # The covariates in which the people compared differ most from those who entered.
    "generalizability": {
        "covariate_id": ID,
        "covariate_name": TEXT,
        "population": TEXT,
        **dict.fromkeys(["mean_before", "mean_after", "sdm"], SUMMARY),
    },
    # Each arm's effective size under its weights, over its head count.
    "weight_summary": {"target_effective_share": SUMMARY, "comparator_effective_share": SUMMARY},
    # Days at risk by arm and the shares that end for each reason, had nobody died.
    "follow_up": {
        "arm": TEXT,
        **{f"p{centile}": SUMMARY for centile in CENTILES},
        **{f"ended_{why}": SUMMARY for why in ENDINGS},
    },
    # The same as it was seen, up to the first outcome, with counts of entries.
    "outcome_follow_up": {
        "arm": TEXT,
        **{f"p{centile}": EFFECT for centile in CENTILES},
        **{f"ended_{why}": EFFECT_COUNT for why in ("outcome", "death", *ENDINGS)},
    },
    # Aalen-Johansen curves: `survival` is 1 less the risk of the outcome, and death competes.
    "kaplan_meier": {
        "arm": TEXT,
        "day": ID,
        "survival": EFFECT,
        "lb": EFFECT,
        "ub": EFFECT,
        "death_risk": EFFECT,
        "at_risk": EFFECT_COUNT,
        "events": EFFECT_COUNT,  # so far, without weights
    },
    "risk_difference": {
        "day": ID,
        **dict.fromkeys(RISKS, EFFECT),
        **dict.fromkeys([f"death_{column}" for column in RISKS], EFFECT),  # without the outcome
    },
    "proportional_hazards": {"change": EFFECT, "p": EFFECT},
}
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
_CALIPERS = {
    "logit_sd": " standard deviations of its logit",
    "sd": " standard deviations of the score",
    "score": " on the score's own scale",
    "logit_sd_on_score": " standard deviations of its logit, applied to the score itself",
}
_REVERSED = " Where the target was the larger cohort, the two changed roles."
_FITTED_TO = {
    "population": "",
    "entries": " It was fitted to all entries, before any later filter.",
    "each_outcome": " It was fitted anew for each outcome, to the people who had not had it.",
}
_MODELS = {
    "cox": ("hazard ratio", "Cox model of the time to the first outcome"),
    "fine_gray": (
        "subdistribution hazard ratio",
        "Fine-Gray model of the time to the first outcome, with death as a competing event",
    ),
    "poisson": ("rate ratio", "Poisson model of all outcomes"),
    "logistic": ("odds ratio", "logistic model of having the outcome"),
}


def _methods(settings: StoredSettings) -> Sentences:
    when = (
        "only while both cohorts were being entered"
        if settings["common_period"]
        else "in any period"
    )
    return {
        "design": "We compared people who started the target with people who started the "
        "comparator, in a cohort design.",
        "counting": f"We used {words.which(settings, 'exposure')}, {when}.",
        "washout": words.washout(settings["washout_days"], "the start of exposure"),
        "restrictions": words.restrictions(settings, "exposures"),
        "both": f"People who entered both cohorts {_IN_BOTH[settings['in_both_cohorts']]}."
        + _later_filters(settings),
        "eligibility": _prior_outcomes(settings),
        "time at risk": _time_at_risk(settings),
        "score": _score(settings.get("propensity", {}), settings["covariates"]),
        "covariates": words.covariates(settings["covariates"]),
        "trimming": _trimming(settings.get("trimming")),
        "adjustment": _adjustment(settings["adjustment"]),
        "balance": _balance(settings.get("balance", {})),
        "model": _model(settings),
        "risks": _risks(settings["risk_horizons"]),
    }


def _later_filters(settings: StoredSettings) -> str:
    rules, told = settings.get("second_pass", {}), []
    if most := settings.get("max_entries"):
        told.append(f"A cohort with more than {most:,} entries was sampled down to that number.")
    both = {"earliest": "each person's earliest", "remove": "those of people in one cohort only"}
    steps = [
        rules.get("first_exposure_only") and "each person's first in each cohort",
        rules.get("common_period") and "those from the time when both cohorts had entries",
        both.get(rules.get("in_both_cohorts", "")),
        (washout := rules.get("washout_days")) and f"those after {days(washout)} of observation",
    ]
    if kept := [step for step in steps if step]:
        told.append(f"Of the entries that were left we kept {', and then '.join(kept)}.")
    return "".join(f" {sentence}" for sentence in told)


def _score(model: StoredSettings, covariates: StoredSettings) -> str:
    if column := model.get("column"):
        return f"Propensity scores were fitted beforehand, and supplied in the column {column}."
    penalty = f"was chosen by {model.get('folds', 10)}-fold cross-validation"
    if (repeats := model.get("repeats", 1)) > 1:
        penalty += f", done {repeats} times"
    if variance := model.get("variance"):
        penalty = f"was that of a Laplace prior with a variance of {variance:g}"
    told = (
        f"Propensity scores came from an L1-penalised logistic regression, whose penalty {penalty}."
    )
    told += _FITTED_TO[model.get("fit_on", "population")]
    if most := model.get("max_rows"):
        told += f" It used at most {most:,} entries of each cohort."
    for key, verb in (("only_ids", "was limited to"), ("exclude_ids", "left out")):
        if ids := model.get(key):
            told += f" It {verb} {counted(len(ids), 'named covariate')}."
    if "columns" in covariates or covariates.get("values") or covariates.get("age"):
        told += " It was refitted with no penalty on the terms of numbers that it had chosen."
    if forced := model.get("force"):
        told += f" It took {listing(forced)} without a penalty."
    if not model.get("check_correlation", True):
        told += " Covariates were not screened for a high correlation with the treatment."
    return told


def _balance(settings: StoredSettings) -> str:
    told = []
    for key, where in (("overall", "Overall"), ("per_outcome", "Each outcome's")):
        if listed := settings.get(key):
            analyses, ids = listed["analyses"], listed["ids"]
            parts = [f"all of analysis {each}" for each in analyses]
            parts += [counted(len(ids), "named covariate")] * bool(ids)
            told.append(f"{where} balance was judged only on {listing(parts)}.")
    if (whose := settings.get("outcomes", "all")) != "all":
        unjudged = "outcome" if whose == "none" else "control"
        told.append(f"Balance was not judged again for each {unjudged}.")
    return " ".join(told) or "Balance was judged on all covariates, overall and for each outcome."


def _checks(settings: StoredSettings, limits: StoredSettings) -> list[str]:
    level = f"({share(limits.get('balance_alpha', 0.05))} level, Bonferroni-corrected)"
    chance = {
        "beyond_chance": f" and differed from 0 beyond chance {level}",
        "beyond_limit": f" and exceeded it beyond chance {level}",
        "plain": "",
    }[limits["balance_rule"]]
    whom = "both cohorts together" if limits.get("equipoise_rule") == "pooled" else "each cohort"
    least = share(limits["min_equipoise"])
    needs = [
        f"a preference score from 0.3 to 0.7 in at least {least} of {whom}",
        f"no covariate whose standardized difference reached {limits['max_sdm']:g}{chance}",
    ]
    if settings.get("balance", {}).get("unused_values") and "columns" not in settings["covariates"]:
        needs.append("the same of the values of common measurements that were no covariates")
    if limit := limits.get("max_generalizability_sdm"):
        needs.append(
            f"standardized differences below {limit:g} between the people who entered and those "
            "who were compared"
        )
    return needs


def _prior_outcomes(settings: StoredSettings) -> str:
    if not settings["remove_prior_outcomes"]:
        return "People who had had the outcome before were kept."
    reach = settings["prior_outcome_days"]
    back = f", looking back less than {days(reach)} from the start of exposure" * (reach < MAX_DAYS)
    if settings.get("prior_outcomes_before_observation"):
        back += ", even if it was recorded before that period of observation"
    return f"People who had had the outcome before their time at risk were excluded{back}."


def _time_at_risk(settings: StoredSettings) -> str:
    window = settings["time_at_risk"]
    ends = ["at death", "when observation ended"]
    if "study_end" in settings:
        ends.append(f"on {settings['study_end']}")
    repeats = not settings["first_exposure_only"] or settings["in_both_cohorts"] == "keep_all"
    if repeats and settings.get("cut_overlaps"):
        ends.append("when the person's next time at risk began")
    twice = "" if settings.get("cut_overlaps", True) else " Overlapping times at risk both counted."
    if settings.get("next_window") == "by_offset":
        twice += " A person's times at risk were ordered by the days from entry to their start."
    if window["max_days"] < MAX_DAYS:
        ends.append(f"{days(window['max_days'])} after it began")
    return (
        f"Time at risk ran {words.window(window)}, and stopped early {' or '.join(ends)}; "
        f"people needed at least {days(window['min_days'])} of it.{twice}"
    )


def _trimming(trimming: StoredSettings | None) -> str:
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
        case "tails":
            kept = (
                f"all but the {share(trimming['fraction'])} of each who were least likely to be "
                "in it"
            )
        case method:
            kept = (
                f"the range of scores that both had, less the {share(trimming['fraction'])} of "
                f"each who were {'least' if method == 'asymmetric' else 'most'} likely to be in it"
            )
    return f"The cohorts were trimmed to {kept}."


def _adjustment(adjustment: StoredSettings) -> str:
    ids = adjustment.get("exact")
    exact = f", within groups that were equal on {counted(len(ids), 'covariate')}" if ids else ""
    match adjustment["method"]:
        case "match":
            most, width = adjustment["max_ratio"], adjustment["caliper"]
            ratio = "1:1" if most == 1 else f"in a variable ratio of up to 1:{most}"
            caliper = (
                f"a caliper of {width:g}{_CALIPERS[adjustment.get('caliper_scale', 'logit_sd')]}"
                if width
                else "no caliper"
            )
            return (
                f"People were matched {ratio} on the propensity score, greedily and without "
                f"replacement, with {caliper}{exact}.{_REVERSED * adjustment.get('reverse', False)}"
            )
        case "stratify":
            whose = adjustment.get("quantiles_of", "all")
            among = f" in the {whose}" * (whose != "all")
            strata = adjustment["strata"]
            return f"People were split into {strata} strata at the score's quantiles{among}{exact}."
        case "weight":
            cap = f", with weights capped at {c:g}" if (c := adjustment.get("max_weight")) else ""
            whom = _WEIGHTS[adjustment["estimand"]]
            column = adjustment.get("column")
            by = f"the supplied column {column}" if column else "the propensity score"
            return f"People were weighted by {by} to {whom}{cap}."
    return "People were not matched, stratified or weighted on the score."


def _model(settings: StoredSettings) -> str:
    (measure, model), adjustment = _MODELS[settings["outcome_model"]], settings["adjustment"]
    unequal, weighted = adjustment.get("max_ratio", 1) > 1, adjustment["method"] == "weight"
    if adjustment["method"] == "stratify":
        model += ", conditional on the strata"
    elif adjustment.get("conditional", unequal):
        model += ", conditional on the matched sets"
    elif unequal and not adjustment.get("weighted", True):
        model += ", which ignored the matched sets"
    elif unequal and adjustment.get("reverse"):
        model += (
            ", in which each matched set was a cluster whose comparators weighed as its targets"
        )
        weighted = True
    elif unequal:
        model += ", in which each matched set was a cluster whose comparators shared a weight of 1"
        weighted = True
    if settings["outcome_covariates"]:
        model += ", which adjusted for the covariates under a cross-validated L1 penalty"
    robust = " on each cohort's effective events, scaled to the robust variance" * weighted
    if not adjustment.get("robust", True):
        robust = " that took the weights for counts"
    return f"The {measure} came from a {model}, with a 95% profile-likelihood interval{robust}."


def _risks(horizons: list[int]) -> str:
    if not horizons:
        return "No risk differences were estimated."
    when = listing(f"{day:,}" for day in sorted(horizons))
    return (
        f"Risks and restricted mean times lost at {when} days were read from Aalen-Johansen "
        "curves, with death as a competing event. Their differences and ratios were calibrated by "
        "correcting the comparator's figure for the bias of the negative controls' at that time."
    )


def _estimand(settings: StoredSettings) -> Estimand:
    if not settings["remove_prior_outcomes"]:
        outcomes = "with or without the outcome before"
    elif (reach := settings["prior_outcome_days"]) < MAX_DAYS:
        outcomes = f"without the outcome in the past {days(reach)}"
    else:
        outcomes = "without the outcome before"
    least, most = (settings["time_at_risk"][key] for key in ("min_days", "max_days"))
    bounds = f" and for at least {days(least)}" * (least > 1)
    bounds += f" and for at most {days(most)}" * (most < MAX_DAYS)
    return words.estimand(settings, words.COMPARATOR, outcomes, bounds)


def _timeline(settings: StoredSettings) -> Timeline:
    window, reach = settings["time_at_risk"], settings["prior_outcome_days"]
    most = f", to at most {days(window['max_days'])} after it starts" * (
        window["max_days"] < MAX_DAYS
    )
    at_risk = timeline.between_ends("at risk", f"Time at risk{most}", window)
    washout = max(settings["washout_days"], settings.get("second_pass", {}).get("washout_days", 0))
    stretches = [*timeline.washout(washout), *timeline.first_only(settings, "exposure")]
    first = timeline.day(1 - reach) if reach < MAX_DAYS else timeline.FIRST_OBSERVED
    last = at_risk.first._replace(days=at_risk.first.days - 1)
    if settings["remove_prior_outcomes"] and (last.anchor == "end" or last.days > -reach):
        even = ", even before observation" * settings.get("prior_outcomes_before_observation", 0)
        stretches.append(Stretch("eligibility", f"No outcome{even}", first, last))
    stretches += [*timeline.look_backs(settings["covariates"]), at_risk]
    return Timeline(timeline.FIRST_EXPOSURE_DAY, stretches)


DESIGN = Design(
    settings=CohortMethodSettings,
    analysis="ohdsi_lite.designs.cohort_method.comparison.Comparison",
    of_subgroup="ohdsi_lite.designs.cohort_method.subgroup.SubgroupComparison",
    view="ohdsi_lite.designs.cohort_method.view.ComparisonView",
    template="designs/cohort_method.html",
    needs_comparator=True,
    tables=_TABLES,
    deaths={
        "kaplan_meier": ["death_risk"],
        "risk_difference": [f"death_{column}" for column in RISKS],
        "outcome_follow_up": [name for name in _TABLES["outcome_follow_up"] if name != "arm"],
    },
    most_matches=lambda settings: settings["adjustment"].get("max_ratio", 1),
    matches_both_ways=lambda settings: settings["adjustment"].get("reverse", False),
    is_crude=lambda settings: settings["adjustment"]["method"] == "none",
    estimand=_estimand,
    gauges={
        "equipoise": Gauge(
            "equipoise",
            "share in equipoise",
            "The share of people who might as well have had either treatment. When it is low, the "
            "arms are different kinds of patients, and adjustment cannot make them alike.",
            passes="at least",
            is_share=True,
            exported=True,
        ),
        "shared_balance": Gauge(
            "covariate balance",
            "largest standardized difference",
            "How far the arms differ, as analysed, on what was recorded before treatment. A "
            "difference that remains can pass for an effect.",
            exported=True,
        ),
        "balance": Gauge(
            "covariate balance for this outcome",
            "largest standardized difference",
            "Covariate balance again, among just the people compared for this outcome.",
            exported=True,
        ),
        "value_balance": Gauge(
            "balance of unused values",
            "largest standardized difference",
            "How far the arms differ, as analysed, in the values of common measurements that the "
            "score did not use. Such a value can confound an outcome and none of the controls.",
        ),
        **COMMON_GAUGES,
        "generalizability": Gauge(
            "generalizability",
            "largest standardized difference",
            "How far the people compared differ from those who entered the study. When it is "
            "large, the result may be right and still not hold for the others.",
            exported=True,
        ),
    },
    people="on the target / on the comparator",
    events="on the target / on the comparator",
    measure=lambda settings: _MODELS[settings["outcome_model"]][0],
    methods=_methods,
    checks=_checks,
    timeline=_timeline,
)
