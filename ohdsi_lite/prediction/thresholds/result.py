"""What a threshold analysis found: its tables, and its verdict in plain words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from ohdsi_lite.prediction.outcomes import ENOUGH_PEOPLE
from ohdsi_lite.prediction.results import (
    IN_DOUBT,
    MATTERS,
    RiskTables,
    allowances,
    figure,
    holds,
    limits,
    risk_text,
)
from ohdsi_lite.prediction.time_units import duration
from ohdsi_lite.prediction.usefulness import CANNOT_TELL, Usefulness
from ohdsi_lite.report.blocks import Block, Card
from ohdsi_lite.report.formats import MISSING, number, p_value, percent
from ohdsi_lite.stats.intervals import Interval

if TYPE_CHECKING:
    from ohdsi_lite.report.page import Page

# The `basis` of a row. The first respects censoring and the horizon. The second counts an event at
# any time, and takes whoever is censored as free of it.
HORIZON, CRUDE = "horizon", "crude"
POINTS = {
    "at_high": "High threshold",
    "at_middle": "Middle threshold",
    "max_balanced_accuracy": "Best balanced accuracy",
    "max_rr": "Highest relative risk",
    "full_sensitivity": "Full sensitivity",
    "at_half": "Nearest to 50%",
}
MEASURES = {
    "auc": "AUC at the horizon",
    "c_index": "Harrell's C over all follow-up",
    "crude_auc": "AUC, ignoring censoring",
    "oe_ratio": "Observed / expected at the horizon",
    "oe_over_time": "Observed / expected over all follow-up",
    "oe_capped": "The same, capped at one event a person",
    "crude_oe": "Events / sum of risks, ignoring censoring",
}
# Those that a binary outcome has.
TIMELESS = {"auc": "AUC", "oe_ratio": "Observed / expected"}


@dataclass(frozen=True, eq=False, repr=False)
class Thresholds(RiskTables):
    """What `thresholds` found. Each table but `sample` and `notices` has the column `model`.

    It prints its verdict, and has `figures`, `write_report(path)`, `tables()` and `as_record()`.
    Thresholds are in the unit of their column. A marker whose `sign` is -1 is high at or below one.

    Attributes:
        sample: One row: people, events, events_by_horizon, lost, observed_risk, horizon, time_unit,
            binary, marker, prevalence, non_event_weight, recalibrated, deaths, death_risk and its
            limits, loss_strata and doubt.
        models: sign, high, middle, rates, log_rank_chisq, log_rank_df and log_rank_p.
        measures: auc at the horizon, Harrell's c_index, oe_ratio and ipa allow for censoring.
            oe_over_time is the events over those expected in the time followed, and oe_capped the
            same with nobody expecting more than one. crude_auc and crude_oe count an event at any
            time. A name that ends in _mean is that ratio's mean along its curve.
        sweep: Each threshold on two bases: "horizon" allows for censoring, and "crude" ignores it.
            With a stated prevalence, RRPlot's own net benefit is net_benefit_per_row.
        key_points: The rows nearest to each threshold and to a risk of 50%, that with the best
            balanced accuracy, that with the highest relative risk, and the last with full
            sensitivity.
        recalibration: The gain of each method, where the new risk is 1 - exp(-gain * H), and H is
            -log(1 - risk), or exp(index) for a Cox index.

    Example:
        >>> ohdsi_lite.thresholds("risks.csv", horizon=5).rows("at_thresholds").sensitivity
    """

    sample: pd.DataFrame
    models: pd.DataFrame
    measures: pd.DataFrame
    at_thresholds: pd.DataFrame
    key_points: pd.DataFrame
    groups: pd.DataFrame
    sweep: pd.DataFrame
    kaplan_meier: pd.DataFrame
    notices: pd.DataFrame
    cumulative: pd.DataFrame = field(default_factory=pd.DataFrame)
    events_over_time: pd.DataFrame = field(default_factory=pd.DataFrame)
    recalibration: pd.DataFrame = field(default_factory=pd.DataFrame)
    differences: pd.DataFrame = field(default_factory=pd.DataFrame)
    decisions: pd.DataFrame = field(default_factory=pd.DataFrame)  # as `validate` gives it
    fingerprint: str = ""  # of the columns that were read
    subject: dict[str, str] = field(default_factory=dict)  # the file, and the column of events

    @property
    def about(self) -> Any:
        return next(self.sample.itertuples(index=False))

    @property
    def names(self) -> list[str]:
        return list(self.models.model)

    @property
    def labels(self) -> dict[str, str]:
        return TIMELESS if self.about.binary else MEASURES

    def without_time(self) -> "Thresholds":
        """For a binary outcome, which is analysed as if all were followed for one unit of time."""
        kept = {"basis": [HORIZON], "measure": [*TIMELESS, "ipa"], "method": ["horizon"]}
        tables: dict[str, Any] = {
            name: rows[rows[column].isin(values)].reset_index(drop=True)
            for name, rows in self.tables().items()
            for column, values in kept.items()
            if column in rows
        }
        return replace(
            self,
            sample=self.sample.assign(horizon=math.nan),
            models=self.models.assign(**dict.fromkeys(self.models.filter(like="log_"), math.nan)),
            groups=self.groups.filter(regex="^(model|group|people|observed|.*_risk)$"),
            kaplan_meier=pd.DataFrame(),
            events_over_time=pd.DataFrame(),
            **tables,
        )

    def rows(self, table: str, model: str | None = None, basis: str = HORIZON) -> pd.DataFrame:
        """Of the first model unless another is named, and on one basis if the table has two."""
        rows = getattr(self, table)
        for column, value in ("model", model or self.names[0]), ("basis", basis):
            if column in rows:
                rows = rows[rows[column] == value].drop(columns=column)
        return rows.reset_index(drop=True)

    def interval(self, measure: str, model: str | None = None) -> Interval:
        """All NaN if the measure does not apply."""
        rows = self.rows("measures", model).set_index("measure")
        return Interval(*rows.loc[measure].tolist()) if measure in rows.index else Interval()

    def usefulness(self, model: str | None = None) -> Usefulness:
        """Of risks: its `sure` has the stretches of thresholds at which acting on them is best."""
        return Usefulness(self.rows("decisions", model))

    def duration(self, time: float) -> str:
        return duration(time, self.about.time_unit)

    def as_record(self) -> dict[str, Any]:
        first, *others = map(self._model_record, self.names)
        record = {"sample": self.sample.to_dict("records")[0], **first}
        if others:
            gaps = self.differences.drop(columns="model").set_index("measure").to_dict("index")
            record |= {"compared": others[0], "difference": gaps}
        return record | {"notices": list(self.notices.message)}

    def answer(self) -> Iterator[Block]:
        shown = [each for each in MEASURES if each in set(self.measures.measure)]
        timed = not self.about.binary
        labels = [self.labels[each] for each in shown] + ["Log-rank: chi-squared on df; p"] * timed
        bases = {HORIZON: "By the horizon", CRUDE: "Ignoring censoring"}
        table = {"Measure (95% interval)": labels}
        for name, test in zip(self.names, self.models.itertuples(), strict=True):
            yield from verdict(self, name).blocks()
            for row in self.rows("recalibration", name).itertuples():
                if row.method == self.about.recalibrated:
                    when = f", for risks within {self.duration(row.interval)}" if timed else ""
                    yield f"Recalibrated: gain {row.gain:.5g}{when}."
            for basis, title in (bases if timed else {HORIZON: "Point"}).items():
                yield key_points(self, name, basis).rename(columns={"Point": title})
            chisq, p = number(test.log_rank_chisq, 1), p_value(test.log_rank_p)
            table[name] = [measure(self, each, name) for each in shown]
            table[name] += [f"{chisq} on {test.log_rank_df}; {p}"] * timed
        yield pd.DataFrame(table)
        if len(self.names) == 2:
            yield comparison(self)

    def _page(self) -> "Page":
        from ohdsi_lite.prediction.thresholds.view import thresholds_page

        return thresholds_page(self)

    def _model_record(self, model: str) -> dict[str, Any]:
        def listed(table: str, basis: str = HORIZON) -> Any:
            return self.rows(table, model, basis).to_dict("records")

        by_basis, untold = ("at_thresholds", "key_points"), self.about.marker or self.about.doubt
        return {
            "model": model,
            "useful_thresholds": [] if untold else self.usefulness(model).as_record(),
            **listed("models")[0],
            **self.rows("measures", model).set_index("measure").to_dict("index"),
            **{table: listed(table) for table in by_basis},
            **{f"crude_{table}": listed(table, CRUDE) for table in by_basis},
            "groups": listed("groups"),
            "recalibration": listed("recalibration"),
        }


def of_row(row: Any, column: str) -> Interval:
    return Interval(*(getattr(row, column + part) for part in ("", "_lb", "_ub")))


def measure(result: Thresholds, name: str, model: str) -> str:
    return limits(result.interval(name, model), 2 if "oe" in name else 3)


def share(value: float) -> str:
    return MISSING if math.isnan(value) else risk_text(value)


def threshold(result: Thresholds, value: float) -> str:
    return f"{value:.4g}" if result.about.marker else risk_text(value)


def point_name(result: Thresholds, model: str, point: str) -> str:
    """The highest relative risk is sought only as far as the high threshold."""
    if point != "max_rr":
        return POINTS[point]
    about = next(result.rows("models", model).itertuples())
    reach = f"{'up' if about.sign > 0 else 'down'} to {threshold(result, about.high)}"
    return f"{POINTS[point]} at thresholds {reach}"


def key_points(result: Thresholds, model: str, basis: str = HORIZON) -> pd.DataFrame:
    rows = result.rows("key_points", model, basis).set_index("point")
    rows = rows.loc[[point for point in POINTS if point in rows.index]]
    table = {
        "Point": [point_name(result, model, point) for point in rows.index],
        "Threshold": [threshold(result, value) for value in rows.threshold],
        "Relative risk": [limits(of_row(row, "rr")) for row in rows.itertuples()],
        "Sensitivity": list(map(share, rows.sensitivity)),
        "Specificity": list(map(share, rows.specificity)),
        "Balanced accuracy": list(map(share, rows.balanced_accuracy)),
        "PPV": list(map(share, rows.ppv)),
    }
    if not result.about.marker:
        table["Net benefit"] = [figure(value, "net_benefit") for value in rows.net_benefit]
    return pd.DataFrame(table)


def verdict(result: Thresholds, model: str) -> Card:
    about, high = result.about, next(result.rows("at_thresholds", model).itertuples())
    side = "more" if result.rows("models", model).sign[0] > 0 else "less"
    subject = model if about.marker else "a predicted risk"
    rule = f"{subject} of {threshold(result, high.threshold)} or {side}"
    acting = _acting(result, model)
    if math.isnan(high.ppv) or math.isnan(high.risk_below):
        who = " who is followed to the horizon" * (not about.binary)
        why = f"One side of it has nobody{who}. Choose another threshold."
        return Card(model, "caution", f"These people cannot be split at {rule}", [why, acting])

    if about.doubt:
        tone, headline = "open", IN_DOUBT
    elif math.isnan(high.rr) or not high.rr:
        tone, headline = (
            "open",
            f"People with {rule} had {'none' if high.rr == 0 else 'all'} of the events",
        )
    elif high.rr_lb > 1:
        tone, headline = (
            "ready",
            f"People with {rule} had {number(high.rr, 1, apart_from=1)} times the risk of the rest",
        )
    elif high.rr_ub < 1:
        tone, headline = "caution", f"People with {rule} had a lower risk than the rest"
    else:
        tone, headline = "open", f"People with {rule} are not shown to fare worse than the rest"
    flagged = high.true_positives + high.false_positives
    everyone = flagged + high.false_negatives + high.true_negatives
    they = f"People with {rule}" if about.doubt else "They"
    by, then = (
        ("", "") if about.binary else (f"Within {result.duration(about.horizon)}, ", " by then")
    )
    findings = [about.doubt] * bool(about.doubt) + [
        f"{they} are {percent(flagged / everyone)} of all. {by}"
        f"{risk_text(high.ppv)} of them had the event, against {risk_text(high.risk_below)} of "
        f"the rest. The threshold catches {percent(high.sensitivity)} of those who have the event"
        f"{then}, and flags {percent(1 - high.specificity)} of those who do not.",
        acting,
    ]
    if not about.marker:
        said = [_benefit(high, result.usefulness(model)), _calibration(result, model)]
        findings += [sentence for sentence, _ in said if sentence]
        tone = "open" if tone == "ready" and any(doubt for _, doubt in said) else tone
    if tone == "ready" and about.events_by_horizon < ENOUGH_PEOPLE:
        tone = "open"
    return Card(model, tone, headline, findings + allowances(about) + _conditions(result, model))


def comparison(result: Thresholds) -> str:
    first, second = result.names
    gap = Interval(*result.differences.set_index("measure").loc["auc", ["estimate", "lb", "ub"]])
    if gap.lb > 0 or gap.ub < 0:
        better, worse = (second, first) if gap.lb > 0 else (first, second)
        said = f"{better} ranks these people better than {worse}"
    else:
        said = "Neither is shown to rank these people better"
    return (
        f"{said}: the {result.labels['auc']} of {second} less that of {first} is {limits(gap, 3)}."
    )


def _acting(result: Thresholds, model: str) -> str:
    about = result.about
    if about.marker:
        return (
            f"{CANNOT_TELL} from a marker, since a threshold of risk is what weighs benefit "
            "against harm. Give predicted risks, or name a log hazard ratio as a Cox index."
        )
    if about.doubt:
        return f"{CANNOT_TELL} while the loss to follow-up is in doubt."
    flattered = " Recalibrating to these people flatters that." * bool(about.recalibrated)
    return result.usefulness(model).sentence + flattered


def _benefit(high: Any, useful: Usefulness) -> tuple[str, bool]:
    """A sentence, and whether it casts doubt on the threshold."""
    if math.isnan(high.net_benefit):
        return "", True
    rival = "everyone" if high.treat_all > 0 else "nobody"
    better = high.net_benefit > max(high.treat_all, 0)
    unsure = better and not useful.is_sure_at(high.threshold)
    ours, theirs = (figure(v, "net_benefit") for v in (high.net_benefit, max(high.treat_all, 0)))
    return (
        f"If {risk_text(high.threshold)} is the risk at which treatment is worth its harm, "
        f"treating this group does {'better' if better else 'no better'} than treating {rival}: "
        f"its net benefit is {ours} against {theirs}{', which chance could explain' * unsure}.",
        unsure or not better,
    )


def _calibration(result: Thresholds, model: str) -> tuple[str, bool]:
    oe = result.interval("oe_ratio", model)
    if result.about.recalibrated:
        return (
            "The risks were recalibrated to these people, so their agreement with the events is "
            "no validation.",
            False,
        )
    if result.interval("ipa", model).ub < 0:
        return (
            "The predicted risks do worse than one risk for everyone: their IPA is "
            f"{measure(result, 'ipa', model)}, and observed over expected is {limits(oe)}.",
            True,
        )
    if oe.lb > 1 or oe.ub < 1:
        off = not 1 / MATTERS < oe.estimate < MATTERS
        said = f"are {'' if off else 'slightly '}too {'low' if oe.lb > 1 else 'high'}"
    elif holds(oe) and result.about.events_by_horizon >= ENOUGH_PEOPLE:
        off, said = False, "are not shown to be off"
    else:
        return (
            "Whether the predicted risks hold is inconclusive, as the events are too few: "
            f"observed over expected is {limits(oe)}.",
            True,
        )
    return f"On average the predicted risks {said}: observed over expected is {limits(oe)}.", off


def _conditions(result: Thresholds, model: str) -> list[str]:
    said = []
    if result.rows("models", model).rates[0]:
        said.append("The thresholds were found in these people; confirm them in others.")
    if pd.notna(result.about.prevalence):
        said.append(
            f"The figures are for a population in which {risk_text(result.about.prevalence)} have "
            f"the event{' during follow-up' * (not result.about.binary)}."
        )
    return said
