"""What the pages on a risk model show."""

from ohdsi_lite.prediction.results import LABELS, Development, Validation
from ohdsi_lite.prediction.validate.view import form_plots, plots, verdict
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.page import Page


class ValidationView:
    """For the macros of templates/report/prediction/sections.html."""

    labels = LABELS
    figure, risk = staticmethod(verdict.figure), staticmethod(verdict.risk_text)

    def __init__(self, validation: Validation) -> None:
        self.tables, self.about, self.binary = validation, validation.about, validation.binary
        self.names = names = tuple(validation.names)
        self.verdicts = [verdict.verdict(validation, name) for name in names]
        self.comparison = verdict.comparison(validation) if len(names) == 2 else ""
        self.calibration = Plot(
            plots.calibration, validation.calibration, validation.risk_groups, names
        )
        self.histogram = Plot(plots.histogram, validation.histogram, names)
        self.oe_by_lp = Plot(plots.oe_by_lp, validation.oe_by_lp, names)
        self.discrimination = Plot(plots.discrimination, validation.over_time, names)
        self.decisions = Plot(plots.decisions, validation.decisions, names, self.about.threshold)
        self.survival = Plot(plots.survival, validation.survival, validation.over_time, names)

    def metrics(self, *wanted: str) -> list[str]:
        return [metric for metric in wanted if metric in self.tables.shown]

    def value(self, metric: str, model: str) -> str:
        return verdict.with_limits(self.tables.interval(metric, model), metric)

    def difference(self, metric: str) -> str:
        return verdict.with_limits(self.tables.difference(metric), metric)


def validation_page(validation: Validation) -> Page:
    return Page("prediction/validation.html", view=ValidationView(validation))


def development_page(development: Development) -> Page:
    return Page(
        "prediction/development.html",
        development=development,
        view=ValidationView(development.apparent),
        verdict=verdict.development_verdict(development),
        shapes=Plot(form_plots.shapes, development.shapes),
        drift=Plot(form_plots.drift, development.drift),
    )
