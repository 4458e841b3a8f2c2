"""Each guarantee on the steward's page about estimates, tried as a curious coordinator would."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx  # noqa: PT013

from docs.generate.data import guarantees
from ohdsi_lite import InputError, export_bundle, read_results, run_study, unblind
from ohdsi_lite.core import LikelihoodProfile
from ohdsi_lite.network.bundles import read_bundles
from ohdsi_lite.network.export.noise import SECRET_VARIABLE, Cell, Noise
from ohdsi_lite.network.export.protection import protect
from ohdsi_lite.stats.calibration import fit_calibration
from ohdsi_lite.stats.profile import GRID
from testbed.outputs import undrawn
from testbed.studies import write_study
from tests.network.attacks import ARMS, KEY, MINIMUM, STUDY, masked_counts, rare_outcomes, verdict
from tests.network.sharing import members_of

pytestmark = pytest.mark.slow
ATTACKS = ["by_profile", "by_interval", "by_subtraction", "by_averaging"]
FIGURES = ["log_rr", "se_log_rr", "ci_95_lb", "ci_95_ub", "target_outcomes", "comparator_outcomes"]


def exported(folder, **options):
    return read_bundles([export_bundle(folder, "North", folder.parent / "n.zip", **options)])[0]


@pytest.fixture(scope="module")
def site(made_once):
    """A small study of all five designs, exported as by default and with exact profiles."""

    @undrawn()
    def fill(folder):
        rare_outcomes(1).write(folder / "cdm")
        (folder / "study.toml").write_text(STUDY)
        (folder / "site.toml").write_text("exact_profiles = true")
        given = {"cdm": folder / "cdm", "out": folder / "out", "threads": 1}
        run_study(folder / "study.toml", **given)
        unblind(folder / "out", reason="A test", override=True, threads=1)
        export_bundle(folder / "out", "North", folder / "default.zip")
        run_study(folder / "study.toml", site=folder / "site.toml", **given)
        export_bundle(folder / "out", "North", folder / "exact.zip")

    return made_once("protection", fill)


@pytest.fixture(scope="module")
def truth(site):
    return read_results(site / "out")


@pytest.fixture(scope="module")
def bundle(site):
    return read_bundles([site / "default.zip"])[0].tables


def test_the_attacks_succeed_on_exact_profiles_and_the_steward_is_told_first(site, truth):
    cells = masked_counts(read_bundles([site / "exact.zip"])[0].tables, truth)
    assert all(verdict(cells, a)[0] > 15 for a in ("by_profile", "by_interval", "by_averaging"))
    for _, of_analysis in cells.groupby("analysis"):
        gain, sure = verdict(of_analysis, "by_profile")
        assert gain > 15
        assert sure
    page = members_of(site / "exact.zip")["steward.html"].decode()
    assert page.index("exact_profiles") < page.index("The bundle holds")
    assert 'id="protected"' not in page
    assert "exact_profiles" not in members_of(site / "default.zip")["steward.html"].decode()


@pytest.mark.parametrize("attack", ATTACKS)
def test_no_attack_gains_15_points_or_is_ever_sure(bundle, truth, attack):
    cells = masked_counts(bundle, truth)
    assert cells.analysis.value_counts().min() > 50
    assert cells.analysis.nunique() == 7
    for _, each in [("all", cells), *cells.groupby("analysis")]:
        gain, sure = verdict(each, attack)
        assert gain <= 15
        assert not sure


def test_an_estimate_on_a_small_count_is_protected_and_tells_only_fewer_or_more(bundle, truth):
    rows = bundle["estimate"].merge(truth, on=KEY, suffixes=("", "_true"))
    small = rows[[f"{arm}_informative_true" for arm in ARMS]].astype(float) < MINIMUM
    assert rows.protected[small.any(axis=1)].all()
    assert rows.target_days[rows.protected].isna().all()
    # Whatever the two counts, a curve has one of four shapes: fewer or more, in each arm.
    thin = rows[small.all(axis=1) & (rows.analysis == "crude")]
    ends = bundle["likelihood_profile"].merge(thin[KEY]).groupby(KEY).log_likelihood
    shapes = 2 * (ends.first() < -0.4) + (ends.last() < -0.4)
    thin = thin.set_index(KEY)
    counts = (10 * thin.target_outcomes_true + thin.comparator_outcomes_true).astype(int)
    table = pd.crosstab(counts, shapes)
    assert table.shape[1] == 4
    assert ((table > 0).sum() >= 5).all()


def test_exact_counts_are_true_and_never_a_few_apart(bundle, truth):
    rows = bundle["estimate"].merge(truth, on=KEY, suffixes=("", "_true"))
    exact = rows[~rows.protected & rows.log_rr.notna()]
    near = rows[rows.protected & (rows.filter(like="informative_true").min(axis=1) >= MINIMUM)]
    assert min(len(exact), len(near)) > 20
    assert (near.target_outcomes != near.target_outcomes_true).mean() > 0.5
    for arm in ARMS:
        assert exact[f"{arm}_outcomes"].tolist() == exact[f"{arm}_outcomes_true"].tolist()
    np.testing.assert_allclose(exact.log_rr, exact.log_rr_true, atol=0.01)
    np.testing.assert_allclose(exact.log_rr, exact.log_rr.round(3), atol=1e-12)
    for _, counts in exact.groupby("outcome").target_outcomes:
        assert not any(0 < abs(a - b) < MINIMUM for a, b in itertools.combinations(counts, 2))


def test_a_large_study_leaves_with_its_exact_events_and_ratio(demo_run, tmp_path):
    out = shutil.copytree(demo_run.unblinded, tmp_path / "out")
    own = read_results(out).query("verdict == 'open'").drop_duplicates("question_id")
    rows = exported(out).tables["estimate"].merge(own, on=KEY, suffixes=("", "_true"))
    assert len(rows) >= 2
    for name, tolerance in (("target_outcomes", 0), ("rr", 1e-3), ("cal_rr", 0.03)):
        assert rows[name].tolist() == approx(rows[f"{name}_true"].tolist(), rel=tolerance)


@undrawn()
def test_the_calibration_follows_from_the_released_rows_alone(small_run, small_cdm, tmp_path):
    study = write_study(tmp_path, ("[controls]", '[calibration]\nmethod = "ml"\n[controls]'))
    run_study(study, cdm=small_cdm, out=small_run, threads=1)
    tables, own = exported(small_run, min_cell_count=50).tables, read_results(small_run)
    assert tables["estimate"].protected.any()
    for model in tables["calibration"].itertuples():
        fits = [
            fit_calibration(
                rows[(rows.analysis == model.analysis) & (rows.true_rr == 1)]
                .query("used_for_calibration")
                .assign(true_log_rr=0.0, family=None),
                method="ml",
            ).null.mean
            for rows in (tables["estimate"], own)
        ]
        assert model.null_mean == approx(fits[0], abs=1e-6)
        assert model.null_mean != approx(fits[1], abs=1e-3)


@undrawn()
def test_repeats_draw_the_same_noise_and_only_the_secret_changes_it(
    small_run, small_cdm, tmp_path, monkeypatch
):
    def figures(folder):
        rows = exported(folder, min_cell_count=60).tables["estimate"]
        return rows.query("analysis == 'crude' and protected")[FIGURES].reset_index(drop=True)

    first = figures(small_run)
    assert len(first) >= 5
    study = write_study(tmp_path, ("[cohorts]", "seed = 99\n[cohorts]"))
    run_study(study, cdm=small_cdm, out=tmp_path / "again", threads=1)
    other = shutil.copytree(tmp_path / "again", tmp_path / "other")
    pd.testing.assert_frame_equal(figures(tmp_path / "again"), first)

    (tmp_path / "secret").write_text("1" * 64)
    monkeypatch.setenv(SECRET_VARIABLE, str(tmp_path / "secret"))
    pd.testing.assert_frame_equal(figures(small_run), first)  # a run keeps its first secret
    assert not figures(other).equals(first)
    assert not any(b"1" * 32 in each for each in members_of(tmp_path / "n.zip").values())


def curves_sent(rows, minimum=MINIMUM):
    """`rows` have a verdict (None for a control), the events of each arm, and an offset."""
    estimates, profiles = [], {}
    for number, (ruled, a, b, offset) in enumerate(rows):
        row = {"analysis": "cm", "exposure_id": "e", "question_id": str(number), "verdict": ruled}
        row |= {"kind": ("cm", ""), "outcome": str(number), "true_rr": np.nan if ruled else 1.0}
        for arm, events in zip(ARMS, (a, b), strict=True):
            row |= {arm: arm, f"{arm}_subjects": 500}
            row |= {f"{arm}_outcomes": events, f"{arm}_informative": events}
        estimates.append(row)
        height = a * (GRID + offset) - (a + b) * np.logaddexp(0, GRID + offset)
        slope = a - (a + b) / (1 + np.exp(-GRID - offset))
        profiles["cm", str(number)] = LikelihoodProfile(GRID, height - height.max(), slope)
    noise = Noise(b"secret", pd.DataFrame(columns=["cohort", "subject_id", "day"]))
    estimates = pd.DataFrame(estimates)
    sent = protect(estimates, profiles, pd.Series(True, estimates.index), noise, minimum)
    return {int(number): each.estimate.profile for (_, number), each in sent.items()}


@pytest.mark.parametrize("control", [(2, 1), (30, 20)])
def test_unblinding_changes_no_curve_that_has_left_so_none_shows_that_it_has_no_events(control):
    rounds = [
        [(None, *control, 0.0), *[(None, 0, 0, 0.0)] * 8],
        [("pool_only", 1, 3, 1.0), *[("pool_only", 0, 0, 0.0)] * 8],
        [("sealed", 3, 1, -1.0)],
    ]
    *earlier, last = map(curves_sent, itertools.accumulate(rounds))
    for sent in earlier:
        assert len(sent) >= 8
        for number, curve in sent.items():
            np.testing.assert_array_equal(curve.slope, last[number].slope)


def test_an_export_with_another_minimum_gives_the_same_answers_to_fewer_or_more():
    def answers(minimum):
        curves = curves_sent([(None, 1, 1, 0.0)] * 30, minimum).values()
        return [tuple(curve.log_likelihood[[0, -1]] < -0.4) for curve in curves]

    assert len(set(answers(5))) == 4
    assert answers(5) == answers(6)


def test_a_secret_is_made_once_outside_the_folder_and_a_damaged_one_is_refused(
    small_run, tmp_path, monkeypatch
):
    other, file = shutil.copytree(small_run, tmp_path / "other"), tmp_path / "settings" / "secret"
    monkeypatch.setenv(SECRET_VARIABLE, str(file))
    exported(small_run)
    assert (len(file.read_text()), file.stat().st_mode & 0o077) == (64, 0)
    file.write_text("")
    with pytest.raises(InputError, match="under 32 characters"):
        exported(other)


def test_draws_follow_the_people_and_overlapping_cohorts_are_near():
    people = {"a": range(10), "most of a": range(8), "b": range(10, 20)}
    events = {"bleed": [3, 5, 12], "bleed, reworded": [3, 5], "stroke": [4]}
    entries = [(name, each, 7) for name, ids in (people | events).items() for each in ids]
    noise = Noise(b"secret", pd.DataFrame(entries, columns=["cohort", "subject_id", "day"]))
    cell, twin = Cell("a", "bleed"), Cell("most of a", "bleed, reworded")
    assert noise.draw(cell) == noise.draw(twin)
    others = [Cell("b", "bleed"), Cell("a", "stroke"), Cell("a", "bleed", exposed=False)]
    assert len({noise.draw(each) for each in (cell, *others)}) == 4
    assert noise.sharing_events(cell) & events.keys() == {"bleed", "bleed, reworded"}
    families = noise.families(people)
    assert families["a"] == families["most of a"] != families["b"]


def test_power_is_not_disclosed_where_it_would_settle_two_small_counts(bundle, truth):
    power = bundle["diagnostic"].query("name == 'mdrr'").merge(truth, on=KEY)
    thin = power.filter(like="informative").astype(float).max(axis=1) < MINIMUM
    assert set(power.status_x[thin]) == {"not_evaluated"}
    assert "pass" in set(power.status_x[~thin])


# Each guarantee, by its id on the steward's page, and the test that holds it.
HELD_BY = {
    "no-person": "no_bundle_holds_a_person_a_date_a_password_or_a_blinded_effect",
    "blinded": "a_blinded_site_exports_diagnostics_and_controls_only",
    "rounded": "people_and_days_are_rounded_and_small_counts_masked",
    "protected": "an_estimate_on_a_small_count_is_protected_and_tells_only_fewer_or_more",
    "uncertain": "any_small_count_gives_either_answer_and_the_best_guess_gains_little",
    "differences": "no_sum_or_difference_of_exact_counts_is_small",
    "same-noise": "repeats_draw_the_same_noise_and_only_the_secret_changes_it",
    "calibration": "the_calibration_follows_from_the_released_rows_alone",
    "strata": "few_people_have_no_row_and_few_cases_no_figure",
    "cases": "no_subtraction_settles_a_small_count_of_cases",
    "table-one": "table_one_tells_nothing_of_a_few_people",
    "absolute": "absolute_effects_give_back_no_count_between_horizons",
    "balance": "balance_is_the_same_whatever_the_small_count",
    "curves": "a_curve_is_the_same_for_all_people_and_events_within_their_bands",
    "baseline": "nothing_exported_or_combined_gives_back_a_row",
    "measures": "shared_measures_do_not_give_the_exact_events",
    "useful": "useful_thresholds_leave_only_as_round_ones_with_many_events_on_each_side",
    "predictors": "the_mean_of_a_number_that_few_differ_on_stays_at_home",
}


def test_each_of_the_stewards_guarantees_has_a_test():
    assert guarantees().keys() == HELD_BY.keys()
    files = Path(__file__).parents[1].rglob("test_*.py")
    tests = "".join(file.read_text("utf-8") for file in files)
    assert [name for name in HELD_BY.values() if f"def test_{name}(" not in tests] == []
