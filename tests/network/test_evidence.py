"""Balance, preference scores, follow-up and curves in a bundle: near the truth, and no nearer."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite import InputError, combine, export_bundle, run_study, unblind
from ohdsi_lite.network.bundles import read_bundles
from ohdsi_lite.network.export.evidence import EVIDENCE_TABLES, masked_evidence
from ohdsi_lite.network.typed_csv import as_results
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import open_results
from ohdsi_lite.run.folder_page import folder_page
from ohdsi_lite.stats.survival import Arm
from testbed import studies
from testbed.outputs import undrawn
from tests.network import attacks
from tests.network.attacks import ARMS, MINIMUM
from tests.network.sharing import elsewhere, members_of, resealed, write

pytestmark = pytest.mark.slow

IDS = {"site": "s", "protocol_hash": "p", "analysis": "a", "exposure_id": "e"}
PROTOCOL = {"analyses": {"a": {"design": "cohort_method", "adjustment": {"method": "none"}}}}


def released(people=100, having=(), event_days=(), *, protected=False):
    """Of a target with these people, covariates and events, beside a comparator that is fixed."""
    arms = {
        "target": (people, having, event_days),
        "comparator": (200, [60] * len(having), range(1, 360, 6)),
    }
    sizes, balance, curves, estimate = {}, {}, [], {}
    for arm, (n, counts, days) in arms.items():
        for when in ("before", "scored", "after"):
            sizes[f"{arm}_people_{when}"] = n
            balance |= {f"{arm}_mean_{when}": np.divide(counts, n), f"{arm}_having_{when}": counts}
        time = np.r_[days, np.full(n - len(days), 365)].astype(int)
        curve = Arm(time, np.arange(n) < len(days), np.zeros(n, bool), np.ones(n))
        curves.append(curve.curve(np.array([0, 30, 60, 90, 180, 270, 365])).assign(arm=arm))
        estimate[f"{arm}_outcomes"] = len(days)
    question = {"question_id": "q", "status": "estimated", "protected": protected}
    tables = {
        "study": pd.DataFrame([{"protocol": json.dumps(PROTOCOL)}]),
        "arm_size": pd.DataFrame([sizes | {"design_effect": 1.0}]),
        "covariate_balance": pd.DataFrame(balance).assign(
            covariate_id=range(len(having)), is_binary=True, is_judged=True
        ),
        "kaplan_meier": pd.concat(curves).assign(question_id="q"),
        "estimate": pd.DataFrame([estimate | question]),
    }
    tables = as_results({name: rows.assign(**IDS) for name, rows in tables.items()})
    return masked_evidence(tables, tables, MINIMUM)


def all_alike(outputs):
    return len({tuple(rows.to_csv() for rows in each.values()) for each in outputs}) == 1


def test_balance_is_the_same_whatever_the_small_count():
    assert all_alike(released(having=[k, 40]) for k in range(MINIMUM))
    # Whether few lack one, or have one and not another, neighbouring counts look the same.
    shown = released(having=[*range(96, 101), *range(38, 43)])["covariate_balance"]
    assert shown.target_mean_before.tolist() == [0.95] * 2 + [1] * 3 + [0.4] * 5
    shown = released(having=[3, 41])["covariate_balance"]
    assert shown.target_mean_after.isna().tolist() == [True, False]
    assert shown.sdm_after.tolist() == pytest.approx([-0.83, 0.21], abs=0.01)
    assert "covariate_balance" not in released(people=49, having=[20])


def test_a_curve_is_the_same_for_all_people_and_events_within_their_bands():
    variants = [(100, 10, 0), (104, 10, 4), (102, 14, 1), (101, 12, 3)]
    outputs = [
        released(n, (), [20] * early + [80] * (25 + more - early) + [300] * 10)
        for n, early, more in variants
    ]
    assert all_alike(outputs)
    curve = outputs[0]["kaplan_meier"].query("arm == 'target'")
    assert curve.day.tolist() == [60, 180, 365]
    assert (1 - curve.survival).tolist() == pytest.approx([12 / 102, 27 / 102, 37 / 102], abs=1e-6)


def test_no_step_of_a_curve_nor_what_follows_its_last_holds_few_events():
    rng, seen = np.random.default_rng(0), 0
    for events in range(2, 60, 5):
        days = rng.integers(1, 365, events)
        if "kaplan_meier" in (tables := released(event_days=days)):
            shown = tables["kaplan_meier"].day.unique()
            steps = np.diff([0, *((days <= day).sum() for day in shown), events])
            assert (steps[:-1] >= MINIMUM).all()
            assert steps[-1] == 0 or steps[-1] >= MINIMUM
            seen += 1
    assert seen > 5
    assert not released(event_days=days, protected=True)


@pytest.fixture(scope="module")
def site(made_once, small_cdm):
    @undrawn()
    def fill(folder):
        run_study(studies.write_study(folder), cdm=small_cdm, out=folder / "out", threads=1)
        export_bundle(folder / "out", "North", folder / "blinded.zip")
        unblind(folder / "out", reason="A test", override=True, threads=1)
        for name in ("North", "South"):
            export_bundle(folder / "out", name, folder / f"{name}.zip")

    folder = made_once("evidence", fill)
    with open_results(folder / "out") as results:
        exact = {name: results[name].copy() for name in metadata.tables}
    return folder, exact, read_bundles([folder / "North.zip"])[0].tables


def test_the_attacks_that_undo_exact_evidence_fail_on_a_bundle(site):
    folder, exact, shown = site
    for arm in ARMS:
        people = int(exact["arm_size"][f"{arm}_people_before"].iloc[0])
        rounded = people // MINIMUM * MINIMUM
        assert people != rounded
        for tables, size, leaks in ((exact, people, True), (shown, rounded, False)):
            balance = tables["covariate_balance"].query(
                "analysis == 'crude' and is_binary != False"
            )
            assert attacks.people_from_shares(balance[f"{arm}_mean_before"], rounded) == [size]
            assert bool(len(attacks.few_from_balance(balance, size, arm))) == leaks
    assert attacks.few_from_curves(exact)
    assert len(shown["kaplan_meier"])
    assert not attacks.few_from_curves(shown)
    assert "kaplan_meier.csv" not in members_of(folder / "blinded.zip")


def test_the_evidence_is_near_the_site_s_own(site):
    _, exact, shown = site
    assert all(len(shown[name]) for name in EVIDENCE_TABLES)
    both = shown["covariate_balance"].merge(
        exact["covariate_balance"], on=["analysis", "covariate_id"]
    )
    people = exact["arm_size"].target_people_after.min()
    assert (both.target_mean_after_x - both.target_mean_after_y).abs().max() * people < MINIMUM
    off = (both.sdm_after_x - both.sdm_after_y) / both.se_after_x
    assert abs(off.mean()) < 3 * off.sem() < 3 / np.sqrt(len(off))
    days = shown["follow_up"].merge(exact["follow_up"], on=["analysis", "arm"])
    assert (days.p50_x - days.p50_y).abs().max() <= 2.5
    areas = shown["preference_score"].groupby("analysis").target_density.sum() / 20
    assert areas.tolist() == pytest.approx([1, 1], abs=0.03)
    for row in shown["kaplan_meier"].itertuples():
        own = exact["kaplan_meier"].query("analysis == @row.analysis and arm == @row.arm")
        truth = [np.interp(row.day, own.day, own[name]) for name in ("survival", "lb", "ub")]
        assert [row.survival, row.lb, row.ub] == pytest.approx(truth, abs=(truth[2] - truth[1]) / 2)


def test_the_network_pools_balance_and_shows_each_site(site, tmp_path):
    paths = [
        elsewhere(shutil.copy(site[0] / f"{n}.zip", tmp_path / f"{n}.zip"))
        for n in ("North", "South")
    ]
    combine(paths, out=tmp_path / "out")
    with open_results(tmp_path / "out") as results:
        balance, checks = results["covariate_balance"], results["pool_diagnostic"]
    assert checks[["analysis", "name"]].to_numpy().tolist() == [["stratified", "balance"]]
    se = balance.query("analysis == 'stratified'").groupby("site").se_after.mean()
    assert se["pooled"] == pytest.approx(se["North"] / np.sqrt(2))
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    for name in ("balance", "preference", "risks", "events", "follow_up", "South/table_1"):
        assert f'{name}"' in page
    view = folder_page(tmp_path / "out").values["network"]
    pool = next(each for each in view.pools if each.row.analysis == "stratified")
    anchor = view.place_of(pool, pool.sites[1], "shared_balance")
    assert re.search(rf'id="{anchor}">\s*<figure [^>]*data-name="stratified/balance"', page)
    # The analyses share their preference scores, which are drawn once.
    anchor = view.place_of(pool, pool.sites[1], "equipoise")
    (drawn,) = re.findall(rf'id="{anchor}"><p [^>]*>[^<]*<a href="#(figure-\d+)"', page)
    assert f'<figure id="{drawn}" data-name="crude/preference"' in page


def test_evidence_that_no_site_could_give_is_refused(site, tmp_path):
    members = members_of(site[0] / "North.zip")
    lines = members["follow_up.csv"].splitlines(keepends=True)
    twice = resealed(members | {"follow_up.csv": b"".join([*lines, lines[-1]])})
    with pytest.raises(InputError, match="follow_up"):
        read_bundles([write(tmp_path / "twice.zip", twice)])
