"""Pooling the sites' bundles: what each site may add, and the pooled questions and controls."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, get_args

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.error_model import Assessment
from ohdsi_lite.calibration.interaction import interaction_rows, interaction_table, paired
from ohdsi_lite.core import ARM_NAMES, Z_95, Check, Diagnostic, Status, Verdict, for_everyone
from ohdsi_lite.errors import InputError, NotEstimableError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.network.absolute import pooled_absolute_effects
from ohdsi_lite.network.bundles import Bundle
from ohdsi_lite.network.pool_checks import (
    balance_check,
    estimate_checks,
    pooled_balance,
    why_withheld,
)
from ohdsi_lite.network.predictions import pooled_predictions
from ohdsi_lite.network.rules import BALANCE, PoolRule, Rules, study_rules
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.multiplicity import with_q_values
from ohdsi_lite.results.schema import JOINING, POOLED, STUDY_IDS, Role, Stage, metadata
from ohdsi_lite.results.verdict import unsound
from ohdsi_lite.stats import calibration
from ohdsi_lite.stats.meta import Curve, Evidence, Method, Pooled, pool
from ohdsi_lite.store.columns import Discloses
from ohdsi_lite.store.tables import Record, TableBuilder, Tables
from ohdsi_lite.study.subgroups import stored_subgroups

KEY = ["analysis", "question_id"]
Key = tuple[str, str]

_LACKS_POWER = "It may lack power, so it joins a pool and has no estimate of its own."
_WITH_EVERYONE = "It is withheld with the pool of everyone."
_WITHHELD = {"status": Status.BLINDED.value, "verdict": Verdict.SEALED.value}


Members = tuple["Member", ...]

# Leaving a site out means pooling every control again, and one site among many matters little.
MAX_SITES_RECALIBRATED = 10
ASKED = [
    *("analysis", "exposure_id", "question_id", "control_set", "target", "comparator", "nesting"),
    *("outcome", "outcome_concept_id", "true_rr", "believed_effect", "parent_id", "cluster"),
    *(*STUDY_IDS, "question_label", "own_settings", "subgroup"),
]
_FIGURES = ("log_rr", "se_log_rr", "rr", "ci_95_lb", "ci_95_ub", "p")
_COUNTS = [
    f"{arm}_{what}" for arm in ("target", "comparator") for what in ("subjects", "outcomes", "days")
]


def pool_bundles(
    bundles: Sequence[Bundle], method: Method, progress: Progress, rules: Rules | None = None
) -> list[Tables]:
    """The pooled tables, and then each site's. The `rules` are by default the study's."""
    if any(bundle.site.strip().casefold() == POOLED for bundle in bundles):
        raise InputError(f"A site is named {POOLED!r}, as the pool is. Export it by another name.")
    predicted = pooled_predictions(bundles, method)
    if all(bundle.tables["estimate"].empty for bundle in bundles):
        return [predicted, *(bundle.tables for bundle in bundles)]
    rules, settings = rules or study_rules(bundles, method), _calibration_settings(bundles[0])
    members = tuple(Member(bundle, rules) for bundle in bundles)
    every = pd.concat([bundle.tables["estimate"][ASKED] for bundle in bundles], ignore_index=True)
    every["cluster"] = every.groupby(KEY).cluster.transform("first")  # an older bundle has none
    asked = every[~every.believed_effect.eq(True)].drop_duplicates(KEY)
    if not asked.true_rr.isna().any():
        raise InputError("The bundles hold controls alone. `combine` pools a study's questions.")
    # Everyone comes first, since a subgroup is withheld with it.
    asked, withheld = asked.sort_values("subgroup", key=pd.notna, kind="stable"), set[Key]()
    comparisons, tables = asked.groupby(["analysis", "control_set"], sort=False), TableBuilder()
    with progress.stage("Pooling", len(comparisons)) as advance:
        for (analysis, control_set), rows in comparisons:
            comparison = PooledComparison(rows, members, rules[analysis], settings)
            comparison.add_to(tables, withheld, analysis=analysis, control_set=control_set)
            advance(1)
    pooled = tables.build()
    protocol = json.loads(bundles[0].tables["study"].protocol[0])
    if "covariate_balance" in pooled:  # questions on one exposure may have other controls
        keys = ["analysis", "exposure_id", "covariate_id"]
        pooled["covariate_balance"] = pooled["covariate_balance"].drop_duplicates(keys)
    pooled["estimate"] = with_q_values(pooled["estimate"], protocol["analyses"])
    tests = [
        row | {"site": POOLED}
        for sides in paired(asked, stored_subgroups(protocol))
        for row in _interactions(sides, members, rules, settings, withheld)
    ]
    pooled |= interaction_table(tests)
    shown = [member.shown() for member in members]
    return [pooled | predicted | pooled_absolute_effects(shown, pooled, settings[0]), *shown]


def _calibration_settings(bundle: Bundle) -> tuple[calibration.Method, calibration.Form]:
    """The study's. An export of HADES names none."""
    given = json.loads(bundle.tables["study"].protocol[0]).get("calibration", {})
    if isinstance(given, dict):
        method, form = given.get("method", "integrated"), given.get("error_model", "sd")
        if method in get_args(calibration.Method) and form in get_args(calibration.Form):
            return method, form
    raise InputError(f"{bundle.site!r} calibrates in a way that is not known. Upgrade ohdsi-lite.")


