"""How long each arm was followed, why that ended, and its risks over that time."""

from collections.abc import Sequence

import numpy as np

from ohdsi_lite.core import ARM_NAMES, Flags, Integers, remembered
from ohdsi_lite.designs.cohort_method import CENTILES, ENDINGS
from ohdsi_lite.designs.cohort_method.population import Population
from ohdsi_lite.designs.cohort_method.propensity import Adjusted
from ohdsi_lite.stats.events import WindowEvents
from ohdsi_lite.stats.intervals import quantiles
from ohdsi_lite.stats.survival import MIN_AT_RISK, Arm, had_nobody_died
from ohdsi_lite.store.tables import Record

# A CDM may record a death up to this many days after the observation that it ended.
_LATE_DEATH = 60
_CODES = {name: code for code, name in enumerate(ENDINGS)}


def _by_arm(treated: Flags) -> list[tuple[str, Flags]]:
    return list(zip(ARM_NAMES, (treated, ~treated), strict=True))


def blind_follow_up(people: Population, adjusted: Adjusted) -> list[Record]:
    """As if nobody had died, and rounded: deaths by arm would be the effect on a fatal outcome."""
    rows, records = adjusted.rows, []
    days, ending = people.days_at_risk[rows], people.ending[rows]
    wait = (people.death_day - people.risk_end)[rows]
    died = wait <= np.where(ending == _CODES["observation"], _LATE_DEATH, 0)
    for arm, own in _by_arm(adjusted.treated):
        weights = had_nobody_died(days[own], died[own])
        if not weights.any():
            return []
        order = np.flatnonzero(weights)[np.argsort(days[own][weights > 0], kind="stable")]
        middle = weights[order].cumsum() - weights[order] / 2
        places = middle[0] + np.array(CENTILES) / 100 * np.ptp(middle)
        lengths = np.interp(places, middle, days[own][order]).round()
        shares = (np.bincount(ending[own], weights, len(ENDINGS)) / weights.sum()).round(2)
        records.append(_record(arm, lengths.tolist(), dict(zip(ENDINGS, shares, strict=True))))
    return records


def _record(arm: str, lengths: Sequence[float], ended: Record) -> Record:
    return (
        {"arm": arm}
        | {f"p{centile}": days for centile, days in zip(CENTILES, lengths, strict=True)}
        | {f"ended_{why}": value for why, value in ended.items()}
    )


class FollowedArms:
    """The people who are compared for one outcome, up to their first event."""

    def __init__(self, people: Population, adjusted: Adjusted, found: WindowEvents) -> None:
        self._people, self._adjusted = people, adjusted
        self.days: Integers = found.survival_days
        self.event: Flags = found.count > 0
        self.died: Flags = ~self.event & (people.death_day <= people.risk_end)[adjusted.rows]

    @remembered
    def comparable(self) -> Flags:
        """A stratum that lacks an arm is left out, as it is from the outcome model."""
        cells = self._adjusted.cells
        return cells.has_both_arms() if cells else np.ones(self.days.size, bool)

    @remembered
    def arms(self) -> dict[str, Arm]:
        """Empty if no stratum has both."""
        weights, kept = self._adjusted.balancing_weights(to_target=True), self.comparable
        if not kept.any():
            return {}
        return {
            arm: Arm(self.days, self.event, self.died, weights, np.flatnonzero(own & kept))
            for arm, own in _by_arm(self._adjusted.treated)
        }

    def absolute_effects(self, horizons: Sequence[int]) -> list[Record]:
        """Each arm's side of them, at the horizons that enough people reach."""
        arms, records = self.arms if horizons else {}, []
        for day in sorted(set(horizons)):
            if not arms or min(arm.at_risk(day) for arm in arms.values()) < MIN_AT_RISK:
                break
            for measure in ("risk", "time_lost"):
                record: Record = {"day": day, "measure": measure}
                for name, arm in arms.items():
                    share = arm.proportion(day) if measure == "risk" else arm.time_lost(day)
                    record[f"{name}_value"] = share.value * (1 if measure == "risk" else day)
                    record |= {f"{name}_size": share.size, f"{name}_outcomes": arm.events(day)}
                records.append(record)
        return records

    def endings(self) -> list[Record]:
        ending, records = self._people.ending[self._adjusted.rows], []
        for arm, own in _by_arm(self._adjusted.treated):
            rows = np.flatnonzero(own)
            event, died = self.event[rows], self.died[rows]
            left = np.bincount(ending[rows].compress(~event & ~died), minlength=len(ENDINGS))
            counts = {"outcome": np.count_nonzero(event), "death": np.count_nonzero(died)}
            counts |= dict(zip(ENDINGS, left, strict=True))
            records.append(
                _record(arm, quantiles(self.days[rows], np.divide(CENTILES, 100)).tolist(), counts)
            )
        return records
