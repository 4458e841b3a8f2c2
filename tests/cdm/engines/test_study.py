"""A whole study on a server, as a user runs it."""

from dataclasses import replace

import duckdb
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.store.folder import OutputFolder
from testbed import studies
from testbed.commands import command
from testbed.outputs import undrawn


@pytest.fixture(scope="module")
def tables():
    return studies.small_cdm(people=600).arrow()


@pytest.fixture
def expected(made_once, files, tables):
    @undrawn()
    def fill(folder):
        study, cdm = studies.write_study(folder), files.load(tables).source
        ran = ohdsi_lite.run_study(study, cdm=cdm, out=folder / "out")
        ohdsi_lite.unblind(ran, reason="A test", override=True)

    return ohdsi_lite.read_results(made_once("on_duckdb", fill) / "out")


def test_a_study_gives_duckdbs_estimates_and_keeps_no_secret(server, expected, tables, tmp_path):
    study = studies.write_study(tmp_path)
    place = server.load(tables)
    place = replace(place, source=getattr(server, "connect_url", place.source))
    site, out = place.site_file(tmp_path), tmp_path / "out"
    with undrawn():
        said = [command("run", study, "--site", site, "--out", out)]
    said.append(command("query", place.source, "SELECT count(*) FROM person", "--site", site))
    assert "600" in said[-1].stdout

    # With the site file and the checks gone, `unblind` must find the server from the store.
    site.unlink()
    with duckdb.connect(OutputFolder(out).private) as store:
        assert store.execute("DELETE FROM step WHERE name = 'cohorts'").fetchone() == (1,)
    said.append(command("unblind", out, "--reason", "A test", "--override"))

    assert expected.log_rr.notna().sum() > 20
    pd.testing.assert_frame_equal(ohdsi_lite.read_results(out), expected, check_exact=True)

    assert not any(server.secret in each.output for each in said)
    written = [file.read_bytes() for file in out.rglob("*") if file.is_file()]
    assert any(place.source.encode() in content for content in written)
    assert not any(server.secret.encode() in content for content in written)
