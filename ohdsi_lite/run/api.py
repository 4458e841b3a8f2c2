"""Checking, running, unblinding and pooling a study, from Python."""

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from ohdsi_lite.io.progress import Progress, watching
from ohdsi_lite.report.blocks import Block, Heading, Shown
from ohdsi_lite.run import pipeline as study_run
from ohdsi_lite.run.plain_words import check_in_words, closing_words, sections
from ohdsi_lite.run.study_results import StudyResults
from ohdsi_lite.study.reading import GivenStudy

Location: TypeAlias = str | PathLike[str]


class CheckedStudy(Shown):
    """A study without faults, which shows itself in plain words."""

    def __init__(self, words: dict[str, Any]) -> None:
        self._words = words
        self.protocol_hash: str = words["protocol_hash"]
        self.warnings: list[str] = words["warnings"]
        self.cohorts = pd.DataFrame(words["cohorts"], columns=["name", "description", "persons"])

    def _blocks(self) -> Iterator[Block]:
        yield Heading(self._words["title"])
        yield closing_words(self._words, "Give cdm")
        for heading, lines in sections(self._words).items():
            yield Heading(heading)
            yield from (part for line in lines for part in line.split("\n"))


def check_study(
    study: GivenStudy,
    *,
    cdm: Location | None = None,
    site: Location | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> CheckedStudy:
    """Say what a study file, package or dict does, or raise InputError with all its faults.

    Without `cdm` or `site`, its concepts and cohorts are not checked.
    """
    with watching(progress) as shown:
        return CheckedStudy(check_in_words(study, cdm, site, threads, shown))


def run_study(
    study: GivenStudy,
    *,
    out: Location,
    cdm: Location | None = None,
    site: Location | None = None,
    threads: int | None = None,
    memory_limit: str | None = None,
    progress: Progress | None = None,
) -> StudyResults:
    """Run or resume a study file, package or dict in the folder `out`. Effects stay blinded."""
    with watching(progress) as shown:
        study_run.run_study(
            study,
            out=out,
            cdm=cdm,
            site=site,
            threads=threads,
            memory_limit=memory_limit,
            progress=shown,
        )
    return StudyResults(Path(out))


def unblind(
    out: Location,
    *,
    reason: str,
    override: bool = False,
    threads: int | None = None,
    memory_limit: str | None = None,
    progress: Progress | None = None,
) -> StudyResults:
    """Open the questions that pass their diagnostics, or with `override` all, and record why.

    `out` is what `run_study` gave, or its folder.
    """
    folder = Path(out)
    with watching(progress) as shown:
        study_run.unblind(
            folder,
            reason=reason,
            override=override,
            threads=threads,
            memory_limit=memory_limit,
            progress=shown,
        )
    return StudyResults(folder)


def run_benchmark(
    study: GivenStudy,
    *,
    out: Location,
    cdm: Location | None = None,
    reference: Location | None = None,
    analyses: Sequence[str] = (),
    site: Location | None = None,
    threads: int | None = None,
    memory_limit: str | None = None,
    progress: Progress | None = None,
) -> StudyResults:
    """Score the study's analyses, or only those named, on its reference set or on `reference`."""
    with watching(progress) as shown:
        study_run.run_benchmark(
            study,
            out=out,
            cdm=cdm,
            reference=reference,
            analyses=analyses,
            site=site,
            threads=threads,
            memory_limit=memory_limit,
            progress=shown,
        )
    return StudyResults(Path(out))
