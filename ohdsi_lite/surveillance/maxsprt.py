"""The maximised sequential probability ratio test, and its exact critical values.

A `size` is cumulative: the events expected (Poisson), or the cases on both sides (binomial). A
`share` is the chance that a case is exposed if there is no effect, and 0 stands for Poisson.

Given the count at a look, the way there does not depend on the true ratio. So one recursion, for
the chance of having crossed no boundary on that way, serves every value of the bias.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import scipy
from scipy.special import lambertw, ndtr

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.errors import InputError
from ohdsi_lite.stats.compiled import kernel

POISSON = 0.0
MAX_LOOKS, MAX_SIZE, MAX_CONTINUOUS = 500, 100_000, 2_000
TIE = 1e-9  # a critical value is itself an attainable statistic
MOST_EVENTS = 3_000_000  # a Poisson boundary beyond this counts as out of reach
WIDEST_BIAS, MOST_NODES = 10.0, 20_000


@dataclass(frozen=True)
class BiasMixture:
    """The distribution of a series' bias, a log ratio that holds at all its looks."""

    weights: Floats
    means: Floats
    sds: Floats

    @classmethod
    def normal(cls, mean: float = 0.0, sd: float = 0.0) -> Self:
        return cls(np.ones(1), np.full(1, float(mean)), np.full(1, float(sd)))

    def nodes(self, size: float, share: float) -> tuple[Floats, Floats]:
        """Evenly spaced ratios, closer than counts of this size tell apart, and their weights."""
        kept = self.weights > 1e-6
        weights, means, sds = self.weights[kept], self.means[kept], self.sds[kept]
        if sds.max() < 1e-9:
            return np.exp(means), weights / weights.sum()
        reach = np.sqrt(2 * np.log(weights * 1e11)) * sds
        low, high = np.clip([min(means - reach), max(means + reach)], -WIDEST_BIAS, WIDEST_BIAS)
        raised = size * math.exp(min(float(weights @ (means + 3 * sds)), WIDEST_BIAS))
        information = min(size / 4, raised * share) if share else raised
        step = 0.9 / math.sqrt(information + 4 + sds.min() ** -2)
        bias = np.linspace(low, high, min(int((high - low) / step) + 2, MOST_NODES))
        heights = np.exp(-(((bias[:, None] - means) / sds) ** 2) / 2) @ (weights / sds)
        below, above = weights @ ndtr((low - means) / sds), weights @ ndtr((means - high) / sds)
        heights *= (1 - below - above) / heights.sum()
        heights[[0, -1]] += below, above
        return np.exp(bias), heights


NO_BIAS = BiasMixture.normal()


@kernel(error_model="numpy")
def llr(count: float, size: float, share: float) -> float:
    """The log likelihood ratio against a raised risk, of so many exposed events."""
    expected = size * share if share else size
    if count <= expected:
        return 0.0
    exposed = count * math.log(count / expected)
    if not share:
        return exposed + expected - count
    rest = size - count
    return exposed + (rest * math.log(rest / (size - expected)) if rest > 0 else 0.0)


@kernel(error_model="numpy")
def signal_count(value: float, size: float, share: float) -> int:
    """The least count whose statistic is above `value`. If none is, one more than there can be."""
    low, high = 0, int(size) + 1 if share else int(2 * size + 3 * value) + 2
    while high - low > 1:
        middle = (low + high) // 2
        if llr(float(middle), size, share) > value + TIE:
            high = middle
        else:
            low = middle
    return high


@kernel(error_model="numpy", inline="always")
def _odds_of_one_more(j: int, count: int, earlier: float, later: float, share: float) -> float:
    """Of `count` events, that j + 1 and not j had come by the earlier look."""
    if share:
        return (count - j) * (earlier - j) / ((j + 1) * (later - earlier - count + j + 1))
    return (count - j) * earlier / ((j + 1) * (later - earlier))


@kernel(error_model="numpy")
def _step(
    before: Floats, earlier: float, later: float, limit: int, share: float, rough: bool
) -> Floats:
    """By count below `limit` at the later look, the chance of no signal on the way there.

    `rough` interpolates between counts where hundreds of events make that chance smooth.
    """
    after, negligible = np.ones(limit), 1e-6 if rough else 1e-13
    count = last = limit - 1
    while count >= 0:
        least = max(count - int(later - earlier), 0) if share else 0
        most = min(count, int(earlier)) if share else count
        mean = count * earlier / later if later else 0.0
        start = count if later == earlier else min(max(int(mean + 0.5), least), most)
        total, kept = 1.0, before[start] if start < len(before) else 0.0
        j, weight = start, 1.0
        while j < most and weight > negligible and later > earlier:
            weight *= _odds_of_one_more(j, count, earlier, later, share)
            j, total = j + 1, total + weight
            kept += weight * before[j] if j < len(before) else 0.0
        j, weight = start, 1.0
        while j > least and weight > negligible and later > earlier:
            weight /= _odds_of_one_more(j - 1, count, earlier, later, share)
            j, total = j - 1, total + weight
            kept += weight * before[j] if j < len(before) else 0.0
        after[count] = kept / total
        for c in range(count + 1, last):
            after[c] = after[count] + (after[last] - after[count]) * (c - count) / (last - count)
        if after[count] > 1 - negligible:
            break
        last, count = count, count - (max(int((start - j) / 20), 1) if rough else 1)
    return after


