"""A network's results, arranged as its report tells them."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from ohdsi_lite.calibration.view import Bias
from ohdsi_lite.core import Check, Status, Verdict
from ohdsi_lite.designs import DIAGNOSTIC_LABELS, is_primary, measure_of
from ohdsi_lite.network.bundles import LOOK_ALIKE
from ohdsi_lite.network.evidence_view import SitesCompared, sites_compared
from ohdsi_lite.network.plots import LOW_I2, Line, i2_plot, site_forest
from ohdsi_lite.network.pool_checks import LABELS
from ohdsi_lite.network.pool_view import PooledAnswer, SiteRow
from ohdsi_lite.prediction.on_cdm.view import PooledPrediction
from ohdsi_lite.report.agreement import ANSWERS, Agreement
from ohdsi_lite.report.download import for_download
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import RatioInterval, counted, listing
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.derived import with_derived
from ohdsi_lite.results.multiplicity import opened_answers, with_q_values
from ohdsi_lite.results.schema import POOLED, Role, Stage
from ohdsi_lite.run.view.across import answers_forests
from ohdsi_lite.run.view.comparisons import QuestionGroup, comparisons
from ohdsi_lite.run.view.conclusion import Conclusion, about_analyses, chance_findings, conclude
from ohdsi_lite.run.view.findings import Finding, by_question, scopes
from ohdsi_lite.run.view.subgroups import SubgroupsView
from ohdsi_lite.study.methods_text import study_methods

AGREE = "Do the sites agree?"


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

    @property
    def voting(self) -> list[PooledAnswer]:
        return [pool for pool in self.pools if pool.primary] or self.pools

    @cached_property
    def agreement(self) -> Agreement:
        """Of the analyses that the answer rests on. It is yes only if it is in each of them."""
        pools = [pool for pool in self.voting if pool.estimated] or self.voting
        if len(pools) == 1:
            return pools[0].agreement
        names: dict[str, list[str]] = defaultdict(list)
        for pool in pools:
            names[pool.agreement.answer].append(f"“{pool.row.analysis}”")
        worst = next(each for each in ANSWERS if each in names)
        first = next(pool for pool in pools if pool.agreement.answer == worst)
        reason = first.agreement.reason
        said = "; ".join(f"{answer.lower()} in {listing(own)}" for answer, own in names.items())
        start = f"By analysis: {said}." if len(names) > 1 else "That holds in each analysis."
        why = f"In “{first.row.analysis}”: {reason[0].lower()}{reason[1:]}"
        return Agreement(first.agreement.answer, f"{start} {why}")

    @cached_property
    def conclusion(self) -> Conclusion:
        basis = [pool for pool in self.voting if pool.estimated]
        about: dict[str, list[str]] = defaultdict(list)
        for pool in self.pools:
            for remark in [_not_pooled(pool)] * (not pool.estimated) + list(pool.cautions()):
                about[remark].append(f"“{pool.row.analysis}”")
        cautions = self.scope.departures
        cautions += [about_analyses(names, remark) for remark, names in about.items()]
        if not basis:
            return replace(self._without_estimate(self.voting), cautions=cautions)
        found = conclude([a for a in self.answers if a.estimated], self.row.target, self.opened)
        text = f"{found.text} {_sites(basis)} {self.agreement.sentence}"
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
    sizes = sorted(len(pool.joined) for pool in basis)
    joined = " to ".join(map(str, dict.fromkeys((sizes[0], sizes[-1]))))
    return f"This rests on {joined} of {counted(len(basis[0].sites), 'site')}."


@dataclass(frozen=True)
class PooledControls:
    """One set of controls in one analysis."""

    anchor: str
    bias: Bias
    models: list[Any]  # each site's row of `calibration`


class NetworkView:
    def __init__(self, rows: Lookup, only: QuestionGroup | None = None) -> None:
        """With `only` one comparison, its questions keep the whole study's numbers and q-values."""
        self.rows, self.sites, self.only = rows, list(rows("study").itertuples()), only
        self.about = self.sites[0]
        self.analyses = list(rows("analysis", site=self.about.site).itertuples())
        self.unblindings = {s.site: rows("unblinding", site=s.site) for s in self.sites}
        self._protocol = json.loads(self.about.protocol)
        settings = self._protocol["analyses"]
        self._pooled = pooled = Lookup({name: rows(name, site=POOLED) for name in Bias.TABLES})
        asked = with_q_values(pooled("estimate")[pooled("estimate").true_rr.isna()], settings)
        self._asked = asked = with_derived(asked, settings)
        opened = len(opened_answers(asked, settings))
        self.chance_findings = chance_findings(opened)
        self._measures = {name: measure_of(name, settings) for name in asked.analysis.unique()}
        self.findings: list[PooledQuestion] = []
        for number, answers in by_question(asked):
            if only and number not in only.numbers:
                continue
            pools = {
                row.analysis: PooledAnswer(
                    rows,
                    row,
                    self._measures[row.analysis],
                    f"pool-{number}-{place}",
                    primary=is_primary(row.analysis, settings),
                )
                for place, row in enumerate(answers, 1)
            }
            for scope in scopes(number, [pool.row for pool in pools.values()], settings):
                own = [pools[row.analysis] for row in scope.rows]
                self.findings.append(PooledQuestion(scope, [p.answer for p in own], opened, own))
        self.questions = [each for each in self.findings if each.scope.of_everyone]
        self.pools = [pool for question in self.questions for pool in question.pools]
        self.subgroups = SubgroupsView(self.findings, pooled)
        self.numbers = {question.row.question_id: question.number for question in self.questions}
        notices = list(rows("notice").message)
        self.warnings = [each for each in notices if each.startswith(LOOK_ALIKE)]
        self.notices = [each for each in notices if each not in self.warnings]
        # Those with an I squared both before and after calibration.
        self.compared = [
            (question, pool)
            for question in self.questions
            for pool in question.pools
            if not math.isnan(sum(pool.i2))
        ]

    @cached_property
    def opened(self) -> bool:
        return any(pool.opened for pool in self.pools)

    @cached_property
    def _described(self) -> tuple[dict[tuple[str, str], SitesCompared], int]:
        return sites_compared(self.rows, self.pools, len(self.sites))

    @property
    def described(self) -> list[SitesCompared]:
        return list(self._described[0].values())

    @property
    def not_described(self) -> int:
        return self._described[1]

    @cached_property
    def controls(self) -> dict[tuple[str, str], PooledControls]:
        """By analysis and set."""
        estimates, found = self._pooled("estimate"), dict[tuple[str, str], PooledControls]()
        passed = set(estimates.dropna(subset="subgroup").control_set)
        used = {(pool.row.analysis, pool.row.control_set) for pool in self.pools}
        for each in self._pooled("calibration").itertuples():
            key = each.analysis, each.control_set
            if each.control_set in passed or (self.only and key not in used):
                continue
            keys = {"analysis": each.analysis, "control_set": each.control_set}
            models = [row for row in self.rows.tuples("calibration", **keys) if row.site != POOLED]
            anchor = f"controls-{len(found) + 1}"
            found[key] = PooledControls(anchor, Bias(self._pooled, **keys), models)
        return found

    @property
    def agreements(self) -> dict[str, int]:
        """For how many answers the sites disagree, cannot be judged, and agree."""
        times = Counter[str](question.agreement.answer for question in self.questions)
        return {answer: times[answer] for answer in ANSWERS if times[answer]}

    def place_of(self, pool: PooledAnswer, site: SiteRow, diagnostic: str) -> str:
        """The figure or table that shows a site's diagnostic, or else its row of diagnostics."""
        row = pool.row
        controls = self.controls.get((row.analysis, row.control_set))
        if diagnostic == "ease" and controls and any(m.site == site.name for m in controls.models):
            return f"{controls.anchor}-sites"
        described = self._described[0].get((row.analysis, row.exposure_id))
        return (described and described.place_of(site.name, diagnostic)) or site.anchor

    def links(
        self, finding: PooledQuestion, sentence: str, *, drawn: bool = True
    ) -> dict[str, str]:
        """For the phrases of an answer's sentence that give a reason, where its evidence is.

        An overview is not `drawn`: it has each site's row, and no figure.
        """
        pools = [pool for pool in finding.pools if f"“{pool.row.analysis}”" in sentence]
        pools = pools if pools and sentence in finding.conclusion.cautions else finding.voting
        first, links = pools[0], {f"“{pool.row.analysis}”": pool.anchor for pool in finding.pools}
        for pool in reversed(pools):
            named = [site for site in pool.sites if site.name in sentence]
            for site in reversed(named or pool.joined):
                unsure = [c for c in site.diagnostics.values() if c.status == Check.INCONCLUSIVE]
                for check in site.unmet or unsure * site.joins:
                    place = self.place_of(pool, site, check.name) if drawn else site.anchor
                    links[DIAGNOSTIC_LABELS[check.name]] = place
        links |= dict.fromkeys(("its diagnostics", "its own checks"), f"{first.anchor}-checks")
        links |= dict.fromkeys((AGREE, "the sites disagree", "at each site first"), first.anchor)
        if drawn and first.without:
            links["the conclusion changes"] = f"{first.anchor}-without"
        if drawn and (controls := self.controls.get((first.row.analysis, first.row.control_set))):
            links["the controls"] = controls.anchor
        return links

    def row_links(self, finding: PooledQuestion, sentence: str) -> dict[str, str]:
        return self.links(finding, sentence, drawn=False)

    @property
    def failures(self) -> list[tuple[str, str]]:
        """The anchor and words of each diagnostic that keeps a site out, or withholds a pool."""
        places: dict[str, str] = {}
        for pool in self.pools:
            for site in pool.sites:
                for check in site.unmet:
                    words = f"{site.name}: {DIAGNOSTIC_LABELS[check.name]}"
                    places.setdefault(words, self.place_of(pool, site, check.name))
            for check in pool.own_checks:
                if check.status == Check.FAIL:
                    places.setdefault(f"The pool: {pool.label(check)}", f"{pool.anchor}-checks")
        return [(anchor, words) for words, anchor in places.items()]

    def record_of(self, site: str) -> tuple[int, dict[str, int]]:
        """How many pools a site joins, and how often each diagnostic keeps it out."""
        own = [each for pool in self.pools for each in pool.sites if each.name == site]
        unmet = Counter(DIAGNOSTIC_LABELS[check.name] for each in own for check in each.unmet)
        return sum(each.joins for each in own), dict(unmet.most_common())

    def forests(self) -> list[Plot]:
        return answers_forests(self.questions)

    def download(self, *, controls: bool) -> pd.DataFrame:
        """The pool's rows, and then the sites'."""
        rows = self.rows("estimate")
        others = rows[(rows.site != POOLED) | rows.true_rr.notna()]
        others = others if controls else others[others.true_rr.isna()]
        every = pd.concat([self._asked[rows.columns], others.assign(cal_q=math.nan)])
        if self.only:
            every = every[every.exposure_id.isin(self.only.exposure_ids)]
        designs = {row.analysis: row.design for row in self.analyses}
        return for_download(
            every.assign(
                measure=every.analysis.map(self._measures), design=every.analysis.map(designs)
            )
        )

    def by_comparison(self) -> Iterator[tuple[QuestionGroup, list[PooledQuestion]]]:
        questions: dict[int, list[PooledQuestion]] = defaultdict(list)
        for question in self.questions:
            questions[question.number].append(question)
        for group in comparisons(self._pooled("estimate")):
            yield group, [each for number in sorted(group.numbers) for each in questions[number]]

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
        plain = (pool.stages.get(Stage.UNCALIBRATED) for pool in self.pools)
        return sorted({PooledAnswer.method(stage) for stage in plain if stage and stage.n_sites})

    @property
    def pool_checks(self) -> list[str]:
        judged = (check for pool in self.pools for check in pool.own_checks if check.threshold > 0)
        return sorted({LABELS[check.name] for check in judged})

    @property
    def under_low_i2(self) -> list[int]:
        """How many questions, before and after calibration."""
        return [sum(pool.i2[stage] < LOW_I2 for _, pool in self.compared) for stage in (0, 1)]

    def i2_plot(self) -> Plot:
        points = (
            (f"Q{q.number} {pool.row.outcome}, {pool.row.analysis}", pool.anchor, *pool.i2)
            for q, pool in self.compared
        )
        return Plot(i2_plot, tuple(points))


def calibration_forest(model: PooledPrediction) -> Plot | None:
    """Of a risk model: observed over expected events at each site."""
    lines = []
    for site in model.sites:
        row, name = site.oe_ratio, site.about.site
        own = RatioInterval(row.estimate, row.lb, row.ub) if row else RatioInterval()
        lines.append(Line(name, (own,), note="no measures", key=name))
    pooled = next(row for row in model.measures if row.metric == "oe_ratio")
    if pooled.n_sites > 1:
        lines.append(
            Line("Pooled", (RatioInterval(pooled.estimate, pooled.lb, pooled.ub),), "pool")
        )
    return Plot(site_forest, tuple(lines), ("",), "observed / expected") if pooled.n_sites else None
