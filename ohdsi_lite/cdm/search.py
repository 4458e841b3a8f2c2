"""Finds concepts, so that a study can be written without ATLAS."""

import re

import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.cohorts.definitions import EVENT_KEYS
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.templates import render
from ohdsi_lite.errors import InputError

MAX_WORDS = 20
# By the closeness in sql/search/matches.sql.
MATCHED_BY = ("id or code", "mapping", "name", "words", "synonym")

_KEYS = {domain: key for key, (domain, _) in EVENT_KEYS.items()}


def find_concepts(cdm: Cdm, text: str, domain: str | None = None) -> pd.DataFrame:
    """Every match, best first, with `persons`, `matched_by` and the `study_line` that uses it."""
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
    with (
        cdm.uploaded("search_text", pa.table(wanted)),
        cdm.staged_select("search_match", render("search/matches", words=len(words))),
    ):
        found = cdm.fetch("search/counted").to_pandas()
    found = _best_first(found)
    return found.drop(columns="closeness").assign(
        matched_by=[MATCHED_BY[closeness] for closeness in found.closeness],
        study_line=[_study_line(row) for row in found.to_dict("records")],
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


def _best_first(found: pd.DataFrame) -> pd.DataFrame:
    keys = pd.DataFrame(
        {
            "inexact": found.closeness > MATCHED_BY.index("mapping"),
            "unused": found.persons == 0,
            "unusable": ~found.standard_concept.isin(["S", "C"]),
            "other_name": found.closeness > MATCHED_BY.index("name"),
            "fewer": -found.persons,
            "longer": found.concept_name.fillna("").map(len),
            "id": found.concept_id,
        }
    )
    return found.loc[keys.sort_values(list(keys)).index].reset_index(drop=True)


def _study_line(concept: dict[str, object]) -> str | None:
    """None for a concept that cannot define a cohort."""
    key = _KEYS.get(str(concept["domain_id"]))
    if key is None or not (concept["standard_concept"] in ("S", "C") or concept["persons"]):
        return None
    words = re.findall("[a-z0-9]+", str(concept["concept_name"]).lower())
    return f"{'_'.join(words[:6]) or 'cohort'} = {{ {key} = [{concept['concept_id']}] }}"
