"""The cohort method's part of the report: overlap, balance, attrition and survival curves."""

from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from ohdsi_lite.core import Z_95, Integers
from ohdsi_lite.designs.cohort_method import ENDINGS, RISKS
from ohdsi_lite.designs.common.view import AnalysisView
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, SMALL, VERMILION, Plot, mark
from ohdsi_lite.report.formats import number
from ohdsi_lite.report.lookup import SHARED, Lookup

LISTED_COVARIATES = 10
LISTED_COEFFICIENTS = 20
NAMED_COVARIATES = 100  # those that differ most before adjustment, and as many after
_LARGEST_DIFFERENCE = 2.0
MOST_REPEATED_STEPS = 12
_ARM_STYLES = {"target": (VERMILION, "-"), "comparator": (BLUE, "--")}


class ComparisonView(AnalysisView):
    named_covariates = NAMED_COVARIATES

    def __init__(self, rows: Lookup, analysis: str, exposure_id: str, attrition: str) -> None:
        super().__init__(rows, analysis, exposure_id, attrition)
        self._first_shown: tuple[str, list[tuple[Any, ...]]] | None = None
        first = self.table("estimate").iloc[0]
        self.arms = {"target": first.target, "comparator": first.comparator}
        self.propensity = next(self.table("propensity_summary").itertuples(), None)
        self.coefficients = _largest(
            self.table("propensity_model"), "coefficient", LISTED_COEFFICIENTS
        )
        self.balance = self.table("covariate_balance")
        self.least_balanced = _largest(self.balance, "sdm_after", LISTED_COVARIATES)
        self.unused = _largest(self.table("value_balance"), "sdm_after", LISTED_COVARIATES)
        self.weights = next(self.table("weight_summary").itertuples(), None)
        changed = self.table("generalizability")
        self.most_changed = _largest(changed[changed.sdm.abs() > 1e-9], "sdm", LISTED_COVARIATES)
        # Older results took death for the end of follow-up, and have no risk of it.
        told = bool(self.table("kaplan_meier").death_risk.notna().any())
        self.deaths_hidden = not told and len(self.table("outcome_follow_up")) > 0
        self.death_competes = told or self.deaths_hidden
        self.follow_up = self.table("follow_up")
        shared = self.table("diagnostic", SHARED).set_index("name")
        self.balance_limit = float(shared.threshold["shared_balance"])

    def own_attrition(self, question_id: str) -> tuple[list[Any], int]:
        """The steps, without a long start that the first outcome shown has too, and its length."""
        steps = self.attrition(question_id)
        counts = [(row.description, row.target_entries, row.comparator_entries) for row in steps]
        self._first_shown = first, shown = self._first_shown or (question_id, counts)
        shared = len(list(takewhile(bool, map(eq, counts, shown))))
        skipped = shared - 1 if shared > MOST_REPEATED_STEPS and question_id != first else 0
        return steps[skipped:], skipped

    def unbalanced(self, when: str) -> int:
        return int((self.balance[f"sdm_{when}"].abs() >= self.balance_limit).sum())

    def preference_plot(self) -> Plot | None:
        columns = ["preference", "target_density", "comparator_density"]
        densities = self.table("preference_score")[columns]
        return Plot(_preference_plot, densities, *self.arms.values()) if len(densities) else None

    def balance_plot(self) -> Plot:
        sizes = self.balance[["sdm_before", "sdm_after"]].dropna()
        largest = sizes.abs().rank(method="first", ascending=False).min(axis=1)
        named = self.balance.loc[sizes.index[largest <= NAMED_COVARIATES]]
        named = _largest(named[["covariate_id", "covariate_name", *sizes]], "sdm_after", len(named))
        return Plot(_balance_plot, sizes, named, self.balance_limit)

    def informative(self, question_id: str) -> Any:
        """The estimate's row, once its events may be counted."""
        rows = self.table("estimate", question_id)
        return next(rows[rows.target_informative.notna()].itertuples(), None)

    def risk_differences(self, question_id: str, prefix: str = "") -> list[Any]:
        """For each 1,000 people. The prefix `death_` gives those of death, if anyone died."""
        rows = self.table("risk_difference", question_id).set_index("day")
        risks = 1000 * rows[[prefix + column for column in RISKS]].set_axis(RISKS, axis=1)
        if prefix and not (risks[RISKS[:2]] > 0).any(axis=None):
            return []
        return list(risks.sort_index().reset_index().itertuples())

    def endings(self, question_id: str | None = None) -> list[tuple[str, list[float]]]:
        """Each reason that occurs, by arm: shares, or for an opened question counts."""
        rows = self.table("outcome_follow_up", question_id) if question_id else self.follow_up
        reasons = {"outcome": "The outcome", "death": "Death"} | ENDINGS
        ended = {words: rows.get(f"ended_{why}") for why, words in reasons.items()}
        return [(w, list(n)) for w, n in ended.items() if n is not None and n.fillna(0).any()]

    def drift(self, question_id: str) -> Any:
        """It is conclusive if the ratio's doubling or halving during follow-up is ruled out."""
        rows = self.table("proportional_hazards", question_id)
        size = rows.change.abs()
        reach = size + Z_95 * size / -ndtri(rows.p / 2)
        return next(rows.assign(conclusive=reach < np.log(2)).itertuples(), None)

    def survival_plot(self, question_id: str, overridden: bool) -> Plot | None:
        columns = ["arm", "day", "survival", "lb", "ub", "at_risk"]
        curves = self.table("kaplan_meier", question_id)[columns]
        if curves.empty:
            return None
        draw = _survival_plot if curves.at_risk.notna().any() else _released_survival_plot
        return Plot(draw, curves, *self.arms.values(), overridden)


