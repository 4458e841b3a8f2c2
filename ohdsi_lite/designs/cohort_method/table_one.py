"""Table 1: who was in each arm, before adjustment and as analysed. It reads no outcome."""

import tomllib
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ohdsi_lite.cdm.covariates.catalogue import FLAG
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.cdm.covariates.own import CODE
from ohdsi_lite.cdm.covariates.settings import AGE
from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.designs.cohort_method.population import Population
from ohdsi_lite.designs.cohort_method.propensity import Adjusted
from ohdsi_lite.designs.inputs import StudyData, extracted
from ohdsi_lite.stats.events import NONE, count_people
from ohdsi_lite.stats.propensity import balance

_AGE = {"covariate_id": 1002, "covariate_name": "", "analysis_id": 2, "is_binary": False}
_RARE_LEVEL = 0.01


@cache
def _sections() -> list[dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["section"]


def table_one(data: StudyData, people: Population, adjusted: Adjusted | None) -> pd.DataFrame:
    """Without `adjusted`, the columns after adjustment are missing. Each arm needs an entry."""
    covariates = extracted(data.baseline).covariates
    others = covariates.reference[covariates.reference.covariate_id != _AGE["covariate_id"]]
    # Plain tables have no fixed characteristics, and their age is one of their own.
    usual = table_lines(pd.concat([pd.DataFrame([_AGE], index=[-1]), others[list(_AGE)]]))
    rows = pd.DataFrame([*(() if data.is_plain else usual), *_own_lines(covariates, data.is_plain)])
    if rows.empty:
        return rows
    age = sparse.csc_array(people.age.astype(np.float32)[:, None])
    columns = rows.pop("column").to_numpy()
    stored = columns[columns >= 0]
    matrix = sparse.hstack(
        [age[:, : columns.size - stored.size], covariates.matrix[:, stored]], "csc"
    )
    matrix.sort_indices()
    flags = np.append(covariates.missing, -1)[columns]
    missing = np.where(flags < 0, -1, pd.Index(columns).get_indexer(flags))

    weights: dict[str, Floats] = {"before": np.ones(people.person.size)}
    if adjusted is not None:
        weights["after"] = np.zeros(people.person.size)
        weights["after"][adjusted.rows] = adjusted.balancing_weights()
    for when, weight in weights.items():
        compared = balance(matrix, people.treated, weight, missing)
        for arm, own in (("target", people.treated), ("comparator", ~people.treated)):
            entries = np.flatnonzero(own & (weight > 0))
            persons, having = _people_having(matrix, entries, people.person[entries])
            rows[f"{arm}_{when}"] = getattr(compared, f"{arm}_mean")
            rows[f"{arm}_people_{when}"] = persons
            rows[f"{arm}_having_{when}"] = having
        # Arms that are alike and constant do not differ.
        alike = np.isnan(compared.sdm) & ~np.isnan(compared.thinning)
        rows[f"sdm_{when}"] = np.where(alike, 0, compared.sdm)
    return rows.assign(line=np.arange(1, len(rows) + 1))


def _people_having(
    matrix: sparse.csc_array, entries: Integers, person: Integers
) -> tuple[int, Integers]:
    """How many people these entries are of, and for each column how many have it in any."""
    owner = np.full(matrix.shape[0], NONE, np.int32)
    owner[entries] = person
    # Entries are by person, and so are the rows of a column.
    owners = owner[matrix.indices]
    cells = np.flatnonzero((owners != NONE) & (matrix.data != 0))
    starts, owners = cells.searchsorted(matrix.indptr), owners[cells]
    return count_people(person), np.array([count_people(owners[a:b]) for a, b in pairwise(starts)])


def _own_lines(covariates: Covariates, is_plain: bool) -> Iterator[dict[str, Any]]:
    """Without codes and rare levels, which could run to thousands."""
    if "source" not in (known := covariates.reference):
        return
    common = np.diff(covariates.matrix.indptr) >= _RARE_LEVEL * covariates.matrix.shape[0]
    own = known[known.source.notna() & (is_plain | (known.source != AGE))]
    for row in own[~own.covariate_name.str.startswith(CODE)].itertuples():
        is_level = row.analysis_id == FLAG and row.covariate_name != row.source
        if common[row.Index] or not is_level:
            name = row.covariate_name.removeprefix(f"{row.source}: " * is_level)
            yield {
                "column": row.Index,
                "heading": row.source if is_level else None,
                "characteristic": name + ", mean" * (not row.is_binary),
                "covariate_id": row.covariate_id,
                "analysis_id": row.analysis_id,
                "is_binary": row.is_binary,
            }


def table_lines(known: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """A covariate that nobody has, or that the analysis leaves out, gets no line."""
    columns = [known.index.to_numpy(), *(known[name].to_numpy() for name in _AGE)]
    _, ids, _, analyses, _ = columns
    for section in _sections():
        own = np.flatnonzero(analyses == section["analysis"])
        own = own[ids[own].argsort()]
        if concepts := section.get("concepts"):
            places = dict(zip((ids[own] // 1000).tolist(), own, strict=True))
            own = np.array([places[each] for each in concepts if each in places], np.int64)
        lines = zip(*(column[own].tolist() for column in columns), strict=True)
        alone = len(concepts or ()) == 1
        for column, covariate_id, full_name, analysis_id, is_binary in lines:
            name = full_name.partition(": ")[2] or full_name
            name = name.capitalize() if name.isupper() else name
            yield {
                "column": column,
                "heading": None if alone else section["label"],
                "characteristic": section["label"] if alone else name,
                "covariate_id": covariate_id,
                "analysis_id": analysis_id,
                "is_binary": is_binary,
            }
