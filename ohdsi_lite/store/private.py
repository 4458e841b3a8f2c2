"""The private store: person-level tables, the step cache and the record of runs."""

import json
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

import pandas as pd
import sqlalchemy as sa

from ohdsi_lite.store.columns import LOOK, SHOWN
from ohdsi_lite.store.database import insert, read
from ohdsi_lite.store.tables import ArrowTables, Tables

metadata = sa.MetaData()


def _table(name: str, /, **columns: type[sa.types.TypeEngine]) -> sa.Table:  # type: ignore[type-arg]
    return sa.Table(name, metadata, *(sa.Column(key, kind) for key, kind in columns.items()))


run = _table(
    "run",
    study=sa.String,
    protocol_hash=sa.String,
    site=sa.String,
    source=sa.String,
    reach=sa.String,
    fingerprint=sa.String,
    packaged=sa.Boolean,
    min_cell_count=sa.Integer,
    finished=sa.Boolean,
)
unblinding = _table(
    "unblinding",
    unblinded_at=sa.DateTime,
    reason=sa.String,
    override=sa.Boolean,
    protocol_hash=sa.String,
    fingerprint=sa.String,
)
# Each question's figures as it was first unblinded. Runs add rows, and never change one.
first_shown = _table(
    "first_shown",
    **dict.fromkeys(["protocol_hash", "fingerprint", "analysis", "question_id"], sa.String),
    **dict.fromkeys(SHOWN, sa.Double),
)
# The looks of a surveillance, with the targets' entries by then. These too are never changed.
look_taken = _table(
    "look_taken",
    protocol_hash=sa.String,
    **{name: kind.type for name, kind in LOOK.items()},
    entries=sa.BigInteger,
)
step = _table(
    "step",
    key=sa.String,
    root=sa.String,
    name=sa.String,
    seconds=sa.Double,
    finished_at=sa.DateTime,
)
step_output = _table(
    "step_output", key=sa.String, name=sa.String, part=sa.Integer, arrow=sa.LargeBinary
)

cohort_definition = _table(
    "cohort_definition",
    cohort_definition_id=sa.BigInteger,
    cohort_definition_name=sa.String,
    cohort_definition_description=sa.String,
    cohort_definition_syntax=sa.String,
)
cohort = _table(
    "cohort",
    cohort_definition_id=sa.BigInteger,
    subject_id=sa.BigInteger,
    cohort_start_date=sa.Date,
    cohort_end_date=sa.Date,
)
control = _table(
    "control",
    question_id=sa.String,
    target_id=sa.BigInteger,
    comparator_id=sa.BigInteger,
    nesting_id=sa.BigInteger,
    outcome_id=sa.BigInteger,
)
injected_outcome = _table(
    "injected_outcome",
    analysis=sa.String,
    exposure_id=sa.String,
    question_id=sa.String,
    subject_id=sa.BigInteger,
    event_date=sa.Date,
)
propensity_score = _table(
    "propensity_score",
    analysis=sa.String,
    exposure_id=sa.String,
    subject_id=sa.BigInteger,
    index_date=sa.Date,
    treated=sa.Boolean,
    score=sa.Double,
    stratum=sa.BigInteger,
)
prediction_score = _table(
    "prediction_score",
    prediction=sa.String,
    subject_id=sa.BigInteger,
    index_date=sa.Date,
    lp=sa.Double,
    risk=sa.Double,
    days=sa.BigInteger,
    event=sa.Boolean,
    died=sa.Boolean,  # without the event
)
# The likelihood profiles of questions that may only join a pool. Only a bundle shows them.
pool_profile = _table(
    "pool_profile",
    analysis=sa.String,
    exposure_id=sa.String,
    question_id=sa.String,
    log_rr=sa.Double,
    log_likelihood=sa.Double,
    slope=sa.Double,
)
# Their events, by which an export tells whether a profile needs protecting.
pool_count = _table(
    "pool_count",
    analysis=sa.String,
    question_id=sa.String,
    target_outcomes=sa.BigInteger,
    comparator_outcomes=sa.BigInteger,
    target_informative=sa.BigInteger,
    comparator_informative=sa.BigInteger,
)

STUDY_TABLES = {
    table.name: table
    for table in (
        cohort_definition,
        cohort,
        control,
        injected_outcome,
        propensity_score,
        prediction_score,
        pool_profile,
        pool_count,
    )
}


@dataclass(frozen=True)
class RunRecord:
    """The latest run: all that `unblind` needs to take it up again."""

    study: str
    protocol_hash: str
    site: str
    source: str
    reach: str
    fingerprint: str
    packaged: bool = False
    min_cell_count: int | None = None
    finished: bool = False


@dataclass(frozen=True)
class Unblinding:
    unblinded_at: datetime
    reason: str
    override: bool
    protocol_hash: str
    fingerprint: str

    def applies_to(self, latest: RunRecord) -> bool:
        """Another protocol or other data have other diagnostics, so they start sealed. But a
        protocol that plans looks has planned for other data."""
        return self.protocol_hash == latest.protocol_hash and (
            self.fingerprint == latest.fingerprint or "surveillance" in json.loads(latest.study)
        )


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


class PrivateStore:
    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection

    def latest_run(self) -> RunRecord | None:
        with self.connection.begin():
            row = self.connection.execute(run.select()).mappings().first()
        return None if row is None else RunRecord(**row)

    def record_run(self, latest: RunRecord) -> None:
        with self.connection.begin():
            self.connection.execute(run.delete())
            self.connection.execute(run.insert().values(asdict(latest)))

    def unblindings(self) -> list[Unblinding]:
        with self.connection.begin():
            rows = self.connection.execute(unblinding.select().order_by("unblinded_at"))
            return [Unblinding(**row) for row in rows.mappings()]

    def record_unblinding(self, record: Unblinding) -> None:
        with self.connection.begin():
            self.connection.execute(unblinding.insert().values(asdict(record)))

    def first_shown(self, protocol_hash: str, fingerprint: str) -> pd.DataFrame:
        rows = read(self.connection, first_shown)
        return rows[(rows.protocol_hash == protocol_hash) & (rows.fingerprint == fingerprint)]

    def looks(self) -> pd.DataFrame:
        with self.connection.begin():
            return read(self.connection, look_taken)

    def record_looks(self, rows: pd.DataFrame) -> None:
        with self.connection.begin():
            insert(self.connection, look_taken, rows)

    def record_shown(self, rows: pd.DataFrame) -> None:
        with self.connection.begin():
            insert(self.connection, first_shown, rows)

    def replace_study_tables(
        self, parts: Iterable[Tables | ArrowTables], kept: Collection[str] = ()
    ) -> None:
        """The `kept` tables stay as they are, whatever is given for them."""
        with self.connection.begin():
            for name in STUDY_TABLES.keys() - kept:
                self.connection.execute(STUDY_TABLES[name].delete())
            for name, rows in (each for part in parts for each in part.items()):
                if name not in kept:
                    insert(self.connection, STUDY_TABLES[name], rows)

    def step_summary(self) -> pd.DataFrame:
        query = sa.select(
            step.c.name.label("step"),
            sa.func.count().label("cached"),
            sa.func.round(sa.func.sum(step.c.seconds), 1).label("seconds"),
        )
        with self.connection.begin():
            ordered = query.group_by(step.c.name).order_by(sa.func.min(step.c.finished_at))
            rows = self.connection.execute(ordered)
            return pd.DataFrame(rows.all(), columns=list(rows.keys()))
