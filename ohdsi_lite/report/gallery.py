"""A page's figures: their names, their numbers and their way into the page."""

import base64
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

from matplotlib.figure import Figure

from ohdsi_lite.report.figures import Plot


@dataclass(frozen=True)
class Picture:
    number: int
    name: str
    width: int = 0
    height: int = 0
    source: str | None = None  # None where the page has shown it already


class Gallery:
    """Names and numbers figures as a template meets them, and draws each once."""

    def __init__(self, *, draws: bool = True) -> None:
        self.plots: dict[str, Plot] = {}
        self._draws = draws
        self._numbers: dict[Hashable, int] = {}
        self._scope: tuple[str, ...] = ()

    def within(self, *names: str | None, caller: Callable[[], str]) -> str:
        """For a template's `call` block: the names of what it holds start with these."""
        outer, self._scope = self._scope, (*self._scope, *filter(None, names))
        inner, self._scope = caller(), outer
        return inner

    def full_name(self, name: str) -> str:
        return "/".join([*self._scope, name])

    def has_shown(self, plot: Plot) -> bool:
        return plot.content in self._numbers

    def show(self, name: str, plot: Plot) -> Picture:
        name = wanted = self.full_name(name)
        repeats = 1
        while name in self.plots:
            name = f"{wanted} {(repeats := repeats + 1)}"
        self.plots[name] = plot
        is_new = not self.has_shown(plot)
        number = self._numbers.setdefault(plot.content, len(self._numbers) + 1)
        if not (is_new and self._draws):
            return Picture(number, name)
        svg, width, height = plot.svg()
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
        return Picture(number, name, width, height, source)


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
