import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_input_is_read_up_to_each_limit_and_refused_past_it_under_a_memory_cap(tmp_path):
    from tests.limits import CASES

    command = [sys.executable, "-m", "tests.limits", tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=False)
    assert run.returncode == 0, run.stderr.decode()
    found = json.loads(run.stdout)
    wrong = {
        name: found[name]
        for name, (_, _, expected) in CASES.items()
        if not (
            expected in str(found[name]) if isinstance(expected, str) else expected == found[name]
        )
    }
    assert wrong == {}
