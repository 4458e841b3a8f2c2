"""Reading the results folders of HADES sites, and writing our own."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite import (
    InputError,
    calibrate,
    combine,
    export_bundle,
    read_results,
    run_study,
    unblind,
)
from ohdsi_lite.io.progress import watching
from ohdsi_lite.network.bundles import LOOK_ALIKE, read_bundles
from ohdsi_lite.network.hades import folder as folders
from ohdsi_lite.network.hades.model import MODEL, columns_of, series_id
from ohdsi_lite.network.pooling import pool_bundles
from ohdsi_lite.network.typed_csv import as_results
from ohdsi_lite.results.derived import with_rates
from ohdsi_lite.results.store import open_results
from testbed.commands import as_json
from tests.network.sharing import members_of, write

pytestmark = pytest.mark.slow

COMPARING = "CohortMethodModule"
IDS = ["analysis_id", "target_id", "comparator_id", "outcome_id"]
MODELS = {
    "DatabaseMetaData": "database_meta_data",
    "CohortGeneratorModule": "cohort_generator",
    "CohortIncidenceModule": "cohort_incidence",
    "SelfControlledCaseSeriesModule": "sccs",
}


@pytest.fixture(scope="module")
def real(shared):
    return shared / "strategus" / "gibleed" / "operators_v6" / "results"


def files_of(folder):
    return {f.relative_to(folder).as_posix(): f.read_bytes() for f in folder.rglob("*.csv")}


def saved(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def edited(files, name, change):
    return files | {name: change(pd.read_csv(io.BytesIO(files[name]))).to_csv(index=False).encode()}


def at_another_site(files):
    moved = {name: content.replace(b"388020256", b"77") for name, content in files.items()}
    return edited(moved, f"{COMPARING}/cm_result.csv", lambda t: t.assign(log_rr=t.log_rr + 0.1))


def model_of(shared, subfolder, version):
    file = MODELS.get(subfolder, f"cohort_method_v{version}")
    model = pd.read_csv(shared / "strategus" / "results_model" / f"{file}.csv")
    prefix = "ci_" * (file == "cohort_incidence")
    return model.assign(
        table_name=prefix + model.table_name,
        column_name=model.column_name.str.strip(),
        primary_key=model.primary_key.str.title(),
        is_required=model.is_required.str.title(),
    )


@pytest.mark.parametrize("version", [5, 6])
def test_our_copy_of_the_data_model_is_the_published_one(shared, version):
    published = {
        (row.table_name, row.column_name, row.primary_key == "Yes")
        for subfolder in (*MODELS, COMPARING)
        for row in model_of(shared, subfolder, version).itertuples()
    }
    tables = MODEL.keys() - ({"cm_target_comparator"} if version == 5 else set())
    assert {(t, c.name, c.key) for t in tables for c in columns_of(t, version)} == published


def test_a_real_folder_gives_its_estimates_names_and_descriptions(real):
    [bundle] = read_bundles([real])
    tables, given = bundle.tables, pd.read_csv(real / COMPARING / "cm_result.csv")
    given = given.merge(pd.read_csv(real / COMPARING / "cm_target_comparator.csv"))
    both = tables["estimate"].merge(given, on=IDS, suffixes=("", "_given"))
    assert (bundle.site, len(both)) == ("Synthea (388020256)", len(given))
    shown = both[both.status == "estimated"]
    np.testing.assert_allclose(shown.log_rr, shown.log_rr_given, rtol=1e-12)
    [opened] = shown.query("true_rr.isna()").itertuples()
    assert (opened.target, opened.outcome) == ("Amoxicillin", "Viral sinusitis")
    assert set(tables["kaplan_meier"].question_id) == {opened.question_id}
    assert all(len(tables[n]) for n in ("covariate_balance", "table_one", "preference_score"))
    assert set(tables["incidence_definition"].status) == {"blinded"}


@pytest.mark.parametrize(("parent", "shown"), [(1017, {1017}), (1, set()), (1014016, set())])
def test_no_rate_is_shown_of_a_subset_of_a_blinded_arm(real, tmp_path, parent, shown):
    def moved(rows):
        others = rows.cohort_definition_id != 1017
        return rows.assign(subset_parent=rows.subset_parent.where(others, parent))

    files = edited(files_of(real), "CohortGeneratorModule/cg_cohort_definition.csv", moved)
    [bundle] = read_bundles([saved(tmp_path, files)])
    computed = bundle.tables["incidence_definition"].query("status == 'computed'")
    assert set(computed.target_cohort_definition_id) == shown
    assert set(bundle.tables["incidence"].target_cohort_definition_id) == shown


def test_the_number_at_which_a_fit_stopped_is_no_estimate(real, tmp_path):
    summary = f"{COMPARING}/cm_diagnostics_summary.csv"
    opened = edited(files_of(real), summary, lambda table: table.assign(unblind=1))
    [bundle] = read_bundles([saved(tmp_path, opened)])
    rows = bundle.tables["estimate"].query("analysis == 'analysis 2' and outcome_id == 3")
    stopped = rows[rows.target_outcomes == 16]  # HADES gives -19.5 with a standard error of 6.1
    assert list(stopped.status) == ["not_estimable"]
    assert stopped[["rr", "ci_95_ub", "p"]].isna().all(axis=None)


def test_a_zip_and_a_zip_inside_it_read_as_the_folder_does(real, tmp_path):
    files = files_of(real)
    inner = {name.split("/")[1]: files.pop(name) for name in list(files) if COMPARING in name}
    files[f"{COMPARING}/Results_388020256.zip"] = write(tmp_path / "cm.zip", inner).read_bytes()
    files["PatientLevelPredictionModule/database_meta_data.csv"] = b"database_id\nother\n"
    nested = write(tmp_path / "all.zip", {f"results/{name}": each for name, each in files.items()})
    [whole] = read_bundles([real])
    for form in (nested, saved(tmp_path / "unpacked", files)):
        [bundle] = read_bundles([form])
        pd.testing.assert_frame_equal(bundle.tables["estimate"], whole.tables["estimate"])


def test_version_5_is_pooled_and_calibrated_with_the_true_effects_beside_it(shared, tmp_path):
    folder = shared / "faults" / "hades-v5-export"
    given = pd.read_csv(folder / "cm_result.csv")
    by_hand = calibrate(given.assign(true_log_rr=np.where(given.outcome_id == 1, np.nan, 0)))
    for form in (folder, folder / "cm_result.csv"):
        found = [row["cal_p"] for row in as_json("calibrate", form)["estimates"]]
        np.testing.assert_allclose(found, by_hand.estimates.cal_p)
    combine([folder], out=tmp_path)
    [pooled] = read_results(tmp_path).query("true_rr.isna()").itertuples()
    assert (pooled.target_id, pooled.cal_p) == (1, pytest.approx(by_hand.estimates.cal_p[0]))


def test_a_fit_without_a_peak_gives_a_bound_and_a_masked_count_no_pooled_rate(real, tmp_path):
    def passed(checks):
        flags = dict.fromkeys(checks.filter(like="unblind"), 1)
        return checks.assign(**flags, **dict.fromkeys(checks.filter(like="_diagnostic"), "PASS"))

    files = edited(files_of(real), f"{COMPARING}/cm_diagnostics_summary.csv", passed)
    sites = [saved(tmp_path / "a", files), saved(tmp_path / "b", at_another_site(files))]
    with watching(None) as progress:
        rows = as_results(pool_bundles(read_bundles(sites), "fixed", progress)[0])["estimate"]
    rows = with_rates(rows.query("outcome_id == 3 and nesting.notna()")).set_index("analysis_id")
    # HADES gives this one a log ratio of -19.5 with a standard error of 6.1.
    assert np.isnan(rows.rr[2])
    assert 0.01 < rows.ci_95_ub[2] < 1
    # Each site has 31 events on the target, and under 5 on the comparator.
    assert rows.target_rate[1] > 0
    assert rows.comparator_days.isna()[1]


def test_calibrate_keeps_analyses_apart_and_honours_the_diagnostics(real):
    found = calibrate(real)
    rows = found.estimates
    assert len(found.analyses) == 6
    assert rows.query("status == 'blinded'").filter(regex="rr$|_p$").isna().all(axis=None)
    # The controls of the third analysis fail its balance.
    assert {each.by["analysis"] for each in found.analyses if each.null} == {
        "analysis 1",
        "analysis 2",
    }


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("cm_analysis", b'Lookback"": 365', b'Lookback"": 30', "analysis 1 .*priorOutcomeLookback"),
        ("cg_cohort_definition", b"1713332", b"1713333", "cohort 1 differs"),
        ("cg_cohort_subset_definition", b'ageMax"": 64', b'ageMax"": 65', "subset 1 .*ageMax"),
        ("cg_cohort_definition_neg_ctrl", b"4283893", b"4283894", "negative control 101"),
        ("ci_outcome_def", b",90,", b",30,", "clean_window"),
    ],
)
def test_another_specification_is_refused_where_it_differs(real, tmp_path, name, old, new, words):
    files = at_another_site(files_of(real))
    [path] = [each for each in files if each.endswith(f"/{name}.csv")]
    other = saved(tmp_path, files | {path: files[path].replace(old, new)})
    with pytest.raises(InputError, match=f"another protocol.*{words}"):
        read_bundles([real, other])


def test_what_r_writes_anew_is_no_difference_and_one_database_is_not_two(real, tmp_path):
    def rewritten(text):
        given = json.loads(text) | {"description": "Other words", "attr_class": "cmAnalysis"}
        given["analysisId"] = [given["analysisId"]]
        return json.dumps({key: value for key, value in reversed(given.items()) if value})

    files = edited(
        at_another_site(files_of(real)),
        f"{COMPARING}/cm_analysis.csv",
        lambda t: t.assign(definition=t.definition.map(rewritten)),
    )
    assert len(read_bundles([real, saved(tmp_path / "other", files)])) == 2
    with pytest.raises(InputError, match="repeated"):
        read_bundles([real, shutil.copytree(real, tmp_path / "copy")])
    with pytest.raises(InputError, match="twice, as"):
        read_bundles([tmp_path])


def test_tables_that_only_describe_are_left_unread_when_too_large(real, monkeypatch):
    monkeypatch.setattr(folders, "MAX_DESCRIBING_BYTES", 20_000)
    tables = read_bundles([real])[0].tables
    assert tables["covariate_balance"].empty
    assert tables["notice"].message.str.contains("cm_shared_covariate_balance").any()
    monkeypatch.setattr(folders, "MAX_BYTES", 20_000)
    with pytest.raises(InputError, match="limit"):
        read_bundles([real])


def case_series(folder, site, log_rr, first_set):
    """Cohort 9 is a second exposure of each set, whose term is not of interest."""
    sets = pd.DataFrame(
        {"exposures_outcome_set_id": first_set + np.arange(7), "outcome_id": range(7)}
    )
    rows = sets.assign(analysis_id=1, covariate_id=1001, database_id=site)
    truth = np.where(sets.outcome_id == 0, np.nan, 1)
    tables = {
        "analysis": pd.DataFrame([{"analysis_id": 1, "description": "Main", "definition": "{}"}]),
        "exposures_outcome_set": sets,
        "exposure": pd.concat(
            [sets.assign(era_id=9), sets.assign(era_id=20, true_effect_size=truth)]
        ),
        "covariate": pd.concat([rows.assign(covariate_id=1000, era_id=9), rows.assign(era_id=20)]),
        "result": rows.assign(
            log_rr=[log_rr, *np.linspace(-0.1, 0.1, 6) * log_rr],
            se_log_rr=0.1,
            outcome_events=300,
            covariate_outcomes=100,
        ),
        "diagnostics_summary": rows.assign(unblind=1, time_trend_diagnostic="PASS"),
    }
    return saved(
        folder, {f"sccs_{n}.csv": t.to_csv(index=False).encode() for n, t in tables.items()}
    )


def test_case_series_are_pooled_by_their_cohorts_whatever_their_sets_numbers(tmp_path):
    sites = [case_series(tmp_path / s, s, x, n) for s, x, n in (("a", 0.4, 1), ("b", 0.8, 50))]
    combine(sites, out=tmp_path / "out", method="fixed")
    [pooled] = read_results(tmp_path / "out").query("true_rr.isna()").itertuples()
    assert (pooled.log_rr, pooled.se_log_rr) == pytest.approx((0.6, 0.1 / np.sqrt(2)))
    assert (pooled.target_id, pooled.target_outcomes, pooled.comparator_outcomes) == (20, 200, 400)
    assert series_id(3, None, [1, 2]) == 284001738  # as in SelfControlledCaseSeries's own example


def test_a_study_of_our_own_has_a_folder_too(small_run, tmp_path):
    path = export_bundle(small_run, "North", tmp_path / "n.zip", layout="strategus")
    tables = read_bundles([path])[0].tables
    asked = tables["estimate"].query("true_rr.isna()")
    assert set(zip(asked.target, asked.outcome, asked.status, strict=True)) == {
        ("ace", "angioedema", "blinded")
    }
    assert tables["kaplan_meier"].empty
    assert len(tables["covariate_balance"])


@pytest.fixture(scope="module")
def ours(shared, real, made_once):
    """The real folder's specification on the same data, exported in both ways."""

    def fill(folder):
        specification, cdm = real.with_name("specification.json"), shared / "cdm" / "gibleed"
        run_study(specification, cdm=cdm, out=folder / "out", threads=1)
        unblind(folder / "out", reason="A test", override=True, threads=1)
        for layout in ("bundle", "strategus"):
            export_bundle(folder / "out", "North", folder / f"{layout}.zip", layout=layout)

    return made_once("strategus_folder", fill)


