"""A Strategus specification is read as it was sent, and nothing in it is dropped unseen."""

import gzip
import json
import tomllib

import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.run.folder_page import folder_page
from ohdsi_lite.study.reading import read_study
from ohdsi_lite.study.strategus.block import Block, Notes
from ohdsi_lite.study.strategus.files import read_specification, specification_hash
from ohdsi_lite.study.strategus.specification import translate
from testbed.changes import run_undrawn
from testbed.commands import as_json, command
from testbed.enrolling_cdm import enrolling_cdm
from testbed.specifications import analysis, in_cohort, small_specification, subset

pytestmark = pytest.mark.slow

# As listed with the files: cohorts, subsets, controls, comparisons and analyses.
PUBLISHED = {
    "strategus_testdata.json": (11, 6, 12, 2, 2),
    "template.json": (3, 2, 68, 1, 1),
    "template_synthesis.json": (0, 0, 0, 0, 0),
    "glp1_dili.json": (3, 0, 130, 1, 1),
    "legend_t2dm_arpah.json.gz": (39, 443, 20, 36, 2),
    "antiplatelet.json.gz": (13, 0, 100, 1, 8),
    "retinopathy_screening.json": (17, 0, 0, 0, 0),
}
KNOWN_FLAWS = {
    "strategus_testdata.json": ("priorOutcomeLookback", "mdrrThreshold", "seed"),
    "template.json": ("(1001)", "splines are shrunk"),
    "template_synthesis.json": ("combine",),
    "glp1_dili.json": ("mdrrThreshold",),
    "legend_t2dm_arpah.json.gz": ("overrides", "1, 2 are equal", "negate", "identifierExpression"),
    "antiplatelet.json.gz": ("stratified", "priorOutcomeLookback"),
}


class Parts:
    """The small specification, with a name for each part that a test edits."""

    def __init__(self):
        self.whole = small_specification()
        self.resource = self.whole["sharedResources"][0]
        self.rule = self.whole["sharedResources"][1]["negativeControlOutcomes"]
        self.controls = self.rule["negativeControlOutcomeCohortSet"]
        self.modules = self.whole["moduleSpecifications"]
        self.module = self.modules[1]["settings"]
        self.analyses = self.module["cmAnalysisList"]
        self.comparisons = self.module["targetComparatorOutcomesList"]
        self.comparison = self.comparisons[0]
        self.outcomes = self.comparison["outcomes"]

    def redefine(self, *operators, **more):
        self.resource["subsetDefs"] = [subset(1, *operators, **more)]

    def saved(self, folder):
        (path := folder / "specification.json").write_text(json.dumps(self.whole))
        return path


@pytest.fixture
def parts():
    return Parts()


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_file_passes_with_its_flaws_named(shared, name):
    said = as_json("check", shared / "strategus/specs" / name)
    assert said["faults"] == []
    assert tuple(said["counts"].values()) == PUBLISHED[name]
    assert said["not_run"]
    for flaw in KNOWN_FLAWS.get(name, ()):
        assert any(flaw in warning for warning in said["warnings"]), flaw
    assert len(said["warnings"]) < 20


@pytest.mark.parametrize("name", ["operators_v5", "operators_v6", "strategus_testdata"])
def test_cohorts_subsets_and_controls_are_those_of_hades(shared, tmp_path, name):
    folder = shared / "strategus/gibleed" / name
    own = folder / "specification.json"
    whole = read_specification(own if own.exists() else shared / f"strategus/specs/{name}.json")
    whole["moduleSpecifications"] = [{"module": "CohortGeneratorModule"}]
    run_undrawn(whole, shared / "cdm/gibleed", tmp_path)
    sums = (
        "SELECT cohort_definition_id AS cohort_id, count(*) AS entries, "
        "count(DISTINCT subject_id) AS subjects, sum(subject_id) AS sum_subject_id, "
        "sum(cohort_start_date - DATE '1970-01-01') AS sum_start_days, "
        "sum(cohort_end_date - DATE '1970-01-01') AS sum_end_days FROM cohort GROUP BY 1"
    )
    ours = pd.DataFrame(as_json("query", tmp_path, sums, "--private")).set_index("cohort_id")
    theirs = pd.read_csv(folder / "cohorts.csv", index_col="cohort_id").query("entries > 0")
    assert ours.to_dict("index") == theirs.drop(columns="kind").to_dict("index")


