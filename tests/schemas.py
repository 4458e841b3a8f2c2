"""Checking a file as an editor does."""

import json
from functools import cache

from jsonschema import Draft7Validator

from ohdsi_lite.study.schema import file_schema


@cache
def _validator(kind):
    return Draft7Validator(file_schema(kind))


def complaints(kind, document):
    as_json = json.loads(json.dumps(document, default=str))  # TOML's dates become text
    return [f"{e.json_path}: {e.message}" for e in _validator(kind).iter_errors(as_json)]


def settings_in(schema):
    """Each key that a file may hold, with its own schema."""
    for key, inner in schema.get("properties", {}).items():
        yield key, inner
        yield from settings_in(inner)
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from settings_in(inner)
