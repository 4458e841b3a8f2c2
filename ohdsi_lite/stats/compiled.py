"""How numerical kernels are compiled."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from ohdsi_lite.io.digest import file_digest, short_digest
from ohdsi_lite.io.resources import PACKAGE

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(**options: Any) -> Callable[[Function], Function]:
    """Compile on first use, release the GIL, and keep the machine code for the next run."""

    def compile_lazily(function: Function) -> Function:
        # Numba watches only the kernel's own file, and its cache outlives an upgrade.
        function.__qualname__ += f"_{_digest_of(Path(function.__code__.co_filename))}"
        compiler = {"nogil": True, "no_cfunc_wrapper": True, **options}
        try:
            return cast(Function, numba.njit(cache=True, **compiler)(function))
        except RuntimeError:  # a read-only install with no writable home has nowhere to cache
            return cast(Function, numba.njit(**compiler)(function))

    return compile_lazily


@cache
def _digest_of(file: Path) -> str:
    """Follows the file, and all the statistics that it imports, however indirectly."""
    names = re.findall(r"^from ohdsi_lite\.(\S*stats\S*) import", file.read_text("utf-8"), re.M)
    paths = [PACKAGE / f"{name.replace('.', '/')}.py" for name in names]
    return short_digest(file_digest(file), [_digest_of(path) for path in paths if path.is_file()])
