"""Numbers from a CDM: the values and the age that a study asks for, and the values it left out."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.cohorts.checks import Gap
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.latest_values import latest_values
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.cdm.covariates.own import from_numbers
from ohdsi_lite.cdm.covariates.settings import CovariateSettings, ValueCovariate
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import about, concept_names, with_descendants

COMMON_SHARE = 0.1
FEWEST_MEASURED = 50
MOST_COMMON = 100


def own_values(
    cdm: Cdm, entries: pd.DataFrame, asked: Mapping[str, ValueCovariate]
) -> pd.DataFrame:
    """A column for each name, with a row for each person_id and index_day."""
    found = {}
    for name, each in asked.items():
        day = entries.index_day
        window = entries.assign(first_day=day - each.days, index_day=day - each.gap_days)
        measured = CohortDefinition(measurements=each.measurements)
        found[name] = latest_values(cdm, window, measured, each.between, each.units)["latest"].value
    return pd.DataFrame(found)


def unit_findings(cdm: Cdm, where: str, asked: ValueCovariate) -> Iterator[str]:
    """A `Gap` if no value can be used, and otherwise what is passed over."""
    lowest, highest = asked.between
    members = with_descendants(cdm, asked.measurements)
    units = about(cdm, "covariates/units", members, lowest=lowest, highest=highest)
    units = units.sort_values(["records", "unit"], ascending=False)
    listed, total = units.unit.isin(asked.units), units.records.sum()
    names = concept_names(cdm, units.unit) | {0: "no unit"}
    others = ", ".join(
        f"{row.records / total:.0%} in {names.get(row.unit, 'unit')} ({row.unit})"
        for row in units[~listed].itertuples()
    )
    if not total:
        yield Gap(f"{where}: no record of these measurements has a value. Check their concepts.")
    elif not listed.any():
        yield Gap(f"{where}.units: no value is in these units, with {others}. List the right ones.")
    elif not units.believed[listed].sum():
        yield Gap(f"{where}.between: no value in these units lies there. Check the range.")
    else:
        if others:
            yield (
                f"{where}: values in other units count as missing: {others}. Add to units any that "
                "is the same unit, and give another its own covariate."
            )
        if (outside := 1 - units.believed[listed].sum() / units.records[listed].sum()) >= 0.01:
            yield f"{where}: {outside:.0%} of the values lie outside between, and count as missing."


def common_values(
    cdm: Cdm, entries: pd.DataFrame, settings: CovariateSettings
) -> dict[str, pd.DataFrame]:
    """The latest values of common measurements, but for those that the study uses or excludes."""
    found = pd.DataFrame({"row_id": [], "concept_id": [], "unit": [], "value": []})
    least = max(int(COMMON_SHARE * len(entries)), FEWEST_MEASURED)
    if "measurement" in cdm.filled and len(entries) >= least:
        rows = {
            "row_id": np.arange(len(entries), dtype=np.int32),
            "person_id": entries.person_id.to_numpy(np.int64),
            "index_day": entries.index_day.to_numpy(np.int32),
        }
        window = {"days": settings.long_term_days, "gap": settings.gap_days, "least": least}
        with cdm.uploaded("covariate_entry", pa.table(rows)):
            found = cdm.fetch("covariates/common_values", **window).to_pandas()
    if found.empty:
        return {"values": pd.DataFrame()}
    excluded = settings.exclude
    if settings.exclude_descendants:
        excluded = list(with_descendants(cdm, excluded))
    found = found[~found.concept_id.isin(excluded)]
    for each in settings.values.values():
        used = found.concept_id.isin(with_descendants(cdm, each.measurements))
        found = found[~(used & found.unit.isin(each.units))]
    groups = found.groupby(["concept_id", "unit"])
    kept = groups.size().sort_values(ascending=False, kind="stable").index[:MOST_COMMON]
    names = concept_names(cdm, {each for pair in kept for each in pair}) | {0: "no unit"}
    columns = {}
    for concept, unit in kept:
        own = groups.get_group((concept, unit))
        # One mistyped value would widen the SD, and so hide any difference.
        value = own.value.clip(*own.value.quantile([0.01, 0.99]))
        what, how = (f"{names.get(each, 'concept')} ({each})" for each in (concept, unit))
        if value.min() < value.max():
            columns[f"{what}, in {how}"] = value.set_axis(own.row_id)
    return {"values": pd.DataFrame(columns).reindex(range(len(entries) * bool(columns)))}


def as_blocks(values: pd.DataFrame) -> list[Covariates]:
    numbers = {str(name): each.to_numpy(np.float64) for name, each in values.items()}
    return [each for column in numbers.items() for each in from_numbers(*column)]
