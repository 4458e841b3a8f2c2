"""Advice on TOML, JSON and SQL that will not parse. It never quotes the file."""

import re

BACKSLASH_ADVICE = "in double quotes, a backslash changes the next letter. Write / in its place"

_CURLY_QUOTES = "[\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb]"
_ODD_SPACES = "[\u00a0\u2000-\u200b\u202f\u3000\ufeff]"

# What stands where the parser stopped, and what to do about it.
_IN_BOTH = {
    _CURLY_QUOTES: 'Write straight quotes, ", in place of curly ones',
    _ODD_SPACES: "Retype the space there, which is not a plain one",
    "[\u2212\u2013]": "Retype the minus sign as -",
    "`": "Remove the lines of backticks",
    r"(?i:true|false|yes|no|on|off|t|f)\b": "Write true or false, in small letters",
    " ?%": "Write a share in place of a percentage: 0.05 for 5%",
    r"[+-]?\.\d": "Write 0 before the decimal point",
    r",\d": "Write a number with a decimal point, and nothing between its thousands",
}
_IN_TOML = {
    r"/\d|\.\d{4}\s*$": "Write a date as year-month-day: 2015-12-31",
    **_IN_BOTH,
    r"(NA|NULL|None|null)\b": "Leave out a key that has no value",
    r"(c|list)\(": "Write a list in square brackets: [1, 2]",
    ":|<-": "Write = between a key and its value",
}
_IN_JSON = _IN_BOTH | {
    r",?\s*[]}]": "Remove the comma after the last item",
    "/[/*]|#": "Remove the comment",
    r"\\": "Write each backslash twice",
}
_IN_SQL = {
    _CURLY_QUOTES: "Write straight quotes, ', in place of curly ones",
    r"@\w+\.": "Take out SqlRender's parameters, such as @cdm_database_schema",
    r"(?im)^GO *$": "Take out GO",
    r"`|\[\w+\]": "Write names without backticks or square brackets",
}
_BAD_ESCAPE = r"Unescaped '\\'|Invalid hex value|Escaped character"
_BY_MESSAGE = {
    _BAD_ESCAPE: "In a path, write / in place of \\",
    "Cannot (overwrite|declare|redefine)|Duplicate": "Give each key and each table once",
    "Illegal character|Unterminated": "Close the text with a straight quote",
    "after a key|table declaration": "Put quotes round a name that holds a space or an accent",
    "inline table": "Keep a { } table on one line, with commas between its keys",
    "Unclosed array": "Put commas between the items of a list, and close it with ]",
}


def has_escape(path: str) -> bool:
    r"""Whether a Windows path such as "data\new" was read with a line end in it."""
    return bool(re.search(r"[\0\b\t\n\f\r]", path))


def toml_advice(text: str, message: str) -> str:
    rest = ""
    if place := re.search(r"at line (\d+), column (\d+)\)$", message):
        rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :]
    by_message = (advice for sign, advice in _BY_MESSAGE.items() if re.search(sign, message))
    advice = None if re.search(_BAD_ESCAPE, message) else _advice_at(rest, _IN_TOML)
    return f"{advice or next(by_message, 'Write key = value, with text in straight quotes')}."


def json_advice(text: str, position: int) -> str:
    # The parser takes a decimal comma for the end of a value, and stops just after it.
    start = position - text.endswith(",", 0, position)
    advice = _advice_at(text[start : start + 100], _IN_JSON)
    return f". {advice}" if advice else ""


def sql_advice(text: str) -> str:
    return next((f" {advice}." for sign, advice in _IN_SQL.items() if re.search(sign, text)), "")


def _advice_at(rest: str, slips: dict[str, str]) -> str | None:
    return next((advice for sign, advice in slips.items() if re.match(sign, rest)), None)
