"""A validation in plain words."""

import math
from collections.abc import Sequence
from typing import Any

from ohdsi_lite.prediction.results import Development, Validation
from ohdsi_lite.prediction.validate.tables import ENOUGH_PEOPLE
from ohdsi_lite.report.blocks import HIGH_I2, Card
from ohdsi_lite.report.formats import MISSING, counted, listing, number, percent
from ohdsi_lite.stats.intervals import Interval

# O/E or a slope is off if its interval leaves out 1 and its estimate is beyond the first factor.
# It holds if the whole interval is within the second.
MATTERS, TOLERATED = 1.1, 4 / 3
# The calibration curve is off if the ICI is surely above this share of the rarer outcome's risk.
CURVE_OFF = 0.15
OVERFITTED_SLOPE = 0.9
DRIFT_P = 0.05
UNDECIDED = "Inconclusive: no clear fault shows, but the data cannot rule one out"
_RATIOS = ("oe_ratio", "calibration_slope", "oe_ratio_range", "calibration_slope_range")


def figure(value: float, metric: str, *, limit: bool = False) -> str:
    """Small errors and benefits keep two digits, as a rare outcome needs."""
    if metric in _RATIOS:
        return number(value, 2, apart_from=1 if limit else None)
    small = 0 < abs(value) < 0.01
    return number(value, min(1 - math.floor(math.log10(abs(value))), 6) if small else 3)


def with_limits(interval: Interval, metric: str) -> str:
    if math.isnan(interval.estimate):
        return MISSING
    lb, ub = (figure(value, metric, limit=True) for value in (interval.lb, interval.ub))
    return f"{figure(interval.estimate, metric)} ({lb} to {ub})"


def risk_text(risk: float) -> str:
    decimals = 1 if risk >= 0.01 or not risk > 0 else 1 - math.floor(math.log10(100 * risk))
    return number(100 * risk, decimals) + "%"


def verdict(validation: Validation, model: str) -> Card:
    about = validation.about
    auc, oe, slope, ici, ipa = (
        validation.interval(metric, model)
        for metric in ("auc", "oe_ratio", "calibration_slope", "ici", "ipa")
    )
    faults = _faults(oe, slope)
    rarer = min(about.observed_risk, 1 - about.observed_risk)
    counts = {"with": about.events, "known to be without": about.people - about.events - about.lost}
    why = [doubt] if isinstance(doubt := about.doubt, str) else []
    if why:
        tone, headline = "open", "Inconclusive: those lost to follow-up may differ from the rest"
    elif auc.ub < 0.5:
        tone, headline = "caution", "The model ranks these people the wrong way round"
    elif faults:
        tone, headline = "caution", f"The predicted risks are {listing(faults)} for these people"
    elif ici.lb > CURVE_OFF * rarer:
        tone, headline = "caution", "The predicted risks are off in part of their range"
    elif ipa.ub < 0:
        tone, headline = "caution", "The predicted risks do worse than one risk for everyone"
    elif min(counts.values()) < ENOUGH_PEOPLE:
        tone, headline = "open", "Inconclusive: there are too few people to judge the model"
        state = min(counts, key=counts.__getitem__)
        why = [f"The number {state} the event is {counts[state]:,}, and it takes {ENOUGH_PEOPLE}."]
    elif not auc.lb > 0.5:
        tone, headline = "caution", "The model is not shown to rank these people better than chance"
    elif holds(oe) and holds(slope) and ici.ub < (TOLERATED - 1) * rarer:
        tone, headline = "ready", "The predicted risks hold in these people"
    else:
        tone, headline = "open", UNDECIDED

    predicted = validation.models.set_index("model").mean_risk[model]
    findings = [
        *why,
        f"It predicts an average risk of {risk_text(predicted)}, "
        f"and the observed risk is {risk_text(about.observed_risk)}.",
        *allowances(about),
        f"Of one person with the event and one without, it gives the first the higher risk "
        f"{percent(auc.estimate)} of the time; chance is 50%.",
    ]
    if ipa.ub < 0:
        findings.append("Its errors are larger than those of giving everyone the observed risk.")
    return Card(model, tone, headline, findings + _usefulness(validation, model))


def allowances(about: Any) -> list[str]:
    """What was done about deaths and losses. `about` is a row of `sample`."""
    said = []
    if about.death_risk > 0:
        limits = f" ({risk_text(about.death_risk_lb)} to {risk_text(about.death_risk_ub)})"
        said.append(
            f"The risk of dying first is {risk_text(about.death_risk)}"
            f"{limits * (about.death_risk_ub > 0)}, and the dead count as not having the event."
        )
    if about.loss_strata > 1:
        said.append(
            "Some kinds of people were lost to follow-up sooner, so censoring was estimated "
            f"within {about.loss_strata} groups of people alike in that."
        )
    return said


