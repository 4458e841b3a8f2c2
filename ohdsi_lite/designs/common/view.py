"""What a design's template draws on, and the view of the designs that match controls to cases."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, VERMILION, Plot, mark
from ohdsi_lite.report.lookup import Lookup


class AnalysisView:
    """The results of one analysis of one comparison."""

    def __init__(self, rows: Lookup, analysis: str, exposure_id: str, attrition: str) -> None:
        self._rows, self._keys = rows, {"analysis": analysis, "exposure_id": exposure_id}
        self.attrition_table = attrition

    def table(self, name: str, question_id: str | None = None) -> pd.DataFrame:
        own = {} if question_id is None else {"question_id": question_id}
        return self._rows(name, **self._keys, **own)

    def attrition(self, question_id: str) -> list[Any]:
        return list(self.table(self.attrition_table, question_id).sort_values("step").itertuples())


class CasesView(AnalysisView):
    def exposure_plot(self, question_id: str, overridden: bool) -> Plot | None:
        columns = ["day", "observed", "exposed"]
        controls, cases = (
            self.table(f"{group}_exposure", question_id)[columns].astype(float)
            for group in ("control", "case")
        )
        anyone = controls.observed.any() or cases.observed.any()
        return Plot(_exposure_plot, controls, cases, overridden) if anyone else None


def _exposure_plot(controls: pd.DataFrame, cases: pd.DataFrame, overridden: bool) -> Figure:
    figure = figures.canvas(figures.HALF, 2.9)
    [axes], key = figures.panels(figure), []
    groups = ((cases, "Cases", VERMILION, "-"), (controls, "Matched controls", BLUE, "--"))
    for days, name, colour, line in groups:
        days = days[(days.observed > 0) & (days.exposed >= 0)].sort_values("day")
        if len(days):
            share = 100 * days.exposed / days.observed
            axes.plot(days.day, share, line, color=colour)
            texts = [
                f"{name}, day {d:g}: {s:.1f}% exposed" for d, s in zip(days.day, share, strict=True)
            ]
            figures.name_points(axes, days.day, share, texts)
            key.append((mark(colour, line=line), name))
    axes.set(xlim=(-360, 0), xticks=range(-360, 1, 60))
    axes.set(xlabel="Days from the case's outcome", ylabel="Exposed (%)")
    return finish(figure, key, overridden)


def finish(figure: Figure, key: list[Any], overridden: bool) -> Figure:
    axes = figure.axes[0]
    if overridden:
        figures.flag_failed(axes)
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    axes.locator_params(axis="y", nbins=4)
    axes.grid(axis="y")
    if key:
        figures.legend(figure, key)
    return figure
