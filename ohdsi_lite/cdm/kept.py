"""What has been read of a vocabulary: no concept is looked up twice, in one run or in the next."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ohdsi_lite.core import Integers
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import short_digest
from ohdsi_lite.io.writing import make_private, written_whole

_ASKED = b"asked"


class _Answers(NamedTuple):
    rows: pa.Table
    # Sorted. A concept that is here and has no row is known to have none.
    asked: Integers


def distinct_ids(concept_ids: Iterable[int]) -> Integers:
    if hasattr(concept_ids, "__array__"):
        return np.unique(np.asarray(concept_ids, np.int64))
    return np.unique(np.fromiter(concept_ids, np.int64))


class KeptVocabulary:
    """Answers by the text of their question. Whatever is missing is read from the vocabulary."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._answers: dict[str, _Answers] = {}
        self._unsaved: set[str] = set()

    def store_in(self, parent: Path, state: str | None) -> Path | None:
        """Gives the folder for a vocabulary in this state, and removes those of any other."""
        for other in parent.glob("*"):
            if other.name != state:
                shutil.rmtree(other, ignore_errors=True)
        if state:
            self._folder = parent / state
            for folder in (parent, self._folder):
                with suppress(FileExistsError):
                    make_private(folder)
        return self._folder

    def whole(self, question: str, read: Callable[[], pa.Table]) -> pa.Table:
        known = self._recall(question) or self._note(question, read(), distinct_ids(()))
        return known.rows

    def about(self, question: str, ids: Integers, read: Callable[[Integers], pa.Table]) -> pa.Table:
        """The rows whose first column is one of `ids`, in its order."""
        known = self._recall(question) or self._note(question, read(ids), ids)
        if (new := np.setdiff1d(ids, known.asked, assume_unique=True)).size:
            rows = pa.concat_tables([known.rows, read(new)]).sort_by(known.rows.column_names[0])
            known = self._note(question, rows, np.union1d(known.asked, new))
        return known.rows.filter(np.isin(known.rows.column(0).to_numpy(), ids))

    def save(self) -> None:
        """Call it only once the vocabulary is known not to have moved."""
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        while self._folder and self._unsaved:
            rows, asked = self._answers[question := self._unsaved.pop()]
            schema = rows.schema.with_metadata({_ASKED: asked.astype("<i8").tobytes()})
            with (
                suppress(InputError),  # It costs only another reading.
                written_whole(self._folder / short_digest(question)) as aside,
                pa.ipc.new_file(str(aside), schema, options=options) as writer,
            ):
                writer.write_table(rows)

    def _note(self, question: str, rows: pa.Table, asked: Integers) -> _Answers:
        self._unsaved.add(question)
        self._answers[question] = _Answers(rows, asked)
        return self._answers[question]

    def _recall(self, question: str) -> _Answers | None:
        if self._folder and question not in self._answers:
            with suppress(OSError, pa.ArrowException):
                saved = (self._folder / short_digest(question)).read_bytes()
                rows = pa.ipc.open_file(saved).read_all()
                asked = np.frombuffer(rows.schema.metadata[_ASKED], "<i8")
                self._answers[question] = _Answers(rows.replace_schema_metadata(), asked)
        return self._answers.get(question)
