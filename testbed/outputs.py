"""What runs leave in their folders."""

from contextlib import contextmanager
from unittest.mock import patch

import pandas as pd

from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import open_results


@contextmanager
def undrawn():
    """The report of a run or a network is an empty file, which spares a third of a small run.

    For a test that reads no report, of results whose like another test draws. As a decorator it
    leaves the test's fixtures alone.
    """

    def write_nothing(folder, *_):
        (folder / "report.html").touch()

    with (
        patch("ohdsi_lite.run.pipeline.write_report", write_nothing),
        patch("ohdsi_lite.network.combine.write_report", write_nothing),
    ):
        yield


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
