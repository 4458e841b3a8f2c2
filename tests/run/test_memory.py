import re

import pytest

import ohdsi_lite
from ohdsi_lite import InputError
from ohdsi_lite.cdm.source import open_cdm
from ohdsi_lite.run import memory
from ohdsi_lite.run.folder import run_state
from ohdsi_lite.study.site import bytes_in
from testbed.outputs import undrawn
from testbed.studies import STUDY, write_study


@pytest.fixture
def in_use(monkeypatch):
    """The test process's own size says nothing about a run's."""

    def pretend(size):
        info = type("Info", (), {"rss": size})
        monkeypatch.setattr(memory.psutil.Process, "memory_info", lambda _: info)

    return pretend


@undrawn()
def test_too_low_a_limit_is_said_before_any_model_with_one_that_will_do(
    small_run, small_cdm, tmp_path, in_use
):
    in_use(0)
    study, out = write_study(tmp_path), tmp_path / "limited"
    with pytest.raises(InputError, match="would need about") as refusal:
        ohdsi_lite.run_study(study, cdm=small_cdm, out=out, memory_limit="800MB")
    assert set(run_state(out).steps.step) == {"checks", "cohorts", "covariates"}

    enough = re.search(r"about (\S+ GB)", str(refusal.value))[1]
    ohdsi_lite.run_study(study, cdm=small_cdm, out=out, memory_limit=enough)
    assert ohdsi_lite.read_results(out).equals(ohdsi_lite.read_results(small_run))


def test_the_need_follows_the_covariates_that_the_study_asks_for(
    small_cdm, tmp_path, in_use, monkeypatch
):
    in_use(0)
    monkeypatch.setattr(memory, "_COVARIATE_VALUE", 10**6)  # as if there were millions of people

    def need(covariates):
        study = write_study(tmp_path, ("adjustment =", f"covariates = {covariates}\nadjustment ="))
        with pytest.raises(InputError, match="would need about") as refusal:
            ohdsi_lite.run_study(study, cdm=small_cdm, out=tmp_path / "out", memory_limit="800MB")
        return bytes_in(re.search(r"about (\S+ GB)", str(refusal.value))[1])

    assert need("{ long_term_days = 30 }") < need("{}") < need("{ long_term_days = 900 }")


def test_a_run_that_outgrows_the_sites_limit_stops(small_cdm, tmp_path, in_use):
    in_use(2_100_000_000)
    site = tmp_path / "site.toml"
    site.write_text('memory_limit = "2 gb"')
    with pytest.raises(InputError, match=r"reached 2\.1 GB of memory, over its limit of 2 GB"):
        ohdsi_lite.run_study(write_study(tmp_path), cdm=small_cdm, site=site, out=tmp_path / "out")


@undrawn()
def test_unblinding_keeps_the_runs_limit_unless_given_another(
    small_run, small_cdm, tmp_path, in_use
):
    in_use(0)
    out = ohdsi_lite.run_study(
        write_study(tmp_path), cdm=small_cdm, out=small_run, memory_limit="2GB"
    )
    in_use(2_100_000_000)
    with pytest.raises(InputError, match="over its limit of 2 GB"):
        ohdsi_lite.unblind(out, reason="A test", override=True)
    ohdsi_lite.unblind(out, reason="A test", override=True, memory_limit="3GB")
    assert "blinded" not in set(ohdsi_lite.read_results(out).status)


def test_duckdb_is_given_its_share(small_cdm, tmp_path):
    with open_cdm(str(small_cdm), threads=1, scratch=tmp_path, memory=2**28) as cdm:
        setting = cdm._engine.fetch("SELECT current_setting('memory_limit') AS size")
    assert setting["size"].to_pylist() == ["256.0 MiB"]


@pytest.mark.parametrize(
    ("typed", "size"), [("8GB", 8e9), (" 1.5 gb ", 1.5e9), ("900M", 9e8), ("2GiB", 2**31)]
)
def test_sizes_are_read_as_typed(typed, size):
    assert bytes_in(typed) == size


@pytest.mark.parametrize("typed", ["8", "1,5GB", "lots", "-1GB", "", "8GB or 4GB", "100MB"])
def test_other_limits_are_refused_before_anything_is_written(typed, small_cdm, tmp_path):
    with pytest.raises(InputError, match=r"with its unit|even a small study"):
        ohdsi_lite.run_study(
            write_study(tmp_path), cdm=small_cdm, out=tmp_path / "out", memory_limit=typed
        )
    assert not (tmp_path / "out").exists()


def test_people_who_would_not_fit_are_not_fetched(small_cdm, tmp_path, in_use, monkeypatch):
    in_use(0)
    monkeypatch.setattr(memory, "_PERIOD_OF_ANYONE", 10**7)  # as if there were millions
    study = write_study(tmp_path, text=STUDY + '[analyses.own]\ndesign = "sccs"\n')
    with pytest.raises(InputError, match="would need over"):
        ohdsi_lite.run_study(study, cdm=small_cdm, out=tmp_path / "out", memory_limit="1GB")
    assert set(run_state(tmp_path / "out").steps.step) == {"checks"}
