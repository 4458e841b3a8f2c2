"""How long jobs say where they are. Terminals and notebooks get bars; programs get silence."""

import html
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

Advance = Callable[[int], None]

SECONDS_BETWEEN_UPDATES = 0.25  # Jupyter drops output that comes too fast.


class Progress:
    """Is told where a long job is, and says nothing. A subclass shows it in a way of its own.

    Methods:
        stage: A context for one stage. It gives a function to call with the units just done.
        warn: Is given what the user should know, and what does not stop the job.

    Example:
        >>> run_study("study.toml", cdm="cdm", out="results", progress=Progress())
    """

    @contextmanager
    def stage(self, label: str, total: int | None = None) -> Iterator[Advance]:
        yield lambda _: None

    def warn(self, message: str) -> None:
        pass


@dataclass(eq=False)
class _Stage:
    label: str
    total: int | None
    done: int = 0

    def as_html(self) -> str:
        amount = f' value="{self.done}" max="{self.total}"' if self.total else ""
        return f"<div><progress{amount}></progress> {html.escape(self.label)}</div>"


class NotebookProgress(Progress):
    """One line, updated in place. Warnings are not repeated, since the result shows them."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._lock = handle, threading.Lock()
        self._stages: list[_Stage] = []
        self._shown_at = 0.0

    @contextmanager
    def stage(self, label: str, total: int | None = None) -> Iterator[Advance]:
        stage = _Stage(label, total)
        with self._lock:
            self._stages.append(stage)
            self._show()
        try:
            yield lambda done: self._advance(stage, done)
        finally:
            with self._lock:
                self._stages.remove(stage)

    def _advance(self, stage: _Stage, done: int) -> None:
        with self._lock:
            stage.done += done
            if time.monotonic() - self._shown_at >= SECONDS_BETWEEN_UPDATES:
                self._show()

    def _show(self) -> None:
        self._shown_at = time.monotonic()
        self._handle.update({"text/html": "".join(s.as_html() for s in self._stages)}, raw=True)


@contextmanager
def watching(asked: Progress | None) -> Iterator[Progress]:
    """The caller's own choice; or else a bar in a notebook, and silence in a program."""
    ipython = sys.modules.get("IPython")
    if asked or not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        yield asked or Progress()
        return
    nothing = {"text/html": ""}
    handle = ipython.display.display(nothing, raw=True, display_id=True)
    try:
        yield NotebookProgress(handle)
    finally:
        handle.update(nothing, raw=True)
