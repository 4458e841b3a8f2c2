"""The source's outcomes: yes or no as given, or by a horizon where follow-up is in time."""

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.io.table import header_key
from ohdsi_lite.prediction.losses import allow_for_losses
from ohdsi_lite.prediction.people import horizon_faults
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.transport.request import TIMES, Request
from ohdsi_lite.prediction.transport.stats.sample import RISK, PersonRows, indicators, log_odds
from ohdsi_lite.prediction.transport.tables import Table


def read_outcomes(table: Table, request: Request) -> tuple[Floats, AtHorizon | None]:
    """NaN for those who were lost. Those who died first are known not to have the event."""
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
    return np.where(at.case | at.control, at.case, np.nan), at


def columns_of_loss(table: Table, request: Request) -> tuple[Floats, ...]:
    terms = []
    for name in request.censoring_on:
        if column := table.header(name) or (name in table and name):
            terms += table.covariate(column)
        else:
            table.faults.append(f"{table.name} has no column {name} for --censoring-on.")
    # What is missing has a term of its own.
    return tuple(np.where(np.isfinite(each), each, 0) for each in terms)


def doubt_of_loss(table: Table, request: Request, at: AtHorizon, source: PersonRows) -> str | None:
    """As `validate` would raise it: too few are followed, or loss depends on an unused column."""
    known = {name: np.nan_to_num(values) for name, values in source.columns.items()}
    if RISK not in known or table.faults:
        return None
    risk, terms = known.pop(RISK), list(source.of_loss)
    for name, values in known.items():
        terms += (
            list(indicators(values, source.levels[name]).T) if name in source.levels else [values]
        )

    def others() -> dict[str, list[Floats]]:
        used = set(map(header_key, (*known, *TIMES, *request.ignore)))
        found = {} if request.censoring_on else table.other_covariates(np.arange(len(table)))
        return {name: each for name, each in found.items() if header_key(name) not in used}

    return allow_for_losses(at, [log_odds(risk)], [risk], terms, others).doubt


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
