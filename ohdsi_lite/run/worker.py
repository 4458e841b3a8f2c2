"""What a cluster's worker runs. The scheduler imports it too, so it loads libraries late."""

import gc
import io
import pickle
import struct
import threading
from functools import cache
from typing import Any

from ohdsi_lite.errors import InputError, NotEstimableError
from ohdsi_lite.version import __version__

# Leads all that is sent: a mark, and the sizes before and after compression.
HEADER = struct.Struct("<8sQQ")
MARK = b"ohdsi-lt"
_KEPT = 6

# Shared values, unpacked, since the next call often wants what this one worked out from them.
_kept: dict[str, Any] = {}
_lock = threading.Lock()


def packed(pickled: bytes | memoryview) -> bytes:
    import pyarrow as pa

    squeezed = pa.Codec("zstd", 1).compress(pickled, asbytes=True)
    return HEADER.pack(MARK, len(pickled), len(squeezed)) + squeezed


def unpacked(content: bytes | memoryview) -> bytes:
    import pyarrow as pa

    _, size, length = HEADER.unpack_from(content)
    squeezed = memoryview(content)[HEADER.size : HEADER.size + length]
    return pa.Codec("zstd").decompress(squeezed, size, asbytes=True)


def version() -> str:
    return __version__


def release() -> str:
    """Differs wherever the code, or a library that could change a number, does."""
    from ohdsi_lite.store.cache import code_digest

    return f"{__version__} (build {code_digest()[:12]})"


def work(expected: str, call: bytes, keys: list[str], *shared: bytes) -> bytes | str:
    """The call's packed value or refusal; or, unread, the release of a worker that differs."""
    if release() != expected:
        return release()
    _prepare_process()
    function, arguments = _Reader(call, dict(zip(keys, shared, strict=True))).load()
    try:
        value = function(*arguments)
    except (InputError, NotEstimableError) as refusal:  # Dask would log these as failures
        value = refusal.with_traceback(None)
    answer = packed(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    gc.collect(1)  # an analysis refers to itself, and holds arrays as long as its people
    return answer


def forget() -> None:
    with _lock:
        _kept.clear()


class _Reader(pickle.Unpickler):
    def __init__(self, call: bytes, shared: dict[str, bytes]) -> None:
        super().__init__(io.BytesIO(unpacked(call)))
        self._shared = shared

    def persistent_load(self, key: str) -> Any:
        with _lock:
            value = _kept.pop(key) if key in _kept else pickle.loads(unpacked(self._shared[key]))
            _kept[key] = value
            if len(_kept) > _KEPT:
                del _kept[next(iter(_kept))]
            return value


@cache
def _prepare_process() -> None:
    """As for a local run: threads inside a sum would change its last digits."""
    gc.set_threshold(100_000)  # each sweep of the libraries' objects takes a third of a second
    import scipy.optimize  # noqa: F401  (two threads that load it can get it half made)
    from threadpoolctl import threadpool_limits

    import ohdsi_lite.run.tasks  # noqa: F401  (the limit reaches only libraries that are loaded)

    threadpool_limits(1)
