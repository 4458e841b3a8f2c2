import pytest

from ohdsi_lite import InputError, check_study
from ohdsi_lite.study.subgroups import references
from tests.subgroups.sexes import study

SERIES = {"analyses": {"series": {"design": "sccs", "min_age": 40, "sex": "female"}}}


@pytest.mark.parametrize(
    ("subgroup", "more", "named"),
    [
        ({}, {}, "subgroups.a"),
        ({"label": "Nobody in particular"}, {}, "subgroups.a"),
        ({"sex": "woman"}, {}, "subgroups.a.sex"),
        ({"min_age": 70, "max_age": 60}, {}, "min_age"),
        ({"covariate": 5, "without_covariate": 5}, {}, "without_covariate"),
        ({"cohort": "astma"}, {}, "astma"),
        ({"cohort": "angioedema"}, {}, "blinded"),
        ({"sex": "male", "analyses": ["cn"]}, {}, "subgroups.a.analyses"),
        ({"covariate": 5}, SERIES, "subgroups.a.covariate"),
        ({"without_cohort": "asthma"}, SERIES, "subgroups.a.without_cohort"),
        ({"sex": "male"}, SERIES, "nobody"),
        ({"max_age": 39}, SERIES, "nobody"),
    ],
)
def test_a_subgroup_that_cannot_be_honoured_is_refused_by_name(subgroup, more, named):
    with pytest.raises(InputError) as refused:
        check_study(study({"a": subgroup}, **more))
    [fault] = refused.value.faults
    assert named in fault


def test_only_subgroups_that_differ_in_one_respect_and_share_nobody_are_contrasted():
    subgroups = {
        "women": {"sex": "female"},
        "men": {"sex": "male"},
        "old": {"min_age": 65},
        "middle": {"min_age": 45, "max_age": 64},
        "young": {"max_age": 44},
        "up_to_65": {"max_age": 65},
        "old_women": {"sex": "female", "min_age": 65},
        "young_men": {"sex": "male", "max_age": 44},
        "late": {"study_start": "2015-01-01"},
        "early": {"study_end": "2014-12-31"},
        "with": {"covariate": 1},
        "without": {"without_covariate": 1},
        "without_another": {"without_covariate": 2},
    }
    expected = {"women": "men", "old": "young", "middle": "young", "late": "early"}
    assert references(subgroups) == expected | {"with": "without"}
    assert references(dict(reversed(subgroups.items()))) == references(subgroups)


def test_a_subgroup_without_a_counterpart_is_told_that_it_has_no_test():
    lone = study({"women": {"sex": "female"}})
    assert ["women" in each for each in check_study(lone).warnings] == [True]
    lone["subgroups"]["men"] = {"sex": "male"}
    assert check_study(lone).warnings == []
