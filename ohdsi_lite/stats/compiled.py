"""How numerical kernels are compiled."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from ohdsi_lite.digest import files_digest

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(**options: Any) -> Callable[[Function], Function]:
    """Compile on first use, release the GIL, and keep the machine code for the next run.

    A kernel may use the constants and kernels of its own folder only.
    """

    def compile_lazily(function: Function) -> Function:
        # Numba watches only the kernel's own file, and its cache outlives an upgrade.
        function.__qualname__ += f"_{_digest_of(Path(function.__code__.co_filename).parent)}"
        compiler = {"nogil": True, "no_cfunc_wrapper": True, **options}
        try:
            return cast(Function, numba.njit(cache=True, **compiler)(function))
        except RuntimeError:  # a read-only install with no writable home has nowhere to cache
            return cast(Function, numba.njit(**compiler)(function))

    return compile_lazily


@cache
def _digest_of(folder: Path) -> str:
    return files_digest(folder.glob("*.py"))[:12]
