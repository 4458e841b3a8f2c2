"""Where the SQL, migrations and templates are: inside a wheel, or beside a checkout's package."""

from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).resolve().parents[1]


def data_folder(name: Literal["sql", "migrations", "templates"]) -> Path:
    installed = PACKAGE / "_data"
    return (installed if installed.exists() else PACKAGE.parent) / name