def test_a_converted_study_gives_the_same_estimates(parts, small_cdm, tmp_path):
    parts.modules.append({"module": "OurOwnModule", "settings": {"anything": 1}})
    parts.resource["cohortDefinitions"][1]["cohortId"] = parts.comparison["comparatorId"] = 2**40
    sent = parts.saved(tmp_path)
    converted = as_json("convert", sent, "--out", tmp_path / "study")["study"]
    rows = []
    for name, study in {"sent": sent, "converted": converted}.items():
        run_undrawn(study, small_cdm, tmp_path / name)
        rows.append(ohdsi_lite.read_results(tmp_path / name))
    pd.testing.assert_frame_equal(*rows)
    assert rows[0].log_rr.notna().sum() == 10
    assert set(zip(rows[0].target_id, rows[0].comparator_id, strict=True)) == {(1001, 2**40)}
    assert "OurOwnModule" in str(as_json("query", tmp_path / "sent", "FROM notice"))


@pytest.mark.parametrize("name", ["specs/template.json", "gibleed/operators_v6/specification.json"])
def test_converting_and_packing_keep_the_protocol(shared, tmp_path, name):
    sent = shared / "strategus" / name
    study = read_study(sent).finish()
    converted = read_study(ohdsi_lite.convert_specification(sent, out=tmp_path)).finish()
    assert converted == study.model_copy(update={"specification": None})
    assert ohdsi_lite.pack_study(sent, tmp_path / "p.zip") == converted.protocol_hash
    packed = read_study(tmp_path / "p.zip")
    assert json.loads(packed.finish().specification) == read_specification(sent)
    assert packed.translated.not_run == read_study(sent).translated.not_run


def test_a_name_stays_text_in_a_converted_study(parts, tmp_path):
    name = '../a"\\\n[cohorts.x]\x7f\x00 β'
    parts.resource["cohortDefinitions"][1]["cohortName"] = name
    parts.modules.append({"module": "X\nblind = false"})
    study = ohdsi_lite.convert_specification(parts.saved(tmp_path), out=tmp_path / "study")
    written = tomllib.loads(study.read_text("utf-8"))
    assert "blind" not in written
    [table] = [each for each in written["cohorts"].values() if each["cohort_id"] == 2]
    assert table["label"] == name.replace("\n", " ")
    assert (study.parent / table["atlas"]).resolve().parent == study.parent / "cohorts"


def test_converting_replaces_no_file(parts, tmp_path):
    (tmp_path / "study.toml").write_text("mine")
    command("convert", parts.saved(tmp_path), "--out", tmp_path, exit_code=2)
    assert (tmp_path / "study.toml").read_text() == "mine"
    assert not (tmp_path / "cohorts").exists()


def test_an_edited_study_cannot_pass_for_its_specification(parts):
    protocol = json.loads(read_study(parts.whole).finish().to_json())
    assert protocol["specification"]
    assert read_study(protocol | {"seed": 2}).finish().specification is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_is_read_however_it_was_saved(parts, tmp_path, encoding, pack):
    text = json.dumps(parts.whole, ensure_ascii=False, indent=2, sort_keys=True)
    (path := tmp_path / "A.JSON").write_bytes(pack(text.replace("\n", "\r\n").encode(encoding)))
    assert specification_hash(read_specification(path)) == specification_hash(parts.whole)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b'{"ConceptSets": []}',
        b'{"a": ',
        b"\xff\xfe{",
        gzip.compress(b"{}", mtime=0)[:12],
    ],
)
def test_a_file_that_is_no_specification_is_refused(tmp_path, content):
    (path := tmp_path / "a.json").write_bytes(content)
    assert str(path) in as_json("check", path, exit_code=2)["faults"][0]


