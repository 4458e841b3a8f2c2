"""The events behind a profile for pooling, what an unblinding first showed, and deaths."""

import sqlalchemy as sa
from alembic import op

revision = "private_0002"
down_revision = "private_0001"

TABLES = {
    "first_shown": {
        "protocol_hash": sa.String,
        "fingerprint": sa.String,
        "analysis": sa.String,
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
    "look_taken": {
        "protocol_hash": sa.String,
        "analysis": sa.String,
        "question_id": sa.String,
        "true_rr": sa.Double,
        "look": sa.BigInteger,
        "date": sa.String,
        "reason": sa.String,
        "exposed_events": sa.Double,
        "expected_events": sa.Double,
        "information": sa.Double,
        "llr": sa.Double,
        "critical_value": sa.Double,
        "cal_critical_value": sa.Double,
        "alpha_spent": sa.Double,
        "cal_alpha_spent": sa.Double,
        "signal": sa.Boolean,
        "cal_signal": sa.Boolean,
        "null_mean": sa.Double,
        "null_sd": sa.Double,
        "n_negative": sa.BigInteger,
        "entries": sa.BigInteger,
    },
    "pool_count": {
        "analysis": sa.String,
        "question_id": sa.String,
        "target_outcomes": sa.BigInteger,
        "comparator_outcomes": sa.BigInteger,
        "target_informative": sa.BigInteger,
        "comparator_informative": sa.BigInteger,
    },
}
COLUMNS = {
    "prediction_score": {"died": sa.Boolean},
}


def upgrade() -> None:
    for name, columns in TABLES.items():
        op.create_table(name, *(sa.Column(key, kind) for key, kind in columns.items()))
    for name, columns in COLUMNS.items():
        for key, kind in columns.items():
            op.add_column(name, sa.Column(key, kind))
