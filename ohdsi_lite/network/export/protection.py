"""Which estimates would give away a small count, and what leaves the site in their place."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.core import Estimate, LikelihoodProfile, Verdict
from ohdsi_lite.network.export.ledger import Count, Ledger
from ohdsi_lite.network.export.masking import ARMS
from ohdsi_lite.network.export.noise import Cell, Noise
from ohdsi_lite.stats.meta import Curve
from ohdsi_lite.stats.protection import Binomial, released_estimate, told

Key = tuple[str, str]
# A later export must not change what was released before it. Controls have no verdict.
_PRECEDENCE = {verdict.value: place for place, verdict in enumerate(Verdict, 1)}


@dataclass(frozen=True)
class Protected:
    """`estimate` is None where there is none, or none that can be protected."""

    estimate: Estimate | None
    events: tuple[int | None, ...]  # to show by arm; a small one is 0
    thin: bool  # both counts are small


@dataclass(frozen=True)
class _Counted:
    """An estimate, with the events that it shows and those that it rests on."""

    row: Any
    cells: tuple[Cell, Cell]
    events: tuple[int | None, ...]
    informative: tuple[int, ...]
    profile: LikelihoodProfile | None

    @property
    def counts(self) -> list[tuple[Cell, int]]:
        pairs = zip(self.cells, self.events, self.informative, strict=True)
        return [(cell, used if shown is None else shown) for cell, shown, used in pairs]

    def has_few_people(self, minimum: int) -> bool:
        """In an arm, or in it without the event. The offset would tell how few."""
        people = (getattr(self.row, f"{arm}_subjects") for arm in ARMS)
        return self.row.two_cohorts and any(
            n < 2 * minimum - 1 or 0 < n - events < minimum
            for n, (_, events) in zip(people, self.counts, strict=True)
        )

    @property
    def turn(self) -> int:
        return _turn(self.row)

    @cached_property
    def likelihood(self) -> Binomial | None:
        if self.profile is None or not any(self.informative):
            return None
        return Binomial.fitted(self.informative[0], self.informative[1], self.profile)


def protect(
    estimates: pd.DataFrame,
    profiles: Mapping[Key, LikelihoodProfile],
    two_cohorts: pd.Series,
    noise: Noise,
    minimum: int,
) -> dict[Key, Protected]:
    """What leaves for each estimate that may not leave as it is. Positive controls are left out.

    `two_cohorts` marks the rows that compare two cohorts, and not a cohort's exposed time with the
    rest. The column `kind` has each row's design, and what tells its people and time at risk.
    """
    rows = estimates.assign(two_cohorts=two_cohorts)[~(estimates.true_rr > 1)]
    rows = rows.sort_values("verdict", key=lambda v: v.map(_PRECEDENCE).fillna(0), kind="stable")
    every = list(rows.itertuples())
    counted = list(_counted(every, profiles))
    arms = {
        row.Index: [Count(cell, None, _turn(row), row) for cell in _cells(row)] for row in every
    } | {
        each.row.Index: [Count(*pair, each.turn, each.row) for pair in each.counts]
        for each in counted
    }
    ledger = Ledger([count for both in arms.values() for count in both], noise, minimum)
    at_risk: dict[Key, list[_Counted]] = defaultdict(list)
    typical: dict[Key, list[_Counted]] = defaultdict(list)

    protected = {}
    for each in counted:
        group = each.row.analysis, each.row.exposure_id
        if each.has_few_people(minimum):
            protected[group[0], each.row.question_id] = Protected(None, (None, None), thin=True)
        elif min(each.informative) < minimum or not ledger.admits(arms[each.row.Index]):
            at_risk[group].append(each)
        else:
            typical[group].append(each)

    for group, members in at_risk.items():
        for each in members:
            # What borrowed from a later turn would change between exports, and so stand out.
            peers = [other for other in members if other.turn <= each.turn and other.likelihood]
            peers = peers or [other for other in typical[group] if other.turn <= each.turn][:1]
            known = [other.likelihood for other in peers if other.likelihood]
            protected[group[0], each.row.question_id] = _release(each, known, noise, minimum)
    return protected


def _turn(row: Any) -> int:
    """Controls leave first, then what `unblind` opens, and last what an override opens."""
    return 0 if row.true_rr == 1 else 1 + (row.verdict == Verdict.SEALED)


def _cells(row: Any) -> tuple[Cell, Cell]:
    other = Cell(row.comparator, row.outcome) if row.two_cohorts else None
    return Cell(row.target, row.outcome), other or Cell(row.target, row.outcome, exposed=False)


def _counted(rows: list[Any], profiles: Mapping[Key, LikelihoodProfile]) -> Iterator[_Counted]:
    for row in rows:
        profile = profiles.get((row.analysis, row.question_id))
        events, informative = (
            [None if pd.isna(n := getattr(row, f"{arm}_{kind}")) else int(n) for arm in ARMS]
            for kind in ("outcomes", "informative")
        )
        if profile is None and None in events:
            continue
        if None in informative:
            informative = [*_read_from(profile, events)]
        yield _Counted(row, _cells(row), tuple(events), tuple(n or 0 for n in informative), profile)


def _read_from(profile: LikelihoodProfile | None, events: list[int | None]) -> Iterator[int]:
    """Results of format 0001 lack the informative events, but a profile's slopes tend to them."""
    curve = profile and Curve.through(profile.log_rr, profile.log_likelihood, profile.slope)
    ends = np.abs(curve.knots[[0, -1], 2]) if curve else (0, 0)
    for end, shown in zip(ends, events, strict=True):
        yield int(min(end + 0.25, math.inf if shown is None else shown))


def _release(each: _Counted, known: list[Binomial], noise: Noise, minimum: int) -> Protected:
    def tell(cell: Cell, count: int) -> int:
        # Small counts share a draw whatever the minimum, so that no two can be averaged. Larger
        # ones do not, or their difference would be exact.
        return told(count, minimum, noise.draw(cell, count if count >= minimum else 0))

    thin, [target, _], found = max(each.informative) < minimum, each.cells, each.likelihood
    events = tuple(
        None if shown is None else max(tell(cell, shown), 0)
        for cell, shown in zip(each.cells, each.events, strict=True)
    )
    if found is None and not any(each.informative):
        # No events must look like a few, so it takes the offset of another outcome.
        lenders = [other for other in known if max(other.exposed, other.unexposed) < minimum]
        lenders = lenders or known or [Binomial(0, 0, 0.0)]
        lender = lenders[int(noise.draw(target, "lender") * len(lenders))]
        found = replace(lender, exposed=0, unexposed=0)
    if found is None:
        return Protected(None, events, thin)
    if thin and known:  # a lone event's scale is always 1
        found = replace(found, scale=float(np.median([other.scale for other in known])))
    exposed, unexposed = map(tell, each.cells, each.informative)
    sent = found.blurred(minimum, noise.draw(target, "offset"))
    estimate = released_estimate(replace(sent, exposed=exposed, unexposed=unexposed), minimum)
    return Protected(estimate, events, thin)
