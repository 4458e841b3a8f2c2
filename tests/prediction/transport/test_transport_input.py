"""Tables as users have them, and what is said of faulty ones."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from ohdsi_lite import InputError, summarise_target, transport, validate, write_summary
from ohdsi_lite.cli.main import app
from testbed.populations import followed, pair
from testbed.risks import simulate_risks

pytestmark = pytest.mark.slow


def brier(source, target, **options):
    return transport(source, target, bootstrap=0, **options).estimates["brier_iow"].estimate


def saved(folder, source, target):
    source.to_csv(folder / "source.csv", index=False)
    target.to_csv(folder / "target.csv", index=False)
    return [str(folder / "source.csv"), str(folder / "target.csv")]


def test_headers_and_categories_match_whatever_their_case(tmp_path):
    source, target = pair()
    wanted = brier(source, target)
    source["x3"] = source.x3.map({0: "Male", 1: "female"})
    target["x3"] = target.x3.map({0: " MALE", 1: "Female"})
    target = target.rename(columns=str.upper)
    assert brier(source, target) == pytest.approx(wanted)
    assert brier(*saved(tmp_path, source, target)) == pytest.approx(wanted)


def test_a_category_that_one_table_lacks_is_named():
    source, target = (t.assign(town=t.x3.map({0: "Liège", 1: "Gent"})) for t in pair())
    target.loc[:1, "town"] = ["Lie\u0300ge", "Ghent"]
    assert transport(source, target, bootstrap=0).notices == [
        "Only one population has these categories of town: 'Ghent'. Check their spelling."
    ]


def test_yes_and_no_match_ones_and_zeros():
    source, target = pair()
    spelled = target.assign(x3=target.x3.map({0: "No", 1: "yes"}))
    assert brier(source.astype({"x3": bool}), spelled) == pytest.approx(brier(source, target))


@pytest.mark.parametrize(
    ("name", "levels", "options"),
    [
        ("drug", ["none", "low", "high"], {}),
        ("race_concept_id", [8527, 8516, 8515], {}),
        ("site", [1, 3, 2], {"categorical": "SITE"}),
    ],
)
def test_categories_are_indicators(name, levels, options):
    tables = pair()
    codes = [np.digitize(table.x2, [-0.5, 0.5]) for table in tables]
    named = [t.assign(**{name: np.take(levels, c)}) for t, c in zip(tables, codes, strict=True)]
    by_hand = [t.assign(a=c == 1, b=c == 2) for t, c in zip(tables, codes, strict=True)]
    assert brier(*named, **options) == pytest.approx(brier(*by_hand))


def test_ids_and_unshared_columns_are_left_out_and_named():
    source, target = pair()
    source = source.assign(person_id=range(600), PatientID=range(600), opioid=source.x3, extra=1)
    target = target.assign(person_id=range(900, 1300), PatientID=0, opioid=target.x3, outcome=0)
    result = transport(source, target, bootstrap=0)
    assert result.method.terms == ["x1", "x2", "x3", "opioid"]
    assert result.notices == [
        "Left out as ids: person_id, PatientID.",
        "Left out, as only one table has them: extra.",
    ]


def test_a_survey_weight_counts_like_repeated_rows_whatever_its_scale():
    source, target = pair()
    repeats = np.arange(400) % 3
    weighted = target.assign(**{"Survey Weight": 1000.0 * repeats})
    repeated = target.loc[target.index.repeat(repeats)]
    found, wanted = (
        transport(source, each, bootstrap=0).estimates["brier_outcome_model"].estimate
        for each in (weighted, repeated)
    )
    assert found == pytest.approx(wanted)


def test_complete_cases_are_counted():
    source, target = pair()
    target.loc[:9, "x1"] = np.nan
    result = transport(source, target, complete_cases=True, bootstrap=0)
    assert result.estimates["brier_iow"].estimate == brier(source, target[10:])
    assert result.notices[0].startswith("10 of the target's 400 rows have missing values")


def with_cell(table, column, value):
    table = table.astype({column: object})
    table.loc[3, column] = value
    return table


@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        (lambda s, t: (s, with_cell(t, "risk", 35)), {}, "risk is outside 0 to 1 in row 3 (35)"),
        (lambda s, t: (with_cell(s, "x1", None), t), {}, "The source: x1 is missing in row 3."),
        (lambda s, t: (with_cell(s, "risk", None), t), {"impute": 2}, "risk is missing in row 3"),
        (lambda s, t: (s.assign(outcome=0), t), {}, "The source has no events"),
        (lambda s, t: (s.assign(outcome=1), t), {}, "nobody without the event"),
        (lambda s, t: (with_cell(s, "outcome", 2), t), {}, "outcome is not 0 or 1 in row 3"),
        (lambda s, t: (s, with_cell(t, "x1", "1.2a")), {}, "The target, row 3, column x1: '1.2a'"),
        (lambda s, t: (s, t.drop(columns="risk")), {}, "The target has no column headed risk"),
        (lambda s, t: (s, t.assign(X1=1)), {}, "The target has two columns for x1"),
        (lambda s, t: (s, t.assign(x1=np.nan)), {"impute": 2}, "x1 is empty"),
        (lambda s, t: (s.assign(sex="M"), t.assign(sex="male")), {}, "Spell the categories alike"),
        (lambda s, t: (s.assign(sex=1), t.assign(sex="male")), {}, "give --categorical sex"),
        (lambda s, t: (s.assign(n="a" + s.x1.astype(str)), t.assign(n="b")), {}, "601 categories"),
        (lambda s, t: (s, t.assign(weight=70)), {}, "a survey weight or a body weight"),
        (lambda s, t: (s, t.assign(survey_weight=-1)), {}, "survey_weight is negative in rows 0"),
        (lambda s, t: (s, t.assign(survey_weight=0)), {}, "target has no complete row left"),
        (
            lambda s, t: (s.assign(x1=s.x1[:300], x2=s.x2[300:]), t),
            {"complete_cases": True, "within": "x1"},
            "source has no complete row left",
        ),
        (lambda s, t: (s, t.assign(psu=1)), {}, "psu is the same in every row"),
        (lambda s, t: (s, t.assign(is_test=0)), {"tailor": True}, "the target has no test rows"),
        (lambda s, t: (s, t.assign(x1=50)), {"within": "x1"}, "the target has no rows"),
        (lambda s, t: (s, t), {"terms": "log(x1)"}, "x1 has no log in rows"),
        (lambda s, t: (s, t), {"terms": "not(x1)"}, "needs a column of 0 and 1"),
        (lambda s, t: (s, t), {"terms": "exp(x1)"}, "names no covariate"),
        (lambda s, t: (s, t), {"terms": "x1**2"}, "a square as a^2"),
        (lambda s, t: (s, t), {"by": "x1"}, "1,000 categories"),
        (lambda s, t: (s, t), {"ignore": "x9"}, "neither table has that column"),
        (lambda s, t: (s, t), {"weight": "w"}, "no column w for --weight"),
        (lambda s, t: (s, t), {"impute": 1}, "--impute takes 2 to"),
    ],
)
def test_faults_are_named(change, options, said):
    with pytest.raises(InputError) as caught:
        brier(*change(*pair()), **options)
    assert said in str(caught.value)


def test_the_command_gives_its_fixed_keys(tmp_path):
    tables = pair()
    files = saved(tmp_path, *tables)
    done = CliRunner().invoke(app, ["transport", *files, "--json", "--bootstrap", "100"])
    found = json.loads(done.stdout)
    for key in ("brier_iow", "brier_iow_normalised", "brier_doubly_robust", "auc_iow"):
        assert list(found[key]) == ["estimate", "lb", "ub"]
        assert found[key]["lb"] < found[key]["estimate"] < found[key]["ub"]
    assert found["brier_iow"]["estimate"] == pytest.approx(brier(*tables))


def test_the_command_names_the_lines_of_both_files_at_once(tmp_path):
    source, target = pair()
    files = saved(tmp_path, with_cell(source, "risk", 1.5), with_cell(target, "x2", None))
    done = CliRunner().invoke(app, ["transport", *files])
    assert done.exit_code == 2
    assert "source.csv: risk is outside 0 to 1 in line 5 (1.5)" in done.stderr
    assert "target.csv: x2 is missing in line 5" in done.stderr


def test_a_report_cannot_overwrite_an_input(tmp_path):
    files = saved(tmp_path, *pair())
    done = CliRunner().invoke(app, ["transport", *files, "--report", files[0]])
    assert done.exit_code == 2
    assert len(pd.read_csv(files[0])) == 600


def test_the_report_leads_with_covariates_and_keeps_names_as_text(tmp_path):
    source, target = pair()
    names = {0: "<script>", 1: "$b$"}
    source, target = (t.assign(x3=t.x3.map(names)) for t in (source.query("x2 > -1"), target))
    result = transport(source, target, by="x3", bootstrap=0, report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "<script>" not in page
    assert "x3 = &lt;script&gt;" in page
    assert page.index('id="covariates"') < page.index('id="overlap"') < page.index('id="estimates"')
    assert f"Brier score of {result.estimates['brier_doubly_robust'].estimate:.3f}" in page
    assert "Overlap is poor" in page


def test_the_command_takes_a_summary_and_shows_each_generator(tmp_path):
    source, target = pair()
    files, report = saved(tmp_path, source, target), tmp_path / "r.html"
    write_summary(summarise_target(target), files[1])
    options = ["--summary", "--tailor", "--bootstrap", "0", "--report", str(report)]
    done = CliRunner().invoke(app, ["transport", *files, *options])
    assert done.exit_code == 0
    assert "Over the three generators" in done.stdout
    assert "The choice of generator" in report.read_text()


def test_a_source_followed_in_time_is_judged_at_the_horizon():
    source, target = simulate_risks(20_000), simulate_risks(20_000, seed=2, mean_age=66)
    truth = (target.risk * (1 - target.risk)).mean()  # the risks are true
    source, target = source.drop(columns="true_risk"), target[["age", "risk"]]
    with pytest.raises(InputError, match="has times, so give --horizon"):
        transport(source, target, outcome="event")
    found = transport(source, target, horizon=5, bootstrap=0)
    own = validate(source, 5, curves=False)
    for name in ("brier", "auc"):  # loss is at random, so modelling it changes little
        modelled = found.estimates[f"{name}_source"].estimate
        assert modelled == pytest.approx(own.interval(name).estimate, abs=0.002)
    assert found.estimates["brier_iow"].estimate == pytest.approx(truth, abs=0.008)  # 3 SD
    assert found.estimates["brier_source"].estimate < truth - 0.012
    assert not found.overall.overlap.reasons


@pytest.mark.parametrize("options", [{}, {"stepped": True, "deaths": True}])
def test_loss_that_depends_on_a_covariate_and_competing_deaths_bias_nothing(options):
    rng = np.random.default_rng(0)
    source, target = followed(rng, 60_000, **options), followed(rng, 20_000, 0.4, **options)
    shown = target[["x1", "x2", "risk"]]
    found = transport(source.drop(columns="true_risk"), shown, horizon=5, bootstrap=0).estimates
    risk, chance = target.sort_values("risk")[["risk", "true_risk"]].to_numpy().T
    auc = chance @ np.cumsum(1 - chance) / (chance.sum() * (1 - chance).sum())
    brier = np.mean(chance * (1 - risk) ** 2 + (1 - chance) * risk**2)
    for estimator in ("iow", "doubly_robust"):  # within 3 SD
        assert found[f"auc_{estimator}"].estimate == pytest.approx(auc, abs=0.012)
        assert found[f"brier_{estimator}"].estimate == pytest.approx(brier, abs=0.004)


@pytest.mark.parametrize(
    "options", [{"tailor": True}, {"by": "x2"}, {"impute": 2}, {"complete_cases": True}]
)
def test_losses_go_with_every_option_and_any_order_of_rows(options):
    rng = np.random.default_rng(0)
    source, target = followed(rng, 600, deaths=True), followed(rng, 300, 0.4)[["x1", "x2", "risk"]]
    source = source.assign(time=source.time.round(1), never_lost=1 * (source.event > 0))
    if options.keys() & {"impute", "complete_cases"}:
        source.loc[:20, "x1"] = np.nan
    target = target.assign(never_lost=rng.binomial(1, 0.5, 300))
    one, other = (
        transport(rows, target, horizon=5, bootstrap=100, **options)
        for rows in (source, source[::-1])
    )
    assert one.estimates == other.estimates
    assert one.estimates["auc_iow"].lb < one.estimates["auc_iow"].estimate
    assert one.method.lost > 100


def test_loss_that_depends_on_a_column_of_the_source_alone_is_named_and_can_be_allowed_for():
    rng = np.random.default_rng(0)
    source = followed(rng, 20_000, stepped=True)
    truth = np.mean(
        source.true_risk * (1 - 2 * (0.1 + 0.1 * source.x2)) + (0.1 + 0.1 * source.x2) ** 2
    )
    source = source.drop(columns="true_risk").assign(risk=0.1 + 0.1 * source.x2)
    plain, named = (
        transport(source, source[["x2", "risk"]], horizon=5, bootstrap=0, censoring_on=columns)
        for columns in ((), "x1")
    )
    assert ["--censoring-on" in " ".join(each.notices) for each in (plain, named)] == [True, False]
    assert plain.estimates["brier_iow"].estimate < truth - 0.015
    assert named.estimates["brier_iow"].estimate == pytest.approx(truth, abs=0.009)  # 3 SD
    with pytest.raises(InputError, match="no column x9"):
        transport(source, source[["x2", "risk"]], horizon=5, censoring_on="x9")


def test_a_target_with_outcomes_of_its_own_is_pointed_to_validate():
    source, _ = pair()
    assert not transport(source, source.drop(columns="outcome"), bootstrap=0).notices
    [notice] = transport(source, source, bootstrap=0).notices
    assert "ohdsi-lite validate" in notice
