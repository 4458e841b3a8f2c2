"""Runs a Strategus specification to its report, on a CDM in which its cohorts have people.

    python -m benchmarks.published_studies SPECIFICATION FOLDER [--people 4000]

The CDM is generated in FOLDER from the cohorts' own definitions, unless it is there already. No
exposure has an effect in it. The study is run and unblinded on one thread.
"""

import argparse
import sys
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import ohdsi_lite
from ohdsi_lite.study.reading import read_study
from testbed.enrolling_cdm import enrolling_cdm


@contextmanager
def timed(label):
    start = time.process_time()
    yield
    print(f"{label}: {time.process_time() - start:.1f} CPU seconds", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("specification", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--people", type=int, default=4000)
    asked = parser.parse_args()
    cdm, out = asked.folder / "cdm", asked.folder / "results"
    if not cdm.exists():
        enrolling_cdm(read_study(asked.specification).finish(), asked.people).write(cdm)
    with timed("Run"):
        ohdsi_lite.run_study(asked.specification, cdm=cdm, out=out, threads=1)
    with timed("Unblind"):
        results = ohdsi_lite.unblind(out, reason="A benchmark", override=True, threads=1)
    rows = ohdsi_lite.read_results(out)
    estimated = rows[rows.log_rr.notna()]
    covered = ((estimated.ci_95_lb <= 1) & (estimated.ci_95_ub >= 1)).mean()
    print(f"Estimates: {len(estimated):,} of {len(rows):,}. Intervals that hold 1: {covered:.1%}")
    print(f"Report: {results.report.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
