"""What an unblinded study has shown, so that a later version neither hides nor quietly moves it."""

from contextlib import suppress
from pathlib import Path

import pandas as pd

from ohdsi_lite.errors import InputError
from ohdsi_lite.report.formats import RatioInterval, counted, p_value
from ohdsi_lite.results.schema import SHOWN
from ohdsi_lite.results.store import open_results
from ohdsi_lite.store.private import PrivateStore, RunRecord
from ohdsi_lite.store.tables import Tables

_KEYS = ["analysis", "question_id"]


class FirstShown:
    """The figures of each question as it was unblinded, under one run's protocol and data."""

    def __init__(self, folder: Path, store: PrivateStore, run: RunRecord) -> None:
        self._store, self._run = store, run
        # Results that the store has no record of, as an earlier version left them.
        with suppress(InputError), open_results(folder) as results:
            study = results["study"].iloc[0]
            self._record(study.protocol_hash, study.fingerprint, results["estimate"])
        self._rows = store.first_shown(run.protocol_hash, run.fingerprint)
        self.questions = _keys(self._rows)

    def compare(self, tables: Tables) -> tuple[Tables, list[str]]:
        """The `recomputed` table for new results, and a notice if it has rows."""
        if "estimate" not in tables:
            return {}, []
        estimates = tables["estimate"].reindex(columns=[*_KEYS, "exposure_id", "verdict", *SHOWN])
        self._record(self._run.protocol_hash, self._run.fingerprint, estimates)
        now = {(row.analysis, row.question_id): row for row in estimates.itertuples()}
        changed = [
            row._asdict() | {"exposure_id": new.exposure_id}
            for row in self._rows[[*_KEYS, *SHOWN]].itertuples(index=False)
            if (new := now.get((row.analysis, row.question_id))) and _printed(new) != _printed(row)
        ]
        if not changed:
            return {}, []
        notice = (
            f"This version recomputed the study, and {counted(len(changed), 'estimate')} changed "
            "from what was first unblinded. The earlier figures stand beside each answer."
        )
        return {"recomputed": pd.DataFrame(changed)}, [notice]

    def _record(self, protocol_hash: str, fingerprint: str, estimates: pd.DataFrame) -> None:
        known = _keys(self._store.first_shown(protocol_hash, fingerprint))
        shown = estimates[estimates.verdict.notna() & estimates.ci_95_lb.notna()]
        new = shown[~pd.MultiIndex.from_frame(shown[_KEYS]).isin(known)]
        self._store.record_shown(
            new[[*_KEYS, *SHOWN]].assign(protocol_hash=protocol_hash, fingerprint=fingerprint)
        )


def _keys(rows: pd.DataFrame) -> set[tuple[str, str]]:
    return set(zip(rows.analysis, rows.question_id, strict=True))


def _printed(row: object) -> list[str]:
    """A change in digits that nobody was shown is none."""
    both = RatioInterval.of(row), RatioInterval.of(row, "cal_")
    return [text for each in both for text in (each.text, p_value(each.p))]
