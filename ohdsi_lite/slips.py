"""Advice on TOML and JSON that will not parse. It never quotes the file, which may be private."""

import re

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
_IN_TOML = _IN_BOTH | {
    r"[/.]\d\d?[/.]?\d": "Write a date as year-month-day: 2015-12-31",
    r"(NA|NULL|None|null)\b": "Leave out a key that has no value",
    r"(c|list)\(": "Write a list in square brackets: [1, 2]",
    ":|<-": "Write = between a key and its value",
}
_IN_JSON = _IN_BOTH | {
    r",?\s*[]}]": "Remove the comma after the last item",
    "/[/*]|#": "Remove the comment",
    r"\\": "Write each backslash twice",
}
_BY_MESSAGE = {
    r"Unescaped '\\'|Invalid hex value|Escaped character": "In a path, write / in place of \\",
    "Cannot (overwrite|declare|redefine)|Duplicate": "Give each key and each table once",
    "Illegal character|Unterminated": "Close the text with a straight quote",
    "after a key|table declaration": "Put quotes round a name that holds a space or an accent",
    "inline table": "Keep a { } table on one line, with commas between its keys",
    "Unclosed array": "Put commas between the items of a list, and close it with ]",
}


def toml_advice(text: str, message: str) -> str:
    rest = ""
    if place := re.search(r"at line (\d+), column (\d+)\)$", message):
        rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :]
    by_message = (advice for sign, advice in _BY_MESSAGE.items() if re.search(sign, message))
    is_escape = re.search(next(iter(_BY_MESSAGE)), message)
    advice = None if is_escape else _advice_at(rest, _IN_TOML)
    return f"{advice or next(by_message, 'Write key = value, with text in straight quotes')}."


def json_advice(text: str, position: int) -> str:
    advice = _advice_at(text[position : position + 100], _IN_JSON)
    return f". {advice}" if advice else ""


def _advice_at(rest: str, slips: dict[str, str]) -> str | None:
    return next((advice for sign, advice in slips.items() if re.match(sign, rest)), None)
