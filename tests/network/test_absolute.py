"""Absolute effects from a site's store to its bundle, and on to a network's pool."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from pytest import approx  # noqa: PT013

from ohdsi_lite import InputError, combine, export_bundle, open_results
from ohdsi_lite.network.absolute import pooled_absolute_effects
from ohdsi_lite.network.bundles import read_bundles
from ohdsi_lite.network.export.absolute import check_absolute_effects, masked_absolute_effects
from ohdsi_lite.network.export.noise import Noise
from ohdsi_lite.network.typed_csv import as_results
from testbed.commands import as_json, command
from tests.network.attacks import ARMS, KEY, MINIMUM, between_horizons, verdict
from tests.network.sharing import elsewhere

PEOPLE = 1003


def site(counts, name="North", people=PEOPLE, horizons=(30, 90, 365)):
    """Nobody is censored. `counts` are by outcome, arm and horizon; the first is the question."""
    ids = {"site": name, "protocol_hash": "p", "analysis": "main", "exposure_id": "e"}
    estimates, effects = [], []
    for number, both in enumerate(counts):
        own = ids | {"question_id": str(number)}
        row = own | {"outcome": str(number), "status": "estimated", "control_set": "set"}
        row |= {"true_rr": 1.0, "used_for_calibration": True} if number else {"verdict": "open"}
        by_day = [own | {"day": day, "measure": "risk"} for day in horizons]
        for arm, events in zip(ARMS, both, strict=True):
            row |= {arm: arm, f"{arm}_subjects": people, f"{arm}_outcomes": events[-1]}
            for effect, n in zip(by_day, events, strict=True):
                effect |= {f"{arm}_outcomes": n, f"{arm}_value": n / people, f"{arm}_size": people}
        estimates.append(row)
        effects += by_day
    study = [{"protocol": json.dumps({"calibration": {"method": "integrated"}})}]
    tables = {"study": study, "estimate": estimates, "absolute_effect": effects}
    return as_results({key: pd.DataFrame(rows) for key, rows in tables.items()})


def sent(tables, secret=b"secret"):
    noise = Noise(secret, pd.DataFrame(columns=["cohort", "subject_id", "day"]))
    return masked_absolute_effects(tables, noise, MINIMUM).get("absolute_effect")


@pytest.mark.slow
def test_absolute_effects_give_back_no_count_between_horizons():
    random = np.random.default_rng(1)
    steps = random.integers([0, 1, 1], [30, 9, 9], (1500, 2, 3))
    tables = site(steps.cumsum(axis=2))
    exact, shown = tables["absolute_effect"], sent(tables)
    kept = exact.merge(shown[[*KEY, "day"]])
    assert kept[["target_outcomes", "comparator_outcomes"]].min(axis=None) == MINIMUM
    assert not shown.filter(like="outcomes").size

    def attack(rows, truth):
        guesses = {"count": between_horizons(truth, PEOPLE).round()}
        cells = pd.DataFrame(guesses | {"guess": between_horizons(rows, 1002) - 4})
        return verdict(cells[cells["count"] < MINIMUM], "guess")

    assert attack(exact, exact) > (60, False)
    gain, sure = attack(shown, kept)
    assert gain <= 15
    assert not sure
    # The noise has no drift, and the sizes that leave allow for it.
    both = shown.merge(kept, on=[*KEY, "day"], suffixes=("", "_true")).query("day == 365")
    assert both.target_value.mean() == approx(both.target_value_true.mean(), rel=0.01)
    assert (both.target_size < PEOPLE).mean() > 0.9


def test_neither_the_exact_people_nor_the_day_of_an_event_can_be_read():
    counts = [[(20, 40, 60), (10, 30, 50)]]
    pd.testing.assert_frame_equal(sent(site(counts, people=1000)), sent(site(counts, people=1004)))
    assert sent(site(counts, horizons=(30, 31, 32))).day.tolist() == [32]
    assert not sent(site(counts)).equals(sent(site(counts), b"another"))


def pooled(sites, roles):
    members = {"site": [each["estimate"].site[0] for each in sites], "role": roles}
    members = pd.DataFrame(members).assign(analysis="main", question_id="0")
    answer = members[:1].assign(verdict="open")
    found = pooled_absolute_effects(
        sites, {"pool_member": members, "estimate": answer}, "integrated"
    )
    return next(found["absolute_effect"].itertuples())


def test_the_pool_is_of_all_the_people_and_its_controls_take_out_the_bias():
    def biased(name, people, risk, bias):
        arms = np.array([[3 * risk * bias, risk], *[[0.02 * bias, 0.02]] * 8])
        return site((arms * people).round()[:, :, None], name, people, [365])

    sites = [
        biased("A", 30_000, 0.01, 1.5),
        biased("B", 10_000, 0.03, 1.5),
        biased("C", 9e3, 0.1, 2),
    ]
    row = pooled(sites, ["joins", "joins", "fails"])
    assert (row.n_sites, row.n_negative) == (2, 8)
    assert (row.target_value, row.comparator_value) == approx((0.0675, 0.015))
    assert (row.cal_difference, row.cal_ratio) == approx((0.045, 3), rel=0.01)
    assert row.cal_nnh_lb < 1 / 0.045 < row.cal_nnh_ub
    sites[0]["absolute_effect"] = sites[0]["absolute_effect"][:0]
    assert "80%" in pooled(sites, ["joins"] * 3).reason


@pytest.mark.parametrize(
    "change", [{"target_value": 1.2}, {"target_size": 0.0}, {"day": 30}, {"question_id": "9"}]
)
def test_impossible_absolute_effects_are_refused(change):
    tables = site([[(20, 40, 60), (10, 30, 50)]])
    check_absolute_effects(tables)
    with pytest.raises(InputError, match="absolute effect"):
        check_absolute_effects(
            tables | {"absolute_effect": tables["absolute_effect"].assign(**change)}
        )


def test_only_an_opened_question_has_absolute_effects_and_they_reach_the_network(
    demo_run, tmp_path
):
    blinded, opened = open_results(demo_run.blinded), open_results(demo_run.unblinded)
    assert blinded.absolute_effects.empty
    assert blinded.table("outcome_follow_up").empty
    assert blinded.rates.filter(regex="rate|years|e_value").isna().all(axis=None)
    row = opened.estimates.join(opened.rates.iloc[:, 5:]).iloc[0]
    assert row.target_rate * row.target_person_years == approx(1000 * row.target_outcomes)
    own = opened.absolute_effects.query("measure == 'risk' and day == 90 and not overridden")
    plain = opened.table("risk_difference").merge(own, on=[*KEY, "day"])
    assert plain.lb.tolist() == approx(plain.difference_lb.tolist())

    out = shutil.copytree(demo_run.unblinded, tmp_path / "out")
    bundles = [elsewhere(export_bundle(out, name, tmp_path / f"{name}.zip")) for name in "AB"]
    assert read_bundles(bundles)[0].tables["absolute_effect"].target_outcomes.isna().all()
    network = combine(bundles, out=tmp_path / "network")
    both = network.absolute_effects.merge(own, on=[*KEY, "day", "measure"], suffixes=("", "_own"))
    assert len(both) == len(own) > 0
    assert both.cal_difference.between(both.cal_difference_lb_own, both.cal_difference_ub_own).all()
    assert "absolute_risks" in network.report.read_text("utf-8")
    printed = as_json("results", network.folder, "--absolute")
    assert len(printed) == len(network.absolute_effects)
    assert "to harm" in command("results", out, "--absolute").stdout