def pooled_verdict(model: str, measures: Sequence[Any]) -> Card:
    """`measures` are rows of `pooled_prediction`."""
    rows = {row.metric: row for row in measures if row.n_sites}
    if not rows:
        return Card(model, "caution", "No site has measures to pool", [])
    found = {metric: Interval(row.estimate, row.lb, row.ub) for metric, row in rows.items()}
    ratios = ("oe_ratio", "calibration_slope")
    auc, oe, slope = (found.get(metric, Interval()) for metric in ("auc", *ratios))
    if any(rows[metric].i2 > HIGH_I2 for metric in ratios if metric in rows):
        tone, headline = "caution", "How well the predicted risks hold differs from site to site"
    elif faults := _faults(oe, slope):
        tone, headline = "caution", f"Over the sites, the predicted risks are {listing(faults)}"
    elif not auc.lb > 0.5:
        tone, headline = "caution", "The model is not shown to rank people better than chance"
    elif holds(oe) and holds(slope):
        tone, headline = "ready", "On average over the sites, the predicted risks hold"
    else:
        tone, headline = "open", UNDECIDED
    finding = (
        f"Pooled over {counted(max(row.n_sites for row in measures), 'site')}, observed over "
        f"expected events is {with_limits(oe, 'oe_ratio')} and the calibration slope "
        f"{with_limits(slope, 'calibration_slope')}; both are 1 where the risks hold. "
        f"The AUC is {with_limits(auc, 'auc')}; chance is 0.5."
    )
    return Card(model, tone, headline, [finding])


def comparison(validation: Validation) -> str:
    first, second = validation.names
    said = []
    for metric, sign, what in (("auc", 1, "ranks people"), ("brier", -1, "predicts overall")):
        gap = validation.difference(metric)
        change = f"{'AUC' if metric == 'auc' else 'Brier'} difference {with_limits(gap, metric)}"
        if gap.lb > 0 or gap.ub < 0:
            how = "better" if sign * gap.estimate > 0 else "worse"
            said.append(f"{second} {what} {how} than {first}: {change}.")
        else:
            said.append(f"Neither clearly {what} better: {change}.")
    return " ".join(said)


def development_verdict(development: Development) -> Card:
    corrected = development.internal.set_index("metric").corrected
    slope, auc = corrected.calibration_slope, corrected.auc
    findings = [
        f"Corrected for optimism, its AUC is {number(auc, 3)} and its calibration slope "
        f"{number(slope, apart_from=OVERFITTED_SLOPE)}; a slope under 1 is overfitting."
    ] * (not math.isnan(slope))
    if math.isnan(slope):
        tone, headline = "open", "The model is fitted, but not checked for overfitting"
    elif slope < OVERFITTED_SLOPE:
        tone, headline = "caution", "The model is overfitted: its risks will be too extreme"
    elif len(development.notices):
        tone, headline = "caution", "The data are thin for this model"
    else:
        tone, headline = "ready", "The model shows little overfitting"

    tests = development.proportional_hazards
    drifting = tests[(tests.period == "horizon") & (tests.p < DRIFT_P)].predictor.tolist()
    if "" in drifting:
        which = listing(filter(None, drifting)) if len(drifting) > 1 else "its predictors"
        findings.append(
            f"The hazard ratios of {which} change before the horizon, so risks at earlier times "
            "deserve less trust."
        )
    lines = development.linearity
    straight = [c for c, each in development.model.predictors.items() if not each.knots]
    if bent := lines[(lines.p < DRIFT_P) & lines.predictor.isin(straight)].predictor.tolist():
        findings.append(f"A straight line fits {listing(bent)} poorly. Consider a spline.")
    if development.model.death:
        findings.append("A second Cox model, of death before the event, is part of every risk.")
    findings += allowances(development.apparent.about)
    findings.append("Validate it on other people before it guides care.")
    return Card(development.model.name, tone, headline, findings)


def _faults(oe: Interval, slope: Interval) -> list[str]:
    return [
        *(["too low" if oe.estimate > 1 else "too high"] * _off(oe)),
        *(["too alike" if slope.estimate > 1 else "too extreme"] * _off(slope)),
    ]


def holds(ratio: Interval) -> bool:
    return ratio.lb > 1 / TOLERATED and ratio.ub < TOLERATED


def _off(ratio: Interval) -> bool:
    return (ratio.lb > 1 and ratio.estimate > MATTERS) or (
        ratio.ub < 1 and ratio.estimate < 1 / MATTERS
    )


def _usefulness(validation: Validation, model: str) -> list[str]:
    about, benefit = validation.about, validation.interval("net_benefit", model).estimate
    if math.isnan(benefit):
        return []
    rival = "treating everyone" if about.treat_all > 0 else "treating nobody"
    gain = 1000 * (benefit - max(about.treat_all, 0))
    start = f"Treating those with a risk of {100 * about.threshold:g}% or more"
    if abs(gain) < 0.05:
        return [f"{start} is no better than {rival}."]
    return [
        f"{start} would find about {number(abs(gain), 1)} {'more' if gain > 0 else 'fewer'} true "
        f"cases, net of false alarms, in 1,000 people than {rival}."
    ]
