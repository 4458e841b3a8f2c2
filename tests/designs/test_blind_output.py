"""What a blinded question shows does not follow its effect, in any design without a comparator."""

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite.core import POWER, Check
from ohdsi_lite.designs.contract import while_blinded
from ohdsi_lite.stats.events import Events
from testbed.case_worlds import ANALYSES, SOUND, World, prepare


def shown(study, outcome):
    diagnosis = study.sample(outcome).diagnose(detailed=True)
    tables = {name: pd.DataFrame(rows) for name, rows in diagnosis.tables.items()}
    return diagnosis.counts, {d.name: while_blinded(d) for d in diagnosis.diagnostics}, tables


@pytest.mark.parametrize("settings", ANALYSES.values(), ids=ANALYSES)
def test_more_exposed_events_change_no_count_that_is_shown(settings):
    world = World(SOUND, np.random.default_rng(1), people=8000)
    study, outcome = prepare(world.data(world.end), **settings), world.outcome(rr=1)
    # Five more people fall ill, on the first day of exposure that every design counts.
    firsts = world.eras.drop_duplicates("subject_id").query("subject_id not in @outcome.person")
    firsts = firsts[firsts.start_day > world.start[firsts.subject_id] + 365][:5]
    more = outcome.plus(Events.of(firsts.subject_id.to_numpy(), firsts.start_day.to_numpy() + 1))
    true = [study.sample(each).estimate(detailed=False).counts for each in (outcome, more)]
    assert true[1]["target_outcomes"] == true[0]["target_outcomes"] + 5

    (counts, checks, tables), (counts_after, checks_after, tables_after) = (
        shown(study, each) for each in (outcome, more)
    )
    assert counts == counts_after
    for name in checks.keys() & {POWER, "rare_outcome"}:
        assert checks[name] == checks_after[name]
    assert tables.keys() <= {"attrition", "control_exposure", "sccs_time_to_end"}
    assert totals(tables) == totals(tables_after)
    assert Check.NOT_EVALUATED not in {check.status for check in checks.values()}


def totals(tables):
    """The numbers of people that the tables add up to."""
    count = {
        "attrition": lambda rows: rows.target_entries.tolist(),
        "control_exposure": lambda rows: rows.observed.max(),
        "sccs_time_to_end": lambda rows: (rows.censored + rows.uncensored).sum(),
    }
    return {name: count[name](rows) for name, rows in tables.items()}