@pytest.mark.parametrize("layout", ["bundle", "strategus"])
def test_our_site_pools_with_the_real_folder_question_by_question(ours, real, tmp_path, layout):
    if layout == "bundle":  # it marks which estimates are exact, and those show the same data
        with pytest.raises(InputError, match="the same data"):
            read_bundles([ours / "bundle.zip", real])
        real = saved(tmp_path / "other", at_another_site(files_of(real)))
    combine([ours / f"{layout}.zip", real], out=tmp_path / "out")
    with open_results(tmp_path / "out") as results:
        rows, members = results["estimate"], results["pool_member"]
        warned = results["notice"].message.str.startswith(LOOK_ALIKE).sum()
    page = (tmp_path / "out" / "report.html").read_text()
    assert warned == page.count(LOOK_ALIKE) == (layout == "strategus")
    assert members.site.nunique() == 2
    assert "absent" not in set(members.role)
    sites = rows.groupby(["analysis", "question_id"]).site.nunique()
    assert (len(sites), set(sites)) == (39, {3})
    assert rows.groupby("question_id")[[*IDS[1:], "outcome"]].nunique().eq(1).all(axis=None)


def test_the_viewer_finds_a_name_for_every_id(ours):
    tables = {
        name.split("/")[-1].removesuffix(".csv"): pd.read_csv(io.BytesIO(content))
        for name, content in members_of(ours / "strategus.zip").items()
        if name.endswith(".csv")
    }
    rows = tables["cm_result"]
    for name in ("target_comparator", "target_comparator_outcome", "analysis"):
        rows = rows.merge(tables[f"cm_{name}"])
    rows = rows.merge(tables["database_meta_data"]).merge(tables["cm_diagnostics_summary"])
    assert len(rows) == 39
    named = {*tables["cg_cohort_definition"].cohort_definition_id}
    assert {*rows.target_id, *rows.comparator_id} <= named
    assert {*rows.outcome_id} <= named | {*tables["cg_cohort_definition_neg_ctrl"].cohort_id}
    balance = tables["cm_shared_covariate_balance"]
    assert (
        len(balance.merge(tables["cm_covariate"]).merge(tables["cm_covariate_analysis"]))
        == len(balance)
        > 0
    )


