"""The cheap way to a page's figures, against matplotlib's own."""

import io
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.designs.cohort_method.comparison import curve_days
from ohdsi_lite.designs.cohort_method.view import _balance_plot, _round_days
from ohdsi_lite.report import figures


def texts_of(svg):
    """Each text, with where it is anchored."""
    placed = (each for each in ElementTree.fromstring(svg).iterfind(".//{*}text") if each.get("x"))
    return sorted((each.text, float(each.get("x")), float(each.get("y"))) for each in placed)


@pytest.fixture(scope="module")
def plots(examples):
    """One of each kind in the study's report."""
    every = ohdsi_lite.open_results(examples / "study")._page().figures()._plots
    return {name.rpartition("/")[2]: plot for name, plot in every.items()}


def test_a_pages_figure_has_its_texts_where_matplotlib_puts_them(plots):
    assert len(plots) > 12
    for name, plot in plots.items():
        usual = io.BytesIO()
        with figures._house_style():
            plot.figure().savefig(usual, format="svg")
        ours, theirs = texts_of(plot.svg().svg), texts_of(usual.getvalue())
        assert [text for text, *_ in ours] == [text for text, *_ in theirs], name
        for text in {text for text, *_ in ours}:
            places = [np.sort([at for t, *at in each if t == text], 0) for each in (ours, theirs)]
            assert places[0] == pytest.approx(places[1], abs=1.5), (name, text)


def test_a_named_point_lies_on_its_mark(plots):
    for name in ("calibration", "controls_by_size", "negative_controls", "balance", "forest"):
        svg, width, height, points = plots[name].svg()
        marks = np.array(re.findall(rb'<use [^>]* x="([\d.]+)" y="([\d.]+)"', svg), float)
        assert points
        for x, y, *_ in points:
            place = 0.75 * np.array([x * width, y * height]) / 100
            assert np.abs(marks - place).max(axis=1).min() < 0.6, name


def test_a_cloud_of_points_is_pixels_in_its_place_and_its_worst_are_named():
    sizes = np.linspace(0.05, 0.5, 2 * figures.MANY_POINTS)
    cloud = pd.DataFrame({"sdm_before": sizes, "sdm_after": sizes[::-1]})
    named = cloud.iloc[[0, -1]].assign(covariate_id=[1, 2], covariate_name=["first", "last"])
    drawn = figures.Plot(_balance_plot, cloud, named, 0.1).titled("Balance", "A study").svg()
    [image] = ElementTree.fromstring(drawn.svg).iterfind(".//{*}image")
    left, across = (float(image.get(name)) / 0.75 for name in ("x", "width"))
    ends = [drawn.width * x / 100 for x, *_ in drawn.points]
    assert ends == pytest.approx([left, left + across], abs=6)


def test_risk_curves_are_steps_with_round_ticks(plots):
    [axes] = plots["kaplan_meier"].figure().axes
    assert {line.get_drawstyle() for line in axes.lines} == {"steps-post"}
    assert not (axes.get_xticks() % 50).any()


def test_every_round_tick_is_a_day_of_the_curves():
    for last in (0, 1, 7, 30, 89, 90, 200, 365, 790, 1825, 3652, 9000):
        days = curve_days(last)
        assert (days[0], days[-1]) == (0, last)
        assert min(last + 1, 38) <= len(days) <= 97
        assert re.fullmatch("[125]0*", str(np.diff(_round_days(days)).max(initial=1)))
        assert len(set(np.diff(_round_days(days)))) <= 1
