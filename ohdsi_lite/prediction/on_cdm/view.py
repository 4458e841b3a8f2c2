"""The validations in a results store, as a site's report and a network's tell them."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from ohdsi_lite.prediction.on_cdm.settings import EXCLUDE
from ohdsi_lite.prediction.outcomes import ENOUGH_PEOPLE
from ohdsi_lite.prediction.results import TOLERATED, figure, holds, with_limits
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.prediction.time_units import duration
from ohdsi_lite.prediction.usefulness import BOTH, CANNOT_TELL, at_thresholds, threshold_text
from ohdsi_lite.prediction.validate.result import UNDECIDED, Validation, miscalibration, verdict
from ohdsi_lite.report.agreement import Agreement, agreement, differ
from ohdsi_lite.report.blocks import Block, Card, Heading
from ohdsi_lite.report.formats import MISSING, count, counted, listing, percent
from ohdsi_lite.report.labels import cohort_labels
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.schema import CURVES
from ohdsi_lite.stats.intervals import Interval
from ohdsi_lite.stats.meta import METHOD_NAMES
from ohdsi_lite.store.tables import Record, records

_CALIBRATION = ("oe_ratio", "calibration_slope")


@dataclass(frozen=True)
class SitePrediction:
    """One model at one site. `about` is its row of `prediction`."""

    rows: Lookup
    about: Any

    def table(self, name: str) -> pd.DataFrame:
        keys = {"site": self.about.site, "prediction": self.about.prediction}
        return self.rows(f"prediction_{name}", **keys)

    @property
    def title(self) -> str:
        return str(self.about.prediction).replace("_", " ")

    @cached_property
    def _protocol(self) -> Any:
        return json.loads(self.rows("study").protocol.iloc[0])

    def fills(self, predictor: str) -> bool:
        """Whether a set value stands in where it is missing."""
        source = self._protocol["predictions"][self.about.prediction]["predictors"][predictor]
        return source.get("missing", EXCLUDE) != EXCLUDE

    @property
    def subject(self) -> dict[str, str]:
        about, labels = self.about, cohort_labels(self._protocol)
        asked = self._protocol["predictions"][about.prediction]
        outcome, cohort = (labels.get(asked[role], asked[role]) for role in ("outcome", "cohort"))
        horizon = duration(about.horizon, about.time_unit)
        return {"Model": about.model, "Outcome": outcome, "Cohort": cohort, "Horizon": horizon}

    @property
    def oe_ratio(self) -> Any:
        """Its row of `prediction_metric`, or None."""
        return next((r for r in self.table("metric").itertuples() if r.metric == "oe_ratio"), None)

    @property
    def measures(self) -> dict[str, str]:
        return {row.metric: _with_limits(row) for row in self.table("metric").itertuples()}

    @cached_property
    def validation(self) -> Validation | None:
        """None without measures, and where only a bundle's part of them is known."""
        if self.about.reason or pd.isna(self.about.observed_risk):
            return None
        sample, model = pd.DataFrame([self.about]).assign(resamples=0), self.about.model
        if pd.isna(self.about.deaths):  # a store in which deaths were censored
            sample = sample.assign(deaths=0, death_risk=0.0, loss_strata=1)
        tables = {"metrics": self.table("metric")} | {name: self.table(name) for name in CURVES}
        named = {name: _plain(rows).assign(model=model) for name, rows in tables.items()}
        return Validation(sample, sample[["model", "mean_risk", "sd_risk"]], **named)

    @property
    def verdict(self) -> Card:
        about = self.about
        if about.reason:
            said = [about.reason, *self.left_out()]
            return Card(about.model, "open", "There is no verdict on the model", said)
        if self.validation:
            card = verdict(self.validation, about.model)
            return replace(card, findings=[*self.left_out(), *card.findings])
        found = {row.metric: _interval(row) for row in self.table("metric").itertuples()}
        tone, headline = _judged(found, "On average in these people")
        if tone == "ready" and about.events < ENOUGH_PEOPLE:
            tone, headline = "open", UNDECIDED
        said = [*self.left_out(), _acting([self]), _in_figures(found, "Observed")]
        return Card(about.model, tone, headline, said)

    @property
    def useful(self) -> str:
        """The thresholds at which acting on the model helps, as a bundle gives them."""
        about = self.about
        if pd.isna(about.useful):
            return MISSING
        if not about.useful:
            return "none shown"
        return " to ".join(dict.fromkeys(map(threshold_text, (about.useful_from, about.useful_to))))

    @property
    def losses(self) -> pd.Series:
        """The people that each step left out. Empty where a count is masked."""
        steps = self.table("attrition").sort_values("step").set_index("description").people
        known = steps.notna().all() and (steps >= 0).all()
        return (-steps.astype(float).diff()).iloc[1 : len(steps) * known].astype(int)

    def left_out(self) -> Iterator[str]:
        """Whom a verdict is not about, and whose values were made up."""
        about = "About " if pd.isna(self.about.observed_risk) and not self.about.reason else ""
        yield from _left_out([self], about)
        for row in self.table("predictor").drop_duplicates("predictor").itertuples():
            if pd.notna(row.filled) and row.filled > 0:
                people = counted(row.filled, "person", "people")
                name = row.predictor.replace("_", " ")
                yield f"{about}{people} lacked {name}, and a set value stood in for it."