def load(postgres, shared, path, schema, version):
    """Into tables made from the published model, with its types, keys and required columns."""
    postgres.execute(f"CREATE SCHEMA {schema}")
    loaded = {}
    for member, content in members_of(path).items():
        subfolder, _, file = member.partition("/")
        if not file or file.startswith("resultsDataModel"):
            continue
        name = file.removesuffix(".csv")
        model = model_of(shared, subfolder, version).query("table_name == @name")
        rows = pd.read_csv(io.BytesIO(content), dtype=str, keep_default_na=False)
        assert set(rows) == set(model.column_name)
        required = np.where(model.is_required == "Yes", " NOT NULL", "")
        parts = list(model.column_name + " " + model.data_type + required)
        if key := ", ".join(model.column_name[model.primary_key == "Yes"]):
            parts.append(f"PRIMARY KEY ({key})")
        postgres.execute(f"CREATE TABLE {schema}.{name} ({', '.join(parts)})")
        cells = rows.map(lambda cell: f"$cell${cell}$cell$" if cell else "NULL").to_numpy()
        if values := ", ".join(f"({', '.join(row)})" for row in cells):
            postgres.execute(f"INSERT INTO {schema}.{name} ({', '.join(rows)}) VALUES {values}")
        loaded[name] = postgres.rows(f"SELECT count(*) FROM {schema}.{name}")[0][0]
    return loaded


