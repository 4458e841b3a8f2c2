import shutil
import tomllib
from zipfile import ZipFile

import pandas as pd
import pyarrow.parquet as pq
import pytest

import ohdsi_lite
from ohdsi_lite import InputError
from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.network.export.writing import write_masked_report
from ohdsi_lite.study.reading import read_study
from testbed import timelines as t
from testbed.changes import run_undrawn
from testbed.refreshes import cut_cdm
from testbed.studies import STUDY

pytestmark = pytest.mark.slow
DATES = [t.to_date(day) for day in (-900, 120, 400)]


def watched(**plan):
    study = tomllib.loads(STUDY)
    study["analyses"] = {"stratified": study["analyses"]["crude"]}
    study["analyses"]["stratified"]["adjustment"] = {"method": "stratify", "strata": 5}
    study["controls"]["positive_effect_sizes"] = [4.0]
    return study | {"surveillance": {"looks": DATES} | plan}


def looks_in(out):
    return ohdsi_lite.open_results(out).looks


@pytest.fixture(scope="module")
def replay(small_cdm, tmp_path_factory):
    """The looks while blinded, and the folder after unblinding."""
    out = tmp_path_factory.mktemp("replay") / "out"
    run_undrawn(watched(), small_cdm, out)
    blinded = looks_in(out)
    return blinded, ohdsi_lite.unblind(out, reason="Planned", override=True)


def test_a_blinded_question_has_no_statistic(replay):
    asked = replay[0][replay[0].true_rr.isna()]
    assert len(asked) == 3
    assert asked.filter(regex="events|llr|information|value|signal|spent").isna().all().all()
    assert replay[0].llr[replay[0].true_rr.notna()].notna().all()


def test_a_true_effect_signals_and_is_reported(replay):
    results = replay[1]
    asked = results.looks[results.looks.true_rr.isna()]
    assert asked.cal_signal.iloc[-1]
    assert asked.reason.notna().tolist() == [True, False, False]  # nobody is exposed at first
    scores = results.look_scores.query("calibrated").set_index("true_rr")
    assert scores.share[1.0] < 0.2 < 0.7 < scores.share[4.0]
    assert sum(name.startswith("surveillance/") for name in results.figures) == 2


def test_refreshes_give_the_looks_of_a_replay_under_one_unblinding(replay, small_cdm, tmp_path):
    out = tmp_path / "out"
    run_undrawn(watched(), cut_cdm(small_cdm, DATES[1], tmp_path / "cdm"), out)
    assert ohdsi_lite.unblind(out, reason="Planned", override=True).looks.look.max() == 2
    with pytest.raises(InputError, match="looks to come"):
        ohdsi_lite.export_bundle(out, "a", tmp_path / "early.zip")

    # Records that arrive late, or are taken back, leave the earlier looks as they were.
    amended, cdm = (
        shutil.copytree(out, tmp_path / "amended"),
        cut_cdm(small_cdm, DATES[2], tmp_path / "cdm"),
    )
    run_undrawn(watched(), cdm, out)
    pd.testing.assert_frame_equal(looks_in(out), replay[1].looks)

    for _ in range(2):  # the same data may leave again
        ohdsi_lite.export_bundle(out, "a", tmp_path / "a.zip")
    exported = shutil.copytree(out, tmp_path / "exported")

    conditions = pq.read_table(cdm / "condition_occurrence.parquet")
    pq.write_table(conditions[::2], cdm / "condition_occurrence.parquet")
    run_undrawn(watched(), cdm, amended)
    first, second = (looks_in(each).query("look < 3") for each in (out, amended))
    pd.testing.assert_frame_equal(first, second)
    assert looks_in(amended).cal_alpha_spent.max() <= 0.05 + 1e-12

    run_undrawn(watched(), cdm, exported)
    with pytest.raises(InputError, match="from other data"):
        ohdsi_lite.export_bundle(exported, "a", tmp_path / "b.zip")
    with pytest.raises(InputError, match="from other data"):
        write_masked_report(exported)
    assert not (tmp_path / "b.zip").exists()

    with pytest.raises(InputError, match="ends before it"):
        run_undrawn(watched(), cut_cdm(small_cdm, DATES[1], tmp_path / "cdm"), out)


def test_looks_stay_at_the_site(replay, tmp_path):
    ohdsi_lite.export_bundle(replay[1], "a", tmp_path / "a.zip")
    assert not [name for name in ZipFile(tmp_path / "a.zip").namelist() if "look" in name]
    assert 'id="surveillance"' not in write_masked_report(replay[1]).read_text()


def test_the_cdm_as_of_a_day_knows_nothing_later(engine):
    people = t.Timelines()
    person = people.person(1).drug(t.LISINOPRIL_TABLET, 0, 20).drug(t.LISINOPRIL_TABLET, 40, 90)
    person.drug_era(t.LISINOPRIL, 0, 90).condition(t.ASTHMA, 31).dies(95)
    wanted = {1: CohortDefinition(drugs=[t.LISINOPRIL]), 2: CohortDefinition(conditions=[t.ASTHMA])}

    def seen(cdm):
        built = build_cohorts(cdm, wanted, of_people_in=None)
        ends = [*built["cohort"].end_day, *built["observation"].end_day]
        return [end - t.day(0) for end in ends], len(built["death"])

    with engine.open(people.arrow()) as cdm:
        assert cdm.fetch("checks/last_day")["last_day"].to_pylist() == [t.day(70)]
        with cdm.as_of(t.to_date(30)) as earlier:
            assert seen(earlier) == ([20, 30], 0)
        assert seen(cdm) == ([90, 31, 95], 1)


@pytest.mark.parametrize("plan", [{"looks": []}, {"looks": DATES[::-1]}, {"alpha": 0.9}])
def test_a_bad_plan_is_refused(plan):
    with pytest.raises(InputError, match="surveillance"):
        read_study(watched(**plan)).finish()
