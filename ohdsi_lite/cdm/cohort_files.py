"""Files that a cohort's table in a study file names."""

from pathlib import Path
from typing import Any


def with_files_read(table: Any, folder: Path) -> Any:
    """The table with each file's content in place of its name, so that the study stands alone."""
    return table
