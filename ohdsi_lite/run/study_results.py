"""An output folder's results, as DataFrames and figures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.settings import suggest
from ohdsi_lite.report.blocks import Block, Reported
from ohdsi_lite.report.labels import with_names
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results import store
from ohdsi_lite.results.derived import E_VALUES, RATES
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import Results
from ohdsi_lite.run.folder import leading_estimates, outdated_warning, read_findings
from ohdsi_lite.run.view.absolute import absolute_rows
from ohdsi_lite.run.view.findings import answer_record
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.surveillance.view import look_rows, look_scores

if TYPE_CHECKING:
    from ohdsi_lite.report.page import Page

_ASKED = ["analysis", "target", "comparator", "nesting", "outcome", "subgroup"]
_RATIOS = [prefix + name for prefix in ("", "cal_") for name in ("rr", "ci_95_lb", "ci_95_ub", "p")]
_COUNTS = [f"{arm}_{what}" for what in ("subjects", "outcomes") for arm in ("target", "comparator")]
# Pandas shows 20 columns, and hides the middle ones of a wider frame.
_OF_QUESTIONS = [*_ASKED, "status", "overridden", *_RATIOS, *_COUNTS, "reason"]
_OF_CONTROLS = [*_ASKED, "true_rr", "status", "used_for_calibration", *_RATIOS, "reason"]


class StudyResults(Reported):
    """The results of a study, a benchmark or a network, read from its folder when asked for.

    It stands for that folder wherever a path is taken, as by `unblind` and `export_bundle`.

    Attributes:
        answers, estimates, controls, diagnostics: DataFrames; `table` and `query` give the rest.
        incidence, table_one: DataFrames of the rates, and of Table 1.
        absolute_effects, rates: DataFrames by horizon, and of person-years, rates and E-values.
        looks, look_scores: DataFrames of a surveillance, and of how its controls did.
        figures: The report's matplotlib figures, by name.
        folder, report: The paths of the output folder and of its report.

    Example:
        >>> results = open_results("results")
        >>> results.diagnostics.query("status != 'pass'")
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.report = OutputFolder(self.folder).report
        with store.open_results(self.folder) as results:
            self._subject = _subject(results)

    def __fspath__(self) -> str:
        with self._opened():
            return str(self.folder)

    @property
    def answers(self) -> pd.DataFrame:
        """A row for each estimand of each question, with its q-value and inconclusive checks."""
        return pd.DataFrame(map(answer_record, read_findings(self)))

    @property
    def estimates(self) -> pd.DataFrame:
        """A row for each analysis of each question. The figures of a blinded one are missing."""
        with self._opened() as results:
            rows = leading_estimates(results)
        return _chosen(rows, rows.verdict.notna(), _OF_QUESTIONS)

    @property
    def absolute_effects(self) -> pd.DataFrame:
        """A row for each horizon and measure of each opened question. A risk is from 0 to 1."""
        with self._opened() as results:
            return absolute_rows(leading_estimates(results), results["absolute_effect"])

    @property
    def rates(self) -> pd.DataFrame:
        """For each row of `estimates`: person-years, events in 1,000 of them, and E-values."""
        with self._opened() as results:
            rows = leading_estimates(results)
        return rows.loc[rows.verdict.notna(), [*_ASKED, *RATES, *E_VALUES]].reset_index(drop=True)

    @property
    def controls(self) -> pd.DataFrame:
        """The same for each control, with its true ratio. Controls are never blinded."""
        with self._opened() as results:
            rows = leading_estimates(results)
        return _chosen(rows, rows.verdict.isna(), _OF_CONTROLS)

    @property
    def diagnostics(self) -> pd.DataFrame:
        """A row for each check of each analysis of each question, at each site."""
        with self._opened() as results:
            rows, checks = results["estimate"], results["diagnostic"]
        keys = ["site", "analysis", "exposure_id"]
        asked = rows.loc[rows.verdict.notna(), ["site", *_ASKED, "exposure_id", "question_id"]]
        checks = checks[checks.question_id.isna() | checks.question_id.isin(asked.question_id)]
        both = asked.merge(checks, on=keys, suffixes=("", "_checked"))
        applies = both.question_id_checked.isna() | (both.question_id_checked == both.question_id)
        columns = ["site", *_ASKED, "name", "value", "threshold", "status", "detail"]
        return _chosen(both, applies, columns)

    @property
    def incidence(self) -> pd.DataFrame:
        """A row for each rate and stratum, at each site. A blinded rate's figures are missing."""
        from ohdsi_lite.incidence.view import incidence_rows

        with self._opened() as results:
            return incidence_rows(Lookup(results))

    @property
    def looks(self) -> pd.DataFrame:
        """A row for each look at each question and control. An untested one has no figures."""
        with self._opened() as results:
            return look_rows(Lookup(results))

    @property
    def look_scores(self) -> pd.DataFrame:
        """The share of controls that have signalled, and the look by which half of them had."""
        return look_scores(self.looks)

    @property
    def table_one(self) -> pd.DataFrame:
        """A row for each characteristic of each analysis and comparison. Shares are from 0 to 1."""
        with self._opened() as results:
            rows, lines = results["estimate"], results["table_one"]
        keys = ["site", "analysis", "exposure_id"]
        arms = rows[[*keys, "target", "comparator", "nesting"]].drop_duplicates(keys)
        figures = lines.filter(regex="^(target|comparator|sdm)(_people)?_(before|after)$")
        named = ["heading", "characteristic", "covariate_id", *figures]
        return arms.merge(lines[[*keys, *named]], on=keys).drop(columns="exposure_id")

    def table(self, name: str) -> pd.DataFrame:
        """A whole table of the results, such as "calibration" or "covariate_balance".

        The names of the cohorts follow any ids of comparisons and questions that it has.
        """
        if name not in metadata.tables:
            raise InputError(f"There is no table {name!r}. {suggest(name, metadata.tables)}")
        with self._opened() as results:
            return with_names(results[name], results["estimate"])

    def query(self, sql: str) -> pd.DataFrame:
        """The rows of one SELECT on the results' tables."""
        with self._opened() as results:
            return results.select(sql).to_pandas()

    def _page(self) -> "Page":
        from ohdsi_lite.run.folder_page import folder_page

        return folder_page(Path(self))

    def _blocks(self) -> list[Block]:
        from ohdsi_lite.run.view.summary import study_blocks

        try:
            with self._opened() as results:
                return list(study_blocks(results, outdated_warning(self.folder)))
        except InputError as error:
            return list(error.faults)

    @contextmanager
    def _opened(self) -> Iterator[Results]:
        """Never another study's numbers under this one's name."""
        with store.open_results(self.folder) as results:
            if _subject(results) != self._subject:
                raise InputError(
                    f"{self.folder} has since been run with another protocol or other data. Open "
                    "it again with open_results, and give each study a folder of its own."
                )
            yield results


def open_results(out: str | PathLike[str]) -> StudyResults:
    """Open what an earlier run, benchmark or `combine` left. Warns if a later run is unfinished.

    Args:
        out: The output folder.

    Returns:
        Its results, as `run_study` gave them.

    Example:
        >>> open_results("results").estimates
    """
    results = StudyResults(Path(out))
    if outdated := outdated_warning(results.folder):
        warnings.warn(outdated, stacklevel=2)
    return results


def _chosen(rows: pd.DataFrame, which: pd.Series, columns: list[str]) -> pd.DataFrame:
    """Only a study with subgroups has that column."""
    kept = [name for name in columns if name != "subgroup" or rows.subgroup.notna().any()]
    return rows.loc[which, kept].reset_index(drop=True)


def _subject(results: Results) -> list[list[str]]:
    return results["study"][["protocol_hash", "fingerprint"]].to_numpy().tolist()
