"""The private store's first tables."""

import sqlalchemy as sa
from alembic import op

revision = "private_0001"
down_revision = None

TABLES = {
    "run": {
        "study": sa.String,
        "protocol_hash": sa.String,
        "site": sa.String,
        "source": sa.String,
        "reach": sa.String,
        "fingerprint": sa.String,
        "packaged": sa.Boolean,
        "min_cell_count": sa.Integer,
        "finished": sa.Boolean,
    },
    "unblinding": {
        "unblinded_at": sa.DateTime,
        "reason": sa.String,
        "override": sa.Boolean,
        "protocol_hash": sa.String,
        "fingerprint": sa.String,
    },
    "step": {
        "key": sa.String,
        "root": sa.String,
        "name": sa.String,
        "seconds": sa.Double,
        "finished_at": sa.DateTime,
    },
    "step_output": {
        "key": sa.String,
        "name": sa.String,
        "part": sa.Integer,
        "arrow": sa.LargeBinary,
    },
    "cohort_definition": {
        "cohort_definition_id": sa.BigInteger,
        "cohort_definition_name": sa.String,
        "cohort_definition_description": sa.String,
        "cohort_definition_syntax": sa.String,
    },
    "cohort": {
        "cohort_definition_id": sa.BigInteger,
        "subject_id": sa.BigInteger,
        "cohort_start_date": sa.Date,
        "cohort_end_date": sa.Date,
    },
    "control": {
        "question_id": sa.String,
        "target_id": sa.BigInteger,
        "comparator_id": sa.BigInteger,
        "nesting_id": sa.BigInteger,
        "outcome_id": sa.BigInteger,
    },
    "injected_outcome": {
        "analysis": sa.String,
        "exposure_id": sa.String,
        "question_id": sa.String,
        "subject_id": sa.BigInteger,
        "event_date": sa.Date,
    },
    "propensity_score": {
        "analysis": sa.String,
        "exposure_id": sa.String,
        "subject_id": sa.BigInteger,
        "index_date": sa.Date,
        "treated": sa.Boolean,
        "score": sa.Double,
        "stratum": sa.BigInteger,
    },
    "prediction_score": {
        "prediction": sa.String,
        "subject_id": sa.BigInteger,
        "index_date": sa.Date,
        "lp": sa.Double,
        "risk": sa.Double,
        "days": sa.BigInteger,
        "event": sa.Boolean,
    },
    "pool_profile": {
        "analysis": sa.String,
        "exposure_id": sa.String,
        "question_id": sa.String,
        "log_rr": sa.Double,
        "log_likelihood": sa.Double,
        "slope": sa.Double,
    },
}


def upgrade() -> None:
    for name, columns in TABLES.items():
        op.create_table(name, *(sa.Column(key, kind) for key, kind in columns.items()))
