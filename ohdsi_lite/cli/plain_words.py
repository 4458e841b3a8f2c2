"""Printing what `check` says about a sound study."""

import textwrap
from typing import Any

from ohdsi_lite.cli.output import say
from ohdsi_lite.run.plain_words import closing_words, sections


def say_plain_words(words: dict[str, Any]) -> None:
    say(words["title"])
    for heading, lines in sections(words).items():
        say(f"\n{heading}")
        for line in lines:
            first, *as_written = line.split("\n")
            say(textwrap.fill(first, 100, initial_indent="  ", subsequent_indent="    "))
            for each in as_written:
                say(f"      {each}")
    say(f"\n{closing_words(words, 'Add --cdm')}")
