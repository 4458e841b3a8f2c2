"""A manuscript has the results' own numbers, and when masked no more than a bundle."""

import io
import re
import shutil
import zipfile
from xml.etree import ElementTree

import duckdb
import pandas as pd
import pytest
from python_calamine import CalamineWorkbook

import ohdsi_lite
from ohdsi_lite import write_manuscript
from ohdsi_lite.paper import manuscript
from testbed import studies
from testbed.commands import as_json, command
from tests.network.sharing import elsewhere, tables_of

HOSTILE = '=HYPERLINK("x") <b>&$x$ ../ü'
RARE = "rare"  # an outcome with a few events, which fails on power


@pytest.fixture(scope="module")
def made(made_once, small_cdm):
    """One study at three stages. `opened` has the rare outcome blinded, and `forced` has not."""

    def fill(folder):
        cohorts = f"[cohorts]\n{RARE} = {{ conditions = [{studies.RARE_CONTROL}] }}"
        study = studies.write_study(
            folder,
            ("[cohorts]", cohorts),
            ("drugs = [100]", f"drugs = [100], label = '{HOSTILE}'"),
            ('["angioedema"]', f'["angioedema", "{RARE}"]'),
            (f", {studies.RARE_CONTROL}]", "]\npositive_effect_sizes = []"),
            (
                "[controls]",
                "[subgroups]\nyoung = { max_age = 55, analyses = ['stratified'] }\n[controls]",
            ),
        )
        ohdsi_lite.run_study(study, cdm=small_cdm, out=folder / "blinded")
        for name, override in (("opened", False), ("forced", True)):
            shutil.copytree(folder / "blinded", folder / name)
            ohdsi_lite.unblind(folder / name, reason="A test", override=override)
        for name, masked in (("masked", True), ("exact", False)):
            write_manuscript(folder / "forced", out=folder / name, masked=masked)
        ohdsi_lite.export_bundle(folder / "forced", "North", folder / "north.zip")

    return made_once("manuscript", fill)


def table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False, encoding="utf-8-sig")


def whole(cell):
    """A masked count is negative, as in a bundle."""
    return int(cell.replace(",", "").replace("<", "-"))


