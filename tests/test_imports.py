"""A command waits only for the libraries that it uses."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SELDOM = {"alembic", "duckcdm.sqlrender", "lifelines", "matplotlib", "scipy.stats"}
SELDOM |= {"scipy.integrate", "scipy.interpolate", "scipy.ndimage", "scipy.optimize"}


def test_each_step_up_from_reading_to_running_loads_only_what_it_adds():
    steps = {
        "run.study_results": {"numba", "scipy", "sqlglot", "jinja2"},
        "study.schema": {"numba", "sqlglot"},
        "run.pipeline": set(),
    }
    program = "import sys, threadpoolctl\n"
    program += "".join(f"import ohdsi_lite.{name}; print(*sys.modules)\n" for name in steps)
    # A limit on threads reaches only the libraries that are loaded when it is set.
    count = "print(len(threadpoolctl.threadpool_info()))\n"
    program += f"{count}import scipy.interpolate, scipy.linalg, scipy.optimize\n{count}"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    *loaded, early_pools, all_pools = printed.splitlines()
    for (name, spared), modules in zip(steps.items(), loaded, strict=True):
        assert f"ohdsi_lite.{name}" in modules.split()
        assert not (SELDOM | spared).intersection(modules.split()), name
    assert early_pools == all_pools


def test_a_search_for_concepts_loads_no_statistics_and_no_store():
    program = "import sys, ohdsi_lite.run.searching; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numba", "scipy", "sqlalchemy"}.intersection(loaded)
