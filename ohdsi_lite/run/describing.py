"""The tables that say what was asked, of which data, and whom the cohorts' own rules left."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator

import pandas as pd

from ohdsi_lite.cdm.cohorts.linking import counting_events
from ohdsi_lite.core import EstimateKey, for_everyone
from ohdsi_lite.designs import DESIGNS, describe_analysis
from ohdsi_lite.results.schema import STUDY_IDS, UNCOUNTED
from ohdsi_lite.run.checking import CdmChecks
from ohdsi_lite.store import private
from ohdsi_lite.store.tables import Record, Rows, TableBuilder, Tables
from ohdsi_lite.study.plan import Plan, Task
from ohdsi_lite.version import __version__

_FINDING_COLUMNS = {"check": "finding", "table": "cdm_table", "rows": "records"}


def study_tables(
    checked: CdmChecks,
    plan: Plan,
    sizes: pd.DataFrame,
    run: private.RunRecord,
    unblindings: list[private.Unblinding],
    revealed: Collection[EstimateKey],
) -> dict[str, Rows]:
    """For the results store. `revealed` lists each estimate whose effect may be shown."""
    still_blinded = (
        (arm.name, question.outcome.name)
        for task in plan.tasks
        for question in task.of_interest
        if EstimateKey(task.analysis, question.id) not in revealed
        for arm in task.exposure.arms
    )
    uncounted = counting_events(plan.study.cohorts, still_blinded) if plan.study.blind else set()
    study, cdm = plan.study, checked.tables["cdm"].iloc[0]
    size = sizes.set_index("cohort_definition_id").to_dict("index")
    return {
        "study": [
            {
                "title": study.title,
                "seed": study.seed,
                "protocol": run.study,
                "version": __version__,
                "written_at": private.now(),
                "cdm_name": cdm["name"],
                "cdm_version": cdm.cdm_version,
                "vocabulary_version": cdm.vocabulary_version,
                "fingerprint": run.fingerprint,
                "persons": cdm.persons,
            }
        ],
        "analysis": [
            {
                "analysis": name,
                "design": settings.design,
                "description": describe_analysis(settings),
                "label": settings.label,
            }
            for name, settings in study.analyses.items()
        ]
        + [
            {"analysis": name, "design": "own_method", "description": "Estimates from a file."}
            for name in (study.benchmark.own_methods if study.benchmark else ())
        ],
        "cohort": [
            {
                "cohort": cohort.name,
                "concept_id": cohort.concept_id,
                "description": plan.definitions[cohort.id].describe(plan.concept_names)
                + UNCOUNTED * (cohort.name in uncounted),
                **({} if cohort.name in uncounted else size[cohort.id]),
            }
            for cohort in plan.cohorts
        ],
        "data_finding": checked.tables["findings"].rename(columns=_FINDING_COLUMNS),
        "unblinding": [
            {
                "unblinded_at": record.unblinded_at,
                "reason": record.reason,
                "override": record.override,
                "unblinded_protocol_hash": record.protocol_hash,
                "in_force": record.applies_to(run),
            }
            for record in unblindings
        ],
    }


def cohort_tables(plan: Plan, built: Tables) -> Tables:
    """For the private store, in the CDM's own shape. `built` is from `build_cohorts`."""
    entries = built["cohort"]
    if "other_entries" in built:
        entries = pd.concat([entries, built["other_entries"]], ignore_index=True)
    definitions = [
        {
            "cohort_definition_id": cohort.id,
            "cohort_definition_name": cohort.name,
            "cohort_definition_description": definition.describe(plan.concept_names),
            "cohort_definition_syntax": definition.model_dump_json(exclude_defaults=True),
        }
        for cohort, definition in zip(plan.cohorts, plan.definitions.values(), strict=True)
    ]
    controls = [
        {
            "question_id": question.id,
            "target_id": question.exposure.target.id,
            "comparator_id": getattr(question.exposure.comparator, "id", None),
            "nesting_id": getattr(question.exposure.nesting, "id", None),
            "outcome_id": question.outcome.id,
        }
        for question in plan.questions
        if not question.of_interest
    ]
    dates = {
        f"cohort_{end}_date": entries[f"{end}_day"].to_numpy().astype("datetime64[D]")
        for end in ("start", "end")
    }
    return {
        "cohort_definition": pd.DataFrame(definitions),
        "cohort": entries[["cohort_definition_id", "subject_id"]].assign(**dates),
        "control": pd.DataFrame(controls),
    }


