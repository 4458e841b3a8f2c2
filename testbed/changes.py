"""A change to each setting of a study, and a CDM on which the changes matter.

`benchmarks/changed_settings.py` tries them all. `unchanged_settings` names any that is not here.
"""

import json
import shutil
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import numpy as np
import pyarrow.parquet as pq
from pydantic import BaseModel

from ohdsi_lite.cdm.cohorts.definitions import SetItem
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.run import pipeline as study_run
from ohdsi_lite.study.model import OwnEstimate, Study
from ohdsi_lite.study.plan import Plan
from ohdsi_lite.study.reading import parse_study, read_study
from testbed import timelines as t
from testbed.atlas_json import concept_set, item, new_users
from testbed.outputs import differing, stored, undrawn
from testbed.studies import CONTROLS, LONG_ERAS, OTHER_DRUGS, small_cdm

MILLIMOLAR = 8753
# These are rows of the files that a study names. A change to such a file stands for them.
_FILE_CONTENT = (RiskModel, SetItem, OwnEstimate)


def varied_cdm(people=700):
    """The small CDM with both sexes, short observation, repeated eras and every kind of record."""
    timelines, rng = small_cdm(people), np.random.default_rng(1)
    timelines.concept(MILLIMOLAR, "millimole per liter", "Unit")
    tables = timelines.tables
    for row, period in zip(tables["person"], tables["observation_period"], strict=True):
        row["gender_concept_id"] = int(rng.choice([t.MALE, t.FEMALE]))
        period["observation_period_start_date"] = t.to_date(rng.integers(-1000, -400))
        period["observation_period_end_date"] = t.to_date(rng.integers(300, 1000))
        person, days = t.Person(timelines, row["person_id"]), rng.integers(-500, 600, 7)
        person.visit(t.INPATIENT, days[0], days[0] + 300).procedure(t.BIOPSY, days[1])
        person.observation(t.SMOKING, days[2]).device(t.STENT, days[3])
        value, unit = float(rng.integers(3, 12)), int(rng.choice([0, MILLIMOLAR]))
        person.measurement(t.GLUCOSE, days[4] - 300, value_as_number=value, unit_concept_id=unit)
        person.condition(int(rng.choice([t.ANGIOEDEMA, *CONTROLS[:5]])), days[5])
        if rng.random() < 0.3:
            person.drug(int(rng.choice([t.RAMIPRIL, t.THIAZIDE_TABLET])), days[6], days[6] + 60)
        dates = {"cohort_start_date": t.to_date(days[1]), "cohort_end_date": t.to_date(days[1])}
        number = row["person_id"]
        timelines.add("cohort", cohort_definition_id=number % 2, subject_id=number, **dates)
    return timelines


QUERY = (
    "SELECT person_id AS subject_id, condition_start_date AS cohort_start_date "
    "FROM condition_occurrence WHERE condition_concept_id = {}"
)
MODEL = {
    "horizon": 1,
    "baseline_hazard": {"time": [0.5, 1], "cumulative": [0.02, 0.04]},
    "predictors": {name: {"coefficients": [0.01]} for name in ("age", "sex", "asthma", "glucose")},
}
COHORTS = {
    "ace": {"drugs": [t.ACE_INHIBITORS]},
    "thiazide": {"drugs": [t.THIAZIDE]},
    "other": {"drugs": OTHER_DRUGS[:6]},
    "angioedema": {"conditions": [t.ANGIOEDEMA]},
    "asthma": {"conditions": [t.ASTHMA]},
    "biopsy": {"procedures": [t.BIOPSY]},
    "glucose": {"measurements": [t.GLUCOSE]},
}
SYNTHESIS = {"positive_effect_sizes": [2], "min_events_to_model": 10, "min_events_to_inject": 5}
QUESTION = {"target": "ace", "comparator": "thiazide", "outcomes": ["angioedema"]}
PREDICTION = {
    "model": "model.json",
    "cohort": "ace",
    "outcome": "angioedema",
    "horizon_days": 365,
    "model_time_unit": "years",
    "predictors": {
        "age": {"kind": "age"},
        "sex": {"kind": "sex", "male": 1, "female": 0},
        "asthma": {"kind": "record", "cohort": "asthma"},
        "glucose": {
            "kind": "measurement",
            "cohort": "glucose",
            "units": [0],
            "between": [1, 40],
            "missing": 5,
        },
    },
}
INCIDENCE = {
    "targets": ["ace"],
    "outcomes": [{"cohort": "angioedema"}],
    "times_at_risk": [{"end": "cohort_start + 365"}],
    "subgroups": [{"cohort": "other"}],
    "strata": ["age"],
}
PAIRS = [
    {"target": drug, "comparator": drug + 1, "outcome_id": t.ANGIOEDEMA, "stratum": "all"}
    for drug in OTHER_DRUGS[::2]
]


