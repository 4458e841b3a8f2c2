"""Calling pure functions on the workers of a Dask scheduler."""

import io
import pickle
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from ohdsi_lite.errors import InputError, NotEstimableError, needing_extra
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.run import worker

Value = TypeVar("Value")

CONNECT_SECONDS = 10
_QUIET_SECONDS = 30  # without a worker, before the user is told
# Calls under way for each thread of the cluster. A comparison's analyses wait for one model.
_CALLS_A_THREAD = 4
_LEAST_THREADS = 2
_MOST_CALLS = 512
_KEPT = "Finished steps are kept."
_SAME = "Install the same version and libraries on every machine of the cluster."
_SETTINGS = {
    "distributed.diagnostics.computations.nframes": 0,  # or the caller's source code is sent
    "distributed.admin.large-graph-warning-threshold": "1PB",
}


class _Shared:
    """A value that is sent once, when a call first holds it, and dropped with the last one."""

    def __init__(self, make: Callable[[], object]) -> None:
        self.make: Callable[[], object] | None = make
        self.lock = threading.Lock()
        self.future: Any = None


class Cluster:
    """Any thread may call. Dask runs the calls of a lost worker again, on another."""

    def __init__(self, client: Any, address: str, progress: Progress) -> None:
        self._client, self._address, self._progress = client, address, progress
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._counted_at, self._is_empty = time.monotonic(), False
        self._refuse_other_releases()
        threads = sum(client.nthreads().values())
        if not threads:
            self._say_empty()
        # A cluster that starts its workers on demand goes by the calls that wait.
        wanted = _CALLS_A_THREAD * max(threads, _LEAST_THREADS) if threads else _MOST_CALLS // 4
        self.width = min(wanted, _MOST_CALLS)
        self._shared: WeakValueDictionary[str, _Shared] = WeakValueDictionary()
        self._recent: deque[_Shared] = deque(maxlen=2 * self.width)

    def shared(self, key: str, make: Callable[[], Value]) -> Value:
        """A stand-in for a large value that many calls read. Only a worker can look inside it."""
        with self._lock:
            found = self._shared.setdefault(key, _Shared(make))
            self._recent.append(found)
        return cast(Value, found)

    def call(self, kind: str, function: Callable[..., Value], *arguments: Any) -> Value:
        """Dask learns how long each `kind` of call takes."""
        content, held = _pickled((function, arguments), self._sent)
        futures = {each.key: each for each in held}
        sent = worker.release(), content, list(futures), *futures.values()
        future = self._submit(kind, worker.work, *sent)
        del content, sent
        answer = self._wait(future)
        if isinstance(answer, str):
            raise InputError(f"A worker that joined {self._address} {_differs(answer)} {_SAME}")
        value = pickle.loads(worker.unpacked(answer))
        if isinstance(value, InputError | NotEstimableError):
            raise value
        return cast(Value, value)

    def stop(self) -> None:
        """Frees the threads that wait for a call."""
        self._stopped.set()

    def _sent(self, shared: _Shared) -> Any:
        """As a task, and not scattered: the scheduler can then replace a copy that is lost."""
        with shared.lock:
            if shared.make:
                content, _ = _pickled(shared.make(), self._sent)
                shared.future, shared.make = self._submit("input", bytes, content), None
        return shared.future

    def _submit(self, kind: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._stopped.is_set() or self._client.status != "running":
            raise self._lost()
        key = f"{kind}-{uuid.uuid4().hex}"
        return self._client.submit(function, *arguments, key=key, pure=False)

    def _wait(self, future: Any) -> bytes | str:
        from distributed import KilledWorker

        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        try:
            while not done.wait(0.5):
                if self._stopped.is_set() or self._client.status != "running":
                    raise self._lost()
                self._count_workers()
            return future.result()
        except KilledWorker:
            raise InputError(
                f"Several workers of {self._address} died on one task, most likely for lack of "
                f"memory. Read their logs, give each more, and run again. {_KEPT}"
            ) from None
        except (CancelledError, OSError):
            raise self._lost() from None

    def _lost(self) -> InputError:
        return InputError(f"The scheduler at {self._address} was lost. Run again. {_KEPT}")

    def _count_workers(self) -> None:
        with self._lock:
            if time.monotonic() - self._counted_at < _QUIET_SECONDS:
                return
            self._counted_at = time.monotonic()
        if self._client.nthreads():
            self._is_empty = False
        elif not self._is_empty:
            self._say_empty()

    def _say_empty(self) -> None:
        self._is_empty = True
        self._progress.warn(f"The cluster at {self._address} has no worker. The run waits for one.")

    def _refuse_other_releases(self) -> None:
        """Each call checks again, for the workers that join later."""
        try:
            self._client.run_on_scheduler(worker.version)
        except (ImportError, AttributeError):
            raise InputError(
                f"The scheduler at {self._address} lacks this version of ohdsi-lite. {_SAME}"
            ) from None
        found = self._client.run(worker.release, on_error="return")
        faults = [
            f"The worker {address} {_differs(release)}"
            for address, release in sorted(found.items())
            if release != worker.release() and not isinstance(release, OSError)  # it has just left
        ]
        if faults:
            more = f" Other workers that differ: {len(faults) - 1:,}." * (len(faults) > 1)
            raise InputError(f"{faults[0]}{more} {_SAME}")


def _differs(release: object) -> str:
    has = f"has ohdsi-lite {release}" if isinstance(release, str) else "lacks this ohdsi-lite"
    return f"{has}, and this run has {worker.release()}."


def _pickled(value: object, sent: Callable[[_Shared], Any]) -> tuple[bytes, list[Any]]:
    """Packed, with the futures of the shared values that it refers to."""
    writer = _writer()(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    writer.sent, writer.held = sent, []
    writer.dump(value)
    return worker.packed(file.getbuffer()), writer.held


@cache
def _writer() -> Any:
    """Unlike `pickle`, it takes the closures that a design hands over as `Shared` work."""
    import cloudpickle

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> str | None:
            if not isinstance(value, _Shared):
                return None
            self.held.append(future := self.sent(value))
            return str(future.key)

    return Writer


@contextmanager
def connected(address: str | None, progress: Progress) -> Iterator[Cluster | None]:
    if address is None:
        yield None
        return
    with needing_extra("A cluster", "dask"):
        import dask.config
        from distributed import Client
    with dask.config.set(_SETTINGS):
        with progress.stage("Connecting to the cluster"):
            try:
                client = Client(
                    address, timeout=CONNECT_SECONDS, set_as_default=False, direct_to_workers=False
                )
            except (OSError, TypeError, RuntimeError, ValueError) as error:
                raise InputError(
                    f"No Dask scheduler answers at {address}: {error}. Give the address that "
                    "`dask scheduler` prints, and for tls:// set Dask's certificates."
                ) from None
        with client:
            with progress.stage("Checking the workers"):
                cluster = Cluster(client, address, progress)
            try:
                yield cluster
            finally:
                if client.status == "running":
                    with suppress(OSError):
                        client.run(worker.forget, on_error="ignore")
