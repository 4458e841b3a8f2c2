import base64
import json
import math
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest

from ohdsi_lite.core import EstimateKey
from ohdsi_lite.errors import InputError
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import open_results, write_results
from ohdsi_lite.run.folder_page import folder_page
from ohdsi_lite.run.report import last_report, write_report
from ohdsi_lite.store.folder import OutputFolder


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self._words = [], []
        self.html = path.read_text(encoding="utf-8")
        self.feed(self.html)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        self._words.append(" " * (tag in ("td", "th", "small", "dd")))

    def handle_data(self, data):
        if not self.cdata_elem:  # as in a script
            self._words.append(data)

    def values(self, attribute):
        return [attrs[attribute] for _, attrs in self.tags if attribute in attrs]

    def figures(self, alt):
        """The texts in each figure whose alt text starts so."""
        sources = [a["src"] for t, a in self.tags if t == "img" and a["alt"].startswith(alt)]
        trees = [ElementTree.fromstring(base64.b64decode(s.partition(",")[2])) for s in sources]
        return [[text.text for text in tree.findall(".//{*}text")] for tree in trees]


FOREST, CURVES, SIZES = "Forest plot", "The share of each arm", "Each control's estimate"


@pytest.fixture(scope="module")
def unblinded(demo_run):
    return Page(OutputFolder(demo_run.unblinded).report)


@pytest.fixture
def tables(demo_run):
    """The results of the matched analysis, to change at will."""
    with open_results(demo_run.unblinded) as results:
        every = {name: results[name] for name in metadata.tables}
    return {
        name: (rows[rows.analysis == "matched"] if "analysis" in rows else rows).copy()
        for name, rows in every.items()
    }


@pytest.fixture
def report_of(tmp_path):
    def write(tables):
        revealed = set(EstimateKey.of_rows(tables["estimate"]))
        path, earlier = OutputFolder(tmp_path).results, last_report(tmp_path)
        write_results(path, tables, site="here", protocol_hash="abc", revealed=revealed)
        return Page(write_report(tmp_path, earlier))

    return write


def of_interest(tables):
    return tables["estimate"][tables["estimate"].true_rr.isna()]


def test_the_page_stands_alone_and_its_links_lead_somewhere(unblinded):
    ids, links = unblinded.values("id"), unblinded.values("href")
    assert len(set(ids)) == len(ids)
    assert {link[:21] for link in set(links) - {f"#{each}" for each in ids}} == {
        "data:,",
        "data:application/gzip",
    }
    assert {source[:19] for source in unblinded.values("src")} == {"data:image/svg+xml;"}
    assert all(attrs["alt"] for tag, attrs in unblinded.tags if tag == "img")
    assert [attrs for tag, attrs in unblinded.tags if tag == "script"] == [{"type": "module"}]
    assert not {"nan", "None", "<NA>", "inf"} & set(unblinded.text.split())


def test_a_blinded_report_has_diagnostics_and_no_effect(demo_run):
    page = Page(OutputFolder(demo_run.blinded).report)
    assert page.figures(FOREST) == page.figures(CURVES) == []
    assert not any("Q1" in texts for texts in page.figures(""))
    assert len(page.figures(SIZES)) == 3
    assert "the curves would reveal the effect" in page.text
    assert "No unblinding is on record" in page.text
    assert "has unmasked counts" in page.text
    assert "≤ 2.00" in page.text  # the top of power's band is not shown as its value


def test_estimates_and_provenance_are_those_of_the_store(unblinded, tables):
    for row in of_interest(tables).itertuples():
        events = f"{row.target_outcomes:,} / {row.comparator_outcomes:,}"
        plain = f"{row.rr:.2f} ({row.ci_95_lb:.2f} to"
        assert events in unblinded.text
        assert plain in unblinded.text
        assert f"{row.cal_rr:.2f} ({row.cal_ci_95_lb:.2f} to" in unblinded.text
    about = tables["study"].iloc[0]
    assert f"Protocol hash {about.protocol_hash}" in unblinded.text
    assert f"Data fingerprint {about.fingerprint}" in unblinded.text


def test_metrics_and_their_plot_agree_with_a_count_of_the_controls(unblinded, tables):
    estimates = tables["estimate"]
    negatives = estimates[estimates.true_rr == 1]
    estimable = negatives[negatives.se_log_rr.notna()]
    alarms = int((estimable.p < 0.05).sum())
    assert f"({alarms} of {len(estimable)}) look significant before" in unblinded.text
    assert f"% {alarms} of {len(negatives)} " in unblinded.text
    covered = ((estimable.cal_ci_95_lb < 1) & (estimable.cal_ci_95_ub > 1)).sum()
    assert f"{covered} of {len(estimable)} include it" in unblinded.figures(SIZES)[1]


def test_numbers_at_risk_are_those_of_the_store(unblinded, tables):
    curves = tables["kaplan_meier"]
    curves = curves[curves.question_id == curves.question_id.iloc[0]]
    texts = unblinded.figures(CURVES)[2]
    ticks = [int(text) for text in texts[: texts.index("Days at risk")]]
    assert len(ticks) > 2
    shown = curves[curves.day.isin(ticks)]
    assert len(shown) == 2 * len(ticks)
    assert {f"{n:,}" for n in shown.at_risk} <= set(texts)


