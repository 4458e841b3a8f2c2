"""The latest value of a measurement before each of some index days."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import Members
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import look_up


def latest_values(
    cdm: Cdm,
    entries: pd.DataFrame,
    measured: CohortDefinition,
    between: Sequence[float],
    units: Sequence[int],
) -> dict[str, pd.DataFrame]:
    """`latest` has a value, or NaN, for each row of person_id, first_day and index_day.

    Values outside `between` are passed over, and so are those in the units that `other_units`
    lists. Those of one day give their median.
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
    usable = found[found.unit.isin(units)]
    latest = usable[usable.start_day == usable.groupby("row_id").start_day.transform("max")]
    medians = latest.groupby("row_id").value_as_number.median().reindex(rows["row_id"])
    others = pd.DataFrame({"concept_id": np.setdiff1d(found.unit, units)})
    return {
        "latest": pd.DataFrame({"value": medians.to_numpy(np.float64)}),
        "other_units": others.merge(look_up(cdm, others.concept_id), how="left"),
    }
