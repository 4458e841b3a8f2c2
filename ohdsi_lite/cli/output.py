"""Printing: answers go to standard output; progress, warnings and faults to standard error."""

import errno
import functools
import io
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import typer

from ohdsi_lite.cli.signals import StoppedError, StoppingOnSignals
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Advance, Progress

if TYPE_CHECKING:
    import pandas as pd

    from ohdsi_lite.report.blocks import Block

INPUT_FAULT = 2
SYSTEM_FAULT = 1
MAX_FAULTS_SHOWN = 100

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_any_letter() -> None:
    """A pipe on Windows has a code page of 256 letters. Any other is then written as its escape."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def for_shell(*words: object, windows: bool = os.name == "nt") -> str:
    """Words to paste. On Windows, in the double quotes that both cmd and PowerShell read."""
    texts = list(map(str, words))
    if not windows:
        return shlex.join(texts)
    return " ".join(text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"' for text in texts)


def say(text: str = "", *, err: bool = False) -> None:
    """Names from a study or a CDM cannot steer the terminal."""
    typer.echo(_CONTROL_CHARACTERS.sub("?", text), err=err)


def say_json(document: Any) -> None:
    typer.echo(json.dumps(_plain(document), indent=1, allow_nan=False, default=str))


def show(blocks: "Iterable[Block]") -> None:
    from ohdsi_lite.report.blocks import as_text

    if text := as_text(blocks):
        say(text + "\n")


def warn(*messages: str | None) -> None:
    for message in filter(None, messages):
        say(f"Warning: {message}", err=True)


class _Result(Protocol):
    @property
    def warnings(self) -> Sequence[str]: ...

    def answer(self) -> "Iterable[Block]": ...


def say_result(result: _Result, record: Any, as_json: bool, **files: Path | None) -> None:
    """How the commands on a table end. `files` are those written, by their kind."""
    warn(*result.warnings)
    say_json(record) if as_json else show(result.answer())
    for kind, path in files.items():
        if path:
            say(f"{kind}: {path}", err=as_json)


def say_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """For data, whose signs `show` would make plain."""
    lines = [list(headers), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(map(str.ljust, line, widths)).rstrip())


def ratio_records(rows: "pd.DataFrame") -> list[dict[str, Any]]:
    """A ratio's lower bound of 0 is an unbounded side, which JSON gives as null."""
    ours = ("ci_95_lb", "cal_ci_95_lb", "loo_cal_ci_95_lb", "without_ci_95_lb")
    bounds = {name: rows[name].where(rows[name] > 0) for name in ours if name in rows}
    return rows.assign(**bounds).to_dict("records")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def explaining_faults(verb: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(verb)
    def explained(**options: Any) -> None:
        try:
            with StoppingOnSignals():
                verb(**options)
        except StoppedError as error:
            say(str(error), err=True)
            raise typer.Exit(error.exit_code) from None
        except InputError as error:
            _fail(error.faults, INPUT_FAULT, options.get("as_json", False), **error.about)
        except BrokenPipeError:
            raise
        except OSError as error:
            advice = ". Make room on the disk, and run again." * (error.errno in _DISK_FULL)
            _fail([f"{error}{advice}"], SYSTEM_FAULT, options.get("as_json", False))

    return explained


def _fail(faults: list[str], code: int, as_json: bool, **about: object) -> None:
    if len(faults) == 1:
        say(f"Error: {faults[0]}", err=True)
    else:
        say(f"Error: there are {len(faults):,} faults to mend.", err=True)
        for fault in faults[:MAX_FAULTS_SHOWN]:
            say(f"  - {fault}", err=True)
        if len(faults) > MAX_FAULTS_SHOWN:
            say(f"  ... and {len(faults) - MAX_FAULTS_SHOWN:,} more.", err=True)
    if as_json:
        say_json({"faults": faults} | about)
    raise typer.Exit(code)


class Lines(Progress):
    """For logs: a line as each stage first starts, and each warning once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    @contextmanager
    def stage(self, label: str, total: int | None = None) -> Iterator[Advance]:
        if label not in self._said:
            self._said.add(label)
            say(f"{label} ...", err=True)
        yield lambda _: None

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)


class Bars(Progress):
    """For a terminal. Warnings wait until the bars have gone."""

    def __init__(self) -> None:
        import rich.console
        import rich.progress

        self.warnings: list[str] = []
        self.bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            console=rich.console.Console(stderr=True),
            transient=True,
            refresh_per_second=5,
        )

    @contextmanager
    def stage(self, label: str, total: int | None = None) -> Iterator[Advance]:
        task = self.bars.add_task(label, total=total)
        try:
            yield lambda done: self.bars.advance(task, done)
        finally:
            self.bars.remove_task(task)

    def warn(self, message: str) -> None:
        self.warnings.append(message)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Lines()
        return
    progress = Bars()
    try:
        with progress.bars:
            yield progress
    finally:
        warn(*dict.fromkeys(progress.warnings))