def test_an_override_is_marked_in_every_figure_that_shows_it(unblinded):
    assert all("opened by override" in texts for texts in unblinded.figures(FOREST))
    assert "Does not pass its diagnostics" in unblinded.figures(CURVES)[0]
    assert "Question, does not pass" in unblinded.figures("Negative controls")[0]


def test_analyses_that_share_a_propensity_model_share_its_figure(unblinded):
    assert len(unblinded.figures("Preference scores")) == 1
    assert unblinded.text.count("The figure is the same as") == 2


def test_names_stay_text_in_the_page_and_its_figures(tables, report_of):
    name = "_<script>$x^{$&比"
    first = of_interest(tables).iloc[0]
    renamed = {"matched": name, first.target: name, first.outcome: name, first.comparator: "a\x0bb"}
    for rows in tables.values():
        for column in {"analysis", "target", "comparator", "outcome", "cohort"} & set(rows):
            rows[column] = rows[column].map(lambda text: renamed.get(text, text))
    protocol = json.loads(tables["study"].protocol[0])
    protocol["analyses"][name] = protocol["analyses"]["matched"] | {"outcome_model": "poisson"}
    tables["study"] = tables["study"].assign(title=name, protocol=json.dumps(protocol))
    tables["estimate"]["nesting"] = name
    tables["notice"] = pd.DataFrame({"message": [name]})
    tables["unblinding"]["reason"] = tables["covariate_balance"]["covariate_name"] = name

    page = report_of(tables)
    assert "<script>" not in page.html
    assert f"Does {name}, compared with" in page.text
    assert f"the risk of {name} in people with {name}?" in page.text
    assert name in page.figures(FOREST)[0]
    assert {f"{name} (target)", "a b (comparator)"} <= set(page.figures(CURVES)[0])
    assert "calibrated rate ratio" in page.text


def test_a_study_without_controls_says_that_its_bias_is_unknown(tables, report_of):
    questions = of_interest(tables)
    blank = {column: math.nan for column in questions if column.startswith("cal_")}
    tables["estimate"] = questions.assign(**blank, verdict="sealed", overridden=True)
    kept = tables["calibration"][["analysis", "control_set", "method", "form"]]
    tables["calibration"] = kept.assign(reason="There are no controls.")
    for name in ("metric", "calibration_bound", "positive_control", "likelihood_profile"):
        del tables[name]
    for name in ("calibration_level", "imputed_control", "imputed_metric", "absolute_effect"):
        del tables[name]

    page = report_of(tables)
    assert "The bias of this analysis is unknown. There are no controls." in page.text
    assert page.text.count("No reliable answer") == len(questions)
    assert "Calibrated" not in page.figures(FOREST)[0]


def test_open_ends_left_out_controls_and_earlier_unblindings_show(tables, report_of):
    estimates = tables["estimate"]
    control = estimates[estimates.true_rr == 1].iloc[0]
    estimates.loc[control.name, "used_for_calibration"] = False
    why = "It does not pass on covariate balance for this outcome."
    estimates.loc[control.name, "left_out"] = why
    estimates[["cal_ci_95_lb", "cal_ci_95_ub", "cal_se_log_rr"]] = 0.0, math.inf, math.inf
    tables["calibration_bound"]["upper"] = math.inf
    tables["covariate_balance"].loc[lambda rows: rows.index[:2], "sdm_after"] = np.inf, np.nan
    earlier = tables["unblinding"].assign(reason="An early peek", in_force=False)
    tables["unblinding"] = pd.concat([earlier, tables["unblinding"]])

    text = report_of(tables).text
    assert "(0 to ∞)" in text
    assert (
        f"{control.outcome} {control.outcome_concept_id} "
        "Left out. It does not pass on covariate balance for this outcome."
    ) in text
    assert "Too rare" in text
    assert text.index("was unblinded before") < text.index("change the risk of")
    assert "An early peek override" in text


@pytest.mark.usefixtures("drawn_anew")
def test_the_same_results_give_the_same_bytes_whatever_the_plot_settings(
    tables, report_of, tmp_path
):
    first = report_of(tables).html
    with matplotlib.rc_context({"font.size": 30, "savefig.bbox": "tight"}):
        assert write_report(tmp_path).read_text(encoding="utf-8") == first
    assert {file.name for file in tmp_path.iterdir()} == {"results.duckdb", "report.html"}


@pytest.mark.usefixtures("drawn_anew")
def test_a_report_draws_only_what_has_changed_and_equals_a_fresh_one(
    tables, report_of, tmp_path, monkeypatch
):
    report_of(tables)
    curves = tables["kaplan_meier"]
    curves.loc[curves.index[0], "at_risk"] += 1
    drawn, draw = [], Plot.svg
    monkeypatch.setattr(Plot, "svg", lambda plot: drawn.append(plot) or draw(plot))
    again = report_of(tables).html
    assert len(drawn) == 1
    assert again == folder_page(tmp_path).html()


def test_a_report_that_cannot_be_written_gets_a_message(tables, report_of, tmp_path):
    OutputFolder(tmp_path).report.mkdir()
    with pytest.raises(InputError, match="cannot be written"):
        report_of(tables)
