"""One analysis of a target against a comparator, and its sample for each outcome."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.controls.positive import Form, RiskWindows, TimeAtRisk
from ohdsi_lite.core import Diagnostic, Exposure, Flags, Integers, remembered
from ohdsi_lite.designs.cohort_method.balance import (
    CovariateBalance,
    balance_diagnostic,
    generalizability_diagnostic,
    listed_covariates,
    unused_balance,
)
from ohdsi_lite.designs.cohort_method.follow_up import FollowedArms, blind_follow_up
from ohdsi_lite.designs.cohort_method.population import (
    Population,
    build_population,
    comparison_seed,
    head_count,
)
from ohdsi_lite.designs.cohort_method.propensity import (
    Adjusted,
    Adjuster,
    Overlap,
    fit_propensity,
    miscalibration,
    supplied_propensity,
)
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings, PropensitySettings
from ohdsi_lite.designs.cohort_method.table_one import table_one
from ohdsi_lite.designs.contract import DiagnosticResults, Effect, power_diagnostic
from ohdsi_lite.designs.inputs import Baseline, Needs, Shared, StudyData, Value, extracted
from ohdsi_lite.io.digest import digest
from ohdsi_lite.stats.events import Events, Windows, numbered
from ohdsi_lite.stats.intervals import quantiles
from ohdsi_lite.stats.outcome_model import Outcomes, estimate_ratio, hazard_ratio_drift
from ohdsi_lite.stats.reweighting import Reweighting, RowLists
from ohdsi_lite.stats.survival import risk_difference
from ohdsi_lite.store.tables import ArrayRows, Record, Rows, Tables

CURVE_POINTS = 60  # or near it
NO_PRIOR = "No prior outcome"
NO_PRIOR_AT_ENTRY = "No outcome by the first day of exposure (later ones are hidden while blinded)"


@dataclass(frozen=True)
class Selection:
    """The population's way to the rows that are compared for one outcome."""

    outcome_free: Flags
    eligible: Integers
    # The rows left by each use of the propensity score that drops some.
    steps: Mapping[str, Integers]
    adjusted: Adjusted
    not_estimable: str | None
    balance: Callable[[str], Diagnostic]
    subjects: Record
    # Of each row that is compared: its person, and its days at risk.
    person: Integers
    days: Integers
    # Those days, summed over the comparator and over the target.
    arm_days: Integers
    # For each row of the population, its place among those, or NONE.
    place: Integers
    time_at_risk: Callable[[], TimeAtRisk]