class Member:
    def __init__(self, bundle: Bundle, rules: Rules) -> None:
        self.name, self._tables, self._rules = bundle.site, bundle.tables, rules
        self._lookup = Lookup(bundle.tables)
        self._from_hades = bundle.from_hades
        self.rows: dict[Key, Any] = {
            (row.analysis, row.question_id): row for row in self._tables["estimate"].itertuples()
        }
        profiles = self._tables["likelihood_profile"]
        self._points = profiles[["log_rr", "log_likelihood", "slope"]].to_numpy(float)
        self._positions = profiles.groupby(KEY).indices
        self._evidence: dict[Key, Evidence] = {}

    def role(self, question: Key) -> Role:
        """It follows from the diagnostics, and never from the site's estimate."""
        if question not in self.rows:
            return Role.ABSENT
        row = self.rows[question]
        if row.verdict not in (Verdict.OPEN, Verdict.POOL_ONLY) or self._is_unsound(row):
            return Role.OVERRIDDEN if row.overridden is True else Role.FAILS
        if self.evidence(question).informative:
            return Role.JOINS if row.verdict == Verdict.OPEN else Role.PROFILE_ONLY
        unblinded = self._from_hades or self._tables["unblinding"].in_force.eq(True).any()
        return Role.WAITING if row.status == Status.BLINDED and not unblinded else Role.NO_EVENTS

    def offers(self, control: Key) -> bool:
        """A control that the site left out stays out, unless all that it lacks is an estimate."""
        if control not in self.rows:
            return False
        row, evidence = self.rows[control], self.evidence(control)
        if row.used_for_calibration is True:
            return evidence.informative
        return not evidence.estimated and evidence.informative and not self._is_unsound(row)

    def evidence(self, key: Key) -> Evidence:
        if key not in self._evidence:
            row, points = self.rows[key], self._points[self._positions.get(key, [])]
            curve = Curve.through(*points.T)
            if row.verdict == Verdict.POOL_ONLY:
                found = Evidence(curve=curve)
            else:
                # A profile that ends before its peak says less than the estimate does.
                grid = points[:, 0]
                cut_short = curve and (row.log_rr < grid.min() or row.log_rr > grid.max())
                found = Evidence(row.log_rr, row.se_log_rr, None if cut_short else curve)
            normal = self._rules[row.analysis].by_profiles is False
            self._evidence[key] = found.as_normal() if normal else found
        return self._evidence[key]

    def balance(self, analysis: str, exposure_id: str) -> pd.DataFrame:
        return self._lookup("covariate_balance", analysis=analysis, exposure_id=exposure_id)

    def calibrated(self, question: Key) -> Evidence:
        """By the site's own controls. It is not informative if they give no error model."""
        row, plain = self.rows[question], self.evidence(question)
        if not (plain.needs_profile and plain.curve):
            return Evidence(row.cal_log_rr, row.cal_se_log_rr)
        bias = self._biases.get((row.analysis, row.control_set))
        return Evidence(curve=plain.curve.without_bias(*bias)) if bias else Evidence()

    def shown(self) -> Tables:
        """Its tables, without what would give the estimate of a question that lacks power."""
        estimates, profiles = self._tables["estimate"].copy(), self._tables["likelihood_profile"]
        hidden = estimates.verdict == Verdict.POOL_ONLY
        for column in metadata.tables["estimate"].columns:
            if column.info["discloses"] is Discloses.EFFECT:
                estimates[column.name] = estimates[column.name].mask(hidden)
        estimates.loc[hidden, ["status", "reason"]] = [Status.BLINDED.value, _LACKS_POWER]
        estimates.loc[hidden, "overridden"] = False
        blinded = estimates[estimates.status == Status.BLINDED].set_index(KEY).index
        kept = profiles[~profiles.set_index(KEY).index.isin(blinded)]
        return self._tables | {"estimate": estimates, "likelihood_profile": kept}

    def _is_unsound(self, row: Any) -> bool:
        unmet = self._unmet.get((row.analysis, row.question_id), set())
        unmet = unmet | self._unmet.get((row.analysis, row.exposure_id), set())
        # HADES does not evaluate the balance of controls.
        if self._from_hades and (self._rules[row.analysis].trusts_flags or row.true_rr > 0):
            return Check.FAIL in unmet
        return bool(unmet)

    @cached_property
    def _unmet(self) -> dict[Key, set[str]]:
        """Statuses, by question or, for what all outcomes share, by exposure."""
        rows = self._tables["diagnostic"]
        rows, unmet = rows[unsound(rows)], dict[Key, set[str]]()
        for row in rows.itertuples():
            key = row.analysis, row.question_id or row.exposure_id
            unmet.setdefault(key, set()).add(row.status)
        return unmet

    @cached_property
    def _biases(self) -> dict[Key, tuple[float, float, float]]:
        """The mean of the bias, the slope and the SD, by analysis and set of controls.

        The SD is that of the 95% limits for an exact estimate, which allow for few controls.
        """
        if self._from_hades:
            return _fitted_biases(self._tables["estimate"])
        bounds = self._tables["calibration_bound"]
        models = self._tables["calibration"].merge(
            bounds[bounds.se_log_rr == 0], on=["analysis", "control_set"]
        )
        models["sd"] = (models.upper - models.lower) / (2 * Z_95)
        return {
            (row.analysis, row.control_set): (row.mean_intercept, row.mean_slope, row.sd)
            for row in models.itertuples()
            if row.mean_slope > 0 and np.isfinite(row.mean_intercept + row.mean_slope + row.sd)
        }


