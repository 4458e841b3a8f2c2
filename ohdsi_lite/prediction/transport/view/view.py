"""A transport analysis, arranged as its report tells it."""

import math
from collections.abc import Sequence

from ohdsi_lite.prediction.transport.stats.analysis import TransportAnalysis, TransportFindings
from ohdsi_lite.prediction.transport.stats.generators import FAMILIES
from ohdsi_lite.prediction.transport.stats.overlap import CovariateShift, OverlapCheck, Spread
from ohdsi_lite.prediction.transport.stats.sample import YES_NO
from ohdsi_lite.prediction.transport.view import plots, words
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import number, percent
from ohdsi_lite.report.page import Page
from ohdsi_lite.stats.intervals import Interval

PANELS_A_FIGURE = 12
FITS = {
    "membership": "In the source",
    "outcome": "Outcome",
    "membership_training": "In the source, training rows",
    "plain": "Plain",
    "tailored": "Tailored",
}


def transport_page(result: TransportAnalysis, files: Sequence[str] = ()) -> Page:
    return Page("transport.html", result=result, files=files, view=TransportView(), words=words)


class TransportView:
    families, fits, yes_no = FAMILIES, FITS, YES_NO

    def histograms(self, findings: TransportFindings) -> list[Plot]:
        covariates = tuple(findings.covariates)
        return [
            Plot(plots.histograms, covariates[first : first + PANELS_A_FIGURE])
            for first in range(0, len(covariates), PANELS_A_FIGURE)
        ]

    def estimates(self, findings: TransportFindings) -> Plot:
        found = findings.estimates
        rows = [
            (name, found[brier], found.get(auc, Interval()), brier in findings.headline)
            for name, brier, auc in words.ESTIMATORS
        ]
        return Plot(plots.estimate_plot, tuple(rows))

    def generators(self, result: TransportAnalysis) -> Plot:
        rows = [
            (
                f"{generator.replace('_', ' ').capitalize()}, {name.lower()}",
                findings.estimates[brier],
                findings.estimates[auc],
                findings is result.overall and brier in findings.headline,
            )
            for name, brier, auc in (words.ESTIMATORS[1], words.ESTIMATORS[-1])
            for generator, findings in result.generators.items()
        ]
        return Plot(plots.estimate_plot, tuple(rows))

    def numbers(self, covariate: CovariateShift, spread: Spread) -> tuple[str, str]:
        """Mean (SD) and median (quartiles), to the precision that the covariate's scale needs."""
        scale = max(covariate.source.sd, covariate.target.sd) or 1
        decimals = min(max(1 - math.floor(math.log10(scale / 5)), 0), 6)
        mean, sd, low, median, high = (
            number(value, decimals) for value in (spread.mean, spread.sd, *spread.quartiles)
        )
        return f"{mean} ({sd})", f"{median} ({low} to {high})"

    def share(self, value: float) -> str:
        return number(100 * value, 1) + "%"

    def check(self, check: OverlapCheck) -> tuple[str, str]:
        """The value and its limit."""
        if "share" in check.name:
            return self.share(check.value), f"at most {percent(check.high)}"
        if check.high == math.inf:
            return number(check.value, 0), f"at least {number(check.low, 0)}"
        limit = f"{number(check.low)} to " if check.low else "at most "
        return number(check.value, apart_from=check.high), limit + number(check.high)

    def terms(self, findings: TransportFindings) -> list[str]:
        return list(dict.fromkeys(term for fit in findings.coefficients.values() for term in fit))
