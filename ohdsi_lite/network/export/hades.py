"""A site's masked estimates as the results tables of HADES's CohortMethod and SCCS."""

import json
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from ohdsi_lite.core import POWER, Check, Status, Verdict
from ohdsi_lite.errors import InputError
from ohdsi_lite.network.export.masking import ARMS
from ohdsi_lite.network.export.policy import EXPORT_POLICY
from ohdsi_lite.network.hades.model import (
    CASE_SERIES,
    COMPARING,
    COMPARISON,
    EFFECTS,
    MODEL,
    PAIR,
    STATUSES,
    Module,
    columns_of,
    comparison_id,
    series_id,
)
from ohdsi_lite.network.hades.specification import FIRST_TERM, Specification
from ohdsi_lite.results.verdict import unsound
from ohdsi_lite.store.tables import Tables

_QUESTION = ["analysis", "question_id"]
_ROLES = ("target", "comparator", "nesting", "outcome")
_SET = CASE_SERIES.key[1]
_ESTIMATORS = {"match": "att", "att": "att", "overlap": "ato"}
_WITHHELD_DAYS = -1
_ASKED = "What was asked. Nothing about patients."
_SOURCES = {
    "result": "estimate",
    "diagnostics_summary": "diagnostic",
    "likelihood_profile": "likelihood_profile",
    "attrition": "attrition",
}
DISCLOSES = dict.fromkeys(MODEL, _ASKED) | {
    f"{module.prefix}_{name}": EXPORT_POLICY[ours].discloses
    for module in (COMPARING, CASE_SERIES)
    for name, ours in _SOURCES.items()
}


def hades_tables(tables: Tables, minimum: int) -> Tables:
    """Of the cohort-method analyses, as CohortMethod 6 alone would write them."""
    written = Numbered(tables, minimum).comparison_tables()
    if not written:
        raise InputError("--format hades needs a cohort_method analysis. Leave out --format.")
    return {name: shaped(name, rows) for name, rows in written.items()}


def shaped(name: str, rows: pd.DataFrame, version: int = 6) -> pd.DataFrame:
    return rows.reindex(columns=[column.name for column in columns_of(name, version)])