def _fitted_biases(estimates: pd.DataFrame) -> dict[Key, tuple[float, float, float]]:
    negatives = estimates[estimates.used_for_calibration.eq(True) & (estimates.true_rr == 1)]
    biases = {}
    for key, rows in negatives.groupby(["analysis", "control_set"]):
        try:
            fitted = calibration.fit_calibration(rows.assign(true_log_rr=0.0, family=None))
        except NotEstimableError:
            continue
        [lower], [upper] = fitted.significance_bounds(0.0)
        biases[key] = fitted.null.mean, 1.0, (upper - lower) / (2 * Z_95)
    return biases


class PooledComparison:
    def __init__(
        self,
        asked: pd.DataFrame,
        members: Members,
        rule: PoolRule,
        settings: tuple[calibration.Method, calibration.Form],
    ) -> None:
        """`asked` has the columns of `ASKED`, and a row for each question and control."""
        self._members, self._rule, self._settings = members, rule, settings
        self._asked = asked
        self._questions = asked[asked.true_rr.isna()].to_dict("records")
        self._controls = asked[asked.true_rr.notna()].sort_values("true_rr", kind="stable")
        self._assessments: dict[Members, Assessment] = {}
        self._balances: dict[tuple[str, Members], pd.DataFrame] = {}

    def add_to(self, tables: TableBuilder, withheld: set[Key], **keys: str) -> None:
        """`withheld` gains the questions that fail a check of the pool."""
        roles = [{m: m.role(_key(q)) for m in self._members} for q in self._questions]
        for question, role in zip(self._questions, roles, strict=True):
            ids = {name: question[name] for name in ASKED[:3]}
            places = [{"site": member.name, "role": each.value} for member, each in role.items()]
            tables.add({"pool_member": places}, **ids)
            joined = tuple(member for member in self._members if role[member] in JOINING)
            waiting = tuple(member for member in self._members if role[member] is Role.WAITING)
            checks = self._balance_checks(question, joined or waiting, tables)
            whole = question["analysis"], for_everyone(question["question_id"])
            shown = self._may_show(joined, _key(question)) and whole not in withheld
            if shown and not why_withheld(checks) and self._rule.limits.keys() - {BALANCE}:
                ease = self._assessment(joined).summary().get("ease", math.nan)
                checks += estimate_checks(self._pooled(question, joined)[1], ease, self._rule)
            tables.add({"pool_diagnostic": [c.as_record() for c in checks]}, **ids, site=POOLED)
            if reason := _WITH_EVERYONE if whole in withheld else why_withheld(checks):
                withheld.add(_key(question))
                row = question | _WITHHELD | {"reason": reason}
            elif shown:
                row, stages = self._answer(question, joined, recalibrate=True)
                stages += self._leave_one_out(question, joined)
                tables.add({"pooled_estimate": stages}, **ids, site=POOLED)
            else:
                row = question | _why_not(set(role.values()))
            tables.add({"estimate": [row | {"overridden": False}]}, site=POOLED)
        assessment = self._assessment(self._under_review(roles))
        tables.add(assessment.tables(), site=POOLED, **keys)
        tables.add({"estimate": assessment.controls.sort_index()}, site=POOLED)

    def _balance_checks(
        self, question: Record, members: Members, tables: TableBuilder
    ) -> list[Diagnostic]:
        """The store keeps the pooled balance of each comparison's first question."""
        if len(members) < 2 or pd.notna(question["subgroup"]):
            return []
        ids = {name: question[name] for name in ASKED[:2]}
        if (key := (ids["exposure_id"], members)) not in self._balances:
            self._balances[key] = pooled_balance([member.balance(**ids) for member in members])
            if sum(exposure == key[0] for exposure, _ in self._balances) == 1:
                tables.add({"covariate_balance": self._balances[key]}, **ids, site=POOLED)
        compares_cohorts = pd.notna(question["comparator"])
        return list(balance_check(self._balances[key], self._rule)) if compares_cohorts else []

    def _pool(self, sites: Sequence[Evidence]) -> Pooled:
        rule = self._rule
        return pool(sites, rule.method, rule.prior, by_profiles=bool(rule.by_profiles))

    def over(self, members: Members, others: pd.DataFrame, questions: set[str]) -> pd.DataFrame:
        """These questions and the controls, each pooled over those of the sites that can give it
        in another subgroup too. `others` has that subgroup's rows, under the same index."""
        rows = {}
        for place, asked in self._asked.to_dict("index").items():
            keys = _key(asked), _key(others.loc[place].to_dict())
            if asked["true_rr"] == 1:
                offering = tuple(m for m in members if all(map(m.offers, keys)))
                rows[place] = self._pooled(asked, offering)[0]
            elif for_everyone(asked["question_id"]) in questions:
                shown = all(self._may_show(members, key) for key in keys)
                hidden = asked | {"status": Status.BLINDED.value}
                rows[place] = self._pooled(asked, members)[0] if shown else hidden
        found = pd.DataFrame.from_dict(rows, orient="index", columns=[*ASKED, *_FIGURES, "status"])
        return found.assign(used_for_calibration=True, overridden=False)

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
            stages.append(_stage(Stage.AT_SITES, self._pool(list(calibrated.values()))))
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
        pooled = self._pool([member.evidence(key) for member in members])
        rows = [member.rows[key] for member in members]
        figures = _figures(pooled)
        if pooled.method == "single" and not np.isnan(rows[0].rr):  # its interval may be lopsided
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


