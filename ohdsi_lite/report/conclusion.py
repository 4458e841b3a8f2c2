"""The plain verdict on a question, from all its analyses.

No analysis is singled out: the verdict rests on all that pass their diagnostics, and on no other.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ohdsi_lite.core import Status, Verdict
from ohdsi_lite.report.answers import Answer
from ohdsi_lite.report.asked import about_analyses
from ohdsi_lite.report.formats import change, listing, p_value, ratio

Tone = Literal["effect", "open", "ready", "caution"]
Answers = Sequence[Answer]


@dataclass(frozen=True)
class Conclusion:
    tone: Tone
    headline: str
    text: str
    cautions: list[str]
    ratios: tuple[float, ...] = ()  # the estimates of the analyses that pass


def conclude(answers: Answers, target: str) -> Conclusion:
    passing = [answer for answer in answers if answer.passes]
    basis = [answer for answer in passing if answer.estimated]
    forced = [answer for answer in answers if answer.overridden and answer.estimated]
    if basis:
        tone, headline, text = _finding(basis, target)
    elif forced and not passing:
        basis, tone, headline = forced, "caution", "No reliable answer: opened only by override"
        text = (
            "No analysis passes its diagnostics, so these figures should not guide a decision. "
            f"{_size(forced, 'opened by override')} {_allowed(forced)}"
        )
    else:
        tone, headline, text = _without_estimate(passing or answers)
    cautions = [*_grouped(basis, _limits), *_grouped(answers, _standing)]
    ratios = tuple(a.best.ratio for a in basis if a.passes and not math.isnan(a.best.ratio))
    return Conclusion(tone, headline, text, cautions, ratios)


def _without_estimate(answers: Answers) -> tuple[Tone, str, str]:
    blinded = [answer for answer in answers if answer.status is Status.BLINDED]
    if ready := [answer for answer in blinded if answer.passes]:
        text = (
            f"The diagnostics are met by {_names(ready)}. The effect has not been computed, "
            "so the design can still be judged without knowing the answer."
        )
        return "ready", "Blinded, and ready to be unblinded", text
    if pooled := [answer for answer in blinded if answer.verdict is Verdict.POOL_ONLY]:
        text = (
            f"Every diagnostic but power is met by {_names(pooled)}. The effect stays blinded "
            "here, but these data may join a pooled estimate with those of other sites."
        )
        return "caution", "Too few events for an answer from these data alone", text
    if blinded:
        text = (
            "No analysis passes its diagnostics, so an estimate could mislead, and none has been "
            "computed. This says nothing for or against an effect."
        )
        return "caution", "Blinded: no analysis is shown to be valid for this question", text
    which = "No analysis that passes its diagnostics" if answers[0].passes else "No analysis"
    text = f"{which} gives an estimate. That is not evidence of safety or of harm."
    return "caution", "The effect cannot be estimated from these data", text


def _finding(basis: Answers, target: str) -> tuple[Tone, str, str]:
    sides = {answer.best.side for answer in basis}
    passing = "that pass their diagnostics" if len(basis) > 1 else "that passes its diagnostics"
    size, allowed = _size(basis, passing), _allowed(basis)
    if len(sides) > 1:
        return "caution", "The analyses disagree", f"{_split(basis)} {size} {allowed}"
    calibrated = all(answer.calibrated.known for answer in basis)
    if side := sides.pop():
        headline = f"{'Higher' if side > 0 else 'Lower'} risk with {target}"
        if not calibrated:
            return "caution", f"{headline}, but not calibrated", f"{size} {allowed}"
        if all(answer.uncalibrated.side == side for answer in basis):
            lead = "The difference remains after allowing for the bias that the controls show."
        else:
            lead = "The difference shows once the bias seen in the controls is allowed for."
        differ = "" if _overlap(basis) else ", but the analyses disagree on its size"
        return "effect", headline + differ, f"{lead} {size} {allowed}"
    if alarms := [answer for answer in basis if answer.uncalibrated.side]:
        lead = (
            f"Before calibration the result looked significant in {_names(alarms)}. Bias of "
            "the size that the controls show, together with chance, could account for it."
        )
        headline = "No clear difference in risk once bias is allowed for"
        return "open", headline, f"{lead} {size} {allowed}"
    lead = "These data do not show a difference, and do not rule one out."
    return "open", "No clear evidence of a difference in risk", f"{lead} {size} {allowed}"


def _split(basis: Answers) -> str:
    findings = {1: "a higher risk", -1: "a lower risk", 0: "no clear difference"}
    parts = [
        f"{words} in {_names(found)}"
        for side, words in findings.items()
        if (found := [answer for answer in basis if answer.best.side == side])
    ]
    overlap = " Their intervals overlap, so they may differ only in precision."
    return f"There is {'; '.join(parts)}.{overlap if _overlap(basis) else ''}"


def _overlap(basis: Answers) -> bool:
    return max(a.best.lower for a in basis) <= min(a.best.upper for a in basis)


def _size(basis: Answers, which: str) -> str:
    kinds = {"calibrated" if answer.calibrated.known else "uncalibrated" for answer in basis}
    measures = {answer.measure for answer in basis}
    name = measures.pop() if len(measures) == 1 else "ratio"
    name = f"{kinds.pop()} {name}" if len(kinds) == 1 else name
    if len(basis) == 1:
        best = basis[0].best
        return (
            f"In the one analysis {which}, the {name} is {ratio(best.ratio)} "
            f"(95% interval {best.span})."
        )
    ratios = [answer.best.ratio for answer in basis if not math.isnan(answer.best.ratio)]
    low, high = ratio(min(ratios, default=math.nan)), ratio(max(ratios, default=math.nan))
    values = f"are {low} and {high}" if len(ratios) == 2 else f"run from {low} to {high}"
    values = f"are all {low}" if low == high and len(ratios) > 2 else values
    return f"In the {len(basis)} analyses {which}, the estimates of the {name} {values}."


def _allowed(basis: Answers) -> str:
    low, high = min(a.best.lower for a in basis), max(a.best.upper for a in basis)
    subject = "The interval allows" if len(basis) == 1 else "Their 95% intervals allow"
    if low == 0 and high == math.inf:
        return f"{subject} an effect of any size, in either direction."
    if high == math.inf:
        return f"{subject} anything from {change(low)} upwards, with no upper limit."
    if low == 0:
        return f"{subject} anything up to {change(high)}, with no lower limit."
    return f"{subject} anything from {change(low)} to {change(high)}."


def _standing(answer: Answer) -> Iterator[str]:
    """Why an analysis is not, or should not be, relied on."""
    if answer.status is Status.NOT_ESTIMABLE:
        only = answer.uncalibrated
        span = f" The uncalibrated 95% interval is {only.span}." if only.known else ""
        forced = f"opened by override (it {answer.shortfall}), and " if answer.overridden else ""
        yield f"{forced}not estimable. {answer.reason}{span}"
    elif answer.overridden:
        yield f"opened by override, though it {answer.shortfall}."
    elif not answer.passes:
        yield f"blinded, since it {answer.shortfall}."


def _limits(answer: Answer) -> Iterator[str]:
    """Where an estimate goes beyond what the controls can vouch for."""
    best, largest = answer.best, answer.largest_control
    if best.unbounded:
        yield "the interval is unbounded, so the size of the effect is not pinned down."
    if not answer.calibrated.known:
        why = f" {answer.no_calibration}" if answer.no_calibration else ""
        yield f"not calibrated, so the interval allows for chance alone and not for bias.{why}"
        return
    if (best.p < 0.05) != bool(best.side):
        yield (
            f"the calibrated p ({p_value(best.p)}) and interval come from separate fits and "
            "disagree on significance. Treat the result as borderline."
        )
    if best.side and answer.uncalibrated.side != best.side:
        yield "the uncalibrated interval does not show this difference; it rests on calibration."
    if largest == 1:
        yield "too few positive controls, so bias is assumed to be the same at every effect size."
    elif best.ratio > largest:
        yield (
            f"the estimate is beyond the largest positive control ({largest:g}), so its "
            "calibration is an extrapolation."
        )
    elif best.side < 0:
        yield "no control has a protective effect, so this calibration is an extrapolation."


def _grouped(answers: Answers, remarks: Callable[[Answer], Iterator[str]]) -> list[str]:
    """Each remark once, with the analyses that it is about."""
    about: dict[str, list[Answer]] = defaultdict(list)
    for answer in answers:
        for remark in remarks(answer):
            about[remark].append(answer)
    return [about_analyses(_quoted(group), remark) for remark, group in about.items()]


def _names(answers: Answers) -> str:
    return listing(_quoted(answers))


def _quoted(answers: Answers) -> list[str]:
    return [f"“{answer.analysis}”" for answer in answers]
