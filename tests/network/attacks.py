"""What a curious coordinator can do with a bundle, and a small study of every design to try it on.

Each attack gives a number for every masked count. The guess is then the best that hindsight can
make of that number, so an attack is never marked down for being badly tuned.
"""

import numpy as np
import pandas as pd

from testbed.timelines import ANGIOEDEMA, LISINOPRIL_TABLET, METFORMIN, THIAZIDE_TABLET, Timelines

MINIMUM = 5
ARMS = ("target", "comparator")
KEY = ["analysis", "question_id"]
CONTROLS = list(range(1000, 1150))
DESIGNS = ("sccs", "self_controlled_cohort", "case_control", "case_crossover")
STUDY = f"""
[cohorts]
ace = {{ drugs = [100] }}
thiazide = {{ drugs = [200] }}
angioedema = {{ conditions = [310] }}

[[questions]]
target = "ace"
comparator = "thiazide"
outcomes = ["angioedema"]

[controls]
negative_outcomes = {CONTROLS}
positive_effect_sizes = []

[analyses.crude]
design = "cohort_method"
adjustment = {{ method = "none" }}

[analyses.matched]
design = "cohort_method"
adjustment = {{ method = "match" }}

[analyses.weighted]
design = "cohort_method"
adjustment = {{ method = "weight" }}
""" + "".join(f'\n[analyses.{name}]\ndesign = "{name}"\n' for name in DESIGNS)


def rare_outcomes(seed, people=900):
    """An arm expects from half an event to ten, and each person is exposed for a while."""
    rng, timelines = np.random.default_rng(seed), Timelines()
    for concept in CONTROLS:
        timelines.concept(concept, f"Control {concept}", "Condition", 291)
    outcomes = np.array([ANGIOEDEMA, *CONTROLS])
    chances = np.exp(rng.uniform(np.log(0.5), np.log(10), outcomes.size)) * 8 / people
    for number in range(1, people + 1):
        person, frail = timelines.person(number, observed=((-700, 500),)), rng.random() < 0.3
        drug = LISINOPRIL_TABLET if rng.random() < 0.4 + 0.2 * frail else THIAZIDE_TABLET
        start = int(rng.integers(-50, 50))
        person.drug(drug, start, start + int(rng.integers(100, 300)))
        if frail:
            person.drug(METFORMIN, -200, -100)
        for concept in outcomes[rng.random(outcomes.size) < chances].tolist():
            person.condition(concept, int(rng.integers(-330, 470)))
    return timelines


def masked_counts(tables, truth):
    """A row for each masked count that is truly from 1 to 4, with all that the bundle tells."""
    points = tables["likelihood_profile"].query("-3 <= log_rr <= 3").groupby(KEY).slope
    ends = pd.DataFrame({"target": points.first(), "comparator": -points.last()})
    inner = pd.DataFrame({"target": points.nth(1).array, "comparator": -points.nth(-2).array})
    rows = tables["estimate"].set_index(KEY)
    order = points.nth(1).index
    inner.index = pd.MultiIndex.from_frame(tables["likelihood_profile"].loc[order, KEY])
    cells = []
    for arm, other in (ARMS, ARMS[::-1]):
        ratio = rows.rr if arm == "target" else 1 / rows.rr
        shown = rows[f"{arm}_outcomes"].astype(float)
        cell = rows[["outcome"]].assign(
            arm=arm,
            count=truth.set_index(KEY)[f"{arm}_outcomes"].astype(float),
            shown=shown,
            other=rows[f"{other}_outcomes"].astype(float),
            cases=rows.target_subjects.astype(float),
            # The slope nears its limit geometrically.
            by_profile=ends[arm] + (ends[arm] - inner[arm]) / np.expm1(0.25),
            by_interval=((1 + ratio) / rows.se_log_rr**2).fillna(0),
            sister=shown.groupby([rows.outcome, _kind(rows)]).transform("max"),
        )
        cells.append(cell[(cell.shown < 0) & cell["count"].between(1, MINIMUM - 1)])
    cells = pd.concat(cells).reset_index()
    whole = cells.groupby(["outcome", "arm"]).by_profile
    return cells.assign(
        by_subtraction=(cells.cases - cells.other).where(cells.other > 0).fillna(cells.sister),
        by_averaging=whole.transform("mean"),
    )


def _kind(rows):
    analysis = rows.index.get_level_values("analysis")
    return analysis.where(analysis.isin(DESIGNS), "cohort_method")


def verdict(cells, attack):
    """The points gained on always naming the likeliest count, and whether any guess is sure."""
    told = cells[attack].fillna(-9).clip(-9, 6).round().to_numpy()
    table = pd.crosstab(told, cells["count"].to_numpy())
    gain = (table.max(axis=1).sum() - table.sum().max()) / len(cells)
    sure = (table.max(axis=1) == table.sum(axis=1)) & (table.sum(axis=1) >= 10)
    return 100 * gain, sure.any()


def between_horizons(rows, people):
    """For each arm and risk, the events since the horizon before, as the risks give them where
    nobody is censored. `people` is a guess at the arm's size."""
    risks = rows[rows.measure == "risk"].sort_values("day").set_index([*KEY, "day"])
    counts = risks[[f"{arm}_value" for arm in ARMS]].set_axis(ARMS, axis=1) * people
    return counts.groupby(KEY).diff().stack().dropna()


def people_from_shares(shares, rounded):
    """The sizes in the band from `rounded` of which every share is a whole number of people."""
    shares = shares.dropna().to_numpy()
    sizes = range(rounded, rounded + MINIMUM)
    return [n for n in sizes if np.abs(shares * n - (shares * n).round()).max() < 0.05]


def few_from_balance(balance, people, arm):
    """Counts of 1 to 4: of those with a covariate, without it, or with one and not another."""
    counts = (balance[f"{arm}_mean_before"].dropna().to_numpy() * people).round()
    told = np.r_[counts, people - counts, np.abs(counts[:, None] - counts).ravel()]
    return told[(told > 0) & (told < MINIMUM)]


def few_from_curves(tables):
    """Counts of 1 to 4 events between two days of a curve, or after its last."""
    told = []
    estimates = tables["estimate"].set_index(KEY)
    for (*key, arm), curve in tables["kaplan_meier"].groupby([*KEY, "arm"]):
        people, total = estimates.loc[tuple(key), [f"{arm}_subjects", f"{arm}_outcomes"]]
        events = (1 - curve.sort_values("day").survival.to_numpy()) * people
        told += [n for n in np.diff(events, prepend=0).round() if 0 < n < MINIMUM]
        told += [total] if pd.isna(total) or total < MINIMUM else []
    return told
