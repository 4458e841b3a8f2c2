"""Markdown from the code's plain help strings."""

import re
from collections.abc import Iterable, Sequence

# Code that is marked already, or else quoted text, an option or a name with an underscore.
_CODE = re.compile(r"`[^`]*`|\"[^\"]*\"|(?<![\w-])--[a-z][a-z-]*|(?:\w+\.)*\w*_\w+(?:\.\w+)*")


def prose(text: str) -> str:
    return _CODE.sub(lambda found: f"`{found[0].strip('`')}`", " ".join(text.split()))


def sentence(text: str) -> str:
    return prose(text[:1].upper() + text[1:].removesuffix(".") + ".")


def names(each: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in each)


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in [heads, *rows]]
    head, *body = (f"| {line} |" for line in lines)
    return "\n".join([head, "|---" * len(heads) + "|", *body]) if body else ""


def fenced(language: str, code: str) -> str:
    return f"```{language}\n{code}\n```"
