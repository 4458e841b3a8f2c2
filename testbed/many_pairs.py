"""Made-up results of a study of every pair of drugs, for the size and working of its report."""

import json
from itertools import combinations, product

import numpy as np
import pandas as pd
from scipy.stats import norm

from ohdsi_lite.core import Z_95, EstimateKey
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import open_results, write_results
from ohdsi_lite.store.folder import OutputFolder

COPIED = ("study", "cohort", "data_finding", "unblinding")
REPEATED = ("analysis", "estimate", "diagnostic", "calibration")
HARM = 8.0  # of the first drug, on the first outcome; there is no other effect


def write_every_pair(source, out, drugs, outcomes, analyses):
    """`source` is the folder of an unblinded cohort study, whose first question is repeated.

    Its analyses are taken in turn. From the third, every other one has a fixed time at risk.
    """
    with open_results(source) as results:
        tables = {name: results[name] for name in (*COPIED, *REPEATED)}
    rows, checks = tables["estimate"].query("subgroup.isna()"), tables["diagnostic"]
    first = rows[rows.verdict.notna()].iloc[0]
    protocol = json.loads(tables["study"].protocol[0])
    models = list(protocol["analyses"].items())
    names, settings = [], {}
    for place in range(analyses):
        model, own = models[place % len(models)]
        name = model if place < len(models) else f"{model} {place + 1}"
        fixed = {"end": "cohort_start + 365"} if place > 1 and place % 2 else {}
        settings[name] = own | {"time_at_risk": own["time_at_risk"] | fixed}
        names.append({"analysis": model, "called": name})
    tables["study"]["protocol"] = json.dumps(protocol | {"analyses": settings})

    pairs = pd.DataFrame(combinations(drugs, 2), columns=["target", "comparator"])
    pairs["exposure_id"] = pairs["control_set"] = pairs.target + " against " + pairs.comparator
    asked = pd.DataFrame(product([first.question_id], outcomes), columns=["question_id", "named"])

    def in_every_pair(rows):
        """The first question's rows come once for each outcome."""
        rows = rows.merge(asked, "left").drop(columns=pairs.columns, errors="ignore")
        rows = pairs.merge(rows, "cross")
        own = rows.named.fillna(rows.question_id)
        return rows.assign(question_id=(rows.exposure_id + own).where(own.notna(), None))

    own = checks[checks.exposure_id == first.exposure_id]
    own = own[own.question_id.isna() | (own.question_id == first.question_id)]
    estimates = in_every_pair(rows[rows.verdict.isna() | (rows.question_id == first.question_id)])
    sets = tables["calibration"].query("control_set == @first.control_set")
    tables |= {
        "estimate": estimates.assign(outcome=estimates.named.fillna(estimates.outcome)),
        "diagnostic": in_every_pair(own),
        "calibration": pairs.merge(sets.drop(columns="control_set"), "cross"),
    }
    for name in REPEATED:
        each = pd.DataFrame(names).merge(tables[name])
        tables[name] = each.assign(analysis=each.called)[metadata.tables[name].columns.keys()]
    _draw_effects(tables["estimate"], drugs[0], outcomes[0])
    out.mkdir(parents=True)
    revealed = set(EstimateKey.of_rows(tables["estimate"]))
    path = OutputFolder(out).results
    write_results(path, tables, site="local", protocol_hash="made-up", revealed=revealed)


def _draw_effects(rows, drug, outcome):
    opened = rows.verdict.notna() & rows.rr.notna()
    own, rng = rows[opened], np.random.default_rng(0)
    se = rng.uniform(0.1, 0.3, len(own))
    truth = np.log(HARM) * ((own.target == drug) & (own.outcome == outcome)).to_numpy()
    found = truth + rng.normal(0, 0.5 * se)
    for prefix, centre, spread in (("", found + 0.1, se), ("cal_", found, 1.2 * se)):
        figures = {
            "log_rr": centre,
            "se_log_rr": spread,
            "rr": np.exp(centre),
            "ci_95_lb": np.exp(centre - Z_95 * spread),
            "ci_95_ub": np.exp(centre + Z_95 * spread),
            "p": 2 * norm.sf(np.abs(centre) / spread),
        }
        for name, values in figures.items():
            rows.loc[opened, prefix + name] = values
    for arm in ("target", "comparator"):
        rows.loc[opened, f"{arm}_subjects"] = rng.integers(2_000, 50_000, len(own))
        rows.loc[opened, f"{arm}_outcomes"] = rng.integers(20, 500, len(own))
