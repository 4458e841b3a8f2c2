"""The people under study, from whom matches are drawn."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ohdsi_lite.core import Exposure, Flags, Integers
from ohdsi_lite.designs.common.observed_time import studied_spans
from ohdsi_lite.designs.inputs import Shared, StudyData
from ohdsi_lite.designs.settings import DAYS_A_YEAR, AnalysisSettings
from ohdsi_lite.io.digest import digest
from ohdsi_lite.stats.events import Spans
from ohdsi_lite.stats.risk_set_sampling import RiskSetSampler, seeds_for

_RESTRICTIONS = {"washout_days", "min_age", "max_age", "sex", "study_start", "study_end"}


@dataclass(frozen=True)
class PersonDays:
    """Days under study, each with the bounds of its observation period."""

    person: Integers
    day: Integers
    span: Integers
    # For every span of the pool, the first and the last day of its observation period.
    periods: tuple[Integers, Integers]

    @property
    def observed_from(self) -> Integers:
        return self.periods[0][self.span]

    @property
    def observed_to(self) -> Integers:
        return self.periods[1][self.span]

    def where(self, rows: Flags | Integers) -> "PersonDays":
        return PersonDays(self.person[rows], self.day[rows], self.span[rows], self.periods)


class Pool:
    def __init__(self, data: StudyData, studied: pd.DataFrame, *, by_sex: bool) -> None:
        self._person_ids = data.ids_for_seeds()
        person, start, end = studied[["person", "start_day", "end_day"]].to_numpy(np.int64).T
        self.spans = Spans(person, start, end, data.person_ids.size)
        studied = studied.iloc[self.spans.source]
        self._observed_from = studied.observed_from.to_numpy(np.int64)
        self._observed_to = studied.observed_to.to_numpy(np.int64)
        sex = pd.factorize(studied.gender_concept_id, sort=True, use_na_sentinel=False)[0]
        self._sampler = RiskSetSampler(self.spans, sex * by_sex, studied.birth_day.to_numpy())

    def days_under_study(self, person: Integers, day: Integers) -> PersonDays:
        """Those of the days that meet the analysis's restrictions."""
        span = self.spans.covering(person, day)
        return self._days(span[span >= 0], day[span >= 0])

    def match(
        self, cases: PersonDays, seed: int, *, controls: int, caliper_years: float, barred: Spans
    ) -> tuple[Integers, PersonDays]:
        """The number of each control's case, and the controls."""
        case, span = self._sampler.draw(
            cases.span,
            cases.day,
            seeds_for(seed, self._person_ids[cases.person], cases.day),
            controls=controls,
            caliper_days=int(np.ceil(caliper_years * DAYS_A_YEAR)),
            barred=barred,
        )
        return case, self._days(span, cases.day[case])

    def _days(self, span: Integers, day: Integers) -> PersonDays:
        person = self.spans.person[span]
        return PersonDays(person, day, span, (self._observed_from, self._observed_to))


def shared_pool(settings: AnalysisSettings, exposure: Exposure, *, by_sex: bool) -> Shared[Pool]:
    """One pool serves every exposure and analysis that has the same restrictions."""
    return Shared(
        "nested pool" if exposure.nesting else "pool",
        digest(settings.model_dump(include=_RESTRICTIONS), exposure.nesting, by_sex),
        lambda data: Pool(data, studied_spans(data, settings, exposure), by_sex=by_sex),
    )
