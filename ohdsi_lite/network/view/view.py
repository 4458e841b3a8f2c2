"""A network's results, arranged as its report tells them."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ohdsi_lite.calibration.view.bias import Bias
from ohdsi_lite.core import Status, Verdict
from ohdsi_lite.network.view.plots import LOW_I2, i2_plot
from ohdsi_lite.network.view.pool import Pool
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import counted, percent
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.multiplicity import opened_answers, with_q_values
from ohdsi_lite.results.schema.network import POOLED, Role, Stage
from ohdsi_lite.run.view.asked import about_analyses
from ohdsi_lite.run.view.conclusion import Conclusion, chance_findings, conclude
from ohdsi_lite.run.view.findings import Finding, scopes
from ohdsi_lite.run.view.methods_text import study_methods
from ohdsi_lite.run.view.study import DESIGNS
from ohdsi_lite.study.estimands import is_primary


@dataclass(frozen=True)
class PooledQuestion(Finding):
    """One estimand of a question."""

    pools: list[Pool]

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
    def _without_estimate(pools: list[Pool]) -> Conclusion:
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


def _not_pooled(pool: Pool) -> str:
    only = pool.answer.uncalibrated
    span = f" The uncalibrated 95% interval is {only.span}." if only.known else ""
    state = "not pooled" if pool.row.status == Status.BLINDED else "no estimate"
    return f"{state}. {pool.row.reason}{span}"


def _sites(basis: list[Pool]) -> str:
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
        self.sites = list(rows("study").itertuples())
        self.about = self.sites[0]
        self.analyses = list(rows("analysis", site=self.about.site).itertuples())
        self.unblindings = {s.site: rows("unblinding", site=s.site) for s in self.sites}
        self._protocol = json.loads(self.about.protocol)
        settings = self._protocol["analyses"]
        pooled = Lookup({name: rows(name, site=POOLED) for name in Bias.TABLES})
        asked = with_q_values(pooled("estimate")[pooled("estimate").true_rr.isna()], settings)
        opened = len(opened_answers(asked, settings))
        self.chance_findings = chance_findings(opened)
        self.questions: list[PooledQuestion] = []
        for number, (_, answers) in enumerate(asked.groupby("question_id", sort=False), 1):
            pools = {
                row.analysis: Pool(
                    rows,
                    row,
                    _measure(settings.get(row.analysis)),
                    f"pool-{number}-{place}",
                    primary=is_primary(row.analysis, settings),
                )
                for place, row in enumerate(answers.itertuples(), 1)
            }
            for scope in scopes(number, [pool.row for pool in pools.values()], settings):
                own = [pools[row.analysis] for row in scope.rows]
                self.questions.append(PooledQuestion(scope, [p.answer for p in own], opened, own))
        self.numbers = {question.row.question_id: question.number for question in self.questions}
        self.controls = []
        for each in pooled("calibration").itertuples():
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
            return study_methods(self._protocol, DESIGNS)
        except (AttributeError, LookupError, TypeError, ValueError):
            # An export of HADES, or a bundle with settings that we lack.
            return [f"Analysis “{row.analysis}”. {row.description or ''}" for row in self.analyses]

    @property
    def pooled_by(self) -> list[str]:
        """The methods that the questions were in fact pooled by."""
        pools = (pool for question in self.questions for pool in question.pools)
        plain = (pool.stages.get(Stage.UNCALIBRATED) for pool in pools)
        return sorted({Pool.method(stage) for stage in plain if stage and stage.n_sites})

    @property
    def under_low_i2(self) -> list[int]:
        """How many questions, before and after calibration."""
        return [sum(pool.i2[stage] < LOW_I2 for _, pool in self.compared) for stage in (0, 1)]

    def i2_plot(self) -> Plot:
        points = ((f"Q{q.number} {pool.row.analysis}", *pool.i2) for q, pool in self.compared)
        return Plot(i2_plot, tuple(points))


def _measure(settings: Any) -> str:
    try:
        return DESIGNS[settings["design"]].measure(settings)
    except (KeyError, TypeError):  # a bundle may name a design or model that we lack
        return "ratio"