class OutcomeSample:
    def __init__(self, analysis: "Comparison", selection: Selection, outcome: Events) -> None:
        self.analysis, self.selection, self._outcome = analysis, selection, outcome
        settings, adjusted = analysis.settings, selection.adjusted
        model = settings.outcome_model
        family = "cox" if model == "fine_gray" else model
        held = analysis.windows.holding(outcome).renumbered(selection.place)
        self._held = held = (
            held if family == "poisson" else held._replace(events=np.minimum(held.events, 1))
        )
        self.found = found = held.among(selection.days)
        matched_sets = adjusted.sets if settings.adjustment.method == "match" else None
        self.outcomes = Outcomes(
            family,
            adjusted.treated,
            events=found.count,
            days=found.survival_days if family == "cox" else selection.days,
            cluster=selection.person if matched_sets is None else matched_sets,
            strata=adjusted.strata,
            weights=adjusted.weights,
        )
        if model == "fine_gray":
            self.outcomes = self.outcomes.with_deaths(self.followed.died)

    @remembered
    def followed(self) -> FollowedArms:
        return FollowedArms(self.analysis.population, self.selection.adjusted, self.found)

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        analysis, shown, prior = self.analysis, self.selection, NO_PRIOR
        if detailed and analysis.prior_follows_entry:
            shown, prior = analysis.select_at_entry(self._outcome), NO_PRIOR_AT_ENTRY
        mdrr, events = self.outcomes.power().detectable_ratio(), self.outcomes.informative_events()
        power = power_diagnostic(mdrr, sum(events), analysis.limits)
        whose = analysis.settings.balance.outcomes
        judged = whose == "all" or (whose == "of_interest" and detailed)
        judged &= not analysis.data.diagnosed
        return DiagnosticResults(
            diagnostics=[self.selection.balance("balance"), power] if judged else [power],
            counts=shown.subjects,
            tables={"attrition": self._attrition(shown, prior)} if detailed else {},
            not_estimable=self.selection.not_estimable,
        )

    def estimate(self, *, detailed: bool) -> Effect:
        analysis, outcomes, covariates = self.analysis, self.outcomes, None
        if analysis.settings.outcome_covariates:
            covariates = extracted(analysis.data.baseline).by_row[self.selection.adjusted.rows]
        counts, held, full = {}, self._held, self.selection.days
        arm, days = outcomes.treated[held.window], self.selection.arm_days
        days = days - np.bincount(arm, full[held.window] - outcomes.days[held.window], 2)
        for measure, sums in (("outcomes", np.bincount(arm, held.events, 2)), ("days", days)):
            counts[f"target_{measure}"], counts[f"comparator_{measure}"] = map(int, sums[::-1])
        counts["target_informative"], counts["comparator_informative"] = (
            outcomes.informative_events()
        )
        adjustment = analysis.settings.adjustment
        robust = adjustment.method != "weight" or adjustment.robust
        estimate = estimate_ratio(outcomes, covariates, analysis.seed, robust=robust)
        tables: dict[str, Rows] = self._over_time() if detailed and analysis.has_curves else {}
        if detailed and analysis.prior_follows_entry:
            tables["attrition"] = self._attrition(self.selection, NO_PRIOR)
        return Effect(estimate, self.selection.subjects | counts, tables, self._absolute_effects)

    def _absolute_effects(self) -> Rows:
        return self.followed.absolute_effects(self.analysis.settings.risk_horizons)

    def _attrition(self, selection: Selection, prior: str) -> list[Record]:
        people, settings = self.analysis.population, self.analysis.settings
        left: dict[str, Flags | Integers] = {}
        if settings.remove_prior_outcomes:
            left[prior] = selection.outcome_free & people.studied
        days = settings.time_at_risk.min_days
        left[f"At least {days:,} day{'s' * (days != 1)} at risk"] = selection.eligible
        left.update(selection.steps)
        steps = [*people.attrition, *(people.head_count(*step) for step in left.items())]
        return [step | {"step": number} for number, step in enumerate(steps, 1)]

    def _over_time(self) -> dict[str, Rows]:
        """Curves are on a grid of days, so that no step marks the day of one person's event."""
        followed, settings = self.followed, self.analysis.settings
        tables: dict[str, Rows] = {"outcome_follow_up": followed.endings()}
        if not (arms := followed.arms):
            return tables
        [last] = quantiles(followed.days[followed.comparable], np.array([0.9]))
        days = curve_days(int(last))
        curves = [
            arm.curve_columns(days) | {"arm": np.full(days.size, name, object)}
            for name, arm in arms.items()
        ]
        tables["kaplan_meier"] = ArrayRows(
            {column: np.concatenate([curve[column] for curve in curves]) for column in curves[0]}
        )
        target, comparator = arms.values()
        tables["risk_difference"] = [
            {"day": day}
            | {
                f"{'death_' * of_death}{key}": value
                for of_death in (False, True)
                for key, value in risk_difference(
                    target, comparator, day, of_death=of_death
                ).items()
            }
            for day in sorted(set(settings.risk_horizons))
        ]
        if settings.outcome_model == "cox" and (drift := hazard_ratio_drift(self.outcomes)):
            tables["proportional_hazards"] = [asdict(drift)]
        return tables


def curve_days(last: int) -> Integers:
    """At a round step, so that a plot's ticks have their numbers at risk, and ending on `last`."""
    steps = np.outer(10 ** np.arange(4), [1, 2, 5]).ravel()
    step = steps[np.abs(np.log(steps * CURVE_POINTS / max(last, 1))).argmin()]
    return np.unique(np.r_[np.arange(0, last, step), last])


