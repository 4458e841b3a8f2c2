"""What the page on thresholds shows."""

from ohdsi_lite.prediction.thresholds import result as words
from ohdsi_lite.prediction.thresholds.result import CRUDE, HORIZON, Thresholds
from ohdsi_lite.prediction.thresholds.view import plots
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.page import Page


class ModelView:
    def __init__(self, result: Thresholds, name: str) -> None:
        self.name, self.verdict = name, words.verdict(result, name)
        self.about = next(result.rows("models", name).itertuples())
        self.groups = list(result.rows("groups", name).itertuples())
        self.recalibration = list(result.rows("recalibration", name).itertuples())
        self.key_points = {b: words.key_points(result, name, b) for b in (HORIZON, CRUDE)}
        chosen = result.rows("at_thresholds", name)
        self.cuts = [words.threshold(result, cut) for cut in sorted(chosen.threshold)]
        self.high = high = next(chosen.itertuples())
        self.crude_high = next(result.rows("at_thresholds", name, CRUDE).itertuples())

        sample = result.about
        sweeps = [plots.thinned(result.rows("sweep", name, b)) for b in (HORIZON, CRUDE)]
        self.relative_risk = Plot(plots.relative_risk, *sweeps, high.sensitivity)
        self.roc = Plot(plots.roc, *sweeps, high.sensitivity, high.specificity)
        curves = result.rows("kaplan_meier", name)
        self.kaplan_meier = Plot(plots.kaplan_meier, curves, sample.horizon)
        if not sample.marker:
            cuts = tuple(chosen.threshold)
            self.decisions = Plot(plots.decisions, *sweeps, sample.observed_risk, cuts)
            self.by_risk = [
                plots.thinned(result.rows("cumulative", name, b)) for b in (HORIZON, CRUDE)
            ]
            self.by_time = plots.thinned(result.rows("events_over_time", name))
            self.cumulative = Plot(plots.cumulative, *self.by_risk)
            self.events_over_time = Plot(plots.events_over_time, self.by_time, sample.horizon)


def thresholds_page(result: Thresholds) -> Page:
    models, compared = [ModelView(result, name) for name in result.names], {}
    if len(models) == 2 and not result.about.marker:
        (first, second), names = models, tuple(result.names)
        compared = {
            HORIZON: Plot(plots.compared, first.by_risk[0], second.by_risk[0], names),
            CRUDE: Plot(plots.compared, first.by_risk[1], second.by_risk[1], names),
            "time": Plot(plots.compared, first.by_time, second.by_time, names),
        }
    return Page(
        "thresholds/report.html",
        result=result,
        about=result.about,
        models=models,
        compared=compared,
        words=words,
    )
