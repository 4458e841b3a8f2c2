"""Calling the command line as a user does."""

import json

from typer.main import get_command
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


def parse(words):
    """Raises if the words are not a whole command. Nothing is run."""
    found, words = get_command(app), list(words)
    while words and words[0] in getattr(found, "commands", ()):
        found = found.commands[words.pop(0)]
    if hasattr(found, "commands"):
        assert len(words) == 1, words
        assert any(words[0] in each.opts for each in found.params), words
    else:
        found.make_context(found.name, words)


def verbs():
    """Each command, by the words that call it."""
    found = dict(get_command(app).commands)
    inner = found.pop("controls").commands
    return found | {f"controls {name}": verb for name, verb in inner.items()}
