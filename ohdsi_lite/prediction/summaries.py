"""The results that need no study, in brief and in the words of their reports."""

from collections.abc import Iterator

import pandas as pd

from ohdsi_lite.prediction.results import LABELS, Development, Validation
from ohdsi_lite.prediction.thresholds.results import Thresholds
from ohdsi_lite.prediction.thresholds.view import words as threshold_words
from ohdsi_lite.prediction.transport.stats.analysis import TransportAnalysis
from ohdsi_lite.prediction.transport.view import words as transport_words
from ohdsi_lite.prediction.validate.view import verdict
from ohdsi_lite.report.blocks import Block, Heading
from ohdsi_lite.report.formats import p_value


def validation_blocks(validation: Validation) -> Iterator[Block]:
    names = validation.names
    for name in names:
        yield from verdict.verdict(validation, name).blocks()
    yield pd.DataFrame(
        [
            [LABELS[m], *(verdict.with_limits(validation.interval(m, name), m) for name in names)]
            for m in validation.shown
        ],
        columns=["Measure (95% interval)", *names],
    )
    if len(names) == 2:
        yield verdict.comparison(validation)
    yield from validation.notices.message


def development_blocks(development: Development) -> Iterator[Block]:
    yield from verdict.development_verdict(development).blocks()
    yield development.coefficients[["term", "coefficient", "se", "p"]].assign(
        coefficient=lambda rows: rows.coefficient.map("{:.4g}".format),
        se=lambda rows: rows.se.map("{:.3g}".format),
        p=lambda rows: rows.p.map(p_value),
    )
    yield from [*development.notices.message, *development.apparent.notices.message]


def threshold_blocks(result: Thresholds) -> Iterator[Block]:
    for name in result.names:
        yield from threshold_words.verdict(result, name).blocks()
        yield threshold_words.key_points(result, name)
    if len(result.names) == 2:
        yield threshold_words.comparison(result)
    yield from result.notices.message


def transport_blocks(result: TransportAnalysis) -> Iterator[Block]:
    overall = result.overall
    yield Heading(transport_words.headline(overall))
    yield transport_words.overlap_verdict(overall.overlap)
    yield from overall.overlap.reasons
    yield pd.DataFrame(
        [
            (name, *(transport_words.interval(overall.estimates.get(key)) for key in keys))
            for name, *keys in transport_words.ESTIMATORS
        ],
        columns=["Estimator", "Brier score", "AUC"],
    )
    yield from result.notices
