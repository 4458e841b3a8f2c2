"""The figures that only a manuscript has, and the title and notes that let any stand alone."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, PALE, VERMILION, WIDE, Plot
from ohdsi_lite.report.forest import draw_interval
from ohdsi_lite.report.formats import RatioInterval

_LINE = 0.165  # inches
_CLEAR_OF_THE_AXES = 45  # letters of a heading, which the line of no effect must not cross


def lines_of(text: str, width: int) -> list[str]:
    whole = figures.label(text, 5000).replace("95% CI", "95%\N{NO-BREAK SPACE}CI")
    return textwrap.wrap(whole, width, break_on_hyphens=False) or [""]


def _write(
    axes: Axes, x: float, y: float, lines: Sequence[str], size: float = 9, **look: Any
) -> None:
    """Centred on `y`. Each line is a text of its own, to keep its alignment in any font."""
    for place, line in enumerate(lines):
        at = y + _LINE * (place - (len(lines) - 1) / 2)
        axes.text(x, at, line, va="center", size=size, **look)


def _sheet(figure: Figure) -> Axes:
    """The whole figure, in inches from its top left corner."""
    width, height = figure.get_size_inches()
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return axes


def captioned(plot: Plot, title: str, notes: list[str]) -> Figure:
    """The figure with room made above it for its title, and beneath for its notes."""
    figure = plot.figure()
    width, height = figure.get_size_inches()
    room = (width - 0.2) / (WIDE - 0.2)
    head, foot = lines_of(title, int(96 * room)), lines_of(" ".join(notes), int(150 * room))
    above, below = 0.2 + _LINE * len(head), 0.15 + _LINE * len(foot)
    whole = above + height + below
    figure.set_size_inches(width, whole)
    for axes in figure.axes:
        x, y, across, up = axes.get_position().bounds
        axes.set_position((x, (below + y * height) / whole, across, up * height / whole))
    for key in figure.legends:
        key.set_bbox_to_anchor((0, below / whole, 1, height / whole))
    sheet = _sheet(figure)
    _write(sheet, 0.1, above / 2, head, size=10.5, weight="bold")
    _write(sheet, 0.1, whole - below / 2, foot, size=8)
    return figure


class FlowStep(NamedTuple):
    description: str
    left: tuple[str, ...]  # for each arm
    lost: tuple[str, ...]


def flow_plot(arms: tuple[str, ...], steps: tuple[FlowStep, ...]) -> Figure:
    names = [lines_of(name, 26) for name in arms]
    texts = [lines_of(step.description, 52) for step in steps]
    heights = [max(0.34, _LINE * len(text)) for text in texts]
    top, gap = 0.15 + _LINE * max(map(len, names)), 0.3
    figure = figures.canvas(WIDE, top + sum(heights) + gap * (len(steps) - 1) + 0.1)
    sheet, centres, y = _sheet(figure), (4.85, 7.15), top
    for x, name in zip(centres, names, strict=False):
        _write(sheet, x, top / 2, name, ha="center", weight="bold")
    arrow = {"arrowstyle": "-|>", "color": GREY, "shrinkA": 0, "shrinkB": 0}
    for place, (step, text, height) in enumerate(zip(steps, texts, heights, strict=True)):
        _write(sheet, 3.75, y + height / 2, text, ha="right")
        last = place == len(steps) - 1
        for x, left, lost in zip(centres, step.left, step.lost, strict=False):
            fill = PALE if last else "white"
            sheet.add_patch(Rectangle((x - 0.9, y), 1.8, height, fc=fill, ec=INK, lw=0.8))
            _write(sheet, x, y + height / 2, [left], ha="center", weight=700 if last else 400)
            if place:
                sheet.annotate("", (x, y), (x, y - gap), arrowprops=arrow)
                _write(sheet, x + 0.1, y - gap / 2, [lost], size=8, color=GREY)
        y += height + gap
    return figure


class ForestLine(NamedTuple):
    """A heading has no cells."""

    name: str
    depth: int
    # The events, the estimate as drawn, and one more.
    cells: tuple[str, ...] = ()
    interval: RatioInterval = RatioInterval()
    flagged: bool = False
    note: str = ""  # in place of the interval


def outcome_forest(lines: tuple[ForestLine, ...], headings: tuple[str, ...], axis: str) -> Figure:
    names = [lines_of(line.name, 34 - 2 * line.depth if line.cells else 105) for line in lines]
    heights = [0.08 + _LINE * len(name) for name in names]
    top, bottom, left, width = 0.6, 0.55, 3.35, 2.25
    whole = top + sum(heights) + bottom
    figure = figures.canvas(WIDE, whole)
    axes = figure.add_axes((left / WIDE, bottom / whole, width / WIDE, sum(heights) / whole))
    ends = [(line.interval.lower, line.interval.ratio, line.interval.upper) for line in lines]
    low, high = figures.log_range(figures.logs(ends), widest=50)
    axes.set(xlim=(low, high), ylim=(whole - bottom, top), yticks=[], xlabel=axis)
    axes.spines["left"].set_visible(False)
    figures.ratio_ticks(axes.xaxis, low, high, most=6)
    sheet, columns, y = _sheet(figure), (2.8, 6.4, 7.85), top
    sheet.hlines([0.03, top - 0.03], 0.1, WIDE - 0.1, color=INK, linewidth=0.8)
    for x, heading in zip(columns, headings, strict=True):
        _write(sheet, x, top / 2, lines_of(heading, 19), ha="center", weight="bold", size=8.5)
    for place, (line, name, height) in enumerate(zip(lines, names, heights, strict=True)):
        middle, colour = y + height / 2, VERMILION if line.flagged else INK
        weight = "normal" if line.cells or line.depth else "bold"
        _write(sheet, 0.1 + 0.14 * line.depth, middle, name, weight=weight)
        for x, cell in zip(columns, line.cells, strict=False):
            _write(sheet, x, middle, [cell], ha="center", color=colour, size=8.5)
        short = not line.cells and len(line.name) < _CLEAR_OF_THE_AXES
        if lines[place + short].interval.known:
            axes.plot([0, 0], [y, y + height], color=INK, linewidth=0.8, zorder=1)
        if line.interval.known:
            look = (VERMILION, "X") if line.flagged else (BLUE, "s")
            draw_interval(axes, middle, line.interval, *look, hollow=False)
        else:
            _write(sheet, left, middle, [line.note], color=GREY, style="italic", size=8.5)
        y += height
    return figure
