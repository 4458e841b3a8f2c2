"""The plain answer for one estimand of a question.

It rests on the primary analysis, or without one on all that fail no diagnostic, and on no other.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ohdsi_lite.core import Check, Diagnostic, Status, Verdict
from ohdsi_lite.designs import DIAGNOSTIC_LABELS
from ohdsi_lite.report.formats import RatioInterval, change, listing, number, p_value

Tone = Literal["effect", "open", "ready", "caution"]
Said = tuple[Tone, str, str]  # with a headline and a text

ALPHA = 0.05
_IMPLIED = "it may be worked out from the figures that are open, so treat it as open."
_SIDES = {1: "a higher risk", -1: "a lower risk", 0: "no clear difference"}


@dataclass(frozen=True)
class Interaction:
    """A subgroup's ratio over that of another."""

    reference: str
    calibrated: RatioInterval
    q: float
    overridden: bool
    reason: str | None

    def as_record(self) -> dict[str, object]:
        ratio = self.calibrated
        return {
            "reference": self.reference,
            "cal_rr": ratio.ratio,
            "cal_ci_95_lb": ratio.lower,
            "cal_ci_95_ub": ratio.upper,
            "cal_p": ratio.p,
            "cal_q": self.q,
            "overridden": self.overridden,
            "reason": self.reason,
        }

    @property
    def text(self) -> str:
        if not self.calibrated.known:
            return f"No test against {self.reference}. {self.reason}"
        return (
            f"{self.calibrated.text} times the ratio in {self.reference}; p for interaction "
            f"{p_value(self.calibrated.p)}{', by override' * self.overridden}."
        )


@dataclass(frozen=True)
class Answer:
    """What one analysis says about one question."""

    analysis: str
    measure: str  # the ratio's name, such as "hazard ratio"
    status: Status
    verdict: Verdict
    overridden: bool
    reason: str | None
    uncalibrated: RatioInterval
    calibrated: RatioInterval
    diagnostics: list[Diagnostic]
    # The largest true ratio that the error model was fitted on: 1 without positive controls.
    largest_control: float
    no_calibration: str | None
    primary: bool = False
    protected: bool = False  # its figures follow from counts that were blurred for release
    q: float = math.nan
    # Opened when it met its diagnostics, by an earlier version, and not by an override.
    lapsed: bool = False
    # What it was first unblinded as, before and after calibration, if that has changed.
    earlier: tuple[RatioInterval, RatioInterval] | None = None
    unsure_sites: Sequence[str] = ()  # in a pool, those with an inconclusive check
    sites: int = 0  # in a pool, how many join
    shared: Sequence[Diagnostic] = ()
    in_subgroup: bool = False
    interaction: Interaction | None = None
    # A blinded subgroup whose effect may be worked out from those that are open.
    implied: bool = False

    @property
    def cleared(self) -> bool:
        """No diagnostic stands in its way, though some may be inconclusive."""
        return self.verdict is Verdict.OPEN

    @property
    def inconclusive(self) -> list[str]:
        return self._labels(Check.INCONCLUSIVE)

    @property
    def shared_checks(self) -> list[tuple[str, Diagnostic]]:
        """With their labels, those that are the same for every outcome."""
        return [(DIAGNOSTIC_LABELS[each.name], each) for each in self.shared]

    @property
    def unmet(self) -> list[tuple[str, Diagnostic]]:
        """With their labels, those that do not pass: first the ones that stand in its way."""
        others = [each for each in self.diagnostics if each.status != Check.PASS]
        others.sort(key=lambda each: each.status == Check.INCONCLUSIVE)
        return [(DIAGNOSTIC_LABELS[each.name], each) for each in others]

    def _labels(self, status: Check) -> list[str]:
        names = (each.name for each in self.diagnostics if each.status == status)
        return [DIAGNOSTIC_LABELS[name] for name in dict.fromkeys(names)]

    @property
    def estimated(self) -> bool:
        return self.status is Status.ESTIMATED

    @property
    def best(self) -> RatioInterval:
        return self.calibrated if self.calibrated.known else self.uncalibrated

    @property
    def shortfall(self) -> str:
        """The diagnostics that it does not pass, to follow its name in a sentence."""
        parts = []
        for status, words in ((Check.FAIL, "fails on"), (Check.NOT_EVALUATED, "lacks a check of")):
            if names := self._labels(status):
                parts.append(f"{words} {listing(names)}")
        otherwise = (
            "waits on the analysis of everyone" if self.in_subgroup else "has no diagnostics"
        )
        return ", and ".join(parts) or otherwise

    @property
    def state(self) -> str:
        if self.status is Status.NOT_ESTIMABLE:
            return "not estimable"
        met = "inconclusive" if self.inconclusive else "passes"
        if self.estimated:
            return self.forced if self.overridden else met
        if self.implied:
            return "not shown, may be implied"
        return {
            Verdict.OPEN: f"blinded, {met}",
            Verdict.POOL_ONLY: "blinded, pool only",
            Verdict.SEALED: "blinded, does not pass",
        }[self.verdict]

    @property
    def forced(self) -> str:
        """Why it is open against its verdict."""
        return "no longer passes" if self.lapsed else "opened by override"

    @property
    def remark(self) -> str:
        """What must stand beside its figures, where the conclusion's cautions do not."""
        remarks = [why_no_estimate(self.status, self.reason)]
        if self.overridden:
            remarks.append(f"{self.forced.capitalize()}: it {self.shortfall}.")
        elif self.estimated and self.inconclusive:
            remarks.append("Inconclusive.")
        if self.earlier:
            before, calibrated = self.earlier
            remarks.append(f"Recomputed: it was {before.text}, calibrated {calibrated.text}.")
        return " ".join(filter(None, remarks))


