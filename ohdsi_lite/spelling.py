"""Numbers, ids and yes-or-no as people and spreadsheets spell them. A ValueError gives advice."""

import re

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "-"}

_SPACES = re.compile("[ '\u00a0\u202f\u2019]")
_YES, _NO = {"1", "true", "t", "yes", "y", "x"}, {"0", "false", "f", "no", "n"}


def _number_pattern(decimal: str, group: str) -> str:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)"
    return rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?|[+-]?inf(?:inity)?"


def _proof_pattern(decimal: str, group: str) -> str:
    """Cells that make sense only with this decimal mark: anything but the likes of 1,234."""
    grouped = rf"[1-9]\d{{0,2}}[{decimal}]\d{{3}} *$"
    return rf"^ *[+\u2212-]?(?!{grouped})(?:\d+[{group}])*\d*[{decimal}]\d+(?:e[+-]?\d+)? ?%? *$"


_NUMBER = {".": re.compile(_number_pattern(".", ",")), ",": re.compile(_number_pattern(",", "."))}
_PROOF = {
    ".": re.compile(_proof_pattern(".", ","), re.MULTILINE | re.IGNORECASE),
    ",": re.compile(_proof_pattern(",", "."), re.MULTILINE | re.IGNORECASE),
}


def decimal_marks(cells: str) -> set[str]:
    """The decimal marks that these cells, one on each line, are proof of."""
    return {mark for mark, proof in _PROOF.items() if mark in cells and proof.search(cells)}


def parse_number(cell: str, decimal_mark: str | None) -> float:
    """Without a known decimal mark, a point is one, and a comma must not be in doubt."""
    text = _SPACES.sub("", cell).lower().replace("\u2212", "-").replace("\u221e", "inf")
    scale = 100 if text.endswith("%") else 1
    text = text.removesuffix("%")
    readings = {
        mark: float(text.replace("," if mark == "." else ".", "").replace(mark, ".")) / scale
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(text)
    }
    if not readings:
        raise ValueError("not a number. Correct it, or leave the cell empty.")
    if decimal_mark in readings:
        return readings[decimal_mark]
    if len(readings) > 1 and "," in text:
        raise ValueError("the comma could mark decimals or thousands. Write 1.234 or 1234.")
    return next(iter(readings.values()))


def parse_concept_id(cell: str) -> int:
    found = re.fullmatch(r"(\d+|\d{1,3}([,.])\d{3}(?:\2\d{3})*)(?:[.,]00?)?", _SPACES.sub("", cell))
    digits = re.sub(r"\D", "", found[1]) if found else ""
    if not (0 < len(digits) < 20 and 0 < int(digits) < 2**31):
        raise ValueError("not a concept id. Write the whole number in digits.")
    return int(digits)


def parse_flag(cell: str) -> bool:
    word = re.sub(r"[.,]0+$", "", cell.lower())
    if word not in _YES | _NO:
        raise ValueError("write yes or no, or 1 or 0.")
    return word in _YES
