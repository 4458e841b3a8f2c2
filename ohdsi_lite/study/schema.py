"""JSON Schemas of the files that users write, made from the models that read them.

They serve editors: `check` has the last word, as only it knows the rules between settings.
"""

import ast
import inspect
import tomllib
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from ohdsi_lite.cdm.cohorts.definitions import CONCEPT_KEYS, CohortDefinition
from ohdsi_lite.cdm.cohorts.steps import SubsetStep
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.controls.settings import ControlExposure, ControlSettings
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.incidence.settings import IncidenceSettings
from ohdsi_lite.prediction.develop.fit import ModelPlan
from ohdsi_lite.prediction.model import Coding, RiskModel
from ohdsi_lite.prediction.on_cdm.settings import PredictionSettings
from ohdsi_lite.study.model import Benchmark, Study
from ohdsi_lite.study.questions import QuestionSettings
from ohdsi_lite.study.site import SiteFile

Schema = dict[str, Any]

FILES: Mapping[str, type[BaseModel]] = {
    "study": Study,
    "site": SiteFile,
    "plan": ModelPlan,
    "model": RiskModel,
}
# What a file may hold besides the model's type: a file's name, or a short form. It is expanded
# before the model sees it. A path leads from the model's properties to the place.
_ALSO: list[tuple[type[BaseModel], str, str]] = [
    *((CohortDefinition, key, "string") for key in (*CONCEPT_KEYS, "atlas", "sql")),
    (SubsetStep, "sex", "string"),
    (ControlSettings, "negative_outcomes", "string"),
    (ControlSettings, "negative_exposures", "string"),
    (ControlSettings, "negative_exposures/items", "integer"),
    *((ControlExposure, key, "integer") for key in ControlExposure.model_fields),
    *(
        (QuestionSettings, key, "string")
        for key in ("negative_outcomes", "exclude_covariates", "include_covariates")
    ),
    *((CovariateSettings, key, "string") for key in ("exclude", "only")),
    (Benchmark, "reference_set", "string"),
    (Benchmark, "own_methods/additionalProperties", "string"),
    (IncidenceSettings, "outcomes/items", "string"),
    (IncidenceSettings, "subgroups/items", "string"),
    (IncidenceSettings, "age_breaks/items", "integer"),
    (PredictionSettings, "model", "string"),
    (Coding, "levels/items", "number"),
    (Coding, "levels/items", "boolean"),
]


def file_schema(kind: str) -> Schema:
    """In draft 7 and without references, which is what every editor reads."""
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": f"ohdsi-lite {kind}"}
    return head | schema_of(FILES[kind])


def schema_of(model: type[BaseModel]) -> Schema:
    return _AsWritten().generate(model.__pydantic_core_schema__)


class _AsWritten(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> Schema:
        return self._in_place(super().generate_inner(schema))

    def _in_place(self, schema: Schema) -> Schema:
        if "$ref" not in schema:
            return schema
        own = {key: value for key, value in schema.items() if key != "$ref"}
        return self.resolve_ref_schema({"$ref": schema["$ref"]}) | own

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> Schema:
        """TOML has no null."""
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> Schema:
        """An editor fills a default in, so only a plain one is of use."""
        default, inner = schema.get("default"), self.generate_inner(schema["schema"])
        plain = isinstance(default, str | int | float | list) and default != []
        return inner | {"default": default} if plain else inner

    def tagged_union_schema(self, schema: Any) -> Schema:
        variants = [self.generate_inner(each) for each in schema["choices"].values()]
        return _chosen_by(schema["discriminator"], variants, otherwise={})

    def model_schema(self, schema: Any) -> Schema:
        model = schema["cls"]
        if model is AnalysisSettings:
            return _any_analysis()
        found = super().model_schema(schema)
        for pydantic_s_own in ("title", "description"):
            found.pop(pydantic_s_own, None)
        for key, setting in found["properties"].items():
            setting.update(described(model, key))
        for owner, path, also in _ALSO:
            if issubclass(model, owner):
                _also_allow(found["properties"], path, also)
        if model is QuestionSettings:
            names = {"type": "array", "items": {"type": "string"}, "minItems": 2}
            found["properties"]["exposures"] = names | described(model, "exposures")
            found["required"].remove("target")
            found["anyOf"] = [{"required": [key]} for key in ("target", "exposures")]
        if model is Benchmark:
            del found["required"]  # --reference may give the set
        return found


@cache
def _descriptions() -> dict[str, dict[str, str]]:
    return tomllib.loads(Path(__file__).with_name("descriptions.toml").read_text("utf-8"))


@cache
def _field_docs(model: type) -> dict[str, str]:
    """The strings beneath its fields. Pydantic could read them, but would at every import."""
    [definition] = ast.parse(inspect.getsource(model)).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(below.value).split())
        for field, below in pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def described(model: type[BaseModel], key: str) -> Schema:
    for owner in model.__mro__[: model.__mro__.index(BaseModel)]:
        if text := _descriptions().get(owner.__name__, {}).get(key) or _field_docs(owner).get(key):
            return {"description": text}
    return {}


def _also_allow(place: Schema, path: str, also: str) -> None:
    for step in path.split("/"):
        place = place[step]
    known = place["type"]
    place["type"] = [*([known] if isinstance(known, str) else known), also]


def _any_analysis() -> Schema:
    same_as = {"type": "string"} | described(AnalysisSettings, "same_as")
    designs = [schema_of(design.settings) for design in DESIGNS.values()]
    for design in designs:
        design["properties"]["same_as"] = same_as
    either = [{"required": ["design"]}, {"required": ["same_as"]}]
    return _chosen_by("design", designs, otherwise={"anyOf": either})


def _chosen_by(tag: str, variants: list[Schema], otherwise: Schema) -> Schema:
    """Any variant's keys, since the tag may be inherited; where it is given, only its own.

    Taplo names no key in the fault of a `oneOf`, and completes none beside an `allOf`.
    """
    unique = list({repr(variant): variant for variant in variants}.values())
    narrowed = otherwise
    for variant in unique:
        tagged = {tag: {"enum": _choices(variant["properties"][tag])}}
        condition = {"properties": tagged, "required": [tag]}
        narrowed = {"if": condition, "then": _keys_of(variant), "else": narrowed}
    return _union(unique) | narrowed


def _choices(tag: Schema) -> list[str]:
    return tag.get("enum") or [tag["const"]]


def _keys_of(table: Schema) -> Schema:
    if "properties" not in table:
        return {}
    keys = {key: _keys_of(inner) for key, inner in table["properties"].items()}
    return {"properties": keys, "additionalProperties": False}


def _union(variants: list[Schema]) -> Schema:
    """All that the variants agree on, with the keys, choices and words of each."""
    first = variants[0]
    if len(variants) == 1:
        return first
    union = {k: v for k, v in first.items() if all(other.get(k) == v for other in variants)}
    union.pop("required", None)
    if "properties" in first:
        tables = [variant["properties"] for variant in variants]
        keys = dict.fromkeys(key for table in tables for key in table)
        union["properties"] = {k: _union([t[k] for t in tables if k in t]) for k in keys}
    if "const" in first or "enum" in first:
        union["enum"] = list(dict.fromkeys(c for variant in variants for c in _choices(variant)))
    if words := dict.fromkeys(v["description"] for v in variants if "description" in v):
        union["description"] = " ".join(words)
    return union