def study_of(*designs):
    return {
        "blind": False,
        "cohorts": COHORTS,
        "questions": [QUESTION],
        "controls": {"negative_outcomes": CONTROLS[:5], **SYNTHESIS},
        "analyses": {name: {"design": name} | LONG_ERAS.get(name, {}) for name in designs},
    }


# Beside a study's own keys, `files` holds the name and text of the files that it names, and `lost`
# a table of the CDM that lacks every third row.
STUDIES = {design: study_of(design) for design in DESIGNS} | {
    "prediction": {
        "cohorts": COHORTS,
        "predictions": {"risk": PREDICTION},
        "files": {"model": ("model.json", json.dumps(MODEL))},
    },
    "incidence": {"cohorts": COHORTS, "incidence": {"rates": INCIDENCE}},
    "benchmark": {
        "cohorts": COHORTS,
        "benchmark": {"reference_set": PAIRS},
        "controls": SYNTHESIS,
        "analyses": {name: {"design": "self_controlled_cohort"} for name in ("first", "second")},
    },
}


@dataclass(frozen=True)
class Change:
    """In one of `STUDIES`, once `given` is set, `path` takes `value`. None removes it."""

    study: str
    path: str
    value: Any
    given: dict[str, Any] = field(default_factory=dict)

    def __str__(self):
        return f"{self.study}: {self.path} = {self.value!s:.50}"

    @property
    def before(self):
        return _edited(STUDIES[self.study], self.given)

    @property
    def after(self):
        return _edited(self.before, {self.path: self.value})


def _of_own_covariates(design):
    glucose = {"measurements": [t.GLUCOSE], "units": [MILLIMOLAR]}
    own = {"covariates.values": {"glucose": glucose}}
    yield from _of_design(design, {"covariates.age": True, "balance.unused_values": False} | own)
    yield from _of_design(design, {"propensity.force": ["glucose"]}, own)
    values = {"measurements": [t.GLUCOSE, t.BIOPSY], "units": [0], "between": [4, 9]}
    values |= {"days": 99, "gap_days": 99}
    forced = own | {"propensity.force": ["glucose"]}
    yield from _of_design(
        design, {f"covariates.values.glucose.{k}": v for k, v in values.items()}, forced
    )


def _edited(study, edits):
    study = json.loads(json.dumps(study))
    for path, value in edits.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        table = study
        for key in parents:
            table = table[key] if isinstance(table, list) else table.setdefault(key, {})
        table[last] = deepcopy(value)
    return study


def write_study(study, folder):
    for name, text in study.get("files", {}).values():
        (folder / name).write_text(text)
    keys = [key for key in study if key not in ("files", "lost")]
    (folder / "study.toml").write_text("".join(f"{key} = {_toml(study[key])}\n" for key in keys))
    return folder / "study.toml"


def _toml(value):
    if isinstance(value, dict):
        pairs = (f'"{key}" = {_toml(each)}' for key, each in value.items() if each is not None)
        return f"{{ {', '.join(pairs)} }}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def _under(study, prefix, values, given=None):
    return [Change(study, f"{prefix}{key}", each, given or {}) for key, each in values.items()]


