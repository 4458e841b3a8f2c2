"""Results follow the study and data alone. benchmarks/changed_settings.py tries each setting."""

import re

import numpy as np
import pyarrow.parquet as pq
import pytest

from ohdsi_lite.designs import DESIGNS
from testbed import changes
from testbed.changes import CHANGES
from testbed.outputs import differing, stored

pytestmark = pytest.mark.slow


def test_every_setting_has_a_change_to_try(tmp_path):
    assert changes.unchanged_settings(tmp_path) == [], "add them to CHANGES in testbed/changes.py"


def test_every_change_of_the_study_but_its_title_changes_the_protocol_hash(tmp_path):
    def is_unnoticed(change):
        before, after = (changes.parsed(each, tmp_path) for each in (change.before, change.after))
        return before.protocol_hash == after.protocol_hash

    shown_only = re.compile(r"title|lost|.*\.(label|cohort_id)|analyses\.\w+\.id")
    for change in CHANGES:
        assert is_unnoticed(change) == bool(shown_only.fullmatch(change.path)), change


def test_a_rerun_after_the_model_file_has_changed_gives_what_a_fresh_run_gives(tmp_path):
    [change] = [each for each in CHANGES if each.path == "files.model"]
    before, resumed, fresh = changes.Trials(tmp_path).results(change)
    assert changes.moved(before, fresh)
    assert differing(resumed, fresh) == []


def test_row_order_and_threads_change_no_number_in_any_design(tmp_path):
    """So few covariates leave many propensity scores tied."""
    study = changes.STUDIES["prediction"] | changes.study_of(*DESIGNS)
    study["analyses"]["sccs"]["other_exposures"] = True
    study["analyses"]["case_crossover"] |= {"time_control": True, "control_days_before": 300}
    file, cdm = changes.write_study(study, tmp_path), changes.varied_cdm().write(tmp_path / "cdm")
    changes.run_undrawn(file, cdm, tmp_path / "first", threads=1)
    for table in cdm.iterdir():
        rows = pq.read_table(table)
        shuffled = rows.take(np.random.default_rng(0).permutation(len(rows)))
        pq.write_table(shuffled, table, row_group_size=100)
    changes.run_undrawn(file, cdm, tmp_path / "second", threads=8)
    first = stored(tmp_path / "first")
    assert differing(first, stored(tmp_path / "second")) == []
    estimated = first["estimate"].query("status == 'estimated'")
    for kind in ("true_rr.isna()", "true_rr == 1", "true_rr > 1"):
        assert set(estimated.query(kind).analysis) == set(DESIGNS)