@pytest.mark.server
def test_our_folder_loads_into_the_published_tables(postgres, shared, ours):
    loaded = load(postgres, shared, ours / "strategus.zip", "results_v6", 6)
    filled = ("cm_result", "cm_attrition", "cm_preference_score_dist", "cm_follow_up_dist")
    assert all(loaded[name] for name in (*filled, "ci_incidence_summary", "cg_cohort_count"))


@pytest.mark.server
def test_version_5_and_a_case_series_load_too_and_read_back(postgres, shared, tmp_path):
    specification = json.loads((shared / "strategus/specs/strategus_testdata.json").read_bytes())
    modules = {each["module"]: each for each in specification["moduleSpecifications"]}
    pairs, series = modules[COMPARING], modules["SelfControlledCaseSeriesModule"]
    specification["moduleSpecifications"] = [pairs, series]
    pairs, series = pairs["settings"], series["settings"]["sccsAnalysesSpecifications"]
    del pairs["cmAnalysisList"][1:], pairs["targetComparatorOutcomesList"][1:]
    del series["exposuresOutcomeList"][2:]
    pairs["analysesToExclude"] = None
    run_study(specification, cdm=shared / "cdm" / "gibleed", out=tmp_path / "out", threads=1)
    path = export_bundle(tmp_path / "out", "North", tmp_path / "n.zip", layout="strategus")
    loaded = load(postgres, shared, path, "results_v5", 5)
    assert loaded["sccs_result"] == 2
    back = read_bundles([path])[0].tables["estimate"]
    assert len(back) == loaded["sccs_result"] + loaded["cm_result"]
