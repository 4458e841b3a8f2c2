"""Pooling the questions and controls of one analysis and comparison."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.error_model import Assessment
from ohdsi_lite.core import Z_95, Status, Verdict
from ohdsi_lite.network.members import Key, Member
from ohdsi_lite.results.schema.network import JOINING, POOLED, Role, Stage
from ohdsi_lite.stats import calibration
from ohdsi_lite.stats.meta import Method, Pooled, pool
from ohdsi_lite.store.tables import Record, TableBuilder

Members = tuple[Member, ...]

# Leaving a site out means pooling every control again, and one site among many matters little.
MAX_SITES_RECALIBRATED = 10
ASKED = [
    *("analysis", "exposure_id", "question_id", "control_set", "target", "comparator", "nesting"),
    *("outcome", "outcome_concept_id", "true_rr", "believed_effect", "parent_id", "cluster"),
]
_FIGURES = ("log_rr", "se_log_rr", "rr", "ci_95_lb", "ci_95_ub", "p")
_COUNTS = [
    f"{arm}_{what}" for arm in ("target", "comparator") for what in ("subjects", "outcomes", "days")
]


class Comparison:
    def __init__(
        self,
        asked: pd.DataFrame,
        members: Members,
        method: Method,
        settings: tuple[calibration.Method, calibration.Form],
    ) -> None:
        """`asked` has the columns of `ASKED`, and a row for each question and control."""
        self._members, self._method, self._settings = members, method, settings
        self._questions = asked[asked.true_rr.isna()].to_dict("records")
        self._controls = asked[asked.true_rr.notna()].sort_values("true_rr", kind="stable")
        self._assessments: dict[Members, Assessment] = {}

    def add_to(self, tables: TableBuilder, **keys: str) -> None:
        roles = [{m: m.role(_key(q)) for m in self._members} for q in self._questions]
        for question, role in zip(self._questions, roles, strict=True):
            ids = {name: question[name] for name in ASKED[:3]}
            places = [{"site": member.name, "role": each.value} for member, each in role.items()]
            tables.add({"pool_member": places}, **ids)
            joined = tuple(member for member in self._members if role[member] in JOINING)
            if self._may_show(joined, _key(question)):
                row, stages = self._answer(question, joined, recalibrate=True)
                stages += self._leave_one_out(question, joined)
                tables.add({"pooled_estimate": stages}, **ids, site=POOLED)
            else:
                row = question | _why_not(set(role.values()))
            tables.add({"estimate": [row | {"overridden": False}]}, site=POOLED)
        assessment = self._assessment(self._under_review(roles))
        tables.add(assessment.tables(), site=POOLED, **keys)
        tables.add({"estimate": assessment.controls.sort_index()}, site=POOLED)

    def _under_review(self, roles: Sequence[dict[Member, Role]]) -> Members:
        """Whose controls are shown: the sites that join, or else will, or else all."""
        for wanted in (JOINING, (Role.WAITING,)):
            if found := tuple(m for m in self._members if any(r[m] in wanted for r in roles)):
                return found
        return self._members

    def _may_show(self, members: Members, key: Key) -> bool:
        """A pool of one site that lacks power would be that site's own estimate."""
        return len(members) > 1 or any(member.role(key) is Role.JOINS for member in members)

    def _answer(
        self, question: Record, members: Members, *, recalibrate: bool
    ) -> tuple[Record, list[Record]]:
        """A row of `estimate`, and those of `pooled_estimate`."""
        key = _key(question)
        row, pooled = self._pooled(question, members)
        row["verdict"] = Verdict.OPEN.value
        stages = [_stage(Stage.UNCALIBRATED, pooled) | {name: row[name] for name in _FIGURES}]
        calibrated = {m: each for m in members if (each := m.calibrated(key)).informative}
        if self._may_show(tuple(calibrated), key):
            stages.append(_stage(Stage.AT_SITES, pool(list(calibrated.values()), self._method)))
        if recalibrate and pooled.bounded:
            assessment = self._assessment(members)
            [row] = assessment.calibrated(pd.DataFrame([row])).to_dict("records")
            last: Record = {"stage": Stage.AFTER_POOLING.value, "reason": assessment.reason}
            last |= {"method": pooled.method, "n_sites": pooled.n_sites}
            if fitted := assessment.calibration:
                last |= {name: row[f"cal_{name}"] for name in _FIGURES}
                last["n_negative"] = fitted.n_negative
                last["largest_true_rr"] = round(math.exp(fitted.largest_true_log_rr), 9)
            stages.append(last)
        return row, stages

    def _leave_one_out(self, question: Record, members: Members) -> Iterator[Record]:
        recalibrate = len(members) <= MAX_SITES_RECALIBRATED
        for absent in members:
            rest = tuple(member for member in members if member is not absent)
            if self._may_show(rest, _key(question)):
                _, stages = self._answer(question, rest, recalibrate=recalibrate)
                yield from (stage | {"without_site": absent.name} for stage in stages)

    def _pooled(self, asked: Record, members: Members) -> tuple[Record, Pooled]:
        key = _key(asked)
        pooled = pool([member.evidence(key) for member in members], self._method)
        rows = [member.rows[key] for member in members]
        figures = _figures(pooled)
        if pooled.method == "single":  # its own interval may be lopsided
            figures = {name: getattr(rows[0], name) for name in _FIGURES}
        status = Status.ESTIMATED if pooled.bounded else Status.NOT_ESTIMABLE
        counts = _totals(rows) | {"protected": any(row.protected is True for row in rows)}
        return asked | figures | counts | {"status": status.value, "reason": pooled.reason}, pooled

    def _assessment(self, members: Members) -> Assessment:
        if members not in self._assessments:
            rows = pd.DataFrame.from_dict(
                dict(self._pooled_controls(members)),
                orient="index",
                columns=[*ASKED, *_FIGURES, *_COUNTS, "status", "reason", "protected"],
            ).astype(dict.fromkeys(["true_rr", *_FIGURES], float))
            family = rows.parent_id.where(rows.parent_id.notna(), rows.question_id)
            rows = rows.assign(family=family, imputed=False, left_out=None)
            self._assessments[members] = Assessment(rows, *self._settings)
        return self._assessments[members]

    def _pooled_controls(self, members: Members) -> Iterator[tuple[int, Record]]:
        sources: dict[str, Members] = {}
        for place, control in self._controls.to_dict("index").items():
            offering = tuple(member for member in members if member.offers(_key(control)))
            sources[control["question_id"]] = offering
            # Pooled over fewer sites than its parent, it would differ by their bias too. HADES
            # names no parent, and each of its sites numbers its own positive controls.
            if control["true_rr"] == 1 or sources.get(control["parent_id"]) == offering:
                yield place, self._pooled(control, offering)[0]


