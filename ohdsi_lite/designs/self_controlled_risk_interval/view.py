"""The self-controlled risk interval's part of the report: events through each window."""

from typing import Any

from ohdsi_lite.designs.common.view import AnalysisView


class IntervalView(AnalysisView):
    def quarters(self, question_id: str) -> list[Any]:
        rows = self.table("window_part", question_id)
        return list(rows.sort_values(["at_risk", "part"], ascending=[False, True]).itertuples())
