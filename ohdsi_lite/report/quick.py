"""Cheaper ways to the same SVG, for figures that nobody will edit.

Most of what a small figure costs is the five artists that matplotlib makes for every tick, and the
measuring of texts that a browser will align by itself.
"""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis, YAxis
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_mixed import MixedModeRenderer
from matplotlib.backends.backend_svg import FigureCanvasSVG, RendererSVG
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.markers import TICKDOWN, TICKLEFT
from matplotlib.text import Text

_POINTS_AN_INCH, _RASTER_DPI = 72, 170
_NO_METADATA = dict.fromkeys(["Date", "Creator", "Format", "Type"])
# From a line's anchor down to its baseline, in the size of its font.
_DROPS = {"top": 0.76, "center_baseline": 0.38, "center": 0.26, "baseline": 0, "bottom": -0.24}
_measures: dict[tuple[Any, ...], tuple[float, float, float]] = {}


class _Renderer(RendererSVG):
    def get_text_width_height_descent(
        self, s: str, prop: FontProperties, ismath: Any
    ) -> tuple[float, float, float]:
        """Legends and labels recur, and matplotlib would measure them for each figure."""
        key = s, prop.get_size_in_points(), prop.get_weight(), prop.get_style()
        if key not in _measures:
            _measures[key] = super().get_text_width_height_descent(s, prop, ismath)
        return _measures[key]


def svg_of(figure: Figure) -> bytes:
    FigureCanvasSVG(figure)
    figure.set_dpi(_POINTS_AN_INCH)
    svg, (width, height) = io.StringIO(), figure.get_size_inches()
    size = width * _POINTS_AN_INCH, height * _POINTS_AN_INCH
    vectors = _Renderer(*size, svg, image_dpi=_RASTER_DPI, metadata=_NO_METADATA)
    figure.draw(MixedModeRenderer(figure, width, height, _RASTER_DPI, vectors))  # type: ignore[arg-type]
    vectors.finalize()
    return svg.getvalue().encode()


class QuickText(Text):
    """One upright line."""

    def draw(self, renderer: RendererBase) -> None:
        x, y = self.get_transform().transform(self.get_unitless_position())
        y -= _DROPS[self.get_verticalalignment()] * self.get_fontproperties().get_size_in_points()
        pen, down = renderer.new_gc(), renderer.get_canvas_width_height()[1] - y
        pen.set_foreground(self.get_color())
        renderer.draw_text(pen, x, down, self.get_text(), self.get_fontproperties(), 0, mtext=self)


class _Ruler(Axis):
    majorTicks = minorTicks = []  # noqa: N815

    def get_major_ticks(self, numticks: int | None = None) -> list[Any]:
        return []

    get_minor_ticks = get_major_ticks

    def draw(self, renderer: RendererBase) -> None:
        axes, name = self.axes, "x" if isinstance(self, XAxis) else "y"
        style: Any = matplotlib.rcParams
        across = name == "x"
        low, high = sorted(self.get_view_interval())
        places, slack = np.asarray(self.get_majorticklocs()), 1e-10 * (high - low)
        every = self.get_major_formatter().format_ticks(list(places))
        inside = (low - slack <= places) & (places <= high + slack)
        places, labels = places[inside], np.array(every, object)[inside]

        def line(along: Any, out: Any, **look: Any) -> None:
            side = axes.get_xaxis_transform() if across else axes.get_yaxis_transform()
            xy = (along, out) if across else (out, along)
            Line2D(*xy, transform=side, figure=self.figure, **look).draw(renderer)

        if self.get_tick_params().get("gridOn"):
            spans = np.tile([0, 1, np.nan], len(places))
            line(places.repeat(3), spans, color=style["grid.color"], lw=style["grid.linewidth"])
        length = style[f"{name}tick.major.size"]
        line(
            places,
            np.zeros(len(places)),
            ls="",
            marker=TICKDOWN if across else TICKLEFT,
            ms=length,
            mew=style[f"{name}tick.major.width"],
            color=style[f"{name}tick.color"],
        )

        beside = axes.get_xaxis_text1_transform if across else axes.get_yaxis_text1_transform
        transform, va, ha = beside(length + style[f"{name}tick.major.pad"])
        text = QuickText(transform=transform, va=va, ha=ha)
        for place, label in zip(places, labels, strict=True):
            text.set_text(label)
            text.set_position((place, 0) if across else (0, place))
            text.draw(renderer)
        font = text.get_fontproperties()
        if self.label.get_text():
            widths = (renderer.get_text_width_height_descent(each, font, False) for each in labels)
            depth = font.get_size_in_points() if across else max(widths, default=[0])[0]
            edge = transform.transform((0, 0))[int(across)] - depth - self.labelpad
            self.label.set_position((0.5, edge) if across else (edge, 0.5))
        self.label.draw(renderer)


class _Bottom(_Ruler, XAxis):
    pass


class _Left(_Ruler, YAxis):
    pass


class QuickAxes(Axes):
    """They have major ticks on the bottom and the left, upright labels, and perhaps a grid."""

    def text(self, x: float, y: float, s: str, fontdict: Any = None, **look: Any) -> Text:
        if "bbox" in look:
            return super().text(x, y, s, fontdict, **look)
        look.setdefault("transform", self.transData)
        text = QuickText(x, y, s, **look)
        self.add_artist(text)
        return text

    def _init_axis(self) -> None:
        self.xaxis, self.yaxis = _Bottom(self, clear=False), _Left(self, clear=False)
        for side, spine in self.spines.items():
            spine.register_axis(self.xaxis if side in ("bottom", "top") else self.yaxis)
