"""A benchmark's results, arranged as its report tells them."""

import json
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from ohdsi_lite.calibration.view.metric_tables import METRICS
from ohdsi_lite.methods_benchmark import validity as method_validity
from ohdsi_lite.methods_benchmark.view.plots import metric_plot
from ohdsi_lite.methods_benchmark.view.scores import Scores
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.lookup import SHARED, Lookup
from ohdsi_lite.run.view import methods_text as study
from ohdsi_lite.run.view.study import DESIGNS

ALL_STRATA = SHARED


@dataclass(frozen=True)
class Scope:
    """All strata together, or one."""

    name: str
    anchor: str
    negatives: int
    powered_negatives: int
    filtered: Scores
    unfiltered: Scores

    @cached_property
    def judged(self) -> Scores:
        """Verdicts rest on the controls with power, unless those are too few for any method."""
        verdicts = (score.verdict for score in self.filtered.by_method.values())
        return self.filtered if method_validity.can_judge_any(verdicts) else self.unfiltered

    def count(self, scores: Scores) -> int:
        return self.powered_negatives if scores.powered else self.negatives


@dataclass(frozen=True)
class Shortfall:
    """The positive controls that one method lacks."""

    method: str
    made: int
    wanted: int
    reasons: dict[str, int]


class BenchmarkView:
    metrics, rule = METRICS, method_validity

    def __init__(self, rows: Lookup) -> None:
        self.rows = rows
        self.about = next(rows("study").itertuples())
        self.protocol = json.loads(self.about.protocol)
        self.methods: list[str] = rows("analysis").analysis.tolist()
        self.pairs = pairs = rows("benchmark_pair")
        self.overall = self._scope("All strata", "all-strata", ALL_STRATA, pairs)
        self.strata = [
            self._scope(name, f"stratum-{number}", name, own)
            for number, (name, own) in enumerate(pairs.groupby("stratum", sort=False), 1)
        ]

    def _scope(self, name: str, anchor: str, stratum: str, pairs: pd.DataFrame) -> Scope:
        tables = [self.rows(f"benchmark_{t}", stratum=stratum) for t in ("verdict", "metric")]
        filtered, unfiltered = (
            Scores(self.methods, *(t[t.powered_only == powered] for t in tables), powered=powered)
            for powered in (True, False)
        )
        negatives = pairs[~pairs.believed_effect]
        powered = int(negatives.powered.sum())
        return Scope(name, anchor, len(negatives), powered, filtered, unfiltered)

    @property
    def paragraphs(self) -> list[str]:
        """For the methods section."""
        controls, calibration = self.protocol["controls"], self.protocol["calibration"]
        return [
            *study.analyses(self.protocol, DESIGNS),
            f"{study.positive_controls(controls)} {study.calibration(**calibration)}",
        ]

    def strata_with(self, method: str, *verdicts: str) -> int:
        return sum(scope.judged.by_method[method].verdict in verdicts for scope in self.strata)

    def plot(self, metric: str, name: str, *, powered: bool) -> Plot | None:
        rows = self.rows("benchmark_metric")
        rows = rows[rows.stratum.notna() & rows.true_rr.isna() & rows.estimable_only]
        rows = rows[(rows.powered_only == powered) & rows[metric].notna()]
        dots = rows[["analysis", "stratum", "calibrated"]].assign(value=rows[metric])
        methods = tuple(self.rows("analysis")[["analysis", "design"]].itertuples(False, None))
        strata = tuple(scope.name for scope in self.strata)
        return Plot(metric_plot, dots, methods, strata, metric, name) if len(dots) else None

    @cached_property
    def shortfalls(self) -> list[Shortfall]:
        return [
            Shortfall(
                method, rows.reason.isna().sum(), len(rows), rows.reason.value_counts().to_dict()
            )
            for method, rows in self.rows("positive_control").groupby("analysis", sort=False)
            if rows.reason.notna().any()
        ]

    @cached_property
    def weak_controls(self) -> pd.DataFrame:
        """The pairs without power, or without all their positive controls in some method."""
        made = self.rows("positive_control")
        lacking = made[made.reason.notna()].groupby("parent_id").analysis.nunique()
        pairs = self.pairs.assign(lacking=self.pairs.question_id.map(lacking).fillna(0))
        return pairs[~pairs.powered | (pairs.lacking > 0)]
