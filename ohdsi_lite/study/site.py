"""A site is where a study is asked. Its file stays put."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ByteSize, Field, TypeAdapter

from ohdsi_lite.core import UNNAMED_SITE
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import BACKSLASH_ADVICE, has_escape, read_toml
from ohdsi_lite.io.settings import Name, Settings, validated

MAX_THREADS = 256
MAX_MIN_CELL_COUNT = 1_000
MAX_PATH = 4_000


def _as_typed(text: str) -> str:
    if has_escape(text):
        raise ValueError(BACKSLASH_ADVICE)
    return text


Text = Annotated[str, Field(min_length=1, max_length=MAX_PATH), AfterValidator(_as_typed)]


def bytes_in(size: str) -> int:
    if not re.fullmatch(r"\s*\d{1,9}(\.\d+)?\s*[KMGT](i?B)?\s*", size, re.IGNORECASE | re.ASCII):
        raise ValueError(f'write the size with its unit, such as "8GB" or "1.5GB", not {size!r}')
    return int(TypeAdapter(ByteSize).validate_python(size.strip()))


def _is_size(text: str) -> str:
    bytes_in(text)
    return text


def scheduler_address(text: str) -> str:
    host = r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}|\[[0-9A-Fa-f:.]{2,45}\]"
    found = re.fullmatch(rf"(tcp://|tls://)?({host}):([0-9]{{1,5}})", text.strip())
    if not found or not 0 < int(found[3]) < 2**16:
        # The text is not repeated, since a database's URL given by mistake may hold a password.
        raise ValueError('give a Dask scheduler\'s host and port, such as "tcp://10.0.0.5:8786"')
    return found[0]


class SiteFile(Settings):
    name: Name = UNNAMED_SITE
    cdm: Text | None = None
    vocabulary: Text | None = None
    cdm_schema: Text | None = None
    vocabulary_schema: Text | None = None
    scratch_schema: Text | None = None
    threads: Annotated[int, Field(ge=1, le=MAX_THREADS)] | None = None
    memory_limit: Annotated[Text, AfterValidator(_is_size)] | None = None
    cluster: Annotated[Text, AfterValidator(scheduler_address)] | None = None
    min_cell_count: Annotated[int, Field(ge=1, le=MAX_MIN_CELL_COUNT)] | None = None
    secret_file: Text | None = None
    exact_profiles: bool = False


def read_site(path: Path) -> SiteFile:
    faults: list[str] = []
    site = validated(SiteFile, read_toml(path), "", faults)
    if site is None:
        raise InputError(f"{path}: {fault}" for fault in faults)
    return site