def _of_design(design, values, given=None):
    prefix = f"analyses.{design}."
    return _under(design, prefix, values, {prefix + key: v for key, v in (given or {}).items()})


def _of_the_sample(design):
    values = {f"analyses.{design}.sample_{key}": n for key, n in (("size", 50), ("per_user", 1))}
    for path, value in values.items():
        others = {key: each for key, each in values.items() if key != path}
        yield Change(design, path, value, others | {"cohorts.ace.drugs": OTHER_DRUGS[:1]})


def _of_every_design(design):
    values = {
        "washout_days": 700,
        "min_age": 50,
        "max_age": 70,
        "sex": "female",
        "study_start": "2019-10-01",
        "study_end": "2020-09-01",
        "covariates.include": ["demographics"],
        "time_at_risk.start": "cohort_start + 30",
        "time_at_risk.end": "cohort_end + 90",
    }
    in_asthma = {"questions.0.nesting": "asthma"}
    return [
        *_of_design(design, values),
        *(() if DESIGNS[design].needs_comparator else _of_the_sample(design)),
        Change(design, f"analyses.{design}.nested", False, in_asthma),
        Change(design, f"analyses.{design}.primary", True),
        Change(design, "seed", 2),
        Change(design, "controls.negative_outcomes", CONTROLS[1:7]),
        Change(design, "cohorts.ace.drugs", [t.LISINOPRIL]),
    ]


def _of_the_cohort_method():
    design = "cohort_method"
    yield from _of_design(
        design,
        {
            "design": "sccs",
            "first_exposure_only": False,
            "in_both_cohorts": "remove",
            "common_period": True,
            "remove_prior_outcomes": False,
            "prior_outcome_days": 30,
            "prior_outcomes_before_observation": True,
            "time_at_risk.min_days": 150,
            "time_at_risk.max_days": 150,
            "adjustment": {"method": "none"},
            "outcome_model": "poisson",
            "outcome_covariates": True,
            "risk_horizons": [60],
            "covariates.exclude": [t.LUNG_DISEASE],
            "covariates.exclude_ids": [t.ASTHMA * 1000 + 210],
            "covariates.long_term_days": 100,
            "covariates.short_term_days": 10,
            "time_at_risk.end": "observation_end",
            "max_entries": 100,
            "second_pass.common_period": True,
            "second_pass.washout_days": 700,
            "propensity.variance": 1.0,
            "propensity.folds": 3,
            "propensity.repeats": 3,
            "propensity.max_rows": 100,
            "propensity.fit_on": "each_outcome",
            "propensity.only_ids": [t.FEMALE * 1000 + 1],
            "propensity.exclude_ids": [t.ASTHMA * 1000 + 210],
            "balance.outcomes": "none",
            **{
                f"balance.{where}.{key}": [value]
                for where in ("overall", "per_outcome")
                for key, value in (("analyses", 3), ("ids", t.FEMALE * 1000 + 1))
            },
            "covariates.analyses": [1, 102, 403],
            "covariates.gap_days": 20,
            "covariates.exclude_exposures": False,
            "covariates.only": [t.LUNG_DISEASE],
            "covariates.only_ids": [t.ASTHMA * 1000 + 210],
        },
    )
    for key in ("exclude", "only"):
        given = {f"covariates.{key}": [t.LUNG_DISEASE]}
        yield from _of_design(design, {f"covariates.{key}_descendants": False}, given)
    of_cohort = {f"analyses.{design}.covariates.cohorts": [{"cohort": "asthma"}]}
    of_cohort |= {"cohorts.asthma.cohort_id": 7, "cohorts.biopsy.cohort_id": 8}
    values = {"cohort": "biopsy", "analysis": 151, "days": 99, "gap_days": 99, "count": True}
    yield from _under(design, f"analyses.{design}.covariates.cohorts.0.", values, of_cohort)
    yield from _of_own_covariates(design)
    overlapping = {"controls.negative_outcomes": [*CONTROLS[:5], t.ANGIOEDEMA]}
    yield Change(design, "controls.overlapping", "as_outcome", overlapping)
    medium = {"covariates.analyses": [211]}
    yield from _of_design(design, {"covariates.medium_term_days": 50}, medium)
    repeated = {"first_exposure_only": False, "time_at_risk.end": "cohort_end + 900"}
    yield from _of_design(design, {"cut_overlaps": False}, repeated)
    repeated |= {"in_both_cohorts": "keep_all", "time_at_risk.start": "cohort_end"}
    values = {"second_pass.first_exposure_only": True, "second_pass.in_both_cohorts": "earliest"}
    yield from _of_design(design, values | {"next_window": "by_offset"}, repeated)
    telling = {"covariates.exclude_exposures": False}
    yield from _of_design(design, {"propensity.check_correlation": False}, telling)
    sets = {"adjustment": {"method": "match", "max_ratio": 3, "conditional": False}}
    values = {"caliper_scale": "score", "reverse": True, "weighted": False}
    yield from _of_design(design, {f"adjustment.{key}": v for key, v in values.items()}, sets)
    women = {"exact": [t.FEMALE * 1000 + 1]}
    for table, method, values in [
        ("adjustment", "match", {"max_ratio": 3, "caliper": 0.001, "conditional": True} | women),
        ("adjustment", "stratify", {"strata": 3, "quantiles_of": "target"} | women),
        ("adjustment", "weight", {"estimand": "ate", "max_weight": 0.5, "robust": False}),
        ("trimming", "asymmetric", {"method": "symmetric", "fraction": 0.2}),
        ("trimming", "preference", {"lower": 0.4, "upper": 0.6}),
        ("trimming", "weight", {"max_weight": 0.6}),
    ]:
        given = {"adjustment": {"method": method if table == "adjustment" else "weight"}}
        changed = {f"{table}.{key}": value for key, value in values.items()}
        yield from _of_design(design, changed, given | {table: {"method": method}})


