import math

import pandas as pd
import pytest

from ohdsi_lite.core import Check, Diagnostic, Status, Verdict
from ohdsi_lite.report.formats import RatioInterval
from ohdsi_lite.results.verdict import rule
from ohdsi_lite.run.view.conclusion import Answer, conclude

RAISED = RatioInterval(2.0, 1.5, 2.8, 0.0001)
LOWERED = RatioInterval(0.5, 0.3, 0.8, 0.004)
UNCLEAR = RatioInterval(1.05, 0.81, 1.38, 0.66)
NOTHING = RatioInterval()


def answer(name="a", calibrated=NOTHING, uncalibrated=None, fails=(), **changes):
    uncalibrated = uncalibrated or calibrated
    verdict = {(): Verdict.OPEN, ("mdrr",): Verdict.POOL_ONLY}.get(fails, Verdict.SEALED)
    fields = {
        "analysis": name,
        "measure": "hazard ratio",
        "status": Status.ESTIMATED if uncalibrated.known else Status.BLINDED,
        "verdict": verdict,
        "overridden": bool(fails) and uncalibrated.known,
        "reason": None,
        "uncalibrated": uncalibrated,
        "calibrated": calibrated,
        "diagnostics": [Diagnostic(each, 1, 0.1, Check.FAIL, "") for each in fails],
        "largest_control": 4.0,
        "no_calibration": None,
    }
    return Answer(**fields | changes)


def verdict(*answers):
    return conclude(answers, "drug")


def cautions(*answers):
    return " ".join(verdict(*answers).cautions)


def not_estimable(name="a", **changes):
    return answer(name, status=Status.NOT_ESTIMABLE, reason="There is no event.", **changes)


def test_a_blinded_question_is_ready_if_any_analysis_passes():
    found = verdict(answer("crude", fails=("shared_balance", "ease")), answer("matched"))
    assert found.headline == "Blinded, and ready to be unblinded"
    assert "“matched”" in found.text
    assert "crude" not in found.text
    assert found.cautions == [
        "Analysis “crude”: blinded, since it fails on covariate balance and systematic error."
    ]


def test_a_diagnostic_that_was_not_evaluated_is_named_but_not_called_failed():
    unchecked = [Diagnostic.not_evaluated("ease", 0.25, "No controls.")]
    found = verdict(answer(verdict=Verdict.SEALED, diagnostics=unchecked))
    assert "no analysis is shown to be valid" in found.headline
    assert found.cautions == ["Analysis “a”: blinded, since it lacks a check of systematic error."]


def test_lack_of_power_alone_points_to_pooling():
    found = verdict(answer("a", fails=("equipoise",)), answer("b", fails=("mdrr",)))
    assert found.headline.startswith("Too few events")
    assert "“b”" in found.text
    assert "pooled estimate" in found.text


def test_no_estimate_gives_the_reason_and_the_one_finite_bound():
    found = verdict(not_estimable(uncalibrated=RatioInterval(lower=2.1, upper=math.inf)))
    assert "cannot be estimated" in found.headline
    assert "There is no event. The uncalibrated 95% interval is 2.10 to ∞." in found.cautions[0]


def test_an_effect_that_survives_calibration():
    found = verdict(answer(calibrated=RAISED, uncalibrated=RatioInterval(2.4, 2.0, 2.9, 0)))
    assert found.headline == "Higher risk with drug"
    assert "calibrated hazard ratio is 2.00 (95% interval 1.50 to 2.80)" in found.text
    assert "from 50% higher to 2.8 times as high" in found.text
    assert found.cautions == []


def test_a_significant_result_that_calibration_removes():
    found = verdict(answer(calibrated=UNCLEAR, uncalibrated=RatioInterval(1.27, 1.15, 1.4, 0)))
    assert found.headline == "No clear difference in risk once bias is allowed for"
    assert "looked significant" in found.text
    assert "from 19% lower to 38% higher" in found.text


def test_no_evidence_says_what_the_widest_intervals_allow():
    found = verdict(answer("a", UNCLEAR), answer("b", RatioInterval(1.3, 0.9, 3.04, 0.3)))
    assert found.headline == "No clear evidence of a difference in risk"
    assert "from 19% lower to 3.0 times as high" in found.text
    assert "no effect" not in found.text


def test_an_override_does_not_touch_the_verdict_of_a_passing_analysis():
    passing, forced = answer("matched", UNCLEAR), answer("crude", RAISED, fails=("equipoise",))
    alone, both = verdict(passing), verdict(forced, passing)
    assert (both.headline, both.text) == (alone.headline, alone.text)
    assert both.cautions == ["Analysis “crude”: opened by override, though it fails on equipoise."]


def test_an_override_does_not_stand_in_for_a_passing_analysis_without_an_estimate():
    found = verdict(answer("crude", RAISED, fails=("equipoise",)), not_estimable("matched"))
    assert "cannot be estimated" in found.headline
    assert "2.00" not in found.text