@kernel(error_model="numpy")
def uncrossed(sizes: Floats, counts: Integers, share: float, rough: bool) -> Floats:
    """By count at the last look, the chance that no look's count reached its one of `counts`."""
    chances: Floats = np.ones(1)
    earlier = 0.0
    for k in range(len(sizes)):
        chances, earlier = _step(chances, earlier, sizes[k], counts[k], share, rough), sizes[k]
    return chances


@kernel(error_model="numpy")
def _chances(size: float, share: float, ratios: Floats, weights: Floats, limit: int) -> Floats:
    """Of each count below `limit`, averaged over the true ratios."""
    found = np.zeros(limit)
    if size == 0:
        found[0] = 1.0
        return found
    for i in range(len(ratios)):
        rate = ratios[i] * (share / (1 - share) if share else size)
        start = min(int(size * rate / (1 + rate) if share else rate), limit - 1)
        log = start * math.log(rate) - math.lgamma(start + 1.0)
        if share:
            log += math.lgamma(size + 1) - math.lgamma(size - start + 1) - size * math.log1p(rate)
        top = weights[i] * math.exp(log if share else log - rate)
        c, chance = start, top
        while c < limit and chance > 1e-17:
            found[c] += chance
            c, chance = c + 1, chance * rate * (size - c if share else 1.0) / (c + 1)
        c, chance = start, top
        while c > 0 and chance > 1e-17:
            c, chance = c - 1, chance * c / (rate * (size - c + 1 if share else 1.0))
            found[c] += chance
    return found


@kernel(error_model="numpy")
def _search(
    before: Floats,
    earlier: float,
    sizes: Floats,
    share: float,
    nodes: tuple[Floats, Floats],
    quiet: float,
    minimum: int,
    rough: bool,
) -> float:
    """The least value that leaves at least the chance `quiet` of no signal at all."""
    final: Floats = np.zeros(0)
    low, high, value = 0.0, math.inf, 3.0
    while low < high * (1 - 2e-3 * rough) - TIE:
        chances, size, same, following = before, earlier, 0.0, math.inf
        for later in sizes:
            count = signal_count(value, later, share)
            if count > MOST_EVENTS and not share:
                return math.inf
            same = max(same, llr(count - 1.0, later, share))
            if not share or count <= later:
                following = min(following, llr(float(count), later, share))
            count = min(max(count, minimum), int(later) + 1) if share else max(count, minimum)
            chances, size = _step(chances, size, later, count, share, rough), later
        if len(final) < len(chances):
            final = _chances(size, share, nodes[0], nodes[1], len(chances))
        silent = 0.0
        for c in range(len(chances)):
            silent += chances[c] * final[c]
        if silent >= quiet:
            high = same
        else:
            low = following
        value = (low + high) / 2 if high < math.inf else 2.5 * low
    return high


@dataclass(frozen=True)
class Schedule:
    """Looks of one model, under one distribution of bias."""

    sizes: Floats
    share: float = POISSON
    bias: BiasMixture = NO_BIAS
    minimum: int = 1
    rough: bool = False

    def signal_counts(self, values: Sequence[float]) -> Integers:
        """For the first looks, each with a critical value of its own."""
        pairs = zip(values, self.sizes.tolist(), strict=False)
        counts = [max(signal_count(value, n, self.share), self.minimum) for value, n in pairs]
        most = self.sizes[: len(counts)] + 1 if self.share else np.inf
        return np.minimum(counts, most).astype(np.int64)

    def chance_of_signal(self, counts: Integers) -> float:
        """At the first looks, at which these counts signal."""
        return 1 - self._silence(counts, self.bias.nodes(self.sizes[-1], self.share))[1]

    def critical_value(self, alpha: float) -> float:
        return self.next_look([], alpha)[0]

    def next_look(self, past: Sequence[float], alpha: float) -> tuple[float, int, float]:
        """After looks with the critical values `past`: the one value at which all the others
        together spend `alpha`, the count that signals at the next look, and what that spends."""
        nodes, done = self.bias.nodes(self.sizes[-1], self.share), len(past)
        before, quiet = self._silence(self.signal_counts(past), nodes)
        earlier, rest = self.sizes[done - 1] if done else 0.0, self.sizes[done:]
        value = _search(
            before, earlier, rest, self.share, nodes, quiet - alpha, self.minimum, self.rough
        )
        if value == math.inf:
            return value, 0, 0.0
        counts = self.signal_counts([*past, value])
        spent = quiet - self._silence(counts, nodes)[1]
        return value, int(counts[-1]), min(max(spent, 0.0), alpha)

    def _silence(self, counts: Integers, nodes: tuple[Floats, Floats]) -> tuple[Floats, float]:
        size = self.sizes[len(counts) - 1] if len(counts) else 0.0
        chances = uncrossed(self.sizes[: len(counts)], counts, self.share, self.rough)
        return chances, float(chances @ _chances(size, self.share, *nodes, len(chances)))


