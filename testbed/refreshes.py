"""A CDM of Parquet files as an earlier refresh would have delivered it."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq


def cut_cdm(whole, day, folder):
    """Only observation and eras end with the data: a prescription knows when it will run out."""
    folder.mkdir(exist_ok=True)
    for file in whole.glob("*.parquet"):
        rows = pq.read_table(file)
        dates = [name for name in rows.column_names if name.endswith("_date")]
        if dates and "person_id" in rows.column_names:
            last = pa.scalar(day).cast(rows[dates[0]].type)
            rows = rows.filter(pc.less_equal(rows[dates[0]], last))
            if file.stem == "observation_period" or file.stem.endswith("_era"):
                ends = pc.min_element_wise(rows[dates[1]], last)
                rows = rows.set_column(rows.column_names.index(dates[1]), dates[1], ends)
        pq.write_table(rows, folder / file.name)
    return folder
