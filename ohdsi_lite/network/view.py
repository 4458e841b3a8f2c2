"""A network's results, arranged as its report tells them."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ohdsi_lite.calibration.view import Bias
from ohdsi_lite.core import Check, Diagnostic, Status, Verdict
from ohdsi_lite.designs import DIAGNOSTIC_LABELS, is_primary, measure_of
from ohdsi_lite.network.bundles import LOOK_ALIKE
from ohdsi_lite.network.evidence_view import in_panels, sites_compared
from ohdsi_lite.network.plots import LOW_I2, Line, i2_plot, risk_panels, site_forest
from ohdsi_lite.network.pool_checks import LABELS
from ohdsi_lite.report.blocks import HIGH_I2
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import RatioInterval, counted, listing, percent
from ohdsi_lite.report.lookup import SHARED, Lookup
from ohdsi_lite.results.derived import with_derived, with_rates
from ohdsi_lite.results.multiplicity import opened_answers, with_q_values
from ohdsi_lite.results.schema import JOINING, POOLED, Role, Stage
from ohdsi_lite.run.view.conclusion import (
    Answer,
    Conclusion,
    about_analyses,
    chance_findings,
    conclude,
)
from ohdsi_lite.run.view.findings import Finding, as_subgroup, by_question, scopes
from ohdsi_lite.run.view.subgroups import SubgroupsView
from ohdsi_lite.stats.meta import METHOD_NAMES
from ohdsi_lite.study.methods_text import study_methods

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


class PooledAnswer:
    def __init__(self, rows: Lookup, row: Any, measure: str, anchor: str, *, primary: bool) -> None:
        """`row` is the pooled one of `estimate`."""
        self.row, self.measure, self.anchor = row, measure, anchor
        self.primary, self._rows = primary, rows
        keys = {"analysis": row.analysis, "question_id": row.question_id}
        self._estimates = rows("estimate", **keys)
        estimates = {each.site: each for each in self._estimates.itertuples()}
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
        self.checks = {
            n: label
            for n, label in DIAGNOSTIC_LABELS.items()
            if any(n in c for c in checks.values())
        }
        self.own_checks = list(rows("pool_diagnostic", **keys).itertuples())
        self._curves = rows("kaplan_meier", **keys)
        # By the site left out, and then by stage.
        self.without: dict[str, dict[str, Any]] = {}
        for each in rows("pooled_estimate", **keys).itertuples():
            self.without.setdefault(each.without_site or "", {})[each.stage] = each
        self.stages = self.without.pop("", {})
        effects, names = rows("absolute_effect", **keys), [site.name for site in self.joined]
        # The pool's, and then those of each site in it.
        self.absolute = [
            ("Pooled" if name == POOLED else name, None, effects[effects.site == name])
            for name in (POOLED, *names)
        ]

    @property
    def estimated(self) -> bool:
        return self.row.status == Status.ESTIMATED

    @property
    def withheld(self) -> bool:
        return any(check.status == Check.FAIL for check in self.own_checks)

    @staticmethod
    def label(check: Any) -> str:
        return LABELS[check.name]

    @cached_property
    def counts(self) -> list[Any]:
        """Rows of `estimate` with their rates: of each site that is shown, and then the pool's."""
        shown = [site.name for site in self.sites if site.joins or site.role is Role.OVERRIDDEN]
        shown += [POOLED] * bool(self.stages and self.joined[1:])
        return list(
            with_rates(self._estimates.set_index("site", drop=False).loc[shown]).itertuples()
        )

    def risk_plots(self) -> list[Plot]:
        """Of the sites whose own estimate is shown."""
        shown = [site.name for site in self.sites if site.role in (Role.JOINS, Role.OVERRIDDEN)]
        rows = self._curves[self._curves.site.isin(shown)]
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
            both = [
                RatioInterval.of(site.row, p) if shown else RatioInterval() for p in ("", "cal_")
            ]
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
                    Line(
                        "Pooled, then calibrated", (RatioInterval(), RatioInterval.of(last)), "pool"
                    )
                )
        if not any(each.known for line in lines for each in line.intervals):
            return None
        return Plot(site_forest, tuple(lines), ("Before calibration", "After"), self.measure)


def _some(names: list[str]) -> str:
    return listing(names) if len(names) <= _NAMED_SITES else counted(len(names), "site")


@dataclass(frozen=True)
class PooledQuestion(Finding):
    """One estimand of a question."""

    pools: list[PooledAnswer]

    @property
    def number(self) -> int:
        return self.scope.number

    @property
    def row(self) -> Any:
        return self.scope.asked

    @cached_property
    def conclusion(self) -> Conclusion:
        voting = [pool for pool in self.pools if pool.primary] or self.pools
        basis = [pool for pool in voting if pool.estimated]
        about: dict[str, list[str]] = defaultdict(list)
        for pool in self.pools:
            for remark in pool.cautions() if pool.estimated else [_not_pooled(pool)]:
                about[remark].append(f"“{pool.row.analysis}”")
        cautions = self.scope.departures
        cautions += [about_analyses(names, remark) for remark, names in about.items()]
        if not basis:
            return replace(self._without_estimate(voting), cautions=cautions)
        found = conclude([a for a in self.answers if a.estimated], self.row.target, self.opened)
        text = f"{found.text} {_sites(basis)}"
        return replace(found, text=text, cautions=[*found.cautions, *cautions])

    @staticmethod
    def _without_estimate(pools: list[PooledAnswer]) -> Conclusion:
        if all(pool.withheld for pool in pools):
            text = "The sites fail a check of the pool itself, so no pooled effect is shown."
            return Conclusion("caution", "The pool is not shown to be valid", text, [])
        if any(site.role is Role.WAITING for pool in pools for site in pool.sites):
            text = (
                "No effect has been pooled, so the diagnostics and the controls below can be "
                "judged without knowing the answer. Then have each site unblind and export again."
            )
            return Conclusion("ready", "Blinded, and ready for review", text, [])
        text = "This says nothing for or against an effect."
        if all(pool.row.verdict == Verdict.SEALED for pool in pools):
            return Conclusion("caution", "No site is shown to be valid for this question", text, [])
        return Conclusion("caution", "Too few events for a pooled answer", text, [])


