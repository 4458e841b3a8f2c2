"""The study's own propensity model and Cox model, by us and by each peer that is installed."""

import contextlib
import importlib.util
import math
import shlex
import shutil
import subprocess
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter
from scipy.io import mmwrite
from scipy.sparse import diags_array
from scipy.special import expit
from threadpoolctl import threadpool_limits

import ohdsi_lite
from benchmarks.speed.commands import cost_of, table
from ohdsi_lite.designs.cohort_method import comparison
from ohdsi_lite.stats import lasso
from ohdsi_lite.stats.lasso import fit
from ohdsi_lite.stats.lasso.models import assign_folds
from ohdsi_lite.stats.outcome_model import estimate_ratio

REPEATS = 3


class SeenEnoughError(Exception):
    pass


def first_problems(job):
    """What the study hands to its first propensity model and its first outcome model."""
    with (
        mock.patch.object(comparison, "fit_propensity", wraps=comparison.fit_propensity) as score,
        mock.patch.object(comparison, "estimate_ratio", side_effect=SeenEnoughError) as ratio,
        contextlib.suppress(SeenEnoughError),
    ):
        ohdsi_lite.run_study(job.study, cdm=job.cdm, out=job.folder / "peers", threads=1)
    return score.call_args_list[0].args[:3], ratio.call_args_list[0].args[0]


def timed(compute):
    """The result, and the median of its CPU seconds."""
    seconds = []
    for _ in range(REPEATS):
        started = time.process_time()
        result = compute()
        seconds.append(time.process_time() - started)
    return result, float(np.median(seconds))


def optimality_gap(matrix, y, intercept, coefficients, penalty):
    """The worst breach of the lasso's optimality conditions, as a share of the penalty."""
    residual = y - expit(intercept + matrix @ coefficients)
    score = matrix.T @ residual
    wanted = np.where(coefficients, np.sign(coefficients) * penalty, score.clip(-penalty, penalty))
    return max(np.abs(score - wanted).max(), abs(residual.sum())) / penalty


def compare(job):
    (baseline, treated, seed), outcomes = first_problems(job)
    with threadpool_limits(1):
        propensity(job.folder, baseline, treated.astype(np.float64), seed)
        cox(outcomes)
    if job.hades:
        table("Peer", {"HADES": cost_of(shlex.split(job.hades), job.folder / "log")})
    else:
        print("\nHADES was not run: name its command with --hades.")


def propensity(folder, baseline, y, seed):
    tidied = baseline.tidied
    matrix = baseline.covariates.matrix[baseline.modelled][:, tidied.columns]
    matrix = (matrix @ diags_array(1 / tidied.scale)).tocsc()
    print(f"{matrix.shape[0]:,} rows, {matrix.shape[1]:,} columns, {matrix.nnz:,} entries.\n")
    print("| Lasso | CPU (s) | Least held-out deviance | Optimality gap |\n|---|--:|--:|--:|")

    ours, seconds = timed(
        lambda: lasso.cross_validate(lasso.DesignMatrix(matrix), y, family="logistic", seed=seed)
    )
    gap = optimality_gap(matrix, y, ours.intercept, ours.coefficients, ours.penalty)
    label = f"ohdsi-lite, 10 folds, {len(ours.penalties)} penalties"
    print(f"| {label} | {seconds:.2f} | {ours.held_out_deviance.min():,.1f} | {gap:.0e} |")
    glmnet(folder, matrix, y, assign_folds(y, 10, seed), ours.penalties)

    def fit_once():
        return fit(lasso.DesignMatrix(matrix), y, family="logistic", penalty=ours.penalty)

    alone, seconds = timed(fit_once)
    gap = optimality_gap(matrix, y, alone.intercept, alone.coefficients, ours.penalty)
    print(f"| ohdsi-lite, one fit | {seconds:.2f} | | {gap:.0e} |")
    liblinear(matrix, y, ours.penalty)


def glmnet(folder, matrix, y, folds, penalties):
    rscript, script = shutil.which("Rscript"), Path(__file__).with_name("glmnet.R")
    has_it = [rscript, "-e", "library(glmnet)"]
    if not rscript or subprocess.run(has_it, capture_output=True).returncode:
        print("| `cv.glmnet` | not installed | | |")
        return
    mmwrite(folder / "x.mtx", matrix)
    np.savetxt(folder / "rows.txt", np.column_stack([y, folds + 1]), "%d")
    np.savetxt(folder / "penalties.txt", penalties)
    said = subprocess.check_output([rscript, script, str(REPEATS)], cwd=folder, text=True)
    version, seconds, deviance, penalty = said.split()
    intercept, *coefficients = np.loadtxt(folder / "coefficients.txt")
    gap = optimality_gap(matrix, y, intercept, np.array(coefficients), float(penalty))
    label = f"`cv.glmnet` {version}, the same folds and penalties"
    print(f"| {label} | {float(seconds):.2f} | {float(deviance):,.1f} | {gap:.0e} |")


def liblinear(matrix, y, penalty):
    if not importlib.util.find_spec("sklearn"):
        print("| liblinear | not installed: it comes with scikit-learn | | |")
        return
    from sklearn.linear_model import LogisticRegression

    # liblinear penalises the intercept too, unless its column is large.
    model = LogisticRegression(
        l1_ratio=1, solver="liblinear", C=1 / penalty, intercept_scaling=100, random_state=1
    )
    rows = matrix.tocsr()
    _, seconds = timed(lambda: model.fit(rows, y))
    gap = optimality_gap(matrix, y, model.intercept_[0], model.coef_[0], penalty)
    print(f"| liblinear, one fit | {seconds:.2f} | | {gap:.0e} |")


def cox(outcomes):
    rows = pd.DataFrame({key: getattr(outcomes, key) for key in ("days", "events", "treated")})
    print(f"\n| Cox, {len(rows):,} rows | CPU (s) | Ratio |\n|---|--:|--:|")
    ours, seconds = timed(lambda: estimate_ratio(outcomes))
    print(f"| ohdsi-lite, with its profile | {seconds:.4f} | {math.exp(ours.log_rr):.4f} |")
    strata = None if outcomes.strata is None else "stratum"
    rows = rows.assign(stratum=outcomes.strata) if strata else rows
    fitted, seconds = timed(lambda: CoxPHFitter().fit(rows, "days", "events", strata=strata))
    print(f"| lifelines, Efron's ties | {seconds:.4f} | {fitted.hazard_ratios_.item():.4f} |")
