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
from ohdsi_lite.network.export.masking import ARMS
from ohdsi_lite.network.export.noise import Cell, Noise
from ohdsi_lite.stats.meta import Curve
from ohdsi_lite.stats.protection import Binomial, released_estimate, told

Key = tuple[str, str]
# An override is exported last, and must not change what was released before it.
_PRECEDENCE = {Verdict.POOL_ONLY.value: 1, Verdict.SEALED.value: 2}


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
        """Controls leave first, then what `unblind` opens, and last what an override opens."""
        return 0 if self.row.true_rr == 1 else 1 + (self.row.verdict == Verdict.SEALED)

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
    rest.
    """
    rows = estimates.assign(two_cohorts=two_cohorts)[~(estimates.true_rr > 1)]
    rows = rows.sort_values("verdict", key=lambda v: v.map(_PRECEDENCE).fillna(0), kind="stable")
    exact: dict[Cell, set[int]] = defaultdict(set)
    at_risk: dict[Key, list[_Counted]] = defaultdict(list)
    typical: dict[Key, list[_Counted]] = defaultdict(list)

    def is_telling(cell: Cell, count: int) -> bool:
        others = (other for each in noise.near(cell) for other in exact.get(each, ()))
        return count not in exact[cell] and any(0 < abs(count - n) < minimum for n in others)

    protected = {}
    for each in _counted(rows, profiles):
        group = each.row.analysis, each.row.exposure_id
        if each.has_few_people(minimum):
            protected[group[0], each.row.question_id] = Protected(None, (None, None), thin=True)
        elif min(each.informative) < minimum or any(is_telling(*pair) for pair in each.counts):
            at_risk[group].append(each)
        else:
            typical[group].append(each)
            for cell, count in each.counts:
                exact[cell].add(count)

    for group, members in at_risk.items():
        for each in members:
            # What borrowed from a later turn would change between exports, and so stand out.
            peers = [other for other in members if other.turn <= each.turn and other.likelihood]
            peers = peers or [other for other in typical[group] if other.turn <= each.turn][:1]
            known = [other.likelihood for other in peers if other.likelihood]
            protected[group[0], each.row.question_id] = _release(each, known, noise, minimum)
    return protected


def _counted(rows: pd.DataFrame, profiles: Mapping[Key, LikelihoodProfile]) -> Iterator[_Counted]:
    for row in rows.itertuples():
        profile = profiles.get((row.analysis, row.question_id))
        events, informative = (
            [None if pd.isna(n := getattr(row, f"{arm}_{kind}")) else int(n) for arm in ARMS]
            for kind in ("outcomes", "informative")
        )
        if profile is None and None in events:
            continue
        if None in informative:
            informative = [*_read_from(profile, events)]
        other = Cell(row.comparator, row.outcome) if row.two_cohorts else None
        cells = Cell(row.target, row.outcome), other or Cell(row.target, row.outcome, exposed=False)
        yield _Counted(row, cells, tuple(events), tuple(n or 0 for n in informative), profile)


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
