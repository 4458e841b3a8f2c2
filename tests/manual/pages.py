"""The manual's pages, taken apart."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return self.path.relative_to(ROOT).as_posix().removeprefix("docs/")

    @cached_property
    def text(self):
        return self.path.read_text("utf-8")

    @cached_property
    def tokens(self):
        return MarkdownIt().enable("table").parse(self.text)

    def blocks(self, *languages):
        return [t for t in self.tokens if t.type == "fence" and t.info in languages]

    def _inline(self, *kinds):
        return [c for token in self.tokens for c in token.children or () if c.type in kinds]

    @property
    def links(self):
        return [c.attrGet("href") or c.attrGet("src") for c in self._inline("link_open", "image")]

    @property
    def code(self):
        return [child.content for child in self._inline("code_inline")]

    @property
    def anchors(self):
        """As GitHub makes them."""
        headings = [
            "".join(child.content for child in self.tokens[place + 1].children)
            for place, token in enumerate(self.tokens)
            if token.type == "heading_open"
        ]
        return [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]


PAGES = {
    str(page): page for page in map(Page, [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))])
}


def commands_in(script):
    """The arguments of each call of ohdsi-lite."""
    for line in script.replace("\\\n", " ").splitlines():
        for call in line.split("&&"):
            program, *words = shlex.split(call, comments=True) or [""]
            if Path(program).name == "ohdsi-lite":
                yield words