def contents(folder):
    """Every byte, but for the time at which the workbook was made."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with zipfile.ZipFile(io.BytesIO(files.pop("tables.xlsx"))) as book:
        return files | {name: book.read(name) for name in book.namelist() if "docProps" not in name}


def words_in(path):
    return " ".join(" ".join(ElementTree.parse(path).getroot().itertext()).split())


def asked(estimates):
    rows = estimates[estimates.verdict.notna() & estimates.subgroup.isna()]
    return rows.set_index(["outcome", "analysis"])


def test_the_main_table_has_the_numbers_of_the_results(made):
    lines = table(made / "exact" / "main_table.csv").set_index(["Outcome", "Analysis"])
    rows = asked(ohdsi_lite.read_results(made / "forced"))
    effects = ohdsi_lite.open_results(made / "forced").absolute_effects
    assert sorted(lines.index) == sorted(rows.index)
    for analysis in ("crude", "stratified"):
        line, row = lines.loc["angioedema", analysis], rows.loc["angioedema", analysis]
        for arm in ("target", "comparator"):
            years, events = row[f"{arm}_days"] / 365.25, row[f"{arm}_outcomes"]
            assert whole(line[f"People: on the {arm}"]) == row[f"{arm}_subjects"]
            assert whole(line[f"Events: on the {arm}"]) == events
            assert whole(line[f"Person-years: on the {arm}"]) == round(years)
            rate = line[f"Events per 1,000 person-years: on the {arm}"]
            assert rate == f"{1000 * events / years:.1f}"
        interval = f"{row.cal_rr:.2f} ({row.cal_ci_95_lb:.2f} to {row.cal_ci_95_ub:.2f})"
        assert line["Calibrated hazard ratio (95% CI)"] == interval
        assert interval in words_in(made / "exact" / "forest.svg")
        own = effects[effects.question_id == row.question_id]
        [gap] = own.query(
            "analysis == @analysis and measure == 'risk' and day == 365"
        ).cal_difference
        assert line["Horizon, days"] == "365"
        difference = line["Calibrated risk difference per 1,000 people (95% CI)"]
        assert difference.startswith(f"{1000 * gap:.1f} (")
    forced = rows.index[rows.overridden.eq(True)]
    assert len(forced)
    assert set(lines.index[lines.Remarks.str.contains("override")]) == set(forced)


def test_each_figure_names_what_it_shows_and_names_stay_text(made):
    folder = made / "masked"
    kinds = {path.stem.split("-")[0] for path in folder.glob("*.svg")}
    assert kinds == {"flow", "forest", "curves", "subgroups"}
    for path in folder.glob("*.svg"):
        said = words_in(path)
        assert all(each in said for each in (HOSTILE, "thiazide")), path.name
        assert re.search("crude|stratified", said)
        assert re.search(f"angioedema|{RARE}", said)
    legends = (folder / "legends.txt").read_text("utf-8")
    assert all(path.name in legends for path in folder.iterdir() if path.stem != "legends")
    assert set(table(folder / "main_table.csv").Target) == {f"'{HOSTILE}"}
    assert not any(b"<f>" in text for name, text in contents(folder).items() if "sheet" in name)
    book = CalamineWorkbook.from_path(folder / "tables.xlsx")
    assert len(book.sheet_names) == 1 + len([*folder.glob("*.csv")])
    assert (
        book.get_sheet_by_name("main_table", load_merged_cells=False).to_python()[3][0] == HOSTILE
    )
    assert HOSTILE in (folder / "methods.txt").read_text("utf-8")


def test_no_masked_count_is_small_or_finer_than_the_bundle_s(made):
    exact = asked(ohdsi_lite.read_results(made / "forced")).loc[RARE]
    assert exact[["target_outcomes", "comparator_outcomes"]].isin([1, 2, 3, 4]).any(axis=None)
    released = asked(tables_of(made / "north.zip")["estimate"])
    lines = table(made / "masked" / "main_table.csv").set_index(["Outcome", "Analysis"])
    assert lines.loc[RARE, "crude"].Remarks.count("Protected") == 1
    for key, line in lines[~lines.Remarks.str.startswith("Blinded")].iterrows():
        for heading, name in (("People", "subjects"), ("Events", "outcomes")):
            for arm in ("target", "comparator"):
                cell, sent = line[f"{heading}: on the {arm}"], released.loc[key][f"{arm}_{name}"]
                assert cell == "\N{EN DASH}" if pd.isna(sent) else whole(cell) == sent
    drawn = pd.read_csv(made / "masked" / "forest.csv", float_precision="round_trip")
    drawn = drawn.set_index(["outcome", "analysis"])[["rr", "ci_95_lb", "cal_rr", "cal_p"]]
    pd.testing.assert_frame_equal(drawn, released.loc[drawn.index, drawn.columns])
    flows = [*(made / "masked").glob("flow*.svg")]
    people = [whole(n) for path in flows for n in re.findall(r"n = ([\d,]+)", words_in(path))]
    assert {n % 5 for n in people} == {0}
    assert not any("left out" in words_in(path) for path in flows)
    assert not [*(made / "masked").glob(f"curves*{RARE}*")]
    assert not any("Number at risk" in table(p) for p in (made / "masked").glob("curves*.csv"))


def test_what_stays_at_the_site_changes_no_byte_of_a_masked_manuscript(made, tmp_path):
    """Exact counts move within their bands, and private words and figures are replaced."""
    altered = shutil.copytree(made / "forced", tmp_path / "altered")
    with duckdb.connect(altered / "results.duckdb") as store:
        for change in (
            "attrition SET target_subjects = target_subjects // 5 * 5 + (step + 1) % 5",
            "kaplan_meier SET at_risk = at_risk + 1, death_risk = 0.123",
            "study SET cdm_name = 'PRIVATE', fingerprint = 'PRIVATE'",
            "diagnostic SET detail = 'PRIVATE'",
            "unblinding SET reason = 'PRIVATE'",
            "estimate SET reason = 'PRIVATE', cal_rr = 77, cal_q = 0.77 WHERE verdict IS NOT NULL",
            "absolute_effect SET cal_difference = 0.777",
        ):
            store.execute(f"UPDATE {change}")
    write_manuscript(altered, out=tmp_path / "masked")
    assert contents(tmp_path / "masked") == contents(made / "masked")
    write_manuscript(altered, out=tmp_path / "exact", masked=False, analyses=["stratified"])
    assert b"PRIVATE" in contents(tmp_path / "exact")["methods.txt"]
    assert b"777.0" in contents(tmp_path / "exact")["main_table.csv"]
    assert (tmp_path / "exact").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("options", [[], ["--unmasked"]])
def test_a_blinded_question_shows_nothing(made, tmp_path, options):
    files = as_json("manuscript", made / "blinded", "--out", tmp_path / "none", *options)["files"]
    assert len(files) == 4
    lines = table(tmp_path / "none" / "main_table.csv")
    assert list(lines) == ["Target", "Comparator", "Outcome", "Analysis", "Remarks"]

    some = tmp_path / "some"
    command("manuscript", made / "opened", "--out", some, "--analysis", "stratified", *options)
    seen = set()
    for path in some.glob("*.csv"):
        rows = table(path).rename(columns=str.lower)
        if "outcome" in rows:
            seen |= set(rows.outcome)
            assert not re.search(r"\d", "".join(rows[rows.outcome == RARE].to_numpy().flat))
    assert seen == {"angioedema", RARE}
    assert [path.name for path in some.glob("*.svg") if RARE in words_in(path)] == ["forest.svg"]


def test_a_network_s_has_the_pool_and_each_open_site(made, tmp_path):
    south = ohdsi_lite.export_bundle(made / "opened", "South", tmp_path / "south.zip")
    bundles = [made / "north.zip", elsewhere(south)]
    network = ohdsi_lite.combine(bundles, out=tmp_path / "network", method="fixed")
    write_manuscript(
        network, out=tmp_path / "paper", analyses=["stratified"], outcomes=["angioedema"]
    )
    [line] = table(tmp_path / "paper" / "main_table.csv").to_dict("records")
    pooled = asked(ohdsi_lite.read_results(network)).loc["angioedema", "stratified"]
    assert line["Calibrated hazard ratio (95% CI)"].startswith(f"{pooled.cal_rr:.2f} (")
    sites = table(tmp_path / "paper" / "sites.csv")
    assert list(sites.Site) == ["North", "South"]
    assert sites["Events: on the target"].map(whole).sum() == whole(line["Events: on the target"])
    assert len([*(tmp_path / "paper").glob("table_1*")]) == 2
    command("manuscript", network.folder, "--out", tmp_path / "x", "--unmasked", exit_code=2)


def test_bad_input_is_refused_and_writes_nothing(made, tmp_path, monkeypatch):
    def refused(source, *options, out=tmp_path / "new"):
        return command("manuscript", source, "--out", out, *options, exit_code=2).stderr

    assert "in use" in refused(made / "forced", out=made / "exact")
    assert "in use" in refused(made / "forced", out=made / "north.zip")
    assert "no results" in refused(tmp_path)
    assert "stratified" in refused(made / "forced", "--analysis", "stratifed")
    assert "not both" in refused(made / "forced", "--unmasked", "--min-cell-count", "9")
    assert "--min-cell-count" in refused(made / "forced", "--min-cell-count", "0")
    monkeypatch.setattr(manuscript, "MAX_ESTIMATES", 3)
    assert "--analysis" in refused(made / "forced")
    assert not list(tmp_path.iterdir())
