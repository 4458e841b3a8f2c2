"""A population's table, whose headers match another's whatever their case and punctuation."""

import re
from collections.abc import Sequence

import pandas as pd

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.table import header_key
from ohdsi_lite.prediction.people import People, Source
from ohdsi_lite.prediction.transport.stats.sample import holds_concepts

# A header that only ends in these letters, such as opioid, is no id.
_ID = re.compile(r"(?i:(^|[\W_])id$|^id[\W_])|[a-z]I[dD]$")
_ID_KEYS = re.compile(
    r"(person|patient|pat|subject|subj|usubj|participant|record|row|rand|study|p|u|uu)id"
    r"|seqn|mrn|index|row|rownames|rownumber|unnamed\d+"
)


class Table(People):
    def __init__(
        self, role: str, source: Source, required: Sequence[str], optional: Sequence[str] = ()
    ) -> None:
        self._role = f"The {role}"
        try:
            super().__init__(source, required, optional)
        except InputError as error:
            raise InputError(map(self._named, error.faults)) from None
        self.categorical: set[str] = set()
        if isinstance(source, pd.DataFrame):
            self.name = self._role
            self.categorical = {header_key(str(c)) for c in source.select_dtypes("category")}
        self.headers: dict[str, str] = {}  # by key
        self._repeated = set()
        for header in self.other_headers:
            if header_key(header) in self.headers:
                self._repeated.add(header_key(header))
            self.headers[header_key(header)] = header

    @property
    def all_faults(self) -> list[str]:
        return list(map(self._named, self.faults))

    def header(self, *names: str) -> str | None:
        """The table's own spelling of the first of these that it has."""
        key = next((key for key in map(header_key, names) if key in self.headers), None)
        if key in self._repeated:
            raise InputError(f"{self.name} has two columns for {names[0]}. Remove or rename one.")
        return None if key is None else self.headers[key]

    def _named(self, fault: str) -> str:
        return re.sub("^The table", self._role, fault)


def is_id(header: str) -> bool:
    found = _ID.search(header) or _ID_KEYS.fullmatch(header_key(header))
    return bool(found) and not holds_concepts(header)
