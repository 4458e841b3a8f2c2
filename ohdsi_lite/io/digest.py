"""Digests of content, for cache keys, identities and seeds."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel


def digest(*parts: Any) -> str:
    """The same for equal content on every run and machine."""
    text = json.dumps(parts, default=_content, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def short_digest(*parts: Any) -> str:
    return digest(*parts)[:12]


def seed_from(*parts: Any) -> int:
    return int(digest(*parts)[:15], 16)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_digest(paths: Iterable[Path]) -> str:
    """Follows the files' content, taken in the order of their paths."""
    return digest([file_digest(path) for path in sorted(paths)])


def _content(value: Any) -> Any:
    if key := getattr(value, "cache_key", None):  # It knows what of it matters.
        return key
    if isinstance(value, BaseModel):
        return [type(value).__name__, value.model_dump(mode="json")]
    if isinstance(value, np.ndarray):
        data = hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
        return [value.dtype.str, value.shape, data]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, date):
        return value.isoformat()
    raise TypeError(f"cannot digest a {type(value).__name__}")
