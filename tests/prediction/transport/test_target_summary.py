"""Summarising a target, and simulating it again."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

from ohdsi_lite import InputError, read_summary, summarise_target, transport, write_summary
from ohdsi_lite.prediction.transport.stats.generators import GENERATORS, Simulator
from ohdsi_lite.prediction.transport.stats.sample import Moments, TargetSummary
from testbed.populations import pair, sample

HEADER = "covariate,level,n,mean,sd,log_mean,log_sd\n"


def test_a_summary_survives_its_file(tmp_path):
    people = pd.DataFrame(
        {
            "age": [20.0, 40, 60, None] * 10,
            "smoker": [True, False, False, False] * 10,
            "=test": ["+", "-", "none", "-"] * 10,
            "gender_concept_id": [8507, 8532] * 20,
            "w": [1, 1, 2, 4] * 10,
        }
    )
    summary = summarise_target(people, weight="w")
    assert summary.covariates["age"].mean == pytest.approx(45)
    assert summary.covariates["smoker"] == {"0": 7 / 8, "1": 1 / 8}
    assert summary.covariates["gender_concept_id"] == {"8507": 3 / 8, "8532": 5 / 8}
    write_summary(summary, tmp_path / "s.csv")
    # Five of the 40 people move the mean by about 2.
    assert read_summary(tmp_path / "s.csv").covariates == summary.covariates | {
        "age": Moments(44, 16)
    }
    assert "\n=" not in (tmp_path / "s.csv").read_text()


def test_the_moments_of_logs_can_stand_in(tmp_path):
    (tmp_path / "s.csv").write_text(HEADER + "age,,100,,,4,0.25")
    law = stats.lognorm(0.25, scale=np.exp(4))
    told = read_summary(tmp_path / "s.csv").covariates["age"]
    assert (told.mean, told.sd) == pytest.approx((law.mean(), law.std()))


def test_small_counts_cannot_be_told_apart():
    def told(rare):
        levels = ["rare"] * rare + ["b"] * 30 + ["a"] * (70 - rare)
        return summarise_target(pd.DataFrame({"x": levels, "y": np.equal(levels, "rare")}))

    for name in "xy":
        assert told(1).covariates[name] == pytest.approx(told(4).covariates[name])
    assert told(5).covariates["x"]["rare"] == 0.05


@pytest.mark.parametrize(
    "values",
    [[1.5, 2.5] + [None] * 8, list("abcdefghij"), [0] * 96 + [2, 3, 7, 9], [*range(99), 9999]],
)
def test_a_column_that_would_show_individuals_is_refused(values):
    with pytest.raises(InputError, match="too few"):
        summarise_target(pd.DataFrame({"x": values}))


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ("x1,,100,54,,,", "line 2: x1 needs an sd"),
        ("x1,,100,1,-1,,", "is negative"),
        ("x1,,100,,1,,", "needs both mean and sd"),
        ("x1,,100,1,1,,\nX1,,100,1,1,,", "line 3: x1 is given twice"),
        ("x3,no,100,0.2,,,\nx3,yes,100,0.3,,,", "add up to 0.5"),
        ("x1,,,1,1,,", "number of people"),
        ("x3,,100,55,10,,", "x3 is a category in the source"),
        ("other,,100,1,1,,", "share no covariate"),
    ],
)
def test_faults_in_a_summary_are_named(tmp_path, rows, said):
    (tmp_path / "s.csv").write_text(HEADER + rows)
    with pytest.raises(InputError, match=said):
        transport(pair()[0], read_summary(tmp_path / "s.csv"), bootstrap=0)


@pytest.mark.parametrize("generator", GENERATORS)
def test_generators_match_the_summary_and_only_the_joint_one_relates_covariates(generator):
    rng = np.random.default_rng(0)
    z = rng.normal(size=3000)
    people = pd.DataFrame(
        {
            "age": np.exp(4 + 0.2 * z),
            "change": z + rng.normal(size=3000),
            "dose": rng.gamma(2, 3, 3000),
            "ill": rng.random(3000) < expit(2 * z),
            "stage": np.digitize(z + rng.normal(size=3000), [-1, 1]),
        }
    )
    source = sample(people, ["ill"])
    source.levels["stage"] = ("a", "b", "c")
    told = {"age": Moments(70, 8), "change": Moments(-2, 3), "dose": Moments(10, 5)}
    shares = {"ill": {"0": 0.8, "1": 0.2}, "stage": {"a": 0.1, "b": 0.6, "c": 0.3}}
    simulator = Simulator(source, TargetSummary(100, told | shares))
    drawn = pd.DataFrame(simulator.draw(generator, 20_000, rng).columns)
    for name, each in told.items():
        found = drawn[name].mean(), drawn[name].std()
        assert found == pytest.approx((each.mean, each.sd), abs=0.04 * each.sd)
    for name, each in shares.items():
        found = np.bincount(drawn[name].astype(int)) / len(drawn)
        assert found == pytest.approx(list(each.values()), abs=0.015)
    related = drawn.corr().age[["change", "ill", "stage"]]
    assert (related > 0.25).all() if generator == "joint" else (related.abs() < 0.03).all()
    assert (drawn.dose.skew() < 1.2) == (generator == "best_fit")


def test_a_summary_gives_nearly_what_the_rows_give():
    source, target = pair(2000, 2000)
    rows = transport(source, target, bootstrap=0)
    result = transport(source, summarise_target(target), bootstrap=0)
    assert list(result.generators) == list(GENERATORS)
    for name in ("brier_iow", "brier_doubly_robust", "brier_outcome_model", "auc_iow"):
        wanted = rows.estimates[name].estimate
        assert result.generator_range(name) == pytest.approx((wanted, wanted), abs=0.005)
    assert not result.notices


def test_risks_that_the_summarys_covariates_do_not_explain_are_flagged():
    source, target = pair()
    result = transport(source, summarise_target(target[["x2", "x3"]]), bootstrap=0)
    assert "simulated risks are approximate" in result.notices[-1]
