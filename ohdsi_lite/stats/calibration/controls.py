"""The control estimates that a fit can use, as arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.metrics import is_usable as is_usable


def numbers(column: pd.Series) -> Floats:
    return column.to_numpy(dtype=np.float64, na_value=np.nan)


@dataclass(frozen=True)
class Controls:
    log_rr: Floats
    se: Floats
    effect: Floats  # the true log ratio
    family: Integers  # a negative control and the positive ones made from it
    cluster: Integers  # families that may share their bias
    row: Integers  # the position in the frame that they came from
    by_profile: Flags  # its likelihood profile speaks for it in the null

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Sorted by value, so that no sum depends on the order of the rows."""
        log_rr, se, effect = (numbers(frame[c]) for c in ("log_rr", "se_log_rr", "true_log_rr"))
        row = np.lexsort((se, log_rr, effect))
        family = pd.factorize(frame["family"].to_numpy()[row])[0]
        unlabelled = family < 0  # each is a family of its own
        family[unlabelled] = family.max(initial=-1) + 1 + np.arange(unlabelled.sum())
        cluster = np.arange(len(row))  # by family
        if "cluster" in frame:
            label = pd.factorize(frame["cluster"].to_numpy()[row])[0]
            cluster[family[label >= 0]] = len(row) + label[label >= 0]
        kinds = family, pd.factorize(cluster[family])[0]
        return cls(log_rr[row], se[row], effect[row], *kinds, row, np.zeros(len(row), bool))

    def __len__(self) -> int:
        return len(self.row)

    def where(self, keep: Flags) -> Self:
        return type(self)(*(column[keep] for column in vars(self).values()))

    @property
    def usable(self) -> Flags:
        return is_usable(self.log_rr, self.se) & np.isfinite(self.effect)

    @property
    def negatives(self) -> Self:
        return self.where(self.effect == 0)

    @property
    def positives(self) -> Self:
        return self.where(self.effect != 0)
