"""Is anything lost when a command is killed, stopped, run twice, or left without disk or server?

    sudo mount -t tmpfs -o size=64m tmpfs DIR
    python -m benchmarks.faults --small-disk DIR [--only WORD ...] [--moments 30] [--seed 0]

A fault is survived if the command ends without a traceback and says why, the folder meanwhile
holds the old output, the new or none, and the same command again gives every table of an
undisturbed run and leaves no stray file. Exits with 1 otherwise. For Linux.
"""

import argparse
import gc
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from ohdsi_lite.cli.main import app
from ohdsi_lite.errors import InputError
from testbed import studies
from testbed.commands import command
from testbed.outputs import differing, leftovers, stored
from testbed.servers import running_postgres

PATIENCE_SECONDS = 300
STUDY = studies.STUDY.partition("\n[analyses.stratified]")[0].replace(
    'method = "none" }', 'method = "match" }'
)
FEWER = ("[controls]", "[controls]\npositive_effect_sizes = [2]\nmin_events_to_model = 45")
# Moments too short to be hit by chance, by the file that is then being written.
WRITING = [
    "private/store.lock",
    "private/.store.duckdb.*",
    "private/.store.duckdb.*/*.wal",
    "private/store.duckdb.wal",
    ".results.duckdb.*",
    ".results.duckdb.*/*.wal",
    "results.duckdb",
    ".report.html*",
]