def _continuous(end: float, bias: BiasMixture, minimum: int, alpha: float) -> float:
    """An event signals if it comes early enough, so each count has a last moment: its look."""
    counts = np.arange(minimum, minimum + 10 * MAX_CONTINUOUS)

    def excess(value: float) -> float:
        own = counts[: signal_count(value, end, POISSON)]
        moments = -own * lambertw(-np.exp(-1 - value / own)).real
        looks = np.searchsorted(moments, end) + 1
        schedule = Schedule(np.minimum(moments[:looks], end), POISSON, bias)
        return schedule.chance_of_signal(own[:looks]) - alpha

    low, high = 1e-6, 5.0
    if excess(low) <= 0:
        return 0.0
    while excess(high) > 0:
        low, high = high, 2 * high
        if signal_count(high, end, POISSON) > len(counts):
            raise InputError("The bias is too large for continuous looks. Give looks in groups.")
    return float(scipy.optimize.brentq(excess, low, high, xtol=1e-9))


def critical_value(
    model: Literal["poisson", "binomial"],
    group_sizes: Sequence[float],
    z: float | None = None,
    minimum_events: int = 1,
    alpha: float = 0.05,
    null_mean: float = 0,
    null_sd: float = 0,
    *,
    continuous: bool = False,
) -> float:
    """The exact critical value of MaxSPRT. A log likelihood ratio above it is a signal.

    Args:
        model: "poisson" compares events with an expected number, "binomial" with unexposed cases.
        group_sizes: What each look adds: expected events, or cases on both sides.
        z: For the binomial model, the unexposed people or days for each exposed one.
        minimum_events: The fewest exposed events that can signal.
        alpha: The chance of a false signal at any look.
        null_mean: The mean of the bias, as a log ratio. One bias holds for all looks.
        null_sd: Its standard deviation.
        continuous: For the Poisson model: look at each event, until the sizes' sum is expected.

    Returns:
        The least attainable log likelihood ratio that keeps `alpha`.

    Example:
        >>> critical_value("poisson", [5] * 10, null_mean=0.2, null_sd=0.2)
    """
    try:
        added = np.array(group_sizes, dtype=np.float64)
        numbers = [float(each) for each in (z or 0, minimum_events, alpha, null_mean, null_sd)]
    except (TypeError, ValueError):
        raise InputError(
            "Give group_sizes as a list of numbers, and the rest as numbers."
        ) from None
    ratio, minimum, alpha, mean, sd = numbers
    binomial, most = model == "binomial", MAX_CONTINUOUS if continuous else MAX_SIZE
    rules = {
        'model must be "poisson" or "binomial".': model in ("poisson", "binomial"),
        f"group_sizes must list 1 to {MAX_LOOKS} looks.": added.ndim == 1
        and 0 < added.size <= MAX_LOOKS,
        f"group_sizes must not be negative, and their sum must be above 0 and at most {most:,}.": (
            (added >= 0).all() and 0 < added.sum() <= most
        ),
        "group_sizes must be whole numbers of cases.": not binomial or (added % 1 == 0).all(),
        "The binomial model needs z, from 0.000001 to 1,000,000, and the Poisson model none.": (
            1e-6 <= ratio <= 1e6 if binomial else z is None
        ),
        "Only the Poisson model can be continuous.": not (binomial and continuous),
        "minimum_events must be a whole number from 1 to 1,000.": minimum in range(1, 1001),
        "alpha must be from 0.000001 to 0.5.": 1e-6 <= alpha <= 0.5,
        "null_mean must be from -3 to 3, and null_sd from 0 to 2.": abs(mean) <= 3 and 0 <= sd <= 2,
    }
    if faults := [rule for rule, met in rules.items() if not met]:
        raise InputError(faults)
    bias = BiasMixture.normal(mean, sd)
    if continuous:
        return _continuous(float(added.sum()), bias, int(minimum), alpha)
    share = 1 / (1 + ratio) if binomial else POISSON
    return Schedule(added.cumsum(), share, bias, int(minimum)).critical_value(alpha)
