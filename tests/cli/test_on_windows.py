"""What differs on Windows, as far as it can be shown elsewhere."""

import os
import shlex
import subprocess
import sys

import pytest

from ohdsi_lite.cli.output import for_shell


@pytest.mark.slow
def test_a_letter_outside_the_code_page_of_a_pipe_is_escaped(tmp_path):
    ran = subprocess.run(
        [sys.executable, "-m", "ohdsi_lite", "init", tmp_path / "β é.toml"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        check=True,
    )
    assert "\\u03b2 é.toml" in ran.stdout.decode("cp1252")


def test_commands_are_quoted_for_the_shell():
    words = ["run", r"C:\data\study.toml", r"C:\My data\Ana's", "a&b"]
    assert for_shell(*words, windows=True) == r'''run C:\data\study.toml "C:\My data\Ana's" "a&b"'''
    assert shlex.split(for_shell(*words, windows=False)) == words