def _largest(rows: pd.DataFrame, column: str, n: int) -> pd.DataFrame:
    return rows.sort_values(column, key=np.abs, ascending=False, kind="stable").head(n)


def _arm_legend(figure: Figure, target: str, comparator: str) -> None:
    arms = zip((target, comparator), _ARM_STYLES, strict=True)
    names = [f"{name} ({arm})" for name, arm in arms]
    marks = [mark(colour, line=line) for colour, line in _ARM_STYLES.values()]
    figures.legend(figure, list(zip(marks, names, strict=True)))


def _preference_plot(densities: pd.DataFrame, target: str, comparator: str) -> Figure:
    figure = figures.canvas(figures.HALF, 2.8)
    [axes] = figures.panels(figure)
    axes.axvspan(0.3, 0.7, color="#f0f2f4", zorder=0)
    axes.text(0.5, 0.93, "Equipoise", ha="center", color=GREY, transform=axes.transAxes)
    for arm, (colour, line) in _ARM_STYLES.items():
        density = densities[f"{arm}_density"]
        axes.fill_between(densities.preference, density, color=colour, alpha=0.15, linewidth=0)
        axes.plot(densities.preference, density, line, color=colour)
    axes.set(xlim=(0, 1), ylim=(0, 1.1 * axes.get_ylim()[1]), xticks=[0, 0.3, 0.5, 0.7, 1])
    axes.set(xlabel="Preference score (higher favours the target)", ylabel="Density")
    axes.locator_params(axis="y", nbins=4)
    _arm_legend(figure, target, comparator)
    return figure


def _balance_plot(balance: pd.DataFrame, named: pd.DataFrame, limit: float) -> Figure:
    figure = figures.canvas(figures.HALF, 3.7, top=0.1)
    [axes] = figures.panels(figure)
    sizes = balance.abs().clip(upper=_LARGEST_DIFFERENCE).to_numpy()
    texts = [
        f"{row.covariate_name}: {number(row.sdm_before, 3)} before adjustment, "
        f"{number(row.sdm_after, 3)} as analysed"
        for row in named.itertuples()
    ]
    x, y = named[list(balance)].abs().clip(upper=_LARGEST_DIFFERENCE).to_numpy().T
    figures.name_points(axes, x, y, texts, map(str, named.covariate_id))
    top = 1.06 * sizes.max(initial=1.5 * limit)
    over, crowded = sizes[:, 1] >= limit, len(sizes) > figures.MANY_POINTS
    style: dict[str, Any] = {"ms": 4, "mew": 0, "alpha": 0.6, "rasterized": crowded}
    for chosen, colour, marker in ((~over, BLUE, "o"), (over, VERMILION, "D")):
        axes.plot(*sizes[chosen].T, marker, color=colour, clip_on=False, **style)
    axes.plot([0, top], [0, top], ":", color=GREY, linewidth=1)
    axes.axhline(limit, color=INK, linestyle="--", linewidth=1)
    axes.text(top, limit + 0.01 * top, f"Limit {limit:g}", ha="right", va="bottom")
    axes.set(xlim=(0, top), ylim=(0, top))
    axes.set(xlabel="Standardized difference before adjustment", ylabel="As analysed")
    axes.locator_params(nbins=5)
    return figure


