"""CSV whose columns have known types. Numbers and text both come back exactly as they went."""

from collections.abc import Mapping
from functools import cache

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from pyarrow import csv

from ohdsi_lite.io.documents import FORMULA_STARTS
from ohdsi_lite.io.zips import damaged
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.store.tables import Tables

Types = Mapping[str, pa.DataType]

_ARROW = {
    sa.String: pa.string(),
    sa.BigInteger: pa.int64(),
    sa.Double: pa.float64(),
    sa.Boolean: pa.bool_(),
    sa.DateTime: pa.timestamp("us"),
}
# An apostrophe keeps a spreadsheet from running text. Text that starts with one gets another.
_NEEDS_APOSTROPHE = "^(['" + "".join(rf"\x{ord(start):02x}" for start in FORMULA_STARTS) + "])"


@cache
def result_types(table: str) -> Types:
    return {column.name: _ARROW[type(column.type)] for column in metadata.tables[table].columns}


def to_csv(frame: pd.DataFrame, types: Types) -> bytes:
    table = _typed(frame, {name: types[name] for name in frame.columns})
    sink = pa.BufferOutputStream()
    csv.write_csv(_with_text_replaced(table, _NEEDS_APOSTROPHE, r"'\1"), sink)
    return sink.getvalue().to_pybytes()


def from_csv(name: str, content: bytes, types: Types) -> pd.DataFrame:
    """The file's columns that `types` names."""
    try:
        table = csv.read_csv(
            pa.BufferReader(content),
            csv.ReadOptions(use_threads=False, block_size=len(content) + 1),
            csv.ParseOptions(newlines_in_values=True),
            csv.ConvertOptions(
                column_types=types,
                null_values=["", "NA"],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        known = [column for column in table.column_names if column in types]
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise damaged(f"{name} cannot be read ({str(error)!r:.200})") from None
    if len(set(known)) < len(known):
        raise damaged(f"{name} has a column twice")
    return _frame(_with_text_replaced(table.select(known), f"^'{_NEEDS_APOSTROPHE[1:]}", r"\1"))


def as_results(tables: Tables) -> Tables:
    """Every table and column of the results store, typed as it types them; empty if not given."""
    return {
        name: _frame(_typed(tables[name], result_types(name)))
        if name in tables
        else _empty(name).copy()
        for name in metadata.tables
    }


@cache
def _empty(name: str) -> pd.DataFrame:
    return _frame(pa.schema(result_types(name)).empty_table())


def _typed(frame: pd.DataFrame, types: Types) -> pa.Table:
    return pa.table(
        {
            name: pa.array(frame[name], from_pandas=True).cast(kind)
            if name in frame and frame[name].notna().any()
            else pa.nulls(len(frame), kind)
            for name, kind in types.items()
        }
    )


def _frame(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get, use_threads=False)


def _with_text_replaced(table: pa.Table, pattern: str, replacement: str) -> pa.Table:
    for position, field in enumerate(table.schema):
        if field.type == pa.string():
            text = pc.replace_substring_regex(table[position], pattern, replacement)
            table = table.set_column(position, field, text)
    return table
