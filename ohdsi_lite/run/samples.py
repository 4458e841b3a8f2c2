"""The sample of the population that each analysis without a comparator studies."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from ohdsi_lite.cdm.cohorts.sampling import lots, lots_drawn, strata_of
from ohdsi_lite.core import Exposure
from ohdsi_lite.designs.inputs import PopulationSample, StudyData
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.plan import Plan


def samples_of(plan: Plan, built: Tables) -> dict[tuple[str, str], int]:
    """By analysis and exposure id, one in how many people is drawn. `built` has the cohorts."""
    asked = plan.samplings()
    if not (distinct := set(asked.values())):
        return {}
    strata = built["strata"] if "strata" in built else strata_of(built, distinct)
    found = {each: each.one_in(strata) for each in distinct}
    return {key: one_in for key, each in asked.items() if (one_in := found[each])}


def narrowed(data: StudyData, exposure: Exposure, one_in: int) -> StudyData:
    """The same people, whoever else was fetched for the study's other questions."""
    drawn = lots(data.person_ids, data.seed) < lots_drawn(one_in)
    if exposure.nesting:
        drawn &= np.bincount(data.entries(exposure.nesting).person, minlength=drawn.size) > 0
    return data.sampled(PopulationSample(one_in, drawn, _whom(exposure, one_in)), exposure.target)


def _whom(exposure: Exposure, one_in: int) -> str:
    people = "people in the nesting cohort" if exposure.nesting else "other people"
    return f"users and {f'a random 1 in {one_in:,}' if one_in > 1 else 'the'} {people}"


def sample_notices(plan: Plan, samples: Mapping[tuple[str, str], int]) -> list[str]:
    analyses: dict[str, list[str]] = defaultdict(list)
    for task in (each for each in plan.tasks if each.of_interest and not each.exposure.subgroup):
        if (one_in := samples.get((task.analysis, task.exposure.id), 1)) > 1:
            analyses[f"{task.exposure.shown} in its {_whom(task.exposure, one_in)}"].append(
                task.analysis
            )
    said = "; ".join(f"{what} ({', '.join(sorted(set(by)))})" for what, by in analyses.items())
    return [
        f"Most people here never use the target, so a sample is studied: {said}. Counts of the "
        "unexposed, and shares exposed, are the sample's. Set sample_size = 0 to study everybody."
    ] * bool(said)
