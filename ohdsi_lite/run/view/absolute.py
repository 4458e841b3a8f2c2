"""The absolute effects of a study or a network, as a table and in a terminal."""

from collections.abc import Iterator

import pandas as pd

from ohdsi_lite.report.absolute import absolute_lines, arm_pair, e_value_pair
from ohdsi_lite.report.blocks import Block, Heading, Note
from ohdsi_lite.report.formats import exposure_of

_KEY = ["site", "analysis", "question_id"]
_ASKED = ["target", "comparator", "nesting", "outcome", "overridden"]


def absolute_rows(estimates: pd.DataFrame, effects: pd.DataFrame) -> pd.DataFrame:
    """Those of the questions of interest among `estimates`, with the names of their cohorts."""
    asked = estimates.loc[estimates.verdict.notna(), [*_KEY, *_ASKED]]
    asked = asked.assign(overridden=asked.overridden.eq(True))
    ordered = effects.sort_values(["measure", "day"], kind="stable")
    return asked.merge(ordered.drop(columns=["protocol_hash", "exposure_id"]), on=_KEY)


def absolute_blocks(estimates: pd.DataFrame, effects: pd.DataFrame) -> Iterator[Block]:
    opened = estimates[estimates.verdict.notna() & estimates.ci_95_lb.notna()]
    if opened.empty:
        yield "No question has an estimate. Absolute effects are computed only on unblinding."
        return
    for _, own in opened.groupby("question_id", sort=False):
        rows = list(own.itertuples())
        names = {r.analysis: r.analysis + " (overridden)" * bool(r.overridden) for r in rows}
        yield Heading(f"{exposure_of(rows[0])}: {rows[0].outcome}")
        yield pd.DataFrame(
            {
                "analysis": names[row.analysis],
                "person-years": arm_pair(row, "person_years", 0),
                "events in 1,000 years": arm_pair(row, "rate", 1),
                "E-value (limit)": e_value_pair(row),
                "calibrated": e_value_pair(row, "cal_"),
            }
            for row in rows
        )
        shown = absolute_rows(own, effects)
        for measure, heading in (("risk", "cases in 1,000"), ("time_lost", "days lost in 1,000")):
            table = [
                {
                    "analysis": analysis,
                    "within": line.within,
                    heading: line.arms,
                    "difference (95% CI)": line.difference(),
                    "calibrated": line.difference("cal_"),
                }
                | {"calibrated ratio": line.ratio, "number needed": line.number_needed}
                for name, analysis in names.items()
                for line in absolute_lines(shown[shown.analysis == name], measure)
            ]
            if table:
                yield pd.DataFrame(table).iloc[:, : None if measure == "risk" else -2]
        for reason in shown.reason.dropna().unique():
            yield Note(f"Where a figure is missing: {reason}")
    yield Note("Pairs are of the target and the comparator. Rates are not weighted or calibrated.")
