"""Ctrl-C, and a scheduler's SIGTERM: clear up, say so, and exit as shells expect."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STOPPING = b"\nStopping. Press Ctrl-C again to stop at once.\n"


class StoppedError(Exception):
    def __init__(self, number: int) -> None:
        super().__init__("Stopped. Run the same command again: a study goes on where it stopped.")
        self.exit_code = 128 + number


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    received: list[int] = []
    before = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if (handler := signal.getsignal(number)) is not signal.SIG_IGN
    }

    def stop(number: int, _: object) -> None:
        received.append(number)
        for each in before:  # Clearing up waits for the threads. Being killed loses no more.
            signal.signal(each, signal.SIG_DFL)
        with suppress(OSError):
            os.write(2, _STOPPING)  # The signal may have come in the middle of a print.
        raise KeyboardInterrupt

    try:
        for number in before:
            signal.signal(number, stop)
        yield
    except BaseException:
        # DuckDB, numba and half-done imports each turn the interruption into an error of their own.
        if received:
            raise StoppedError(received[0]) from None
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