_INJECTED_FORMS: dict[str, Form] = {
    "cox": "survival",
    "fine_gray": "survival",
    "poisson": "count",
    "logistic": "odds",
}


def _population(settings: CohortMethodSettings, exposure: Exposure) -> Shared[Population]:
    build = partial(build_population, settings=settings, exposure=exposure)
    return Shared("populations", digest(settings.shared_population, exposure), build)


def scored_rows(people: Population, settings: CohortMethodSettings) -> Integers:
    """The rows that the propensity model is fitted to."""
    return np.flatnonzero(people.at_risk(settings) | (settings.propensity.fit_on == "entries"))


def _risk_windows(
    people: Population, rows: Integers, settings: CohortMethodSettings
) -> RiskWindows:
    start, form = people.risk_start, _INJECTED_FORMS[settings.outcome_model]
    prior_from = people.time_before(settings)[1] if settings.remove_prior_outcomes else start
    person, day, end = people.person[rows], people.index_day[rows], people.risk_end[rows]
    return RiskWindows(person, day, start[rows], end, prior_from[rows], form)


def _propensity(
    treated: Flags, rows: Integers, seed: int, settings: PropensitySettings
) -> Shared[Tables]:
    def fit(data: StudyData) -> Tables:
        if settings.column:
            score = extracted(data.supplied)[settings.column].to_numpy()
            return supplied_propensity(score[rows], treated[rows])
        baseline = extracted(data.baseline)
        if not np.array_equal(rows, baseline.modelled):
            baseline = Baseline(baseline.covariates, rows)
        return fit_propensity(baseline, treated[rows], seed, settings)

    fitting = settings.model_dump(exclude={"fit_on"})
    return Shared("propensity models", digest(treated[rows], rows, seed, fitting), fit)


