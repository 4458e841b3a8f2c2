"""The results that need no study, in brief and in the words of their reports."""

from collections.abc import Iterator

import pandas as pd

from ohdsi_lite.calibration.table import CalibratedTable
from ohdsi_lite.network.meta import MetaAnalysis
from ohdsi_lite.prediction.results import LABELS, Development, Validation
from ohdsi_lite.prediction.thresholds.results import Thresholds
from ohdsi_lite.prediction.thresholds.view import words as threshold_words
from ohdsi_lite.prediction.transport.stats.analysis import TransportAnalysis
from ohdsi_lite.prediction.transport.view import words as transport_words
from ohdsi_lite.prediction.validate.view import verdict
from ohdsi_lite.report.answers import Interval
from ohdsi_lite.report.blocks import Block, Heading
from ohdsi_lite.report.card import Verdict
from ohdsi_lite.report.formats import number, p_value, percent
from ohdsi_lite.stats.meta import METHOD_NAMES


def ratio_cells(uncalibrated: Interval, calibrated: Interval) -> dict[str, str]:
    return {
        "Ratio (95% CI)": uncalibrated.text,
        "p": p_value(uncalibrated.p),
        "Calibrated (95% CI)": calibrated.text,
        "Calibrated p": p_value(calibrated.p),
    }


def calibration_blocks(table: CalibratedTable) -> Iterator[Block]:
    for analysis, found in zip(table.analyses, table.page().verdicts, strict=True):
        yield from _verdict(found)
        if analysis.reason:
            continue
        fit, rows = analysis.summary, analysis.tables["estimate"]
        yield (
            f"Method {fit['method']}, error model {fit['form']}, fitted on {fit['n_negative']:,} "
            f"negative and {fit['n_positive']:,} positive controls. On the log scale the null has "
            f"mean {number(fit['null_mean'], 3)} and SD {number(fit['null_sd'], 3)}, and the "
            f"expected absolute systematic error is {number(fit['ease'], 3)}."
        )
        if len(asked := rows[rows.true_rr.isna()]):
            yield pd.DataFrame(
                {"Estimate": row.outcome} | ratio_cells(Interval.of(row), Interval.of(row, "cal_"))
                for row in asked.itertuples()
            )
        yield from analysis.warnings


def meta_blocks(result: MetaAnalysis) -> Iterator[Block]:
    yield from _verdict(result.page().verdicts[0])
    yield f"Method: {METHOD_NAMES[result.method]}."
    yield pd.DataFrame(
        [
            (row.database, Interval.of(row).text, percent(row.weight))
            for row in result.sites.itertuples()
        ],
        columns=["Site", "Ratio (95% CI)", "Weight"],
    )
    yield from result.warnings


def validation_blocks(validation: Validation) -> Iterator[Block]:
    names = validation.names
    for name in names:
        yield from _verdict(verdict.verdict(validation, name))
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
    yield from _verdict(verdict.development_verdict(development))
    yield development.coefficients[["term", "coefficient", "se", "p"]].assign(
        coefficient=lambda rows: rows.coefficient.map("{:.4g}".format),
        se=lambda rows: rows.se.map("{:.3g}".format),
        p=lambda rows: rows.p.map(p_value),
    )
    yield from [*development.notices.message, *development.apparent.notices.message]


def threshold_blocks(result: Thresholds) -> Iterator[Block]:
    for name in result.names:
        yield from _verdict(threshold_words.verdict(result, name))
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


def _verdict(found: Verdict) -> Iterator[Block]:
    yield Heading(f"{found.model}: {found.headline}" if found.model else found.headline)
    yield from found.findings
