"""What the demo study finds over several seeds: python -m benchmarks.demo_seeds [SEEDS]"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

import ohdsi_lite
from ohdsi_lite.results.store import open_results


def findings(seed: int, folder: Path) -> pd.DataFrame:
    made, out = ohdsi_lite.simulate(folder, seed=seed), folder / "results"
    ohdsi_lite.run_study(made.study, cdm=made.cdm, out=out)
    ohdsi_lite.unblind(out, reason="A benchmark")
    with open_results(out) as results:
        asked = results["estimate"].query("true_rr.isna()").set_index(["analysis", "outcome"])
        table = asked[["rr", "p", "cal_rr", "cal_ci_95_lb", "cal_ci_95_ub", "cal_p"]].unstack()
        table.columns = [f"{outcome} {measure}" for measure, outcome in table.columns]
        checks = results["diagnostic"].groupby(["analysis", "name"]).value.first().unstack()
        positives = results["calibration"].set_index("analysis").n_positive
        return table.join(checks[["shared_balance", "ease"]]).join(positives)


def main() -> None:
    tables = []
    for seed in range(1, 1 + int(sys.argv[1] if sys.argv[1:] else 10)):
        with tempfile.TemporaryDirectory() as folder:
            tables.append(findings(seed, Path(folder)))
    ranges = pd.concat(tables).groupby("analysis").agg(["min", "max"])
    print(ranges.T.unstack().to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
