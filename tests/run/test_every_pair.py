"""Comparisons that share an arm share their work, and many get an overview for a report."""

import shutil
from itertools import combinations

import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.errors import InputError
from ohdsi_lite.network.export.writing import write_masked_report
from ohdsi_lite.run import tasks
from ohdsi_lite.run.folder import run_state, select
from ohdsi_lite.run.report import write_comparison_report
from ohdsi_lite.run.view import comparisons
from testbed import studies

DRUGS = ["ace", "thiazide", "others"]
PAIRS = list(combinations(DRUGS, 2))
KEY = ["analysis", "target", "comparator", "outcome", "true_rr"]


def run(out, cdm, pairs, threads=1):
    head, _, rest = studies.STUDY.partition("[[questions]]")
    head += "others = { drugs = [2000, 2001, 2002, 2003] }\n"
    table = '[[questions]]\ntarget = "{}"\ncomparator = "{}"\noutcomes = ["angioedema"]\n'
    text = head + "".join(table.format(*pair) for pair in pairs) + rest[rest.index("[controls]") :]
    fewer = "[controls]\npositive_effect_sizes = [2]\nmin_events_to_model = 45"
    study = studies.write_study(out.parent, ("[controls]", fewer), text=text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparisons, "MOST_ESTIMATES", 0)
        patch.setattr(comparisons, "MOST_COMPARISONS", 0)
        return ohdsi_lite.run_study(study, cdm=cdm, out=out, threads=threads)


def steps(out):
    return run_state(out).steps.set_index("step").cached


def controls(results):
    return results.controls.set_index(KEY).sort_index()


@pytest.fixture(scope="module")
def every_pair(small_cdm, made_once):
    return made_once("every_pair", lambda folder: run(folder / "out", small_cdm, PAIRS)) / "out"


def test_a_rate_model_serves_all_pairs_in_any_order(every_pair, small_cdm, tmp_path):
    found = controls(ohdsi_lite.open_results(every_pair))
    made = found.query("true_rr == 2").reset_index()
    assert len(made.drop_duplicates(["target", "comparator"])) > 1
    assert steps(every_pair)["rate models"] <= len(studies.CONTROLS) < len(made)
    again = run(tmp_path / "out", small_cdm, PAIRS[::-1], threads=2)
    pd.testing.assert_frame_equal(controls(again), found)


def test_a_pair_is_as_alone_but_for_its_positive_controls(
    every_pair, small_cdm, tmp_path, monkeypatch
):
    whole, out = ohdsi_lite.open_results(every_pair), tmp_path / "out"
    alone = run(out, small_cdm, PAIRS[:1])
    own = controls(alone)
    among = controls(whole).loc[own.index]
    figures = ["rr", "ci_95_lb", "ci_95_ub"]
    assert among.query("true_rr == 1")[figures].equals(own.query("true_rr == 1")[figures])
    for name in ("covariate_balance", "propensity_model"):
        rows, every = (each.table(name).drop(columns="protocol_hash") for each in (alone, whole))
        every = every[every.exposure_id == rows.exposure_id[0]].reset_index(drop=True)
        pd.testing.assert_frame_equal(every, rows)
    # Further pairs bring the shared models, and what was cached without them is not used.
    fitted, answer = set(), tasks._answer

    def watched(prepared, question, *more, **options):
        fitted.add((question.exposure.label, question.true_rr))
        return answer(prepared, question, *more, **options)

    monkeypatch.setattr(tasks, "_answer", watched)
    grown = run(out, small_cdm, PAIRS)
    assert {true_rr for pair, true_rr in fitted if pair == " against ".join(PAIRS[0])} == {2}
    pd.testing.assert_frame_equal(controls(grown), controls(whole))
    assert len(grown.table("covariate_balance")) == len(whole.table("covariate_balance"))
    assert steps(out)["propensity models"] == steps(every_pair)["propensity models"]


def test_the_overview_draws_nothing_and_a_comparison_has_its_own_report(every_pair, tmp_path):
    out = shutil.copytree(every_pair, tmp_path / "out")
    overview = (out / "report.html").read_text("utf-8")
    assert "<img" not in overview
    assert overview.count("--comparison") == len(PAIRS)
    page = write_comparison_report(out, 2)
    text = page.read_text("utf-8")
    assert "<img" in text
    assert [f'id="question-{n}"' in text for n in (1, 2, 3)] == [False, True, False]
    with pytest.raises(InputError, match="from 1 to 3"):
        write_comparison_report(out, 4)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparisons, "MOST_ESTIMATES", 0)
        masked = [
            write_masked_report(out, in_full=whole).read_text("utf-8") for whole in (False, True)
        ]
    assert ["<img" in each for each in masked] == [False, True]
    assert "Drugs by outcomes" in masked[0]
    assert "--comparison" not in masked[0]

    def private_rows():
        tables = ("injected_outcome", "propensity_score")
        return [select(str(out), f"FROM {name}", private=True) for name in tables]

    before = private_rows()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparisons, "MOST_ESTIMATES", 0)
        ohdsi_lite.unblind(out, reason="A test", override=True)
    assert not page.exists()
    assert private_rows() == before
    assert all(before)
