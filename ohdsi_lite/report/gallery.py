"""A page's figures: their names, their numbers and their way into the page."""

import base64
import gc
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from matplotlib.figure import Figure

from ohdsi_lite.report.figures import Plot

# As parts.html writes it.
_IMAGE = re.compile(
    r'<img data-key="(\w+)" width="(\d+)" height="(\d+)" '
    r'src="data:image/svg\+xml;base64,([\w+/=]+)"'
)


@dataclass(frozen=True)
class Picture:
    number: int
    name: str
    key: str = ""
    width: int = 0
    height: int = 0
    svg: str | None = None  # in base 64; None where the page has shown it already


class Gallery:
    """Names and numbers figures as a template meets them, and draws each once."""

    def __init__(self, earlier_page: str = "", *, draws: bool = True) -> None:
        """What an earlier page has, such as the controls before unblinding, is not drawn again."""
        self._earlier = {
            key: (int(width), int(height), svg)
            for key, width, height, svg in _IMAGE.findall(earlier_page)
        }
        self.plots: dict[str, Plot] = {}
        self._draws = draws
        self._numbers: dict[str, int] = {}
        self._scope: tuple[str, ...] = ()

    def within(self, *names: str | None, caller: Callable[[], str]) -> str:
        """For a template's `call` block: the names of what it holds start with these."""
        outer, self._scope = self._scope, (*self._scope, *filter(None, names))
        inner, self._scope = caller(), outer
        return inner

    def full_name(self, name: str) -> str:
        return "/".join([*self._scope, name])

    def has_shown(self, plot: Plot) -> bool:
        return plot.key in self._numbers

    def show(self, name: str, plot: Plot) -> Picture:
        name = wanted = self.full_name(name)
        repeats = 1
        while name in self.plots:
            name = f"{wanted} {(repeats := repeats + 1)}"
        self.plots[name] = plot
        is_new = not self.has_shown(plot)
        number = self._numbers.setdefault(plot.key, len(self._numbers) + 1)
        if not (is_new and self._draws):
            return Picture(number, name)
        return Picture(number, name, plot.key, *(self._earlier.get(plot.key) or _drawn(plot)))


def _drawn(plot: Plot) -> tuple[int, int, str]:
    # A figure is thousands of objects in cycles. If they live through collections, they bring on
    # a sweep of the whole process, which takes as long as five figures.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        svg, width, height = plot.svg()
    finally:
        gc.collect(0)
        if was_collecting:
            gc.enable()
    return width, height, base64.b64encode(svg).decode()


class Figures(Mapping[str, Figure]):
    """Each is drawn when it is first asked for."""

    def __init__(self, plots: Mapping[str, Plot]) -> None:
        self._plots, self._drawn = plots, dict[str, Figure]()

    def __getitem__(self, name: str) -> Figure:
        if name not in self._plots:
            raise KeyError(f"There is no figure {name!r}. Choose from {list(self)}.")
        if name not in self._drawn:
            self._drawn[name] = self._plots[name].figure()
        return self._drawn[name]

    def __contains__(self, name: object) -> bool:
        return name in self._plots

    def __iter__(self) -> Iterator[str]:
        return iter(self._plots)

    def __len__(self) -> int:
        return len(self._plots)

    def __repr__(self) -> str:
        return f"Figures({list(self)})"
