"""How long jobs say where they are. The command line draws bars; programs get silence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]


class Progress:
    @contextmanager
    def stage(self, label: str, total: int | None = None) -> Iterator[Advance]:
        yield lambda _: None

    def warn(self, message: str) -> None:
        """Something that the user should know, and that does not stop the job."""
