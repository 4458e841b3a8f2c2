import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx  # noqa: PT013
from typer.testing import CliRunner

import ohdsi_lite
from ohdsi_lite.cli.main import app

SITES = pd.DataFrame({"database": ["<a>", "b", "c"], "log_rr": np.log([1, 2, 4]), "se_log_rr": 0.2})
WORKED = {"log_rr": 0.693, "se_log_rr": 0.4, "rr": 2, "ci_95_lb": 0.913, "ci_95_ub": 4.382}
WORKED |= {"tau2": 0.440, "q": 24.023, "i2": 0.917}


def test_the_command_gives_the_fixed_keys_and_a_report(tmp_path):
    file, page = tmp_path / "sites.csv", tmp_path / "page.html"
    file.write_text(SITES.to_csv(index=False) + "empty,,\n")
    result = CliRunner().invoke(
        app, ["meta", str(file), "--method", "dl", "--json", "--report", str(page)]
    )
    found = json.loads(result.stdout)
    assert {key: found[key] for key in WORKED} == approx(WORKED, abs=1e-3)
    assert found["sites"][0]["without_rr"] == approx(8**0.5)
    assert "Left out" in result.stderr
    assert "<b>2.00</b> (0.91 to 4.38)" in page.read_text()
    assert "<a>" not in page.read_text()
    assert (
        "2.00 (0.91 to 4.38)"
        in CliRunner().invoke(app, ["meta", str(file), "--method", "dl"]).stdout
    )


@pytest.mark.parametrize(("method", "weighted"), [("bayesian", False), ("dl", True)])
def test_weights_are_shown_only_by_a_method_that_has_them(method, weighted):
    assert ("weight" in str(ohdsi_lite.meta(SITES, method=method))) == weighted


def test_ratios_with_intervals_do_as_well():
    rr, reach = np.array([1, 2, 4]), np.exp(1.959964 * 0.2)
    table = pd.DataFrame({"Site": list("abc"), "HR": rr, "lower": rr / reach, "upper": rr * reach})
    assert ohdsi_lite.meta(table).ci_95_ub == approx(ohdsi_lite.meta(SITES).ci_95_ub)


def test_a_table_of_profiles(shared):
    file = shared / "reference/synthesis/small_counts_profiles.csv"
    assert ohdsi_lite.meta(file, method="fixed").log_rr == approx(0.892, abs=5e-4)
    assert ohdsi_lite.meta(file).method == "bayesian-profiles"


def test_all_faults_are_named_with_their_lines(tmp_path):
    file = tmp_path / "sites.csv"
    file.write_text("database,log_rr,se_log_rr\na,0.1,0.2\nA,0.1,0\nSummary,x,0.1\n")
    with pytest.raises(ohdsi_lite.InputError) as caught:
        ohdsi_lite.meta(file)
    lines = sorted(fault.split("line ")[1].split(":")[0] for fault in caught.value.faults)
    assert lines == [
        *("3, column database", "3, column se_log_rr", "4, column database", "4, column log_rr")
    ]


def test_one_site_and_none():
    assert ohdsi_lite.meta(SITES[1:2]).rr == approx(2)
    with pytest.raises(ohdsi_lite.InputError, match="0 sites"):
        ohdsi_lite.meta(SITES.assign(se_log_rr=np.inf))


def test_sites_that_answer_different_questions_are_not_pooled():
    with pytest.raises(ohdsi_lite.InputError, match="differ in analysisId"):
        ohdsi_lite.meta(SITES.assign(analysisId=[1, 1, 2]))
    assert ohdsi_lite.meta(SITES.assign(analysisId=1), method="dl").rr == approx(2)
