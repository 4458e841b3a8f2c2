"""The fingerprint of a user's table, by which a report says what it was made from."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ohdsi_lite.io.digest import digest


def fingerprint(*tables: Iterable[ArrayLike]) -> str:
    """A table is its columns, as they were read. The order of its rows makes no difference."""
    frames = (pd.DataFrame(dict(enumerate(columns))) for columns in tables)
    rows = (pd.util.hash_pandas_object(frame, index=False).to_numpy() for frame in frames)
    return digest(*map(np.sort, rows))[:16]
