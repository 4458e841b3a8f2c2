"""Calling the command line as a user does."""

import json

from typer.testing import CliRunner

from ohdsi_lite.cli.main import app


def command(*words, exit_code=0):
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def as_json(*words, exit_code=0):
    """Strict JSON, and nothing else, on standard output."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(command(*words, "--json", exit_code=exit_code).stdout, parse_constant=refuse)
