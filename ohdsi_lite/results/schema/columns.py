"""Kinds of result columns, by what they disclose."""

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
class Kind:
    type: type[sa.types.TypeEngine[Any]]
    discloses: Discloses


TEXT = Kind(sa.String, Discloses.PROTOCOL)
ID = Kind(sa.BigInteger, Discloses.PROTOCOL)
SETTING = Kind(sa.Double, Discloses.PROTOCOL)
FLAG = Kind(sa.Boolean, Discloses.PROTOCOL)
TIME = Kind(sa.DateTime, Discloses.PROTOCOL)
COUNT = Kind(sa.BigInteger, Discloses.COUNT)
TALLY = Kind(sa.BigInteger, Discloses.SUMMARY)
SUMMARY = Kind(sa.Double, Discloses.SUMMARY)
EFFECT = Kind(sa.Double, Discloses.EFFECT)
EFFECT_COUNT = Kind(sa.BigInteger, Discloses.EFFECT)

metadata = sa.MetaData()


def table(name: str, /, **columns: Kind) -> sa.Table:
    every = {"site": TEXT, "protocol_hash": TEXT} | columns
    return sa.Table(
        name,
        metadata,
        *(sa.Column(key, k.type, info={"discloses": k.discloses}) for key, k in every.items()),
    )


def design_table(name: str, /, **columns: Kind) -> sa.Table:
    return table(name, analysis=TEXT, exposure_id=TEXT, question_id=TEXT, **columns)