def _of_the_case_designs():
    exposure = {"first_exposure_only": True, "first_outcome_only": False}
    matching = exposure | {"controls_per_case": 2, "match_on_sex": False, "age_caliper_years": 9}
    limits = {
        "max_pre_exposure_ratio": 3,
        "max_end_of_observation_ratio": 3,
        "max_time_trend_ratio": 3,
        "max_outcome_prevalence": 0.9,
        "first_outcome_only": False,
    }
    dates = {"start": "2018-01-01", "end": "2019-06-30"}
    history = {"history": dates, "age_band_years": 20, "max_earlier_rate_ratio": 3}
    yield from _of_design("historical_comparator", exposure | history | {"max_time_trend_ratio": 3})
    moved = {"history.start": "2019-01-01", "history.end": "2019-09-30"}
    yield from _of_design("historical_comparator", moved, {"history": dates})
    before = {"control_window": {"start": "cohort_start - 200", "end": "cohort_start - 15"}}
    moved = {"control_window.start": "cohort_start - 99", "control_window.end": "cohort_start - 50"}
    yield from _of_design("self_controlled_risk_interval", exposure | limits | moved, before)
    yield from _of_design("case_control", matching | {"max_case_balance_ratio": 3})
    yield from _of_design("case_crossover", matching, {"time_control": True})
    yield from _of_design(
        "case_crossover",
        {"control_days_before": 200, "time_control": True, "max_exposure_trend_ratio": 3},
    )
    yield from _of_design(
        "sccs",
        limits
        | {
            "further_windows.after": {"start": "cohort_end + 1", "end": "cohort_end + 90"},
            "pre_exposure_days": [90],
            "end_of_observation_days": 90,
            "splines": ["age"],
            "spline_knots": 4,
            "spline_penalty": "lasso",
            "spline_cases": 20,
            "max_cases": 50,
            "exposure_period": True,
            "known_sex": True,
            "other_exposures": True,
            "event_dependent_observation": True,
        },
    )
    yield from _of_design("sccs", {"spline_variance": 0.5}, {"spline_penalty": "lasso"})
    yield from _of_design("sccs", {"rounded_ages": True}, {"min_age": 61})
    yield from _of_design("sccs", {"covariates.exclude": OTHER_DRUGS}, {"other_exposures": True})
    yield from _of_design(
        "self_controlled_cohort",
        limits
        | {
            "first_exposure_only": False,
            "unexposed_time.days": 100,
            "unexposed_time.plus_exposure_length": True,
            "unexposed_time.gap_days": 60,
            "fully_observed": True,
            "min_follow_up_days": 500,
        },
        {"unexposed_time.days": 200},
    )