def test_overrides_alone_give_no_reliable_answer():
    found = verdict(answer("crude", RAISED, fails=("equipoise",)))
    assert found.headline == "No reliable answer: opened only by override"
    assert "2.00" in found.text


@pytest.mark.parametrize(
    ("other", "words", "overlap"),
    [
        (LOWERED, "a lower risk", False),
        (RatioInterval(1.6, 0.9, 3, 0.1), "no clear difference", True),
    ],
)
def test_analyses_that_disagree(other, words, overlap):
    found = verdict(answer("a", RAISED), answer("b", other))
    assert found.headline == "The analyses disagree"
    assert f"a higher risk in “a”; {words} in “b”" in found.text
    assert ("overlap" in found.text) == overlap


def test_analyses_that_agree_only_on_the_direction():
    found = verdict(answer("a", RAISED), answer("b", RatioInterval(1.2, 1.1, 1.3, 0)))
    assert found.headline == "Higher risk with drug, but the analyses disagree on its size"


def test_an_uncalibrated_estimate_never_reads_as_calibrated():
    only = answer(uncalibrated=RAISED, no_calibration="Too few controls.")
    assert verdict(only).headline == "Higher risk with drug, but not calibrated"
    assert "the uncalibrated hazard ratio is 2.00" in verdict(only).text
    assert "not for bias. Too few controls." in cautions(only)


@pytest.mark.parametrize(
    ("lower", "upper", "words"),
    [(1.2, math.inf, "no upper limit"), (0, 3, "no lower limit"), (0, math.inf, "any size")],
)
def test_an_unbounded_interval(lower, upper, words):
    only = answer(calibrated=RatioInterval(2, lower, upper, 0.01 if lower else 0.2))
    assert words in verdict(only).text
    assert "unbounded" in cautions(only)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"calibrated": RAISED, "largest_control": 1.5}, "largest positive control (1.5)"),
        ({"calibrated": RAISED, "largest_control": 1.0}, "too few positive controls"),
        ({"calibrated": LOWERED}, "no control has a protective effect"),
        ({"calibrated": RAISED, "uncalibrated": UNCLEAR}, "rests on calibration"),
        ({"calibrated": RatioInterval(1.3, 1.01, 1.7, 0.06)}, "borderline"),
    ],
)
def test_what_the_controls_cannot_vouch_for_is_said(changes, words):
    assert words in cautions(answer(**changes))


UNSURE = [Diagnostic("shared_balance", 0.2, 0.1, Check.INCONCLUSIVE, "")]


@pytest.mark.parametrize("calibrated", [RAISED, UNCLEAR, NOTHING])
def test_an_inconclusive_check_opens_the_text_and_is_not_a_pass(calibrated):
    unsure = answer("a", calibrated, diagnostics=UNSURE)
    found = verdict(unsure, answer("b", calibrated))
    assert found.headline == verdict(answer("a", calibrated)).headline
    assert "covariate balance is inconclusive in “a”" in found.text.split(".")[0]
    assert "pass" not in found.text + unsure.state


def test_the_reason_of_a_blinded_question_names_an_inconclusive_check():
    ruling = rule(pd.DataFrame(each.as_record() for each in UNSURE))
    assert ruling.verdict is Verdict.OPEN
    assert "Inconclusive: covariate balance" in ruling.reason
    assert "pass" not in ruling.reason


def test_the_primary_analysis_alone_answers_and_dissent_is_named():
    found = verdict(answer("a", RAISED), answer("b", UNCLEAR, primary=True))
    assert found.headline == verdict(answer("b", UNCLEAR)).headline
    assert "“a”: it shows a higher risk" in found.cautions[0]


@pytest.mark.parametrize(
    ("limits", "start"),
    [
        ([(17.1, math.inf), (12, math.inf)], "Higher risk, at least 12.00 times"),
        ([(0, 0.2), (0, 0.3)], "Lower risk, at most 0.30 times"),
        ([(0.6, math.inf)], "No clear evidence"),
    ],
)
def test_an_arm_without_events_answers_with_its_limit(limits, start):
    found = verdict(*(answer(str(ends), RatioInterval(math.nan, *ends)) for ends in limits))
    assert found.headline.startswith(start)
    assert RatioInterval(math.nan, *limits[-1]).text in found.text


@pytest.mark.parametrize(("q", "tone"), [(0.002, "effect"), (0.4, "caution")])
def test_a_finding_among_many_says_whether_chance_accounts_for_it(q, tone):
    found = conclude([answer(calibrated=RAISED, q=q)], "drug", opened=20)
    assert (found.tone, "chance" in found.headline) == (tone, q > 0.05)
    assert f"{q:.3f}" in found.text
