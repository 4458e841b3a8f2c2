"""Does a study give the same estimates from DuckDB, Parquet, CSV, PostgreSQL and Spark?

    python -m benchmarks.engines STUDY.toml PARQUET_FOLDER [--all-designs]

Starts its own servers, as the tests do. Exits with 1 if an estimate differs by more than 1e-9.
"""

import argparse
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

import ohdsi_lite
from ohdsi_lite.designs import DESIGNS
from testbed.servers import Loaded, running_postgres, running_spark

TOLERANCE = 1e-9
SPARK = {"spark.driver.memory": "2g", "spark.sql.shuffle.partitions": "4"}
SOURCES = ("parquet", "duckdb", "csv", "postgres", "spark", "spark-connect")


@contextmanager
def served(source, cdm, folder):
    """The tables of the Parquet folder `cdm`, in one kind of source."""
    if source == "postgres":
        with running_postgres() as server:
            yield server.load(cdm)
    elif source.startswith("spark"):
        with running_spark(SPARK) as server:
            url = server.url if source == "spark" else server.connect_url
            yield replace(server.load(cdm), source=url)
    else:
        path = {"parquet": cdm, "duckdb": folder / "cdm.duckdb", "csv": folder / "csv"}[source]
        for file in cdm.glob("*.parquet") if source != "parquet" else ():
            with duckdb.connect(path if source == "duckdb" else ":memory:") as connection:
                table = connection.read_parquet(str(file))
                if source == "duckdb":
                    table.create(file.stem)
                else:
                    path.mkdir(exist_ok=True)
                    table.write_csv(str(path / f"{file.stem}.csv"))
        yield Loaded("local", str(path), 1)


def measure(study, place, folder):
    """The estimates, and the wall seconds of the run and of a fingerprint."""
    started = time.perf_counter()
    ohdsi_lite.run_study(study, site=place.site_file(folder), out=folder / "out", threads=2)
    ohdsi_lite.unblind(folder / "out", reason="Comparing engines", override=True, threads=2)
    run = time.perf_counter() - started
    with place.open_briefly() as cdm:
        assert cdm.filled
        started = time.perf_counter()
        cdm.fingerprint()
        fingerprint = time.perf_counter() - started
    return ohdsi_lite.read_results(folder / "out"), run, fingerprint


def largest_gap(found, expected):
    """Infinite if anything but a number differs, or if a number is missing on one side only."""
    numbers = expected.select_dtypes("float").columns
    if not found.drop(columns=numbers).equals(expected.drop(columns=numbers)):
        return np.inf
    one, other = (frame[numbers].to_numpy(float, na_value=np.nan) for frame in (found, expected))
    differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
    return np.nan_to_num(np.abs(one[differs] - other[differs]), nan=np.inf).max(initial=0)


def with_all_designs(study, folder):
    """A copy of the study, with an analysis in each further design's default settings."""
    for file in [study, *study.parent.glob("*.csv")]:
        shutil.copy(file, folder)
    added = [name for name in DESIGNS if name != "cohort_method"]
    with (folder / study.name).open("a") as file:
        file.writelines(f'\n[analyses.{name}]\ndesign = "{name}"\n' for name in added)
    return folder / study.name


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("study", type=Path)
    parser.add_argument("cdm", type=Path, help="a folder with a Parquet file for each table")
    parser.add_argument("--all-designs", action="store_true")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES[:5])
    arguments = parser.parse_args()
    gaps, expected = [], None
    with tempfile.TemporaryDirectory() as name:
        study = arguments.study
        if arguments.all_designs:
            study = with_all_designs(study, Path(name))
        for source in arguments.sources:
            (folder := Path(name, source)).mkdir()
            with served(source, arguments.cdm.resolve(), folder) as place:
                found, run, fingerprint = measure(study, place, folder)
            if expected is None:
                expected = found
                print(pd.crosstab(found.analysis, found.status), end="\n\n")
                print("| Source | Largest gap | Run (s) | Fingerprint (s) |\n|---|---|---|---|")
            gaps.append(largest_gap(found, expected))
            print(f"| {source} | {gaps[-1]:.1e} | {run:.0f} | {fingerprint:.1f} |", flush=True)
    return int(max(gaps) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