def _of_the_study():
    study = "cohort_method"
    yield from _under(
        study,
        "",
        {
            "title": "Another title",
            "blind": True,
            "questions.0.target": "other",
            "questions.0.comparator": "other",
            "questions.0.nesting": "asthma",
            "questions.0.outcomes": ["biopsy", "angioedema"],
            "questions": [QUESTION, QUESTION | {"target": "other"}],
            "analyses.added": {"design": "case_control"},
            "controls.positive_effect_sizes": [1.5, 2],
            "controls.outcome_set": [{"concept_id": CONTROLS[0], "excluded": True}],
            "controls.min_events_to_model": 200,
            "controls.min_events_to_inject": 100,
            "calibration.method": "ml",
            "calibration.error_model": "variance",
            "diagnostics.max_sdm": 0.01,
            "diagnostics.balance_rule": "plain",
            "diagnostics.balance_alpha": 0.99,
            "diagnostics.equipoise_rule": "pooled",
            "diagnostics.min_equipoise": 0.99,
            "diagnostics.max_generalizability_sdm": 0.01,
            "diagnostics.max_mdrr": 1.1,
            "diagnostics.max_ease": 0.01,
            "pooling.max_i2": 0.4,
            "pooling.max_tau": 0.69,
            "cohorts.ace.gap_days": 300,
            "cohorts.ace.exclude": [t.RAMIPRIL],
            "cohorts.angioedema.conditions": [t.ANGIOEDEMA, CONTROLS[-1]],
            "cohorts.angioedema.procedures": [t.BIOPSY],
            "cohorts.angioedema.measurements": [t.GLUCOSE],
            "cohorts.angioedema.observations": [t.SMOKING],
            "cohorts.angioedema.devices": [t.STENT],
            "cohorts.angioedema.concepts": [CONTROLS[-1]],
            "cohorts.angioedema.visits": [t.INPATIENT],
            "lost": "drug_exposure",
        },
    )
    yield from (Change(study, "lost", table) for table in ("concept_ancestor", "person"))
    exposures = [{key: pair[key] for key in ("target", "comparator")} for pair in PAIRS[:5]]
    yield from _under(
        study,
        "",
        {
            "calibration.controls": "exposures",
            "controls.negative_exposures.0.target": OTHER_DRUGS[-1],
            "controls.negative_exposures.0.comparator": OTHER_DRUGS[-1],
            "controls.negative_exposures.0.nesting": t.ASTHMA,
            "controls.negative_exposures.0.outcome": "angioedema",
        },
        {"controls.negative_exposures": exposures, "controls.positive_effect_sizes": []},
    )
    site_table = {"cohorts.angioedema": {"table": "cohort", "id": 0}}
    values = {"cohorts.angioedema.table": "main.cohort", "cohorts.angioedema.id": 1}
    yield from _under(study, "", values | {"lost": "cohort"}, site_table)
    as_arm = {"cohorts.thiazide": {"table": "cohort", "id": 0, "defined_by": []}}
    yield Change(study, "cohorts.thiazide.defined_by", [t.SMOKING], as_arm)
    inline = {"cohorts.angioedema": {"sql": {"text": QUERY.format(t.ANGIOEDEMA)}}}
    yield Change(study, "cohorts.angioedema.sql.text", QUERY.format(CONTROLS[-1]), inline)
    as_set = {"cohorts.ace": {"sets": {"drugs": [{"concept_id": t.RAMIPRIL}]}}}
    yield Change(study, "cohorts.ace.sets.drugs", [{"concept_id": t.LISINOPRIL_TABLET}], as_set)
    inline = {"cohorts.ace": {"atlas": new_users()}}
    yield Change(study, "cohorts.ace.atlas.InclusionRules", [], inline)


