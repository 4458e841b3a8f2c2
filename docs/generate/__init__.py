"""Writes the reference pages from the code: python -m docs.generate"""

from collections.abc import Callable, Iterable
from pathlib import Path

from docs.generate import data, interface, settings

FOLDER = Path(__file__).resolve().parents[1] / "reference"
MARK = "<!-- Generated from the code. Edit the help there, then run: python -m docs.generate -->"
PAGES: dict[str, Callable[[], Iterable[str]]] = {
    "study-file.md": settings.study_file,
    "analyses.md": settings.analyses,
    "diagnostics.md": settings.diagnostics,
    "site-file.md": settings.site_file,
    "model-files.md": settings.model_files,
    "commands.md": interface.commands,
    "python.md": interface.python,
    "tables.md": data.result_tables,
    "exports.md": data.exports,
    "cdm.md": data.cdm,
    "covariates.md": data.covariates,
    "limits.md": data.limits,
}


def page(name: str) -> str:
    return "\n\n".join([MARK, *filter(None, PAGES[name]())]) + "\n"
