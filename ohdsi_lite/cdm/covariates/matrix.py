"""The covariate matrix, and its assembly from blocks of columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from ohdsi_lite.cdm.covariates.catalogue import MISSING, NUMBER
from ohdsi_lite.core import Floats, Integers, remembered

REFERENCE_TYPES = {
    "covariate_id": "int64",
    "covariate_name": "object",
    "analysis_id": "int64",
    "concept_id": "int64",
    "is_binary": "bool",
}


@dataclass(frozen=True, eq=False)
class Covariates:
    """A row for each entry, and a column for each row of `reference`. No zero is stored.

    A study's own covariates have their `source` in one more column of `reference`.
    """

    matrix: sparse.csc_array
    reference: pd.DataFrame

    def of_columns(self, kept: pd.Series) -> "Covariates":
        """`kept` has a flag for each row of `reference`."""
        if kept.all():
            return self
        # Without it, a missing number would pass for 0.
        kept = kept | np.isin(np.arange(len(kept)), self.missing[kept.to_numpy()])
        matrix = self.matrix[:, np.flatnonzero(kept)]
        return Covariates(matrix, self.reference[kept].reset_index(drop=True))

    @cached_property
    def missing(self) -> Integers:
        """For each number, the column that flags the rows that lack it. For all else, -1."""
        ids = self.reference.covariate_id.to_numpy()
        places = np.full(ids.size, -1)
        if (flags := np.flatnonzero(ids % 1000 == MISSING)).size:
            found = pd.Index(ids[flags] - MISSING + NUMBER).get_indexer(ids)
            places[found >= 0] = flags[found[found >= 0]]
        return places

    @remembered
    def names(self) -> pd.Series:
        return self.reference.covariate_name

    @property
    def sources(self) -> pd.Series:
        return self.reference.get("source", pd.Series(None, self.reference.index, object))

    def values_of(self, column: int) -> Floats:
        """NaN where a number is missing."""
        values: Floats = self.matrix[:, [column]].toarray()[:, 0].astype(np.float64)
        if (flag := self.missing[column]) >= 0:
            values[self.matrix[:, [flag]].indices] = np.nan
        return values

    def narrowed(self, without: Collection[int], only: Collection[int]) -> "Covariates":
        """By covariate id. An empty `only` means all."""
        return self.of_columns(_wanted(self.reference, without, only))

    def to_tables(self) -> dict[str, pd.DataFrame]:
        """Tables whose row order matters. Values are kept only for columns that are not binary."""
        counts = np.diff(self.matrix.indptr)
        has_value = np.repeat(~self.reference.is_binary.to_numpy(), counts)
        return {
            "shape": pd.DataFrame({"entries": [self.matrix.shape[0]]}),
            "reference": self.reference.assign(stored=counts),
            "rows": pd.DataFrame({"row_id": self.matrix.indices}),
            "values": pd.DataFrame({"value": self.matrix.data[has_value]}),
        }

    @classmethod
    def from_tables(cls, tables: Mapping[str, pd.DataFrame]) -> Self:
        reference = tables["reference"][list(REFERENCE_TYPES)].astype(REFERENCE_TYPES)
        counts = tables["reference"]["stored"].to_numpy(np.int64)
        rows = tables["rows"]["row_id"].to_numpy(np.int32, copy=True)
        values = np.ones(len(rows), np.float32)
        values[np.repeat(~reference.is_binary.to_numpy(), counts)] = tables["values"]["value"]
        starts = np.r_[0, np.cumsum(counts)].astype(sparse.get_index_dtype(maxval=len(rows)))
        shape = (int(tables["shape"]["entries"].iloc[0]), len(reference))
        return cls(sparse.csc_array((values, rows, starts), shape=shape), reference)


def _wanted(reference: pd.DataFrame, without: Collection[int], only: Collection[int]) -> pd.Series:
    ids = reference.covariate_id
    return ~ids.isin(without) & (ids.isin(only) | (not only))


def block(
    matrix: sparse.csc_array,
    analysis_id: int,
    numbers: Integers,
    names: Sequence[str],
    concept_ids: Integers | int = 0,
    *,
    is_binary: bool = True,
) -> Covariates:
    """The columns of one analysis. As in HADES, an id is a number followed by the analysis."""
    reference = pd.DataFrame(
        {
            "covariate_id": numbers.astype(np.int64) * 1000 + analysis_id,
            "covariate_name": pd.Series(names, dtype=object),
            "analysis_id": analysis_id,
            "concept_id": concept_ids,
            "is_binary": is_binary,
        }
    )
    return Covariates(matrix, reference.astype(REFERENCE_TYPES))


def measured(values: Integers, analysis_id: int, name: str) -> Covariates:
    """The one column of an analysis that gives each entry a number."""
    matrix = sparse.csc_array(values[:, np.newaxis])
    return block(matrix, analysis_id, np.array([1]), [name], is_binary=False)


def indicators(rows: Integers, columns: Integers, shape: tuple[int, int]) -> sparse.csc_array:
    """True at each place that is listed, however often."""
    places = (rows.astype(np.int32, copy=False), columns.astype(np.int32, copy=False))
    return sparse.csc_array((np.ones(len(rows), bool), places), shape=shape)


def assemble(
    blocks: Sequence[Covariates], entries: int, without: Collection[int], only: Collection[int] = ()
) -> Covariates:
    """Joins blocks in order of covariate id, dropping binary columns that nobody has."""
    nothing = block(sparse.csc_array((entries, 0), dtype=bool), 0, np.empty(0, np.int64), [])
    blocks = [each for each in blocks if len(each.reference)] or [nothing]
    reference = pd.concat([each.reference for each in blocks], ignore_index=True)
    narrowest = np.result_type(np.int8, *{each.matrix.dtype for each in blocks})
    matrix = sparse.hstack([each.matrix for each in blocks], format="csc", dtype=narrowest)
    is_used = (np.diff(matrix.indptr) > 0) | ~reference.is_binary
    kept = reference[is_used & _wanted(reference, without, only)].sort_values("covariate_id")
    matrix = matrix[:, kept.index.to_numpy()]
    matrix.sort_indices()
    return Covariates(matrix.astype(np.float32), kept.reset_index(drop=True))
