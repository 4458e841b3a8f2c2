"""A part of a specification, read in the forms that R writes, with no setting dropped unseen.

Reading a key honours it. Whatever holds a value and was never read is refused by name.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal, TypeVar

from ohdsi_lite.io.documents import parse_json
from ohdsi_lite.io.parse import Rounded

Value = TypeVar("Value")
Default = TypeVar("Default")

_MAX_ID = 2**63
# R shortens 100000 to 1e+05, which loses nothing. A spreadsheet's 4.33E+06 has lost digits.
_WHOLE = re.compile(r"[+-]?(\d{1,19}(\.0*)?|\de\+\d\d)")


@dataclass
class Notes:
    """What the reader has to say. A fault stops the study, and a warning does not."""

    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    blocks: list["Block"] = field(default_factory=list, repr=False)

    def refuse_unread(self) -> None:
        """Call once, when every translator is done."""
        for block in self.blocks:
            for key in block.unread():
                block.refuse(key)


class Block:
    """A JSON object that knows its place in the file.

    No reader raises. A value of the wrong kind is a fault, and gives the default, as does
    "no value" in any of R's forms: an absent key, null, [], {} or "".
    """

    def __init__(self, raw: dict[str, Any], path: str, notes: Notes) -> None:
        self.raw, self.path, self.notes = raw, path, notes
        self._read: set[str] = set()
        self._children: dict[str, list[Block]] = {}
        notes.blocks.append(self)

    def __bool__(self) -> bool:
        """False for a block that is absent or null."""
        return bool(self.raw)

    def has(self, key: str) -> bool:
        """Whether the key holds a value. This does not honour it."""
        return self.raw.get(key) not in (None, [], {}, "")

    def keys(self) -> list[str]:
        """Those that hold a value, without R's attributes. This does not honour them."""
        return [key for key in self.raw if self.has(key) and not key.startswith("attr_")]

    def unread(self) -> list[str]:
        return [key for key in self.keys() if key not in self._read]

    def place(self, key: str = "") -> str:
        return ".".join(filter(None, (self.path, key[:80])))

    def fault(self, key: str, message: str) -> None:
        """`key` may be empty, for the whole block. The message says what to do."""
        self._read.add(key)
        self.notes.faults.append(f"{self.place(key)}: {message}")

    def warn(self, key: str, message: str) -> None:
        self.notes.warnings.append(f"{self.place(key)}: {message}")

    def refuse(self, key: str, what: str = "") -> None:
        """For a setting that is not honoured. `what` names it, if its value does not."""
        what = what or f"this setting ({_shown(self.raw.get(key))})"
        self.fault(key, f"ohdsi-lite cannot honour {what}. Ask the study's coordinator about it.")

    def skip(self, *keys: str) -> None:
        """For keys that change no result, such as a solver's tuning. With none, the whole block."""
        self._read.update(keys or self.raw)

    def only(self, key: str, *allowed: Any) -> None:
        """Refuse the key unless it has no value, or one of these."""
        if self.value(key) not in (None, *allowed):
            self.refuse(key)

    def require(self, *keys: str) -> bool:
        missing = [key for key in keys if not self.has(key)]
        for key in missing:
            self.fault(key, "missing. Add it.")
        return not missing

    def value(self, key: str) -> Any:
        """As it stands in the file, or None."""
        self._read.add(key)
        return self.raw[key] if self.has(key) else None

    def integer(self, key: str, default: Default) -> int | Default:
        return self._one(key, _integer, default)

    def number(self, key: str, default: Default) -> float | Default:
        """May be infinite."""
        return self._one(key, _number, default)

    def flag(self, key: str, default: Default) -> bool | Default:
        return self._one(key, _flag, default)

    def text(self, key: str, default: Default) -> str | Default:
        return self._one(key, _text, default)

    def day(self, key: str) -> str | None:
        """YYYY-MM-DD, from that or YYYYMMDD."""
        return self._one(key, _day, None)

    def anchor(self, key: str, default: Default) -> Literal["start", "end"] | Default:
        """From "cohort start", "cohortStart", "era end" and the like."""
        return self._one(key, _anchor, default)

    def choice(self, key: str, known: Collection[str], default: Default) -> str | Default:
        """One of `known`, as it is spelt there, in whatever case the file has it."""
        spelt = {word.lower(): word for word in known}

        def read(value: Any) -> str:
            if not isinstance(value, str) or value.lower() not in spelt:
                raise ValueError(f"one of {', '.join(known)}")
            return spelt[value.lower()]

        return self._one(key, read, default)

    def integers(self, key: str) -> list[int]:
        return self._many(key, _integer)

    def numbers(self, key: str) -> list[float]:
        return self._many(key, _number)

    def texts(self, key: str) -> list[str]:
        return self._many(key, _text)

    def days(self, key: str) -> list[str]:
        return self._many(key, _day)

    def block(self, key: str) -> "Block":
        """An absent block is empty, so it is false and gives every default."""
        found = self.blocks(key)
        if len(found) > 1:
            self.fault(key, f"write one object, not {len(found)}.")
        return found[0] if found else Block({}, self.place(key), self.notes)

    def blocks(self, key: str) -> list["Block"]:
        """From a list of objects or a single one, each of which may be JSON inside a string."""
        if key not in self._children:
            value = self.value(key)
            listed = isinstance(value, list)
            self._children[key] = [
                Block(raw, self.place(name), self.notes)
                for place, item in enumerate(_as_list(value), 1)
                if (raw := self._object(name := f"{key}[{place}]" if listed else key, item))
            ]
        return self._children[key]

    def rows(self, key: str) -> list["Block"]:
        """A table, which R writes as an object of columns or as a list of rows."""
        value = self.value(key)
        if isinstance(value, dict) and key not in self._children:
            columns = {
                name: cells if isinstance(cells, list) else [cells]
                for name, cells in value.items()
                if not name.startswith("attr_") and cells != []
            }
            if len({len(cells) for cells in columns.values()}) > 1:
                self.fault(key, "its columns differ in length. Give each a value for every row.")
                columns = {}
            self._children[key] = [
                Block(dict(zip(columns, row, strict=True)), f"{self.place(key)}[{n}]", self.notes)
                for n, row in enumerate(zip(*columns.values(), strict=True), 1)
            ]
        return self.blocks(key)

    def _object(self, name: str, item: Any) -> dict[str, Any]:
        if isinstance(item, str) and item.lstrip().startswith("{"):
            try:
                item = parse_json(item)
            except ValueError as error:
                self.fault(name, f"its text is not valid JSON: {error}.")
                return {}
        if not isinstance(item, dict):
            self.fault(name, f"write an object in braces, not {_shown(item)}.")
            return {}
        return item

    def _one(self, key: str, read: Callable[[Any], Value], default: Default) -> Value | Default:
        found = self._many(key, read)
        if len(found) > 1:
            self.fault(key, f"write one value, not {len(found)}.")
        return found[0] if len(found) == 1 else default

    def _many(self, key: str, read: Callable[[Any], Value]) -> list[Value]:
        found = []
        for item in _as_list(self.value(key)):
            if item in ("", "NA") and read is not _text:
                continue
            try:
                found.append(read(item))
            except ValueError as error:
                self.fault(key, f"write {error}, not {_shown(item)}.")
                return []
        return found


