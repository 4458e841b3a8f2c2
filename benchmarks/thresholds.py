"""CPU seconds of a threshold analysis and of its report, on simulated people.

Usage: python -m benchmarks.thresholds [ROWS ...]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from ohdsi_lite.prediction.thresholds.thresholds import thresholds
from ohdsi_lite.prediction.thresholds.view import thresholds_page
from testbed.risks import HORIZON, simulate_risks


def main(sizes: list[int]) -> None:
    thresholds(simulate_risks(500), HORIZON)
    print(f"Imports and compiling: {time.process_time():.1f} s")
    print("      rows  tables, s  six plots and page, s  page, kB  peak, MB")
    for rows in sizes:
        people = simulate_risks(rows)
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            result = thresholds(people, HORIZON)
            analysed = time.process_time()
            size = thresholds_page(result).write(Path(folder, "report.html")).stat().st_size
            drawn = time.process_time()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{rows:10,} {analysed - start:10.2f} {drawn - analysed:22.2f} "
            f"{size / 1000:9.0f} {peak:9.0f}"
        )


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [10_000, 100_000])
