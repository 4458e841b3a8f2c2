"""The pages on what is read, stored and exported, from the declarations that govern it."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pkgutil import resolve_name

import sqlalchemy as sa

from docs.generate.text import names, prose, sentence, table
from ohdsi_lite.calibration.estimate_table import HEADERS
from ohdsi_lite.calibration.grouping import CLUSTERS, PARENTS
from ohdsi_lite.cdm.checks import DIRTY_RECORDS
from ohdsi_lite.cdm.cohorts.atlas import UNSUPPORTED
from ohdsi_lite.cdm.covariates.catalogue import ANALYSIS_NAMES, DEFAULTS
from ohdsi_lite.cdm.schema import REQUIRED_TABLES, TABLES
from ohdsi_lite.controls.evidence import BEST_FIRST
from ohdsi_lite.controls.suggestions import RULES
from ohdsi_lite.io.resources import PACKAGE, data_folder
from ohdsi_lite.network import bundles
from ohdsi_lite.network.export.writing import DEFAULT_MIN_CELL_COUNT
from ohdsi_lite.network.hades.model import SUBFOLDERS
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.store.columns import Discloses
from ohdsi_lite.study import package

_KEYS = ("site", "protocol_hash", "analysis", "exposure_id", "question_id")
# For each kind of input: a module, and the name and unit of each of its limits.
_LIMITS = {
    "Study, site or TOML model file; ATLAS JSON": "io.documents MAX_BYTES, MAX_DEPTH nested levels",
    "JSON model file": "prediction.model MAX_BYTES",
    "Strategus specification, unpacked": "study.strategus.files MAX_BYTES",
    "A study's incidence": "incidence.settings MAX_COMBINATIONS combinations",
    "ATLAS cohort": "cdm.cohorts.atlas MAX_RULES inclusion rules, MAX_NESTING nested levels",
    "Subset": "cdm.cohorts.linking MAX_DEPTH levels of cohorts beneath it",
    "SQL cohort": "cdm.cohorts.query MAX_CHARACTERS characters",
    "Controls, reference set, sites, summary": "io.table MAX_BYTES, MAX_ROWS rows",
    "Sites for `meta`": "network.meta MAX_SITES sites",
    "Counts for `sequential`": "surveillance.counts MAX_COUNT_ROWS rows",
    "Evidence on controls": "controls.evidence MAX_BYTES, MAX_ROWS rows",
    "Estimates for `calibrate`": "calibration.estimate_table MAX_BYTES, MAX_ROWS rows",
    "People, events or codes": "plain.reading MAX_BYTES, MAX_ROWS rows, MAX_COVARIATES covariates",
    "People for a risk model": "prediction.people MAX_BYTES, MAX_ROWS rows",
    "A category in `transport`": "prediction.transport.stats.sample MAX_LEVELS levels",
    "`--bootstrap`": "stats.intervals MAX_RESAMPLES resamples",
    "Any table but the CDM's": "io.table_files MAX_COLUMNS columns, "
    "MAX_LINE_CHARACTERS characters in a line, MAX_TITLE_LINES lines above the header",
    "Workbook, unpacked": "io.table_files MAX_WORKBOOK_BYTES",
    "CSV file of a CDM": "cdm.files.csv_table MAX_LINE_CHARACTERS characters in a line",
    "Zip of a CDM or vocabulary": "cdm.files.locate MAX_MEMBERS members, "
    "MAX_RATIO times its size when unpacked",
    "Any other zip": "io.zips MAX_MEMBERS members",
    "Study package, unpacked": "study.package MAX_BYTES",
    "Bundle, unpacked": "network.bundles MAX_BYTES",
    "Results of a HADES site": "network.hades.folder MAX_BYTES of estimates and definitions, "
    "MAX_DESCRIBING_BYTES of other tables (the rest are skipped with a notice)",
}


def result_tables() -> Iterator[str]:
    meanings = tomllib.loads((PACKAGE / "results/descriptions.toml").read_text("utf-8"))
    shared = meanings.pop("shared")
    if meanings.keys() != metadata.tables.keys():
        raise LookupError(f"Describe or remove: {meanings.keys() ^ metadata.tables.keys()}")
    yield "# Result tables"
    yield (
        "These are all the tables of `results.duckdb`. Read them with `ohdsi-lite query`, or with "
        "`results.table(name)` in Python. A table that does not apply to a study is empty. Columns "
        "in bold hint at an effect, and are never present for a blinded question. Every table has "
        "the first two of these keys, and says which others it has."
    )
    yield table(["Key", "Meaning"], ([f"`{key}`", prose(shared[key])] for key in _KEYS))
    for name, own in meanings.items():
        declared = metadata.tables[name]
        keys = [key for key in _KEYS[2:] if key in declared.columns]
        yield f"## `{name}`"
        yield prose(own.pop("about")) + (f" Keys: {names(keys)}." if keys else "")
        yield table(["Columns", "Meaning"], _columns(declared, own, shared))


def _columns(
    declared: sa.Table, own: Mapping[str, str], shared: Mapping[str, str]
) -> Iterator[list[str]]:
    """Those with one meaning share a row."""
    grouped: dict[str, list[str]] = {}
    for column in (each for each in declared.columns if each.name not in _KEYS):
        fitting = [
            meaning
            for patterns, meaning in [*own.items(), *shared.items()]
            if any(fnmatchcase(column.name, pattern) for pattern in patterns.split())
        ]
        if not fitting:
            raise LookupError(f"Describe {column} in results/descriptions.toml.")
        bold = "**" * (column.info["discloses"] is Discloses.EFFECT)
        grouped.setdefault(fitting[0], []).append(f"{bold}`{column.name}`{bold}")
    if unused := set(own.values()) - grouped.keys():
        raise LookupError(f"No column of {declared.name} is: {unused}")
    return ([", ".join(columns), prose(meaning)] for meaning, columns in grouped.items())


def guarantees() -> dict[str, str]:
    """By their ids on the steward's page."""
    source = (data_folder("templates") / "report/steward.html").read_text("utf-8")
    page = source.replace("{{ minimum }}", str(DEFAULT_MIN_CELL_COUNT))
    return dict(re.findall(r'<li id="([\w-]+)">(.*)</li>', page))