def listed(ids: Iterable[object], most: int = 8) -> str:
    """Ids for a message, which stays short however many there are."""
    names = [str(each) for each in dict.fromkeys(ids)]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _as_list(value: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _integer(value: Any) -> int:
    if isinstance(value, Rounded):
        raise ValueError("every digit of the number")
    if isinstance(value, str) and _WHOLE.fullmatch(text := value.strip()):
        value = float(text) if "e" in text else int(text.partition(".")[0])
    if type(value) is float and value.is_integer() and abs(value) <= 2**53:
        value = int(value)
    if type(value) is not int or abs(value) >= _MAX_ID:
        raise ValueError("a whole number")
    return value


def _number(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isnan(number):
        raise ValueError("a number")
    return number


def _flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return word in ("true", "1")


def _text(value: Any) -> str:
    if type(value) not in (str, int):
        raise ValueError("text in quotes")
    return str(value)


def _day(value: Any) -> str:
    parts = re.fullmatch(r"(\d{4})(-?)(\d\d)\2(\d\d)", str(value).strip())
    try:
        return date(*map(int, parts.group(1, 3, 4) if parts else (0, 0, 0))).isoformat()
    except ValueError:
        raise ValueError("a date such as 20151231 or 2015-12-31") from None


def _anchor(value: Any) -> Literal["start", "end"]:
    word = value.strip().lower() if isinstance(value, str) else ""
    if not word.endswith(("start", "end")):
        raise ValueError("an anchor that ends in start or end")
    return "start" if word.endswith("start") else "end"
