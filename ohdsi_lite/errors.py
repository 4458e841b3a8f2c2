"""The two ways in which work stops short without being a bug."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Faults in what the user gave. Each says where it is and what to do.

    Attributes:
        faults: A message for each fault.
        about: What else is known of the input, which `--json` prints beside the faults.

    Example:
        >>> try:
        ...     check_study("study.toml")
        ... except InputError as error:
        ...     print(*error.faults)
    """

    def __init__(self, faults: str | Iterable[str]) -> None:
        self.faults = [faults] if isinstance(faults, str) else list(dict.fromkeys(faults))
        self.about: dict[str, object] = {}
        super().__init__("\n".join(self.faults))

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows: the fault is in the input, so our call stack is only noise."""
        return [f"InputError: {fault}" for fault in self.faults]


class NotEstimableError(Exception):
    """The data cannot answer one question. Its reason is a result, and the study goes on."""


@contextmanager
def needing_extra(what: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if (error.name or "").startswith("ohdsi_lite"):
            raise
        raise InputError(
            f"{what} needs a package that is not installed ({error.name or error}). "
            f'Install ohdsi-lite with its extra: pip install "ohdsi-lite[{extra}]"'
        ) from None
