import numpy as np
import pandas as pd

from ohdsi_lite.calibration.scoring import metric_rows


def test_the_auc_of_one_true_size_is_against_the_negative_controls():
    controls = pd.DataFrame(
        {"true_rr": [1, 1, 2, 2, 4], "log_rr": [0, 0.4, 0.2, 0.7, 0.5], "se_log_rr": 0.1}
    )
    unknown = ["p", "ci_95_lb", "ci_95_ub"]
    unknown += [f"cal_{name}" for name in ("log_rr", "se_log_rr", *unknown)]
    rows = metric_rows(controls.assign(**dict.fromkeys(unknown, np.nan)))
    assert {row["true_rr"]: row["auc"] for row in rows if row["true_rr"] > 1} == {2: 0.75, 4: 1}
