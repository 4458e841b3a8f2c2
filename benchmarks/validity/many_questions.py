"""False findings among many questions, which share the error of one calibration.

python -m benchmarks.validity.many_questions [RUNS]
"""

import sys

import numpy as np
import pandas as pd

from ohdsi_lite.results.multiplicity import with_q_values
from ohdsi_lite.stats.calibration import fit_calibration

OUTCOMES, CONTROLS, REAL_RR = 20, 50, 3.0


def study(rng: np.random.Generator, real: int) -> pd.DataFrame:
    """The first `real` outcomes have an effect. Every estimate has a bias of N(0.1, 0.15)."""
    se = rng.uniform(0.05, 0.35, OUTCOMES + CONTROLS)
    log_rr = rng.normal(0.1, np.hypot(se, 0.15)) + np.log(REAL_RR) * (np.arange(se.size) < real)
    rows = pd.DataFrame({"log_rr": log_rr, "se_log_rr": se, "true_log_rr": 0.0})
    fit = fit_calibration(rows.assign(family=rows.index)[OUTCOMES:])
    found = fit.apply(log_rr[:OUTCOMES], se[:OUTCOMES])
    asked = found.assign(
        analysis="a",
        exposure_id="e",
        outcome=found.index,
        verdict="open",
        status="estimated",
        cal_ci_95_lb=np.exp(found.cal_log_lb),
        cal_ci_95_ub=np.exp(found.cal_log_ub),
    )
    return with_q_values(asked, {})


def main(runs: int) -> None:
    print("real effects, rule, studies with a false finding, false findings, their share, power")
    for real in (0, 5):
        rng = np.random.default_rng(real)
        studies = [study(rng, real) for _ in range(runs)]
        for rule in ("cal_p", "cal_q"):
            found = np.array([each[rule] < 0.05 for each in studies])
            false = found[:, real:].sum(axis=1)
            share = (false / np.maximum(found.sum(axis=1), 1)).mean()
            power = f"{found[:, :real].mean():.1%}" if real else "-"
            print(
                f"{real}, {rule}, {(false > 0).mean():.1%}, {false.mean():.2f}, {share:.1%},", power
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
