"""Comparing what two runs left in their folders."""

import pandas as pd

from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import open_results


def stored(out):
    """Every table of the results, but for when they were written and unblinded."""
    with open_results(out) as results:
        tables = {name: results[name] for name in metadata.tables if name != "unblinding"}
    return tables | {"study": tables["study"].drop(columns="written_at")}


def differing(first: dict[str, pd.DataFrame], second: dict[str, pd.DataFrame]):
    """The names of the tables that differ in any digit, or in the order of their rows."""
    return [name for name, rows in first.items() if not rows.equals(second[name])]


def leftovers(folder):
    """Hidden and scratch files, which only work under way may have."""
    return [p for p in folder.rglob("*") if p.name.startswith(".") or p.name == "scratch"]
