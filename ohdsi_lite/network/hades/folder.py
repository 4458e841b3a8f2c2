"""Finding and reading the tables of a results folder: on disk, zipped, or zipped inside a zip."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.errors import InputError
from ohdsi_lite.io import zips
from ohdsi_lite.io.zips import Members, damaged
from ohdsi_lite.network.hades import model
from ohdsi_lite.network.hades.model import COMPARISON, MODEL, MODULES, PAIR, SUBFOLDERS
from ohdsi_lite.network.typed_csv import from_csv
from ohdsi_lite.store.tables import Tables

MAX_BYTES = 500_000_000
MAX_DESCRIBING_BYTES = 200_000_000
RESULTS = [f"{module.prefix}_result" for module in MODULES]
_ANY_RESULTS = {*RESULTS, "ci_incidence_summary"}
# Of each table that is read: the columns that it must have beside its key.
_NEEDED = {
    "database_meta_data": "",
    "cg_cohort_definition": "cohort_name",
    "cg_cohort_definition_neg_ctrl": "cohort_name outcome_concept_id",
    "cg_cohort_subset_definition": "json",
    "cm_analysis": "description definition",
    "cm_target_comparator": "target_id comparator_id nesting_cohort_id",
    "cm_target_comparator_outcome": "true_effect_size",
    "cm_result": "log_rr se_log_rr",
    "cm_diagnostics_summary": "unblind",
    "cm_likelihood_profile": "log_likelihood",
    "sccs_analysis": "description definition",
    "sccs_exposures_outcome_set": "outcome_id",
    "sccs_exposure": "true_effect_size",
    "sccs_covariate": "era_id",
    "sccs_result": "log_rr se_log_rr",
    "sccs_diagnostics_summary": "unblind",
    "sccs_likelihood_profile": "log_likelihood",
}
# These only describe the site. Those of covariates can be huge, so the last may be left unread.
DESCRIBING = {
    "ci_target_def": "",
    "ci_outcome_def": "",
    "ci_tar_def": "",
    "ci_subgroup_def": "",
    "ci_age_group_def": "",
    "ci_incidence_summary": "target_cohort_definition_id tar_id subgroup_id outcome_id",
    "cm_follow_up_dist": "",
    "cm_preference_score_dist": "target_density comparator_density",
    "cm_kaplan_meier_dist": "target_survival comparator_survival",
    "cm_shared_covariate_balance": "std_diff_after",
    "cm_covariate": "covariate_name",
}
_UNUSED = ("sql_command", "is_subset", "detect_on_descendants", "outcome_of_interest")
_MODULE_FOLDER = re.compile(r"(\w+Module)(_\d+)?")
_DEPTHS = ("*", "*/*", "*/*/*")


@dataclass(frozen=True)
class ResultsFolder:
    """`tables` has those that were found, with the columns found, keyed as in CohortMethod 6."""

    tables: Tables
    database_id: str
    by_us: bool = False
    source: str | None = None  # as in a bundle
    unread: list[str] = field(default_factory=list)  # tables that were too large

    def rows(self, name: str) -> pd.DataFrame:
        """With every column of the model, and no row if the table is absent."""
        rows = self.tables.get(name, pd.DataFrame())
        kinds = {pa.int64(): "Int64", pa.float64(): float, pa.string(): object}
        absent = {c: kinds[kind] for c, kind in model.types_of(name).items() if c not in rows}
        return rows.reindex(columns=[*rows, *absent]).astype(absent)


class _File(NamedTuple):
    path: PurePosixPath
    size: int
    read: Callable[[], bytes]


def holds_results(path: Path) -> bool:
    """Whether a folder or a zip has HADES's estimates."""
    return any(each.path.stem in _ANY_RESULTS for each in _files(path))


def read_folder(path: Path, *, describing: bool = True, nested: bool = True) -> ResultsFolder:
    """Faults do not name the folder. Unless `nested`, only its own loose files are read."""
    files = _files(path) if nested else (f for f in _listing(path, "*") if f.path.suffix == ".csv")
    wanted = [each for each in files if describing or each.path.stem not in DESCRIBING]
    if path.is_dir() or zips.MANIFEST not in zips.member_sizes(path):  # HADES writes none
        return _folder(wanted)
    whole = zips.read_zip(path, MAX_BYTES)
    is_whole = zips.json_object(whole, zips.MANIFEST).get("format") == model.STRATEGUS_FORMAT
    kind = model.STRATEGUS_FORMAT if is_whole else model.FORMAT
    manifest = zips.verified_manifest(whole, kind, model.FORMAT_VERSION)
    return replace(_folder(wanted), by_us=True, source=manifest.get("source"))


def folder_of(members: Members) -> ResultsFolder:
    """Of files that we have just made, without the large ones on covariates and the like."""
    files = [_File(PurePosixPath(k), len(v), partial(bytes, v)) for k, v in members.items()]
    wanted = [f for f in files if f.path.stem in _NEEDED or f.path.stem.startswith("ci_")]
    return replace(_folder(wanted), by_us=True)


def _folder(files: list[_File]) -> ResultsFolder:
    members, unread = _members(files)
    tables = {name: _table(name, content) for name, content in members.items()}
    if not tables.keys() & _ANY_RESULTS:
        raise InputError(
            "It has no cm_result.csv or sccs_result.csv. Name a site's results folder, or its zip."
        )
    # CohortIncidence has numbered a database by a rule of its own.
    labelled = (rows for name, rows in tables.items() if not name.startswith("ci_"))
    sites = _databases(labelled) or _databases(tables.values())
    if not all(isinstance(site, str) for site in sites):
        raise damaged("a row does not name its database")
    if len(sites) != 1:
        raise InputError(f"It holds results of {len(sites)} databases. Give an export for each.")
    return ResultsFolder(_as_version_6(tables), sites.pop(), unread=unread)


