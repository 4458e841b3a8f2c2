"""The `ohdsi-lite` command, adding each stage's own cost to the file that STAGES names.

A stage's cost leaves out the stages within it. That is exact on one thread; on more, the rate
models count as part of their analysis.
"""

import json
import os
import resource
import sys
import time
from contextlib import contextmanager
from functools import wraps

from ohdsi_lite.cli import main

STEPS = {"controls and diagnostics": "balance, injection and outcome models"}
_within = [[0.0, 0.0]]


@contextmanager
def stage(name):
    started = time.process_time(), time.perf_counter()
    _within.append([0.0, 0.0])
    try:
        yield
    finally:
        cpu, wall = time.process_time() - started[0], time.perf_counter() - started[1]
        inner = _within.pop()
        _within[-1][:] = _within[-1][0] + cpu, _within[-1][1] + wall
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        with open(os.environ["STAGES"], "a") as file:  # noqa: PTH123
            print(json.dumps([name, cpu - inner[0], wall - inner[1], peak]), file=file)


def measure(owner, attribute, name):
    setattr(owner, attribute, stage(name)(getattr(owner, attribute)))


def instrument():
    with stage("imports"):
        from numba.core.dispatcher import Dispatcher

        from ohdsi_lite.run import blinding as answering
        from ohdsi_lite.run import pipeline as study_run
        from ohdsi_lite.store.cache import StepCache

    one_thread = sys.argv[sys.argv.index("--threads") + 1] == "1"
    plain_step = StepCache.arrow_step

    @wraps(plain_step)
    def step(cache, name, inputs, compute, *more):
        if name in ("calibrations", "results and report") or not (
            one_thread or name != "rate models"
        ):
            return plain_step(cache, name, inputs, compute, *more)
        return plain_step(cache, name, inputs, stage(STEPS.get(name, name))(compute), *more)

    StepCache.arrow_step = step
    measure(study_run, "fingerprint", "fingerprint")
    measure(answering, "ControlSet", "calibration")
    measure(study_run, "write_results", "results")
    measure(study_run, "write_report", "report")
    if "NUMBA_CACHE_DIR" in os.environ:
        measure(Dispatcher, "compile", "compiling")


if __name__ == "__main__":
    main.tune_process()
    instrument()
    main.main()
