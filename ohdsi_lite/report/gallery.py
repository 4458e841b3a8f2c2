"""A page's figures and tables as its template meets them: their names, subjects and links."""

import base64
import gc
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup
from matplotlib.figure import Figure

from ohdsi_lite.report.figures import BETWEEN_FACTS, Plot

# As parts.html writes them.
_IMAGE = re.compile(
    r"""<img data-key="(\w+)" width="(\d+)" height="(\d+)" data-points='([^']*)' """
    r'src="data:image/svg\+xml;base64,([\w+/=]+)"'
)
_ONWARD = re.compile(r'<a class="shown" href="#([^"]+)">[^<]*</a>')
_LINK = re.compile(r'href="#([^"]+)"')

# A picture's width and height, its points in JSON, and its SVG in base 64.
Image = tuple[int, int, Markup, Markup]


@dataclass(frozen=True)
class Picture:
    number: int  # 0 if it is left out
    name: str
    subject: str = ""
    key: str = ""
    width: int = 0
    height: int = 0
    points: str = ""
    svg: str | None = None  # None where the page has shown it already


@dataclass(frozen=True)
class Part:
    """A part of a page. A table's rows light the points of the figures in the same one."""

    number: int = 0
    names: tuple[str, ...] = ()
    about: Mapping[str, str] = field(default_factory=dict)
    anchor: str = ""
    spares: bool = False
    # By name, the anchor of each diagnostic's row and what the row says.
    checks: dict[str, tuple[str, str]] = field(default_factory=dict)


class Gallery:
    """Names and numbers figures as a template meets them, and draws each once."""

    def __init__(self, earlier_page: str = "", *, draws: bool = True) -> None:
        """What an earlier page has, such as the controls before unblinding, is not drawn again."""
        self._earlier = {
            key: (int(width), int(height), Markup(points), Markup(svg))
            for key, width, height, points, svg in _IMAGE.findall(earlier_page)
        }
        self.plots: dict[str, Plot] = {}
        self.title, self.scope = "", Part()
        self._draws = draws
        self._numbers: dict[str, int] = {}
        self._parts = count(1)
        self._evidence: dict[str, str] = {}

    def entitle(self, title: str) -> str:
        self.title = title
        return ""

    def within(
        self,
        *names: str | None,
        about: Mapping[str, str | None] = {},
        anchor: str = "",
        spare: bool = False,
        caller: Callable[[], str],
    ) -> str:
        """For a template's `call` block: the names of what it holds start with these.

        Its figures and downloads say what they are `about`, and the ids of its diagnostics start
        with `anchor`. With `spare`, a page leaves out its figures.
        """
        outer = self.scope
        self.scope = Part(
            next(self._parts),
            (*outer.names, *filter(None, names)),
            {**outer.about, **{heading: text for heading, text in about.items() if text}},
            anchor,
            spare or outer.spares,
            dict(outer.checks),
        )
        inner = caller()
        self.scope = outer
        return inner

    def full_name(self, name: str) -> str:
        return "/".join([*self.scope.names, name])

    def has_shown(self, plot: Plot) -> bool:
        return plot.key in self._numbers

    def show(self, name: str, plot: Plot, title: str) -> Picture:
        name = wanted = self.full_name(name)
        if self.scope.spares and self._draws:
            return Picture(0, name)
        repeats = 1
        while name in self.plots:
            name = f"{wanted} {(repeats := repeats + 1)}"
        facts = [f"{heading}: {text}" for heading, text in self.scope.about.items()]
        subject = BETWEEN_FACTS.join(facts or [*self.scope.names, self.title])
        self.plots[name] = titled = plot.titled(str(title), subject)
        is_new = not self.has_shown(plot)
        number = self._numbers.setdefault(plot.key, len(self._numbers) + 1)
        if not (is_new and self._draws):
            return Picture(number, name)
        image = self._earlier.get(titled.key) or _drawn(titled)
        return Picture(number, name, subject, titled.key, *image)

    def check(self, name: str, reading: str) -> str:
        """The anchor for a diagnostic's row, if its part has one."""
        anchor = check_anchor(self.scope.anchor, name)
        if not self.scope.anchor or self.scope.checks.get(name, [""])[0] == anchor:
            return ""
        self.scope.checks[name] = anchor, reading
        return anchor

    def lead_to(self, evidence: str, names: Iterable[str]) -> list[str]:
        """Send the links of some diagnostics to their evidence, and give what their rows say."""
        found = [self.scope.checks[name] for name in names if name in self.scope.checks]
        for anchor, _ in found:
            self._evidence.setdefault(anchor, evidence)
        return [reading for _, reading in found]

    def table_anchor(self, names: Iterable[str]) -> str:
        anchor = f"table-{next(self._parts)}"
        return anchor if self.lead_to(anchor, names) else ""

    def with_links(self, page: str) -> str:
        """A link is written before it is known whether its diagnostic will have a figure."""
        page = _ONWARD.sub(lambda link: link[0] * (link[1] in self._evidence), page)
        return _LINK.sub(lambda link: f'href="#{self._evidence.get(link[1], link[1])}"', page)


def check_anchor(part: str, name: str) -> str:
    return f"{part}-{name}"


def _drawn(plot: Plot) -> Image:
    # A figure is thousands of objects in cycles. If they live through collections, they bring on
    # a sweep of the whole process, which takes as long as five figures.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        svg, width, height, points = plot.svg()
    finally:
        gc.collect(0)
        if was_collecting:
            gc.enable()
    listed = htmlsafe_json_dumps(points, separators=(",", ":"), ensure_ascii=False)
    return width, height, listed, Markup(base64.b64encode(svg).decode())


class Figures(Mapping[str, Figure]):
    """Each is drawn when it is first asked for."""

    def __init__(self, plots: Mapping[str, Plot]) -> None:
        self._plots, self._drawn = plots, dict[str, Figure]()
        # A page writes the cohort stomach_bleeding with a space, and either spelling finds it.
        self._names = {name.replace("_", " "): name for name in plots}

    def _listed(self, name: str) -> str | None:
        return name if name in self._plots else self._names.get(name.replace("_", " "))

    def __getitem__(self, name: str) -> Figure:
        if (listed := self._listed(str(name))) is None:
            raise KeyError(f"There is no figure {name!r}. Choose from {list(self)}.")
        if listed not in self._drawn:
            self._drawn[listed] = self._plots[listed].figure()
        return self._drawn[listed]

    def __contains__(self, name: object) -> bool:
        return self._listed(str(name)) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._plots)

    def __len__(self) -> int:
        return len(self._plots)

    def __repr__(self) -> str:
        return f"Figures({list(self)})"
