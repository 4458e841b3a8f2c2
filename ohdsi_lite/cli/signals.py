"""Ctrl-C, and a scheduler's SIGTERM: clear up, say so, and exit as shells expect."""

import _thread
import logging
import os
import signal
import sys
import threading
from contextlib import suppress

_STOPPING = b"\nStopping. Press Ctrl-C again to stop at once.\n"
_RETRY_SECONDS = 0.05


class StoppedError(Exception):
    def __init__(self, number: int) -> None:
        super().__init__("Stopped. Run the same command again: a study goes on where it stopped.")
        self.exit_code = 128 + number


class StoppingOnSignals:
    """Whatever ends the block after a signal leaves it as a StoppedError."""

    def __enter__(self) -> None:
        self._received: int | None = None
        self._retry: threading.Timer | None = None
        self._hook, sys.unraisablehook = sys.unraisablehook, self._stop_again
        self._handlers = {
            number: signal.signal(number, self._stop)
            for number in (signal.SIGINT, signal.SIGTERM)
            if signal.getsignal(number) is not signal.SIG_IGN
        }

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._retry:
            self._retry.cancel()
        sys.unraisablehook = self._hook
        if self._received:
            logging.disable(logging.NOTSET)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        # DuckDB, numba and half-done imports each turn the interruption into an error of their own.
        if kind and self._received:
            raise StoppedError(self._received) from None

    def _stop(self, number: int, _: object) -> None:
        for each in self._handlers:  # Clearing up waits for the threads; being killed is as safe.
            signal.signal(each, signal.SIG_DFL)
        if not self._received:
            self._received = number
            logging.disable()  # SQLAlchemy logs the interruption with a traceback.
            with suppress(OSError):
                os.write(2, _STOPPING)  # The signal may have come in the middle of a print.
        raise KeyboardInterrupt

    def _stop_again(self, ignored: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised while it collects garbage."""
        if self._received and ignored.exc_type is KeyboardInterrupt:
            signal.signal(self._received, self._stop)
            self._retry = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main, [self._received])
            self._retry.start()
        else:
            self._hook(ignored)
