"""A real Dask scheduler and workers on loopback, and a relay that sees what a run sends them."""

import json
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

from ohdsi_lite.run import worker

_ONLY_HERE = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
_START_SECONDS = 120


class Loopback:
    """`workers` has each process by its address, and `client` is for looking on."""

    def __init__(self, folder, count, held):
        from distributed import Client

        def start(name, module, *arguments):
            command = [sys.executable, "-m", f"distributed.cli.{module}", *arguments, *_ONLY_HERE]
            log = held.enter_context((folder / f"{name}.log").open("w"))
            process = held.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            held.callback(process.kill)
            return process

        file = folder / "scheduler.json"
        where = ["--scheduler-file", str(file)]
        self.scheduler = start("scheduler", "dask_scheduler", "--port", "0", *where)
        plain = ["--nthreads", "1", "--no-nanny", "--memory-limit", "0"]
        plain += ["--local-directory", str(folder)]
        named = {
            f"worker{n}": start(f"worker{n}", "dask_worker", "--name", f"worker{n}", *where, *plain)
            for n in range(count)
        }
        self.address = _address_in(file)
        self.client = held.enter_context(Client(self.address, set_as_default=False))
        if count:
            self.client.wait_for_workers(count, timeout=_START_SECONDS)
        joined = self.client.scheduler_info(n_workers=-1)["workers"]
        self.workers = {address: named[about["name"]] for address, about in joined.items()}

    def busy_worker(self, kind):
        """The address of one that has a call of this kind, if any has."""
        for address, keys in self.client.processing().items():
            if any(key.startswith(kind) for key in keys):
                return address
        return None


def _address_in(file):
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError):
            return json.loads(file.read_text())["address"]
        time.sleep(0.05)
    raise TimeoutError(f"the scheduler did not start; see {file.with_suffix('.log')}")


@contextmanager
def loopback(folder, workers=2):
    with ExitStack() as held:
        yield Loopback(folder, workers, held)


class Relay(socketserver.ThreadingTCPServer):
    """Stands between a run and its scheduler. `sent` and `received` have each connection's."""

    daemon_threads = True

    def __init__(self, scheduler):
        super().__init__(("127.0.0.1", 0), None)
        self._port = int(scheduler.rpartition(":")[2])
        self.address = f"tcp://127.0.0.1:{self.server_address[1]}"
        self.sent, self.received = [], []

    def finish_request(self, near, _):
        self.sent.append(sent := bytearray())
        self.received.append(received := bytearray())
        with socket.create_connection(("127.0.0.1", self._port)) as far:
            back = threading.Thread(target=_pass_on, args=(far, near, received), daemon=True)
            back.start()
            _pass_on(near, far, sent)
            back.join()

    def contents(self):
        """All that was sent in compressed form, expanded."""
        for stream in map(bytes, self.sent):
            at = -1
            while (at := stream.find(worker.MARK, at + 1)) >= 0:
                yield worker.unpacked(memoryview(stream)[at:])


def _pass_on(source, sink, kept):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while content := source.recv(2**20):
            kept += content
            sink.sendall(content)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def relay_to(scheduler):
    with Relay(scheduler) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