class Comparison:
    has_curves = True

    def __init__(self, data: StudyData, settings: CohortMethodSettings, exposure: Exposure) -> None:
        self.data, self.settings, self.limits = data, settings, data.limits
        self.seed = comparison_seed(data, exposure)
        self.population = people = _population(settings, exposure).value(data)
        self.at_risk = people.at_risk(settings)
        self.modelled = np.flatnonzero(self.at_risk)
        self.windows = Windows(people.person, people.risk_start, people.risk_end)
        self._before = people.time_before(settings)
        # Under a lag, or with repeated entries, a prior outcome can be an effect of the exposure.
        self.prior_follows_entry = settings.remove_prior_outcomes and bool(
            (self._before[2] > people.first_index_day)[people.studied].any()
        )
        self._scored = scored_rows(people, settings)
        self._exact: list[int] = getattr(settings.adjustment, "exact", [])
        self.propensity, self.no_propensity = self._fit(self._scored)
        groups = self._exact_groups() if self._exact and self._scored.size else None
        self._adjuster = self._adjuster_of(self._scored, self.propensity, groups)
        self.score = self._adjuster.score
        # A positive control has its parent's people, and so its matched sets and balance.
        self._select = lru_cache(maxsize=8)(self._select_without)
        self._judged = lru_cache(self._covariates_judged)

    @classmethod
    def needs(cls, data: StudyData, settings: CohortMethodSettings, exposure: Exposure) -> Needs:
        population = _population(settings, exposure)
        people = population.value(data)
        modelled, scored = np.flatnonzero(people.at_risk(settings)), scored_rows(people, settings)
        model = _propensity(
            people.treated, scored, comparison_seed(data, exposure), settings.propensity
        )
        return Needs(
            people.person,
            people.index_day,
            modelled,
            covariates=scored.size > 0,
            unused_values=scored.size > 0 and settings.balance.unused_values,
            supplied=settings.supplied_columns,
            covariates_for_effects=settings.outcome_covariates
            or settings.propensity.fit_on == "each_outcome"
            or bool(getattr(settings.adjustment, "exact", None)),
            windows=_risk_windows(people, modelled, settings),
            propensity=None if _empty_arm(people.treated[scored]) else model,
            undated=lambda origin: {population.key: people.counted_from(origin)},
            known={population.key: people},
        )

    def _fit(self, rows: Integers) -> tuple[Tables | None, str | None]:
        """The propensity model of these rows, or why there is none."""
        treated = self.population.treated
        if empty := _empty_arm(treated[rows]):
            return None, empty
        fitted = _propensity(treated, rows, self.seed, self.settings.propensity).value(self.data)
        return (
            (None, str(fitted["refused"].reason.item())) if "refused" in fitted else (fitted, None)
        )

    def _adjuster_of(
        self, rows: Integers, fitted: Tables | None, groups: Integers | None
    ) -> Adjuster:
        treated = self.population.treated
        score = np.full(treated.size, np.nan)
        if fitted:
            score[rows] = fitted["rows"].score
        share = np.count_nonzero(treated[rows]) / max(rows.size, 1)
        column = self.settings.own_weights
        weights = extracted(self.data.supplied)[column].to_numpy() if column else None
        return Adjuster(self.settings, treated, score, share, groups, weights)

    def _refitted(self, rows: Integers) -> tuple[Adjuster, str | None]:
        fitted, refusal = self._fit(rows)
        return self._adjuster_of(rows, fitted, self._adjuster.groups), refusal

    def _exact_groups(self) -> Integers:
        values = extracted(self.data.baseline).covariates.narrowed((), self._exact).matrix.toarray()
        groups = np.zeros(len(values), np.int64)
        for column in values.T:
            codes, levels = pd.factorize(column)
            groups = pd.factorize(groups * len(levels) + codes)[0]
        return groups

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        limits, shared = self.limits, self.select(np.ones_like(self.at_risk))
        tables: dict[str, Rows] = {"notice": [{"message": m} for m in self._notices(shared)]}
        if self.propensity is None:
            why = str(self.no_propensity)
            equipoise = Diagnostic.not_evaluated("equipoise", limits.min_equipoise, why)
        else:
            overlap = Overlap(self.score[self._scored], self.population.treated[self._scored])
            equipoise = overlap.diagnostic(limits)
            tables["propensity_summary"] = self.propensity["summary"].assign(**overlap.summary())
            if detailed:
                tables["propensity_model"] = self.propensity["model"]
                tables["preference_score"] = overlap.densities()
                tables["propensity_score"] = self._scores(shared.adjusted)
        diagnostics, limit = (
            [equipoise, shared.balance("shared_balance")],
            limits.max_generalizability_sdm,
        )
        if detailed and self.data.baseline and not _empty_arm(self.population.treated):
            analysed = None if shared.not_estimable else shared.adjusted
            describe = partial(table_one, self.data, self.population, analysed)
            tables["table_one"] = (
                self._once("table", analysed, describe) if analysed else describe()
            )
        most_changed = None
        if shared.not_estimable is None and (detailed or limit):
            compared = self._covariate_balance(shared.adjusted)
            of_target = self.settings.speaks_for_target
            changes = partial(compared.generalizability, of_target=of_target)
            most_changed = self._once(f"changes {of_target}", shared.adjusted, changes)
            if detailed:
                person, judged = self.population.person, self._judged("shared_balance")
                listing = partial(compared.balance_table, person, judged)
                tables["covariate_balance"] = self._once("listing", shared.adjusted, listing)
                tables["arm_size"] = [compared.arm_sizes(person, self.modelled)]
                tables["generalizability"] = most_changed
                tables["follow_up"] = blind_follow_up(self.population, shared.adjusted)
                tables["weight_summary"] = _weight_summary(shared.adjusted)
        if self.data.unused_values and shared.not_estimable is None:
            values = replace(
                self._covariate_balance(shared.adjusted), covariates=self.data.unused_values
            )
            verdict, tables["value_balance"] = unused_balance(
                values, self.population.person, limits
            )
            diagnostics.append(verdict)
        if limit:
            diagnostics.append(generalizability_diagnostic(most_changed, limit))
        return DiagnosticResults(diagnostics, tables=tables)

    def sample(self, outcome: Events) -> OutcomeSample:
        return OutcomeSample(self, self._selection_for(outcome), outcome)

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        return self._selection_for(outcome).time_at_risk()

    def _selection_for(self, outcome: Events) -> Selection:
        if not self.settings.remove_prior_outcomes:
            return self._select(b"")
        return self._select(self._time_before.holding(outcome).window.tobytes())

    def select_at_entry(self, outcome: Events) -> Selection:
        """Who would be compared if no event after a person's first day 0 had been seen."""
        person, first, last = self._before
        last = np.minimum(last, self.population.first_index_day)
        return self.select(outcome.within(person, first, last).count == 0)

    def select(self, outcome_free: Flags) -> Selection:
        return self._select(np.flatnonzero(~outcome_free).astype(np.int64).tobytes())

    @remembered
    def _time_before(self) -> Windows:
        return Windows(*self._before)

    @remembered
    def _modelled_windows(self) -> tuple[tuple[Integers, Integers, Integers], Windows]:
        people, rows = self.population, self.modelled
        spans = people.person[rows], people.risk_start[rows], people.risk_end[rows]
        return spans, Windows(*spans)

    def _select_without(self, removed: bytes) -> Selection:
        """As in HADES, people are trimmed, and matched or stratified, again for each outcome."""
        outcome_free, treated = np.ones_like(self.at_risk), self.population.treated
        outcome_free[np.frombuffer(removed, np.int64)] = False
        eligible: Integers = np.flatnonzero(outcome_free & self.at_risk)
        rows = eligible
        steps: dict[str, Integers] = {}
        not_estimable = _empty_arm(treated[rows])
        if not_estimable and not _empty_arm(treated[outcome_free & self.population.studied]):
            not_estimable += (
                " They have too few days at risk. If eras last a day, end time_at_risk after a "
                "fixed number of days."
            )
        adjuster = self._adjuster
        if self.settings.uses_score and not not_estimable:
            not_estimable = self.no_propensity
            if self.settings.propensity.fit_on == "each_outcome" and rows.size < self._scored.size:
                adjuster, not_estimable = self._refitted(rows)
        if self.settings.trimming and not not_estimable:
            rows = steps["After trimming"] = adjuster.trim(rows)
            not_estimable = _empty_arm(treated[rows])
        ranked = not removed or self.settings.outcome_covariates
        adjusted = (
            Adjusted(rows, treated[rows]) if not_estimable else adjuster.adjust(rows, ranked=ranked)
        )
        if self.settings.adjustment.method == "match" and not not_estimable:
            steps["Matched"] = adjusted.rows
            not_estimable = None if adjusted.rows.size else "Nobody has a match within the caliper."
        elif self.settings.own_weights and not not_estimable:
            steps["With a weight above 0"] = adjusted.rows
            not_estimable = _empty_arm(adjusted.treated)

        @lru_cache
        def judge_balance(name: str) -> Diagnostic:
            if not_estimable:
                return Diagnostic.not_evaluated(name, self.limits.max_sdm, not_estimable)
            return self._once(name, adjusted, partial(self._balance_diagnostic, name, adjusted))

        @lru_cache
        def time_at_risk() -> TimeAtRisk:
            spans, windows = self._modelled_windows
            compared = np.zeros_like(treated)
            compared[adjusted.rows] = adjusted.treated
            included = outcome_free[self.at_risk] & (windows.days > 0)
            form = _INJECTED_FORMS[self.settings.outcome_model]
            return TimeAtRisk(*spans, included, compared[self.at_risk], form, windows)

        person, days = self.population.person[adjusted.rows], self.windows.days[adjusted.rows]
        on_target = days @ adjusted.treated
        left = head_count("", person, adjusted.treated)
        return Selection(
            outcome_free,
            eligible,
            steps,
            adjusted,
            not_estimable,
            balance=judge_balance,
            subjects={key: left[key] for key in ("target_subjects", "comparator_subjects")},
            person=person,
            days=days,
            arm_days=np.array([days.sum() - on_target, on_target]),
            place=numbered(adjusted.rows, treated.size),
            time_at_risk=time_at_risk,
        )

    def _once(self, name: str, adjusted: Adjusted, compute: Callable[[], Value]) -> Value:
        """Analyses that differ in time at risk or outcome model often compare the same rows."""
        sets = None if adjusted.sets is None else adjusted.sets.astype(np.int32)
        key = digest(name, self._setting, adjusted.rows.astype(np.int32), sets, adjusted.weights)
        return extracted(self.data.baseline).once(key, compute)

    @remembered
    def _setting(self) -> str:
        """What else decides balance, down to its rounding."""
        people, usual = self.population, self.select(np.ones_like(self.at_risk)).adjusted
        return digest(
            people.person, people.treated, people.age, usual, self.settings.balance, self.limits
        )

    def _balance_diagnostic(self, name: str, adjusted: Adjusted) -> Diagnostic:
        covariates = self._judged(name)
        compared = CovariateBalance(covariates, self.population.treated, adjusted)
        near = self._reweighting if name == "balance" else None
        after = near.balance(compared.weights(), covariates.missing) if near else compared.balance()
        return balance_diagnostic(name, after, covariates.names, self.limits)

    @remembered
    def _reweighting(self) -> Reweighting | None:
        """From those who are compared if no outcome removes anyone."""
        shared, judged = self.select(np.ones_like(self.at_risk)), self._judged("balance")
        if shared.not_estimable:
            return None
        usual = CovariateBalance(judged, self.population.treated, shared.adjusted).weights()
        baseline = extracted(self.data.baseline)
        rows = baseline.row_lists if judged is baseline.covariates else RowLists(judged.matrix)
        return Reweighting(rows, self.population.treated, usual)

    def _covariates_judged(self, diagnostic: str) -> Covariates:
        lists = self.settings.balance
        listed = lists.per_outcome if diagnostic == "balance" else lists.overall
        return listed_covariates(extracted(self.data.baseline).covariates, listed)

    def _covariate_balance(self, adjusted: Adjusted) -> CovariateBalance:
        covariates = extracted(self.data.baseline).covariates
        return CovariateBalance(covariates, self.population.treated, adjusted)

    def _scores(self, adjusted: Adjusted) -> pd.DataFrame:
        people = self.population
        table = pd.DataFrame(
            {
                "subject_id": self.data.person_ids[people.person],
                "index_date": people.index_day.astype("datetime64[D]"),
                "treated": people.treated,
                "score": self.score,
            }
        )
        if adjusted.sets is not None:
            table["stratum"] = pd.Series(adjusted.sets, index=adjusted.rows)
        return table[self.at_risk]

    def _notices(self, shared: Selection) -> list[str]:
        adjustment, sets = self.settings.adjustment, shared.adjusted.sets
        notices = [problem] if (problem := shared.not_estimable or self.no_propensity) else []
        if adjustment.method == "stratify" and sets is not None and not self._exact:
            found = np.unique(sets).size
            if found < adjustment.strata:
                notices.append(f"Tied scores leave {found} of the {adjustment.strata} strata.")
        if self.settings.propensity.column and self.propensity:
            rows = self._scored
            notices += miscalibration(self.score[rows], self.population.treated[rows])
        if self._exact and self.modelled.size:
            known = extracted(self.data.baseline).covariates.reference.covariate_id
            if absent := sorted(set(self._exact).difference(known)):
                ids = ", ".join(map(str, absent))
                notices.append(f"Nobody has these covariates of exact, or none was built: {ids}.")
        return notices


def _weight_summary(adjusted: Adjusted) -> Rows:
    if adjusted.weights is None:
        return []
    sizes = adjusted.effective_sizes()
    shares = np.divide(sizes, [adjusted.treated.sum(), (~adjusted.treated).sum()]).round(9)
    return [{"target_effective_share": shares[0], "comparator_effective_share": shares[1]}]


def _empty_arm(treated: Flags) -> str | None:
    arms = [arm for arm, rows in (("target", treated), ("comparator", ~treated)) if not rows.any()]
    return f"Nobody is left in the {' or the '.join(arms)}; see the attrition." if arms else None
