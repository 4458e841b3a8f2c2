"""What sites' bundles say of a risk model: its pooled measures, and whom each site would score."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike

import pandas as pd

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.settings import suggest
from ohdsi_lite.network.bundles import Bundle, read_bundles
from ohdsi_lite.prediction.stats.pooling import SCALES, pool_measure
from ohdsi_lite.prediction.transport.stats.sample import Moments, Shares, TargetSummary
from ohdsi_lite.results.schema import POOLED
from ohdsi_lite.stats.meta import Method
from ohdsi_lite.store.tables import Tables

_CENSORED_DEATHS = (
    "Its measures censor deaths, and the others' do not. Have it run the study again."
)


def comparable(bundles: Sequence[Bundle]) -> list[Bundle]:
    """Where deaths compete at any site, a run that censored them measured another risk."""
    about = pd.concat([bundle.tables["prediction"][["prediction", "deaths"]] for bundle in bundles])
    competing = about.prediction[about.deaths.fillna(0) > 0]

    def without_censored(tables: Tables) -> Tables:
        rows, measures = tables["prediction"], tables["prediction_metric"]
        censored = rows.prediction.isin(competing) & rows.deaths.isna() & rows.reason.isna()
        return tables | {
            "prediction": rows.assign(reason=rows.reason.mask(censored, _CENSORED_DEATHS)),
            "prediction_metric": measures[~measures.prediction.isin(rows.prediction[censored])],
        }

    return [replace(bundle, tables=without_censored(bundle.tables)) for bundle in bundles]


def pooled_predictions(bundles: Sequence[Bundle], method: Method) -> Tables:
    """A row for every model and measure, even where no site has it."""
    measures = [row for each in bundles for row in each.tables["prediction_metric"].itertuples()]
    rows = []
    for name in bundles[0].tables["prediction"].prediction:
        for metric in SCALES:
            given = [
                (m.estimate, m.se) for m in measures if (m.prediction, m.metric) == (name, metric)
            ]
            estimate, se = pd.DataFrame(given, columns=["estimate", "se"]).to_numpy(float).T
            keys = {"site": POOLED, "prediction": name, "metric": metric}
            rows.append(keys | pool_measure(metric, estimate, se, method))
    return {"pooled_prediction": pd.DataFrame(rows)}


def site_summary(
    bundle: str | PathLike[str], prediction: str | None = None
) -> tuple[TargetSummary, list[str]]:
    """The site's people as a target for `transport`, and the predictors that it kept at home."""
    [site] = read_bundles([bundle])
    people = site.tables["prediction"].set_index("prediction").people
    names = list(people.index)
    if not names:
        raise InputError(f"{bundle} is of a study without [predictions], so it has no summary.")
    name = names[0] if prediction is None and len(names) == 1 else prediction or ""
    if name not in names:
        raise InputError(
            f"Name one of the bundle's models with --prediction. {suggest(name, names)}"
        )
    rows = site.tables["prediction_predictor"]
    covariates: dict[str, Moments | Shares] = {}
    withheld = []
    for predictor, told in rows[rows.prediction == name].groupby("predictor", sort=False):
        if told.level.notna().all():
            # A masked count is written as minus the minimum, and taken as half of it.
            counts = told.people.astype(float).map(lambda n: n if n > 0 else -n / 2)
            shares = dict(zip(told.level, counts / counts.sum(), strict=True))
            covariates[predictor] = dict(sorted(shares.items()))
        elif told[["mean", "sd"]].notna().all(axis=None):
            covariates[predictor] = Moments(*told[["mean", "sd"]].iloc[0].tolist())
        else:
            withheld.append(predictor)
    if not covariates or pd.isna(people[name]):
        raise InputError(f"{bundle}: the site scored too few people to share a summary of {name}.")
    return TargetSummary(int(people[name]), covariates), withheld
