"""CPU time and memory of validating risk models, beside lifelines and scikit-survival.

python -m benchmarks.prediction speed [ROWS]     a file of risks; a million rows by default
python -m benchmarks.prediction peers [ROWS]     the same measures by each library installed
python -m benchmarks.prediction refits [CSV]     500 refits, on R's `rotterdam` if given
python -m benchmarks.prediction coverage [RUNS]  how often the analytic intervals hold the truth
python -m benchmarks.prediction hard [RUNS]      the same with deaths and unequal loss to follow-up
python -m benchmarks.prediction verdicts [RUNS]  how often right and wrong risks are said to hold
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import ohdsi_lite
from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.prediction.outcomes import allow_for_losses
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.performance import Performance
from ohdsi_lite.prediction.stats.predictions import Predictions
from ohdsi_lite.prediction.validate.result import verdict
from testbed.risks import HORIZON, simulate_deaths, simulate_risks

REFITS = 500
ROTTERDAM = {
    "horizon": 5,
    "predictors": {
        "size": {"levels": ["<=20", "20-50", ">50"]},
        "nodes": {"cap_centile": 99, "knots": [0, 1, 9]},
        "grade": {"cuts": [2]},
        "pgr": {"cap_centile": 99, "knots": [0, 41, 486]},
    },
}


def timed(label: str, work: Callable[[], object]) -> None:
    started = time.process_time()
    value = work()
    shown = f" = {value:.4f}" if isinstance(value, float) else ""
    print(f"{label}{shown}: {time.process_time() - started:.3f} s", flush=True)


def speed(rows: str = "1000000") -> None:
    """The whole command, from starting Python to printing."""
    people = simulate_risks(int(rows))[["time", "event", "risk"]]
    ohdsi_lite.validate(people[:500], HORIZON)  # compiles the kernels
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "risks.csv"
        people.to_csv(file, index=False)
        command = [sys.executable, "-m", "ohdsi_lite", "validate", str(file), "--horizon", "5"]
        for options in (["--json"], ["--report", f"{folder}/report.html"]):
            run = subprocess.Popen(
                [*command, "--threshold", "0.2", *options], stdout=subprocess.DEVNULL
            )
            _, status, used = os.wait4(run.pid, 0)
            if status:
                sys.exit("validate failed")
            seconds, peak = used.ru_utime + used.ru_stime, used.ru_maxrss / 1024
            print(f"validate {options[0]}, {len(people):,} rows: {seconds:.1f} s, {peak:.0f} MB")


def peers(rows: str = "20000") -> None:
    people = simulate_risks(int(rows))
    times, event, risk = (
        people.time.to_numpy(),
        people.event.to_numpy() == 1,
        people.risk.to_numpy(),
    )
    cut, case = np.minimum(times, HORIZON), event & (times <= HORIZON)

    def ours(metric: str) -> float:
        outcomes = AtHorizon(FollowUp(times, event), HORIZON)
        return Performance(outcomes, Predictions.of_risks(risk)).interval(metric).estimate

    ours("harrell_c")
    for metric in ("harrell_c", "uno_c", "auc", "brier", "calibration_slope"):
        timed(f"ohdsi-lite, with its interval, {metric}", lambda metric=metric: ours(metric))

    from lifelines import CoxPHFitter
    from lifelines.utils import concordance_index

    frame = pd.DataFrame({"time": cut, "event": case, "lp": np.log(-np.log1p(-risk))})
    timed("lifelines harrell_c", lambda: concordance_index(cut, -risk, case))
    timed(
        "lifelines calibration_slope", lambda: CoxPHFitter().fit(frame, "time", "event").params_.lp
    )
    if not find_spec("sksurv"):
        return
    from sksurv import metrics
    from sksurv.util import Surv

    both = [Surv.from_arrays(event, times)] * 2
    for name, work in {
        "harrell_c": lambda: metrics.concordance_index_censored(case, cut, risk)[0],
        "uno_c": lambda: metrics.concordance_index_ipcw(*both, risk, HORIZON)[0],
        "auc": lambda: metrics.cumulative_dynamic_auc(*both, risk, [HORIZON])[0][0],
        "brier": lambda: metrics.brier_score(*both, 1 - risk, [HORIZON])[1][0],
    }.items():
        timed(f"scikit-survival {name}", work)


def refits(rotterdam: str = "") -> None:
    from lifelines import CoxPHFitter

    if rotterdam:
        raw, plan = pd.read_csv(rotterdam), ROTTERDAM
        days = raw.rtime.where((raw.recur == 1) | (raw.death == 0), raw.dtime)
        people = raw.assign(time=days / 365.25, event=raw.recur | raw.death)
    else:
        people, plan = simulate_risks(), data_folder("templates") / "simulation" / "risk_model.toml"
    model = ohdsi_lite.develop(plan, people, bootstrap=2).model
    timed(
        f"develop with {REFITS} refits, each scored twice",
        lambda: ohdsi_lite.develop(plan, people, bootstrap=REFITS),
    )
    terms = []
    for column, coding in model.predictors.items():
        values = people[column]
        values = values.map(coding.levels.index) if coding.levels else values
        terms += list(
            coding.terms(
                np.searchsorted(coding.cuts, values) if coding.cuts else values.to_numpy(float)
            )
        )
    frame = pd.DataFrame(np.transpose(terms)).add_prefix("x")
    frame["time"] = people.time.clip(upper=HORIZON)
    frame["event"] = people.event * (people.time <= HORIZON)
    timed("lifelines, one fit", lambda: CoxPHFitter().fit(frame, "time", "event"))
    if find_spec("sksurv"):
        from sksurv.linear_model import CoxPHSurvivalAnalysis
        from sksurv.util import Surv

        outcome = Surv.from_dataframe("event", "time", frame)
        fitter = CoxPHSurvivalAnalysis(ties="efron")
        timed("scikit-survival, one fit", lambda: fitter.fit(np.transpose(terms), outcome))


def coverage(runs: str = "400") -> None:
    """Samples of 1,000 from a population that the model misjudges; the truth is that of 300,000."""

    def measured(size: int, seed: int) -> pd.DataFrame:
        people = simulate_risks(size, seed=seed, hazard_ratio=1.4, slope=0.8)
        people["coarse"] = 0.12 + 0.1 * people.smoker + 0.15 * (people.stage == "III")
        found = ohdsi_lite.validate(
            people, HORIZON, threshold=0.2, compare_risk="coarse", curves=False
        )
        gaps = found.differences.assign(metric=found.differences.metric + " difference")
        return pd.concat([found.metrics[found.metrics.model == "risk"], gaps]).set_index("metric")

    truth = measured(300_000, 0).estimate
    samples = (measured(1000, seed + 1) for seed in range(int(runs)))
    print(pd.DataFrame(truth.between(each.lb, each.ub) for each in samples).mean().round(3))


def hard(runs: str = "1000") -> None:
    """Samples of 5,000, of whom 43% die first. The truth is that of a million, none lost."""
    everyone = simulate_deaths(1_000_000, seed=0)
    risks = Predictions.of_risks(everyone.risk_by_x.to_numpy())
    followed = FollowUp(np.ones(len(everyone)), everyone.outcome.to_numpy())
    whole = Performance(AtHorizon(followed, 1.0), risks, 0.2)
    truth = {name: whole.estimate(name) for name in ("auc", "brier", "net_benefit")}
    truth |= {"oe_ratio": 1, "calibration_slope": 1}
    for loss in {}, {"loss_by_x": 0.1}, {"loss_by_x": 0.8}, {"loss_by_z": 1.5}:
        held = []
        for seed in range(1, int(runs) + 1):
            rows = simulate_deaths(5000, seed=seed, **loss).sort_values("time")
            event, risks = rows.event.to_numpy(), Predictions.of_risks(rows.risk_by_x.to_numpy())
            outcomes = AtHorizon(FollowUp(rows.time.to_numpy(), event == 1, event == 2), HORIZON)
            named = [rows.z.to_numpy(float)] * ("loss_by_z" in loss)
            outcomes = allow_for_losses(outcomes, [risks.lp], [risks.risk], named).outcomes
            scored = Performance(outcomes, risks, 0.2)
            limits = {name: scored.interval(name) for name in truth}
            held.append({name: each.lb <= truth[name] <= each.ub for name, each in limits.items()})
        print(loss, pd.DataFrame(held).mean().round(3).to_dict(), flush=True)


def verdicts(runs: str = "100") -> None:
    """Of true risks and of risks 41% too high, where 43% die first."""
    for size, excess in product((1000, 5000), (1, 1.41)):
        tones = []
        for seed in range(1, int(runs) + 1):
            rows = simulate_deaths(size, seed=seed)
            rows = rows[["time", "event"]].assign(risk=(excess * rows.risk_by_x).clip(upper=1))
            tones.append(verdict(ohdsi_lite.validate(rows, HORIZON, curves=False), "risk").tone)
        print(size, excess, pd.Series(tones).value_counts(normalize=True).to_dict())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, peers, refits, coverage, hard, verdicts)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with threadpool_limits(1):
        parts[sys.argv[1]](*sys.argv[2:])