@pytest.mark.parametrize(
    ("reader", "written", "value"),
    [
        ("integers", 1, [1]),
        ("integers", ["  376707", 5.0, "1e+05", 2**40], [376707, 5, 100_000, 2**40]),
        *(("integers", nothing, []) for nothing in (None, [], {}, "", [None], "NA")),
        ("numbers", ["Inf", "0.1", 0], [float("inf"), 0.1, 0]),
        ("days", ["20151231", "2015-12-31", 20151231], ["2015-12-31"] * 3),
        *(("integers", bad, None) for bad in (1.5, True, "4.33E+06", "one", [[1]], 2**63)),
        ("days", "20151331", None),
    ],
)
def test_values_are_read_as_r_writes_them(reader, written, value):
    notes = Notes()
    assert getattr(Block({"key": written}, "a", notes), reader)("key") == (value or [])
    assert [fault.partition(":")[0] for fault in notes.faults] == ["a.key"] * (value is None)


@pytest.mark.parametrize("part", ["whole", "resource", "rule", "module", "comparison"])
def test_a_key_that_nobody_honours_is_refused_by_name(parts, part):
    getattr(parts, part).update(newSetting=0, attr_note="R's own", unused=None)
    [fault] = translate(parts.whole).faults
    assert "newSetting" in fault


FAULTS = {
    "cycle": lambda p: p.redefine(in_cohort(1001)),
    "subsetType": lambda p: p.redefine({"subsetType": "NewOperator", "size": 3}),
    "newLimit": lambda p: p.redefine({"subsetType": "LimitSubsetOperator", "newLimit": 3}),
    "targetCohortId": lambda p: p.resource["cohortSubsets"][0].update(targetCohortId=9),
    "subsetId": lambda p: p.resource["cohortSubsets"][0].update(subsetId=9),
    "cohortDefinition": lambda p: p.resource["cohortDefinitions"][0].update(cohortDefinition="{"),
    "thiazide_2": lambda p: p.resource["cohortDefinitions"][1].update(cohortDefinition='{"a":1}'),
    "analysisId": lambda p: p.analyses.append(analysis(1, 30)),
    "twice": lambda p: p.comparisons.append(p.comparison),
    "trueEffectSize": lambda p: p.outcomes[1].update(trueEffectSize=2),
    "occurrenceType": lambda p: p.rule.update(occurrenceType="last"),
}


@pytest.mark.parametrize("named", FAULTS)
def test_a_fault_is_named_and_no_other(parts, tmp_path, named):
    FAULTS[named](parts)
    said = as_json("check", parts.saved(tmp_path), exit_code=2)
    assert said["faults"]
    assert all(named in fault for fault in said["faults"])
    assert said.keys() == {"faults", "warnings", "not_run", "counts"}


FLAWS = {
    "id 77": lambda p: p.outcomes.append({"outcomeId": 77}),
    "id 78": lambda p: p.comparison.update(comparatorId=78),
    "own comparator": lambda p: p.comparisons.append(p.comparison | {"targetId": 2}),
    "outcome 2 ": lambda p: p.outcomes.append({"outcomeId": 2}),
    "listed twice": lambda p: p.controls.append(p.controls[0] | {"cohortId": 200}),
    "4 negative controls": lambda p: p.outcomes.pop(),
    "are equal": lambda p: p.analyses.append(analysis(3, 90)),
    "without excluded": lambda p: p.analyses[0].update(createPsArgs={"stopOnError": True}),
    "another id": lambda p: p.redefine(identifierExpression="targetId * 10 + definitionId"),
    "never evaluated": lambda p: p.redefine(identifierExpression="stop('evaluated')"),
    "negate": lambda p: p.redefine(in_cohort(3, negate=True)),
    "two cohorts": lambda p: p.controls.append({"cohortId": 1, "outcomeConceptId": 5}),
}


@pytest.mark.parametrize("named", FLAWS)
def test_what_hades_would_run_is_a_warning(parts, named):
    assert named not in str(ohdsi_lite.check_study(parts.whole).warnings)
    FLAWS[named](parts)
    assert named in str(ohdsi_lite.check_study(parts.whole).warnings)


def test_a_control_takes_a_cohort_s_id_only_after_its_subsets_are_built(parts):
    parts.controls.append({"cohortId": 1, "outcomeConceptId": 5})
    cohorts = read_study(parts.whole).finish().cohorts
    by_id = {cohort.cohort_id: cohort for cohort in cohorts.values()}
    assert by_id[1].concepts == [5]
    assert cohorts[by_id[1001].subset_of].atlas


