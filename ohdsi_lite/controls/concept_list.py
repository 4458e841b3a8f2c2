"""Reading a list of control concepts from a CSV file, as a spreadsheet or ATLAS saves it."""

from pathlib import Path

from ohdsi_lite.user_table import UserTable


def read_concept_ids(path: Path) -> list[int]:
    """Names come from the CDM's vocabulary, so other columns are not read."""
    table = UserTable(path, {"concept_id": ["outcome_concept_id", "outcome_id", "id"]})
    ids = table.concept_ids("concept_id")
    missing = [row for row, concept in enumerate(ids) if concept is None]
    table.refuse(missing, "concept_id", "write a concept id, or remove the row.")
    return [concept for concept in ids if concept is not None]
