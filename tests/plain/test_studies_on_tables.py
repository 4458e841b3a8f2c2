"""A study on plain tables: its faults, its answers, and what leaves the site."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter

import ohdsi_lite
from ohdsi_lite.errors import InputError
from ohdsi_lite.store import cache
from testbed import changes
from testbed.commands import as_json, command
from testbed.outputs import undrawn
from testbed.plain_worlds import (
    CONTROLS,
    as_cdm,
    events_of,
    kidney_people,
    kidney_study,
    kidney_tables,
)

pytestmark = pytest.mark.slow

PEOPLE, EVENTS = kidney_tables(3000, missing=0.1)
INJURY = EVENTS[EVENTS.outcome == "injury"].set_index("person_id").date
CASE = PEOPLE.person_id.isin(INJURY.index)
DAYS = (PEOPLE.person_id.map(INJURY).fillna(PEOPLE.end) - PEOPLE.start).dt.days + 1
slow = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    @undrawn()
    def run(study, out="out", **data):
        data = data if "cdm" in data else {"people": PEOPLE, "events": EVENTS} | data
        return ohdsi_lite.run_study({"blind": False} | study, out=tmp_path / out, threads=1, **data)

    return run


def checked(study=None, people=PEOPLE, events=EVENTS, **more):
    return ohdsi_lite.check_study(study or kidney_study(), people=people, events=events, **more)


def of_interest(results):
    return (
        results.table("estimate").query("true_rr.isna() and subgroup.isna()").set_index("analysis")
    )


def design(name, **settings):
    return kidney_study() | {"analyses": {"main": {"design": name} | settings}}


@pytest.mark.parametrize(
    ("study", "cause"),
    [
        (kidney_study(covariates={"exclude": [4]}), "covariates.exclude: it needs a CDM"),
        (kidney_study(covariates={"exclude_columns": ["eGFR"]}), "Did you mean egfr"),
        (kidney_study(propensity={"force": ["bmi"]}), "force: 'bmi' is no covariate"),
        (kidney_study(propensity={"column": "age"}), "a score above 0 and below 1"),
        (kidney_study(propensity={"column": "ps"}), "no column ps"),
        (kidney_study(propensity={"column": "age", "folds": 3}), "remove folds"),
        (kidney_study() | {"subgroups": {"s": {"covariate": "smoking"}}}, "smoking: never"),
        (kidney_study() | {"controls": {"negative_outcomes": ["injury"]}}, "of interest too"),
        (kidney_study() | {"cohorts": {"new": {"exposure": "newer"}}}, "Did you mean new"),
        (kidney_study() | {"cohorts": {"injury": {"outcome": "Injury"}}}, "Spell them alike"),
        (design("sccs"), "observation_start and observation_end"),
    ],
)
def test_what_cannot_be_honoured_is_refused(study, cause):
    with pytest.raises(InputError, match=cause):
        checked(study)


def test_rows_that_the_study_does_not_use_are_counted():
    events = pd.concat(
        [EVENTS, EVENTS[:3].assign(outcome="other"), EVENTS[:2].assign(person_id=[0, 10**7])]
    )
    found = checked(events=events).as_record()["data_findings"]
    assert {row["check"]: row["rows"] for row in found} == {
        "No such person": 2,
        "Another outcome": 3,
    }


def test_two_arms_on_one_day_are_kept_only_if_their_rows_are_alike():
    other = PEOPLE[PEOPLE.exposure == "new"][:20].assign(exposure="old")
    study = kidney_study(in_both_cohorts="keep_all")
    checked(study, pd.concat([PEOPLE, other], ignore_index=True))
    people = pd.concat([PEOPLE, other.assign(age=other.age + 1)], ignore_index=True)
    checked(people=people)
    with pytest.raises(InputError, match=r"main.in_both_cohorts: keep_all .*\(20 in"):
        checked(study, people)


def test_a_restriction_needs_its_column():
    study = kidney_study(min_age=50) | {"subgroups": {"women": {"sex": "female"}}}
    with pytest.raises(InputError) as raised:
        checked(study, PEOPLE.drop(columns="age").assign(sex=np.arange(len(PEOPLE)) % 2 + 1))
    assert [f.split(":")[0] for f in raised.value.faults] == [
        "analyses.main.min_age",
        "subgroups.women.sex",
    ]


@slow
def test_somebody_of_unknown_age_is_in_no_subgroup_by_age(run):
    people = PEOPLE.assign(age=PEOPLE.age.where(PEOPLE.person_id % 4 > 0))
    subgroups = {"young": {"max_age": 64}, "any": {"min_age": 0}}
    study = kidney_study() | {"controls": {}, "subgroups": subgroups}
    rows = run(study, people=people).table("estimate").set_index("subgroup")
    counted = rows.target_subjects + rows.comparator_subjects
    assert counted["young"] == (people.age <= 64).sum()
    assert counted["any"] == people.age.notna().sum()


def test_a_study_runs_only_on_its_kind_of_data(tmp_path):
    with pytest.raises(InputError, match="--people and --events"):
        ohdsi_lite.run_study(kidney_study(), cdm=tmp_path, out=tmp_path / "out")
    with pytest.raises(InputError, match="defined for a CDM"):
        checked(changes.STUDIES["cohort_method"])


def test_ids_are_named_and_other_whole_numbers_are_not():
    rng, count = np.random.default_rng(0), len(PEOPLE)
    people = PEOPLE.assign(
        row=rng.permutation(count),
        chart=[f"c{n}" for n in range(count)],
        patientID=rng.integers(0, 10**9, count),
        income=rng.integers(0, 10**9, count),
        bmi=np.where(rng.random(count) < 0.1, 999, rng.normal(27, 4, count)),
    )
    said = [each.split()[2] for each in checked(people=people).warnings if "The column" in each]
    assert said == ["chart", "patientID", "row", "bmi"]


@pytest.mark.parametrize(
    "column",
    [
        CASE,
        np.where(CASE, "admitted", "home"),
        CASE & (PEOPLE.person_id % 3 == 0),
        DAYS,
        np.where(CASE, 1.5, np.nan),
        CASE * 5 + np.random.default_rng(0).normal(size=len(CASE)),
    ],
)
def test_a_column_that_gives_away_the_outcome_is_named(column):
    people = PEOPLE.assign(later=column)
    with pytest.raises(InputError, match=r"covariate later .* after day 0") as raised:
        checked(people=people)
    assert len(raised.value.faults) == 1
    for key in ("exclude_columns", "trusted"):
        checked(kidney_study(covariates={key: ["later"]}), people)


def test_the_year_of_entry_may_tell_the_time_to_a_common_end():
    checked(
        people=PEOPLE.assign(end=PEOPLE.end.max(), year=PEOPLE.start.dt.to_period("M").astype(int))
    )


def test_a_code_that_gives_it_away_is_named():
    with pytest.raises(InputError, match=r"covariate N17 .* after day 0"):
        checked(codes=pd.DataFrame({"person_id": INJURY.index, "code": "N17"}))


@slow
def test_the_command_line_blinds_unblinds_and_shares_no_one_s_value(tmp_path, monkeypatch):
    people = PEOPLE.assign(job=["Astronaut"] * 2 + ["clerk"] * (len(PEOPLE) - 2))
    people = people.assign(income=[7654321.0, *np.random.default_rng(0).random(len(PEOPLE) - 1)])
    study = kidney_study() | {"subgroups": {"smokers": {"covariate": "smoking: current"}}}
    study["controls"]["positive_effect_sizes"] = [2]
    file, out = changes.write_study(study, tmp_path), tmp_path / "out"
    people.to_csv(tmp_path / "people.csv", index=False)
    EVENTS.to_parquet(tmp_path / "events.parquet")
    tables = ["--people", tmp_path / "people.csv", "--events", tmp_path / "events.parquet"]
    command("run", file, *tables, "--out", out, "--threads", 1)
    assert {row["status"] for row in as_json("results", out) if not row["true_rr"]} == {"blinded"}

    (tmp_path / "people.csv").unlink()
    monkeypatch.setattr(cache, "code_digest", lambda: "after an upgrade")
    results = ohdsi_lite.unblind(out, reason="A test", threads=1)
    answer, rows = of_interest(results).loc["main"], results.table("estimate")
    assert answer.cal_ci_95_lb < 1 < answer.cal_ci_95_ub
    assert rows.query("true_rr == 2").rr.median() == pytest.approx(2, rel=0.2)
    smokers = rows.query("true_rr.isna() and subgroup == 'smokers'").iloc[0]
    assert (
        smokers.target_subjects + smokers.comparator_subjects == (people.smoking == "current").sum()
    )
    lines = results.table("table_one").set_index("characteristic")
    means = people.groupby("exposure").egfr.mean()
    assert lines.loc[
        "egfr, mean", ["target_before", "comparator_before"]
    ].tolist() == pytest.approx(means.tolist())
    assert "Common Data Model" not in results.report.read_text("utf-8")

    with zipfile.ZipFile(ohdsi_lite.export_bundle(out, "North", tmp_path / "north.zip")) as bundle:
        shared = {name: bundle.read(name).decode() for name in bundle.namelist()}
    assert "smoking: current" in shared["covariate_balance.csv"]
    assert "egfr: missing" in shared["table_one.csv"]
    for private in ("Astronaut", "income", "egfr, mean", "centiles 5", str(tmp_path)):
        assert not [name for name, text in shared.items() if private in text], private


@slow
def test_own_scores_and_weights_are_used_and_judged(run):
    rng = np.random.default_rng(1)
    people, risk, chance = kidney_people(rng, 3000)
    events = events_of(rng, people, {"injury": 3e-4 * risk})
    treated = people.exposure == "new"
    weight = np.where(treated, 1, chance / (1 - chance)) * (people.person_id > 50)
    people = people.assign(ps=chance, w=weight, back=1 - chance, flat=0.3 + chance / 100)
    study = kidney_study(propensity={"column": "ps"}) | {"controls": {}}
    study["analyses"] |= {
        "weights": {"design": "cohort_method", "adjustment": {"method": "weight", "column": "w"}},
        "back": {"same_as": "main", "propensity": {"column": "back"}},
        "flat": {"same_as": "main", "propensity": {"column": "flat"}},
    }
    results = run(study, people=people, events=events)
    found, date = of_interest(results), people.person_id.map(events.set_index("person_id").date)
    cox = pd.DataFrame({"x": treated, "had": date.notna(), "w": weight})
    cox["days"] = (date.fillna(people.end) - people.start).dt.days + 1
    expected = CoxPHFitter().fit(cox[weight > 0], "days", "had", weights_col="w", robust=True)
    assert found.log_rr["weights"] == pytest.approx(expected.params_.x, abs=0.005)  # by ties
    assert found.log_rr["main"] == pytest.approx(found.log_rr["weights"], abs=0.05)
    assert found.status["back"] == "not_estimable"
    balance = results.table("diagnostic").query("name == 'shared_balance'").set_index("analysis")
    assert balance.status[["main", "flat"]].eq("fail").tolist() == [False, True]
    [doubt] = [m for m in results.table("notice").message if "not the chance" in m]
    assert "(flat)" in doubt
    assert not {"ps", "w"} & set(results.table("covariate_balance").covariate_name)


@slow
def test_every_design_gives_the_estimates_of_the_same_people_as_a_cdm(run, tmp_path):
    rng = np.random.default_rng(2)
    people = kidney_people(rng, 800)[0][["person_id", "exposure", "start", "end", "sex", "age"]]
    people = people.assign(egfr=np.nan, diabetes=rng.random(800) < 0.3)
    seen = people.assign(
        start=people.start - pd.Timedelta("600D"), end=people.end + pd.Timedelta("300D")
    )
    events = events_of(rng, seen, {"injury": 6e-4})
    timelines, cohorts = as_cdm(people, events)
    for row, first, last in zip(
        timelines.tables["observation_period"], seen.start, seen.end, strict=True
    ):
        row["observation_period_start_date"], row["observation_period_end_date"] = (
            first.date(),
            last.date(),
        )
    study = kidney_study(adjustment={"method": "none"}) | {"controls": {}}
    study["analyses"] |= {
        n: {"design": n} for n in ("sccs", "self_controlled_cohort", "case_crossover")
    }
    on_cdm = run(study | {"cohorts": cohorts}, "on_cdm", cdm=timelines.write(tmp_path / "cdm"))
    study["analyses"] |= {"case_control": {"design": "case_control"}}
    study["analyses"] |= {"others": {"design": "sccs", "other_exposures": True}}
    study["incidence"] = {"rates": {"targets": ["new"], "outcomes": ["injury"], "strata": ["sex"]}}
    people = people.assign(observation_start=seen.start, observation_end=seen.end)
    plain = run(study, people=people, events=events)
    found, expected = of_interest(plain), of_interest(on_cdm)
    assert set(found.status) == {"estimated"}
    for column in ("log_rr", "se_log_rr", "target_outcomes"):
        assert found[column][expected.index].tolist() == pytest.approx(
            expected[column].tolist(), abs=1e-9
        )
    assert plain.incidence.persons_at_risk_pe.max() == (people.exposure == "new").sum()


def test_names_may_be_numbers_and_controls_a_file(tmp_path):
    (tmp_path / "controls.csv").write_text("\n".join(["outcome", *CONTROLS]))
    study = kidney_study() | {"controls": {"negative_outcomes": "controls.csv"}}
    study["questions"][0] |= {"target": 1, "comparator": 0}
    people = PEOPLE.assign(exposure=(PEOPLE.exposure == "new") * 1.0)
    found = checked(changes.write_study(study, tmp_path), people)
    assert found.cohorts.set_index("name").persons[["1", CONTROLS[0]]].tolist() == [
        people.exposure.sum(),
        (EVENTS.outcome == CONTROLS[0]).sum(),
    ]
    again = ohdsi_lite.check_study(json.loads(found.study.to_json()))
    assert again.protocol_hash == found.protocol_hash
