"""After a change to any one setting, does a rerun give what a fresh run gives?

    python -m benchmarks.changed_settings [WORDS ...]

Tries each change of tests/changes.py, or those whose name has one of the words, and compares every
table of the results digit for digit. Exits with 1 if any differs.
"""

import sys
import tempfile
from pathlib import Path

from testbed.changes import CHANGES, Trials, moved
from testbed.outputs import differing

# Only a folder with earlier looks can say this, and it must.
OTHER_LOOKS = "This folder has looks under another protocol."


def main():
    chosen = [c for c in CHANGES if any(word in str(c) for word in sys.argv[1:] or [""])]
    stale = idle = 0
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(Path(folder))
        for change in chosen:
            before, resumed, fresh = trials.results(change)
            if change.path.startswith("surveillance."):
                said = resumed["notice"]
                is_due = said.message.str.startswith(OTHER_LOOKS)
                assert is_due.any(), change
                resumed["notice"] = said[~is_due].reset_index(drop=True)
            if tables := differing(resumed, fresh):
                stale += 1
                print(f"STALE in {', '.join(tables)}: {change}", flush=True)
            elif not moved(before, fresh):
                idle += 1
                print(f"Moved no result on these data: {change}", flush=True)
    print(f"{len(chosen) - stale} of {len(chosen)} changes gave a fresh run's results.")
    print(f"{idle} of them moved no result.")
    sys.exit(1 if stale else 0)


if __name__ == "__main__":
    main()
