"""How often the check of balance across a network fails, from the sites' rounded shares.

Run from the project's root: python -m benchmarks.network_balance
"""

import numpy as np
import pandas as pd

from ohdsi_lite.core import Check
from ohdsi_lite.network.export.evidence import coarse_balance
from ohdsi_lite.network.pool_checks import balance_check, pooled_balance
from ohdsi_lite.network.rules import BALANCE, PoolRule

NETWORKS, COVARIATES, MINIMUM = 200, 300, 5
RULE = PoolRule("bayesian", limits={BALANCE: 0.1})


def networks(rng, sites, people, shared):
    """The first covariate has a prevalence of 30%, and the `shared` standardized difference."""
    shape = NETWORKS, sites, COVARIATES
    prevalence = np.exp(rng.uniform(np.log(0.005), np.log(0.6), (NETWORKS, 1, COVARIATES)))
    prevalence[..., 0] = 0.3
    network, site, covariate = np.indices(shape).reshape(3, -1)
    rows = {"analysis": network, "site": site, "covariate_id": covariate, "covariate_name": ""}
    for arm, size in zip(("target", "comparator"), people, strict=True):
        n = size + rng.integers(0, MINIMUM, (NETWORKS, sites, 1))
        more = (arm == "target") * shared * np.sqrt(0.3 * 0.7) * (np.arange(COVARIATES) == 0)
        having = rng.binomial(n, np.broadcast_to(prevalence + more, shape))
        for when in ("before", "after"):
            rows[f"{arm}_people_{when}"] = size
            rows[f"{arm}_having_{when}"] = having.ravel()
            rows[f"{arm}_mean_{when}"] = (having / n).ravel()
    return pd.DataFrame(rows).assign(design_effect=1.0, is_binary=True, is_judged=True)


def failing_share(rows):
    failed = 0
    for _, own in rows.groupby("analysis"):
        shown = coarse_balance(own.assign(protocol_hash="", exposure_id=""), MINIMUM)
        pooled = pooled_balance([each for _, each in shown.groupby("site")])
        failed += next(balance_check(pooled, RULE)).status == Check.FAIL
    return failed / NETWORKS


if __name__ == "__main__":
    rng = np.random.default_rng(1)
    for sites, people in ((3, (200, 200)), (10, (200, 800)), (30, (60, 240))):
        shares = [failing_share(networks(rng, sites, people, shared)) for shared in (0, 0.2)]
        print(sites, people, *(f"{share:.1%}" for share in shares), flush=True)
