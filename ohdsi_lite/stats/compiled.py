"""How numerical kernels are compiled."""

import re
import threading
from collections.abc import Callable
from functools import cache, update_wrapper
from pathlib import Path
from typing import Any, TypeVar, cast

from ohdsi_lite.io.digest import file_digest, short_digest
from ohdsi_lite.io.resources import PACKAGE

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(**options: Any) -> Callable[[Function], Function]:
    """Compile on first use, release the GIL, and keep the machine code for the next run."""
    compiler = {"nogil": True, "no_cfunc_wrapper": True, **options}

    def compile_lazily(function: Function) -> Function:
        return cast(Function, _Kernel(function, compiler))

    return compile_lazily


class _Kernel:
    """Stands for numba's dispatcher, within other kernels too, and loads numba only when used."""

    _making = threading.Lock()

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options
        self._dispatcher: Any = None
        update_wrapper(self, function)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return (self._dispatcher or self._made())(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._made(), name)

    def __reduce__(self) -> str:
        return self._function.__name__

    def _made(self) -> Any:
        with self._making:
            if self._dispatcher is None:
                import numba

                function = self._function
                # Numba watches only the kernel's own file, and its cache outlives an upgrade.
                function.__qualname__ += f"_{_digest_of(Path(function.__code__.co_filename))}"
                try:
                    self._dispatcher = numba.njit(cache=True, **self._options)(function)
                except RuntimeError:  # a read-only install with no writable home has no cache
                    self._dispatcher = numba.njit(**self._options)(function)
        return self._dispatcher


@cache
def _digest_of(file: Path) -> str:
    """Follows the file, and all the statistics that it imports, however indirectly."""
    names = re.findall(r"^from ohdsi_lite\.(\S*stats\S*) import", file.read_text("utf-8"), re.M)
    paths = [PACKAGE / f"{name.replace('.', '/')}.py" for name in names]
    return short_digest(file_digest(file), [_digest_of(path) for path in paths if path.is_file()])
