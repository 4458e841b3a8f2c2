"""One analysis of one question across the sites: who joins, who does not, and what they say."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from ohdsi_lite.core import POWER, Check, Diagnostic, Status, Verdict
from ohdsi_lite.designs import DESIGNS, DIAGNOSTIC_LABELS
from ohdsi_lite.network.plots import Line, in_panels, risk_panels, site_forest
from ohdsi_lite.network.pool_checks import LABELS
from ohdsi_lite.report.agreement import Agreement, agreement, differ
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import RatioInterval, counted, listing, percent, subject_of
from ohdsi_lite.report.lookup import SHARED, Lookup
from ohdsi_lite.results.derived import with_rates
from ohdsi_lite.results.schema import JOINING, POOLED, Role, Stage
from ohdsi_lite.results.verdict import BLOCKING
from ohdsi_lite.run.view.conclusion import Answer
from ohdsi_lite.run.view.findings import as_subgroup
from ohdsi_lite.stats.meta import METHOD_NAMES

_NAMED_SITES = 5
_ARMS = "on the target / on the comparator"
ROLE_WORDS = {
    Role.JOINS: "joins",
    Role.PROFILE_ONLY: "joins, unseen",
    Role.WAITING: "still blinded",
    Role.FAILS: "does not pass",
    Role.OVERRIDDEN: "open, but does not pass",
    Role.NO_EVENTS: "no informative event",
    Role.ABSENT: "has no such question",
}
# Why a site shows no events.
_UNRELEASED = {
    Role.PROFILE_ONLY: "Its events are not shown, since they would give away its estimate.",
    Role.WAITING: "It releases no events while it is blinded.",
    Role.FAILS: "It stays blinded, and releases no events.",
    Role.NO_EVENTS: "It released no events.",
    Role.ABSENT: "",
}


class SiteRow(NamedTuple):
    name: str
    role: Role
    row: Any  # None if absent
    diagnostics: dict[str, Any]
    anchor: str  # of its diagnostics

    @property
    def joins(self) -> bool:
        return self.role in JOINING

    @property
    def left_out(self) -> bool:
        return self.role in (Role.FAILS, Role.OVERRIDDEN)

    @property
    def shown(self) -> bool:
        """Whether its own estimate is."""
        return self.role in (Role.JOINS, Role.OVERRIDDEN)

    @property
    def words(self) -> str:
        return ROLE_WORDS[self.role]

    @property
    def unreleased(self) -> str | None:
        """Why it has no events to show, if it has none."""
        if self.shown or (self.role is Role.NO_EVENTS and self.row.status != Status.BLINDED):
            return None
        return _UNRELEASED[self.role]

    @property
    def unmet(self) -> list[Any]:
        """The diagnostics that keep it out of the pool."""
        checks = self.diagnostics.values() if self.left_out else ()
        return [each for each in checks if each.status in BLOCKING and each.name != POWER]

    @property
    def why(self) -> str:
        """What keeps it out, or else its role."""
        failed, untried = (
            [DIAGNOSTIC_LABELS[each.name] for each in self.unmet if each.status == status]
            for status in BLOCKING
        )
        said = [f"fails {listing(failed)}"] if failed else []
        said += [f"has no evaluation of {listing(untried)}"] if untried else []
        return ", and ".join(said) or ROLE_WORDS[Role.FAILS if self.left_out else self.role]

    def interval(self, prefix: str = "") -> RatioInterval:
        return RatioInterval.of(self.row, prefix) if self.shown else RatioInterval()


class PooledAnswer:
    def __init__(self, rows: Lookup, row: Any, measure: str, anchor: str, *, primary: bool) -> None:
        """`row` is the pooled one of `estimate`."""
        self.row, self.measure, self.anchor = row, measure, anchor
        self.primary, self._rows = primary, rows
        self._keys = keys = {"analysis": row.analysis, "question_id": row.question_id}
        estimates = {each.site: each for each in rows.tuples("estimate", **keys)}
        checks: dict[str, dict[str, Any]] = {}
        for question in (SHARED, row.question_id):
            ids = keys | {"exposure_id": row.exposure_id, "question_id": question}
            for check in rows.tuples("diagnostic", **ids):
                checks.setdefault(check.site, {})[check.name] = check
        self.sites = [
            SiteRow(
                each.site,
                Role(each.role),
                estimates.get(each.site),
                checks.get(each.site, {}),
                f"{anchor}-site-{place}",
            )
            for place, each in enumerate(rows.tuples("pool_member", **keys), 1)
        ]
        self.joined = [site for site in self.sites if site.joins]
        self.own_checks = rows.tuples("pool_diagnostic", **keys)
        # By the site left out, and then by stage.
        self.without: dict[str, dict[str, Any]] = {}
        for each in rows.tuples("pooled_estimate", **keys):
            self.without.setdefault(each.without_site or "", {})[each.stage] = each
        self.stages = self.without.pop("", {})

    @property
    def estimated(self) -> bool:
        return self.row.status == Status.ESTIMATED

    @property
    def withheld(self) -> bool:
        return any(check.status == Check.FAIL for check in self.own_checks)

    @property
    def opened(self) -> bool:
        """Whether any site or the pool has more to show than diagnostics."""
        return bool(self.stages) or self.withheld or any(site.shown for site in self.sites)

    @property
    def about(self) -> dict[str, str]:
        return subject_of(self.row) | {"Analysis": self.row.analysis}

    @property
    def checks(self) -> dict[str, str]:
        """The labels of the diagnostics that any site has."""
        names = {name for site in self.sites for name in site.diagnostics}
        return {name: label for name, label in DIAGNOSTIC_LABELS.items() if name in names}

    @property
    def halves(self) -> tuple[str, str]:
        """What a pair of people and a pair of events are. A site may have a design that we lack."""
        named = self._rows.tuples("analysis", analysis=self.row.analysis)
        design = DESIGNS.get(named[0].design) if named else None
        return (design.people, design.events) if design else (_ARMS, _ARMS)

    @property
    def absolute(self) -> list[tuple[str, None, Any]]:
        """The pool's absolute effects, and then those of each site in it."""
        effects = self._rows("absolute_effect", **self._keys)
        return [
            ("Pooled" if name == POOLED else name, None, effects[effects.site == name])
            for name in (POOLED, *(site.name for site in self.joined))
        ]

    @staticmethod
    def label(check: Any) -> str:
        return LABELS[check.name]

    @cached_property
    def rates(self) -> list[Any]:
        """Rows of `estimate` with their rates: of each site that is shown, and then the pool's."""
        shown = [site.name for site in self.sites if site.shown]
        shown += [POOLED] * bool(self.stages and self.joined[1:])
        rows = with_rates(
            self._rows("estimate", **self._keys).set_index("site", drop=False).loc[shown]
        )
        return list(rows.itertuples()) if rows.target_person_years.notna().any() else []

    def risk_plots(self) -> list[Plot]:
        """Of the sites whose own estimate is shown."""
        rows = self._rows("kaplan_meier", **self._keys)
        rows = rows[rows.site.isin([site.name for site in self.sites if site.shown])]
        rows = rows[["site", "arm", "day", "survival", "lb", "ub"]]
        arms = self.row.target, self.row.comparator
        return [Plot(risk_panels, part, *arms) for part in in_panels(rows)]

    @cached_property
    def answer(self) -> Answer:
        row, last = self.row, self.stages.get(Stage.AFTER_POOLING)
        checks = (check for site in self.joined for check in site.diagnostics.values())
        unsure = [check for check in checks if check.status == Check.INCONCLUSIVE]
        answer = Answer(
            analysis=row.analysis,
            measure=self.measure,
            status=Status(row.status),
            verdict=Verdict(row.verdict),
            overridden=False,
            reason=row.reason,
            uncalibrated=RatioInterval.of(row),
            calibrated=RatioInterval.of(row, "cal_"),
            diagnostics=[
                Diagnostic(check.name, check.value, check.threshold, Check.INCONCLUSIVE, "")
                for check in unsure
            ],
            unsure_sites=[check.site for check in unsure],
            largest_control=last.largest_true_rr if last else 1.0,
            no_calibration=last.reason if last else None,
            primary=self.primary,
            q=row.cal_q,
            sites=len(self.joined),
        )
        return as_subgroup(answer, row, self._rows)

    @staticmethod
    def interval(stage: Any) -> RatioInterval:
        return RatioInterval.of(stage) if stage else RatioInterval()

    @staticmethod
    def prediction(stage: Any) -> RatioInterval:
        return (
            RatioInterval(math.nan, stage.prediction_lb, stage.prediction_ub)
            if stage
            else RatioInterval()
        )

    @staticmethod
    def method(stage: Any) -> str:
        return METHOD_NAMES[stage.method]

    @property
    def i2(self) -> tuple[float, float]:
        """Before and after each site's calibration."""
        before, after = map(self.stages.get, (Stage.UNCALIBRATED, Stage.AT_SITES))
        return before.i2 if before else math.nan, after.i2 if after else math.nan

    @cached_property
    def agreement(self) -> Agreement:
        """Of the sites that join, once each is calibrated if all of them can be."""
        failed = [c for c in self.own_checks if c.status == Check.FAIL and c.name in ("i2", "tau")]
        if failed:
            return Agreement(
                "No", f"The pool fails its check of {listing(map(self.label, failed))}."
            )
        before, after = map(self.stages.get, (Stage.UNCALIBRATED, Stage.AT_SITES))
        if before is None:
            return Agreement("Cannot tell", "No effect has been pooled.")
        stage, prefix = (
            (after, "cal_") if after and after.n_sites == before.n_sites else (before, "")
        )
        sites = {
            site.name: tuple(getattr(site.row, prefix + each) for each in ("log_rr", "se_log_rr"))
            for site in self.joined
            if site.shown
        }
        found = agreement(sites, stage.i2, stage.n_sites)
        more = ""
        if prefix and found.answer != "No" and differ(before.i2, before.n_sites):
            more = (
                f" That is once each is calibrated; before, they differ (I² {percent(before.i2)})."
            )
        elif stage.n_sites > 1 and (found.answer == "No" or not prefix):
            more = f" The sites are compared {'after' if prefix else 'without'} calibration."
        return Agreement(found.answer, found.reason + more)

    def cautions(self) -> Iterator[str]:
        reasons: dict[str, list[str]] = {}
        for site in self.sites:
            if site.left_out:
                reasons.setdefault(site.why, []).append(site.name)
        for why, names in reasons.items():
            who = "is left out, as it" if len(names) == 1 else "are left out, as each"
            yield f"{_some(names)} {who} {why}."
        if names := [site.name for site in self.sites if site.role is Role.WAITING]:
            verb = "is" if len(names) == 1 else "are"
            yield f"{_some(names)} {verb} still blinded, so the result may yet change."
        if not self.estimated:
            return
        if len(self.joined) == 1:
            yield f"only {self.joined[0].name} joins, so nothing is replicated."
        if self.agreement.answer == "No":
            yield "the sites disagree, so one figure may describe none of them."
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
            both = site.interval(), site.interval("cal_")
            if site.role is Role.OVERRIDDEN:
                lines.append(Line(f"{site.name} (left out)", both, "left_out", key=site.anchor))
            else:
                note = "no estimate" if site.role is Role.JOINS else site.why
                lines.append(Line(site.name, both, "site", note, site.anchor))
        if self.stages:
            plain, at_sites, last = map(self.stages.get, Stage)
            pooled = self.interval(plain), self.interval(at_sites)
            lines.append(Line("Pooled", pooled, "pool", key="pooled"))
            if self.prediction(plain).known:
                further = self.prediction(plain), self.prediction(at_sites)
                lines.append(Line("At a further site", further, "prediction"))
            if self.interval(last).known:
                leading = RatioInterval(), RatioInterval.of(last)
                lines.append(Line("Pooled, then calibrated", leading, "pool", key="answer"))
        if not any(each.known for line in lines for each in line.intervals):
            return None
        # The answer comes first, where a narrow screen shows it.
        turned = tuple(line._replace(intervals=line.intervals[::-1]) for line in lines)
        return Plot(site_forest, turned, ("After calibration", "Before calibration"), self.measure)


def _some(names: list[str]) -> str:
    return listing(names) if len(names) <= _NAMED_SITES else counted(len(names), "site")
