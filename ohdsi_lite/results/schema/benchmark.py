"""The methods benchmark's own tables. A row without a stratum covers all strata."""

from ohdsi_lite.results.schema.calibration import METRICS
from ohdsi_lite.results.schema.columns import FLAG, SUMMARY, TALLY, TEXT, table

table(
    "benchmark_pair",
    question_id=TEXT,
    stratum=TEXT,
    target=TEXT,
    outcome=TEXT,
    believed_effect=FLAG,
    mdrr=SUMMARY,
    powered=FLAG,
)
table("benchmark_metric", analysis=TEXT, stratum=TEXT, powered_only=FLAG, **METRICS)
table(
    "benchmark_verdict",
    analysis=TEXT,
    stratum=TEXT,
    powered_only=FLAG,
    verdict=TEXT,
    n_negative=TALLY,  # with an estimate
    n_believed_effects=TALLY,
    believed_effect_auc=SUMMARY,
)
