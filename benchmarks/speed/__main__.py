"""How long does a whole study take, where does the time go, and what do the peers need?

    python -m benchmarks.speed STUDY.toml CDM [PART ...] [--hades COMMAND] [--memory-limit SIZE]

The parts are compile, stages, threads, iteration, peers and vectors; the default is all of them.
The study's first analysis must be a cohort method. Run it on an idle machine, under Linux.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.speed import commands, peers, vectors

PARTS = {
    "compile": commands.compile_time,
    "stages": commands.stages,
    "threads": commands.threads,
    "iteration": commands.iteration,
    "peers": peers.compare,
    "vectors": vectors.count_instructions,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("study", type=Path)
    parser.add_argument("cdm", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--hades", metavar="COMMAND", help="runs the same study in your HADES")
    parser.add_argument("--threads", type=int, default=1, help="for the stages")
    parser.add_argument("--memory-limit", metavar="SIZE", help="for the stages")
    job = parser.parse_args()
    if unknown := set(job.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        job.folder = Path(folder)
        for name in job.parts or PARTS:
            print(f"\n## {name}\n", flush=True)
            PARTS[name](job)


if __name__ == "__main__":
    main()