def why_no_estimate(status: str, reason: str | None) -> str:
    if status == Status.ESTIMATED:
        return ""
    return f"{'Blinded' if status == Status.BLINDED else 'Not estimable'}. {reason}"


Answers = Sequence[Answer]


@dataclass(frozen=True)
class Conclusion:
    tone: Tone
    headline: str
    text: str
    cautions: list[str]
    basis: Answers = ()  # the estimates that it rests on
    inconclusive: Sequence[str] = ()  # the checks of theirs that had too little data to fail
    unsure_at: str = ""  # in a pool, at which sites

    @property
    def weakest_answer(self) -> Answer:
        return max(self.basis, key=lambda answer: answer.best.p)

    @property
    def weakest(self) -> RatioInterval:
        return self.weakest_answer.best

    @property
    def q(self) -> float:
        return next((answer.q for answer in self.basis if not math.isnan(answer.q)), math.nan)


def conclude(answers: Answers, target: str, opened: int = 1) -> Conclusion:
    """`answers` share an estimand. `opened` is how many answers their q-value allows for."""
    voting = [answer for answer in answers if answer.primary] or answers
    cleared = [answer for answer in voting if answer.cleared]
    basis = [answer for answer in cleared if answer.estimated]
    forced = [answer for answer in voting if answer.overridden and answer.estimated]
    if basis:
        tone, headline, text = _among_many(_finding(basis, target), basis, opened)
    elif forced and not cleared:
        tone, headline, text = _unreliable(forced)
    else:
        tone, headline, text = _without_estimate(cleared or voting)
    relied_on = basis or [answer for answer in cleared if answer.status is Status.BLINDED]
    unsure = list(dict.fromkeys(name for answer in relied_on for name in answer.inconclusive))
    sites = sorted({site for answer in relied_on for site in answer.unsure_sites})
    at = f" at {listing(sites) if len(sites) < 4 else f'{len(sites)} sites'}" if sites else ""
    if unsure:
        text = f"{_too_little_data(unsure, relied_on, at)} {text}"
    cautions = [
        *_grouped(answers, _recomputed),
        *_dissent(basis, answers),
        *_grouped(basis if cleared else forced, _limits),
        *_grouped(answers, _standing),
        *subgroup_remarks(answers),
    ]
    return Conclusion(tone, headline, text, cautions, basis, unsure, at)


def chance_findings(opened: int) -> str:
    """To stand beside the answers. Empty where there is at most one."""
    if opened < 2:
        return ""
    expected = number(ALPHA * opened, 2 if opened < 200 else 0)
    return (
        f"There are {opened:,} calibrated answers. If no effect were real, up to "
        f"{expected} of them would be expected to show a difference by chance. "
        "The q-value allows for that: among answers with q below 0.05, at most 5% are expected "
        "to be false findings."
    )


