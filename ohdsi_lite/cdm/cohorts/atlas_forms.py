"""Puts an ATLAS definition back in ATLAS's own form after R or WebAPI has written it.

R boxes a value in a list, unboxes a list of one, and writes "no value" as {} or []. Only the
compiler knows which keys take lists, so it is asked.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from duckcdm import circe

from ohdsi_lite.cdm.cohorts.atlas_expression import Json
from ohdsi_lite.errors import InputError

_Reader = Callable[[Any], Any]
# An empty object under these stands for their defaults. Under any other key it is no value.
_MAY_BE_EMPTY = (
    "CensorWindow",
    "ObservationWindow",
    "CollapseSettings",
    "UserDefinedPeriod",
    "expression",
)
_WANTED = {"list": "a list", "object": "an object", "choice": "an object with one key"}


def in_plain_form(expression: Json) -> Json:
    """Without nulls. A value that the compiler could not read is a fault at its key."""
    faults: list[str] = []
    plain: Json = _plain(expression, circe.CohortExpression.parse, "", faults)
    if faults:
        raise InputError(faults)
    return plain


def _plain(value: Any, read: _Reader, path: str, faults: list[str]) -> Any:
    shape = _shape(read)
    if shape == "list" and isinstance(value, list | dict):
        items = enumerate(value if isinstance(value, list) else [value], 1)
        return [_plain(each, _item_reader(read), f"{path}[{n}]", faults) for n, each in items]
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None or (shape == "value" and _accepts(read, value)):
        return value
    if shape == "object" and (isinstance(value, dict) or value == []):
        return _object(value or {}, _readers(read), path, faults)
    if shape == "choice" and isinstance(value, dict):
        # Criteria that passed through a data frame have every kind, all but one of them hollow.
        kinds = [kind for kind, body in value.items() if body is not None]
        if len(kinds) > 1:
            kinds = [kind for kind in kinds if not _is_hollow(value[kind])]
        if len(kinds) == 1 and not _accepts(read, {kinds[0]: {}}):
            faults.append(f"{path}: {kinds[0][:80]} is no known kind here. Remove it.")
            return None
        if len(kinds) == 1:
            [kind] = kinds
            return {kind: _plain(value[kind], _body_reader(read, kind), f"{path}.{kind}", faults)}
    wanted = f"must be {_WANTED[shape]}, not" if shape in _WANTED else "cannot be"
    faults.append(f"{path} {wanted} {value!r:.60}. Export the definition from ATLAS again.")
    return None


def _object(given: Json, readers: dict[str, _Reader], path: str, faults: list[str]) -> Json:
    plain = {}
    for key, value in given.items():
        if value is None:
            continue
        if key not in readers:
            plain[key] = value  # Vetting judges it.
            continue
        shape = _shape(readers[key])
        # Under these, {"Death": {}} is a whole criterion.
        absent = _is_hollow(value) if shape == "object" else value in ({}, [])
        absent |= shape == "value" and value == [None]
        if not absent or key in _MAY_BE_EMPTY or (shape == "list" and value == []):
            plain[key] = _plain(value, readers[key], f"{path}.{key}".lstrip("."), faults)
    return plain


def _is_hollow(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_hollow, value.values()))
    return value is None or value == []


@cache
def _shape(read: _Reader) -> Literal["list", "object", "choice", "value"]:
    if _accepts(read, []):
        return "list"
    if _accepts(read, {}):
        return "object"
    is_choice = any(_accepts(read, {kind: {}}) for kind in ("Death", "DateOffset"))
    return "choice" if is_choice else "value"


def _accepts(read: _Reader, value: Any) -> bool:
    try:
        read(value)
    except circe.CirceError:
        return False
    return True


@cache
def _readers(read: _Reader) -> dict[str, _Reader]:
    return {key: inner for key, _, inner, _ in read({})._all_fields()}


@cache
def _item_reader(read: _Reader) -> _Reader:
    return lambda item: read([item])[0]


@cache
def _body_reader(read: _Reader, kind: str) -> _Reader:
    return lambda body: read({kind: body})
