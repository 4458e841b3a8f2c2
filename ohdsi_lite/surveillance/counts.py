"""A user's table of counts by look, and the likelihoods of those counts."""

import math

import numpy as np
import pandas as pd
import scipy
from scipy.special import xlogy

from ohdsi_lite.core import Floats, LikelihoodProfile
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.table import Source, UserTable, read_table
from ohdsi_lite.stats.calibration import Calibration, Method, Null, fit_calibration
from ohdsi_lite.stats.calibration.fit import MIN_CONTROLS
from ohdsi_lite.stats.metrics import is_usable
from ohdsi_lite.stats.profile import GRID
from ohdsi_lite.surveillance.maxsprt import MAX_SIZE, POISSON
from ohdsi_lite.surveillance.settings import MAX_PLANNED_LOOKS

MAX_COUNT_ROWS = 20_000
_OPTIONAL = {
    "outcome": ["outcome_name", "outcome_id", "name"],
    "negative_control": [],
    "true_rr": [],
    "observed": ["observed_events"],
    "expected": ["expected_events"],
    "exposed_cases": [],
    "cases": ["total_cases"],
    "z": [],
}


def read_counts(source: Source, z: float | None, *, per_look: bool) -> pd.DataFrame:
    """Columns outcome, true_rr, look, and the cumulative exposed, size and share."""
    table = read_table(source, {"look": ["period"]}, _OPTIONAL, max_rows=MAX_COUNT_ROWS)
    poisson = "observed" in table and "expected" in table
    if poisson == ("cases" in table and "exposed_cases" in table):
        raise InputError(
            f"{table.name} needs one pair of columns: observed and expected (Poisson), or "
            "exposed_cases and cases (binomial)."
        )
    if (z is not None) + ("z" in table) != (not poisson):
        raise InputError(
            f"{table.name} has expected counts, which need no z. Leave it out."
            if poisson
            else "Give z, the unexposed people or days for each exposed one, once: with --z, or as "
            f"a column of {table.name}."
        )
    if z is not None and not 1e-3 <= z <= 1e6:
        raise InputError("--z must be from 0.001 to 1,000,000.")
    count, total = ("observed", "expected") if poisson else ("exposed_cases", "cases")
    rows = pd.DataFrame(
        {"outcome": table.text("outcome") if "outcome" in table else "Outcome"}, range(len(table))
    )
    with table.noting():
        table.refuse(np.flatnonzero(rows.outcome == "").tolist(), "outcome", "name the outcome.")
    for name, column, least, most, whole in (
        ("look", "look", 1, MAX_PLANNED_LOOKS, True),
        ("exposed", count, 0, MAX_SIZE, True),
        ("size", total, 0, MAX_SIZE, not poisson),
        *([("z", "z", 1e-3, 1e6, False)] if "z" in table else []),
    ):
        with table.noting():
            rows[name] = values = table.numbers(column)
            sound = (
                (values >= least) & (values <= most) & ((np.floor(values) == values) | (not whole))
            )
            advice = f"give a {'whole ' * whole}number from {least:g} to {most:,.0f}."
            table.refuse(np.flatnonzero(~sound).tolist(), column, advice)
    with table.noting():
        rows["true_rr"] = _true_ratios(table)
    table.check()
    rows["share"] = POISSON if poisson else 1 / (1 + rows.get("z", z))
    rows = rows.astype({"look": int}).sort_values(["outcome", "look"])
    counts = rows.groupby("outcome")[["exposed", "size"]]
    added = rows[["exposed", "size"]] if per_look else counts.diff().fillna(rows)
    if per_look:
        rows[["exposed", "size"]] = counts.cumsum()
    falls = "it is less than at the look before. Counts are cumulative, unless you give --per-look."
    truth = rows.true_rr.fillna(0)
    for wrong, column, advice in (
        (rows.duplicated(["outcome", "look"]), "look", "the outcome has it already. Keep one row."),
        (added.exposed < 0, count, falls),
        (added["size"] < 0, total, falls),
        (rows["size"] > MAX_SIZE, total, f"the sum is over the limit of {MAX_SIZE:,}."),
        ((rows.exposed > 0) & (rows["size"] == 0), total, "with events, it must be above 0."),
        ((rows.exposed > rows["size"]) & (not poisson), count, "it is more than all the cases."),
        (
            truth != truth.groupby(rows.outcome).transform("first"),
            "outcome",
            "it is another kind of control at its first look. Make them agree.",
        ),
    ):
        table.refuse(sorted(rows.index[wrong]), column, advice)
    return rows.drop(columns="z", errors="ignore").reset_index(drop=True)


def _true_ratios(table: UserTable) -> Floats:
    given = table.numbers("true_rr")
    negative = np.array([bool(flag) for flag in table.flags("negative_control")])
    wrong = (given < 1) | np.isinf(given) | (negative & (given > 1))
    advice = "give 1 for a negative control, more for a positive one, and otherwise nothing."
    table.refuse(np.flatnonzero(wrong).tolist(), "true_rr", advice)
    return np.where(negative, 1.0, given)


def profiles_of(exposed: Floats, size: Floats, share: Floats, grid: Floats) -> LikelihoodProfile:
    """A row for each count. All are of one model, and have a size above 0."""
    c, n, p, ratio = exposed[:, None], size[:, None], share[:, None], np.exp(grid)
    if not share.any():
        height = xlogy(c, n * ratio) - n * ratio - xlogy(c, c) + c
        return LikelihoodProfile(grid, height, c - n * ratio)
    chance = p * ratio / (1 - p + p * ratio)
    top = xlogy(c, c / n) + xlogy(n - c, 1 - c / n)
    return LikelihoodProfile(
        grid, xlogy(c, chance) + xlogy(n - c, 1 - chance) - top, c - n * chance
    )


def calibration_of(
    exposed: Floats, size: Floats, share: Floats, method: Method = "integrated"
) -> Calibration | None:
    """From negative controls' counts. None if too few have an estimate."""
    with np.errstate(divide="ignore", invalid="ignore"):
        rest = size - exposed if share.any() else np.inf
        log_rr = np.log(exposed / (rest * share / (1 - share) if share.any() else size))
        se = np.sqrt(1 / exposed + 1 / rest)
    if is_usable(log_rr, se).sum() < MIN_CONTROLS:
        return None
    known = {"true_log_rr": 0.0, "family": np.arange(len(se))}
    controls = pd.DataFrame({"log_rr": log_rr, "se_log_rr": se} | known)
    return fit_calibration(
        controls, method=method, profiles=profiles_of(exposed, size, share, GRID)
    )


def likeliest_null(exposed: Floats, size: Floats, share: Floats) -> Null:
    """By maximum likelihood on the whole profiles, as EmpiricalCalibration fits it for MaxSPRT."""
    normal = np.linspace(-6, 6, 601)
    weights = np.exp(-(normal**2) / 2)

    def deviance(null: Floats) -> float:
        biases = np.clip(null[0] + null[1] * normal, -20, 20)
        heights = np.exp(profiles_of(exposed, size, share, biases).log_likelihood) @ weights
        return -float(np.log(heights + 1e-300).sum())

    start = math.log((exposed.sum() + 1) / (size @ np.where(share, share, 1) + 1))
    simplex = [[start, 0.3], [start + 0.2, 0.3], [start, 0.1]]
    options = {"initial_simplex": simplex, "xatol": 1e-5}
    mean, sd = scipy.optimize.minimize(
        deviance, simplex[0], method="Nelder-Mead", options=options
    ).x
    return Null(round(float(mean), 4), round(abs(float(sd)), 4))