def _not_pooled(pool: PooledAnswer) -> str:
    only = pool.answer.uncalibrated
    span = f" The uncalibrated 95% interval is {only.span}." if only.known else ""
    state = "not pooled" if pool.row.status == Status.BLINDED else "no estimate"
    return f"{state}. {pool.row.reason}{span}"


def _sites(basis: list[PooledAnswer]) -> str:
    def span(values: list[str]) -> str:
        return " to ".join(dict.fromkeys((values[0], values[-1])))

    joined = span([str(n) for n in sorted(len(pool.joined) for pool in basis)])
    words = f"This rests on {joined} of {counted(len(basis[0].sites), 'site')}."
    if pairs := [pool.i2 for pool in basis if not math.isnan(sum(pool.i2))]:
        before, after = (span([*map(percent, sorted(i2))]) for i2 in zip(*pairs, strict=True))
        words += f" Their disagreement (I²) is {before} before calibration, and {after} after."
    return words


class NetworkView:
    def __init__(self, rows: Lookup) -> None:
        self.rows, self.sites = rows, list(rows("study").itertuples())
        self.about = self.sites[0]
        self.analyses = list(rows("analysis", site=self.about.site).itertuples())
        self.unblindings = {s.site: rows("unblinding", site=s.site) for s in self.sites}
        self._protocol = json.loads(self.about.protocol)
        settings = self._protocol["analyses"]
        pooled = Lookup({name: rows(name, site=POOLED) for name in Bias.TABLES})
        asked = with_q_values(pooled("estimate")[pooled("estimate").true_rr.isna()], settings)
        asked = with_derived(asked, settings)
        opened = len(opened_answers(asked, settings))
        self.chance_findings = chance_findings(opened)
        self.findings: list[PooledQuestion] = []
        for number, answers in by_question(asked):
            pools = {
                row.analysis: PooledAnswer(
                    rows,
                    row,
                    measure_of(row.analysis, settings),
                    f"pool-{number}-{place}",
                    primary=is_primary(row.analysis, settings),
                )
                for place, row in enumerate(answers, 1)
            }
            for scope in scopes(number, [pool.row for pool in pools.values()], settings):
                own = [pools[row.analysis] for row in scope.rows]
                self.findings.append(PooledQuestion(scope, [p.answer for p in own], opened, own))
        self.questions = [each for each in self.findings if each.scope.of_everyone]
        self.subgroups = SubgroupsView(self.findings, pooled)
        of_subgroups = set(pooled("estimate").dropna(subset="subgroup").control_set)
        self.numbers = {question.row.question_id: question.number for question in self.questions}
        notices = list(rows("notice").message)
        self.warnings = [each for each in notices if each.startswith(LOOK_ALIKE)]
        self.notices = [each for each in notices if each not in self.warnings]
        every = [pool for question in self.questions for pool in question.pools]
        self.described, self.not_described = sites_compared(rows, every, len(self.sites))
        self.controls = []
        for each in pooled("calibration").itertuples():
            if each.control_set in of_subgroups:
                continue
            keys = {"analysis": each.analysis, "control_set": each.control_set}
            models = [row for row in rows("calibration", **keys).itertuples() if row.site != POOLED]
            self.controls.append((Bias(pooled, **keys), models))
        # Those with an I squared both before and after calibration.
        self.compared = [
            (question, pool)
            for question in self.questions
            for pool in question.pools
            if not math.isnan(sum(pool.i2))
        ]

    @property
    def methods(self) -> list[str]:
        """Of the study at each site."""
        try:
            return study_methods(self._protocol)
        except (AttributeError, LookupError, TypeError, ValueError):
            # An export of HADES, or a bundle with settings that we lack.
            return [f"Analysis “{row.analysis}”. {row.description or ''}" for row in self.analyses]

    @property
    def pooled_by(self) -> list[str]:
        """The methods that the questions were in fact pooled by."""
        pools = (pool for question in self.questions for pool in question.pools)
        plain = (pool.stages.get(Stage.UNCALIBRATED) for pool in pools)
        return sorted({PooledAnswer.method(stage) for stage in plain if stage and stage.n_sites})

    @property
    def pool_checks(self) -> list[str]:
        pools = (pool for question in self.questions for pool in question.pools)
        judged = (check for pool in pools for check in pool.own_checks if check.threshold > 0)
        return sorted({LABELS[check.name] for check in judged})

    @property
    def under_low_i2(self) -> list[int]:
        """How many questions, before and after calibration."""
        return [sum(pool.i2[stage] < LOW_I2 for _, pool in self.compared) for stage in (0, 1)]

    def i2_plot(self) -> Plot:
        points = ((f"Q{q.number} {pool.row.analysis}", *pool.i2) for q, pool in self.compared)
        return Plot(i2_plot, tuple(points))
