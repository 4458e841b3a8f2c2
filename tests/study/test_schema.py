import copy
import json
import re
import tomllib

import pytest
from jsonschema import Draft7Validator

from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.simulation.output import render
from ohdsi_lite.study.reading import read_study
from ohdsi_lite.study.schema import FILES, file_schema
from testbed.commands import as_json, command
from testbed.studies import STUDY, write_study
from tests.schemas import complaints, settings_in

TEMPLATES = data_folder("templates")
FULL = tomllib.loads(
    STUDY.replace("[controls]", "[controls]\nnegative_exposures = [7, { target = [8] }]")
    + """
[analyses.inherits_its_method]
same_as = "stratified"
adjustment = { strata = 3 }
trimming = { method = "preference", lower = 0.2 }
study_start = 2010-01-01
covariates = { exclude = [1] }

[analyses.series]
design = "sccs"
time_at_risk = { end = "cohort_start + 30" }

[calibration]
method = "ml"

[diagnostics]
max_ease = 0.3
"""
)
USERS_NAMES = {("cohorts",), ("analyses",)}


def _tables(value, path=()):
    if isinstance(value, dict):
        yield path, value
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tables(inner, (*path, key))


@pytest.mark.parametrize("kind", FILES)
def test_a_schema_is_valid_needs_no_other_file_and_describes_every_key(kind):
    schema = file_schema(kind)
    Draft7Validator.check_schema(schema)
    assert not re.search(r"\$ref|allOf|oneOf", json.dumps(schema))  # Taplo does less with these.
    assert [key for key, inner in settings_in(schema) if not inner.get("description")] == []


def test_our_own_files_are_accepted(demo_run, simulated_benchmark):
    paths = [TEMPLATES / "study.toml", TEMPLATES / "benchmark.toml", demo_run.study]
    texts = [path.read_text("utf-8") for path in (*paths, simulated_benchmark / "benchmark.toml")]
    for study in (FULL, *map(tomllib.loads, [*texts, render("risk_study.toml")])):
        assert complaints("study", study) == []
    assert complaints("plan", tomllib.loads(render("risk_model.toml"))) == []


def test_the_outside_studies_are_accepted(shared):
    for path in (shared / "workload/study.toml", shared / "cdm/gibleed_study/study.toml"):
        assert complaints("study", tomllib.loads(path.read_text("utf-8"))) == []


def test_every_design_is_accepted_with_all_its_defaults_spelt_out(tmp_path):
    text = STUDY + "".join(f'[analyses.{name}]\ndesign = "{name}"\n' for name in DESIGNS)
    filled_in = read_study(write_study(tmp_path, text=text)).finish().to_json()
    assert complaints("study", json.loads(filled_in)) == []


def test_any_misspelt_key_is_refused():
    study, tried = copy.deepcopy(FULL), 0
    for path, table in list(_tables(study)):
        for key in [] if path in USERS_NAMES else list(table):
            table[f"{key}x"] = table.pop(key)
            assert f"'{key}x' was unexpected" in " ".join(complaints("study", study)), path
            table[key], tried = table.pop(f"{key}x"), tried + 1
    assert tried > 35


@pytest.mark.parametrize(
    ("analysis", "complaint"),
    [
        ({"design": "sccs", "adjustment": {"method": "none"}}, "'adjustment' was unexpected"),
        ({"design": "sccs", "time_at_risk": {"max_days": 9}}, "'max_days' was unexpected"),
        ({"same_as": "a", "adjustment": {"method": "match", "strata": 5}}, "'strata' was"),
        ({"same_as": "a", "adjustment": {"method": "stratify", "strata": 1}}, "minimum of 2"),
        ({"design": "cohort"}, "'cohort' is not one of"),
        ({"design": "sccs", "washout_days": "365"}, "not of type 'integer'"),
        ({"washout_days": 365}, "not valid under any"),
    ],
)
def test_a_setting_of_another_design_method_or_type_is_refused(analysis, complaint):
    assert complaint in " ".join(complaints("study", {"analyses": {"b": analysis}}))


def test_a_default_is_offered_only_where_the_designs_agree_on_it():
    keys = file_schema("study")["properties"]["analyses"]["additionalProperties"]["properties"]
    assert keys["washout_days"]["default"] == 365
    assert "default" not in keys["first_exposure_only"]
    assert "default" not in keys["time_at_risk"]["properties"]["start"]


def test_init_points_the_study_at_a_schema_beside_it(tmp_path):
    command("init", tmp_path / "new" / "mine.toml")
    mark, name = (tmp_path / "new" / "mine.toml").read_text("utf-8").splitlines()[0].split()
    assert mark == "#:schema"
    assert json.loads((tmp_path / "new" / name).read_text("utf-8")) == as_json("schema")


def test_the_schema_command_writes_into_a_folder_that_exists(tmp_path):
    name = command("schema", "site", "--out", tmp_path).stdout.split()[-1]
    assert "min_cell_count" in json.loads((tmp_path / name).read_text("utf-8"))["properties"]
    assert "no folder" in command("schema", "--out", tmp_path / "absent", exit_code=2).stderr
