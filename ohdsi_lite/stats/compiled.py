"""How numerical kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(**options: Any) -> Callable[[Function], Function]:
    """Compile on first use, release the GIL, and keep the machine code for the next run."""

    def compile_lazily(function: Function) -> Function:
        try:
            return cast(Function, numba.njit(nogil=True, cache=True, **options)(function))
        except RuntimeError:  # a read-only install with no writable home has nowhere to cache
            return cast(Function, numba.njit(nogil=True, **options)(function))

    return compile_lazily
