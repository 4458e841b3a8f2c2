"""The Charlson, DCSI, CHADS2 and CHA2DS2-VASc scores, from all conditions up to the index day."""

from collections.abc import Iterator, Set
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from ohdsi_lite.cdm.covariates.demographics import FEMALE
from ohdsi_lite.cdm.covariates.groups import concept_lists
from ohdsi_lite.cdm.covariates.matrix import Covariates, block
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import Families

CHADS2 = 903
CHADS2_VASC = 904


def scores(
    cdm: Cdm, persons: pd.DataFrame, entries: int, excluded: Set[int]
) -> Iterator[Covariates]:
    definitions = list(concept_lists("scores").values())
    with cdm.uploaded("score_concept", _scored_concepts(cdm, definitions, excluded)):
        found = cdm.fetch("covariates/scores").to_pandas()
    is_65, is_75 = ((persons.age >= age).astype(int) for age in (65, 75))
    personal = {CHADS2: is_75, CHADS2_VASC: is_65 + is_75 + (persons.gender_concept_id == FEMALE)}
    for score in definitions:
        analysis_id = score["analysis_id"]
        points = np.zeros(entries, np.int8)
        own = found[found.analysis_id == analysis_id]
        points[own.row_id] = own.points
        if analysis_id in personal:
            points[persons.row_id] += personal[analysis_id].to_numpy(np.int8)
        elif own.empty:
            continue
        matrix = sparse.csc_array(points[:, np.newaxis])
        yield block(matrix, analysis_id, np.array([1]), [score["name"]], is_binary=False)


def _scored_concepts(cdm: Cdm, definitions: list[dict[str, Any]], excluded: Set[int]) -> pa.Table:
    parts = [(score["analysis_id"], part) for score in definitions for part in score["parts"]]
    roots = [
        each for _, part in parts for key in ("under", "without") for each in part.get(key, [])
    ]
    families = Families(cdm, roots)
    mappings = cdm.fetch("covariates/icd9_mappings").to_pandas()
    codes = mappings.concept_code.astype(str)
    categories: dict[str, int] = {}
    rows = []
    for analysis_id, part in parts:
        is_mapped = codes.isin(part.get("icd9", [])) | codes.str.startswith(
            tuple(part.get("icd9_starting", []))
        )
        members = families.of(part.get("under", []), without=part.get("without", []))
        members.update(part.get("exactly", []), mappings.concept_id[is_mapped])
        category = categories.setdefault(part["category"], len(categories))
        rows += [(analysis_id, category, part["points"], each) for each in members - excluded]
    names = ["analysis_id", "category", "points", "concept_id"]
    return pa.table(list(np.array(rows, np.int64).reshape(-1, len(names)).T), names=names)
