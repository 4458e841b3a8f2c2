"""The pages on the commands and on Python, from their help."""

import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from enum import EnumType
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

import ohdsi_lite
from docs.generate.text import fenced, names, prose, table
from ohdsi_lite.cli.main import SECTIONS, app, words_for

_STATISTICS = (
    "ohdsi_lite.stats.calibration.fit_calibration",
    "ohdsi_lite.stats.calibration.leave_family_out",
    "ohdsi_lite.stats.calibration.cross_validate",
    "ohdsi_lite.stats.metrics.method_metrics",
)
_LISTS = {"Args": "Argument", "Attributes": "Attribute", "Methods": "Method"}


def commands() -> Iterator[str]:
    program = get_command(app)
    yield "# Commands"
    yield (
        "`ohdsi-lite COMMAND --help` prints the same help. With `--json`, a command prints one JSON"
        " document on standard output, with `null` for a value that is missing or unbounded. "
        "Progress, warnings and errors go to standard error. "
        "[Exit statuses](output-folder.md#interruptions-and-exit-statuses) say how it ended."
    )
    yield _options(program, {})
    for title, verbs in SECTIONS.items():
        yield f"## {title}"
        for verb in verbs:
            command: Any = program
            for word in words_for(verb).split():
                command = command.commands[word]
            about, _, example = inspect.getdoc(verb).partition("Example: ")
            yield f"### `{words_for(verb)}`"
            yield from map(prose, about.split("\n\n"))
            yield fenced("sh", example)
            yield _options(command, get_type_hints(verb))


def _options(command: Any, hints: Mapping[str, Any]) -> str:
    rows = []
    for each in command.params:
        is_option = each.param_type_name == "option"
        choices = _choices(hints.get(each.name))
        takes = "" if getattr(each, "is_flag", False) or choices else each.metavar or "N"
        if "|" in takes:
            takes, choices = "", takes.split("|")
        called = f"{' or '.join(each.opts)} {takes}".strip() if is_option else each.metavar
        meaning, _, stated = each.help.partition("[default: ")
        meaning = prose(meaning) + (f" One of {names(choices)}." if choices else "")
        unset = each.default is None or each.default is False
        default = stated.rstrip("]") or ("" if unset else f"`{each.default}`")
        rows.append([f"`{called}`", "required" if each.required else default, meaning])
    return table(["Argument or option", "Default", "Meaning"], rows)


def _choices(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    if isinstance(hint, EnumType):
        return list(hint)
    return [choice for inner in get_args(hint) for choice in _choices(inner)]


def python() -> Iterator[str]:
    yield "# Python"
    yield (
        "These are the public names of `ohdsi_lite`; other modules can change in any release. The "
        "package is typed, and `help()` prints the same text. "
        "[Use Python and notebooks](../how-to/python.md) has a worked example."
    )
    public = {name: getattr(ohdsi_lite, name) for name in ohdsi_lite.__all__}
    yield "## Functions"
    for name, each in public.items():
        if inspect.isfunction(each):
            yield from _function(name, each)
    yield "## Classes"
    for name, each in public.items():
        if inspect.isclass(each):
            yield f"### `{name}`"
            yield from _docstring(each)
            yield table(["Member", "Meaning"], _members(each))
    yield "## Statistics on arrays and frames"
    for name in _STATISTICS:
        yield from _function(name, resolve_name(name))


def _function(name: str, function: Any) -> Iterator[str]:
    yield f"### `{name}`"
    call = f"{function.__name__}{_signature(function)}"
    yield fenced("py", textwrap.fill(call, 80, subsequent_indent="    "))
    yield from _docstring(function)


def _signature(function: Any) -> inspect.Signature:
    """Without annotations, whose text differs between versions of Python and of the libraries."""
    given = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in given if p.name != "self"])


def _docstring(documented: Any) -> Iterator[str]:
    about, *parts = re.split(r"^(\w+):\n", inspect.getdoc(documented), flags=re.M)
    yield from map(prose, about.split("\n\n"))
    for title, indented in zip(parts[::2], parts[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title in _LISTS:
            items = (item.split(": ", 1) for item in re.split(r"\n(?! )", body))
            rows = ([names(keys.split(", ")), prose(meaning)] for keys, meaning in items)
            yield table([_LISTS[title], "Meaning"], rows)
        else:
            yield fenced("pycon", body) if title == "Example" else f"**{title}:** {prose(body)}"


def _members(public: type) -> Iterator[list[str]]:
    """Our own methods and properties that have a docstring."""
    members = {
        name: member
        for owner in reversed(public.__mro__)
        if owner.__module__.startswith("ohdsi_lite")
        for name, member in vars(owner).items()
        if not name.startswith(("_", "model_"))
    }
    for name, member in members.items():
        is_property = isinstance(member, property | cached_property)
        function = getattr(member, "__func__", member)
        if (is_property or inspect.isfunction(function)) and function.__doc__:
            called = name if is_property else f"{name}{_signature(getattr(public, name))}"
            yield [f"`{called}`", prose(function.__doc__)]
