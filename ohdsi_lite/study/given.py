"""A study as a caller gives it: the name of its file, or a dict of the same shape."""

import json
import os
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel

from ohdsi_lite.study.reading import Draft, parse_study, read_study

GivenStudy: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]


def draft_of(study: GivenStudy, edit: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> Draft:
    """Paths in a dict are relative to the working folder."""
    if not isinstance(study, Mapping):
        return read_study(Path(study), edit)
    try:
        copy = json.loads(json.dumps(study, default=_as_in_a_file))
    except (TypeError, ValueError) as error:
        return Draft([f"The study cannot be read: {error}. Use numbers, text, lists and dicts."])
    return parse_study(edit(copy), Path())


def _as_in_a_file(value: Any) -> Any:
    """What a notebook is likely to hold, such as a column of concept ids."""
    match value:
        case Mapping():
            return dict(value)
        case os.PathLike():
            return os.fspath(value)
        case date():
            return f"{value:%Y-%m-%d}"
        case BaseModel():
            return value.model_dump(mode="json", exclude_none=True)
        case _ if hasattr(value, "tolist"):
            return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
