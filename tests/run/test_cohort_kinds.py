"""Subsets, labels, ids, named controls and empty cohorts, through whole runs."""

import zipfile

import duckdb
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.store.folder import OutputFolder
from testbed import timelines as t
from testbed.commands import as_json, command
from testbed.outputs import stored, undrawn
from testbed.studies import CONTROLS, OTHER_DRUGS

pytestmark = pytest.mark.slow

FIGURES = ["question_id", "log_rr", "cal_log_rr", "target_subjects", "target_outcomes"]
COHORTS = {
    "all_ace": {"drugs": [t.LISINOPRIL]},
    "ace": {"subset_of": "all_ace", "keep": [{"in_any": ["asthma"], "negate": True}]},
    "thiazide": {"drugs": [t.THIAZIDE]},
    "asthma": {"conditions": [t.ASTHMA]},
    "angioedema": {"conditions": [t.ANGIOEDEMA]},
    "named": {"concepts": [CONTROLS[5]], "occurrence": "first"},
}


def study(**changes):
    return {
        "blind": False,
        "cohorts": {
            name: COHORTS.get(name, {}) | changes.get(name, {}) for name in COHORTS | changes
        },
        "questions": [{"target": "ace", "comparator": "thiazide", "outcomes": ["angioedema"]}],
        "controls": {"negative_outcomes": [*CONTROLS[:5], "named"], "positive_effect_sizes": []},
        "analyses": {"crude": {"design": "cohort_method", "adjustment": {"method": "none"}}},
    }


def run(asked, cdm, out):
    ohdsi_lite.run_study(asked, cdm=cdm, out=out, threads=1)
    return stored(out)


def figures(tables):
    return tables["estimate"][FIGURES].sort_values("question_id").to_numpy().tolist()


@undrawn()
def test_labels_and_ids_change_no_number_and_a_changed_input_is_not_stale(small_cdm, tmp_path):
    plain = run(study(), small_cdm, tmp_path)
    dressed = study(
        ace={"label": "ACE <without> asthma", "cohort_id": 117_300_062},
        angioedema={"label": "Swelling", "cohort_id": 1},
        unused={"drugs": OTHER_DRUGS, "cohort_id": 2},
    )
    shown = run(dressed, small_cdm, tmp_path)
    assert figures(shown) == figures(plain)
    del dressed["cohorts"]["unused"]
    assert ohdsi_lite.check_study(dressed).protocol_hash == plain["study"].protocol_hash[0]
    with duckdb.connect(OutputFolder(tmp_path).private, read_only=True) as private:
        kept = dict(
            private.sql("SELECT cohort_definition_id, count(*) FROM cohort GROUP BY 1").fetchall()
        )
    size = shown["cohort"].set_index("cohort").entries
    assert [kept[117_300_062], kept[1], kept[2]] == [size.ace, size.angioedema, 2400]
    assert size.ace < size.all_ace
    [control] = shown["estimate"].query("outcome == 'named'").itertuples()
    assert (control.true_rr, control.outcome_concept_id) == (1, CONTROLS[5])

    everyone = run(study(asthma={"conditions": [t.SEVERE_ASTHMA]}), small_cdm, tmp_path)
    assert everyone["cohort"].set_index("cohort").entries.ace == size.all_ace
    assert everyone["estimate"].target_subjects.min() > size.ace


@undrawn()
def test_a_subset_keeps_its_drug_out_of_the_covariates(small_cdm, tmp_path):
    asked = study(ace={"keep": [{"entry": "first"}]})
    asked["analyses"]["crude"]["adjustment"] = {"method": "stratify"}
    tables = run(asked, small_cdm, tmp_path)
    assert set(tables["estimate"].status) == {"estimated"}


def test_what_the_cdm_lacks_is_a_notice_and_the_rest_runs(small_cdm, tmp_path):
    asked = study(
        nobody={"subset_of": "thiazide", "keep": [{"min_age": 200}]},
        unknown={"conditions": [987_654], "cohort_id": 5},
        died={"death": True, "cohort_id": 6},
        same={"concepts": [291]},
    )
    asked["questions"][0]["outcomes"] += ["unknown", "died"]
    asked["questions"].append({"target": "ace", "comparator": "nobody", "outcomes": ["angioedema"]})
    asked["controls"]["negative_outcomes"] += [987_655, "same"]
    asked["analyses"]["crude"]["covariates"] = {"exclude": [987_656]}
    tables = run(asked, small_cdm, tmp_path)
    rows = tables["estimate"][tables["estimate"].true_rr.isna()]
    assert sorted(zip(rows.comparator, rows.outcome, rows.status, strict=True)) == [
        ("nobody", "angioedema", "not_estimable"),
        ("thiazide", "angioedema", "estimated"),
        ("thiazide", "died", "not_estimable"),
        ("thiazide", "unknown", "not_estimable"),
    ]
    # As a control, a cohort that holds the outcome's records would give its effect away.
    assert "same" not in set(tables["estimate"].outcome)
    said = " ".join(tables["notice"].message)
    assert all(word in said for word in ("nobody", "987654", "987655", "987656", "same", "death"))


def test_a_subset_that_counts_an_arms_events_has_no_size_while_blinded(small_cdm, tmp_path):
    def near(of, other, number, **days):
        return {
            "subset_of": of,
            "keep": [{"in_any": [other], "windows": [days]}],
            "cohort_id": number,
        }

    asked = study(
        after=near("all_ace", "angioedema", 91, first_day=1),
        within={"subset_of": "after", "cohort_id": 92},
        exposed=near("angioedema", "thiazide", 93, last_day=0),
        before=near("all_ace", "angioedema", 94, last_day=0),
        ace={"label": "ACE <without> asthma"},
    ) | {"blind": True}
    checked = ohdsi_lite.check_study(asked, cdm=small_cdm).cohorts
    hidden = {"after", "within", "exposed"}
    assert set(checked.name[checked.persons.isna()]) == hidden
    with undrawn():
        sizes = run(asked, small_cdm, tmp_path / "out")["cohort"]
    assert set(sizes.cohort[sizes.persons.isna() & sizes.entries.isna()]) == hidden
    as_folder = "--format", "strategus"
    command("export", tmp_path / "out", "--site-name", "a", "--out", tmp_path / "a.zip", *as_folder)
    with zipfile.ZipFile(tmp_path / "a.zip") as zipped:
        counts = pd.read_csv(zipped.open("CohortGeneratorModule/cg_cohort_count.csv"))
    assert set(counts.cohort_id) & {91, 92, 93, 94} == {94}
    ohdsi_lite.unblind(tmp_path / "out", reason="to count", override=True)
    assert stored(tmp_path / "out")["cohort"].persons.notna().all()

    assert "Does <b>ACE &lt;without&gt; asthma</b>" in (tmp_path / "out/report.html").read_text()
    assert (
        "ACE <without> asthma against" in command("results", tmp_path / "out", "--controls").stdout
    )
    assert {row["target"] for row in as_json("results", tmp_path / "out")} == {"ace"}
