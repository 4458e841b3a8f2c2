import math
from types import SimpleNamespace

import pandas as pd

from ohdsi_lite.report import formats
from ohdsi_lite.report.blocks import Heading, Note, as_text
from ohdsi_lite.report.formats import RatioInterval, ratio_cells


def test_rounding_never_hides_the_side_of_a_limit():
    assert formats.bound(1.004) == "1.004"
    assert formats.bound(0.9996) == "0.9996"
    assert formats.p_value(0.0496) == "0.0496"
    assert formats.number(0.2496, apart_from=0.25) == "0.2496"
    assert formats.percent(0.198, apart_from=0.2) == "19.8%"


def test_a_share_is_all_or_none_only_if_it_is():
    shares = [formats.percent(share) for share in (0, 0.0004, 0.46, 0.996, 1)]
    assert shares == ["0%", "0.04%", "46%", "99.6%", "100%"]


def test_missing_and_extreme_values():
    for show in (formats.ratio, formats.bound, formats.p_value, formats.percent, formats.count):
        assert show(math.nan) == formats.MISSING
    assert formats.count(pd.NA) == formats.MISSING
    ratios = [formats.ratio(value) for value in (0, 0.002, 1234.5678, 3e40, math.inf)]
    assert ratios == ["0", "<0.01", "1,235", "3.0e+40", "∞"]
    assert formats.number(-0.0001) == "0.00"


def test_a_ratio_in_everyday_words():
    changes = [formats.change(value) for value in (0.75, 1, 1.5, 2.78)]
    assert changes == ["25% lower", "no change", "50% higher", "2.8 times as high"]


def test_the_terminal_and_a_notebook_print_which_side_a_borderline_result_is_on():
    row = {"rr": 1.003, "ci_95_lb": 1.0004, "ci_95_ub": 1.7, "p": 0.0496}
    row |= {"cal_rr": 1.3, "cal_ci_95_lb": 0.9996, "cal_ci_95_ub": 1.7, "cal_p": 0.0504}
    row = SimpleNamespace(**row)
    expected = ["1.003 (1.0004 to 1.70)", "0.0496", "1.30 (0.9996 to 1.70)", "0.0504"]
    assert (
        list(ratio_cells(RatioInterval.of(row), RatioInterval.of(row, "cal_")).values()) == expected
    )


def test_blocks_are_drawn_for_a_terminal_in_plain_signs_and_aligned_columns():
    table = pd.DataFrame([["a\x1b", "\N{INFINITY}", 1], ["b", "2", 20]], columns=["name", "p", "p"])
    assert as_text([Heading("Title"), "Text.", table, Note("After.")]).splitlines() == [
        "Title",
        "  Text.",
        "  name  p          p",
        "  a     unbounded  1",
        "  b     2          20",
        "",
        "After.",
    ]
    assert "20" not in as_text([table], most_rows=1)
