"""A manuscript's figures, each with the table of what it draws."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from ohdsi_lite.core import ARM_NAMES
from ohdsi_lite.paper.material import Exhibit, Material, Result, grouped
from ohdsi_lite.paper.plots import FlowStep, ForestLine, flow_plot, outcome_forest
from ohdsi_lite.paper.tables import (
    CALIBRATED,
    estimands,
    shown_sites,
    site_table,
    subgroup_name,
    with_subgroups,
)
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import count, p_value
from ohdsi_lite.results.schema import Role, Stage

_MOST_IN_A_FOREST = 30
_MOST_ESTIMANDS = 10  # in a figure's notes
_RATIOS = [prefix + name for prefix in ("", "cal_") for name in ("rr", "ci_95_lb", "ci_95_ub", "p")]
_FAILS, _NOISY = "*", "†"
_CURVES = (
    "Lines are the share of each arm with the outcome, with 95% bands. They have the weights of "
    "the analysis's adjustment, and are not calibrated."
)
_DEATH = "Death is a competing event."
_COARSE = "Risks are given on a few days, from rounded counts, and joined by straight lines."
_AT_SITES = (
    "A site that ran ohdsi-lite takes death as a competing event, and gives a few days from "
    "rounded counts."
)


def flow_diagrams(material: Material) -> Iterator[Exhibit]:
    """A network has the table alone, since its sites' rounded counts do not add up."""
    for result in material.shown:
        row, design = result.row, result.design
        rows = material.rows(design.attrition if design else "attrition", **result.keys)
        rows = rows[rows.site.isin(shown_sites(result))].sort_values(["site", "step"])
        if rows.empty:
            continue
        if row.comparator:
            arms = {f"{arm}_subjects": f"{getattr(row, arm)} ({arm})" for arm in ARM_NAMES}
        else:
            arms = {"subjects" if "subjects" in rows else "target_subjects": "People"}
        table = pd.DataFrame(
            ({"Site": rows.site} if material.pooled else {})
            | {"People left after": rows.description}
            | {name: [*map(count, rows[column])] for column, name in arms.items()}
        )
        steps = tuple(_flow_steps(rows, list(arms), exact=not material.rounding))
        plot = None if material.pooled else Plot(flow_plot, tuple(arms.values()), steps)
        notes = ["The counts are of the people left after each step.", *material.rounding]
        title = f"Who was studied for {result.title}"
        yield Exhibit("flow", title, notes, table, plot, result.subject)


def _flow_steps(rows: pd.DataFrame, columns: list[str], *, exact: bool) -> Iterator[FlowStep]:
    """A difference of rounded counts would pass for a count."""
    people = rows[columns].astype(float)
    losses = -people.diff()
    for text, left, lost in zip(rows.description, people.values, losses.values, strict=True):
        yield FlowStep(
            text,
            tuple(
                "not shown" if pd.isna(n) else f"n = {count(n)}".replace("= <", "< ") for n in left
            ),
            tuple(f"{count(n)} left out" if exact and n > 0 else "" for n in lost),
        )


def curves(material: Material) -> Iterator[Exhibit]:
    for result in material.shown:
        row, design = result.row, result.design
        points = material.rows("kaplan_meier", **result.keys)
        points = points[points.site.isin(shown_sites(result))]
        if points.empty:
            continue
        if result.pool:
            plots, how = result.pool.risk_plots(), [_AT_SITES]
        else:
            view: Any = design and design.view_of(material.rows, row.analysis, row.exposure_id)
            plots = [view.survival_plot(row.question_id, result.answer.overridden)]
            how = [_DEATH, _COARSE] if material.masked else [_DEATH] * view.death_competes
        notes = [*estimands([result]), _CURVES, *how, *result.cautions]
        table = pd.DataFrame(
            {
                "Site": points.site if material.pooled else None,
                "Arm": [f"{getattr(row, arm)} ({arm})" for arm in points.arm],
                "Days at risk": points.day,
                "With the outcome, %": 100 * (1 - points.survival),
                "Lower 95% limit, %": 100 * (1 - points.ub),
                "Upper 95% limit, %": 100 * (1 - points.lb),
                "Number at risk": points.at_risk,
            }
        ).dropna(axis="columns", how="all")
        title = f"Risk of {result.title}{', by site' * material.pooled}"
        for place, plot in enumerate(plots):
            own = None if place else table.round(4)
            yield Exhibit("curves", title, notes, own, plot, result.subject)


def site_forests(material: Material) -> Iterator[Exhibit]:
    for result in material.shown:
        if pool := result.pool:
            notes = [
                *estimands([result]),
                "Bars and diamonds span 95% intervals. On the left, each site is calibrated by "
                "its own controls and then pooled. The last diamond, calibrated by the pooled "
                "controls, is the network's answer.",
                *["“At a further site” is a prediction interval."]
                * pool.prediction(pool.stages.get(Stage.UNCALIBRATED)).known,
                *["A site that “joins, unseen” lacks only power."]
                * any(site.role is Role.PROFILE_ONLY for site in pool.sites),
                *material.rounding,
            ]
            title = f"Each site's {result.answer.measure} for {result.title}"
            table = site_table(material, result)
            yield Exhibit("sites", title, notes, table, pool.forest(), result.subject)


