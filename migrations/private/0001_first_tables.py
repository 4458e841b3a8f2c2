"""The private store's first tables."""

import sqlalchemy as sa
from alembic import op

revision = "private_0001"
down_revision = None

TABLES = {
    "run": {
        "study": sa.Text,
        "protocol_hash": sa.Text,
        "site": sa.Text,
        "source": sa.Text,
        "fingerprint": sa.Text,
        "finished": sa.Boolean,
    },
    "unblinding": {
        "unblinded_at": sa.DateTime,
        "reason": sa.Text,
        "override": sa.Boolean,
        "protocol_hash": sa.Text,
        "fingerprint": sa.Text,
    },
    "step": {
        "key": sa.Text,
        "root": sa.Text,
        "name": sa.Text,
        "seconds": sa.Double,
        "finished_at": sa.DateTime,
    },
    "step_output": {
        "key": sa.Text,
        "name": sa.Text,
        "part": sa.Integer,
        "arrow": sa.LargeBinary,
    },
    "cohort_definition": {
        "cohort_definition_id": sa.BigInteger,
        "cohort_definition_name": sa.Text,
        "cohort_definition_description": sa.Text,
        "cohort_definition_syntax": sa.Text,
    },
    "cohort": {
        "cohort_definition_id": sa.BigInteger,
        "subject_id": sa.BigInteger,
        "cohort_start_date": sa.Date,
        "cohort_end_date": sa.Date,
    },
    "control": {
        "question_id": sa.Text,
        "target_id": sa.BigInteger,
        "comparator_id": sa.BigInteger,
        "nesting_id": sa.BigInteger,
        "outcome_id": sa.BigInteger,
    },
    "injected_outcome": {
        "analysis": sa.Text,
        "exposure_id": sa.Text,
        "question_id": sa.Text,
        "subject_id": sa.BigInteger,
        "event_date": sa.Date,
    },
    "propensity_score": {
        "analysis": sa.Text,
        "exposure_id": sa.Text,
        "subject_id": sa.BigInteger,
        "index_date": sa.Date,
        "treated": sa.Boolean,
        "score": sa.Double,
        "stratum": sa.BigInteger,
    },
}


def upgrade() -> None:
    for name, columns in TABLES.items():
        op.create_table(name, *(sa.Column(key, kind) for key, kind in columns.items()))
