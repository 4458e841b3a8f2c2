import numpy as np
import pandas as pd
import pytest
from pytest import approx  # noqa: PT013

from ohdsi_lite.calibration.interaction import interactions
from ohdsi_lite.core import Verdict
from ohdsi_lite.network.typed_csv import as_results
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.verdict import Ruling, within
from ohdsi_lite.run.view.findings import _is_implied

PROTOCOL = {
    "calibration": {"method": "ml"},
    "subgroups": {"women": {"sex": "female"}, "men": {"sex": "male"}},
}


def contrast(women, men, asked=(0.9, 0.2), men_are="estimated"):
    """`women` and `men` are their controls' log ratios."""
    sides = [
        pd.DataFrame(
            {
                "question_id": [f"q{number}@{name}" for number in range(len(controls) + 1)],
                "log_rr": [own, *controls],
                "true_rr": [np.nan, *[1.0] * len(controls)],
                "status": [status, *["estimated"] * len(controls)],
            }
        ).assign(subgroup=name, control_set=name)
        for name, own, controls, status in zip(
            ("women", "men"), asked, (women, men), ("estimated", men_are), strict=True
        )
    ]
    # In another order on each side.
    rows = pd.concat([sides[0], sides[1][::-1]], ignore_index=True)
    rows = rows.assign(analysis="a", exposure_id="e", se_log_rr=0.1, cluster=None)
    rows = rows.assign(used_for_calibration=True, overridden=False)
    [row] = interactions(rows, PROTOCOL)["interaction"].to_dict("records")
    return row


SHARED = np.linspace(-1, 1, 20)


def test_a_bias_that_both_subgroups_share_cancels():
    row = contrast(SHARED, SHARED)
    # On paper: 0.7 over the root of 0.02 is 4.95 standard errors.
    assert (row["log_rr"], row["se_log_rr"]) == approx((0.7, 0.02**0.5))
    assert (row["p"], row["cal_p"]) == approx((7.43e-7, 7.43e-7), rel=0.02)
    assert row["cal_rr"] == approx(np.exp(0.7), rel=1e-3)


def test_a_difference_that_the_controls_show_too_is_no_interaction():
    row = contrast(SHARED + 0.7, SHARED)
    assert row["p"] < 1e-6
    assert (row["cal_rr"], row["cal_p"]) == approx((1, 1), abs=0.01)


def test_nothing_is_computed_while_a_side_is_blinded_or_calibrated_on_too_few():
    assert contrast(SHARED, SHARED, men_are="blinded").keys().isdisjoint({"log_rr", "p", "cal_p"})
    few = contrast(SHARED[:6], [np.nan, np.nan, *SHARED[2:6]])
    assert few["reason"]
    assert "cal_p" not in few


@pytest.mark.parametrize(
    ("whole", "own", "ruled"),
    [
        ("open", "open", "open"),
        ("open", "sealed", "sealed"),
        ("pool_only", "open", "pool_only"),
        ("pool_only", "sealed", "sealed"),
        ("sealed", "open", "sealed"),
        ("sealed", "pool_only", "sealed"),
    ],
)
def test_a_subgroup_opens_no_further_than_everyone(whole, own, ruled):
    assert within(Ruling(Verdict(whole), ""), Ruling(Verdict(own), "")).verdict == ruled


@pytest.mark.parametrize(
    ("stratum", "implied"), [({}, False), ({"gender_id": 8532}, True), ({"subgroup_id": 1}, True)]
)
def test_incidence_by_strata_implies_a_blinded_subgroup(stratum, implied):
    estimates = pd.DataFrame(
        [("q1", "estimated", 1000), ("q1@women", "blinded", 100)],
        columns=["question_id", "status", "target_subjects"],
    ).assign(site="a", analysis="cm", target="new", outcome="bleed")
    rates = pd.DataFrame([{"subgroup_id": 0, "outcomes": 30} | stratum])
    rows = Lookup(as_results({"estimate": estimates, "incidence": rates}))
    assert _is_implied([*rows("estimate").itertuples()][1], rows) == implied
