"""Where the commands on a table get risks from: a column of it, or a model that scores it."""

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.table import Source
from ohdsi_lite.prediction.model import Document, RiskModel
from ohdsi_lite.prediction.people import PersonTable
from ohdsi_lite.prediction.time_units import TimeUnit, unit_of


def risk_source(column: str | None, model: RiskModel | Document | None) -> str | RiskModel | None:
    if column is not None and model is not None:
        raise InputError(f"Risks come from the column {column} or from a model. Give only one.")
    return column if model is None else RiskModel.load(model)


def _own_horizon(people: PersonTable, sources: list[str | RiskModel]) -> float:
    for each in sources:
        if isinstance(each, RiskModel) and each.horizon:
            return each.horizon
    raise InputError(
        f"{people.name} has times, so give the horizon: the time that the risks are for. "
        "To ignore the times, say that the outcome is binary."
    )


def source_names(sources: list[str | RiskModel]) -> list[str]:
    names = [each if isinstance(each, str) else each.name for each in sources]
    if len(set(names)) == len(names):
        return names
    return [f"{name} {number}" for number, name in enumerate(names, 1)]


def timed_table(
    data: Source,
    sources: list[str | RiskModel],
    others: list[str],
    time: str,
    horizon: float | None,
    *,
    binary: bool,
    unit: str | None,
) -> tuple[PersonTable, float | None, TimeUnit | None]:
    """The table, the horizon and its unit. The horizon is by default a model's own, and None for
    a binary outcome."""
    if binary and horizon is not None:
        raise InputError("A binary outcome has no horizon. Give one or the other.")
    needed = [c for each in sources for c in ([each] if isinstance(each, str) else each.predictors)]
    if time != "time" or horizon is not None:
        needed.append(time)
    people = PersonTable(data, [*others, *needed], [time])
    if binary or time not in people:
        return people, None, None
    of_models = (each.time_unit for each in sources if isinstance(each, RiskModel))
    known = unit_of(unit, people.spelt(time), of_models)
    return people, _own_horizon(people, sources) if horizon is None else horizon, known
