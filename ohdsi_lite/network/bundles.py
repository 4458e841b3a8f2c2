"""Reading the bundles of a network, which may have come from anyone."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.core import Check, Status, Verdict
from ohdsi_lite.designs import DIAGNOSTIC_LABELS
from ohdsi_lite.errors import InputError
from ohdsi_lite.io import zips
from ohdsi_lite.io.digest import short_digest
from ohdsi_lite.io.zips import damaged
from ohdsi_lite.network.export.absolute import ABSOLUTE_TABLES, check_absolute_effects
from ohdsi_lite.network.export.descriptive import DESCRIPTIVE_TABLES, check_descriptions
from ohdsi_lite.network.export.evidence import EVIDENCE_TABLES, check_evidence
from ohdsi_lite.network.export.policy import EXPORT_POLICY
from ohdsi_lite.network.export.predictions import (
    PREDICTION_TABLES,
    check_predictions,
    coarse_protocol,
)
from ohdsi_lite.network.hades import joining, model, reading, sameness
from ohdsi_lite.network.hades.folder import ResultsFolder, holds_results, read_folder
from ohdsi_lite.network.typed_csv import as_results, from_csv, result_types
from ohdsi_lite.results.derived import of_interest
from ohdsi_lite.store.tables import Tables

FORMAT = "ohdsi-lite bundle"
FORMAT_VERSION = 2
MAX_BYTES = 500_000_000
_TELLING_CONTROLS = 3
LOOK_ALIKE = "Two sites seem to be the same data"
# A bundle has these only if its site had rows for them.
OPTIONAL_TABLES = DESCRIPTIVE_TABLES | ABSOLUTE_TABLES | EVIDENCE_TABLES
POLICIES = EXPORT_POLICY | PREDICTION_TABLES | OPTIONAL_TABLES


@dataclass(frozen=True)
class Bundle:
    """`tables` has every table and column of the results store; what stayed home is empty.

    People are rounded down, and a masked count is negative. A question with the verdict `pool_only`
    is blinded, and has a likelihood profile once its site has run `unblind`. An export of HADES
    has no `calibration` rows, and its profiles are on grids of their own.
    """

    site: str
    protocol_hash: str
    manifest: Mapping[str, Any]
    tables: Tables

    @property
    def database_id(self) -> str:
        return str(self.manifest.get("id", self.site))

    @property
    def from_hades(self) -> bool:
        """Whether it came as HADES's tables, whoever wrote them."""
        return bool(self.manifest["format"] == model.FORMAT)


def read_bundles(paths: Iterable[str | PathLike[str]]) -> list[Bundle]:
    """The bundles of one study, in the order given. Every refusal names its file."""
    given: list[tuple[Path, Bundle | ResultsFolder]] = []
    faults: list[str] = []
    for path in map(Path, paths):
        with _noting(path, faults):
            is_folder = path.is_dir() or holds_results(path)
            given.append((path, read_folder(path) if is_folder else _read(path)))
    if not given and not faults:
        raise InputError("No bundle is named. Give the zips that `ohdsi-lite export` wrote.")
    read = [(path, each) for path, each in given if isinstance(each, Bundle)]
    if len(read) < len(given):
        read = _with_folders(given, faults)
    if faults := [*faults, *_clashes(read)]:
        raise InputError(faults)
    return [bundle for _, bundle in read]


