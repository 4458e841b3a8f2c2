"""Whether sites agree."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2

import ohdsi_lite
from ohdsi_lite.report.agreement import agreement, heterogeneity_p


def judged(log_rr, se):
    sites = pd.DataFrame({"database": list("abcde"[: len(log_rr)]), "log_rr": log_rr})
    return ohdsi_lite.meta(sites.assign(se_log_rr=se), method="fixed").agreement


@pytest.mark.parametrize(
    ("log_rr", "se", "answer", "words"),
    [
        ((0.5, 0.55, 0.45), 0.1, "Yes", "each is shown to be within a factor of 2"),
        ((0.5, 0.55, 0.45), (0.1, 0.1, 1), "Yes", "2 of 3 are shown"),
        ((0.0, 0.5, 1.0), 0.1, "No", "from 1.00 at a to 2.72 at c"),
        ((1.0, 1.5, 2.0), 0.1, "No", "Each site's interval lies above 1"),
        # The same estimates, and an I squared of 0, from sites too small to tell.
        ((0.5, 0.5, 0.5), 0.5, "Cannot tell", "too wide to rule out a factor of 2"),
        ((0.0, 0.25), 0.1, "Cannot tell", "(I² 68%), but so could a real difference"),
        ((0.5,), 0.1, "Cannot tell", "It takes two sites"),
    ],
)
def test_the_answer_is_yes_no_or_cannot_tell(log_rr, se, answer, words):
    found = judged(log_rr, se)
    assert found.answer == answer
    assert words in found.reason


def test_two_sites_agree_just_as_far_as_the_interval_of_their_quotient_allows():
    widest = math.log(2) / (1.96 * math.sqrt(2))
    answers = [judged((0.3, 0.3), widest * scale).answer for scale in (0.99, 1.01)]
    assert answers == ["Yes", "Cannot tell"]


def test_i_squared_gives_back_the_p_of_q():
    assert heterogeneity_p(1 - 4 / 11.0, 5) == pytest.approx(chi2.sf(11.0, 4))


def test_sites_without_an_estimate_of_their_own_are_not_said_to_agree():
    assert agreement({"a": (0, 0.1), "b": (0, 0.1), "c": (np.nan, np.nan)}, 0, 4).answer != "Yes"
