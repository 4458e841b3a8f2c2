"""Informative events, protected estimates, q-values, clusters of controls and competing deaths."""

import sqlalchemy as sa
from alembic import op

revision = "results_0002"
down_revision = "results_0001"

TABLES = {
    "recomputed": {
        "site": sa.String,
        "protocol_hash": sa.String,
        "analysis": sa.String,
        "exposure_id": sa.String,
        "question_id": sa.String,
        "rr": sa.Double,
        "ci_95_lb": sa.Double,
        "ci_95_ub": sa.Double,
        "p": sa.Double,
        "cal_rr": sa.Double,
        "cal_ci_95_lb": sa.Double,
        "cal_ci_95_ub": sa.Double,
        "cal_p": sa.Double,
    },
}
COLUMNS = {
    "estimate": {
        "cluster": sa.String,
        "target_informative": sa.BigInteger,
        "comparator_informative": sa.BigInteger,
        "protected": sa.Boolean,
        "cal_q": sa.Double,
    },
    "kaplan_meier": {"death_risk": sa.Double},
    "prediction": {
        "varied": sa.BigInteger,
        "deaths": sa.BigInteger,
        "death_risk": sa.Double,
        "death_risk_lb": sa.Double,
        "death_risk_ub": sa.Double,
        "loss_strata": sa.BigInteger,
        "doubt": sa.String,
    },
    "prediction_survival": {"died": sa.Double},
    "risk_difference": {
        "death_target_risk": sa.Double,
        "death_comparator_risk": sa.Double,
        "death_difference": sa.Double,
        "death_lb": sa.Double,
        "death_ub": sa.Double,
    },
}


def upgrade() -> None:
    for name, columns in TABLES.items():
        op.create_table(name, *(sa.Column(key, kind) for key, kind in columns.items()))
    for name, columns in COLUMNS.items():
        for key, kind in columns.items():
            op.add_column(name, sa.Column(key, kind))
