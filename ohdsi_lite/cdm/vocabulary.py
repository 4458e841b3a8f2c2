"""Concepts: looking them up, their descendants, and searching for them by name or code."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.cohorts.definitions import EVENT_KEYS
from ohdsi_lite.cdm.kept import distinct_ids
from ohdsi_lite.cdm.schema import RECORDS
from ohdsi_lite.cdm.source import Cdm, render
from ohdsi_lite.errors import InputError

MAX_WORDS = 20
LACKING = (
    "this CDM's vocabulary lacks it, so its name and descendants are unknown. "
    "Load the OMOP vocabulary that the CDM was made with"
)
# By the closeness in sql/search/matches.sql.
MATCHED_BY = ("id or code", "mapping", "name", "words", "synonym")

_KEYS = {domain: key for key, (domain, _) in EVENT_KEYS.items()}


def look_up(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """concept_id, concept_name, domain_id and standard_concept of the concepts that are known."""
    return concepts(cdm, concept_ids).drop(columns="concept_class_id")


def concepts(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """As `look_up`, with concept_class_id too."""
    return cdm.look_up("concepts", concept_ids).drop(columns="atc_length")


def concept_names(cdm: Cdm, concept_ids: Iterable[int]) -> dict[int, str]:
    known = concepts(cdm, concept_ids)
    return dict(zip(known.concept_id, known.concept_name, strict=True))


def with_descendants(cdm: Cdm, concept_ids: Iterable[int]) -> set[int]:
    return set(descendants(cdm, concept_ids).descendant_concept_id.tolist())


def descendants(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """Pairs of ancestor_concept_id and descendant_concept_id. A concept is its own descendant."""
    return cdm.look_up("descendants", concept_ids)


def ancestors(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """Pairs of concept_id and ancestor_id, with the `levels` between them and all that is known of
    the ancestor. A concept is its own ancestor."""
    pairs = cdm.look_up("ancestors", concept_ids)
    known = cdm.look_up("concepts", pairs.ancestor_id).rename(columns={"concept_id": "ancestor_id"})
    return pairs.merge(known, how="left", on="ancestor_id")


def depths(cdm: Cdm, root: int) -> "pd.Series[int]":
    """By concept, how many levels it lies below the root."""
    return cdm.fetch_once("vocabulary/depths", root=root).to_pandas().set_index("concept_id").levels


def mapped_to(cdm: Cdm, concept_ids: Iterable[int]) -> set[int]:
    return set(cdm.look_up("mapped_to", concept_ids).concept_id.tolist())


def ingredients(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """Pairs of concept_id and ingredient_concept_id. An ingredient is its own."""
    return cdm.ingredients(concept_ids)


def about(cdm: Cdm, template: str, concept_ids: Iterable[int], **values: object) -> pd.DataFrame:
    """Runs a template that reads the concepts from the table `wanted`."""
    with cdm.uploaded("wanted", pa.table({"concept_id": distinct_ids(concept_ids)})):
        return cdm.fetch(template, **values).to_pandas()


class Families:
    """The descendants of many concepts, fetched at once."""

    def __init__(self, cdm: Cdm, concept_ids: Iterable[int]) -> None:
        self._members: dict[int, list[int]] = {}
        self.add(cdm, concept_ids)

    def add(self, cdm: Cdm, concept_ids: Iterable[int]) -> None:
        ancestor, descendant = descendants(cdm, concept_ids).to_numpy().T
        heads, first = np.unique(ancestor, return_index=True)
        families = (each.tolist() for each in np.split(descendant, first)[1:])
        self._members.update(zip(heads.tolist(), families, strict=True))

    def of(self, concept_ids: Iterable[int], *, without: Iterable[int] = ()) -> set[int]:
        members = set().union(*(self._members.get(each, ()) for each in concept_ids))
        return members.difference(*(self._members.get(each, ()) for each in without))


def find_concepts(
    cdm: Cdm, text: str, domain: str | None = None, limit: int | None = None
) -> pd.DataFrame:
    """The matches, best first, with `persons`, `matched_by` and the `study_line` that uses each.

    `attrs["matches"]` is their number before the limit, and `attrs["warnings"]` a list.
    """
    words = text.lower().split()
    if not 1 <= len(words) <= MAX_WORDS:
        raise InputError(f"Give from 1 to {MAX_WORDS} words of a name, or a concept id or a code.")
    whole = " ".join(words)
    wanted = {
        "whole": [whole],
        "as_id": [int(whole) if re.fullmatch("[0-9]{1,18}", whole) else -1],
        "in_domain": ["" if domain is None else _known_domain(cdm, domain)],
        **{f"word_{number}": [word] for number, word in enumerate(words)},
    }
    own, other = (render("search/matches", words=len(words), others=o) for o in (False, True))
    recorded = np.concatenate([cdm.recorded(t).concept_id for t in RECORDS if t != "condition_era"])
    with (
        cdm.uploaded("search_text", pa.table(wanted)),
        cdm.staged_select("search_own", own),
        cdm.staged_select("search_other", other),
        cdm.uploaded("wanted", pa.table({"concept_id": distinct_ids(recorded)})),
        # As a table its size is known, and the records are not taken for the smaller side.
        cdm.staged("search_family", "search/family", by_domain=domain is not None),
    ):
        most = limit and min(int(limit), 2**31 - 1)
        found = cdm.fetch("search/counted", by_domain=domain is not None, limit=most).to_pandas()
    best = found.drop(columns=["closeness", "matches"]).assign(
        matched_by=[MATCHED_BY[closeness] for closeness in found.closeness],
        study_line=[_study_line(row) for row in found.to_dict("records")],
    )
    best.attrs["matches"] = int(found.matches.to_numpy().max(initial=0))
    best.attrs["warnings"] = list(_unlisted_remarks(cdm, whole, recorded, best.concept_id))
    return best


def _unlisted_remarks(
    cdm: Cdm, text: str, recorded: Iterable[int], found: "pd.Series[int]"
) -> Iterator[str]:
    """A concept that the vocabulary lacks has no name to be found by."""
    if not (found.empty or text.isdecimal()):
        return
    used = set(distinct_ids(recorded).tolist()) - {0}
    lacking = used.difference(concepts(cdm, used).concept_id)
    if text in map(str, lacking):
        yield f"Records use concept {text}, but {LACKING}."
    elif lacking and found.empty:
        yield (
            f"This CDM's vocabulary lacks {len(lacking):,} of the concepts that its records use, "
            f"such as {min(lacking)}, so no name finds those. Load the whole OMOP vocabulary."
        )


def _known_domain(cdm: Cdm, domain: str) -> str:
    known = cdm.fetch("search/domains")["domain_id"].to_pylist()
    by_word = {key: name.lower() for name, key in _KEYS.items()}
    wanted = by_word.get(domain.lower(), domain.lower())
    if wanted not in map(str.lower, known):
        raise InputError(
            f"--domain: there is no domain {domain!r}. Choose from: {', '.join(known)}."
        )
    return wanted


def _study_line(concept: dict[str, object]) -> str | None:
    """None for a concept that cannot define a cohort."""
    key = _KEYS.get(str(concept["domain_id"]))
    if key is None or not (concept["standard_concept"] in ("S", "C") or concept["persons"]):
        return None
    words = re.findall("[a-z0-9]+", str(concept["concept_name"]).lower())
    return f"{'_'.join(words[:6]) or 'cohort'} = {{ {key} = [{concept['concept_id']}] }}"
