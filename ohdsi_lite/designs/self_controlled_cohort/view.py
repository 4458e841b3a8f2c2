"""The self-controlled cohort's part of the report: rates around the start of exposure."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ohdsi_lite.designs.common.view import AnalysisView, finish
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, VERMILION, Plot, mark

_DAYS_IN_1000_YEARS = 365_250
# A step with less of the largest step's person-time is mostly noise, and would set the scale.
_LEAST_TIME = 0.05


class RatesView(AnalysisView):
    def rate_plot(self, question_id: str, overridden: bool) -> Plot | None:
        columns = ["first_day", "last_day", "events", "days"]
        before, after = (
            self.table(f"rate_{side}_exposure", question_id)[columns].astype(float)
            for side in ("before", "after")
        )
        return Plot(_rate_plot, before, after, overridden) if before.days.any() else None


def _rate_plot(before: pd.DataFrame, after: pd.DataFrame, overridden: bool) -> Figure:
    figure = figures.canvas(figures.HALF, 3.1, left=0.8)
    [axes], key = figures.panels(figure), []
    for steps, name, colour in ((before, "Before exposure", BLUE), (after, "At risk", VERMILION)):
        if steps.days.any():
            steps = steps.sort_values("first_day")
            shown = (steps.days >= _LEAST_TIME * steps.days.max()) & (steps.events >= 0)
            rate = _DAYS_IN_1000_YEARS * steps.events / steps.days.where(shown)
            edges = np.append(steps.first_day, steps.last_day.max() + 1)
            axes.stairs(rate, edges, fill=True, color=colour, alpha=0.7)
            texts = [
                f"Days {first:g} to {last:g}: {each:,.1f} events per 1,000 person-years"
                for first, last, each in zip(steps.first_day, steps.last_day, rate, strict=True)
            ]
            figures.name_points(axes, (edges[1:] + edges[:-1]) / 2, rate, texts)
            key.append((mark(colour, "s"), name))
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set(xlim=(before.first_day.min(), -before.first_day.min()), xticks=range(-360, 361, 120))
    axes.set(xlabel="Days from the start of exposure", ylabel="Events per 1,000 person-years")
    return finish(figure, key, overridden)
