"""Which effects may be computed. A diagnostic that was not evaluated never counts as passed."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from ohdsi_lite.core import POWER, Check, Verdict
from ohdsi_lite.designs import DIAGNOSTIC_LABELS

BLOCKING = (Check.FAIL, Check.NOT_EVALUATED)
_SHORTFALLS = {
    Check.FAIL: "Fails",
    Check.NOT_EVALUATED: "Not evaluated",
    Check.INCONCLUSIVE: "Inconclusive",
}


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    reason: str
    # If not, there is no effect to hide or to show, and `reason` says why.
    estimable: bool = True


def rule(diagnostics: pd.DataFrame) -> Ruling:
    """The verdict on a question of interest, from all the diagnostics that bear on it."""
    return rule_of(list(zip(diagnostics["name"], diagnostics["status"], strict=True)))


def rule_of(checks: Sequence[tuple[str, str]]) -> Ruling:
    """The same, from each diagnostic's name and status."""
    unmet = {name for name, status in checks if status in BLOCKING}
    if not checks:
        return Ruling(Verdict.SEALED, "It has no diagnostics.")
    parts = [
        f"{words}: {', '.join(labels)}."
        for shortfall, words in _SHORTFALLS.items()
        if (labels := [DIAGNOSTIC_LABELS[name] for name, status in checks if status == shortfall])
    ]
    if not unmet:
        met = "fails no diagnostic" if parts else "passes its diagnostics"
        return Ruling(Verdict.OPEN, " ".join([f"It {met}, and is ready to be unblinded.", *parts]))
    lacks_only_power = unmet == {POWER}
    return Ruling(Verdict.POOL_ONLY if lacks_only_power else Verdict.SEALED, " ".join(parts))


def within(whole: Ruling, subgroup: Ruling) -> Ruling:
    """A subgroup opens no further than everyone, whose effect the subgroups would add up to."""
    order = list(Verdict)
    most = whole.verdict if whole.estimable else Verdict.SEALED
    if not subgroup.estimable or order.index(subgroup.verdict) >= order.index(most):
        return subgroup
    return Ruling(most, f"It stays blinded with the analysis of everyone. {whole.reason}")


def unsound(diagnostics: pd.DataFrame) -> pd.Series:
    """Rows that speak against an estimate's validity. Low power alone only makes it imprecise."""
    return diagnostics.status.isin(BLOCKING) & (diagnostics.name != POWER)
