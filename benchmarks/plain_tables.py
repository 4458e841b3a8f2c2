"""Studies on plain tables: their speed, and whether they give a CDM's estimates.

python -m benchmarks.plain_tables speed [--people 100000] [--no-positive-controls]
python -m benchmarks.plain_tables same STUDY.toml CDM
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import ohdsi_lite
from ohdsi_lite.designs.cohort_method import comparison
from ohdsi_lite.run.folder import select
from ohdsi_lite.study.reading import read_study
from testbed.plain_worlds import events_of, kidney_people, kidney_study


def speed(asked, out):
    """50 covariates: 11 numbers, 5 categories and 34 flags. A control has 0.1 to 3% of people."""
    rng, count = np.random.default_rng(0), asked.people
    people, risk, chance = kidney_people(rng, count, missing=0.1)
    more = {f"number {n}": rng.normal(chance * (n % 2), 1) for n in range(9)}
    more |= {f"category {n}": rng.choice(list("abcde"), count) for n in range(3)}
    more |= {f"flag {n}": rng.random(count) < 0.02 + chance * n / 100 for n in range(33)}
    rates = {f"control {n}": r * risk**0.3 for n, r in enumerate(np.geomspace(3e-6, 9e-5, 50))}
    events = events_of(rng, people, {"injury": 5e-5 * risk} | rates)
    study = kidney_study(adjustment={"method": "match"})
    study["controls"] = {"negative_outcomes": list(rates)}
    if asked.no_positive_controls:
        study["controls"]["positive_effect_sizes"] = []
    people = people.assign(**more)
    started = time.process_time()
    ohdsi_lite.run_study(study, people=people, events=events, out=out, threads=1)
    ran = time.process_time()
    results = ohdsi_lite.unblind(out, reason="Timing", override=True, threads=1)
    print(f"run {ran - started:.1f}, unblind {time.process_time() - ran:.1f} CPU seconds")
    print(f"{len(results.table('estimate'))} estimates")


def written_out(design):
    """The entries that a comparison was given, with their covariates, as tables."""
    data, people = design.data, design.population
    covariates = data.baseline.covariates

    def dates(days):
        return np.asarray(days).astype("datetime64[D]")

    values = covariates.matrix.tocoo()
    codes = {
        "person_id": data.person_ids[people.person[values.row]],
        "start": dates(people.index_day[values.row]),
        "code": covariates.reference.covariate_id.to_numpy()[values.col],
        "value": values.data,
    }
    rows = data.cohorts.assign(
        name=data.cohorts.cohort_definition_id, start=dates(data.cohorts.start_day)
    )
    period = data.periods_covering(rows.person.to_numpy(), rows.start_day.to_numpy())
    observed = period.start_day.to_numpy() <= rows.start_day.to_numpy()
    rows = rows.assign(
        person_id=rows.subject_id,
        end=dates(rows.end_day),
        observation_start=dates(period.start_day),
        observation_end=dates(period.end_day),
    )
    return rows[observed], pd.DataFrame(codes)


def same(asked, out):
    """Folds follow the cohorts' definitions, so both runs are given one seed."""
    study = json.loads(read_study(asked.study).finish().to_json()) | {"blind": False}
    study["controls"]["positive_effect_sizes"] = []
    diagnose = comparison.Comparison.diagnose
    with (
        patch.object(comparison, "comparison_seed", lambda *_: 1),
        patch.object(comparison.Comparison, "diagnose", autospec=True, side_effect=diagnose) as spy,
    ):
        on_cdm = ohdsi_lite.run_study(study, cdm=asked.cdm, out=out / "cdm", threads=1)
        rows, codes = written_out(spy.call_args.args[0])
        names = select(str(out / "cdm"), "FROM cohort_definition", private=True).to_pandas()
        rows["name"] = rows.name.map(names.set_index("cohort_definition_id").cohort_definition_name)
        arms = [study["questions"][0][arm] for arm in ("target", "comparator")]
        columns = ["person_id", "start", "end", "observation_start", "observation_end"]
        people = rows[columns].assign(exposure=rows.name)[rows.name.isin(arms)]
        events = rows[["person_id"]].assign(outcome=rows.name, date=rows.start)[
            ~rows.name.isin(arms)
        ]
        expected = on_cdm.table("estimate")
        controls = expected.outcome[expected.true_rr == 1].unique().tolist()
        study["controls"] = {"negative_outcomes": controls, "positive_effect_sizes": []}
        del study["cohorts"]
        plain = ohdsi_lite.run_study(
            study, people=people, events=events, codes=codes, out=out / "plain", threads=1
        )
    keys = ["analysis", "outcome"]
    both = expected.merge(plain.table("estimate"), on=keys, suffixes=("", "_plain"), validate="1:1")
    print(f"{len(people):,} people, {len(events):,} events, {len(codes):,} codes")
    print(f"{len(both)} of {len(expected)} estimates, {both.log_rr.count()} with a ratio")
    print(f"Same status: {(both.status == both.status_plain).all()}")
    for column in ("log_rr", "se_log_rr"):
        largest = (both[column] - both[f"{column}_plain"]).abs().max()
        print(f"Largest difference in {column}: {largest:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(required=True)
    timed, compared = jobs.add_parser("speed"), jobs.add_parser("same")
    timed.add_argument("--people", type=int, default=100_000)
    timed.add_argument("--no-positive-controls", action="store_true")
    timed.set_defaults(job=speed)
    compared.add_argument("study")
    compared.add_argument("cdm")
    compared.set_defaults(job=same)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asked.job(asked, Path(folder) / "out")


if __name__ == "__main__":
    main()
