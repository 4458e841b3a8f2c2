"""The latest value of a measurement before each of some index days."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.definitions import CohortDefinition
from ohdsi_lite.cdm.members import Members
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.core import Floats


def latest_values(
    cdm: Cdm, entries: pd.DataFrame, measured: CohortDefinition, between: Sequence[float]
) -> Floats:
    """For each row of person_id, first_day and index_day; NaN where there is none.

    Values outside `between` are passed over, and those of one day give their median.
    """
    ids = sorted(Members(cdm, [measured]).counted(measured, "measurements"))
    lowest, highest = (pa.array([bound] * len(ids), pa.float64()) for bound in between)
    concepts = {"concept_id": pa.array(ids, pa.int64()), "lowest": lowest, "highest": highest}
    rows = {
        "row_id": np.arange(len(entries), dtype=np.int64),
        "person_id": entries.person_id.to_numpy(np.int64),
        **{day: entries[day].to_numpy(np.int32) for day in ("first_day", "index_day")},
    }
    with (
        cdm.uploaded("value_concept", pa.table(concepts)),
        cdm.uploaded("value_entry", pa.table(rows)),
    ):
        found = cdm.fetch("predictions/latest_value").to_pandas()
    medians = found.groupby("row_id").value_as_number.median()
    return medians.reindex(rows["row_id"]).to_numpy(np.float64)
