import pytest

from ohdsi_lite.store import cache

pytestmark = pytest.mark.slow

digest_now = cache.code_digest.__wrapped__


def test_the_code_s_digest_follows_the_code_and_not_stray_files(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "PACKAGE", tmp_path)
    (tmp_path / "stats").mkdir()
    code = tmp_path / "stats" / "power.py"
    code.write_text("POWER = 0.8")
    before = digest_now()
    for stray in (".DS_Store", "stats/.power.py.swp"):
        (tmp_path / stray).write_bytes(b"\x00\xff\x86")
    assert digest_now() == before
    code.write_text("POWER = 0.9")
    assert digest_now() != before


@pytest.mark.parametrize("library", ["numpy", "sqlglot", "duckcdm"])
def test_an_upgrade_of_what_computes_or_writes_sql_outdates_the_steps(library, monkeypatch):
    before, installed = digest_now(), cache.version
    monkeypatch.setattr(cache, "version", lambda name: installed(name) + ".1" * (name == library))
    assert digest_now() != before


@pytest.mark.parametrize(
    ("name", "analytic"),
    [
        ("cli/study.py", False),
        ("report/formats.py", False),
        ("run/view/study.py", False),
        ("run/plain_words.py", False),
        ("designs/sccs/view.py", False),
        ("designs/sccs/__init__.py", False),
        ("designs/words.py", False),
        ("calibration/plots.py", False),
        ("study/methods_text.py", False),
        ("prediction/on_cdm/view.py", False),
        ("designs/sccs/series.py", True),
        ("designs/sccs/settings.py", True),
        ("cdm/covariates/demographics.py", True),
        ("results/rows.py", True),
        ("run/tasks.py", True),
    ],
)
def test_a_comment_in_a_view_empties_no_cache(tmp_path, monkeypatch, name, analytic):
    monkeypatch.setattr(cache, "PACKAGE", tmp_path)
    (file := tmp_path / name).parent.mkdir(parents=True)
    file.write_text("")
    code, shown = digest_now(), cache.presentation_digest.__wrapped__()
    file.write_text("# A comment.")
    assert (digest_now() != code) == analytic
    assert (cache.presentation_digest.__wrapped__() != shown) != analytic
