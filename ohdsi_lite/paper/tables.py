"""A manuscript's tables, with their cells as a journal prints them."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ohdsi_lite.core import ARM_NAMES
from ohdsi_lite.paper.material import Exhibit, Material, Result, grouped
from ohdsi_lite.report.absolute import AbsoluteLine, absolute_lines, e_value_pair
from ohdsi_lite.report.formats import (
    MISSING,
    RatioInterval,
    capital,
    count,
    listing,
    number,
    p_value,
    percent,
)
from ohdsi_lite.results.derived import with_rates

Cells = dict[str, str]

CALIBRATED = "Calibration allows for the bias that the controls show."
_PROTECTED = "Protected: from counts with noise."
_RATES = "Rates are of the people compared, without weights or calibration."
_E_VALUE = (
    "The E-value is the risk ratio that a confounder would need, with both the treatment and the "
    "outcome, to explain the estimate away; in brackets is that of the nearer limit."
)
_ABSOLUTE = (
    "Risks allow for death as a competing event. A difference is the target's figure less the "
    "comparator's, and a calibrated one is for the people on the target."
)
_Q_VALUE = "A q-value is Benjamini and Hochberg's, over all the study's answers."
_WHEN = {"before": "before adjustment", "after": "as analysed"}


def main_tables(material: Material) -> Iterator[Exhibit]:
    """Designs count different things, so each has its own."""
    for own in grouped(material.of_everyone, lambda each: each.about.design):
        lines = [_asked(each) | _main_cells(material, each) | _remark(each) for each in own]
        measures = listing(f"{each.answer.measure}s" for each in own)
        title = f"People, events and {measures}{', pooled' * material.pooled}"
        notes = _main_notes(material, own, _frame(lines).columns)
        yield Exhibit("main_table", title, notes, _frame(lines))


def subgroup_tables(material: Material) -> Iterator[Exhibit]:
    every = [each for own in with_subgroups(material) for each in own]
    for own in grouped(every, lambda each: each.about.design):
        lines = [
            _asked(each)
            | {"Subgroup": subgroup_name(each)}
            | _main_cells(material, each)
            | _interaction(each)
            | _remark(each)
            for each in own
        ]
        notes = _main_notes(material, own, _frame(lines).columns)
        notes.append("Each subgroup is calibrated on its own controls.")
        yield Exhibit("subgroup_table", "Effects in subgroups", notes, _frame(lines))


def with_subgroups(material: Material) -> list[list[Result]]:
    """Each open analysis of a question that has subgroups. Everyone comes first."""
    groups = grouped(material.results, lambda each: (each.scope.number, each.row.analysis))
    return [own for own in groups if own[1:] and own[0].shown]


def subgroup_name(result: Result) -> str:
    return "Everyone" if result.scope.of_everyone else str(result.row.subgroup)


def _frame(lines: list[Cells]) -> pd.DataFrame:
    """Without the columns that say nothing, and with the remarks last."""
    table = pd.DataFrame(lines).fillna("")
    table = table.loc[:, ~table.isin(["", MISSING]).all()]
    return table[sorted(table, key=lambda heading: heading == "Remarks")]


def _asked(result: Result) -> Cells:
    row = result.row
    return {
        "Target": row.target,
        "Comparator": row.comparator,
        "In people with": row.nesting,
        "Outcome": row.outcome,
        "Analysis": result.analysis + ", primary" * result.answer.primary,
    }


def _main_cells(material: Material, result: Result) -> Cells:
    if not result.shown:
        return {}
    row, answer, pool = result.row, result.answer, result.pool
    cells = {"Sites": str(len(pool.joined))} if pool else {}
    cells |= _count_cells(row, *result.counts)
    cells |= _ratio_cells(answer.measure, answer.uncalibrated, answer.calibrated)
    cells["q"] = p_value(answer.q)
    if pool:
        cells["I², uncalibrated"] = percent(pool.i2[0])
    if known := [line for line in _absolute(material, result, "risk") if line.known]:
        cells |= _risk_cells(([line for line in known if line.calibrated] or known)[-1])
    return cells | {"E-value, calibrated (nearer limit)": e_value_pair(row, "cal_")}


def _count_cells(row: Any, people: str, events: str) -> Cells:
    cells = {}
    for heading, column, sides, show in (
        ("People", "subjects", people, count),
        ("Events", "outcomes", events, count),
        ("Person-years", "person_years", events, count),
        ("Events per 1,000 person-years", "rate", events, lambda rate: number(rate, 1)),
    ):
        # Where the two counts are of the same people, there is one side.
        for arm, side in zip(ARM_NAMES, sides.split(" / "), strict=False):
            cells[f"{heading}: {side}"] = show(getattr(row, f"{arm}_{column}"))
    return cells


def _ratio_cells(measure: str, uncalibrated: RatioInterval, calibrated: RatioInterval) -> Cells:
    return {
        f"{capital(measure)} (95% CI)": uncalibrated.text,
        f"Calibrated {measure} (95% CI)": calibrated.text,
        "Calibrated p": p_value(calibrated.p),
    }


def _absolute(material: Material, result: Result, measure: str) -> list[AbsoluteLine]:
    rows = material.rows("absolute_effect", site=result.row.site, **result.keys)
    return absolute_lines(rows, measure)


def _risk_cells(line: AbsoluteLine) -> Cells:
    return {
        "Horizon, days": count(line.row.day),
        "Calibrated risk difference per 1,000 people (95% CI)": line.difference("cal_"),
        "Calibrated number needed (95% CI)": line.number_needed,
    }


def _interaction(result: Result) -> Cells:
    test = result.answer.interaction
    if not (result.shown and test and test.calibrated.known):
        return {}
    return {
        "Tested against": test.reference + " (by override)" * test.overridden,
        "Calibrated ratio of ratios (95% CI)": test.calibrated.text,
        "p for interaction": p_value(test.calibrated.p),
    }


def _remark(result: Result) -> Cells:
    answer = result.answer
    if not result.shown:
        return {"Remarks": f"{capital(result.state)}."}
    remarks = [*result.cautions, *[_PROTECTED] * answer.protected]
    if not answer.estimated:
        remarks.append(f"Not estimable. {answer.reason}")
    elif answer.inconclusive:
        remarks.append(f"Inconclusive diagnostics: {', '.join(answer.inconclusive)}.")
    if answer.estimated and not answer.calibrated.known:
        remarks.append("Not calibrated.")
    return {"Remarks": " ".join(remarks)}


def _main_notes(material: Material, results: list[Result], headings: pd.Index) -> list[str]:
    def has(start: str) -> bool:
        return bool(headings.str.startswith(start).any())

    horizon = f"{_ABSOLUTE} The horizon is the longest that has a calibrated figure."
    return [
        *estimands(results),
        *[f"CI is confidence interval. {CALIBRATED}"] * has("Calibrated"),
        *[_RATES] * has("Events per"),
        *[_Q_VALUE] * ("q" in headings),
        *[horizon, *_noise(material)] * has("Horizon"),
        *[_E_VALUE] * has("E-value"),
        *material.rounding * has("People"),
    ]


def estimands(results: list[Result]) -> list[str]:
    """In whom, against what and over which days, and then how each analysis goes about it."""
    everyone, said = [each for each in results if each.scope.of_everyone], []
    several = len({each.row.analysis for each in everyone}) > 1

    def about(own: list[Result], text: str, only: str = "") -> str:
        names = listing(f"“{each.row.analysis}”" for each in own)
        return f"In {names}{only}: {text[0].lower()}{text[1:]}" if several or only else text

    for own in grouped((each for each in everyone if each.estimand), lambda each: each.estimand):
        special = all(each.row.own_settings for each in own)
        only = f", for {listing(each.row.outcome for each in own)}" if special else ""
        said.append(about(own, own[0].estimand, only))
    alike = grouped(everyone, lambda each: each.method)
    return said + [about(own, own[0].method) for own in alike if own[0].method]


def _noise(material: Material) -> list[str]:
    return ["Absolute effects follow from masked counts."] * material.masked


def absolute_tables(material: Material) -> Iterator[Exhibit]:
    for measure, kind, unit in (
        ("risk", "risks", "Cases"),
        ("time_lost", "time_lost", "Days lost"),
    ):
        lines, having = [], []
        for each in material.shown:
            for line in _absolute(material, each, measure):
                lines.append(_asked(each) | _horizon_cells(line, unit, each))
                having.append(each)
        if lines:
            name = "Risks" if measure == "risk" else "Restricted mean time lost"
            notes = [*estimands(having), f"CI is confidence interval. {CALIBRATED}", _ABSOLUTE]
            notes += _noise(material)
            title = f"{name} by each horizon{', pooled' * material.pooled}"
            yield Exhibit(kind, title, notes, _frame(lines))


def _horizon_cells(line: AbsoluteLine, unit: str, result: Result) -> Cells:
    arms = zip(ARM_NAMES, line.arms.split(" / "), strict=True)
    reason = [f"Not calibrated. {line.row.reason}"] * bool(line.row.reason)
    return {
        "Horizon, days": count(line.row.day),
        "Sites": count(line.row.n_sites),
        **{f"{unit} per 1,000 people: on the {arm}": value for arm, value in arms},
        "Difference per 1,000 people (95% CI)": line.difference(),
        "Calibrated difference per 1,000 people (95% CI)": line.difference("cal_"),
        "Calibrated ratio (95% CI)": line.ratio,
        "Calibrated number needed (95% CI)": line.number_needed,
        "Remarks": " ".join([*result.cautions, *reason]),
    }


def first_tables(material: Material) -> Iterator[Exhibit]:
    """Table 1, of each analysis of each comparison, at each site."""
    for first, *_ in grouped(material.shown, lambda r: (r.row.analysis, r.row.exposure_id)):
        row = first.row
        lines = material.rows("table_one", analysis=row.analysis, exposure_id=row.exposure_id)
        for site, own in lines.groupby("site"):
            at = {"Site": site} if material.pooled else {}
            title = (
                f"Characteristics at the start of treatment: {first.comparison}, in analysis "
                f"“{first.analysis}”{f', at {site}' * material.pooled}"
            )
            notes = [
                "The people are those of the comparison, before any are left out for having had "
                "an outcome. As analysed, they have the weights of the analysis's adjustment.",
                "Conditions and drugs are those of the long look-back.",
                *["Figures are as the site releases them, without those of few people."]
                * material.masked,
            ]
            table = _characteristics(own, {arm: getattr(row, arm) for arm in ARM_NAMES})
            subject = {"Analysis": row.analysis, **at, "Comparison": first.comparison}
            yield Exhibit("table_1", title, notes, table, subject=subject)


def _characteristics(rows: pd.DataFrame, arms: dict[str, str]) -> pd.DataFrame:
    records = rows.sort_values("line").fillna({"heading": ""}).to_dict("records")
    names = [
        (f"{row['heading']}: " if row["heading"] else "")
        + row["characteristic"]
        + ", %" * bool(row["is_binary"])
        for row in records
    ]
    columns = {"Characteristic": ["People", *names]}
    for when in ("before", "after") if rows.target_after.notna().any() else ("before",):
        for arm, name in arms.items():
            values = (row[f"{arm}_{when}"] * (100 if row["is_binary"] else 1) for row in records)
            people = count(records[0][f"{arm}_people_{when}"])
            columns[f"{name} ({arm}), {_WHEN[when]}"] = [people, *(number(v, 1) for v in values)]
        differences = (number(row[f"sdm_{when}"]) for row in records)
        columns[f"Standardized difference, {_WHEN[when]}"] = ["", *differences]
    return pd.DataFrame(columns)


def shown_sites(result: Result) -> list[str]:
    """Those whose own estimate is open."""
    if not result.pool:
        return [result.row.site]
    return [each.name for each in result.pool.sites if each.shown]


def site_table(material: Material, result: Result) -> pd.DataFrame:
    """Of a pool."""
    rows = with_rates(material.rows("estimate", **result.keys))
    rows = {row.site: row for row in rows[rows.site.isin(shown_sites(result))].itertuples()}
    lines = []
    for site in result.pool.sites if result.pool else ():
        cells, remark = {"Site": site.name}, f"{capital(site.words)}."
        remark += f" It {site.why}." * bool(site.unmet)
        if row := rows.get(site.name):
            ratios = RatioInterval.of(row), RatioInterval.of(row, "cal_")
            cells |= _count_cells(row, *result.counts)
            cells |= _ratio_cells(result.answer.measure, *ratios)
            remark += f" {_PROTECTED}" * (row.protected is True)
        lines.append(cells | {"Remarks": remark})
    return _frame(lines)
