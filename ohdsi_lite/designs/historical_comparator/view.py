"""The historical comparator's part of the report: observed and expected events by age."""

from typing import Any

from ohdsi_lite.designs.common.view import AnalysisView
from ohdsi_lite.report.formats import counted

_COLUMNS = ["events", "expected", "days", "history_events", "history_days"]


class ExpectedView(AnalysisView):
    def by_age(self, question_id: str) -> list[dict[str, Any]]:
        """With the total last."""
        rows = self.table("expected_events", question_id).sort_values("from_months")
        named = [(_age(int(row.from_months)), row[_COLUMNS]) for _, row in rows.iterrows()]
        named += [("All ages", rows[_COLUMNS].sum())] * bool(named)
        return [{"age": age, **figures} for age, figures in named]


def _age(months: int) -> str:
    return counted(months, "month") if months < 12 else counted(months // 12, "year")
