import pandas as pd
import pytest

from ohdsi_lite.core import EstimateKey, Verdict
from ohdsi_lite.results.store import LeakError, write_results
from ohdsi_lite.results.verdict import rule

KEYS = {"analysis": ["a"], "question_id": ["q"]}


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("injected_outcome", {}),
        ("estimate", {"subject_id": [1]}),
        ("estimate", {"target_outcomes": [3]}),
        ("likelihood_profile", {"log_likelihood": [-1.0]}),
    ],
)
def test_nothing_undeclared_or_blinded_passes(tmp_path, name, columns):
    tables = {name: pd.DataFrame(KEYS | columns)}
    with pytest.raises(LeakError):
        write_results(
            tmp_path / "r.duckdb",
            tables,
            site="",
            protocol_hash="",
            revealed=[EstimateKey("b", "q"), EstimateKey("a", "q", subgroup="women")],
        )
    assert not list(tmp_path.iterdir())


def test_no_table_that_can_hold_an_effect_is_kept_unseen(tmp_path):
    with pytest.raises(LeakError, match="estimate"):
        write_results(tmp_path / "r", {}, site="", protocol_hash="", revealed=[], kept=["estimate"])


@pytest.mark.parametrize(
    ("balance", "mdrr", "verdict"),
    [
        ("pass", "pass", Verdict.OPEN),
        ("pass", "fail", Verdict.POOL_ONLY),
        ("fail", "fail", Verdict.SEALED),
        ("not_evaluated", "pass", Verdict.SEALED),
    ],
)
def test_verdicts(balance, mdrr, verdict):
    assert (
        rule(pd.DataFrame({"name": ["balance", "mdrr"], "status": [balance, mdrr]})).verdict
        == verdict
    )