def _of_questions():
    study, own = "cohort_method", "questions.0.outcome_settings.angioedema."
    yield from _under(
        study,
        "",
        {
            "questions.0.label": "A label",
            "questions.0.negative_outcomes": [*CONTROLS[2:7], "biopsy"],
            "questions.0.exclude_covariates": [t.LUNG_DISEASE],
            "questions.0.include_covariates": [t.LUNG_DISEASE],
            f"{own}prior_outcome_days": 30,
            f"{own}time_at_risk.start": "cohort_start + 30",
            f"{own}time_at_risk.end": "cohort_end + 90",
            f"analyses.{study}.diagnostics.max_mdrr": 1.1,
        },
    )
    two = {
        "questions": [QUESTION, QUESTION | {"target": "other"}],
        "analyses.b": {"design": "sccs"},
    }
    values = {
        "questions.0.analyses": ["b"],
        f"{own}analyses": ["b"],
        "questions.0.min_arm_size": 900,
    }
    yield from _under(study, "", values, two)
    for design in DESIGNS:
        yield from _of_design(design, {"label": "A label", "id": 7, "diagnostics.max_ease": 0.01})


def _of_cohorts():
    study, first = "cohort_method", {"occurrence": "first"}
    narrower = {"descendants": False, "tables": ["observation"], **first}
    yield from _under(study, "controls.", narrower)
    yield from _under(
        study, "cohorts.angioedema.", narrower, {"cohorts.angioedema": {"concepts": [291]}}
    )
    yield from _under(study, "cohorts.ace.", {"label": "ACE inhibitors", "cohort_id": 7})
    given = {"cohorts.all": COHORTS["ace"], "cohorts.ace": {"subset_of": "all", "keep": [{}]}}
    yield Change(study, "cohorts.ace.subset_of", "other", given)
    yield Change(study, "cohorts.all.drugs", [t.LISINOPRIL], given)
    step = {
        "entry": "last",
        "min_age": 50,
        "max_age": 70,
        "sex": "female",
        "race": [8527],
        "ethnicity": [38003563],
        "observed_days_before": 700,
        "observed_days_after": 500,
        "start_from": "2019-10-01",
        "start_to": "2020-03-01",
        "min_duration_days": 200,
        "in_any": ["asthma"],
        "in_all": ["asthma", "biopsy"],
    }
    yield from _under(study, "cohorts.ace.keep.0.", step, given)
    given = given | {"cohorts.ace.keep": [{"in_any": ["other"], "windows": [{"last_day": 0}]}]}
    yield Change(study, "cohorts.ace.keep.0.negate", True, given)
    window = {"other": "end", "since": "end", "first_day": -200, "last_day": 200, "negate": True}
    yield from _under(study, "cohorts.ace.keep.0.windows.0.", window, given)


def _of_files():
    def listed(concepts):
        return "".join(f"{each}\n" for each in ["concept_id", *concepts])

    def as_set(concept):
        return json.dumps(concept_set(item(concept)))

    for path, named, name, texts in [
        ("controls.negative_outcomes", "a.csv", "a.csv", map(listed, [CONTROLS[:5], CONTROLS[7:]])),
        ("cohorts.angioedema", {"sql": "a.sql"}, "a.sql", map(QUERY.format, [310, CONTROLS[-1]])),
        ("cohorts.ace.drugs", "a.json", "a.json", map(as_set, [t.ACE_INHIBITORS, t.LISINOPRIL])),
        (
            "cohorts.ace",
            {"atlas": "a.json"},
            "a.json",
            map(json.dumps, [new_users(), new_users(InclusionRules=[])]),
        ),
    ]:
        before, after = ([name, text] for text in texts)
        yield Change("cohort_method", "files.a", after, {path: named, "files.a": before})
    other = _edited(MODEL, {"predictors.age.coefficients": [0.02]})
    yield Change("prediction", "files.model", ["model.json", json.dumps(other)])