class Child:
    """The command line in a fork of this process, which spares each trial the imports."""

    def __init__(self, words):
        self._said = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = multiprocessing.get_context("fork").Process(target=self._run, args=[words])
        gc.freeze()  # Or the fork would copy all memory as it first collects garbage.
        self.process.start()

    def _run(self, words):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for stream in (1, 2):
            os.dup2(self._said.fileno(), stream)
        app([str(word) for word in words])

    def cpu_seconds(self):
        """A clock that other programs do not move."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def reaches(self, moment):
        while self.process.is_alive():
            if moment(self):
                return True
            time.sleep(0.001)
        return False

    def end(self):
        self.process.join(PATIENCE_SECONDS)
        code = self.process.exitcode
        self.process.kill()
        with self._said as said:
            said.seek(0)
            return code, said.read()


class Job:
    """A command that writes into `place`, which starts as a copy of `start`."""

    def __init__(self, place, words, start=None, output=None):
        self.place, self.words, self._start, self._output = place, words, start, output
        self.reset()
        self._old = self._read()
        command(*words)  # Loads all that the command needs.
        self._new = self._read()
        self.bytes = sum(file.stat().st_size for file in place.rglob("*"))
        self.reset()
        before = os.times()
        Child(words).end()
        self.seconds = sum(os.times()[2:4]) - sum(before[2:4])

    def reset(self):
        shutil.rmtree(self.place, ignore_errors=True)
        shutil.copytree(self._start, self.place) if self._start else self.place.mkdir()

    def complaint(self, code, said, mend=lambda: None):
        """What is wrong with this ending, if anything."""
        advice = {1: "Error: ", 2: "Error: ", 130: "Stopped.", 143: "Stopped."}
        is_clear = code in (0, -signal.SIGKILL) or (code in advice and advice[code] in said)
        mend()
        if "Traceback" in said or not is_clear:
            return f"ended with {code}: {said[-1500:]}"
        meanwhile = self._read()
        allowed = [self._new] if code == 0 else [self._new, self._old, None]
        if not any(_same(meanwhile, each) for each in allowed):
            return f"ended with {code}, and left neither the old output nor the new"
        if code >= 0 and (stray := leftovers(self.place)):
            return f"ended with {code}, and left {stray}"
        if code != 0:
            code, said = Child(self.words).end()
        if code != 0:
            return f"did not resume: {said[-1500:]}"
        if not _same(self._read(), self._new):
            return "gave other results"
        if not (self._output or (self.place / "report.html").exists()):
            return "wrote no report"
        return f"left {stray}" if (stray := leftovers(self.place)) else None

    def _read(self):
        with suppress(FileNotFoundError):
            if self._output:
                return self._output(self.place)
            (self.place / "results.duckdb").stat()
            try:
                return stored(self.place)
            except InputError as error:
                return str(error)
        return None


def _same(first, second):
    if isinstance(first, dict) and isinstance(second, dict):
        return not differing(first, second)
    return type(first) is type(second) and first == second


class Drill:
    def __init__(self, folder, moments, seed):
        self.folder, self.moments, self.random = folder, moments, random.Random(seed)
        self.endings, self.failures = defaultdict(Counter), Counter()
        self.cdm = studies.small_cdm(1000).write(folder / "cdm")
        self.study = studies.write_study(folder, FEWER, text=STUDY)
        self.blinded = folder / "blinded"
        command("run", self.study, "--cdm", self.cdm, "--out", self.blinded)

    def run(self, place, *source):
        source = source or ("--cdm", self.cdm)
        return Job(place, ["run", self.study, *source, "--out", place, "--threads", 2])

    def unblind(self, place):
        words = ["unblind", place, "--reason", "A drill", "--override", "--threads", 2]
        return Job(place, words, self.blinded)

    def note(self, fault, job, code, said, **more):
        self.endings[fault][code] += 1
        if complaint := job.complaint(code, said, **more):
            self.failures[fault] += 1
            print(f"{fault}: {complaint}\n", flush=True)

    def signal_at(self, fault, job, number, moment):
        """Tries again where the command ends before the moment is seen."""
        for _ in range(3):
            job.reset()
            child = Child(job.words)
            if reached := child.reaches(moment or self._any_moment(job)):
                os.kill(child.process.pid, number)
            ending = child.end()
            if reached:
                return self.note(fault, job, *ending)
        return print(f"{fault}: a moment was missed", flush=True)

    def _any_moment(self, job):
        seconds = self.random.uniform(0.03, job.seconds)
        return lambda child: child.cpu_seconds() >= seconds

    def kills(self):
        run, unblind = self.run(self.folder / "run"), self.unblind(self.folder / "unblind")
        for job in (run, unblind):
            for _ in range(self.moments):
                self.signal_at(f"SIGKILL, {job.words[0]}", job, signal.SIGKILL, None)
        for name in WRITING:
            appears = lambda _, name=name: any(run.place.glob(name))  # noqa: E731
            self.signal_at("SIGKILL, as a file appears", run, signal.SIGKILL, appears)

    def stops(self):
        run = self.run(self.folder / "run")
        for number in (signal.SIGINT, signal.SIGTERM):
            for _ in range(self.moments // 3):
                self.signal_at(f"{number.name}, run", run, number, None)

    def twins(self):
        run = self.run(self.folder / "run")
        for moment in (lambda _: True, lambda _: True, self._any_moment(run)):
            run.reset()
            first = Child(run.words)
            first.reaches(moment)
            second = Child(run.words)
            winner, loser = sorted([first.end(), second.end()])
            self.note("Two runs on one folder", run, *(winner if winner[0] else loser))

    def postgres(self):
        with running_postgres() as server:
            site = server.load(self.cdm).site_file(self.folder)
            run = self.run(self.folder / "run", "--site", site)
            for mode in ("fast", "immediate") * 3:
                run.reset()
                child, wait = Child(run.words), self.random.uniform(0.05, run.seconds / 3)
                child.reaches(lambda c, wait=wait: c.cpu_seconds() >= wait and server.is_busy())
                server.stop(mode)
                self.note("PostgreSQL stopped in a query", run, *child.end(), mend=server.start)

    def disk(self, disk):
        place, ballast = disk / "out", disk / "ballast"
        for job in self._writers(place):
            shares = (0, 0.5, 0.9) if job.words[0] != "run" else (0, 0.002, 0.05, 0.2, 0.5, 0.9)
            for share in shares:
                job.reset()
                with ballast.open("wb") as file:
                    size = shutil.disk_usage(disk).free - int(share * job.bytes)
                    os.posix_fallocate(file.fileno(), 0, size)
                ending = Child(job.words).end()
                self.note(f"Full disk, {job.words[0]}", job, *ending, mend=ballast.unlink)
        shutil.rmtree(place)

    def _writers(self, place):
        def writing(name, *words, read=Path.read_bytes):
            return Job(place, [*words, place / name], output=lambda _: read(place / name))

        bundle, estimates = self.folder / "site.zip", self.folder / "estimates.csv"
        yield self.run(place)
        yield self.unblind(place)
        opened = shutil.copytree(place, self.folder / "opened")
        command("export", opened, "--site-name", "Site", "--out", bundle)
        rows = stored(opened)["estimate"].query("true_rr == 1").assign(true_log_rr=0)
        rows[["log_rr", "se_log_rr", "true_log_rr"]].to_csv(estimates, index=False)
        yield writing("study.zip", "pack", self.study, "--out")
        yield writing("site.zip", "export", opened, "--site-name", "Site", "--out")
        yield Job(place, ["combine", bundle, "--out", place])
        yield writing("cdm.duckdb", "load", self.cdm, "--out", read=_people)
        yield writing("calibrated.csv", "calibrate", estimates, "--out")
        yield writing("report.html", "calibrate", estimates, "--report", read=_is_whole_page)


def _people(file):
    file.stat()
    return command("query", file, "SELECT count(*) FROM condition_occurrence").stdout


def _is_whole_page(file):
    return file.read_text().rstrip().endswith("</html>")


def main():
    kinds = ["kills", "stops", "twins", "postgres", "disk"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--small-disk", type=Path, help="an empty file system to fill")
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--moments", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    disk = asked.small_disk
    if "disk" in asked.only and not (disk and disk.is_mount() and not any(disk.iterdir())):
        parser.error("--small-disk must be an empty file system of its own, since it is filled")
    with tempfile.TemporaryDirectory() as folder:
        drill = Drill(Path(folder), asked.moments, asked.seed)
        for kind in asked.only:
            drill.disk(disk) if kind == "disk" else getattr(drill, kind)()
    print(f"{'Fault':32}{'Survived':>10}  Exit codes")
    for fault, codes in drill.endings.items():
        survived = f"{codes.total() - drill.failures[fault]} of {codes.total()}"
        print(f"{fault:32}{survived:>10}  {dict(codes)}")
    sys.exit(1 if drill.failures else 0)


if __name__ == "__main__":
    main()
