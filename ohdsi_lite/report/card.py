"""The answer that a report opens with."""

from dataclasses import dataclass

from ohdsi_lite.report.blocks import Block, Heading

HIGH_I2 = 0.5  # Above it, a pooled answer says that the sites disagree.


@dataclass(frozen=True)
class Verdict:
    model: str  # or whatever else it is about
    tone: str  # the page's class: effect, ready, open or caution
    headline: str
    findings: list[str]

    def blocks(self) -> list[Block]:
        title = f"{self.model}: {self.headline}" if self.model else self.headline
        return [Heading(title), *self.findings]
