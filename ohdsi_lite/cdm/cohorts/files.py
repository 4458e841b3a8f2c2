"""Files that a cohort's table in a study file names."""

from pathlib import Path
from typing import Any

from ohdsi_lite.cdm.cohorts.definitions import CONCEPT_KEYS
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import parse_json, read_text

_ENDINGS = {"atlas": ".json", "sql": ".sql"} | dict.fromkeys(CONCEPT_KEYS, ".json")


def with_files_read(table: Any, folder: Path) -> Any:
    """The table with each file's content in place of its name, so that the study stands alone."""
    if not isinstance(table, dict):
        return table
    read, faults = dict(table), []
    for key, name in table.items():
        if key not in _ENDINGS or not isinstance(name, str):
            continue
        if not name.lower().endswith(_ENDINGS[key]):
            ids = ", or list concept ids in square brackets" * (key in CONCEPT_KEYS)
            faults.append(f"{key}: name a file that ends in {_ENDINGS[key]}{ids}.")
            continue
        try:
            _read_into(read, key, read_text(folder / name.replace("\\", "/")))
        except InputError as error:
            faults += [f"{key} = {name!r}: {fault}" for fault in error.faults]
    if faults:
        raise InputError(faults)
    return read


def _read_into(table: dict[str, Any], key: str, text: str) -> None:
    # Imported here, since most studies name no file and the parsers are slow to load.
    from ohdsi_lite.cdm.cohorts.atlas.vetting import vetted, vetted_items
    from ohdsi_lite.cdm.cohorts.query import parse_query

    if key == "sql":
        parse_query(text)
        table[key] = {"text": text.strip()}
        return
    expression = _expression(text)
    if key == "atlas":
        if "items" in expression:
            raise InputError("This is a concept set. Name it under a key such as conditions.")
        table[key] = vetted(expression)
        return
    if "PrimaryCriteria" in expression:
        raise InputError("This is a cohort definition. Name it under atlas.")
    items = [
        {
            "concept_id": item["concept"]["CONCEPT_ID"],
            "excluded": item.get("isExcluded", False),
            "descendants": item.get("includeDescendants", False),
            "mapped": item.get("includeMapped", False),
        }
        for item in vetted_items(expression)
    ]
    del table[key]
    if isinstance(sets := table.get("sets", {}), dict):
        table["sets"] = sets | {key: items}


def _expression(text: str) -> dict[str, Any]:
    """WebAPI wraps the expression in an object with its name, sometimes as text."""
    try:
        found = parse_json(text)
        if isinstance(found, dict):
            found = found.get("expression", found)
        if isinstance(found, str):
            found = parse_json(found)
    except ValueError as error:
        raise InputError(f"This is not valid JSON: {error}. Export it from ATLAS again.") from None
    if not isinstance(found, dict):
        raise InputError("This is not an ATLAS export. Copy the JSON from ATLAS's Export tab.")
    return found