def _too_little_data(checks: list[str], answers: Answers, at: str) -> str:
    some = [answer for answer in answers if answer.inconclusive]
    where = f" in {_names(some)}" if len(some) < len(answers) else ""
    subject = "The checks of {} are" if checks[1:] else "The check of {} is"
    return (
        f"{subject.format(listing(checks))} inconclusive{at}{where}: there were too few data to "
        "show a breach, so bias is not ruled out."
    )


def _among_many(said: Said, basis: Answers, opened: int) -> Said:
    tone, headline, text = said
    if opened < 2 or tone != "effect" or math.isnan(q := basis[0].q):
        return said
    text = f"{text} Allowing for all {opened:,} answers, q is {p_value(q)}."
    if q < ALPHA:
        return tone, headline, text
    return "caution", f"{headline}, which may be chance among {opened:,} answers", text


def _unreliable(forced: Answers) -> Said:
    lapsed = all(answer.lapsed for answer in forced)
    why = "it no longer passes its diagnostics" if lapsed else "opened only by override"
    which = "The primary analysis does not pass" if forced[0].primary else "No analysis passes"
    size = _size(forced, "opened earlier" if lapsed else "opened by override")
    text = f"{which} its diagnostics, so these figures should not guide a decision."
    return "caution", f"No reliable answer: {why}", f"{text} {size} {_allowed(forced)}"


def _dissent(basis: Answers, answers: Answers) -> Iterator[str]:
    """The sensitivity analyses that do not find what the primary one does."""
    if basis and basis[0].primary:
        others = [answer for answer in answers if answer.cleared and answer.estimated]
        differing = [answer for answer in others if answer.best.side != basis[0].best.side]
        yield from _grouped(
            differing, lambda a: [f"it shows {_SIDES[a.best.side]}, unlike the primary analysis."]
        )


def _without_estimate(answers: Answers) -> Said:
    blinded = [answer for answer in answers if answer.status is Status.BLINDED]
    if ready := [answer for answer in blinded if answer.cleared]:
        text = (
            f"No diagnostic fails in {_names(ready)}. The effect has not been computed, "
            "so the design can still be judged without knowing the answer."
        )
        return "ready", "Blinded, and ready to be unblinded", text
    if pooled := [answer for answer in blinded if answer.verdict is Verdict.POOL_ONLY]:
        text = (
            f"No diagnostic but power fails in {_names(pooled)}. The effect stays blinded "
            "here, but these data may join a pooled estimate with those of other sites."
        )
        return "caution", "Too few events for an answer from these data alone", text
    primary = answers[0].primary
    if blinded:
        fails = "The primary analysis does not pass" if primary else "No analysis passes"
        which = "the primary analysis is not" if primary else "no analysis is"
        text = (
            f"{fails} its diagnostics, so an estimate could mislead, and none has been "
            "computed. This says nothing for or against an effect."
        )
        return "caution", f"Blinded: {which} shown to be valid for this question", text
    which = f"No analysis{' without a failed diagnostic' * answers[0].cleared} gives an"
    which = "The primary analysis gives no" if primary else which
    text = f"{which} estimate. That is not evidence of safety or of harm."
    return "caution", "The effect cannot be estimated from these data", text


def _finding(basis: Answers, target: str) -> Said:
    sides = {answer.best.side for answer in basis}
    passing = "that pass their diagnostics" if len(basis) > 1 else "that passes its diagnostics"
    if any(answer.inconclusive for answer in basis):
        passing = "without a failed diagnostic"
    size, allowed = _size(basis, passing), _allowed(basis)
    if len(sides) > 1:
        return "caution", "The analyses disagree", f"{_split(basis)} {size} {allowed}"
    calibrated = all(answer.calibrated.known for answer in basis)
    if side := sides.pop():
        headline = f"{'Higher' if side > 0 else 'Lower'} risk{_one_limit(basis)} with {target}"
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


def _one_limit(basis: Answers) -> str:
    """Where no analysis has an estimate, the limit nearest to 1 is the finding."""
    if not all(answer.best.one_sided for answer in basis):
        return ""
    weakest = min((a.best for a in basis), key=lambda best: max(best.lower, 1 / best.upper))
    return f", {weakest.figure} times as high"


