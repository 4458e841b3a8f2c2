"""People's outcomes at a horizon: how losses are allowed for, and when that leaves doubt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.errors import InputError
from ohdsi_lite.prediction.people import PersonTable, horizon_faults
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.losses import Losses, largest_shift
from ohdsi_lite.stats.intervals import MAX_RESAMPLES, MIN_RESAMPLES

# In standard errors. Strata are used if they move a figure by the first, or by the second where the
# dependence is sure. A column that was not named casts doubt if it would move one by the third.
LARGE_SHIFT, NOTABLE_SHIFT, DOUBTFUL_SHIFT = 0.75, 0.25, 1.0
SURE_P = 1e-4
MOST_UNSEEN = 0.2
# The usual floor for a validation, of people with the event and of people without.
ENOUGH_PEOPLE = 100


@dataclass(frozen=True)
class Followed:
    outcomes: AtHorizon
    doubt: str | None = None  # why no verdict can rest on these outcomes

    def as_record(self) -> dict[str, Any]:
        """The columns that a table `sample` has on deaths and losses."""
        death = self.outcomes.death_risk
        return {
            "deaths": int(self.outcomes.died.sum()),
            "death_risk": death.estimate,
            "death_risk_lb": death.lb,
            "death_risk_ub": death.ub,
            "loss_strata": len(self.outcomes.follow_up.strata),
            "doubt": self.doubt,
        }


def allow_for_losses(
    outcomes: AtHorizon,
    scores: Sequence[Floats],
    risks: Sequence[Floats],
    covariates: Sequence[Floats],
    others: Callable[[], Mapping[str, list[Floats]]] = dict,
) -> Followed:
    """`others` may have been recorded after the start, so they are only tested, and never used."""
    if (outcomes.case | outcomes.control).all():
        return Followed(outcomes)
    losses = Losses(outcomes)
    found = losses.within_strata(scores, covariates)
    if found and found.unseen > MOST_UNSEEN:
        return Followed(
            found.outcomes,
            f"Almost none of the {found.unseen:.0%} most often lost are followed to the horizon, "
            "so their risk by then is unknown. Choose an earlier horizon.",
        )
    if found:
        least = NOTABLE_SHIFT if found.p < SURE_P else LARGE_SHIFT
        if largest_shift(outcomes, found.outcomes, scores, risks) > least:
            outcomes = found.outcomes
    suspects = {
        name: terms for name, terms in others().items() if any(map(losses.could_follow_from, terms))
    }
    more = [term for terms in suspects.values() for term in terms]
    wider = losses.within_strata(scores, [*covariates, *more]) if more else None
    if wider and largest_shift(outcomes, wider.outcomes, scores, risks) > DOUBTFUL_SHIFT:
        return Followed(
            outcomes,
            f"Loss to follow-up depends on {', '.join(suspects)}, by enough to change the figures. "
            "Name each such column that was known at the start with --censoring-on. If none was, "
            "name the column of risks, or a predictor.",
        )
    return Followed(outcomes)


def follow(
    people: PersonTable,
    outcomes: tuple[Floats, Flags, Flags],
    horizon: float | None,
    scores: Sequence[Floats],
    risks: Sequence[Floats],
    censoring_on: Sequence[str],
    terms: Sequence[Floats] = (),
) -> tuple[Integers, Followed]:
    """The rows' fixed order, and in it their times, events and deaths, with losses allowed for."""
    covariates = [*(term for column in censoring_on for term in people.covariate(column)), *terms]
    order = fixed_order(*outcomes, *scores, *covariates)
    time, event, death = outcomes
    # Without a horizon the outcome is binary, and someone who died without it is simply without it.
    follow_up = FollowUp(time[order], event[order], death[order] if horizon else None)
    scores, risks, terms = ([each[order] for each in of] for of in (scores, risks, covariates))
    others = dict if censoring_on else lambda: people.other_covariates(order)
    return order, allow_for_losses(
        AtHorizon(follow_up, horizon or 1.0), scores, risks, terms, others
    )


def fixed_order(time: Floats, event: Flags, death: Flags, *columns: Floats) -> Integers:
    """By time and outcome, then by each column: no sum or resample depends on a file's order."""
    return np.lexsort((*columns[::-1], 1.0 * ~event + death, time))


def check_follow_up(name: str, time: Floats, event: Flags, horizon: float | None) -> None:
    if horizon is None and event.all():
        raise InputError(f"{name}: all {event.size:,} rows have the event. Add those without.")
    if horizon is not None and (faults := horizon_faults(name, time, event, horizon)):
        raise InputError(faults)


def few_people(outcomes: AtHorizon, when: str = "") -> list[str]:
    counts = {"with": outcomes.case.sum(), "known to be without": outcomes.control.sum()}
    return [
        f"The number {state} the event{when} is only {count:,}. Under {ENOUGH_PEOPLE}, "
        "the figures are imprecise and their intervals approximate."
        for state, count in counts.items()
        if count < ENOUGH_PEOPLE
    ]


def threshold_faults(*thresholds: float | None) -> list[str]:
    bad = (each for each in thresholds if each is not None and not 0 < each < 1)
    return [f"A threshold is a risk between 0 and 1, such as 0.2, not {each:g}." for each in bad]


def resample_faults(bootstrap: int, seed: int, fewest: int = MIN_RESAMPLES) -> list[str]:
    faults = ["--seed cannot be negative."] * (seed < 0)
    if bootstrap and not fewest <= bootstrap <= MAX_RESAMPLES:
        allowed = f"0, or {fewest} to {MAX_RESAMPLES:,}"
        faults.append(f"--bootstrap takes {allowed} resamples, not {bootstrap:,}.")
    return faults


def column_names(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())
