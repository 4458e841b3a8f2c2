"""What follows from a row of `estimate` alone: person-years, rates and E-values.

None is stored, so a masked row gives only what its masked figures give.
"""

import numpy as np
import pandas as pd

from ohdsi_lite.core import ARM_NAMES
from ohdsi_lite.designs import measure_of
from ohdsi_lite.designs.settings import DAYS_A_YEAR
from ohdsi_lite.results.multiplicity import Analyses
from ohdsi_lite.stats.e_values import COMMON, as_risk_ratio, e_values

RATES = [f"{arm}_{what}" for what in ("person_years", "rate") for arm in ARM_NAMES]
E_VALUES = [prefix + name for prefix in ("", "cal_") for name in ("e_value", "e_value_limit")]


def of_interest(rows: pd.DataFrame) -> pd.Series:
    """`Question.of_interest`, for rows of the estimate table."""
    return rows.true_rr.isna() & ~rows.believed_effect.isin([True])


def with_derived(rows: pd.DataFrame, analyses: Analyses) -> pd.DataFrame:
    return with_e_values(with_rates(rows), analyses)


def with_rates(rows: pd.DataFrame) -> pd.DataFrame:
    """Rates are of the people compared, without weights, for each 1,000 person-years."""
    columns = {}
    for arm in ARM_NAMES:
        years, events = rows[f"{arm}_days"].astype(float) / DAYS_A_YEAR, rows[f"{arm}_outcomes"]
        columns[f"{arm}_person_years"] = years = years.where(years >= 0)
        columns[f"{arm}_rate"] = 1000 * events.astype(float).where(lambda n: n >= 0) / years
    return rows.assign(**{name: columns[name].replace(np.inf, np.nan) for name in RATES})


def with_e_values(rows: pd.DataFrame, analyses: Analyses) -> pd.DataFrame:
    """Only a comparison of two cohorts shows how common the outcome is. Others take it as rare."""
    events, people = (
        sum(rows[f"{arm}_{what}"].astype(float).clip(lower=0) for arm in ARM_NAMES)
        for what in ("outcomes", "subjects")
    )
    common = (rows.comparator.notna() & (events >= COMMON * people) & (people > 0)).to_numpy()
    measures = [measure_of(name, analyses) for name in rows.analysis]
    columns = {}
    for prefix in ("", "cal_"):
        figures = rows[[prefix + name for name in ("rr", "ci_95_lb", "ci_95_ub")]]
        ratios = np.array([figures[name].to_numpy(float, na_value=np.nan) for name in figures])
        for kind in ("hazard", "odds"):
            own = common & np.array([kind in measure for measure in measures], bool)
            ratios[:, own] = as_risk_ratio(ratios[:, own], kind)
        columns[f"{prefix}e_value"], columns[f"{prefix}e_value_limit"] = e_values(*ratios)
    return rows.assign(**columns)