@dataclass(frozen=True)
class PooledPrediction:
    """One model at all sites. `measures` are its rows of `pooled_prediction`."""

    sites: list[SitePrediction]
    measures: list[Any]

    @property
    def about(self) -> Any:
        return self.sites[0].about

    @property
    def method(self) -> str | None:
        widest = max(self.measures, key=lambda row: row.n_sites)
        return METHOD_NAMES[widest.method] if widest.n_sites else None

    @property
    def verdict(self) -> Card:
        card = pooled_verdict(self.about.model, self.measures)
        said = [*_left_out(self.sites, "Over the sites, about "), _acting(self.sites)]
        return replace(card, findings=[*said, self.agreement.sentence, *card.findings])

    @property
    def agreement(self) -> Agreement:
        """On how well the risks hold."""
        pooled = {row.metric: row for row in self.measures}
        oe, slope = (pooled[metric] for metric in _CALIBRATION)
        if differ(slope.i2, slope.n_sites) and not differ(oe.i2, oe.n_sites):
            said = "Their calibration slopes differ by more than chance allows"
            return Agreement("No", f"{said} (I² {percent(slope.i2)}).")
        sites = {
            site.about.site: (math.log(row.estimate), row.se)
            for site in self.sites
            if (row := site.oe_ratio) and row.estimate > 0
        }
        return agreement(
            sites, oe.i2, oe.n_sites, "ratios of observed to expected events", TOLERATED
        )

    def lines(self) -> list[list[str]]:
        """Under `POOLED_HEADERS`."""
        return list(map(_pooled_line, self.measures))


POOLED_HEADERS = ("Measure", "Sites", "Pooled (95% interval)", "I²", "At a further site")


def stored_predictions(rows: Lookup) -> list[SitePrediction]:
    return [SitePrediction(rows, about) for about in rows("prediction").itertuples(index=False)]


def pooled_predictions(rows: Lookup) -> list[PooledPrediction]:
    sites = stored_predictions(rows)
    return [
        PooledPrediction(
            [site for site in sites if site.about.prediction == name], list(own.itertuples())
        )
        for name, own in rows("pooled_prediction").groupby("prediction", sort=False)
    ]


def prediction_blocks(rows: Lookup) -> Iterator[Block]:
    pools = pooled_predictions(rows)
    for pool in pools:
        yield Heading(f"{pool.sites[0].title}: {pool.about.model}, pooled")
        yield from [f"{pool.verdict.headline}.", *pool.verdict.findings]
        yield pd.DataFrame(pool.lines(), columns=POOLED_HEADERS)
    for site in [] if pools else stored_predictions(rows):
        about, validation = site.about, site.validation
        counts = f"{count(about.people)} people, {count(about.events)} events by the horizon"
        yield Heading(f"{site.title}: {counts}")
        yield from site.left_out()
        yield from validation.answer() if validation else [about.reason]


def prediction_records(rows: Lookup) -> list[Record]:
    """One for each model and site. A network's pooled ones come first."""
    pools = rows("pooled_prediction").drop_duplicates("prediction")
    found = [(r, "pooled_prediction") for r in records(pools[["site", "prediction"]])]
    found += [(r, "prediction_metric") for r in records(rows("prediction"))]
    for record, table in found:
        own = rows(table, site=record["site"], prediction=record["prediction"])
        figures = records(own.drop(columns=["site", "protocol_hash", "prediction"]))
        record["measures"] = {each.pop("metric"): each for each in figures}
    return [record for record, _ in found]