class Numbered:
    """A site's masked tables, with HADES's ids. Those follow the protocol, so sites agree."""

    def __init__(self, tables: Tables, minimum: int) -> None:
        self.tables, self.study = tables, tables["study"].iloc[0]
        self.protocol: dict[str, Any] = json.loads(self.study.protocol)
        self.specification = Specification(self.protocol)
        # A count is required, and -n reads "fewer than n". The CDM's size bounds a withheld one.
        self.withheld = -(max(self.study.persons, 0) + minimum)
        controls = tables["cohort"].dropna(subset="concept_id")
        self.cohort_ids: dict[str, int] = dict(
            zip(controls.cohort, controls.concept_id, strict=True)
        )
        for place, (name, cohort) in enumerate(self.protocol["cohorts"].items(), 1):
            self.cohort_ids[name] = cohort.get("cohort_id", cohort.get("id", place))
        self.comparisons, self.series = self._comparisons(), self._series()

    def comparison_tables(self) -> Tables:
        if (rows := self.comparisons).empty:
            return {}
        ids, asked = self.ids(COMPARING, rows), pd.DataFrame(self.specification.comparisons())
        own = rows.assign(
            outcome_of_interest=rows.verdict.notna().astype(int), true_effect_size=rows.true_rr
        )
        asked = own if asked.empty else asked
        results = _effects(rows)
        for arm in ARMS:
            people = rows[f"{arm}_subjects"]
            of_parents = people.set_axis(pd.MultiIndex.from_frame(rows[_QUESTION]))
            parents = pd.MultiIndex.from_frame(rows[["analysis", "parent_id"]])
            people = people.fillna(of_parents.reindex(parents).set_axis(rows.index))
            results[f"{arm}_subjects"] = people.fillna(self.withheld)
            results[f"{arm}_outcomes"] = rows[f"{arm}_outcomes"].fillna(self.withheld)
            results[f"{arm}_days"] = rows[f"{arm}_days"].fillna(_WITHHELD_DAYS)
        steps = self.tables["attrition"].merge(ids).rename(columns={"step": "sequence_number"})
        by_arm = [
            steps.assign(exposure_id=steps[f"{arm}_id"], subjects=steps[f"{arm}_subjects"])
            for arm in ARMS
        ]
        return self._common(COMPARING, rows) | {
            "cm_target_comparator": asked.drop_duplicates(COMPARISON),
            "cm_target_comparator_outcome": asked.drop_duplicates(COMPARING.key[1:]),
            "cm_result": results,
            "cm_attrition": pd.concat(by_arm).dropna(subset="subjects"),
        }

    def series_tables(self) -> Tables:
        if (rows := self.series).empty:
            return {}
        asked = pd.DataFrame(self.specification.series())
        asked = rows if asked.empty else asked
        inside, outside = (rows[f"{arm}_outcomes"] for arm in ARMS)
        sign = np.where((np.minimum(inside, outside) < 0).fillna(False), -1, 1)
        results = _effects(rows).assign(
            outcome_subjects=rows.comparator_subjects.fillna(self.withheld),
            outcome_events=(sign * (inside.abs() + outside.abs())).fillna(self.withheld),
            covariate_subjects=rows.target_subjects.fillna(self.withheld),
            covariate_outcomes=inside.fillna(self.withheld),
            covariate_days=rows.target_days.fillna(_WITHHELD_DAYS),
            observed_days=(rows.target_days + rows.comparator_days).fillna(_WITHHELD_DAYS),
            outcome_observation_periods=self.withheld,
            covariate_eras=_WITHHELD_DAYS,
        )
        steps = self.tables["sccs_attrition"].merge(self.ids(CASE_SERIES, rows))
        counts = {"subjects": "subjects", "events": "events", "observation_periods": "cases"}
        eras = [
            rows.assign(era_type=kind, era_id=rows[f"{role}_id"], era_name=rows[role])
            for kind, role in (("rx", "target"), ("hoi", "outcome"))
        ]
        return self._common(CASE_SERIES, rows) | {
            "sccs_exposures_outcome_set": asked.drop_duplicates(_SET),
            "sccs_exposure": asked.drop_duplicates([_SET, "era_id"]),
            "sccs_covariate_analysis": rows.drop_duplicates("analysis_id").assign(
                variable_of_interest=1, pre_exposure=0, end_of_observation_period=0
            ),
            "sccs_covariate": rows,
            "sccs_era": pd.concat(eras).drop_duplicates(
                ["analysis_id", _SET, "era_type", "era_id"]
            ),
            "sccs_result": results,
            "sccs_attrition": steps.assign(
                sequence_number=steps.step,
                observed_days=_WITHHELD_DAYS,
                **{f"outcome_{k}": steps[ours].fillna(self.withheld) for k, ours in counts.items()},
            ),
        }

    @staticmethod
    def ids(module: Module, rows: pd.DataFrame) -> pd.DataFrame:
        """To merge with any table that has a row for a question."""
        return rows[[*_QUESTION, *module.key, *PAIR, "database_id"]]

    def _comparisons(self) -> pd.DataFrame:
        if (rows := self._numbered(COMPARING)).empty:
            return rows
        arms = rows[[*PAIR, "nesting_id"]].fillna(0).itertuples(index=False)
        rows[COMPARISON] = [comparison_id(*each) for each in arms]
        rows = _as_specified(rows, pd.DataFrame(self.specification.comparisons()), PAIR, COMPARISON)
        own_id = rows.question_id.map(lambda question_id: int(question_id[1:], 16))
        rows["outcome_id"] = rows.outcome_id.mask(rows.true_rr > 1, own_id)
        adjustments = [self.protocol["analyses"][name]["adjustment"] for name in rows.analysis]
        rows["target_estimator"] = [
            _ESTIMATORS.get(each.get("estimand", each["method"]), "ate") for each in adjustments
        ]
        _refuse_clashes(rows, COMPARING)
        return rows

    def _series(self) -> pd.DataFrame:
        """Positive controls are left out, since the model's ids are too short for theirs."""
        rows = self._numbered(CASE_SERIES)
        if (rows := rows[~(rows.true_rr > 1)]).empty:
            return rows
        rows = rows.assign(era_id=rows.target_id, true_effect_size=rows.true_rr)
        sets = rows[["outcome_id", "nesting_id", "era_id"]].fillna(0).itertuples(index=False)
        rows[_SET] = [series_id(outcome, nesting, [era]) for outcome, nesting, era in sets]
        asked = pd.DataFrame(self.specification.series())
        rows = _as_specified(rows, asked, ["outcome_id", "era_id"], _SET)
        terms = {key: self.specification.term_of_interest(key) for key in set(rows.analysis_id)}
        places, labels = zip(*map(terms.__getitem__, rows.analysis_id), strict=True)
        rows = rows.assign(
            covariate_id=FIRST_TERM + np.array(places),
            covariate_analysis_id=1 + np.array(places),
            covariate_name=labels,
            covariate_analysis_name=labels,
        )
        _refuse_clashes(rows, CASE_SERIES)
        return rows

    def _numbered(self, module: Module) -> pd.DataFrame:
        analyses = self._analyses(module).set_index("analysis").analysis_id
        rows = self.tables["estimate"]
        of_everyone = rows.reindex(columns=["subgroup"]).subgroup.isna()
        rows = rows[rows.analysis.isin(analyses.index) & of_everyone].reset_index(drop=True)
        rows["analysis_id"] = rows.analysis.map(analyses)
        for role in _ROLES:
            ids = rows[role].map(self.cohort_ids).astype("Int64")
            if role == "outcome" and not self.specification:
                ids = rows.outcome_concept_id.astype("Int64").fillna(ids)
            rows[f"{role}_id"] = rows.get(f"{role}_id", ids).astype("Int64").fillna(ids)
        return rows.assign(database_id=self.study.site, nesting_cohort_id=rows.nesting_id)

    def _analyses(self, module: Module) -> pd.DataFrame:
        described, settings = self.tables["analysis"], self.protocol["analyses"]
        ids = [settings[name].get("id", n) for n, name in enumerate(described.analysis, 1)]
        return described.assign(
            analysis_id=ids,
            description=described.analysis + ": " + described.description,
            definition=[json.dumps(settings[name]) for name in described.analysis],
        )[described.design == module.design]

    def _common(self, module: Module, rows: pd.DataFrame) -> Tables:
        specified = [
            {
                "analysis_id": key,
                "description": each.text("description", f"Analysis {key}"),
                "definition": json.dumps(each.raw),
            }
            for key, each in self.specification.analyses(module).items()
        ]
        analyses = pd.DataFrame(specified) if specified else self._analyses(module)
        if analyses.analysis_id.duplicated().any():
            raise InputError(
                f"Two {module.design} analyses would have the same id in HADES's tables. Give "
                "each an id of its own, or leave out --format."
            )
        profiles = self.tables["likelihood_profile"].merge(self.ids(module, rows))
        return {
            f"{module.prefix}_analysis": analyses,
            f"{module.prefix}_diagnostics_summary": _diagnostics(module, rows, self.tables),
            f"{module.prefix}_likelihood_profile": profiles.rename(columns={"slope": "gradient"}),
        }


