"""A study's looks: each runs it again on the data up to a date, and is then kept for good."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cache

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.core import EstimateKey, Flags, LikelihoodProfile, Question
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.designs.settings import EPOCH
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.results.rows import cluster_of
from ohdsi_lite.results.verdict import Ruling
from ohdsi_lite.run import blinding
from ohdsi_lite.run.blinding import CalibratedSet, Opening
from ohdsi_lite.run.extraction import Extractor
from ohdsi_lite.run.kin import kin_of
from ohdsi_lite.run.runner import threads_for
from ohdsi_lite.store.columns import LOOK
from ohdsi_lite.store.private import PrivateStore
from ohdsi_lite.store.tables import Record, Tables
from ohdsi_lite.study.plan import Plan
from ohdsi_lite.surveillance.reshuffling import alpha_charge, own_share
from ohdsi_lite.surveillance.spending import CaseCounts, bias_of, null_columns, take_look

# An estimate, and the true ratio that it is tested as: 0 if that is unknown.
_Series = tuple[EstimateKey, float]


@dataclass(frozen=True)
class _Seen:
    """What the data up to one date show."""

    sets: list[CalibratedSet]
    rulings: Mapping[EstimateKey, Ruling]
    opened: Collection[EstimateKey]
    profiles: Mapping[EstimateKey, LikelihoodProfile]


class Surveillance:
    """The looks of one protocol. Those in the private store are only ever added to."""

    def __init__(self, plan: Plan, source: Extractor, store: PrivateStore) -> None:
        """A study without [surveillance] has no look due."""
        self._due: list[date] = []
        self.notices: list[str] = []
        if not (settings := plan.study.surveillance):
            return
        self._settings, self._plan, self._source, self._store = settings, plan, source, store
        self._tasks = [task for task in plan.tasks if not task.exposure.subgroup]
        self._questions = {
            EstimateKey(task.analysis, each.id): each
            for task in self._tasks
            for each in task.questions
        }
        self._protocol, every = plan.study.protocol_hash, store.looks()
        kept = every[every.protocol_hash == self._protocol].sort_values("look", kind="stable")
        self._series: dict[_Series, list[Record]] = defaultdict(list)
        for row in kept.drop(columns="protocol_hash").to_dict("records"):
            key = EstimateKey(row["analysis"], row["question_id"])
            self._series[key, 0.0 if math.isnan(row["true_rr"]) else row["true_rr"]].append(row)
        self._kept = {series: len(rows) for series, rows in self._series.items()}

        found = source.cache.step(
            "last day", (), lambda: {"end": source.cdm().fetch("checks/last_day").to_pandas()}
        )
        end = EPOCH + timedelta(int(found["end"].last_day.fillna(0).iloc[0]))
        self._due = [day for day in settings.looks if day <= end]
        self.notices = list(self._notices(kept, others=len(every) > len(kept)))

    def _notices(self, kept: pd.DataFrame, *, others: bool) -> Iterator[str]:
        dates, taken = self._settings.looks, int(kept.look.max()) if len(kept) else 0
        if taken > len(self._due):
            raise InputError(
                f"This folder has a look at {dates[taken - 1]}, and the CDM ends before it. Give "
                "the CDM that is watched here, or a new folder with --out."
            )
        if taken and self._entries(dates[taken - 1]) not in set(kept.entries[kept.look == taken]):
            yield (
                f"The CDM's exposures up to look {taken} have changed since it was taken. Earlier "
                "looks stay as they were. If this is another database, give it a folder of its own."
            )
        if others:
            yield (
                "This folder has looks under another protocol. The present one starts afresh, and "
                "its alpha does not allow for them."
            )
        if len(self._due) < len(dates):
            yield f"The next look needs data up to {dates[len(self._due)]}. Run it again then."

    def _entries(self, day: date) -> int:
        rows, arms = self._source.data.cohorts, {t.exposure.target.id for t in self._tasks}
        return int(
            (rows.cohort_definition_id.isin(arms) & (rows.start_day <= (day - EPOCH).days)).sum()
        )

    def take(
        self,
        rulings: Mapping[EstimateKey, Ruling],
        shown: Collection[EstimateKey],
        opening: Opening,
        threads: int,
    ) -> Tables:
        """Every look that is due. A question of interest is tested only if it is `shown` on all the
        data, and the diagnostics of the look open it too."""
        if not self._due:
            return {}
        progress, open_ = self._source.progress, set(shown)
        open_ |= {key for key, each in self._questions.items() if not each.of_interest}
        with progress.stage("Taking the looks", len(self._due)) as advance:
            for look, day in enumerate(self._due, 1):
                waiting = {
                    key
                    for key, each in self._questions.items()
                    if len(self._series[key, each.true_rr or 0.0]) < look
                }
                about = {"look": look, "date": day.isoformat(), "entries": self._entries(day)}
                for key in waiting - open_:
                    self._add(key, 0.0, about | _untested(rulings[key]))
                if waiting & open_:
                    self._test(
                        self._as_of(day, waiting & open_, opening, threads), waiting & open_, about
                    )
                advance(1)
        rows = [row for series in self._in_order() for row in self._series[series]]
        return {"look": _frame(rows).drop(columns="entries")} if rows else {}

    def keep(self) -> set[EstimateKey]:
        """Records the new looks, and names all that were tested. A question's looks since it was
        last tested have spent nothing, and are taken when it can be."""
        if not self._due:
            return set()
        new, tested = [], set()
        for series in self._in_order():
            rows = self._series[series]
            looks = [row["look"] for row in rows if row["llr"] >= 0]
            new += rows[self._kept.get(series, 0) : max(looks, default=0)]
            tested |= {replace(series[0], look=look) for look in looks}
        self._store.record_looks(_frame(new).assign(protocol_hash=self._protocol))
        return tested

    def _in_order(self) -> list[_Series]:
        place = {key: number for number, key in enumerate(self._questions)}
        known = (series for series in self._series if series[0] in place)
        return sorted(known, key=lambda series: (place[series[0]], series[1]))

    def _as_of(
        self, day: date, wanted: Collection[EstimateKey], opening: Opening, threads: int
    ) -> _Seen:
        plan, whole, tasks = self._plan, self._source, self._tasks
        steps, quiet = whole.cache.within(day), Progress()
        with ExitStack() as held:
            cdm: Callable[[], Cdm] = cache(lambda: held.enter_context(whole.cdm().as_of(day)))
            people = plan.people_needed()

            def build() -> Tables:
                built = build_cohorts(cdm(), plan.definitions, of_people_in=people)
                cdm().release()
                return built

            cohorts, known = steps.step("cohorts", (plan.definitions, people), build), whole.data
            # Events injected anew at each look would not make one growing series.
            controls = known.controls.model_copy(update={"positive_effect_sizes": []})
            data = StudyData.of(
                cohorts, plan.definitions, limits=known.limits, controls=controls, seed=known.seed
            )
            with threads_for(Extractor(data, cdm, steps, quiet, kin_of(tasks)), threads) as runner:
                evaluated = runner.diagnose(tasks, plan.analyses)
                sets = blinding.calibrate(evaluated, plan.study, runner)
                rulings = blinding.rule_on(sets, evaluated, tasks, data)
                opened = blinding.permit(rulings, opening, ()).shown.intersection(wanted)
                effects = blinding.estimate(runner, tasks, blinding.Permitted(opened, set()))
        profiles = dict(_profiles([*evaluated.values(), *effects.values()]))
        return _Seen(sets, rulings, opened, profiles)

    def _test(self, seen: _Seen, waiting: Collection[EstimateKey], about: Record) -> None:
        sizes = [rr for rr in self._plan.study.controls.positive_effect_sizes if rr > 1]
        place = about["look"], len(self._settings.looks)
        for each in seen.sets:
            fitted, controls = each.controls.calibration, each.controls.controls
            used = controls[controls.used_for_calibration.astype(bool)]
            earlier = (self._series[key, 1.0][: place[0] - 1] for key in EstimateKey.of_rows(used))
            charge = alpha_charge(own_share(earlier), place[1], self._settings.alpha)
            ids = [*each.asked.question_id, *each.believed.question_id, *controls.question_id]
            for key in (key for id_ in ids if (key := EstimateKey(each.analysis, id_)) in waiting):
                question, profile = self._questions[key], seen.profiles.get(key)
                if question.of_interest and key not in seen.opened:
                    self._add(key, 0.0, about | _untested(seen.rulings[key]))
                    continue
                rule = self._settings if question.of_interest else self._settings.for_controls()
                bias = bias_of(fitted, _relatives(question, used))
                for true_rr in [1.0, *sizes] if question.true_rr else [0.0]:
                    counts = CaseCounts.of_profile(profile, true_rr or 1.0) if profile else None
                    row = take_look(counts, self._series[key, true_rr], place, rule, bias, charge)
                    self._add(key, true_rr, about | row | null_columns(fitted))

    def _add(self, key: EstimateKey, true_rr: float, row: Record) -> None:
        names = {"analysis": key.analysis, "question_id": key.question_id}
        self._series[key, true_rr].append(row | names | {"true_rr": true_rr or math.nan})


def _untested(ruling: Ruling) -> Record:
    return {"llr": math.nan, "reason": ruling.reason}


def _relatives(question: Question, controls: pd.DataFrame) -> Flags:
    own = controls.question_id == question.id
    cluster = cluster_of(question) if question.true_rr else None
    return np.asarray(own | (controls.cluster == cluster), bool)


def _profiles(found: list[Tables]) -> Iterator[tuple[EstimateKey, LikelihoodProfile]]:
    for rows in (
        tables["likelihood_profile"] for tables in found if "likelihood_profile" in tables
    ):
        points = rows[["log_rr", "log_likelihood", "slope"]].to_numpy(float)
        for key, places in rows.groupby(["analysis", "question_id"]).indices.items():
            yield EstimateKey(*key), LikelihoodProfile(*points[places].T)


def _frame(rows: list[Record]) -> pd.DataFrame:
    flags = dict.fromkeys(["signal", "cal_signal"], "boolean")
    frame = pd.DataFrame(rows, columns=[*LOOK, "entries"]).astype(flags | {"n_negative": "Int64"})
    return frame.assign(reason=frame.reason.astype(object).where(frame.reason.notna(), None))
