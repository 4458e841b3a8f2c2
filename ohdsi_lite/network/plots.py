"""A network's plots: forests, I squared, and each site's scores, balance and risks."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, LINE, PALE, SMALL, VERMILION, mark
from ohdsi_lite.report.forest import broken, draw_interval
from ohdsi_lite.report.formats import RatioInterval, capital, number, percent

LOW_I2 = 0.25
_FEW_POINTS = 12
_NAMED_COVARIATES = 40  # at each site, the furthest from 0
_FIGURES = 1.35  # inches beside a forest
MOST_PANELS, _PANELS_ACROSS = 12, 4
_MOST_MARKED = 25
_ARM_LOOKS = {"target": (VERMILION, "-"), "comparator": (BLUE, "--")}


class Line(NamedTuple):
    name: str
    intervals: tuple[RatioInterval, ...]  # one for each panel
    kind: Literal["site", "left_out", "pool", "prediction"] = "site"
    note: str = ""  # written where it has no interval
    key: str = ""  # of its row in a table


def site_forest(lines: tuple[Line, ...], titles: tuple[str, ...], measure: str) -> Figure:
    """A panel for each of `titles`, with its figures beside it. One alone fits a phone."""
    width, letters = (figures.WIDE, 26) if titles[1:] else (figures.HALF, 17)
    names = [figures.wrapped(line.name, letters) or [""] for line in lines]
    left = max(0.25 + 0.072 * max(len(part) for name in names for part in name), 0.9)
    room = (width - left) / len(titles)
    notes = [figures.wrapped(line.note, figures.letters(room) - 2) for line in lines]
    notes = [
        [] if any(e.known for e in line.intervals) else n
        for line, n in zip(lines, notes, strict=True)
    ]
    heights = np.array(
        [0.1 + LINE * max(map(len, each)) for each in zip(names, notes, strict=True)]
    )
    top, middles = 0.35 if titles[1:] else 0.1, heights.cumsum() - heights / 2
    figure = figures.canvas(width, 0.6 + top + heights.sum(), left=left, top=top, right=_FIGURES)
    shown = [each for line in lines if line.kind != "prediction" for each in line.intervals]
    ends = [end for each in shown for end in (each.lower, each.ratio, each.upper)]
    low, high = figures.log_range(figures.logs(ends), widest=50)
    panels = figures.panels(figure, 1, len(titles), wspace=_FIGURES / (room - _FIGURES))
    for place, (axes, title) in enumerate(zip(panels, titles, strict=True)):
        axes.set(xlim=(low, high), ylim=(heights.sum() + 0.03, 0), yticks=[])
        axes.set_title(title, loc="left", size=10, weight="bold")
        for y, line, name, note in zip(middles, lines, names, notes, strict=True):
            each = line.intervals[place]
            look: dict[str, Any] = {"color": VERMILION if line.kind == "left_out" else INK}
            look["weight"] = "bold" if line.kind == "pool" else "normal"
            if not place:
                figures.write_lines(axes, -0.05, y, [(part, look) for part in name])
                behind = {"facecolor": "white", "linewidth": 0, "pad": 1}
                grey = {"color": GREY, "style": "italic", "size": SMALL, "bbox": behind}
                figures.write_lines(axes, 0.01, y, [(part, grey) for part in note], ha="left")
            _draw(axes, y, line, each)
            if each.known:
                words = each.span if line.kind == "prediction" else each.text
                figures.write_lines(axes, 1.05, y, [(words, look | {"size": SMALL})], ha="left")
                at = (each.lower or each.upper) if each.one_sided else each.ratio
                text = f"{line.name}: {measure} {words}{f', {title.lower()}' * bool(title)}"
                figures.name_points(
                    axes, figures.logs([at]).clip(low, high), [y], [text], [line.key]
                )
        if pools := [n for n, line in enumerate(lines) if line.kind == "pool"]:
            axes.axhline(heights[: pools[0]].sum(), color=PALE, linewidth=1)
        axes.axvline(0, color=INK, linewidth=0.9, zorder=1)
        axes.spines["left"].set_visible(False)
        axes.set_xlabel(f"{capital(measure)} (95% interval)")
        figures.ratio_ticks(axes.xaxis, low, high, most=5)
    return figure


def _draw(axes: Axes, y: float, line: Line, each: RatioInterval) -> None:
    lower, centre, upper = figures.logs([each.lower, each.ratio, each.upper])
    low, high = axes.get_xlim()
    if line.kind == "pool" and low <= lower <= centre <= upper <= high:
        axes.fill([lower, centre, upper, centre], y + np.array([0, 0.08, 0, -0.08]), color=INK)
        return
    looks = {"site": (BLUE, "s"), "left_out": (VERMILION, "X"), "pool": (INK, "D")}
    draw_interval(axes, y, each, *looks.get(line.kind, (GREY, "")), hollow=False)


def i2_plot(points: tuple[tuple[str, str, float, float], ...]) -> Figure:
    """Each point is a name and a key, with I squared before and after calibration."""
    figure = figures.canvas(figures.HALF, 3.1, top=0.4, left=0.75)
    [axes] = figures.panels(figure)
    names, keys, before, after = zip(*points, strict=True)
    x = broken(np.zeros(len(points)), np.ones(len(points)))
    alpha = 0.85 if len(points) <= _FEW_POINTS else 0.3
    axes.plot(x, broken(np.array(before), np.array(after)), "o-", color=BLUE, ms=4.5, alpha=alpha)
    for place, (when, values) in enumerate((("before", before), ("after", after))):
        texts = (
            f"{n}: I² {percent(i2)} {when} calibration" for n, i2 in zip(names, values, strict=True)
        )
        figures.name_points(axes, [place] * len(points), values, texts, keys)
    axes.axhline(LOW_I2, color=GREY, linestyle="--", linewidth=1)
    axes.set(xlim=(-0.3, 1.3), ylim=(-0.04, 1.02), ylabel="I², the disagreement between sites")
    axes.set_xticks([0, 1], ["Before calibration", "After calibration"])
    axes.set_yticks(np.linspace(0, 1, 5), ["0%", "25%", "50%", "75%", "100%"])
    key = [(mark(BLUE, "o", "-"), "A question in one analysis"), (mark(GREY, line="--"), "25%")]
    figures.legend(figure, key)
    return figure


def in_panels(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """The rows of as many sites as one figure holds."""
    return [part for _, part in rows.groupby(rows.groupby("site").ngroup() // MOST_PANELS)]


def _panels(
    rows: pd.DataFrame, arms: tuple[str, str], labels: tuple[str, str], *, one_scale: bool
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """A panel for each site. Without `one_scale`, heights have no numbers."""
    sites = list(rows.groupby("site"))
    across = min(max(len(sites), 2), _PANELS_ACROSS)
    down = -(-len(sites) // across)
    titles = [figures.wrapped(site, 96 // across, 100) for site, _ in sites]
    more = LINE * (max(map(len, titles)) - 1)
    figure = figures.canvas(figures.WIDE, 0.95 + (1.75 + more) * down, top=0.65 + more)
    figure.subplots_adjust(hspace=0.45 + more, wspace=0.12)
    panels: list[tuple[Axes, pd.DataFrame]] = []
    for place, (_, own) in enumerate(sites):
        first = panels[0][0] if panels else None
        axes = figure.add_subplot(
            down, across, place + 1, sharex=first, sharey=first if one_scale else None
        )
        axes.set_title("\n".join(titles[place]), loc="left", size=9.5)
        axes.tick_params(left=one_scale, labelleft=one_scale and place % across == 0)
        axes.set_xlabel(labels[0] * (place + across >= len(sites)))
        axes.set_ylabel(labels[1] * (place % across == 0))
        panels.append((axes, own))
    looks = zip(_ARM_LOOKS.values(), arms, strict=True)
    figures.legend(figure, [(mark(c, line=s), arm) for (c, s), arm in looks])
    return figure, panels


def preference_panels(rows: pd.DataFrame, target: str, comparator: str) -> Figure:
    figure, panels = _panels(
        rows, (target, comparator), ("Preference score", "Density"), one_scale=False
    )
    for axes, own in panels:
        own = own.sort_values("preference")
        middles = own.preference.to_numpy()
        edges = np.r_[0, (middles[1:] + middles[:-1]) / 2, 1]
        axes.axvspan(0.3, 0.7, color=PALE, alpha=0.5, linewidth=0)
        for arm, (colour, line) in _ARM_LOOKS.items():
            heights = own[f"{arm}_density"].fillna(0)
            axes.stairs(heights, edges, color=colour, fill=True, alpha=0.15)
            axes.stairs(heights, edges, color=colour, linestyle=line, linewidth=1.3)
        axes.set_xlim(0, 1)
        axes.set_xticks([0, 0.3, 0.7, 1], ["0", "0.3", "0.7", "1"])
    return figure


def risk_panels(rows: pd.DataFrame, target: str, comparator: str) -> Figure:
    figure, panels = _panels(
        rows, (target, comparator), ("Days at risk", "Risk of the outcome, %"), one_scale=True
    )
    for axes, own in panels:
        for arm, (colour, line) in _ARM_LOOKS.items():
            curve = own[(own.arm == arm) & (own.day > 0)].sort_values("day")
            days = np.r_[0, curve.day.to_numpy(float)]
            risk, upper, lower = (100 * np.r_[0, 1 - curve[c]] for c in ("survival", "lb", "ub"))
            marker = "o" if len(days) < _MOST_MARKED else ""
            axes.fill_between(days, lower, upper, color=colour, alpha=0.13, linewidth=0)
            axes.plot(days, risk, color=colour, linestyle=line, marker=marker, ms=3.5)
            if marker:
                who = f"{own.site.iloc[0]}, {target if arm == 'target' else comparator}"
                texts = (
                    f"{who}: {number(at)}% ({number(lb)} to {number(ub)}) by day {day:,.0f}"
                    for day, at, lb, ub in zip(
                        days[1:], risk[1:], lower[1:], upper[1:], strict=True
                    )
                )
                figures.name_points(axes, days[1:], risk[1:], texts)
    panels[0][0].set(xlim=(0, None), ylim=(0, None))
    return figure


def balance_strips(rows: pd.DataFrame, pooled: str, limit: float) -> Figure:
    """Each site's standardized differences, and last the `pooled` ones."""
    strips = sorted(rows.groupby("site"), key=lambda each: each[0] == pooled)
    sites = ["Network" if site == pooled else site for site, _ in strips]
    names = [figures.wrapped(site, 17) or [""] for site in sites]
    left = max(0.25 + 0.072 * max(len(part) for name in names for part in name), 0.9)
    heights = np.array([0.2 + LINE * len(name) for name in names])
    figure = figures.canvas(figures.HALF, 0.7 + heights.sum(), left=left, top=0.1)
    [axes] = figures.panels(figure)
    reach = min(max(1.5 * limit, 1.05 * rows.sdm_after.abs().max()), max(1.0, 1.5 * limit))
    axes.set(xlim=(-1.03 * reach, 1.03 * reach), ylim=(heights.sum(), 0), yticks=[])
    for place, (site, own) in enumerate(strips):
        middle = heights[: place + 1].sum() - heights[place] / 2
        own = own.assign(
            x=own.sdm_after.clip(-reach, reach),
            y=middle + (np.arange(len(own)) * 0.618 % 1 - 0.5) * 0.22,
        )
        look: dict[str, Any] = {"color": INK if site == pooled else BLUE, "s": 9, "alpha": 0.5}
        axes.scatter(own.x, own.y, rasterized=len(rows) > figures.MANY_POINTS, linewidths=0, **look)
        figures.write_lines(axes, -0.03, middle, [(part, {}) for part in names[place]])
        far = own.iloc[np.argsort(-own.sdm_after.abs().to_numpy())[:_NAMED_COVARIATES]]
        texts = (
            f"{sites[place]}: {row.covariate_name or row.covariate_id}, {number(row.sdm_after)}"
            for row in far.itertuples()
        )
        figures.name_points(axes, far.x, far.y, texts, map(str, far.covariate_id))
    for x in (-limit, limit):
        axes.axvline(x, color=GREY, linestyle="--", linewidth=1)
    axes.set_xlabel("Standardized difference, as analysed")
    return figure
