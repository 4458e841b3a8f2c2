"""The files of a study's output folder."""

import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.writing import make_private, restrict

# All else that commands, and file managers, leave in an output folder.
_BESIDE = {"report-masked.html", "results.lock", "results.duckdb.wal", "private", ".DS_Store"}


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
    def masked_report(self) -> Path:
        return self.path / "report-masked.html"

    def comparison_report(self, number: int) -> Path:
        return self.path / f"report-comparison-{number}.html"

    @property
    def comparison_reports(self) -> list[Path]:
        return list(self.path.glob("report-comparison-*.html"))

    @property
    def scratch(self) -> Path:
        return self.private.parent / "scratch"

    @property
    def plain_tables(self) -> Path:
        return self.private.parent / "tables"

    @property
    def vocabulary(self) -> Path:
        """What has been read of the vocabulary. It can be removed at any time between runs."""
        return self.private.parent / "vocabulary"

    @property
    def cohorts(self) -> Path:
        return self.path / "cohorts"

    def make(self, *inner: Path) -> None:
        """The folder and those `inner` ones, for their owner alone."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            for folder in (self.path, *inner):
                try:
                    make_private(folder)
                except FileExistsError:
                    if not folder.is_dir():
                        raise
                    self.protect() if folder == self.path else restrict(folder)
        except OSError as error:
            raise InputError(f"--out {self.path} cannot be a folder: {error.strerror}.") from None

    def protect(self) -> None:
        """Closes what an earlier release left open. A folder with other things in it stays open."""
        ours = [self.results, self.report, *self.comparison_reports] * self.results.exists()
        if self.private.exists():
            ours += [self.private.parent, self.private]
        if (self.cohorts / "cohort.csv").exists() and self.private.exists():
            ours.append(self.cohorts / "cohort.csv")
        with suppress(OSError, RuntimeError):
            known = _BESIDE | {path.relative_to(self.path).parts[0] for path in ours}
            is_common = self.path.stat().st_mode & stat.S_ISVTX
            holds_only_ours = {path.name for path in self.path.iterdir()} <= known
            if holds_only_ours and not is_common and self.path.resolve() != Path.home().resolve():
                ours.append(self.path)
        for path in filter(Path.exists, ours):
            with suppress(OSError):  # It is another account's, or on a disk without permissions.
                restrict(path)