def asked(whole, **options):
    """Each analysis and outcome, with the settings that the outcome has of its own."""
    translated = translate(whole, **options)
    assert translated.faults == []
    ids = {name: table["cohort_id"] for name, table in translated.study["cohorts"].items()}
    found = {}
    for question in translated.study["questions"]:
        for name in question["outcomes"] + question["negative_outcomes"]:
            own = dict(question.get("outcome_settings", {}).get(name, {}))
            for each in own.pop("analyses", question["analyses"]):
                found[translated.study["analyses"][each]["id"], ids[name]] = own
    return found


@pytest.mark.parametrize(
    ("table", "dropped"),
    [
        ({"analysisId": [1, 2], "outcomeId": [3, 101]}, {(1, 3), (2, 101)}),
        ({"outcomeId": 101, "attr_class": "data.frame"}, {(1, 101), (2, 101)}),
        ([{"targetId": 1001, "analysisId": 2, "outcomeId": 102}], {(2, 102)}),
        ({"targetId": 2, "outcomeId": 3}, set()),
        ({"analysisId": 2}, {(2, each) for each in (3, 101, 102, 103, 104, 105)}),
    ],
)
def test_an_exclusion_drops_the_estimates_that_equal_it(parts, table, dropped):
    everything = asked(parts.whole).keys()
    parts.module["analysesToExclude"] = table
    assert everything - asked(parts.whole).keys() == dropped
    assert read_study(parts.whole).faults == []


def test_overrides_are_ignored_as_in_hades_unless_asked_for(parts, tmp_path):
    parts.outcomes[0]["riskWindowEnd"] = 90
    assert "riskWindowEnd" in str(translate(parts.whole).warnings)
    assert not any(asked(parts.whole).values())
    applied = {key: own for key, own in asked(parts.whole, apply_overrides=True).items() if own}
    assert list(applied) == [(1, 3)]
    assert applied[1, 3]["time_at_risk"]["end"] == "cohort_start + 90"
    command("convert", parts.saved(tmp_path), "--out", tmp_path, "--apply-overrides")
    hashes = [read_study(s).finish().protocol_hash for s in (parts.whole, tmp_path / "study.toml")]
    assert hashes[0] != hashes[1]


def test_a_file_for_the_coordinator_is_not_run_at_a_site(shared, small_cdm, tmp_path):
    file = shared / "strategus/specs/template_synthesis.json"
    said = as_json("run", file, "--cdm", small_cdm, "--out", tmp_path / "out", exit_code=2)
    assert "combine" in said["faults"][0]


def test_a_published_study_runs_where_its_cohorts_have_people(shared, tmp_path):
    whole = read_specification(shared / "strategus/specs/glp1_dili.json")
    [comparison] = whole["moduleSpecifications"][-1]["settings"]["targetComparatorOutcomesList"]
    del comparison["outcomes"][7:]
    cdm = enrolling_cdm(read_study(whole).finish(), 300, risk=0.3).write(tmp_path / "cdm")
    run_undrawn(whole, cdm, tmp_path / "out")
    rows = ohdsi_lite.read_results(tmp_path / "out")
    assert rows.status.value_counts().to_dict() == {"estimated": 6, "blinded": 1}
    assert set(rows.outcome_id) == {each["outcomeId"] for each in comparison["outcomes"]}


def test_a_long_start_of_attrition_is_shown_once_for_all_outcomes(parts, small_cdm, tmp_path):
    parts.redefine(
        *({"subsetType": "DemographicSubsetOperator", "ageMin": n} for n in range(1, 14))
    )
    parts.outcomes[1]["trueEffectSize"] = None
    run_undrawn(parts.whole, small_cdm, tmp_path)
    view = folder_page(tmp_path).values["study"].evidence[0]
    first, second = (entry.row.question_id for entry in view.entries)
    assert view.details.own_attrition(first) == (view.details.attrition(first), 0)
    steps, skipped = view.details.own_attrition(second)
    assert skipped > 12
    assert steps == view.details.attrition(second)[skipped:]
