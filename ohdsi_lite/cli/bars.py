"""Progress bars, for a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import rich.progress
from rich.console import Console

from ohdsi_lite.cli.output import Lines
from ohdsi_lite.io.progress import Advance


class Bars(Lines):
    def __init__(self) -> None:
        super().__init__()
        self._warnings: list[str] = []
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=5,
        )

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()
        for message in self._warnings:
            super().warn(message)

    @contextmanager
    def stage(self, label: str, total: int | None = None) -> Iterator[Advance]:
        task = self._bars.add_task(label, total=total)
        try:
            yield lambda done: self._bars.advance(task, done)
        finally:
            self._bars.remove_task(task)

    def warn(self, message: str) -> None:
        self._warnings.append(message)
