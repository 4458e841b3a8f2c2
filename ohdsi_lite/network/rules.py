"""How each analysis is pooled: as the study says, or as an evidence-synthesis file does."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
from pydantic import ValidationError

from ohdsi_lite.errors import InputError
from ohdsi_lite.network.bundles import Bundle
from ohdsi_lite.network.hades.reading import control_sets
from ohdsi_lite.stats.meta import Method, Prior
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.model import PoolingSettings
from ohdsi_lite.study.strategus.block import listed
from ohdsi_lite.study.strategus.synthesis import Synthesis

BALANCE = "balance"
_AT_SITES = "shared_balance"
_FAMILY_ALPHA = 0.05


@dataclass(frozen=True)
class PoolRule:
    method: Method
    by_profiles: bool | None = None  # None: where events are few
    prior: Prior = field(default_factory=Prior)
    limits: Mapping[str, float] = field(default_factory=dict)  # by the name of the pool's check
    # A difference must lie beyond `balance_from` at this level; with None it need only be large.
    balance_alpha: float | None = _FAMILY_ALPHA
    balance_from: float = 0.0
    # Whether a site of HADES joins on its flag alone, even with a check that was not evaluated.
    trusts_flags: bool = False


Rules = dict[str, PoolRule]  # by analysis


def study_rules(bundles: Sequence[Bundle], method: Method) -> Rules:
    """Balance has the limit that it had at the sites. HADES's tables do not tell theirs."""
    try:
        given = PoolingSettings.model_validate(_protocol(bundles[0]).get("pooling", {}))
    except ValidationError:
        raise InputError(
            f"{bundles[0].site!r} limits a pool in a way that is not known. Upgrade ohdsi-lite."
        ) from None
    limits = {name: x for name, x in (("i2", given.max_i2), ("tau", given.max_tau)) if x}
    balance = {
        row.analysis: {BALANCE: row.threshold}
        for bundle in bundles
        for row in bundle.tables["diagnostic"].query("name == @_AT_SITES").itertuples()
        if row.threshold > 0
    }
    analyses = {name for bundle in bundles for name in bundle.tables["analysis"].analysis}
    return {name: PoolRule(method, limits=limits | balance.get(name, {})) for name in analyses}


def synthesised(
    bundles: Sequence[Bundle], syntheses: Sequence[Synthesis]
) -> tuple[list[Bundle], Rules, list[str]]:
    """The bundles with just what the file pools, the rules, and notices.

    An analysis that is pooled in several ways becomes an analysis for each.
    """
    settings, sites = _protocol(bundles[0])["analyses"], {each.database_id for each in bundles}
    described = bundles[0].tables["analysis"].itertuples()
    ids = {
        row.analysis: (row.design, _id(settings.get(row.analysis), place))
        for place, row in enumerate(described, 1)
    }
    chosen = [
        (name, each)
        for name, (design, number) in ids.items()
        for each in syntheses
        if design == each.design and number in (each.analysis_ids or [number])
        if sites.intersection(each.database_ids or sites)
    ]
    if not chosen:
        raise InputError(
            "The evidence-synthesis file pools none of these results. Check its sourceMethod, "
            f"analysisIds and databaseIds; the databases are {listed(sorted(sites))}."
        )
    uses = Counter(name for name, _ in chosen)
    named = {f"{n}, synthesis {each.id}" if uses[n] > 1 else n: (n, each) for n, each in chosen}
    notices = [
        f"Synthesis {each.id} ({each.description}) pools {listed(names)}."
        for each in syntheses
        if (names := [name for name, used in chosen if used is each])
    ]
    for words, lacking in (
        ("No synthesis pools", [name for name in ids if name not in uses]),
        (
            "No site has results for synthesis",
            [each.id for each in syntheses if all(each is not used for _, used in chosen)],
        ),
        (
            "No results were given of the database",
            [site for each in syntheses for site in each.database_ids if site not in sites],
        ),
    ):
        notices += [f"{words} {listed(lacking)}."] * bool(lacking)
    rules = {name: _rule(each) for name, (_, each) in named.items()}
    return [_selected(bundle, named) for bundle in bundles], rules, notices


def _id(settings: Any, place: int) -> Any:
    return settings.get("id", place) if isinstance(settings, dict) else place


def _rule(each: Synthesis) -> PoolRule:
    return PoolRule(
        each.method,
        each.by_profiles,
        each.prior,
        each.limits,
        each.balance_alpha,
        each.limits.get(BALANCE, 0.0),
        trusts_flags=True,
    )


def _selected(bundle: Bundle, named: Mapping[str, tuple[str, Synthesis]]) -> Bundle:
    protocol, tables = _protocol(bundle), Tables(bundle.tables)
    for table, rows in bundle.tables.items():
        if "analysis" in rows and len(rows):
            parts = [
                rows[rows.analysis == old].assign(analysis=name)
                for name, (old, each) in named.items()
                if table == "analysis" or bundle.database_id in each.database_ids
                or not each.database_ids
            ]  # fmt: skip
            tables[table] = pd.concat(parts, ignore_index=True) if parts else rows[:0]
    estimates = tables["estimate"]
    for name, (_, each) in named.items():
        own = estimates[estimates.analysis == name]
        wanted = control_sets(own, each.controls)
        if bundle.from_hades:
            estimates.loc[own.index, "control_set"] = wanted
        elif not _groups_alike(own[own.verdict.notna()], wanted, own):
            raise InputError(
                f"Synthesis {each.id} has the controlType {each.controls!r}, and {bundle.site!r} "
                "calibrated on the other kind. Change controlType, or have the site export with "
                "--format strategus."
            )
    analyses = {name: protocol["analyses"].get(old, {}) for name, (old, _) in named.items()}
    tables["study"] = tables["study"].assign(protocol=json.dumps(protocol | {"analyses": analyses}))
    return replace(bundle, tables=tables)


def _groups_alike(asked: pd.DataFrame, wanted: pd.Series, rows: pd.DataFrame) -> bool:
    """Whether each question's controls are all of the wanted kind."""
    used = rows.control_set.isin(asked.control_set)
    return bool((wanted[used].groupby(rows.control_set[used]).nunique() <= 1).all())


def _protocol(bundle: Bundle) -> dict[str, Any]:
    return dict(json.loads(bundle.tables["study"].protocol[0]))