def exports() -> Iterator[str]:
    yield "# Exports"
    yield "## What is guaranteed"
    yield (
        f"The steward's page makes these guarantees, here for a minimum cell count of "
        f"{DEFAULT_MIN_CELL_COUNT} and without `exact_profiles`. They also hold for a HADES export,"
        " a masked report and a masked manuscript. [Privacy](../explanation/privacy.md) explains "
        "how they are kept."
    )
    yield "\n".join(f"- {each}" for each in guarantees().values())
    yield "## The tables of a bundle"
    yield "Each is a CSV file with these columns of the [result table](tables.md), and no others."
    yield table(
        ["Table", "Discloses"],
        (
            [f"`{name}`", f"{prose(p.discloses)}<br>{names(p.columns)}"]
            for name, p in bundles.POLICIES.items()
        ),
    )
    yield "## The tables of a Strategus results folder"
    yield "`export --format strategus` writes these. A table of what stays at the site is empty."
    yield table(
        ["Folder", "Tables"],
        (
            [f"`{folder}`", names(name for name, its in SUBFOLDERS.items() if its == folder)]
            for folder in dict.fromkeys(SUBFOLDERS.values())
        ),
    )


def cdm() -> Iterator[str]:
    yield "# Rules for the CDM"
    yield "## Tables and columns"
    yield (
        f"Only these tables must be there: {names(REQUIRED_TABLES)}. An absent table counts as "
        "empty, and an absent optional column as missing values. The fingerprint follows the values"
        " in these columns, and whatever else a study's imported cohorts read."
    )
    yield table(
        ["Table", "Required columns", "Optional columns"],
        ([f"`{name}`", names(c.required), names(c.optional)] for name, c in TABLES.items()),
    )
    yield "## Dirty records"
    yield "`check` and the report count the rows that each rule applies to."
    yield table(["Finding", "Rule"], DIRTY_RECORDS.values())
    yield "## What an ATLAS definition may not use"
    yield table(
        ["Criterion or key", "Why"], ([f"`{k}`", sentence(v)] for k, v in UNSUPPORTED.items())
    )
    yield "## Candidate negative controls"
    yield "`controls suggest` drops candidates by these rules, in this order."
    yield table(["Rule", "The candidate is"], ([f"`{k}`", v] for k, v in RULES.items()))
    yield f"It ranks the others by their `evidence`, the best first: {names(BEST_FIRST)}."


def covariates() -> Iterator[str]:
    yield "# Covariate analyses"
    yield (
        "The names and ids are FeatureExtraction's. A covariate's id is a number, usually its "
        "concept id, times 1,000 plus its analysis id. Those with a group make up the default set. "
        "[`covariates`](analyses.md#covariates) chooses groups with `include`, or single analyses "
        "with `analyses`."
    )
    groups = {number: f"`{group}`" for group, numbers in DEFAULTS.items() for number in numbers}
    rows = ([str(n), name, groups.get(n, "")] for n, name in sorted(ANALYSIS_NAMES.items()))
    yield table(["Id", "Analysis", "Default group"], rows)


def limits() -> Iterator[str]:
    yield "# Limits on input"
    yield "## Sizes and counts"
    yield (
        "Input past a limit is refused with exit status 2. A size also limits what a gzip or "
        "Parquet file unpacks to. The [study file](study-file.md) gives the limit of each key."
    )
    yield table(["Input", "At most"], ([kind, _limit(text)] for kind, text in _LIMITS.items()))
    yield "## Versions of formats"
    yield "Each of these is read, and a later one is refused."
    versions = {
        f"{store.capitalize()} store": sorted(_revisions(store)) for store in ("private", "results")
    } | {
        "Study package": range(1, package.FORMAT_VERSION + 1),
        "Bundle": range(1, bundles.FORMAT_VERSION + 1),
    }
    yield table(["Format", "Versions"], ([kind, names(each)] for kind, each in versions.items()))
    yield "## Headers of a table of estimates"
    yield "`calibrate` reads the first of these that it finds, whatever its case and punctuation."
    yield table(["Headers"], ([names(each)] for each in [*HEADERS.values(), PARENTS, CLUSTERS]))


def _revisions(store: str) -> Iterator[str]:
    for path in (data_folder("migrations") / store).glob("*.py"):
        yield from re.findall(r'^revision = "(\w+)"', path.read_text("utf-8"), re.M)


def _limit(text: str) -> str:
    module, _, said = text.partition(" ")

    def value(name: re.Match[str]) -> str:
        number = resolve_name(f"ohdsi_lite.{module}:{name[0]}")
        return f"{number // 10**6:,} MB" if name[0].endswith("BYTES") else f"{number:,}"

    return re.sub(r"MAX_\w+", value, said.replace(", ", "; "))
