"""What the sites together say about one question, in one analysis."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ohdsi_lite.core import DIAGNOSTIC_LABELS, Check, Diagnostic, Status, Verdict
from ohdsi_lite.network.view.plots import Line, site_forest
from ohdsi_lite.report.answers import Answer, Interval
from ohdsi_lite.report.card import HIGH_I2
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import counted, listing, percent
from ohdsi_lite.report.lookup import SHARED, Lookup
from ohdsi_lite.results.schema.network import JOINING, Role, Stage
from ohdsi_lite.stats.meta import METHOD_NAMES

_NAMED_SITES = 5
ROLE_WORDS = {
    Role.JOINS: "joins",
    Role.PROFILE_ONLY: "joins, unseen",
    Role.WAITING: "still blinded",
    Role.FAILS: "does not pass",
    Role.OVERRIDDEN: "open, but does not pass",
    Role.NO_EVENTS: "no informative event",
    Role.ABSENT: "has no such question",
}


class SiteRow(NamedTuple):
    name: str
    role: Role
    row: Any  # None if absent
    diagnostics: dict[str, Any]

    @property
    def joins(self) -> bool:
        return self.role in JOINING

    @property
    def words(self) -> str:
        return ROLE_WORDS[self.role]


class Pool:
    def __init__(self, rows: Lookup, row: Any, measure: str, anchor: str, *, primary: bool) -> None:
        """`row` is the pooled one of `estimate`."""
        self.row, self.measure, self.anchor = row, measure, anchor
        self.primary = primary
        keys = {"analysis": row.analysis, "question_id": row.question_id}
        estimates = {each.site: each for each in rows("estimate", **keys).itertuples()}
        checks: dict[str, dict[str, Any]] = {}
        for question in (SHARED, row.question_id):
            ids = keys | {"exposure_id": row.exposure_id, "question_id": question}
            for check in rows("diagnostic", **ids).itertuples():
                checks.setdefault(check.site, {})[check.name] = check
        self.sites = [
            SiteRow(each.site, Role(each.role), estimates.get(each.site), checks.get(each.site, {}))
            for each in rows("pool_member", **keys).itertuples()
        ]
        self.joined = [site for site in self.sites if site.joins]
        self.checks = [n for n in DIAGNOSTIC_LABELS if any(n in each for each in checks.values())]
        # By the site left out, and then by stage.
        self.without: dict[str, dict[str, Any]] = {}
        for each in rows("pooled_estimate", **keys).itertuples():
            self.without.setdefault(each.without_site or "", {})[each.stage] = each
        self.stages = self.without.pop("", {})

    @property
    def estimated(self) -> bool:
        return self.row.status == Status.ESTIMATED

    @property
    def answer(self) -> Answer:
        row, last = self.row, self.stages.get(Stage.AFTER_POOLING)
        return Answer(
            analysis=row.analysis,
            measure=self.measure,
            status=Status(row.status),
            verdict=Verdict(row.verdict),
            overridden=False,
            reason=row.reason,
            uncalibrated=Interval.of(row),
            calibrated=Interval.of(row, "cal_"),
            diagnostics=[
                Diagnostic(check.name, check.value, check.threshold, Check.INCONCLUSIVE, "")
                for site in self.joined
                for check in site.diagnostics.values()
                if check.status == Check.INCONCLUSIVE
            ],
            largest_control=last.largest_true_rr if last else 1.0,
            no_calibration=last.reason if last else None,
            primary=self.primary,
            q=row.cal_q,
        )

    @staticmethod
    def interval(stage: Any) -> Interval:
        return Interval.of(stage) if stage else Interval()

    @staticmethod
    def prediction(stage: Any) -> Interval:
        return Interval(math.nan, stage.prediction_lb, stage.prediction_ub) if stage else Interval()

    @staticmethod
    def method(stage: Any) -> str:
        return METHOD_NAMES[stage.method]

    @property
    def i2(self) -> tuple[float, float]:
        """Before and after each site's calibration."""
        before, after = map(self.stages.get, (Stage.UNCALIBRATED, Stage.AT_SITES))
        return before.i2 if before else math.nan, after.i2 if after else math.nan

    def cautions(self) -> Iterator[str]:
        for roles, why in (
            ((Role.FAILS, Role.OVERRIDDEN), "left out for failing diagnostics"),
            ((Role.WAITING,), "still blinded, so the result may yet change"),
        ):
            if names := [site.name for site in self.sites if site.role in roles]:
                yield f"{_some(names)} {'is' if len(names) == 1 else 'are'} {why}."
        if len(self.joined) == 1:
            yield f"only {self.joined[0].name} joins, so nothing is replicated."
        if (after := self.i2[1]) > HIGH_I2:
            yield (
                f"the sites disagree even after calibration (I² {percent(after)}), so one figure "
                "may describe none of them."
            )
        side = self.answer.best.side
        if pivotal := [
            name
            for name, stages in self.without.items()
            if (rest := self.interval(stages.get(Stage.AFTER_POOLING))).known and rest.side != side
        ]:
            one_of = "any one of " if len(pivotal) > 1 else ""
            yield f"the conclusion changes without {one_of}{_some(pivotal)}."
        at_sites = self.interval(self.stages.get(Stage.AT_SITES))
        if at_sites.side and not side and self.answer.calibrated.known:
            yield (
                f"calibrating at each site first shows a difference ({at_sites.span}), but that "
                "supposes the sites share no bias."
            )

    def forest(self) -> Plot | None:
        lines = []
        for site in self.sites:
            shown = site.row and site.role in (Role.JOINS, Role.OVERRIDDEN)
            both = [Interval.of(site.row, p) if shown else Interval() for p in ("", "cal_")]
            if site.role is Role.OVERRIDDEN:
                lines.append(Line(f"{site.name} (left out)", tuple(both), "left_out"))
            else:
                note = "no estimate" if site.role is Role.JOINS else site.words
                lines.append(Line(site.name, tuple(both), "site", note))
        if self.stages:
            plain, at_sites, last = map(self.stages.get, Stage)
            lines.append(Line("Pooled", (self.interval(plain), self.interval(at_sites)), "pool"))
            if self.prediction(plain).known:
                further = self.prediction(plain), self.prediction(at_sites)
                lines.append(Line("At a further site", further, "prediction"))
            if self.interval(last).known:
                lines.append(
                    Line("Pooled, then calibrated", (Interval(), Interval.of(last)), "pool")
                )
        if not any(each.known for line in lines for each in line.intervals):
            return None
        return Plot(site_forest, tuple(lines), ("Before calibration", "After"), self.measure)


def _some(names: list[str]) -> str:
    return listing(names) if len(names) <= _NAMED_SITES else counted(len(names), "site")
