"""Numbers, ids and yes-or-no as people and spreadsheets spell them. A ValueError gives advice."""

import re
from collections.abc import Set
from decimal import Decimal

# SAS and Stata write a point.
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "-", "\u2013", "."}
POINT, COMMA = ".", ","
ROUNDED_ID = "has an exponent, and so has lost digits. Look the id up, and write every digit"
LOST_DIGITS = "the id has lost digits. Show the column as whole numbers, and save again."

_GAP = "[ '\u00a0\u2009\u202f\u2019]"
_PADDING = re.compile(rf"(?<=\d){_GAP}(?=\d{{3}}(?!\d))|^{_GAP}+|(?<=^[+-]){_GAP}|{_GAP}(?=%$)")
_FULL_WIDTH = {code + 0xFEE0: chr(code) for code in range(ord("!"), ord("~"))}
_PLAIN = _FULL_WIDTH | {0x2212: "-", 0x2013: "-", 0x221E: "inf"}
# A spreadsheet saves TRUE and FALSE in its own language.
YES = {"1", "true", "t", "yes", "y", "x", "wahr", "vrai", "verdadero", "vero", "waar"}
NO = {"0", "false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"}


def _number_pattern(decimal: str, group: str) -> str:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)"
    return rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?|[+-]?inf(?:inity)?"


def _proof_pattern(decimal: str, group: str) -> str:
    """Cells that make sense only with this decimal mark: anything but the likes of 1,234."""
    grouped = rf"[1-9]\d{{0,2}}[{decimal}]\d{{3}}\s?%?$"
    whole = rf"(?:\d+(?:[{group}]|{_GAP}))*\d*"
    return rf"^[+\u2212\u2013-]?(?!{grouped}){whole}[{decimal}]\d+(?:e[+-]?\d+)?{_GAP}?%?$"


_OTHER = {POINT: COMMA, COMMA: POINT}
_NUMBER = {mark: re.compile(_number_pattern(mark, other)) for mark, other in _OTHER.items()}
_PROOF = {
    mark: re.compile(_proof_pattern(mark, other), re.MULTILINE | re.IGNORECASE)
    for mark, other in _OTHER.items()
}


def decimal_marks(cells: str) -> set[str]:
    """The decimal marks that these cells, one on each line, are proof of."""
    return {mark for mark, proof in _PROOF.items() if mark in cells and proof.search(cells)}


def parse_number(cell: str, marks: Set[str] = frozenset()) -> float:
    """`marks` are the decimal marks that the cell's neighbours use.

    With none, a point is one and a comma is in doubt. With both, either is in doubt.
    """
    text = cell.translate(_PLAIN).lower()
    text = _PADDING.sub("", text.strip())
    scale = 100 if text.endswith("%") else 1
    text = text.removesuffix("%")
    readings = {
        mark: float(text.replace(_OTHER[mark], "").replace(mark, POINT)) / scale
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(text)
    }
    if not readings:
        raise ValueError("not a number. Correct it, or leave the cell empty.")
    if len(set(readings.values())) == 1:
        return readings.popitem()[1]
    if len(marks) == 1:
        return readings[min(marks)]
    if marks or COMMA in text:
        raise ValueError(
            f"the {'comma' if COMMA in text else 'point'} could mark decimals or thousands. "
            "Write 1.2340 for the one, or 1234 for the other."
        )
    return readings[POINT]


def is_number(cell: str) -> bool:
    try:
        parse_number(cell, {POINT})
    except ValueError:
        return False
    return True


def has_lost_digits(cell: str) -> bool:
    """Whether a whole number was cut short, as a spreadsheet cuts 4329847 to 4.33E+06.

    R writes 4e+06 only for 4000000 itself, and only because that is the shorter.
    """
    found = re.fullmatch(r"\d[.,]?(\d*)([eE])\+?(\d{1,2})", cell)
    if not found:
        return False
    power = int(found[3])
    return len(found[1]) < power and not (found[2] == "e" and len(cell) <= power < 10)


class Rounded(float):
    """A number in JSON or TOML that `has_lost_digits`. It will do for anything but an id."""


def parse_float(text: str) -> float:
    return Rounded(text) if has_lost_digits(text) else float(text)


def parse_concept_id(cell: str) -> int:
    if has_lost_digits(cell):
        raise ValueError(LOST_DIGITS)
    text = _PADDING.sub("", cell)
    if re.fullmatch(r"\d(?:[.,]\d{1,20})?[eE]\+?\d\d?", text):
        text = f"{Decimal(text.replace(COMMA, POINT)).normalize():f}"
        text = text if text.isdigit() else ""
    found = re.fullmatch(r"(\d+|\d{1,3}([,.])\d{3}(?:\2\d{3})*)(?:[.,]00?)?", text)
    digits = re.sub(r"\D", "", found[1]) if found else ""
    if not (0 < len(digits) < 20 and 0 < int(digits) < 2**31):
        raise ValueError("not a concept id. Write the whole number in digits.")
    return int(digits)


def parse_flag(cell: str) -> bool:
    word = re.sub(r"(?<=\d)([.,]0+)?(e\+?0+)?$", "", cell.translate(_PLAIN).lower())
    if word not in YES | NO:
        raise ValueError("write yes or no, or 1 or 0.")
    return word in YES
