"""A study's answers, one for each estimand of each question. Nothing here plots."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from ohdsi_lite.core import Check, Diagnostic, Status, Verdict, for_everyone, subgroup_of
from ohdsi_lite.designs import is_primary, measure_of
from ohdsi_lite.report.blocks import Block, Heading, Note
from ohdsi_lite.report.formats import (
    RatioInterval,
    exposure_of,
    own_settings_of,
    p_value,
    ratio_cells,
)
from ohdsi_lite.report.lookup import SHARED, Lookup
from ohdsi_lite.results.derived import with_derived
from ohdsi_lite.results.multiplicity import Analyses, by_estimand, opened_answers, with_q_values
from ohdsi_lite.run.view.conclusion import (
    Answer,
    Conclusion,
    Interaction,
    about_analyses,
    chance_findings,
    conclude,
    subgroup_remarks,
    why_no_estimate,
)


@dataclass(frozen=True)
class Scope:
    """One estimand of a question."""

    number: int  # of the question
    anchor: str
    label: str  # what sets it apart; empty where it is the question as asked
    description: str
    rows: list[Any]  # of `estimate`
    asked: Any  # a row with every cohort that the question names

    @property
    def title(self) -> str:
        row = self.rows[0]
        return f"{exposure_of(row)}: {row.outcome}" + f" ({self.label})" * bool(self.label)

    @property
    def of_everyone(self) -> bool:
        return not subgroup_of(self.rows[0].question_id)

    @property
    def departures(self) -> list[str]:
        return list(departures(self.rows, self.asked))


def fullest(rows: Sequence[Any]) -> Any:
    """The first of a question's rows, with every cohort that any of them names."""
    named = {
        role: next(filter(None, (getattr(row, role) for row in rows)), None)
        for role in ("comparator", "nesting")
    }
    return rows[0]._replace(**named)


def departures(rows: Sequence[Any], asked: Any) -> Iterator[str]:
    """Cautions about the analyses that ask less than the question does."""
    remarks = {
        "comparator": f"the design does not use {asked.comparator}. It compares being on "
        f"{asked.target} with not being on it, which is a different question.",
        "nesting": f"not restricted to people with {asked.nesting}.",
    }
    for role, remark in remarks.items():
        names = [f"“{row.analysis}”" for row in rows if not getattr(row, role)]
        if names and getattr(asked, role):
            yield about_analyses(names, remark)


def scopes(number: int, rows: Sequence[Any], analyses: Analyses) -> Iterator[Scope]:
    """`rows` are those of one question."""
    groups = by_estimand(rows, analyses)
    estimands = [estimand for estimand, _ in groups]
    for place, (estimand, own) in enumerate(groups, 1):
        anchor = f"verdict-{number}" + f"-{place}" * (place > 1)
        description = estimand.describe(own[0].comparator)
        label = estimand.among(estimands) or own_settings_of(own[0])
        yield Scope(number, anchor, label, description, own, fullest(rows))


def by_question(asked: pd.DataFrame) -> Iterator[tuple[int, list[Any]]]:
    """The rows of each question, and then of each of its subgroups under the same number."""
    questions: dict[str, dict[str, list[Any]]] = {}
    for row in asked.itertuples():
        own = questions.setdefault(for_everyone(row.question_id), {})
        own.setdefault(row.question_id, []).append(row)
    for number, (id_, groups) in enumerate(questions.items(), 1):
        yield from ((number, groups[key]) for key in sorted(groups, key=lambda key: key != id_))


def as_subgroup(answer: Answer, row: Any, rows: Lookup) -> Answer:
    """`row` is the answer's own, of a site or the pool."""
    if not subgroup_of(row.question_id):
        return answer
    keys = {"site": row.site, "analysis": row.analysis}
    interaction = None
    for test in rows.tuples("interaction", **keys, question_id=row.question_id):
        ratio, forced = RatioInterval.of(test, "cal_"), test.overridden is True
        interaction = Interaction(test.reference, ratio, test.cal_q, forced, test.reason)
    implied = row.status == Status.BLINDED and _is_implied(row, rows)
    return replace(answer, in_subgroup=True, interaction=interaction, implied=implied)


def _is_implied(row: Any, rows: Lookup) -> bool:
    """Everyone less the women gives the men, and everyone stands for a large subgroup alone.

    Which other subgroups would tell depends on the data, so any that is open counts. So does
    incidence in any stratum, which has the events by arm and opens with everyone.
    """
    id_ = for_everyone(row.question_id)
    keys = {name: getattr(row, name) for name in ("site", "analysis", "target", "outcome")}
    opened = {
        each.question_id: each
        for each in rows.tuples("estimate", **keys)
        if for_everyone(each.question_id) == id_ and each.status == Status.ESTIMATED
    }
    if id_ not in opened:
        return False
    people = row.target_subjects, opened[id_].target_subjects
    if len(opened) > 1 or any(map(pd.isna, people)) or 2 * people[0] >= people[1]:
        return True
    from ohdsi_lite.incidence.rates import STRATA  # It loads the compiler.

    rates = rows("incidence")
    return bool(rates[STRATA].notna().any(axis=None) or rates.subgroup_id.any())


@dataclass(frozen=True)
class Finding:
    scope: Scope
    answers: list[Answer]
    opened: int

    @cached_property
    def conclusion(self) -> Conclusion:
        found = conclude(self.answers, self.scope.asked.target, self.opened)
        return replace(found, cautions=[*self.scope.departures, *found.cautions])

    @property
    def kind(self) -> str:
        """The headline without its own names and figures, to count and filter by."""
        headline = self.conclusion.headline
        general = headline.replace(f" with {self.scope.asked.target}", " with the target", 1)
        return re.sub(r", at (least|most) \S+ times as high", "", general)


