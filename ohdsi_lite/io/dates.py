"""Dates as people and programs spell them, as days since 1970. A ValueError gives advice."""

import re
from collections.abc import Iterable, Set
from datetime import date

DAY_FIRST, MONTH_FIRST = "day", "month"
_EPOCH = date(1970, 1, 1).toordinal()
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
# The date is the one on the clock where it was written, so a time and its zone are dropped.
_TIME = re.compile(
    r"(?:t|,? +|(?<=[a-z]\d{4}):)\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?"
    r" ?(?:[ap]m)? ?(?:z|utc|[+-]\d\d(?::?\d\d)?)?$"
)
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)|([12]\d{3})(\d\d)(\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_NAMED = re.compile(
    r"(?:(?P<before>\d\d?)[-. ]*)?(?P<month>[a-z]{3,9})[-. ]*(?(before)|(?P<after>\d\d?),? +)"
    r"(?P<year>\d{4}|\d\d)"
)
_ADVICE = "Write dates as year-month-day: 2015-12-31."


def _bare(cell: str) -> str:
    return _TIME.sub("", cell.lower().lstrip("'"))


def looks_like_date(cell: str) -> bool:
    """Eight digits alone are more likely a number."""
    text = _bare(cell)
    named = _NAMED.fullmatch(text)
    if named and named["month"][:3] in _MONTHS:
        return True
    return not text.isdigit() and bool(_YEAR_FIRST.fullmatch(text) or _YEAR_LAST.fullmatch(text))


def date_orders(cells: Iterable[str]) -> set[str]:
    """Which of day and month these cells prove to come first."""
    orders = set()
    for found in filter(None, (_YEAR_LAST.fullmatch(_bare(cell)) for cell in cells)):
        if int(found[1]) > 12 >= int(found[3]):
            orders.add(DAY_FIRST)
        elif int(found[3]) > 12 >= int(found[1]):
            orders.add(MONTH_FIRST)
    return orders


def parse_day(cell: str, orders: Set[str] = frozenset()) -> int:
    """`orders` are those that the cell's neighbours prove."""
    text = _bare(cell)
    if found := _YEAR_FIRST.fullmatch(text):
        year, month, day = found.group(1, 3, 4) if found[1] else found.group(5, 6, 7)
    elif found := _YEAR_LAST.fullmatch(text):
        day, month, year = found.group(1, 3, 4)
        if not orders and found[2] == ".":  # Nobody who writes points puts the month first.
            orders = {DAY_FIRST}
        if len(orders) != 1 and int(day) != int(month) and len(year) == 4:
            why = "the table has both orders" if orders else "day or month could come first"
            raise ValueError(f"{why}. {_ADVICE}")
        if orders == {MONTH_FIRST}:
            day, month = month, day
    elif (found := _NAMED.fullmatch(text)) and found["month"][:3] in _MONTHS:
        month = str(1 + _MONTHS.index(found["month"][:3]))
        day, year = found["before"] or found["after"], found["year"]
    elif re.fullmatch(r"-?\d+([.,]\d*)?", text):
        raise ValueError(f"a number, and programs count days from different dates. {_ADVICE}")
    else:
        raise ValueError(f"not a date. {_ADVICE}")
    if len(year) < 4:
        raise ValueError(f"the year has no century. {_ADVICE}")
    try:
        return date(int(year), int(month), int(day)).toordinal() - _EPOCH
    except ValueError:
        raise ValueError(f"there is no such day. {_ADVICE}") from None
