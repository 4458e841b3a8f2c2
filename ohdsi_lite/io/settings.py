"""The base of what users write in a study or site file, and messages on where it is wrong."""

import difflib
import json
from bisect import bisect
from collections.abc import Collection, Iterator
from datetime import date
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)
from pydantic_core import ErrorDetails

from ohdsi_lite.io.parse import ROUNDED_ID, Rounded

MAX_DAYS = 99_999


def _iso_date(value: Any) -> Any:
    try:
        return date.fromisoformat(value.strip()) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("write a date as year-month-day: 2015-12-31") from None


Date = Annotated[date, BeforeValidator(_iso_date)]
ConceptId = Annotated[int, Field(gt=0, lt=2**31)]
Days = Annotated[int, Field(ge=0, le=MAX_DAYS)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Label = Annotated[str, Field(min_length=1, max_length=1_000)]
Model = TypeVar("Model", bound=BaseModel)

_COMPARED = 100
_EXPECTED = {
    "int_type": "a whole number without quotes",
    "float_type": "a number without quotes",
    "finite_number": "a finite number",
    "bool_type": "true or false, without quotes",
    "string_type": "text in quotes",
    "list_type": "a list in square brackets",
    "date_type": "a date such as 2015-12-31",
    "dict_type": "a table",
    "model_type": "a table: { key = value }",
    "model_attributes_type": "a table: { key = value }",
}


class Settings(BaseModel):
    """Strict, so that a misspelt key or `washout_days = true` is a fault and not a default."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


def number_or_name(number: Any) -> WrapValidator:
    """A value is judged as what it looks like, so that a fault is told once."""
    names: TypeAdapter[str] = TypeAdapter(Name)
    numbers: TypeAdapter[int] = TypeAdapter(number, config={"strict": True})
    return WrapValidator(
        lambda value, _: (names if isinstance(value, str) else numbers).validate_python(value)
    )


def validated(model: type[Model], raw: Any, where: str, faults: list[str]) -> Model | None:
    """The model, or None with its faults added to `faults`."""
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        faults += [_explain(model, where, detail) for detail in error.errors()]
        return None


def suggest(word: str, known: Collection[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    # Comparing is slow, so of very many names only those beside it in the alphabet are tried.
    names = sorted(by_lower_case)
    start = max(0, min(bisect(names, word.lower()) - _COMPARED // 2, len(names) - _COMPARED))
    close = difflib.get_close_matches(word.lower(), names[start : start + _COMPARED], n=1)
    if close:
        return f"Did you mean {by_lower_case[close[0]]}?"
    listed = ", ".join(list(known)[:25]) + ", ..." * (len(known) > 25)
    return f"Choose from: {listed}." if known else "Define it first."


def _explain(model: type[BaseModel], where: str, detail: ErrorDetails) -> str:
    owner, path = _follow(model, detail["loc"])
    place = f"{where}{path}".lstrip(".")
    kind, context = detail["type"], detail.get("ctx", {})
    found = json.dumps(detail["input"], default=str, ensure_ascii=False)[:60]
    match kind:
        case "extra_forbidden":
            advice = "unknown key. " + suggest(str(detail["loc"][-1]), owner.model_fields)
        case "missing":
            advice = "missing. Add it."
        case "value_error":
            advice = f"{context['error']}."
        case "union_tag_invalid":
            known = context["expected_tags"].replace("'", "").split(", ")
            advice = f"unknown method {context['tag']!r}. " + suggest(context["tag"], known)
        case "union_tag_not_found":
            advice = 'method is missing. Add it: { method = "..." }.'
        case "too_short" | "string_too_short":
            advice = "must not be empty."
        case "too_long" | "string_too_long":
            advice = f"is over the limit of {context['max_length']:,}. Shorten it."
        case "int_type" if isinstance(detail["input"], Rounded) and detail["input"] > MAX_DAYS:
            # Only ids are so large, and to show the number would invite copying it.
            advice = f"the number {ROUNDED_ID}."
        case _ if kind in _EXPECTED:
            advice = f"write {_EXPECTED[kind]}, not {found}."
        case _:
            advice = f"{detail['msg'].replace('Input should', 'must')}, not {found}."
    return f"{place}: {advice}"


def _follow(model: type[BaseModel], steps: tuple[int | str, ...]) -> tuple[type[BaseModel], str]:
    """The model that holds the last key, and the path as the user would write it."""
    owner, candidates, path = model, [model], ""
    names_follow = False
    for step in steps:
        if isinstance(step, int):
            path += f"[{step + 1}]"
        elif len(candidates) > 1:  # the step is the tag of a union, which is not in the file
            candidates = [
                c for c in candidates if step in get_args(c.model_fields["method"].annotation)
            ]
        else:
            path += f".{step}" if step != "[key]" else ""
            if candidates and not names_follow:
                owner = candidates[0]
                annotation = getattr(owner.model_fields.get(step), "annotation", None)
                candidates, names_follow = list(_models(annotation)), get_origin(annotation) is dict
            else:
                names_follow = False
    return owner, path


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)
