"""How a table's losses to follow-up are allowed for, and when that leaves the answer in doubt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.stats.follow_up import AtHorizon
from ohdsi_lite.prediction.stats.losses import Losses, largest_shift

# In standard errors. Strata are used if they move a figure by the first, or by the second where the
# dependence is sure. A column that was not named casts doubt if it would move one by the third.
LARGE_SHIFT, NOTABLE_SHIFT, DOUBTFUL_SHIFT = 0.75, 0.25, 1.0
SURE_P = 1e-4
MOST_UNSEEN = 0.2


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