def pooled_verdict(model: str, measures: Sequence[Any]) -> Card:
    """`measures` are rows of `pooled_prediction`."""
    rows = {row.metric: row for row in measures if row.n_sites}
    if not rows:
        return Card(model, "caution", "No site has measures to pool", [])
    found = {metric: _interval(row) for metric, row in rows.items()}
    if any(differ(rows[m].i2, rows[m].n_sites) for m in _CALIBRATION if m in rows):
        tone, headline = "caution", "How well the predicted risks hold differs from site to site"
    else:
        tone, headline = _judged(found, "On average over the sites")
    sites = counted(max(row.n_sites for row in measures), "site")
    return Card(model, tone, headline, [_in_figures(found, f"Pooled over {sites}, observed")])


def _judged(found: dict[str, Interval], where: str) -> tuple[str, str]:
    """The tone and the headline, from the few measures that leave a site."""
    auc, oe, slope = (found.get(metric, Interval()) for metric in ("auc", *_CALIBRATION))
    if faults := miscalibration(oe, slope):
        return "caution", f"{where}, the predicted risks are {listing(faults)}"
    if not auc.lb > 0.5:
        return "caution", "The model is not shown to rank people better than chance"
    if holds(oe) and holds(slope):
        return "ready", f"{where}, the predicted risks hold"
    return "open", UNDECIDED


def _in_figures(found: dict[str, Interval], start: str) -> str:
    auc, oe, slope = (with_limits(found.get(m, Interval()), m) for m in ("auc", *_CALIBRATION))
    return (
        f"{start} over expected events is {oe} and the calibration slope {slope}; both are 1 where "
        f"the risks hold. The AUC is {auc}; chance is 0.5."
    )


def _left_out(sites: Sequence[SitePrediction], start: str) -> Iterator[str]:
    told = [site for site in sites if len(site.losses)]
    if not any(site.losses.sum() for site in told):
        return
    lost = pd.concat([site.losses for site in told]).groupby(level=0, sort=False).sum()
    entered = lost.sum() + sum(site.about.people for site in told)
    largest = lost[lost > 0].sort_values(ascending=False, kind="stable")
    steps = (
        f"{step[0].lower()}{step[1:].replace('_', ' ')} ({count(n)})" for step, n in largest.items()
    )
    yield (
        f"{start}{count(lost.sum())} of {counted(entered, 'person', 'people')} "
        f"({percent(lost.sum() / entered)}) were left out, and the model may do otherwise in them. "
        f"They did not meet {'these conditions' if len(largest) > 1 else 'this condition'}: "
        f"{'; '.join(steps)}."
    )


def _acting(sites: Sequence[SitePrediction]) -> str:
    """Net benefit follows how common the outcome is, so it is judged at each site, not pooled."""
    told = [site.about for site in sites if pd.notna(site.about.useful)]
    if not told:
        return f"{CANNOT_TELL}: no thresholds were released."
    useful = [each for each in told if each.useful]
    where = f"at {len(useful)} of {counted(len(sites), 'site')}" if sites[1:] else ""
    coarse = (
        "A site releases only round thresholds with many events on each side, so its own report "
        "may show more."
    )
    if not useful:
        return f"At no threshold of risk is acting on the model shown to beat {BOTH}. {coarse}"
    low, high = max(each.useful_from for each in useful), min(each.useful_to for each in useful)
    if low > high:
        found = f"{where}, but at no threshold that they all share"
    else:
        found = f"{at_thresholds([(low, high)])}, {where or 'with 95% confidence'}"
    named = {each.site for each in useful}
    others = [site.about.site for site in sites if site.about.site not in named]
    lacking = f" That is not shown at {listing(others)}." if others else ""
    return f"Acting on the model beats {BOTH} {found}.{lacking} {coarse}"


def _interval(row: Any) -> Interval:
    return Interval(row.estimate, row.lb, row.ub)


def _with_limits(row: Any) -> str:
    return with_limits(_interval(row), row.metric)


def _pooled_line(row: Any) -> list[str]:
    i2, further = percent(row.i2), MISSING
    if pd.notna(row.i2_lb):
        i2 += f" ({percent(row.i2_lb)} to {percent(row.i2_ub)})"
    if pd.notna(row.prediction_lb):
        further = " to ".join(figure(x, row.metric) for x in (row.prediction_lb, row.prediction_ub))
    return [LABELS[row.metric], str(row.n_sites), _with_limits(row), i2, further]


def _plain(rows: pd.DataFrame) -> pd.DataFrame:
    """The plots take NumPy's integers, and not the store's nullable ones."""
    whole = dict.fromkeys(rows.select_dtypes("Int64"), "int64")
    return rows.astype(whole).reset_index(drop=True)