@contextmanager
def _noting(path: Path, faults: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        faults += [f"{path}: {fault}" for fault in error.faults]


def _read(path: Path) -> Bundle:
    members = zips.read_zip(path, MAX_BYTES)
    manifest = zips.verified_manifest(members, FORMAT, FORMAT_VERSION)
    site, protocol_hash = manifest.get("site"), manifest.get("protocol_hash")
    names = EXPORT_POLICY | PREDICTION_TABLES if "prediction.csv" in members else EXPORT_POLICY
    names = names | {n: t for n, t in OPTIONAL_TABLES.items() if f"{n}.csv" in members}
    tables = as_results({name: _table(members, name) for name in names})
    if not (isinstance(site, str) and site.strip() and isinstance(protocol_hash, str)):
        raise zips.damaged("it does not name its site and protocol")
    check_tables(tables, site, protocol_hash)
    check_predictions(tables)
    check_descriptions(tables)
    check_absolute_effects(tables)
    check_evidence(tables)
    tables["study"]["protocol"] = tables["study"].protocol.map(coarse_protocol)
    return Bundle(site, protocol_hash, manifest, tables)


def _with_folders(
    given: list[tuple[Path, Bundle | ResultsFolder]], faults: list[str]
) -> list[tuple[Path, Bundle]]:
    """HADES's tables hold no hash of a protocol, so what they define is compared."""
    folders = []
    for path, each in given:
        with _noting(path, faults):
            folder = joining.as_folder(each.tables) if isinstance(each, Bundle) else each
            folders.append((path, each, folder))
    names = reading.cohort_names([folder for *_, folder in folders])
    defined: list[tuple[Path, sameness.Parts]] = []
    read = []
    for path, each, folder in folders:
        with _noting(path, faults):
            bundle, parts = _in_hades_terms(each, folder, names), sameness.definitions(folder)
            for other, theirs in defined:
                if found := sameness.difference(parts, theirs):
                    raise InputError(
                        f"It is of another protocol than {other}: {found}. Have both sites run "
                        "the same specification."
                    )
            defined.append((path, parts))
            read.append((path, bundle))
    asked = {name: part for _, parts in defined for name, part in parts.items()}
    return _as_one_study(read, "hades-" + short_digest(json.dumps(asked, sort_keys=True)))


def _in_hades_terms(
    given: Bundle | ResultsFolder, folder: ResultsFolder, names: Mapping[int, str]
) -> Bundle:
    if isinstance(given, Bundle):
        tables = joining.in_hades_terms(given.tables, folder, names)
        site, manifest = given.site, given.manifest
    else:
        tables, site = reading.bundle_tables(folder, names), reading.site_name(folder)
        manifest = {"format": model.FORMAT, "source": folder.source, "id": folder.database_id}
    tables = as_results({n: rows.assign(site=site, protocol_hash="") for n, rows in tables.items()})
    check_tables(tables, site, "")
    check_descriptions(tables)
    return Bundle(site, "", manifest, tables)


def _as_one_study(read: list[tuple[Path, Bundle]], protocol_hash: str) -> list[tuple[Path, Bundle]]:
    """A site may leave out a module, and any site's study stands for the network's."""
    settings: dict[str, Any] = {}
    described = []
    for _, bundle in sorted(read, key=lambda each: each[1].site):
        settings |= json.loads(bundle.tables["study"].protocol[0])["analyses"]
        described.append(bundle.tables["analysis"])

    def completed(bundle: Bundle) -> Bundle:
        analyses = pd.concat(described).drop_duplicates("analysis", ignore_index=True)
        tables = bundle.tables | {
            "study": bundle.tables["study"].assign(protocol=json.dumps({"analyses": settings})),
            "analysis": analyses.assign(site=bundle.site),
        }
        tables = {name: rows.assign(protocol_hash=protocol_hash) for name, rows in tables.items()}
        return replace(bundle, protocol_hash=protocol_hash, tables=tables)

    return [(path, completed(bundle)) for path, bundle in read]


def _table(members: zips.Members, name: str) -> pd.DataFrame:
    file, allowed = f"{name}.csv", POLICIES[name]
    columns, optional = allowed.columns, allowed.added.split()
    if file not in members:
        raise zips.damaged(f"{file} is missing")
    frame = from_csv(file, members[file], {key: result_types(name)[key] for key in columns})
    if missing := [column for column in columns if column not in [*frame, *optional]]:
        raise zips.damaged(f"{file} has no column {missing[0]}")
    return frame


def _clashes(read: list[tuple[Path, Bundle]]) -> Iterator[str]:
    protocols = Counter(bundle.protocol_hash for _, bundle in read)
    sites: dict[str, Path] = {}
    for path, bundle in read:
        [(usual, _)] = protocols.most_common(1)
        if bundle.protocol_hash != usual:
            other = next(p for p, b in read if b.protocol_hash == usual)
            yield (
                f"{path}: It is of another protocol ({bundle.protocol_hash!r:.40}) than {other} "
                f"({usual!r:.40}). Have the site run the same study."
            )
        key = bundle.site.strip().casefold()
        if key in sites:
            yield (
                f"{path}: The site {bundle.site!r:.80} is repeated; {sites[key]} is also from it. "
                "Give one bundle for each site."
            )
        sites.setdefault(key, path)
    controls = {path: _control_estimates(bundle) for path, bundle in read}
    for (first, one), (path, two) in combinations(read, 2):
        renamed = one.site.strip().casefold() != two.site.strip().casefold()
        if renamed and _same_data(one, two, controls[first], controls[path]):
            yield (
                f"{path}: The site {two.site!r:.80} is the same run, or the same data, as "
                f"{one.site!r:.80} in {first}. Pooled twice, they would count twice. Give one."
            )


def look_alikes(bundles: Sequence[Bundle]) -> Iterator[str]:
    """Warnings. Our export in HADES's tables does not mark its protected estimates, which then
    differ from HADES's on the same data. They are those without days. Such a pair is let through,
    since running both tools on one database is how a site tries its export out."""
    exact = [_control_estimates(bundle, "and target_days.notna()") for bundle in bundles]
    for (one, first), (two, second) in combinations(zip(bundles, exact, strict=True), 2):
        if _same_data(one, two, first, second):
            yield (
                f"{LOOK_ALIKE}: {one.site!r:.80} and {two.site!r:.80} have equal estimates for "
                "their controls. If so, every pool counts those people twice, and its interval "
                "is too narrow. Combine again with one of them."
            )


def _control_estimates(bundle: Bundle, more: str = "") -> dict[Any, tuple[float, float]]:
    exact = f"true_rr == 1 and log_rr.notna() and protected != True {more}"
    rows = bundle.tables["estimate"].query(exact)
    return {(r.analysis, r.question_id): (r.log_rr, r.se_log_rr) for r in rows.itertuples()}


def _same_data(one: Bundle, other: Bundle, *controls: dict[Any, tuple[float, float]]) -> bool:
    """Format 1 and HADES do not name their source, but other data give other estimates."""
    sources = [bundle.manifest.get("source") for bundle in (one, other)]
    if one.database_id == other.database_id:
        return True
    if all(sources):
        return bool(sources[0] == sources[1])
    if one.tables["study"].written_at[0] == other.tables["study"].written_at[0]:
        return True
    first, second = controls
    equal = [math.dist(first[key], second[key]) < 2e-3 for key in first.keys() & second.keys()]
    return sum(equal) >= max(_TELLING_CONTROLS, len(equal) / 2)


KEY = ["analysis", "question_id"]


def check_tables(tables: Tables, site: str, protocol_hash: str) -> None:
    for name, frame in tables.items():
        if len(frame) and not ((frame.site == site) & (frame.protocol_hash == protocol_hash)).all():
            raise damaged(f"the table {name} has rows of another site or protocol")
    estimates, diagnostics = tables["estimate"], tables["diagnostic"]
    profiles, analyses = tables["likelihood_profile"], tables["analysis"].analysis
    named = [*KEY, "exposure_id", "control_set", "target", "outcome"]
    asked = estimates[of_interest(estimates)]
    ratios = estimates[["rr", "ci_95_lb", "ci_95_ub", "se_log_rr", "cal_rr", "cal_se_log_rr"]]
    requirements = {
        "it does not describe one study": _is_one_study(tables["study"]),
        "it has no estimates": any(
            len(tables[name]) for name in ("estimate", "prediction", "incidence_definition")
        ),
        "an analysis is there twice": analyses.is_unique,
        "an estimate does not say what it is of": estimates[named].notna().all(axis=None),
        "an estimate is there twice": not estimates.duplicated(KEY).any(),
        "an estimate is of an unknown analysis": estimates.analysis.isin(analyses).all(),
        "an estimate has an unknown status": estimates.status.isin(list(Status)).all(),
        "a question has an unknown verdict": asked.verdict.isin(list(Verdict)).all(),
        "a ratio or standard error is negative": not (ratios < 0).any(axis=None),
        "a true ratio is not positive": not (estimates.true_rr <= 0).any(),
        "a blinded question has an effect": (
            estimates.log_rr[estimates.status == Status.BLINDED].isna().all()
        ),
        "a diagnostic is unknown": diagnostics.name.isin(list(DIAGNOSTIC_LABELS)).all(),
        "a diagnostic has an unknown status": diagnostics.status.isin(list(Check)).all(),
        "a likelihood profile has a gap": (
            np.isfinite(profiles[["log_rr", "log_likelihood"]]).all(axis=None)
        ),
        "a likelihood profile has a point twice": not profiles.duplicated([*KEY, "log_rr"]).any(),
    }
    for fault, holds in requirements.items():
        if not holds:
            raise damaged(fault)


def _is_one_study(study: pd.DataFrame) -> bool:
    try:
        return len(study) == 1 and isinstance(json.loads(study.protocol[0])["analyses"], dict)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False
