"""The pages on the files that users write, from the models that read them."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from docs.generate.text import fenced, names, prose, sentence, table
from ohdsi_lite.cdm.cohorts.definitions import Query, SetItem
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings, DiagnosticThresholds
from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.io.settings import MAX_DAYS
from ohdsi_lite.prediction.develop.fit import ModelPlan
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.study.model import OwnEstimate, ReferencePair, Study
from ohdsi_lite.study.schema import Schema, described, schema_of
from ohdsi_lite.study.site import SiteFile

Model = type[BaseModel]

# Tables that have a section of their own, wherever else they may stand.
_LINKED = {
    AnalysisSettings: "analyses.md",
    CovariateSettings: "analyses.md#covariates",
    DiagnosticThresholds: "study-file.md#diagnostics",
    RiskModel: "model-files.md#a-finished-model",
}
# Users name a file for these; only a package spells them out.
_READ_FROM_FILES = (SetItem, Query, ReferencePair, OwnEstimate)
_MOST_IN_LINE = 3  # keys of a table that is listed among its parent's
_KINDS = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "array": "a list",
    "object": "a table",
}
_BOUNDS = {
    "minimum": "from",
    "exclusiveMinimum": "above",
    "maximum": "up to",
    "exclusiveMaximum": "below",
}


def study_file() -> Iterator[str]:
    yield "# Study file"
    yield (
        "These are all the keys of a study file. [Write a study](../how-to/write-a-study.md) shows "
        "how they fit together. Paths are relative to the file, and an unknown key is a fault."
    )
    yield from _section(Study, "", "Top level", 2, below=2)


def analyses() -> Iterator[str]:
    yield "# Analyses"
    yield (
        "Each `[analyses.NAME]` table has a `design`, the common settings, and those of its design."
        " [The cohort method](../explanation/cohort-method.md) and "
        "[the other designs](../explanation/other-designs.md) explain the methods."
    )
    yield "## Common settings"
    same_as = ["`same_as`", "text", "", _help(AnalysisSettings, "same_as")]
    rows = _rows(DESIGNS["sccs"].settings, only=AnalysisSettings.model_fields.keys() - {"design"})
    design = ["`design`", f"one of {names(DESIGNS)}", "required", _help(AnalysisSettings, "design")]
    yield _keys([design, same_as, *rows])
    for name, each in DESIGNS.items():
        own = each.settings.model_fields.keys() - AnalysisSettings.model_fields.keys()
        about = table(
            ["In the results", "`target_` / `comparator_` counts"],
            [["People", each.people], ["Events", each.events]],
        )
        yield from _section(each.settings, "", f"`{name}`", 2, only=own, about=about)
    yield from _section(CovariateSettings, "covariates", "`covariates`", 2)
    yield "## The methods benchmark's variants"
    yield "`init --benchmark` writes these analyses."
    template = (data_folder("templates") / "benchmark.toml").read_text("utf-8")
    yield fenced("ini", template[template.index("\n[analyses.") :].strip())


def diagnostics() -> Iterator[str]:
    yield "# Diagnostics"
    yield (
        "These checks decide whether a question may be [unblinded](../explanation/blinding.md). "
        "Their limits are keys of [`[diagnostics]`](study-file.md#diagnostics), or the `max_` "
        "settings of [an analysis](analyses.md)."
    )
    limits = DiagnosticThresholds().model_dump(mode="json", exclude_none=True)
    for name, design in DESIGNS.items():
        defaults = design.settings(design=name).model_dump(mode="json", exclude_none=True)
        yield f"## `{name}`"
        yield table(
            ["Name", "Meaning"],
            (
                [
                    f"`{key}`",
                    f"**{sentence(g.label)}** {prose(g.reading)}<br>*Value: {g.quantity}.*",
                ]
                for key, g in design.gauges.items()
            ),
        )
        yield (
            f"By default a question needs an `mdrr` below {limits['max_mdrr']:g}, an `ease` below "
            f"{limits['max_ease']:g}, and:"
        )
        yield "\n".join(f"- {sentence(need)}" for need in design.checks(defaults, limits))


def site_file() -> Iterator[str]:
    yield "# Site file"
    yield (
        "A site file says where a study runs; give it with `--site`. Options on the command line "
        "override it, paths are relative to it, and a key that does not fit the source is a fault. "
        "[Connect to a database](../how-to/connect-a-database.md) has examples."
    )
    yield _keys(_rows(SiteFile))


def model_files() -> Iterator[str]:
    yield "# Risk model files"
    yield "[Check a risk model](../how-to/risk-models.md) has an example of each kind."
    yield from _section(ModelPlan, "", "A plan for `develop`", 2)
    yield from _section(RiskModel, "", "A finished model", 2)


def _section(
    model: Model,
    path: str,
    title: str,
    level: int,
    *,
    only: Collection[str] | None = None,
    about: str = "",
    below: int = 3,
) -> Iterator[str]:
    yield f"{'#' * level} {title}"
    yield _keys(_rows(model, only=only))
    yield about
    for key, field in model.model_fields.items():
        tables = _tables_in(field.annotation)
        if (only is not None and key not in only) or _in_line(field.annotation):
            continue
        inner = f"{path}.{key}".lstrip(".") + ".NAME" * _holds(field.annotation, dict)
        for each in tables:
            own_page = each is DiagnosticThresholds and model is Study
            if own_page or each not in (*_LINKED, *_READ_FROM_FILES):
                which = f" by {names(_choices(each, 'method'))}" if len(tables) > 1 else ""
                yield from _section(each, inner, f"`{inner}`{which}", below)


def _keys(rows: Iterable[list[str]]) -> str:
    def about(takes: str, default: str) -> str:
        usual = (
            "it is required" if default == "required" else default and f"the default is {default}"
        )
        return f"*Takes {'; '.join(filter(None, [takes, usual]))}.*"

    return table(
        ["Key", "Meaning"],
        ([key, f"{said}<br>{about(takes, default)}"] for key, takes, default, said in rows),
    )


def _rows(model: Model, only: Collection[str] | None = None, lead: str = "") -> Iterator[list[str]]:
    whole = schema_of(model)
    for key, schema in whole["properties"].items():
        if only is not None and key not in only:
            continue
        field = model.model_fields.get(key)
        tables = _tables_in(field.annotation) if field else []
        links = [f" See [its keys]({_LINKED[each]})." for each in tables if each in _LINKED]
        required = key in whole.get("required", ())
        default = "required" if required else _default(field.default) if field else ""
        yield [f"`{lead}{key}`", _takes(schema), default, _help(model, key) + "".join(links)]
        if field and _in_line(field.annotation):
            name = ".NAME" * _holds(field.annotation, dict)
            yield from _rows(tables[0], lead=f"{lead}{key}{name}.")


def _help(model: Model, key: str) -> str:
    """A choice that starts a sentence is shown as code, since it has no capital."""
    text = described(model, key)["description"]
    return prose(re.sub(r"(^|(?<=\. ))([a-z]+)(?=:? )", r"`\2`", text))


def _tables_in(annotation: Any) -> list[Model]:
    if not get_origin(annotation) and isinstance(annotation, type):
        return [annotation] if issubclass(annotation, BaseModel) else []
    return [each for inner in get_args(annotation) for each in _tables_in(inner)]


def _holds(annotation: Any, container: type) -> bool:
    return get_origin(annotation) is container or any(
        _holds(inner, container) for inner in get_args(annotation)
    )


def _in_line(annotation: Any) -> bool:
    """Whether it is one small table, below the top level of a study."""
    tables = _tables_in(annotation)
    top = [each for f in Study.model_fields.values() for each in _tables_in(f.annotation)]
    if len(tables) != 1 or tables[0] in (*top, *_READ_FROM_FILES) or _holds(annotation, list):
        return False
    fields = tables[0].model_fields
    is_window = {"start", "end"} <= fields.keys()
    return is_window or len(fields) <= _MOST_IN_LINE


def _choices(model: Model, key: str) -> tuple[str, ...]:
    return get_args(model.model_fields[key].annotation)


def _default(value: object) -> str:
    if isinstance(value, BaseModel) and "method" in value.model_fields_set:
        return f'`{{ method = "{value.method}" }}`'
    if isinstance(value, str | int | float | list) and value not in ([], [-1e15, 1e15]):
        return f"`{json.dumps(value)}`"
    return ""


def _takes(schema: Schema) -> str:
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return " or ".join(f"`{json.dumps(choice)}`" for choice in choices)
    if "anyOf" in schema and "type" not in schema:
        return " or ".join(dict.fromkeys(map(_takes, schema["anyOf"])))
    if schema.get("format") == "date":
        return "a date"
    kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    said = " or ".join(_KINDS[kind] for kind in kinds)
    if "enum" in schema.get("items", {}):
        said += f" of {_takes(schema['items'])}"
    # Bounds that only keep a number within its type are of no interest.
    bounds = [
        f" {word} {schema[key]:,g}"
        for key, word in _BOUNDS.items()
        if key in schema and abs(schema[key]) < MAX_DAYS
    ]
    most = schema.get("maxItems") or schema.get("maxProperties")
    return said + "".join(bounds) + (f" with at most {most:,} items" if most else "")
