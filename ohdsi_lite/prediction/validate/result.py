"""What a validation found: its tables, and its verdict in plain words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from ohdsi_lite.prediction.outcomes import ENOUGH_PEOPLE
from ohdsi_lite.prediction.results import (
    IN_DOUBT,
    LIMITS,
    MATTERS,
    TOLERATED,
    RiskTables,
    allowances,
    empty_table,
    holds,
    risk_text,
    with_limits,
)
from ohdsi_lite.prediction.stats.decisions import DECISION_COLUMNS
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.prediction.time_units import duration
from ohdsi_lite.prediction.usefulness import CANNOT_TELL, Usefulness, threshold_text
from ohdsi_lite.report.blocks import Block, Card
from ohdsi_lite.report.formats import listing, number, percent
from ohdsi_lite.stats.intervals import Interval

if TYPE_CHECKING:
    from ohdsi_lite.report.page import Page

# ruff: noqa: RUF009 (`empty_table` makes a field with a factory)

# The calibration curve is off if the ICI is surely above this share of the rarer outcome's risk.
CURVE_OFF = 0.15
UNDECIDED = "Inconclusive: no clear fault shows, but the data cannot rule one out"
TABLE_ONE = ("variable", "level", "people", "mean", "sd", "median", "min", "max")
HEADLINE = (
    "harrell_c",
    "uno_c",
    "auc",
    "oe_ratio",
    "calibration_slope",
    "brier",
    "ipa",
    "net_benefit",
)


@dataclass(frozen=True, eq=False, repr=False)
class Validation(RiskTables):
    """What `validate` found, as tables of aggregates. A table that does not apply is empty.

    It prints its verdict, and has `figures`, `write_report(path)`, `tables()` and `as_record()`.
    `Validation(**validation.tables())` has the same figures.

    Attributes:
        sample: One row: people; events, lost and event_free at the horizon; observed_risk; horizon
            (NaN if the outcome is binary); threshold; treat_all; median_follow_up; median_survival;
            resamples; time_unit; deaths without the event, death_risk and its limits; loss_strata;
            doubt.
        models: model, mean_risk and sd_risk. A second row is the model compared.
        metrics: model, metric, estimate, lb and ub.
        differences: The second model's metrics less the first's.
        decisions: At each threshold, the net benefit, and the risks of the treated and the spared.

    Example:
        >>> ohdsi_lite.validate("risks.csv", horizon=5).interval("auc").estimate
    """

    sample: pd.DataFrame
    models: pd.DataFrame
    metrics: pd.DataFrame = field(default_factory=pd.DataFrame)
    differences: pd.DataFrame = empty_table("metric", *LIMITS)
    notices: pd.DataFrame = empty_table("message")
    table_one: pd.DataFrame = empty_table(*TABLE_ONE)
    survival: pd.DataFrame = empty_table(
        "time", "survival", "lb", "ub", "at_risk", "uncensored", "died"
    )
    histogram: pd.DataFrame = empty_table("model", "above", "up_to", "people")
    calibration: pd.DataFrame = empty_table("model", "risk", "observed", "lb", "ub")
    risk_groups: pd.DataFrame = empty_table("model", "people", "risk", "observed", "lb", "ub")
    oe_by_lp: pd.DataFrame = empty_table("model", "lp", "oe", "lb", "ub")
    over_time: pd.DataFrame = empty_table("model", "metric", "time", *LIMITS)
    decisions: pd.DataFrame = empty_table("model", *DECISION_COLUMNS)
    seed: int = 0
    fingerprint: str = ""  # of the columns that were read
    subject: dict[str, str] = field(default_factory=dict)  # the file, and the column of events

    @property
    def about(self) -> Any:
        return next(self.sample.itertuples(index=False))

    @property
    def binary(self) -> bool:
        return bool(pd.isna(self.about.horizon))

    @property
    def in_doubt(self) -> bool:
        return isinstance(self.about.doubt, str)

    @property
    def within(self) -> str:
        """The horizon, as it follows a verb. It is empty for a binary outcome."""
        return (
            "" if self.binary else f" within {duration(self.about.horizon, self.about.time_unit)}"
        )

    @property
    def names(self) -> list[str]:
        return list(self.models.model)

    @property
    def shown(self) -> list[str]:
        """The metrics that apply. With a binary outcome, both kinds of C are the AUC."""
        present = set(self.metrics.metric)
        return [m for m in LABELS if m in present and not (self.binary and m.endswith("_c"))]

    def interval(self, metric: str, model: str | None = None) -> Interval:
        """Of the first model unless another is named; all NaN if the metric does not apply."""
        return _interval(self.metrics[self.metrics.model == (model or self.names[0])], metric)

    def difference(self, metric: str) -> Interval:
        return _interval(self.differences, metric)

    def usefulness(self, model: str | None = None) -> Usefulness:
        """Its `sure` has the stretches of thresholds at which acting on the model is best."""
        return Usefulness(self.decisions[self.decisions.model == (model or self.names[0])])

    def acting(self, model: str | None = None) -> str:
        if self.in_doubt:
            return f"{CANNOT_TELL} while the loss to follow-up is in doubt."
        return self.usefulness(model).sentence

    def as_record(self) -> dict[str, Any]:
        first, *others = (
            {metric: self.interval(metric, model).as_record() for metric in HEADLINE}
            for model in self.names
        )
        about = self.about
        if about.deaths:
            death = Interval(about.death_risk, about.death_risk_lb, about.death_risk_ub)
            first |= {"death_risk": death.as_record()}
        if about.doubt:
            first |= {"doubt": about.doubt}
        if not others:
            return first
        differences = {name: self.difference(name).as_record() for name in self.differences.metric}
        return {**first, "compared": others[0], "difference": differences}

    def answer(self) -> Iterator[Block]:
        names, metrics = self.names, self.shown
        table = {"Measure (95% interval)": [LABELS[metric] for metric in metrics]}
        for name in names:
            yield from verdict(self, name).blocks()
            table[name] = [with_limits(self.interval(metric, name), metric) for metric in metrics]
        if len(names) == 2:
            table["Second less first"] = [with_limits(self.difference(m), m) for m in metrics]
        yield pd.DataFrame(table)
        if len(names) == 2:
            yield comparison(self)

    def _page(self) -> "Page":
        from ohdsi_lite.prediction.validate.view import validation_page

        return validation_page(self)


def _interval(table: pd.DataFrame, metric: str) -> Interval:
    rows = table[table.metric == metric]
    return Interval(*rows[list(LIMITS)].iloc[0].tolist()) if len(rows) else Interval()


def verdict(validation: Validation, model: str) -> Card:
    about = validation.about
    auc, oe, slope, ici, ipa = (
        validation.interval(metric, model)
        for metric in ("auc", "oe_ratio", "calibration_slope", "ici", "ipa")
    )
    faults = miscalibration(oe, slope)
    rarer = min(about.observed_risk, 1 - about.observed_risk)
    counts = {"with": about.events, "known to be without": about.people - about.events - about.lost}
    why = [doubt] if isinstance(doubt := about.doubt, str) else []
    if why:
        tone, headline = "open", IN_DOUBT
    elif auc.ub < 0.5:
        tone, headline = "caution", "The model ranks these people the wrong way round"
    elif faults:
        tone, headline = "caution", f"The predicted risks are {listing(faults)} for these people"
    elif ici.lb > CURVE_OFF * rarer:
        tone, headline = "caution", "The predicted risks are off in part of their range"
    elif ipa.ub < 0:
        tone, headline = "caution", "The predicted risks do worse than one risk for everyone"
    elif min(counts.values()) < ENOUGH_PEOPLE:
        tone, headline = "open", "Inconclusive: there are too few people to judge the model"
        state = min(counts, key=counts.__getitem__)
        why = [f"The number {state} the event is {counts[state]:,}, and it takes {ENOUGH_PEOPLE}."]
    elif not auc.lb > 0.5:
        tone, headline = "caution", "The model is not shown to rank these people better than chance"
    elif holds(oe) and holds(slope) and ici.ub < (TOLERATED - 1) * rarer:
        tone, headline = "ready", "The predicted risks hold in these people"
    else:
        tone, headline = "open", UNDECIDED

    predicted = validation.models.set_index("model").mean_risk[model]
    findings = [
        *why,
        " ".join([validation.acting(model), *_at_the_threshold(validation, model)]),
        f"It predicts an average risk of {risk_text(predicted)}{validation.within}, "
        f"and the observed risk is {risk_text(about.observed_risk)}.",
        *allowances(about),
        f"Of one person with the event and one without, it gives the first the higher risk "
        f"{percent(auc.estimate)} of the time; chance is 50%.",
    ]
    if ipa.ub < 0:
        findings.append("Its errors are larger than those of giving everyone the observed risk.")
    return Card(model, tone, headline, findings)


def comparison(validation: Validation) -> str:
    first, second = validation.names
    said = []
    for metric, sign, what in (("auc", 1, "ranks people"), ("brier", -1, "predicts overall")):
        gap = validation.difference(metric)
        change = f"{'AUC' if metric == 'auc' else 'Brier'} difference {with_limits(gap, metric)}"
        if gap.lb > 0 or gap.ub < 0:
            how = "better" if sign * gap.estimate > 0 else "worse"
            said.append(f"{second} {what} {how} than {first}: {change}.")
        else:
            said.append(f"Neither clearly {what} better: {change}.")
    return " ".join(said)


def miscalibration(oe: Interval, slope: Interval) -> list[str]:
    return [
        *(["too low" if oe.estimate > 1 else "too high"] * _off(oe)),
        *(["too alike" if slope.estimate > 1 else "too extreme"] * _off(slope)),
    ]


def _off(ratio: Interval) -> bool:
    return (ratio.lb > 1 and ratio.estimate > MATTERS) or (
        ratio.ub < 1 and ratio.estimate < 1 / MATTERS
    )


def _at_the_threshold(validation: Validation, model: str) -> list[str]:
    about, benefit = validation.about, validation.interval("net_benefit", model).estimate
    if math.isnan(benefit) or validation.in_doubt:
        return []
    rival = "treating everyone" if about.treat_all > 0 else "treating nobody"
    gain = 1000 * (benefit - max(about.treat_all, 0))
    start = f"Treating those with a risk of {threshold_text(about.threshold)} or more"
    if abs(gain) < 0.05:
        return [f"{start} is no better than {rival}."]
    return [
        f"{start} would find about {number(abs(gain), 1)} {'more' if gain > 0 else 'fewer'} true "
        f"cases, net of false alarms, in 1,000 people than {rival}."
    ]