def _of_predictions():
    prefix = "predictions.risk."
    yield from _under(
        "prediction",
        prefix,
        {
            "model": _edited(MODEL, {"predictors.asthma.coefficients": [1]}),
            "cohort": "thiazide",
            "outcome": "biopsy",
            "horizon_days": 360,
            "model_horizon": 0.99,
            "threshold": 0.08,
            "washout_days": 700,
            "remove_prior_outcomes": False,
            "predictors.sex.male": 2,
            "predictors.sex.female": 2,
            "predictors.asthma.cohort": "biopsy",
            "predictors.asthma.lookback_days": 10,
            "predictors.asthma.present": 2,
            "predictors.asthma.absent": 2,
            "predictors.glucose.lookback_days": 100,
            "predictors.glucose.units": [0, MILLIMOLAR],
            "predictors.glucose.between": [5, 9],
            "predictors.glucose.missing": "exclude",
        },
    )
    yield Change("prediction", "cohorts.asthma.conditions", [CONTROLS[0]])


def _of_subgroups():
    values = {
        "sex": "male",
        "min_age": 45,
        "max_age": 55,
        "study_start": f"{t.to_date(0)}",
        "study_end": f"{t.to_date(0)}",
        "covariate": t.FEMALE * 1000 + 1,
        "without_covariate": t.FEMALE * 1000 + 1,
        "cohort": "asthma",
        "without_cohort": "asthma",
        "label": "Adults",
    }
    given = {"subgroups.some": {"min_age": 18}}
    for key, value in values.items():
        yield Change("cohort_method", f"subgroups.some.{key}", value, given)
    given = given | {"analyses.other": {"same_as": "cohort_method"}}
    yield Change("cohort_method", "subgroups.some.analyses", ["other"], given)


def _of_surveillance():
    dates = [f"{t.to_date(day)}" for day in (200, 500, 800)]
    given = {"blind": False, "surveillance": {"looks": dates[:2]}}
    values = {"looks": dates, "alpha": 0.2, "minimum_events": 50, "expected_events": 5_000}
    for key, value in values.items():
        yield Change("cohort_method", f"surveillance.{key}", value, given)


def _of_incidence():
    values = {
        "targets": ["thiazide"],
        "outcomes.0.cohort": "asthma",
        "outcomes.0.label": "Swelling",
        "outcomes.0.clean_window_days": 200,
        "outcomes.0.exclude": "other",
        "outcomes.0.id": 7,
        "times_at_risk.0.start": "cohort_start + 30",
        "times_at_risk.0.end": "cohort_end",
        "times_at_risk.0.id": 7,
        "subgroups.0.cohort": "thiazide",
        "subgroups.0.label": "Also treated",
        "subgroups.0.id": 7,
        "strata": ["sex", "year"],
        "age_breaks": [65],
        "study_start": "2020-01-01",
        "study_end": "2020-09-01",
    }
    return _under("incidence", "incidence.rates.", values)


def _of_benchmarks():
    study = parse_study(STUDIES["benchmark"], Path()).finish()
    own = {"question_id": Plan(study, {}, []).questions[0].id, "log_rr": 0.1, "se_log_rr": 0.1}
    yield from _under(
        "benchmark",
        "benchmark.",
        {
            "max_mdrr": 9,
            "export_like": "second",
            "outcomes": {"310": "biopsy"},
            "own_methods.own": [own],
        },
    )
    pair = {"target": t.LISINOPRIL, "comparator": t.THIAZIDE, "nesting": t.ASTHMA}
    pair |= {"outcome_id": CONTROLS[0], "stratum": "other", "believed_effect": True}
    pair |= {f"{role}_name": "Named" for role in ("target", "comparator", "nesting", "outcome")}
    yield from _under("benchmark", "benchmark.reference_set.0.", pair)


