"""Does the interval cover a true 1 where a number confounds, on plain tables and on a CDM?

Each replicate is a comparison of its own people. All are read at once, from one pair of tables
and from one CDM, and each then gets its own propensity model and estimates as in a run.

    python -m benchmarks.validity.own_covariates [--runs 1000] [--people 1000]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from threadpoolctl import threadpool_limits

from ohdsi_lite.cdm.covariates.extract import extract_covariates
from ohdsi_lite.cdm.covariates.own import joined
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.cdm.covariates.values import as_blocks, own_values
from ohdsi_lite.cdm.source import open_cdm
from ohdsi_lite.designs.cohort_method.propensity import Adjuster, fit_propensity
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings
from ohdsi_lite.designs.inputs import Baseline
from ohdsi_lite.plain.reading import ColumnChoices, read_tables
from ohdsi_lite.stats.outcome_model import Outcomes, estimate_ratio
from testbed import plain_worlds as worlds

METHODS = ("none", "match", "stratify", "weight")


def from_tables(people, events):
    tables = read_tables(people, events, None, ColumnChoices())
    return tables.covariates(np.arange(len(people)), CovariateSettings())


def from_cdm(people, events, folder):
    """The vocabulary comes from a few people's CDM, and the records of all are written over it."""
    worlds.as_cdm(people[:20], events[events.person_id <= 20])[0].write(folder)
    ids, day = people.person_id, people.start.dt.date
    male = people.sex == "M"
    records = {
        "person": {
            "person_id": ids,
            "year_of_birth": worlds.DAY_0.year - people.age,
            "gender_concept_id": np.where(male, 8507, 8532),
        },
        "measurement": {
            "person_id": ids,
            "measurement_concept_id": worlds.EGFR,
            "measurement_date": day,
            "value_as_number": people.egfr,
            "unit_concept_id": worlds.ML_A_MINUTE,
        },
    }
    for name, columns in records.items():
        schema = pq.read_schema(folder / f"{name}.parquet")
        rows = pa.Table.from_pandas(pd.DataFrame(columns), preserve_index=False)
        for field in (each for each in schema if each.name not in columns):
            rows = rows.append_column(field, pa.nulls(len(rows), field.type))
        pq.write_table(rows, folder / f"{name}.parquet")
    egfr = {"measurements": [worlds.EGFR], "units": [worlds.ML_A_MINUTE]}
    settings = CovariateSettings(include=["demographics"], values={"egfr": egfr})
    days = people.start.to_numpy().astype("datetime64[D]").astype(np.int32)
    entries = pd.DataFrame({"person_id": ids, "index_day": days})
    with open_cdm(str(folder), threads=1, scratch=folder.parent) as cdm:
        usual = extract_covariates(cdm, entries, settings, [])
        return joined([usual, *as_blocks(own_values(cdm, entries, settings.values))])


def replicate(covariates, treated, had, days, seed):
    rows = np.arange(treated.size)
    fitted = fit_propensity(Baseline(covariates, rows), treated, seed)
    for method in METHODS:
        settings = CohortMethodSettings(design="cohort_method", adjustment={"method": method})
        score = fitted["rows"].score.to_numpy()
        made = Adjuster(settings, treated, score, treated.mean()).adjust(rows)
        outcomes = Outcomes(
            "cox",
            made.treated,
            events=had[made.rows],
            days=days[made.rows],
            cluster=made.sets if method == "match" else made.rows,
            strata=made.strata,
            weights=made.weights,
        )
        found = estimate_ratio(outcomes, None, seed)
        yield method, found.log_rr, found.log_lb <= 0 <= found.log_ub


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--people", type=int, default=1000)
    asked, rng = parser.parse_args(), np.random.default_rng(1)
    people, risk, _ = worlds.kidney_people(rng, asked.runs * asked.people)
    events = worlds.events_of(rng, people, {"injury": 3e-4 * risk})
    last = events.set_index("person_id").date.reindex(people.person_id).to_numpy()
    had = (~np.isnat(last)).astype(np.int64)
    days = (pd.Series(last).fillna(people.end) - people.start).dt.days.to_numpy() + 1
    treated = (people.exposure == "new").to_numpy()
    with tempfile.TemporaryDirectory() as folder:
        sources = {"tables": from_tables(people, events)}
        sources["CDM"] = from_cdm(people, events, Path(folder) / "cdm")
    found = []
    for source, covariates in sources.items():
        by_row = covariates.matrix.tocsr()
        for run in range(asked.runs):
            own = slice(run * asked.people, (run + 1) * asked.people)
            its = replace(covariates, matrix=by_row[own].tocsc())
            found += [(source, *r) for r in replicate(its, treated[own], had[own], days[own], run)]
    table = pd.DataFrame(found, columns=["source", "adjustment", "log_rr", "covered"])
    print(f"{asked.runs:,} runs of {asked.people:,} people, with {had.mean():.0%} cases")
    print(table.groupby(["source", "adjustment"], sort=False).mean().round(3))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
