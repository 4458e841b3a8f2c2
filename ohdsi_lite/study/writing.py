"""Writing a study as a commented study file, with its long parts in files beside it."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel

from ohdsi_lite.study.model import Study
from ohdsi_lite.study.schema import described

STUDY_FILE = "study.toml"
_WIDTH = 100
_LONGEST_LIST = 40
_NAMED_TABLES = ("cohorts", "analyses", "incidence")
# The cohorts come last, since there may be hundreds.
_ORDER = ("questions", "analyses", "incidence", "controls", "calibration", "diagnostics", "cohorts")


def study_files(raw: dict[str, Any], study: Study, remarks: Sequence[str]) -> dict[str, str]:
    """The text of each file, by its path. `study` is what `raw` gives, and `remarks` head it."""
    writer = _Writer()
    lines = [line for remark in remarks for line in (*_comment(remark), "#")][:-1]
    lines += ["", *writer.entries({key: raw[key] for key in raw if key not in _ORDER}, study)]
    for key in filter(raw.__contains__, _ORDER):
        lines += ["", *_comment(_description(study, key))]
        parsed = getattr(study, key)
        if key in _NAMED_TABLES:
            tables = [(f"[{key}.{_key(n)}]", n, raw[key][n], parsed[n]) for n in raw[key]]
        elif key == "questions":
            pairs = enumerate(zip(raw[key], parsed, strict=True), 1)
            tables = [(f"[[{key}]]", f"question_{n}", *pair) for n, pair in pairs]
        else:
            tables = [(f"[{key}]", key, raw[key], parsed)]
        for heading, name, table, model in tables:
            lines += [heading, *writer.entries(writer.with_files(name, table), model), ""]
        lines.pop()
    return {STUDY_FILE: "\n".join(lines) + "\n"} | writer.files


class _Writer:
    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self._explained: set[tuple[type, str]] = set()

    def with_files(self, name: str, table: dict[str, Any]) -> dict[str, Any]:
        table = dict(table)
        if "atlas" in table:
            text = json.dumps(table["atlas"], indent=2, ensure_ascii=False)
            table["atlas"] = self._file(f"cohorts/{name}.json", text)
        if len(ids := table.get("exclude_covariates", ())) > _LONGEST_LIST:
            text = "\n".join(map(str, ["concept_id", *ids]))
            table["exclude_covariates"] = self._file(f"concepts/excluded_in_{name}.csv", text)
        return table

    def _file(self, path: str, text: str) -> str:
        self.files[path] = f"{text}\n"
        return path

    def entries(self, table: dict[str, Any], model: BaseModel) -> Iterator[str]:
        """A setting is explained where it first occurs."""
        for key, value in table.items():
            if (type(model), key) not in self._explained:
                self._explained.add((type(model), key))
                yield from _comment(_description(model, key))
            yield from _entry(_key(key), value)


def _description(model: BaseModel, key: str) -> str:
    return str(described(type(model), key).get("description", ""))


def _comment(text: str) -> list[str]:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.wrap(printable, _WIDTH, initial_indent="# ", subsequent_indent="# ")


def _entry(key: str, value: Any) -> Iterator[str]:
    """A table in braces must stay on one line, so a long one is written key by key."""
    line = f"{key} = {_value(value)}"
    if len(line) <= _WIDTH or not isinstance(value, dict | list):
        yield line
    elif isinstance(value, dict):
        for inner, each in value.items():
            yield from _entry(f"{key}.{_key(inner)}", each)
    else:
        rows = ["   "]
        for item in value:
            text = f" {_value(item)},"
            if rows[-1].strip() and (isinstance(item, dict) or len(rows[-1] + text) > _WIDTH):
                rows.append("   ")
            rows[-1] += text
        yield from (f"{key} = [", *rows, "]")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _value(name)


def _value(value: Any) -> str:
    match value:
        case dict():
            inner = ", ".join(f"{_key(key)} = {_value(each)}" for key, each in value.items())
            return f"{{ {inner} }}" if inner else "{}"
        case list() | tuple():
            return f"[{', '.join(map(_value, value))}]"
        case float():
            return repr(value)
    # JSON's text, whole numbers and flags are TOML's too, but for one letter.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