def _round_days(days: Integers) -> Integers:
    """Ticks, among the days that have numbers at risk. Older results have no round ones."""
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10], integer=True).tick_values(0, max(days[-1], 1))
    within = np.asarray(ticks)[np.asarray(ticks) <= days[-1]].astype(np.int64)
    spread = np.unique(np.linspace(0, days.size - 1, 6).round().astype(int))
    return within if np.isin(within, days).all() else days[spread]


def _survival_plot(curves: pd.DataFrame, target: str, comparator: str, overridden: bool) -> Figure:
    figure = figures.canvas(figures.HALF, 3.7, left=1.1, bottom=1.15, right=0.3)
    [axes] = figures.panels(figure)
    days = np.unique(curves.day.to_numpy(np.int64))
    ticks = _round_days(days)

    def write(x: float, line: int, text: str, colour: str = INK) -> None:
        """A cell of the table beneath the axis; a negative `x` is the row's heading."""
        place: dict[str, Any] = {"y": -0.3 - 0.09 * line, "s": text, "color": colour, "size": SMALL}
        if x < 0:
            axes.text(x, transform=axes.transAxes, **place)
        else:
            axes.text(x, transform=axes.get_xaxis_transform(), ha="center", **place)

    write(-0.32, 0, "Number at risk", GREY)
    for line, (arm, (colour, dashes)) in enumerate(_ARM_STYLES.items(), 1):
        rows = curves[curves.arm == arm].sort_values("day")
        day, at_risk = rows.day.to_numpy(int), rows.at_risk.to_numpy(int)
        risk, most, least = 100 * (1 - rows[["survival", "lb", "ub"]].to_numpy()[at_risk > 0].T)
        followed = day[at_risk > 0]
        axes.fill_between(followed, least, most, step="post", color=colour, alpha=0.14, lw=0)
        axes.plot(followed, risk, dashes, color=colour, drawstyle="steps-post", linewidth=1.3)
        name = target if arm == "target" else comparator
        texts = [
            f"{name}, day {each:,}: {share:.2f}% with the outcome, {people:,} at risk"
            for each, share, people in zip(followed, risk, at_risk[at_risk > 0], strict=True)
        ]
        figures.name_points(axes, followed, risk, texts)
        write(-0.32, line, arm.capitalize(), colour)
        for tick, people in np.column_stack([day, at_risk])[np.isin(day, ticks)]:
            write(tick, line, f"{people:,}")
    axes.set(xlim=(0, max(days[-1], 1)), xticks=ticks)
    return _as_risks(figure, target, comparator, overridden)


def _released_survival_plot(
    curves: pd.DataFrame, target: str, comparator: str, overridden: bool
) -> Figure:
    """As a site releases them: on a few days, and without the numbers at risk."""
    figure = figures.canvas(figures.WIDE, 3.1)
    axes = figure.add_subplot()
    for arm, (colour, dashes) in _ARM_STYLES.items():
        rows = curves[curves.arm == arm].sort_values("day")
        day = np.r_[0, rows.day.to_numpy(int)]
        risk, most, least = (100 * np.r_[0, 1 - rows[name]] for name in ("survival", "lb", "ub"))
        axes.fill_between(day, least, most, color=colour, alpha=0.14, lw=0)
        axes.plot(day, risk, dashes, color=colour, marker="o", ms=4, markevery=slice(1, None))
    axes.set_xlim(left=0)
    return _as_risks(figure, target, comparator, overridden)


def _as_risks(figure: Figure, target: str, comparator: str, overridden: bool) -> Figure:
    axes = figure.axes[0]
    if overridden:
        figures.flag_failed(axes)
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.set(xlabel="Days at risk", ylabel="With the outcome (%)")
    axes.locator_params(axis="y", nbins=4)
    axes.grid(axis="y")
    _arm_legend(figure, target, comparator)
    return figure
