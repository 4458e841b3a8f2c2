"""Kinds of result columns, by what they disclose, and which of them may be exported."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import sqlalchemy as sa


class Discloses(StrEnum):
    PROTOCOL = "protocol"  # what was asked, and words about it
    COUNT = "count"  # a number of people or events
    SUMMARY = "summary"  # a statistic that does not hint at an effect
    EFFECT = "effect"  # an effect, or a hint at one: never present for a blinded question


@dataclass(frozen=True)
class ColumnKind:
    type: type[sa.types.TypeEngine[Any]]
    discloses: Discloses


TEXT = ColumnKind(sa.String, Discloses.PROTOCOL)
ID = ColumnKind(sa.BigInteger, Discloses.PROTOCOL)
SETTING = ColumnKind(sa.Double, Discloses.PROTOCOL)
FLAG = ColumnKind(sa.Boolean, Discloses.PROTOCOL)
TIME = ColumnKind(sa.DateTime, Discloses.PROTOCOL)
COUNT = ColumnKind(sa.BigInteger, Discloses.COUNT)
TALLY = ColumnKind(sa.BigInteger, Discloses.SUMMARY)
SUMMARY = ColumnKind(sa.Double, Discloses.SUMMARY)
EFFECT = ColumnKind(sa.Double, Discloses.EFFECT)
EFFECT_COUNT = ColumnKind(sa.BigInteger, Discloses.EFFECT)

# The figures of an estimate that a reader is shown.
SHOWN = [prefix + name for prefix in ("", "cal_") for name in ("rr", "ci_95_lb", "ci_95_ub", "p")]

# One look of a surveillance at one estimate. An imputed positive control has its parent's id.
LOOK = {
    "analysis": TEXT,
    "question_id": TEXT,
    "true_rr": SETTING,
    "look": ID,
    "date": TEXT,
    "reason": TEXT,  # why it was not tested
    **dict.fromkeys(["exposed_events", "expected_events", "information", "llr"], EFFECT),
    **dict.fromkeys(["critical_value", "cal_critical_value"], EFFECT),
    **dict.fromkeys(["alpha_spent", "cal_alpha_spent"], EFFECT),
    **dict.fromkeys(["signal", "cal_signal"], ColumnKind(sa.Boolean, Discloses.EFFECT)),
    **dict.fromkeys(["null_mean", "null_sd"], SUMMARY),
    "n_negative": TALLY,
}


@dataclass(frozen=True)
class TablePolicy:
    """What of one table may leave a site."""

    discloses: str
    # Column names, separated by spaces.
    as_stored: str = ""
    counts: str = ""
    # Columns that the export writes anew, each by a rule of its own.
    rewritten: str = ""
    # Those of the above that a bundle of format 1 lacks.
    added: str = ""

    @property
    def columns(self) -> list[str]:
        return [
            "site",
            "protocol_hash",
            *f"{self.as_stored} {self.counts} {self.rewritten}".split(),
        ]