def _as_specified(rows: pd.DataFrame, asked: pd.DataFrame, by: list[str], key: str) -> pd.DataFrame:
    """With the specification's own ids, in which an analysis's nesting cohort has no part."""
    if asked.empty:
        return rows
    by = [*by, "nesting_cohort_id"]
    given, own = (
        t[[*by, key]].astype("Int64").to_numpy("int64", na_value=0) for t in (asked, rows)
    )
    known = {tuple(r[:-1]): r[-1] for r in given}
    ids = [known.get((*r[:-1],), known.get((*r[:-2], 0), r[-1])) for r in own]
    return rows.assign(**{key: ids})


def _refuse_clashes(rows: pd.DataFrame, module: Module) -> None:
    if (clashing := rows[rows.duplicated(module.key, keep=False)]).size:
        if clashing.own_settings.notna().any():
            raise InputError(
                "An outcome has its own look-back or time at risk, so its controls have two "
                "estimates, where HADES's tables hold one. Leave out --format."
            )
        raise InputError(
            f"Two questions on {clashing.outcome.iloc[0]} would have the same ids in HADES's "
            "tables. Give their cohorts different ids, or leave out --format."
        )


def _effects(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.rename(columns={ours: theirs for theirs, ours in EFFECTS.items()}).assign(
        one_sided_p=ndtr(-rows.log_rr / rows.se_log_rr), calibrated_one_sided_p=rows.cal_p_upper
    )


def _diagnostics(module: Module, rows: pd.DataFrame, tables: Tables) -> pd.DataFrame:
    rows, checks = rows.reset_index(drop=True), tables["diagnostic"]
    columns = [column.name for column in MODEL[f"{module.prefix}_diagnostics_summary"]]
    unjudged = [column for column in columns if column.endswith("_diagnostic")]
    summary = rows.assign(**dict.fromkeys(unjudged, STATUSES[Check.NOT_EVALUATED]))
    sound = pd.Series(True, rows.index)
    for name, theirs in module.checks.items():
        own = checks[(checks.name == name) & checks.analysis.isin(rows.analysis)]
        keys = ["analysis", "exposure_id"] if own.question_id.isna().all() else _QUESTION
        if name == "ease":  # it is judged for a question, and bears on that question's controls
            keys = ["analysis", "control_set"]
            own = own.merge(rows[[*_QUESTION, "control_set"]]).drop_duplicates(keys)
        found = rows[keys].merge(own, "left", keys)
        if theirs.value:
            summary[theirs.value] = found.value
        for stem in theirs.stems:
            status = found.status.fillna(Check.NOT_EVALUATED.value)
            summary[f"{stem}_diagnostic"] = status.map(STATUSES)
        sound &= ~unsound(found) & (found.status.notna() | (name != "ease"))
    # HADES has no mark for an override, so such an estimate keeps the flags of its verdict.
    control, blinded = rows.true_rr.notna() & sound, rows.status == Status.BLINDED
    opened = (rows.verdict == Verdict.OPEN) & ~blinded
    profiled = rows.set_index(_QUESTION).index.isin(
        tables["likelihood_profile"].set_index(_QUESTION).index
    )
    powered = summary[f"{POWER}_diagnostic"] == STATUSES[Check.PASS]
    pooled = opened | ((rows.verdict == Verdict.POOL_ONLY) & profiled)
    return summary.assign(
        unblind=(opened | (control & powered)).astype(int),
        unblind_for_evidence_synthesis=(pooled | control).astype(int),
    )
