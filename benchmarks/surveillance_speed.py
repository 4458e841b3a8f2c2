"""What twelve looks cost beside one study, and whether twelve refreshes give the same looks.

python -m benchmarks.surveillance_speed STUDY.toml CDM FIRST_LOOK DAYS_BETWEEN [--refresh]

The CDM is a folder of Parquet files, and the study names no other file.
"""

import sys
import tempfile
import time
import tomllib
from datetime import date, timedelta
from pathlib import Path

import pandas as pd

from ohdsi_lite import run_study
from testbed.refreshes import cut_cdm


def timed(study, cdm, out):
    started = time.process_time()
    return run_study(study, cdm=cdm, out=out, threads=1), time.process_time() - started


if __name__ == "__main__":
    study, whole = (
        tomllib.loads(Path(sys.argv[1]).read_text()) | {"blind": False},
        Path(sys.argv[2]),
    )
    dates = [date.fromisoformat(sys.argv[3]) + timedelta(int(sys.argv[4]) * n) for n in range(12)]
    watched = study | {"surveillance": {"looks": dates}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cdm = cut_cdm(whole, dates[-1], folder / "cdm")
        timed(study, cdm, folder / "warm")  # loads the libraries and the compiled code
        one, (replay, twelve) = (
            timed(study, cdm, folder / "one")[1],
            timed(watched, cdm, folder / "replay"),
        )
        print(
            f"One study {one:.1f} CPU s, twelve looks {twelve:.1f}: {twelve / one:.1f} times",
            flush=True,
        )
        print(replay.look_scores.to_string(), flush=True)
        if "--refresh" in sys.argv:
            for day in dates:
                refreshed, _ = timed(watched, cut_cdm(whole, day, cdm), folder / "refreshed")
            pd.testing.assert_frame_equal(refreshed.looks, replay.looks, check_exact=True)
            print(f"Twelve refreshes give the same {len(replay.looks):,} rows.")
