"""A question as each analysis sees it: some ignore its comparator or its nesting cohort."""

from collections.abc import Iterator, Sequence
from typing import Any

from ohdsi_lite.report.formats import listing


def exposure_of(row: Any) -> str:
    """`row` is one of `estimate`, here and below."""
    arms = " against ".join(filter(None, (row.target, row.comparator)))
    return f"{arms} in {row.nesting}" if row.nesting else arms


def fullest(rows: Sequence[Any]) -> Any:
    """The first of a question's rows, with every cohort that any of them names."""
    named = {
        role: next(filter(None, (getattr(row, role) for row in rows)), None)
        for role in ("comparator", "nesting")
    }
    return rows[0]._replace(**named)


def departures(rows: Sequence[Any], asked: Any) -> Iterator[str]:
    """Cautions about the analyses that ask less than the question does."""
    remarks = {
        "comparator": f"the design does not use {asked.comparator}. It compares being on "
        f"{asked.target} with not being on it, which is a different question.",
        "nesting": f"not restricted to people with {asked.nesting}.",
    }
    for role, remark in remarks.items():
        names = [f"“{row.analysis}”" for row in rows if not getattr(row, role)]
        if names and getattr(asked, role):
            yield about_analyses(names, remark)


def about_analyses(quoted: Sequence[str], remark: str) -> str:
    return f"{'Analysis' if len(quoted) == 1 else 'Each of'} {listing(quoted)}: {remark}"
