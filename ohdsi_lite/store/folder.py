"""The files of a study's output folder."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    @property
    def private(self) -> Path:
        """In a folder that only its owner can open, with DuckDB's log and the scratch files."""
        return self.path / "private" / "store.duckdb"

    @property
    def results(self) -> Path:
        return self.path / "results.duckdb"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def scratch(self) -> Path:
        return self.private.parent / "scratch"