class Findings:
    """Of one site."""

    def __init__(self, rows: Lookup) -> None:
        self._rows = rows
        self._analyses = json.loads(rows("study").protocol.iloc[0])["analyses"]
        self._overridden = any(u.override and u.in_force for u in rows("unblinding").itertuples())
        estimates = with_derived(rows("estimate"), self._analyses)
        # A masked page has other p-values than the store, and an older store has no q-values.
        self.asked = with_q_values(estimates[estimates.verdict.notna()], self._analyses)
        self.opened = len(opened_answers(self.asked, self._analyses))
        self.findings = [
            Finding(scope, [*map(self._answer, scope.rows)], self.opened)
            for number, own in by_question(self.asked)
            for scope in scopes(number, own, self._analyses)
        ]

    def _answer(self, row: Any) -> Answer:
        rows, name = self._rows, row.analysis
        model = rows.tuples("calibration", analysis=name, control_set=row.control_set)[0]
        earlier = rows.tuples("recomputed", analysis=name, question_id=row.question_id)
        shared, own = (checks(rows, row, id_) for id_ in (SHARED, row.question_id))
        answer = Answer(
            analysis=name,
            measure=measure_of(name, self._analyses),
            status=Status(row.status),
            verdict=Verdict(row.verdict),
            overridden=bool(row.overridden),
            reason=row.reason,
            uncalibrated=RatioInterval.of(row),
            calibrated=RatioInterval.of(row, "cal_"),
            diagnostics=[*shared, *own],
            shared=[*shared, *(each for each in own if each.name == "ease")],
            largest_control=1.0 if model.reason else float(model.largest_true_rr),
            no_calibration=model.reason,
            primary=is_primary(name, self._analyses),
            protected=row.protected is True,
            q=row.cal_q,
            lapsed=bool(row.overridden) and not self._overridden,
            earlier=next(
                ((RatioInterval.of(r), RatioInterval.of(r, "cal_")) for r in earlier), None
            ),
        )
        return as_subgroup(answer, row, rows)


def findings_blocks(findings: Sequence[Finding], *, in_full: bool = False) -> Iterator[Block]:
    """`in_full` gives the report's reasoning and cautions, in place of a remark on each row."""
    for each in findings:
        conclusion, answers = each.conclusion, each.answers
        q = f" (q {p_value(conclusion.q)})" if each.opened > 1 and pd.notna(conclusion.q) else ""
        yield Heading(each.scope.title)
        yield f"{conclusion.headline}{q}."
        if in_full:
            yield conclusion.text
        elif unsure := ", ".join(conclusion.inconclusive):
            yield f"Inconclusive checks{conclusion.unsure_at} (too few data to judge): {unsure}."
        names = [answer.analysis + " (primary)" * answer.primary for answer in answers]
        remarks = [answer.state if in_full else answer.remark for answer in answers]
        ratios = [(answer.uncalibrated, answer.calibrated) for answer in answers]
        table = _table(names, ratios, remarks)
        yield table if any(answer.estimated for answer in answers) else table[["analysis", ""]]
        yield from conclusion.cautions if in_full else subgroup_remarks(answers)
    if findings and (chance := chance_findings(findings[0].opened)):
        yield Note(chance)


def control_blocks(estimates: pd.DataFrame) -> Iterator[Block]:
    for _, own in estimates[estimates.verdict.isna()].groupby("question_id", sort=False):
        rows = list(own.itertuples())
        row = fullest(rows)
        truth = "a believed effect" if pd.isna(row.true_rr) else f"true ratio {row.true_rr:g}"
        among = f"subgroup {row.subgroup}, " if row.subgroup else ""
        yield Heading(f"{exposure_of(row)}: {row.outcome} ({among}control, {truth})")
        ratios = [(RatioInterval.of(each), RatioInterval.of(each, "cal_")) for each in rows]
        yield _table([*own.analysis], ratios, [why_no_estimate(r.status, r.reason) for r in rows])


def _table(
    analyses: list[str], ratios: list[tuple[RatioInterval, RatioInterval]], remarks: list[str]
) -> pd.DataFrame:
    lines = zip(analyses, ratios, remarks, strict=True)
    return pd.DataFrame(
        [[name, *ratio_cells(*both).values(), remark] for name, both, remark in lines],
        columns=["analysis", "ratio (95% CI)", "p", "calibrated (95% CI)", "p", ""],
    )


def answer_record(finding: Finding) -> dict[str, Any]:
    """For JSON and DataFrames."""
    row, conclusion = finding.scope.rows[0], finding.conclusion
    return {role: getattr(row, role) for role in ("target", "comparator", "nesting", "outcome")} | {
        "subgroup": row.subgroup,
        "estimand": finding.scope.description,
        "answer": conclusion.headline,
        "inconclusive": list(conclusion.inconclusive),
        "rests_on": [answer.analysis for answer in conclusion.basis],
        "cal_q": conclusion.q,
    }


def checks(rows: Lookup, row: Any, question_id: str) -> list[Diagnostic]:
    """Those of the analysis and exposure of a row of `estimate`."""
    keys = {"analysis": row.analysis, "exposure_id": row.exposure_id, "question_id": question_id}
    return [
        Diagnostic(each.name, each.value, each.threshold, Check(each.status), each.detail)
        for each in rows.tuples("diagnostic", **keys)
    ]
