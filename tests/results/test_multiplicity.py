import math

import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control

from ohdsi_lite.designs import DESIGNS, estimand_of
from ohdsi_lite.results.multiplicity import with_q_values


def settings(design="cohort_method", **changes):
    parsed = DESIGNS[design].settings.model_validate({"design": design} | changes)
    return parsed.model_dump(mode="json", exclude_none=True)


ANALYSES = {
    "matched": settings(),
    "weighted": settings(adjustment={"method": "weight"}),
    "women": settings(sex="female"),
}


def row(outcome, p, analysis="matched", **changes):
    asked = {"analysis": analysis, "exposure_id": "e", "outcome": outcome, "cal_p": p}
    found = {"verdict": "open", "status": "estimated", "cal_ci_95_lb": 0.9, "cal_ci_95_ub": 3.0}
    return asked | found | changes


def q_values(*rows, analyses=ANALYSES):
    return with_q_values(pd.DataFrame(rows), analyses).cal_q.tolist()


def test_q_values_are_benjamini_and_hochbergs():
    p = np.random.default_rng(1).beta(0.3, 1, 40).round(2)
    assert q_values(*(row(*each) for each in enumerate(p))) == pytest.approx(
        false_discovery_control(p)
    )


def test_an_answer_is_one_test_which_its_weakest_analysis_decides():
    rows = [row("a", 0.001), row("a", 0.01, "weighted"), row("a", 0.2, "women"), row("b", 0.9)]
    assert q_values(*rows) == pytest.approx([0.03, 0.03, 0.3, 0.9])
    named = ANALYSES | {"matched": settings(primary=True)}
    assert q_values(*rows, analyses=named) == pytest.approx(
        [0.003, math.nan, 0.3, 0.9], nan_ok=True
    )


def test_analyses_that_point_opposite_ways_find_nothing():
    lowered = row("a", 0.001, "weighted", cal_ci_95_lb=0, cal_ci_95_ub=0.5)
    assert q_values(row("a", 0.001), lowered) == [1, 1]


def test_controls_overrides_and_blinded_questions_are_not_tests():
    others = [
        row("control", 0.5, verdict=None),
        row("forced", 0.5, verdict="sealed"),
        row("blinded", math.nan, status="blinded"),
    ]
    assert q_values(row("a", 0.04), *others) == pytest.approx([0.04, *[math.nan] * 3], nan_ok=True)


@pytest.mark.parametrize("design", DESIGNS)
def test_an_estimand_follows_the_people_and_the_time_at_risk(design):
    changes = [
        {},
        {"sex": "male"},
        {"min_age": 65},
        {"study_end": "2020-01-01"},
        {"washout_days": 0},
        {"time_at_risk": {"end": "cohort_start + 365"}},
    ]
    analyses = {str(n): settings(design, **each) for n, each in enumerate(changes)}
    assert len({estimand_of(name, analyses).describe() for name in analyses}) == len(changes)
    other_method = {"0": settings(design, covariates={"include": ["demographics"]})}
    assert estimand_of("0", other_method) == estimand_of("0", analyses)


def test_cases_compared_with_others_and_with_themselves_are_two_estimands():
    analyses = {design: settings(design) for design in ("case_control", "case_crossover")}
    assert len({estimand_of(name, analyses) for name in analyses}) == 2