def with_names(tables: Tables, plan: Plan) -> Tables:
    """The estimates with what the study file says of each. No cached step reads any of it."""
    named: dict[tuple[str, str], Record] = {}
    for task in plan.tasks:
        exposure = task.exposure
        shared = {
            "analysis_id": plan.study.analyses[task.analysis].id,
            "target_id": plan.given_id(exposure.target),
            "comparator_id": plan.given_id(exposure.comparator),
            "nesting_id": plan.given_id(exposure.nesting),
            "own_settings": json.dumps(task.own, sort_keys=True) if task.own else None,
        }
        for question in task.questions:
            named[task.analysis, question.id] = shared | {
                "outcome_id": plan.given_id(question.outcome),
                "question_label": plan.labels.get(for_everyone(question.id)),
            }
    rows = tables["estimate"]
    found = [
        # A positive control's outcome is no cohort of the study.
        named.get((analysis, id_)) or named.get((analysis, parent), {}) | {"outcome_id": None}
        for analysis, id_, parent in zip(
            rows.analysis, rows.question_id, rows.parent_id, strict=True
        )
    ]
    kinds = dict.fromkeys(STUDY_IDS, "Int64") | {"question_label": object, "own_settings": object}
    columns = {
        name: pd.Series([each.get(name) for each in found], rows.index, kind)
        for name, kind in kinds.items()
    }
    return tables | {"estimate": rows.assign(**columns)}


def with_cohort_steps(tables: Tables, plan: Plan, cohorts: Tables) -> Tables:
    """`cohorts` is from `build_cohorts`. The designs' steps are numbered on from its steps."""
    ahead: dict[str, list[Record]] = defaultdict(list)
    for task in plan.tasks:
        name = DESIGNS[task.settings.design].attrition
        keys = {"analysis": task.analysis, "exposure_id": task.exposure.id}
        steps = [row | keys for row in _steps_of(task, cohorts, name)]
        for question in task.of_interest if steps else ():
            ahead[name] += [row | {"question_id": question.id} for row in steps]
    joined = TableBuilder()
    for name, rows in ahead.items():
        joined.add({name: rows})
        if name in tables:
            joined.add({name: tables[name].sort_values("step", kind="stable")})
    return tables | {name: _numbered(rows) for name, rows in joined.build().items()}


def _steps_of(task: Task, cohorts: Tables, table: str) -> Iterator[Record]:
    """One arm's steps after the other's. An arm keeps its count while the other's rules apply."""
    arms = dict(zip(("target", "comparator"), task.exposure.arms, strict=False))
    steps, size = cohorts["steps"], cohorts["size"].set_index("cohort_definition_id")
    own = {role: steps[steps.cohort_definition_id == arm.id] for role, arm in arms.items()}
    left: Record = {}
    for role, arm in arms.items():
        left |= _counts(role, own[role].iloc[0] if len(own[role]) else size.loc[arm.id])
    for role, arm in arms.items():
        for _, step in own[role].iterrows():
            left |= _counts(role, step)
            row = left if table == "attrition" else {"subjects": left["target_subjects"]}
            yield row | {"description": f"{arm.label}: {step.description}"}


def _counts(role: str, row: pd.Series) -> Record:
    return {f"{role}_subjects": int(row.persons), f"{role}_entries": int(row.entries)}


def _numbered(attrition: pd.DataFrame) -> pd.DataFrame:
    questions = attrition.groupby(["analysis", "exposure_id", "question_id"], dropna=False)
    return attrition.assign(step=questions.cumcount() + 1)
