"""The source's outcomes: yes or no as given, or by a horizon where follow-up is in time."""

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.people import horizon_faults
from ohdsi_lite.prediction.transport.request import TIMES, Request
from ohdsi_lite.prediction.transport.tables import Table
from ohdsi_lite.stats.prediction.censoring import AtHorizon
from ohdsi_lite.stats.prediction.follow_up import FollowUp


def read_outcomes(table: Table, request: Request) -> tuple[Floats, Floats | None]:
    """A `Sample`'s outcome and time. Those who died first are known not to have the event."""
    ones, time = np.ones(len(table)), table.header(*TIMES)
    if time is None or request.ignores(time):
        if request.horizon is not None and request.model is None:
            table.faults.append(f"{table.name} has no column time for --horizon. Add it.")
        return _yes_or_no(table, request), None
    horizon = request.risk_horizon
    if horizon is None:
        table.faults.append(
            f"{table.name} has times, so give --horizon: the time that the risks are for. "
            f"If {request.outcome_column} is known by then for everybody, give --ignore {time}."
        )
        return ones, None
    event, death = table.outcomes(request.outcome_column, request.two_means)
    followed = table.times(time)
    table.faults += [] if table.faults else horizon_faults(table.name, followed, event, horizon)
    if table.faults:
        return ones, None
    at = AtHorizon(FollowUp(followed, event, death), horizon)
    return np.where(at.case | at.control, at.case, np.nan), np.where(at.outlasted, np.inf, followed)


def _yes_or_no(table: Table, request: Request) -> Floats:
    column = request.outcome_column
    values = table.numbers(column, allow_missing=request.complete_cases)
    bad = ~np.isin(values, (0, 1)) & ~np.isnan(values)
    table.refuse(bad, column, "is not 0 or 1", "Write 1 for the event and 0 for none.")
    for value, lack in ((0, "no events"), (1, "nobody without the event")):
        if (values == value).all():
            table.faults.append(
                f"{table.name} has {lack}: {column} is {value} in all {len(table):,} rows. "
                "Write 1 for the event and 0 for none."
            )
    return values
