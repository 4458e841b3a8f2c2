"""Looking at what a run has left in its folder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import pandas as pd
import pyarrow as pa

from ohdsi_lite.core import Status
from ohdsi_lite.errors import InputError
from ohdsi_lite.report.labels import labelled
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.derived import of_interest, with_derived
from ohdsi_lite.results.schema import POOLED
from ohdsi_lite.results.store import Results, open_results
from ohdsi_lite.run.view.findings import Finding, Findings
from ohdsi_lite.store import database
from ohdsi_lite.store.database import StoreBusyError, open_store
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.private import PrivateStore
from ohdsi_lite.store.tables import Tables


@dataclass(frozen=True)
class RunState:
    """`state` is running, interrupted or finished."""

    state: str
    steps: pd.DataFrame

    @property
    def warning(self) -> str | None:
        if self.state == "running":
            return "A run is under way; these results may be from the one before."
        if self.state == "interrupted":
            return "The latest run did not finish; these results may be from the one before."
        return None


def read_results(out: str | PathLike[str]) -> pd.DataFrame:
    """Read a folder's table of estimates, as `ohdsi-lite results --json` prints it.

    Args:
        out: The output folder of a study, a benchmark or a network.

    Returns:
        A row for each analysis and question, controls included. Of a network, the pooled rows.

    Example:
        >>> read_results("results").query("true_rr == 1")
    """
    with open_results(Path(out)) as results:
        return leading_estimates(results)


def leading_estimates(results: Results, *, labels: bool = False) -> pd.DataFrame:
    rows = labelled(results)("estimate") if labels else results["estimate"]
    if len(results["pool_member"]):
        rows = rows[rows.site == POOLED].reset_index(drop=True)
    return with_derived(rows, json.loads(results["study"].protocol.iloc[0])["analyses"])


def read_findings(out: str | PathLike[str], *, labels: bool = False) -> Sequence[Finding]:
    """The answer for each estimand of each question, of a study or a network."""
    with open_results(Path(out)) as results:
        rows = labelled(results) if labels else Lookup(results)
        if not len(results["pool_member"]):
            return Findings(rows).findings if len(results["estimate"]) else []
        from ohdsi_lite.network.view import NetworkView  # it loads matplotlib

        return NetworkView(rows).findings


def run_state(out: Path) -> RunState:
    folder = OutputFolder(out)
    if folder.results.is_file() and not folder.private.exists():
        return RunState("finished", pd.DataFrame())
    try:
        with _private(folder) as store:
            run = store.latest_run()
            state = "finished" if run and run.finished else "interrupted"
            return RunState(state, store.step_summary())
    except StoreBusyError:
        return RunState("running", pd.DataFrame())


def outdated_warning(out: Path) -> str | None:
    # Results can be read by someone who may not open the private store.
    with suppress(InputError, PermissionError):
        return run_state(out).warning
    return None


def tally(out: Path) -> Tables:
    """What the results hold, in brief; empty tables before the first run has finished."""
    if not OutputFolder(out).results.is_file():
        return dict.fromkeys(("study", "unblindings", "analyses"), pd.DataFrame())
    with open_results(out) as results:
        rows = leading_estimates(results)
        asked = of_interest(rows)
        kinds = {status.value: asked & (rows.status == status) for status in Status}
        kinds |= {"negative_controls": rows.true_rr == 1, "positive_controls": rows.true_rr > 1}
        return {
            "study": results["study"][["site", "title", "protocol_hash", "fingerprint", "version"]],
            "unblindings": results["unblinding"].drop(columns="protocol_hash"),
            "analyses": pd.DataFrame(kinds).groupby(rows.analysis, sort=False).sum().reset_index(),
        }


def holds_another_study(out: Path, cdm: Path) -> bool:
    if not OutputFolder(out).private.exists():
        return False
    with _private(OutputFolder(out)) as store:
        run = store.latest_run()
    return run is not None and Path(run.source) != cdm.resolve()


def select(where: str, sql: str, *, private: bool, site: Path | None = None) -> pa.Table:
    """A user's query, on a run's folder or else on a CDM."""
    from ohdsi_lite.run.sites import locate  # it loads all that reads a CDM

    place = locate(where, site, None)  # First, so that no message repeats a password.
    folder = OutputFolder(Path(where))
    if private:
        with _private(folder) as store:
            return database.select(store.connection, sql)
    if folder.results.exists() or folder.private.exists():
        with open_results(folder.path) as results:
            return results.select(sql)
    with place.open_briefly() as cdm:
        return cdm.select(sql)


@contextmanager
def _private(folder: OutputFolder) -> Iterator[PrivateStore]:
    if not folder.private.is_file():
        raise InputError(
            f"{folder.path} holds no study. Name the folder that `ohdsi-lite run` wrote with --out."
        )
    with open_store(folder.private, "private", read_only=True) as connection:
        yield PrivateStore(connection)