def _databases(tables: Iterable[pd.DataFrame]) -> set[Any]:
    return {site for rows in tables if "database_id" in rows for site in rows.database_id.unique()}


def _files(path: Path) -> Iterator[_File]:
    """Of the modules that are read. A module's zip stands in for tables that are not loose."""
    found = [each for each in _listing(path, *_DEPTHS) if _is_of_our_modules(each.path)]
    loose = {each.path.parent for each in found if each.path.stem in RESULTS}
    packed = [f for f in found if f.path.match("Results_*.zip") and f.path.parent not in loose]
    if sum(each.size for each in packed) > MAX_BYTES:
        raise _too_large()
    for each in packed:
        found += _zipped(io.BytesIO(each.read()), each.path)
    yield from (each for each in found if each.path.suffix == ".csv")


def _listing(path: Path, *depths: str) -> list[_File]:
    if not path.is_dir():
        return _zipped(path, PurePosixPath())

    def reader(file: Path) -> Callable[[], bytes]:
        def read() -> bytes:
            try:
                return file.read_bytes()
            except OSError as error:
                raise InputError(f"{file.name} cannot be read: {error.strerror}.") from None

        return read

    return [
        _File(PurePosixPath(file.relative_to(path).as_posix()), file.stat().st_size, reader(file))
        for depth in depths
        for file in sorted(path.glob(depth))
        if file.suffix in (".csv", ".zip") and file.is_file()
    ]


def _zipped(source: Path | io.BytesIO, within: PurePosixPath) -> list[_File]:
    def reader(name: str) -> Callable[[], bytes]:
        return lambda: zips.read_zip(source, MAX_BYTES, name.__eq__)[name]

    return [
        _File(within / name.replace("\\", "/"), size, reader(name))
        for name, size in zips.member_sizes(source).items()
    ]


def _is_of_our_modules(path: PurePosixPath) -> bool:
    """Other modules have tables of the same names."""
    modules = filter(None, map(_MODULE_FOLDER.fullmatch, path.parts[:-1]))
    return all(module[1] in SUBFOLDERS.values() for module in modules)


def _members(files: list[_File]) -> tuple[Members, list[str]]:
    chosen: dict[str, _File] = {}
    for each in files:
        name = each.path.stem
        if name in _NEEDED | DESCRIBING and chosen.setdefault(name, each) is not each:
            raise InputError(
                f"It has {name}.csv twice, as {str(chosen[name].path)!r:.120} and "
                f"{str(each.path)!r:.120}. Name each site's folder or zip on its own."
            )
    if sum(each.size for name, each in chosen.items() if name in _NEEDED) > MAX_BYTES:
        raise _too_large()
    describing = [name for name in DESCRIBING if name in chosen]
    totals = np.cumsum([chosen[name].size for name in describing])
    unread = [name for name, n in zip(describing, totals, strict=True) if n > MAX_DESCRIBING_BYTES]
    return {name: each.read() for name, each in chosen.items() if name not in unread}, unread


def _too_large() -> InputError:
    return InputError(f"Its results take more than the limit of {MAX_BYTES / 1e6:,.0f} MB.")


def _table(name: str, content: bytes) -> pd.DataFrame:
    file = f"{name}.csv"
    header = content.partition(b"\n")[0].partition(b"\r")[0]
    version = 5 if COMPARISON.encode() not in header.lower() else 6
    types = {c: kind for c, kind in model.types_of(name, version).items() if c not in _UNUSED}
    # R writes a round number such as 100000 as 1e+05, which is no integer to Arrow.
    whole = [column for column, kind in types.items() if kind == pa.int64()]
    frame = from_csv(
        file, header.lower() + content[len(header) :], types | dict.fromkeys(whole, pa.float64())
    )
    key = [column.name for column in model.columns_of(name, version) if column.key]
    needed = [*key, *(_NEEDED | DESCRIBING)[name].split()]
    if missing := [column for column in needed if column not in frame]:
        raise InputError(f"{file} has no column {missing[0]}. Give it as HADES wrote it.")
    if name not in _NEEDED:  # HADES itself repeats rows in some
        frame = frame.replace([np.inf, -np.inf], np.nan)
        frame = frame.dropna(subset=key).drop_duplicates(key or None)
    elif name.endswith("_profile"):
        frame = frame[np.isfinite(frame.log_rr)]
    if key and (frame[key].isna().any(axis=None) or frame.duplicated(key).any()):
        raise damaged(f"{file} has a row twice, or a row without its ids")
    whole = [column for column in whole if column in frame]
    numbers = frame[whole].fillna(0)
    if not ((numbers.abs() < 2**53) & (numbers == numbers.round())).all(axis=None):
        raise damaged(f"{file} has an id or count that is not a whole number")
    return frame.astype(dict.fromkeys(whole, "Int64"))


def _as_version_6(tables: Tables) -> Tables:
    old = {
        name: rows
        for name, rows in tables.items()
        if COMPARISON not in rows and any(column.name == COMPARISON for column in MODEL[name])
    }
    if not old:
        return tables
    pairs = pd.concat([rows[PAIR] for rows in old.values()]).drop_duplicates()
    ids = [model.comparison_id(one, other, None) for one, other in pairs.itertuples(index=False)]
    pairs[COMPARISON] = pd.array(ids, "Int64")
    renewed = {name: rows.merge(pairs, on=PAIR).drop(columns=PAIR) for name, rows in old.items()}
    return tables | renewed | {"cm_target_comparator": pairs}