def _split(basis: Answers) -> str:
    parts = [
        f"{words} in {_names(found)}"
        for side, words in _SIDES.items()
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
        where = "the primary analysis" if basis[0].primary else f"the one analysis {which}"
        span = "" if best.one_sided else f" (95% interval {best.span})"
        return f"In {where}, the {name} is {best.figure}{span}."
    bests = [answer.best for answer in basis]
    if any(math.isnan(best.ratio) for best in bests):
        values = f"are {listing(best.figure for best in bests)}"
    else:
        low, *_, high = (best.figure for best in sorted(bests, key=lambda best: best.ratio))
        values = f"are {low} and {high}" if len(bests) == 2 else f"run from {low} to {high}"
        values = f"are all {low}" if low == high and len(bests) > 2 else values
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
        forced = f"{answer.forced} (it {answer.shortfall}), and " if answer.overridden else ""
        yield f"{forced}not estimable. {answer.reason}{span}"
    elif answer.lapsed:
        yield f"it stays unblinded, but no longer passes: it now {answer.shortfall}."
    elif answer.overridden:
        yield f"opened by override, though it {answer.shortfall}."
    elif not answer.cleared:
        yield f"blinded, since it {answer.shortfall}."


def subgroup_remarks(answers: Answers) -> list[str]:
    return _grouped(answers, _as_subgroup)


def _as_subgroup(answer: Answer) -> Iterator[str]:
    if answer.implied:
        yield _IMPLIED
    if answer.estimated and answer.interaction:
        yield answer.interaction.text


def _recomputed(answer: Answer) -> Iterator[str]:
    if answer.earlier:
        before, calibrated = (each.text if each.known else "none" for each in answer.earlier)
        yield (
            "recomputed since it was unblinded, by another version of the software. The estimate "
            f"was then {before}, and calibrated {calibrated}."
        )


def _limits(answer: Answer) -> Iterator[str]:
    """Where an estimate goes beyond what the controls can vouch for."""
    best, largest = answer.best, answer.largest_control
    if answer.protected:
        yield "its figures are blurred to protect small counts, so they are not the site's own."
    if best.one_sided:
        yield "one side of the comparison has no events, so the ratio has a limit and no estimate."
    elif best.unbounded:
        yield "the interval is unbounded, so the size of the effect is not pinned down."
    if not answer.calibrated.known:
        why = f" {answer.no_calibration}" if answer.no_calibration else ""
        yield f"not calibrated, so the interval allows for chance alone and not for bias.{why}"
        return
    if not math.isnan(best.p) and (best.p < ALPHA) != bool(best.side):
        yield (
            f"the calibrated p ({p_value(best.p)}) and interval come from separate fits and "
            "disagree on significance. Treat the result as borderline."
        )
    if best.side and answer.uncalibrated.side != best.side:
        yield "the uncalibrated interval does not show this difference; it rests on calibration."
    if answer.in_subgroup:
        yield "a subgroup has negative controls only, so its bias is taken not to vary with effect."
    elif largest == 1:
        yield "too few positive controls, so bias is assumed to be the same at every effect size."
    elif best.ratio > largest or best.lower > largest:
        yield (
            f"the estimate is beyond the largest positive control ({largest:g}), so its "
            "calibration is an extrapolation."
        )
    elif best.side < 0:
        yield "no control has a protective effect, so this calibration is an extrapolation."


def _grouped(answers: Answers, remarks: Callable[[Answer], Iterable[str]]) -> list[str]:
    """Each remark once, with the analyses that it is about."""
    about: dict[str, list[Answer]] = defaultdict(list)
    for answer in answers:
        for remark in remarks(answer):
            about[remark].append(answer)
    return [about_analyses(_quoted(group), remark) for remark, group in about.items()]


def about_analyses(quoted: Sequence[str], remark: str) -> str:
    return f"{'Analysis' if len(quoted) == 1 else 'Each of'} {listing(quoted)}: {remark}"


def _names(answers: Answers) -> str:
    return listing(_quoted(answers))


def _quoted(answers: Answers) -> list[str]:
    return [f"“{answer.analysis}”" for answer in answers]