def _key(row: Record) -> Key:
    return row["analysis"], row["question_id"]


def _why_not(roles: set[Role]) -> Record:
    status, verdict = Status.BLINDED, Verdict.OPEN
    if Role.WAITING in roles:
        reason = "The sites that may join have not been unblinded yet."
    elif Role.PROFILE_ONLY in roles:
        verdict, reason = Verdict.POOL_ONLY, "Only one site may join, and it lacks power."
    elif Role.NO_EVENTS in roles:
        status, reason = Status.NOT_ESTIMABLE, "No site that may join has an informative event."
    else:
        verdict, reason = Verdict.SEALED, "No site passes its diagnostics."
    return {"status": status.value, "verdict": verdict.value, "reason": reason}


def _figures(pooled: Pooled) -> Record:
    """As at a site, the standard error follows from the interval, which calibration then keeps."""
    lower, upper = pooled.interval
    se = math.nan if pooled.reason else (upper - lower) / (2 * Z_95)
    values = pooled.log_rr, se, *_ratios(pooled.log_rr, lower, upper), pooled.p
    return dict(zip(_FIGURES, values, strict=True))


def _stage(stage: Stage, pooled: Pooled) -> Record:
    between = pooled.heterogeneity
    return _figures(pooled) | {
        "stage": stage.value,
        "method": pooled.method,
        "n_sites": pooled.n_sites,
        "tau": math.sqrt(pooled.tau2),
        "q": between.q,
        "i2": between.i2,
        **dict(zip(("i2_lb", "i2_ub"), between.i2_interval, strict=True)),
        **dict(zip(("prediction_lb", "prediction_ub"), _ratios(*pooled.prediction), strict=True)),
        "reason": pooled.reason,
    }


def _ratios(*logs: float) -> list[float]:
    with np.errstate(over="ignore"):
        return np.exp(logs).tolist()


def _totals(rows: Sequence[Any]) -> Record:
    """Near lower limits, since people are rounded down and a masked count adds nothing. The events
    of a site that lacks power would hint at its estimate, so they make the total unknown."""
    hidden = any(row.verdict == Verdict.POOL_ONLY for row in rows)
    totals: Record = dict.fromkeys(_COUNTS)
    for name in _COUNTS:
        counts = [getattr(row, name) for row in rows]
        if not any(count is pd.NA for count in counts) and (not hidden or "subjects" in name):
            totals[name] = sum(max(int(count), 0) for count in counts) or None
    return totals
