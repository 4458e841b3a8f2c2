import os
import shlex
import shutil
import subprocess
import sys

import pytest

from ohdsi_lite.io.resources import PACKAGE
from testbed.commands import command, parse, verbs

pytestmark = pytest.mark.slow

HEAVY = {"duckdb", "jinja2", "matplotlib", "numba", "numpy", "pandas", "pyarrow"}
HEAVY |= {"rich", "scipy", "sqlalchemy", "sqlglot"}


def test_help_loads_no_heavy_library():
    probe = (
        "import sys; from ohdsi_lite.cli.main import app\n"
        "for words in [], ['run']: app([*words, '--help'], standalone_mode=False)\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    ran = subprocess.run([sys.executable, "-c", probe], text=True, capture_output=True, check=True)
    assert "--threads" in ran.stdout
    assert "typer" in (loaded := set(ran.stderr.split()))
    assert not HEAVY & loaded


def test_help_gives_every_verb_one_line_of_a_narrow_terminal():
    lines = command("--help").stdout.splitlines()
    listed = lines[lines.index("Try it:") : -1]
    named = [line.split("  ")[1] for line in listed if line.startswith("  ")]
    assert sorted(named) == sorted(verbs())
    assert max(map(len, listed)) <= 78


@pytest.mark.parametrize("name", verbs())
def test_each_verb_s_help_has_an_example_that_parses(name):
    text = command(*name.split(), "--help").stdout
    (example,) = (line.split("Example: ")[1] for line in text.splitlines() if "Example: " in line)
    assert example.startswith(f"ohdsi-lite {name} ")
    parse(shlex.split(example)[1:])
    assert all(each.help for each in verbs()[name].params)


@pytest.mark.parametrize("words", ["rnu study.toml", "run study.toml", "status results/ --jsn"])
def test_a_faulty_command_does_not_parse(words):
    with pytest.raises(Exception, match=r"rnu|out|jsn"):
        parse(words.split())


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_verbs_options_and_choices(tmp_path):
    program = tmp_path / "ohdsi-lite"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m ohdsi_lite "$@"\n')
    program.chmod(0o755)
    script = """
        eval "$(_OHDSI_LITE_COMPLETE=source_bash ohdsi-lite)"
        tab() {
            COMP_WORDS=(ohdsi-lite "$@") COMP_CWORD=$#
            _ohdsi_lite_completion ohdsi-lite
            echo "${COMPREPLY[*]}"
        }
        tab unb; tab controls s; tab unblind results --o; tab meta sites.csv --method re
    """
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(
        ["bash", "-c", script], env=os.environ | path, cwd=PACKAGE.parent, text=True
    )
    assert output.splitlines() == ["unblind", "suggest", "--override", "reml reml-hk"]
