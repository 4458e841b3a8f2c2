"""All other drugs, as terms under an L1 penalty."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import csc_array, hstack

from ohdsi_lite.core import Exposure, Floats, Integers
from ohdsi_lite.designs.inputs import StudyData, extracted
from ohdsi_lite.designs.sccs.intervals import Intervals, Pieces
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.stats.conditional_lasso import SparseTerms
from ohdsi_lite.stats.events import runs
from ohdsi_lite.stats.factor_poisson import Factor, FactorFit, FactorPoisson

# A factor has a level for each combination of its drugs, so it takes only a few.
_DRUGS_A_FACTOR = 8


@dataclass(frozen=True)
class ChosenDrugs:
    eras: list[Pieces]
    # For each drug, the penalty with the sign of its coefficient.
    charges: Floats

    def factors(self, rows: Intervals) -> list[Factor]:
        groups = [slice(n, n + _DRUGS_A_FACTOR) for n in range(0, len(self.eras), _DRUGS_A_FACTOR)]
        return [replace(rows.window_factor(self.eras[g]), charge=self.charges[g]) for g in groups]


class OtherDrugs:
    def __init__(self, data: StudyData, exposure: Exposure) -> None:
        self._seed = seed_from(data.seed, exposure.target.identity)
        drugs = extracted(data.other_drugs)
        self._eras, self._left_out = drugs.eras, drugs.left_out

    def choose(
        self,
        spans: pd.DataFrame,
        windows: Sequence[Pieces],
        split: Callable[[Sequence[Pieces]], Intervals],
        splines: Callable[[Intervals], list[Factor]],
    ) -> ChosenDrugs:
        """The drugs that the cross-validated penalty keeps, with the splines held at their fit."""
        pieces, drug = self._taken_in(spans)
        rows = split([*windows, pieces])
        factors = [rows.window_factor(windows), *splines(rows)]
        model = FactorPoisson(rows.case, rows.events, rows.size, factors)
        columns = [*(_on(rows, each, 0 * each.span) for each in windows), _on(rows, pieces, drug)]
        on = hstack(columns, format="csc", dtype=np.float64)
        expected = model.expected(FactorFit(model).coefficients)
        terms = SparseTerms(rows.case, rows.events, expected, on, len(windows))
        penalty = terms.choose_penalty(self._seed)
        coefficients = terms.coefficients(penalty)
        kept = np.flatnonzero(coefficients)
        charges = penalty * np.sign(coefficients[kept])
        return ChosenDrugs([pieces.where(drug == each) for each in kept], charges)

    def _taken_in(self, spans: pd.DataFrame) -> tuple[Pieces, Integers]:
        """Each era from its second day, since a drug may be started for the event; and its drug."""
        owner, people = self._eras.person.to_numpy(), np.unique(spans.person)
        low = np.searchsorted(owner, people)
        eras = self._eras.iloc[runs(low, np.searchsorted(owner, people, side="right") - low)[1]]
        eras = eras[~eras.concept_id.isin(self._left_out)]
        pieces = Pieces.of(
            spans, eras.person.to_numpy(), eras.start_day.to_numpy() + 1, eras.end_day.to_numpy()
        )
        return pieces, np.unique(eras.concept_id.to_numpy()[pieces.source], return_inverse=True)[1]


def _on(rows: Intervals, pieces: Pieces, term: Integers) -> csc_array:
    """For each interval and term, whether one of the term's pieces covers it."""
    first, after = rows.rows_of(pieces)
    piece, row = runs(first, after - first)
    shape = (rows.days.size, term.max(initial=0) + 1)
    return csc_array((np.ones(row.size, bool), (row, term[piece])), shape=shape)