def forests(material: Material) -> Iterator[Exhibit]:
    """Across comparisons and outcomes, for each design and kind of ratio."""
    for alike in grouped(material.of_everyone, lambda r: (r.about.design, r.answer.measure)):
        by_comparison = grouped(alike, lambda each: each.comparison)
        outcomes = [own for same in by_comparison for own in grouped(same, lambda r: r.row.outcome)]
        for part in _parts(outcomes) if any(each.answer.estimated for each in alike) else ():
            yield _forest(material, part)


def _parts(groups: list[list[Result]]) -> Iterator[list[Result]]:
    """As many whole groups as fit a page."""
    part: list[Result] = []
    for own in groups:
        if part and len(part) + len(own) > _MOST_IN_A_FOREST:
            yield part
            part = []
        part += own
    yield part


def _forest(material: Material, results: list[Result]) -> Exhibit:
    alone = len({each.row.analysis for each in results}) == 1
    lines = []
    for comparison in grouped(results, lambda each: each.comparison):
        lines.append(ForestLine(comparison[0].comparison, 0))
        for own in grouped(comparison, lambda each: each.row.outcome):
            lines += [ForestLine(own[0].row.outcome, 1)] * (not alone)
            for each in own:
                name = each.analysis + ", primary" * each.answer.primary
                name = each.row.outcome if alone else name
                lines.append(_line(each, name, 1 if alone else 2, each.answer.uncalibrated.text))
    measure, which = results[0].answer.measure, f", in analysis “{results[0].analysis}”" * alone
    title = f"{'Pooled and c' if material.pooled else 'C'}alibrated {measure}s by outcome{which}"
    return _as_forest(material, "forest", title, results, lines, "Uncalibrated (95% CI)")


def subgroup_forests(material: Material) -> Iterator[Exhibit]:
    for own in with_subgroups(material):
        if not any(each.answer.estimated for each in own[1:]):
            continue
        lines = [_line(each, subgroup_name(each), 0, _tested(each)) for each in own]
        title = f"Subgroups{', pooled' * material.pooled}: {own[0].title}"
        found = _as_forest(material, "subgroups", title, own, lines, "Calibrated p for interaction")
        pairs = [
            f"“{subgroup_name(each)}” against “{each.answer.interaction.reference}”"
            for each in own
            if each.answer.interaction and _tested(each)
        ]
        notes = [*found.notes, *[f"Interaction is tested for {'; '.join(pairs)}."] * bool(pairs)]
        yield Exhibit(found.kind, title, notes, found.table, found.plot, own[0].subject)


def _tested(result: Result) -> str:
    test = result.answer.interaction
    if not (result.shown and test and test.calibrated.known):
        return ""
    return p_value(test.calibrated.p) + _FAILS * test.overridden


def _line(result: Result, name: str, depth: int, last: str) -> ForestLine:
    row, answer = result.row, result.answer
    if not answer.estimated:
        return ForestLine(name, depth, ("", "", ""), note=result.state)
    events = " / ".join(count(getattr(row, f"{arm}_outcomes")) for arm in ARM_NAMES)
    marks = _FAILS * answer.overridden + _NOISY * answer.protected
    cells = events, answer.calibrated.text, last
    return ForestLine(
        f"{name} {marks}", depth, cells, answer.calibrated, answer.overridden, "not calibrated"
    )


def _as_forest(
    material: Material,
    kind: str,
    title: str,
    results: Sequence[Result],
    lines: list[ForestLine],
    last_heading: str,
) -> Exhibit:
    first, drawn = results[0], [each for each in results if each.answer.estimated]
    measure, asked = first.answer.measure, estimands(list(results))
    forced = any(each.answer.overridden for each in drawn) or any(
        line.cells and line.cells[-1].endswith(_FAILS) for line in lines
    )
    notes = [
        *(asked if len(asked) <= _MOST_ESTIMANDS else []),
        f"Events: {first.counts[1]}.",
        f"Bars span calibrated 95% confidence intervals (CI). {CALIBRATED}",
        *material.rounding * material.pooled,
        *[f"{_FAILS} Does not pass its diagnostics."] * forced,
        *[f"{_NOISY} From counts with noise, to protect small ones."]
        * any(each.answer.protected for each in drawn),
    ]
    headings = "Events", f"Calibrated {measure} (95% CI)", last_heading
    axis = f"{measure.capitalize()}, log scale"
    plot = Plot(outcome_forest, tuple(lines), headings, axis)
    return Exhibit(kind, title, notes, pd.DataFrame(map(_numbers, results)), plot)


def _numbers(result: Result) -> dict[str, Any]:
    """Not rounded, under the names of the results, for drawing the figure anew."""
    row, answer = result.row, result.answer
    names = ("target", "comparator", "nesting", "outcome", "analysis", "subgroup")
    return (
        {name: getattr(row, name) for name in names}
        | {"measure": answer.measure, "state": result.state, "protected": answer.protected}
        | {name: getattr(row, name) if answer.estimated else None for name in _RATIOS}
    )
