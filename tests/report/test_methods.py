"""The methods section follows the settings: each one that is changed changes the text."""

import json
from types import SimpleNamespace

import pytest

from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.study.methods_text import blinding, study_methods
from ohdsi_lite.study.model import Study

ASKED = {
    "questions": [{"target": "new", "comparator": "old", "nesting": "ill", "outcomes": ["harm"]}],
    "controls": {"negative_outcomes": [1, 2, 3]},
}
# Values other than any design's default. A flag is simply turned over.
OTHER = {
    "min_age": [18],
    "max_age": [65],
    "sex": ["male", "female"],
    "study_start": ["2010-01-01"],
    "study_end": ["2019-12-31"],
    "washout_days": [0, 180],
    "covariates": [
        {"include": ["drugs"]},
        {"exclude": [7]},
        {"exclude_ids": [7]},
        {"long_term_days": 180},
        {"short_term_days": 7},
        {"analyses": [1, 103]},
        {"analyses": [1, 103], "medium_term_days": 90},
        {"gap_days": 1},
        {"cohorts": [{"cohort": "ill"}]},
        {"exclude": [7], "exclude_descendants": False},
        {"exclude_exposures": False},
        {"only": [7]},
        {"only": [7], "only_descendants": False},
        {"only_ids": [7]},
    ],
    "time_at_risk": [{"start": "cohort_start + 7"}, {"end": "cohort_end - 7"}],
    "in_both_cohorts": ["keep_first", "remove", "keep_all"],
    "prior_outcome_days": [365],
    "max_entries": [1000],
    "next_window": ["by_offset"],
    "second_pass": [
        *({key: True} for key in ("first_exposure_only", "common_period")),
        *({"in_both_cohorts": each} for each in ("earliest", "remove")),
        {"washout_days": 30},
    ],
    "propensity": [
        *({"fit_on": each} for each in ("entries", "each_outcome")),
        *({key: 12} for key in ("variance", "folds", "repeats", "max_rows")),
        *({key: [7]} for key in ("only_ids", "exclude_ids")),
        {"check_correlation": False},
    ],
    "balance": [
        *(
            {where: {key: [7]}}
            for where in ("overall", "per_outcome")
            for key in ("analyses", "ids")
        ),
        *({"outcomes": each} for each in ("of_interest", "none")),
    ],
    "trimming": [
        *({"method": each} for each in ("symmetric", "asymmetric", "reverse_asymmetric", "tails")),
        {"method": "symmetric", "fraction": 0.1},
        {"method": "preference"},
    ],
    "adjustment": [
        *({"method": each} for each in ("none", "stratify", "weight")),
        *({"method": "match"} | each for each in ({"max_ratio": 4}, {"conditional": True})),
        *({"method": "match", "caliper": each} for each in (0.0, 0.1)),
        *({"method": "weight", "estimand": each} for each in ("ate", "overlap")),
        {"method": "weight", "max_weight": 10.0},
        {"method": "stratify", "strata": 5},
        {"method": "stratify", "quantiles_of": "target"},
        *({"method": each, "exact": [7]} for each in ("match", "stratify")),
        *({"method": "match", "caliper_scale": each} for each in ("sd", "score")),
        {"method": "match", "reverse": True},
        {"method": "match", "max_ratio": 4, "conditional": False, "weighted": False},
        {"method": "weight", "robust": False},
    ],
    "outcome_model": ["poisson", "logistic"],
    "risk_horizons": [[], [180]],
    "further_windows": [{"after": {"start": "cohort_end + 1", "end": "cohort_end + 30"}}],
    "pre_exposure_days": [[], [60, 30]],
    "end_of_observation_days": [0, 14],
    "splines": [[], ["age"]],
    "spline_knots": [7],
    "spline_penalty": ["lasso"],
    "spline_variance": [0.1],
    "spline_cases": [500],
    "sample_size": [0, 500],
    "sample_per_user": [3],
    "max_cases": [500],
    "label": ["On treatment"],
    "id": [7],
    "diagnostics": [{"max_mdrr": float("inf")}, {"max_ease": 0.5}],
    "unexposed_time": [{"days": 90}, {"days": 90, "plus_exposure_length": True}, {"gap_days": 30}],
    "min_follow_up_days": [183],
    "controls_per_case": [2],
    "age_caliper_years": [5.0],
    "control_days_before": [180],
    "history": [{"start": "2017-01-01", "end": "2019-12-31"}],
    "age_band_years": [10],
    "control_window": [{"start": "cohort_start - 43", "end": "cohort_start - 15"}],
    "max_outcome_prevalence": [0.2],
}