CHANGES = [
    *(change for design in DESIGNS for change in _of_every_design(design)),
    *_of_the_cohort_method(),
    *_of_the_case_designs(),
    *_of_the_study(),
    *_of_questions(),
    *_of_cohorts(),
    *_of_files(),
    *_of_predictions(),
    *_of_incidence(),
    *_of_subgroups(),
    *_of_surveillance(),
    *_of_benchmarks(),
]
# No valid study differs from another in only this: other settings fix its value.
NEVER_ALONE = {
    "CohortDefinition.death",
    "PredictionSettings.model_time_unit",
    "PredictorSource.kind",
    "Study.specification",
}


# These are refused on a CDM. tests/plain/ changes them.
NEVER_ALONE |= {
    *(f"CohortDefinition.{key}" for key in ("exposure", "outcome")),
    *(f"CovariateSettings.{k}" for k in ("columns", "exclude_columns", "categories", "trusted")),
    *("PropensitySettings.column", "Weighting.column"),
}


def run_undrawn(study, cdm, out, threads=1):
    with undrawn():
        study_run.run_study(study, cdm=cdm, out=out, threads=threads)


class Trials:
    def __init__(self, folder):
        self._folder, self._finished = folder, {}
        self._whole = varied_cdm().write(folder / "whole")

    def results(self, change):
        """Before the change, after it in the same folder, and after it in a new one."""
        key, resumed, fresh = repr(change.before), self._folder / "resumed", self._folder / "fresh"
        if key not in self._finished:
            self._finished[key] = self._folder / f"before{len(self._finished)}"
            self._run(change.before, self._finished[key])
        for out in (resumed, fresh):
            shutil.rmtree(out, ignore_errors=True)
        before = stored(shutil.copytree(self._finished[key], resumed))
        return before, self._run(change.after, resumed), self._run(change.after, fresh)

    def _run(self, study, out):
        cdm = shutil.copytree(self._whole, self._folder / "cdm", dirs_exist_ok=True)
        if table := study.get("lost"):
            rows = pq.read_table(cdm / f"{table}.parquet")
            pq.write_table(rows.filter(np.arange(len(rows)) % 3 < 2), cdm / f"{table}.parquet")
        run_undrawn(write_study(study, self._folder), cdm, out)
        return stored(out)


def moved(before, after):
    """Whether more differs than the description of the study."""
    names = set(before) - {"study", "analysis"}
    unlabelled = (
        {n: tables[n].drop(columns="protocol_hash") for n in names} for tables in (before, after)
    )
    return bool(differing(*unlabelled))


def parsed(study, folder):
    return read_study(write_study(study, folder)).finish()


def unchanged_settings(folder):
    """The settings of the models that none of `CHANGES` reaches."""
    reached = {each for c in CHANGES for each in _along(parsed(c.after, folder), c.path.split("."))}
    return sorted(set(_settings_of(Study)) - reached - NEVER_ALONE)


def _along(value, keys):
    for key in keys:
        if isinstance(value, BaseModel) and key in type(value).model_fields:
            yield f"{type(value).__name__}.{key}"
            value = getattr(value, key)
        elif isinstance(value, dict | list):
            value = value[int(key)] if isinstance(value, list) else value[key]


def _settings_of(kind):
    if kind is AnalysisSettings:
        for design in DESIGNS.values():
            yield from _settings_of(design.settings)
    elif get_origin(kind):
        for each in get_args(kind):
            yield from _settings_of(each)
    elif isinstance(kind, type) and issubclass(kind, BaseModel) and kind not in _FILE_CONTENT:
        for name, setting in kind.model_fields.items():
            annotation = setting.annotation
            if get_origin(annotation) is not Literal or len(get_args(annotation)) > 1:
                yield f"{kind.__name__}.{name}"
                yield from _settings_of(annotation)
