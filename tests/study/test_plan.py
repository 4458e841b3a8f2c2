from ohdsi_lite.study.plan import Plan
from ohdsi_lite.study.reading import read_study
from testbed.studies import STUDY, write_study


def test_a_control_counts_once_in_a_design_that_ignores_its_comparator(tmp_path):
    pairs = "negative_exposures = [{ target = 7, comparator = 8 }, { target = 7, comparator = 9 }]"
    text = STUDY + '[analyses.own]\ndesign = "self_controlled_cohort"\n'
    study = read_study(write_study(tmp_path, ("[controls]", f"[controls]\n{pairs}"), text=text))
    tasks = [task for task in Plan(study.finish(), {}, []).tasks if task.exposure.target.concept_id]
    counted = {
        name: sum(len(t.questions) for t in tasks if t.analysis == name)
        for name in ("crude", "own")
    }
    assert counted == {"crude": 2, "own": 1}
