"""How often differences in risk and in time lost cover the truth, before and after calibration.

python -m benchmarks.validity.absolute_effects [studies]
"""

import sys
import time

from testbed.absolute_risks import FrailWorld, coverage

WORLDS = {
    "no weights": FrailWorld(),
    "ATT weights": FrailWorld(weighted=True),
    "the target raises deaths by half": FrailWorld(death_ratio=1.5),
}
QUESTIONS = [(yearly, ratio) for yearly in (0.002, 0.01, 0.05, 0.3) for ratio in (1, 2)]


def main(studies):
    print("| World | Hazard | Ratio | Risk | Calibrated | Time lost | Calibrated | Empty arm |")
    for seed, (name, world) in enumerate(WORLDS.items()):
        found = coverage(world, QUESTIONS, studies, seed)
        for question, (risk, lost) in zip(QUESTIONS, found, strict=True):
            shares = [f"{share:.1%}" for share in (*risk[:2], *lost[:2], risk[2])]
            print("|", " | ".join(map(str, [name, *question, *shares])), "|", flush=True)
    print(f"{studies:,} studies a cell, in {time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