def written(*analyses, **tables):
    parsed = {
        name: DESIGNS[each["design"]].settings.model_validate(each)
        for name, each in zip("abc", analyses, strict=False)
    }
    protocol = Study.model_validate(ASKED | tables | {"analyses": parsed}).to_json()
    return "\n".join(study_methods(json.loads(protocol)))


def other_values(key, field):
    if isinstance(field.default, bool):
        return [not field.default]
    return [3.0] if key.endswith("_ratio") else OTHER[key]


@pytest.mark.parametrize("design", DESIGNS)
def test_every_setting_of_a_design_has_words_of_its_own(design):
    fields = DESIGNS[design].settings.model_fields
    changes = [{k: v} for k in fields.keys() - {"design"} for v in other_values(k, fields[k])]
    changes = [c | {"spline_penalty": "lasso"} if "spline_variance" in c else c for c in changes]
    texts = [written({"design": design} | change) for change in [{}, *changes]]
    assert len(set(texts)) == len(texts)
    assert not any(sign in text for text in texts for sign in ("None", "_", "{", "  ", ".."))


def test_the_studys_own_tables_have_words_too():
    limits = {"max_sdm": 0.2, "min_equipoise": 0.5, "max_mdrr": 4.0, "max_ease": 0.1}
    limits |= {"balance_rule": "plain", "max_generalizability_sdm": 0.3}
    limits |= {"balance_alpha": 0.01, "equipoise_rule": "pooled"}
    fits = [("method", "ml"), ("error_model", "variance"), ("error_model", "log-sd")]
    controls = {"positive_effect_sizes": [], "min_events_to_model": 50, "min_events_to_inject": 9}
    controls |= {"negative_exposures": [5], "negative_outcomes": []}
    changes = [
        *({"diagnostics": {key: value}} for key, value in limits.items()),
        *({"calibration": {key: value}} for key, value in fits),
        *({"controls": ASKED["controls"] | {key: value}} for key, value in controls.items()),
    ]
    texts = [written({"design": "cohort_method"}, **change) for change in [{}, *changes]]
    assert len(set(texts)) == len(texts)
    assert "no estimate was calibrated" in texts[-1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"design": "cohort_method", "time_at_risk": {"end": "cohort_end + 30", "max_days": 90}},
            "from the first day of exposure to 30 days after the last day of exposure, and stopped "
            "early at death or when observation ended or 90 days after it began",
        ),
        (
            {"design": "cohort_method", "adjustment": {"method": "match", "max_ratio": 4}},
            "Cox model of the time to the first outcome, conditional on the matched sets",
        ),
        (
            {"design": "sccs", "pre_exposure_days": [30, 60]},
            "days 60 to 31 before exposure, days 30 to 1 before exposure",
        ),
        (
            {"design": "self_controlled_cohort", "unexposed_time": {"days": 90, "gap_days": 30}},
            "lasted 90 days, and ended 31 days before the first day of exposure",
        ),
        (
            {"design": "case_control", "sex": "female", "min_age": 0, "match_on_sex": False},
            "only outcomes in females, at ages from 0 years",
        ),
        (
            {"design": "case_crossover", "washout_days": 0, "control_days_before": 180},
            "People needed 180 days of continuous observation",
        ),
    ],
)
def test_days_and_models_are_told_as_they_are_run(settings, words):
    assert words in written(settings)


def test_a_later_analysis_is_told_by_its_differences_even_where_it_drops_a_step():
    first = {"design": "cohort_method", "trimming": {"method": "preference"}}
    text = written(first, {"design": "sccs"}, {"design": "cohort_method"})
    assert "\nAnalysis “c” was as “a”, except as follows. Nobody was trimmed.\n" in text
    assert "Analysis “b”. In a self-controlled case series" in text


def test_blinding_is_told_as_it_happened():
    plain, forced, earlier = (
        SimpleNamespace(in_force=in_force, override=override)
        for in_force, override in ((True, False), (True, True), (False, False))
    )
    assert "still blinded" in blinding({"blind": True}, [])
    assert blinding({"blind": True}, [plain]).endswith("only for the analyses that failed none.")
    assert "including any that did not pass" in blinding({"blind": True}, [plain, forced])
    assert "under an earlier protocol" in blinding({"blind": True}, [earlier, plain])
    assert "was not blinded" in blinding({"blind": False}, [forced])
