"""CPU time of the self-controlled cohort, case-control and case-crossover designs.

python -m benchmarks.case_designs_speed
"""

import time
from dataclasses import replace

import numpy as np

from testbed.case_worlds import NO_BIAS, VARIANTS, World, prepare

PEOPLE, OUTCOMES = 100_000, 20


def main() -> None:
    for rate in (6e-6, 6e-5):
        world = World(replace(NO_BIAS, rate=rate), np.random.default_rng(1), PEOPLE)
        data, outcomes = world.data(world.end), [world.outcome(1) for _ in range(OUTCOMES)]
        print(f"{len(world.eras):,} eras, {outcomes[0].moments.size:,} events an outcome")
        for design, variants in VARIANTS.items():
            for variant, settings in variants.items():
                # The first use compiles the kernels and builds the pool that exposures share.
                prepare(data, design, **settings).sample(outcomes[0]).estimate(detailed=False)
                started = time.process_time()
                study = prepare(data, design, **settings)
                prepared = time.process_time()
                for sample in map(study.sample, outcomes):
                    sample.diagnose(detailed=False)
                    sample.estimate(detailed=False)
                each = (time.process_time() - prepared) / OUTCOMES
                print(
                    f"  {design}, {variant}: {1000 * (prepared - started):.0f} ms an exposure, "
                    f"{1000 * each:.1f} ms an outcome"
                )


if __name__ == "__main__":
    main()
