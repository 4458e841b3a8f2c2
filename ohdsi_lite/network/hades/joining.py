"""Putting results folders, and bundles of the same specification, in the same terms."""

import json
from collections.abc import Mapping

import pandas as pd

from ohdsi_lite.errors import InputError
from ohdsi_lite.incidence.rates import IDS, STRATA
from ohdsi_lite.io.zips import damaged
from ohdsi_lite.network.export.hades import Numbered
from ohdsi_lite.network.export.strategus import strategus_members, strategus_tables
from ohdsi_lite.network.hades.folder import ResultsFolder, folder_of
from ohdsi_lite.network.hades.model import COMPARING
from ohdsi_lite.network.hades.reading import OUR_KEY, bundle_tables, modules_of, question_rows
from ohdsi_lite.store.tables import Tables

_WORDS = ["control_set", "target", "comparator", "nesting", "outcome"]


def as_folder(tables: Tables) -> ResultsFolder:
    """What the site of a bundle would have exported."""
    if "specification" not in json.loads(tables["study"].protocol[0]):
        raise InputError(
            "It is of another protocol than HADES's tables, since it was not run from a Strategus "
            "specification. Have the site run that, or combine one kind."
        )
    try:
        return folder_of(strategus_members(*strategus_tables(tables, minimum=1)))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise damaged("its results do not fit its specification") from None


def in_hades_terms(tables: Tables, folder: ResultsFolder, names: Mapping[int, str]) -> Tables:
    """A bundle's tables, with the keys and names that reading `folder`, its export, would give."""
    site, parts = Numbered(tables, minimum=1), []
    for module in modules_of(folder):
        ours = site.comparisons if module is COMPARING else site.series
        theirs = question_rows(folder, module, names)[[*module.key, *OUR_KEY, *_WORDS]]
        keys = ours[[*module.key, *OUR_KEY, "control_set"]]
        parts.append(keys.merge(theirs, on=module.key, suffixes=("_ours", "")))
    read = bundle_tables(folder, names)
    study = tables["study"].assign(protocol=read["study"].protocol[0])
    tables = tables | {"study": study}
    for name, keys in (("incidence_definition", IDS), ("incidence", IDS + STRATA)):
        tables[name] = tables[name].drop_duplicates(keys).assign(incidence="incidence")
    if not parts:
        return tables
    terms = pd.concat(parts, ignore_index=True)
    renamed = {name: _renamed(rows, terms) for name, rows in tables.items() if "analysis" in rows}
    words = terms[[*OUR_KEY, *_WORDS[1:]]]
    return (
        tables
        | renamed
        | {
            "estimate": renamed["estimate"].drop(columns=_WORDS[1:]).merge(words, on=OUR_KEY),
            "analysis": read["analysis"],
        }
    )


def _renamed(rows: pd.DataFrame, terms: pd.DataFrame) -> pd.DataFrame:
    """Rows of what HADES's tables have no place for are dropped."""
    known = terms.drop_duplicates("analysis_ours").set_index("analysis_ours").analysis
    new = {"analysis": rows.analysis.map(known)}
    kept = new["analysis"].notna()
    for key in ("exposure_id", "question_id", "control_set"):
        if key in rows:
            ours = ["analysis_ours", f"{key}_ours"]
            known = terms.drop_duplicates(ours).set_index(ours)[key]
            found = known.reindex(pd.MultiIndex.from_frame(rows[["analysis", key]]))
            new[key] = found.set_axis(rows.index)
            kept &= new[key].notna() | rows[key].isna()
    return rows.assign(**new)[kept]