def _interactions(
    sides: tuple[pd.DataFrame, pd.DataFrame],
    members: Members,
    rules: Rules,
    settings: tuple[calibration.Method, calibration.Form],
    withheld: set[Key],
) -> Iterator[Record]:
    """Over the sites that join in both subgroups, or the contrast would be one of sites too."""
    own, reference = (each.reset_index(drop=True) for each in sides)
    rule = rules[own.analysis[0]]
    joining: dict[Members, set[str]] = {}
    for place in own.index[own.true_rr.isna()]:
        keys = [_key(each.loc[place].to_dict()) for each in (own, reference)]
        both = tuple(m for m in members if all(m.role(key) in JOINING for key in keys))
        joining.setdefault(both if withheld.isdisjoint(keys) else (), set()).add(
            for_everyone(keys[0][1])
        )
    for both, questions in joining.items():
        first, second = (
            PooledComparison(one, both, rule, settings).over(both, other, questions)
            for one, other in ((own, reference), (reference, own))
        )
        yield from interaction_rows(first, second, settings[0])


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
    for arm in ARM_NAMES:
        # All the days, with only some of the events, would give too low a rate.
        if any((n := getattr(row, f"{arm}_outcomes")) is not pd.NA and n < 0 for row in rows):
            totals[f"{arm}_days"] = None
    return totals
