"""All other drugs, as terms under an L1 penalty."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import csc_array

from ohdsi_lite.cdm.drug_eras import drug_eras, drugs_left_out
from ohdsi_lite.core import Estimate, Exposure, Integers
from ohdsi_lite.designs.data import StudyData
from ohdsi_lite.designs.sccs.intervals import Intervals
from ohdsi_lite.designs.sccs.settings import SccsSettings
from ohdsi_lite.designs.sccs.windows import Pieces
from ohdsi_lite.digest import seed_from
from ohdsi_lite.stats.events import runs
from ohdsi_lite.stats.factor_poisson import Factor
from ohdsi_lite.stats.penalised import choose_penalty, penalised_likelihood
from ohdsi_lite.stats.profile import maximise
from ohdsi_lite.stats.regression import ConditionalPoisson


class OtherDrugs:
    def __init__(self, data: StudyData, settings: SccsSettings, exposure: Exposure) -> None:
        self.seed = seed_from(data.seed, exposure.target.identity)
        self._eras = data.remember("drug eras", "all", lambda: _everybodys_eras(data))
        inputs = (data.definitions[exposure.target.id], settings.covariates.exclude)
        self._left_out = data.cache.step(
            "drugs left out",
            inputs,
            lambda: {"drugs": pd.DataFrame({"concept_id": drugs_left_out(data.cdm(), *inputs)})},
        )["drugs"].concept_id.to_numpy()

    def taken_in(self, spans: pd.DataFrame) -> tuple[Pieces, Integers]:
        """Each era from its second day, since a drug may be started for the event; and its drug."""
        owner, people = self._eras.person.to_numpy(), np.unique(spans.person)
        low = np.searchsorted(owner, people)
        eras = self._eras.iloc[runs(low, np.searchsorted(owner, people, side="right") - low)[1]]
        eras = eras[~eras.concept_id.isin(self._left_out)]
        pieces = Pieces.of(
            spans, eras.person.to_numpy(), eras.start_day.to_numpy() + 1, eras.end_day.to_numpy()
        )
        return pieces, np.unique(eras.concept_id.to_numpy()[pieces.source], return_inverse=True)[1]


def _everybodys_eras(data: StudyData) -> pd.DataFrame:
    eras = data.cache.step("drug eras", (), lambda: {"eras": drug_eras(data.cdm())})["eras"]
    eras = eras[eras.person_id.isin(data.person_ids)]
    person = np.searchsorted(data.person_ids, eras.person_id)
    return eras.drop(columns="person_id").assign(person=person)


class PenalisedFit:
    """The penalty is chosen by cross-validation over the cases."""

    def __init__(
        self,
        intervals: Intervals,
        factors: Sequence[Factor],
        pieces: Pieces,
        drug: Integers,
        seed: int,
    ) -> None:
        first, after = intervals.rows_of(pieces)
        piece, row = runs(first, after - first)
        shape = (intervals.days.size, drug.max(initial=0) + 1)
        self._drugs = csc_array((np.ones(row.size), (row, drug[piece])), shape=shape)
        self._drugs.data[:] = 1  # eras of one drug may overlap
        self._terms = np.hstack([factor.terms[factor.level] for factor in factors])
        case, events, size = intervals.case, intervals.events, intervals.size
        self._model = ConditionalPoisson(case, events, size)
        self.penalty = choose_penalty(
            lambda rows: ConditionalPoisson(case[rows], events[rows], size[rows]),
            self._terms[:, 0],
            self._terms[:, 1:],
            self._drugs,
            groups=case,
            events=events,
            seed=seed,
        )

    @property
    def uses_drugs(self) -> bool:
        return math.isfinite(self.penalty)

    def estimate(self, term: int, *, with_profile: bool) -> Estimate:
        free = np.delete(self._terms, term, axis=1)
        column = self._terms[:, term].copy()
        return maximise(penalised_likelihood(self._model, column, free, self._drugs, self.penalty))
