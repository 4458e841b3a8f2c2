"""The faults that only the tables can show, and what they say of a sound study."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from unicodedata import normalize

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.catalogue import own_id
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.controls.checks import inspect_named
from ohdsi_lite.core import Integers
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.inputs import span_covering
from ohdsi_lite.designs.settings import AnalysisSettings, Moment
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.settings import suggest
from ohdsi_lite.io.table import header_key
from ohdsi_lite.plain.screening import id_columns, placeholders, telling_columns
from ohdsi_lite.plain.tables import UNBORN, PlainTables
from ohdsi_lite.report.formats import listing
from ohdsi_lite.results.schema import PLAIN_TABLES
from ohdsi_lite.stats.events import Events
from ohdsi_lite.store.tables import Record, Tables
from ohdsi_lite.study.model import Study

_AGE_ADVICE = "Give people a column birth_date, or age in years on start."
_SEX_ADVICE = "Give people a column sex, with male and female."
_MOST_STRANGERS = 0.5


def examine_tables(tables: PlainTables, study: Study, *, packaged: bool) -> Tables:
    """As `examine` of a CDM, with the columns that are `left_out` as ids."""
    cohorts = {name: study.cohorts[name] for name in study.cohorts_built()}
    entries = {name: tables.entries(each) for name, each in cohorts.items()}
    trusted = {name for each in study.analyses.values() for name in each.covariates.trusted}
    suspects = list(id_columns(tables))
    ids = [name for name in suspects if name not in trusted]
    exposures = [each.exposure for each in cohorts.values() if each.exposure]
    rows = np.flatnonzero(tables.people.exposure.isin(exposures))
    findings = pd.DataFrame(
        _findings(tables, cohorts), columns=["check", "table", "rows", "share", "rule"]
    )
    faults = [
        *_stranger_faults(tables),
        *_name_faults(tables, cohorts, packaged=packaged),
        *_lacking_faults(tables, study),
        *_supplied_faults(tables, study),
        *_same_day_faults(tables, study, ids),
    ]
    if not faults and rows.size:
        faults += _covariate_faults(tables, study, rows, ids, entries)
    if faults:
        raise InputError(dict.fromkeys(faults))
    sizes = [(name, len(own), own.person.nunique()) for name, own in entries.items()]
    studied = np.unique(tables.person[rows])
    controls = [entries[name].person.drop_duplicates() for name in study.named_controls()]
    about: Record = {"name": "Tables of people and events", "cdm_version": PLAIN_TABLES}
    about |= {"vocabulary_version": None, "persons": tables.ids.size, "first_day": 0, "last_day": 0}
    return {
        "left_out": pd.DataFrame({"name": suspects}, dtype=object),
        "remarks": pd.DataFrame({"remark": list(_remarks(tables, study, ids))}, dtype=object),
        "cdm": pd.DataFrame([about]),
        "findings": findings[findings.rows > 0].reset_index(drop=True),
        "sizes": pd.DataFrame(sizes, columns=["cohort", "entries", "persons"]),
        "controls": inspect_named(int(each.isin(studied).sum()) for each in controls),
        "gaps": pd.DataFrame(columns=["gap"]),
        "concepts": pd.DataFrame(columns=["concept_id", "concept_name"]),
        "cohort_steps": pd.DataFrame(columns=["cohort"]),
        "overlaps": pd.DataFrame(columns=["concept_id", "cohort"]),
        "named_overlaps": pd.DataFrame(columns=["control", "cohort"]),
    }


def _findings(
    tables: PlainTables, cohorts: Mapping[str, CohortDefinition]
) -> Iterator[tuple[str, str, int, float, str]]:
    periods = tables.periods.assign(person=tables.persons_of(tables.periods.person_id))
    people, known = tables.people.dropna(subset="exposure"), tables.event_person >= 0

    def finding(check: str, table: str, rows: int, rule: str) -> tuple[str, str, int, float, str]:
        total = {"people": tables.people, "events": tables.events, "codes": tables.codes}[table]
        return check, table, int(rows), rows / max(0 if total is None else len(total), 1), rule

    def unobserved(person: Integers, day: pd.Series) -> int:
        return int((span_covering(periods, person, day.to_numpy(np.int64)) < 0).sum())

    outside = unobserved(tables.person[people.index], people.start)
    rule = "These rows start outside observation, or after death, and are not entries."
    yield finding("Outside observation", "people", outside, rule)
    rule = "A person's overlapping rows of one exposure are merged, with the first's covariates."
    yield finding("Overlapping rows", "people", len(people) - len(tables.eras()), rule)
    ignored = "Rows that have no row in people are ignored."
    yield finding("No such person", "events", int((~known).sum()), ignored)
    outside = unobserved(tables.event_person[known], tables.events.date[known])
    yield finding("Outside observation", "events", outside, "These rows count as no outcome.")
    for key, table, rows in (("exposure", "people", people), ("outcome", "events", tables.events)):
        others = ~rows[key].isin([getattr(each, key) for each in cohorts.values()])
        rule = f"The study does not name the {key} of these rows, so they are in no cohort."
        yield finding(f"Another {key}", table, int(others.sum()), rule)
    if tables.codes is not None:
        yield finding("No such person", "codes", len(tables.codes) - _codes_used(tables), ignored)


def _codes_used(tables: PlainTables) -> int:
    assert tables.codes is not None
    code, _ = tables.code_rows(tables.codes, np.flatnonzero(tables.people.exposure.notna()))
    return int(np.count_nonzero(np.bincount(code)))


def _stranger_faults(tables: PlainTables) -> Iterator[str]:
    advice = "Check that both tables spell person_id alike"
    if (tables.event_person < 0).all():
        yield f"events: none is of a person in people. {advice}."
    if tables.codes is not None and not _codes_used(tables):
        yield f"codes: none is of a row of people. {advice}, and start if it is given."


def _name_faults(
    tables: PlainTables, cohorts: Mapping[str, CohortDefinition], *, packaged: bool
) -> Iterator[str]:
    """A site may lack an outcome, or a package's exposure. Another spelling is a slip."""
    for key, table, rows in (
        ("exposure", "people", tables.people),
        ("outcome", "events", tables.events),
    ):
        values = rows[key].cat.categories.tolist()
        asked = dict.fromkeys(filter(None, (getattr(each, key) for each in cohorts.values())))
        spelt = {_spelling(name): name for name in asked}
        for value in (each for each in values if each not in asked):
            if name := spelt.get(_spelling(value)):
                yield f"{table} has the {key} {value!r}, and the study {name!r}. Spell them alike."
        for name in (
            sorted(asked.keys() - set(values)) if key == "exposure" and not packaged else ()
        ):
            yield f"people has no row with the exposure {name!r}. {suggest(name, values)}"
    if any(each.death for each in cohorts.values()) and "death" not in tables.people:
        yield "A cohort is of deaths, and people has no column death. Add their dates."


def _spelling(name: str) -> str:
    """Points, signs and hyphens inside a name can tell two codes apart."""
    return re.sub(r"[\s_*]", "", normalize("NFKC", name).casefold()).rstrip(".")


def _lacking_faults(tables: PlainTables, study: Study) -> Iterator[str]:
    aged = tables.periods.birth_day != UNBORN
    sexed = bool(tables.periods.gender_concept_id.any())

    def lacking(where: str, age: bool, sex: bool) -> list[str]:
        of_age = [f"{where}: it needs everybody's age. {_AGE_ADVICE}"] * (age and not aged.all())
        return of_age + [f"{where}: it needs people's sex. {_SEX_ADVICE}"] * (sex and not sexed)

    for table, named in (("analyses", study.analyses), ("subgroups", study.subgroups)):
        for name, each in named.items():
            for key in ("min_age", "max_age"):
                if getattr(each, key) is not None and not aged.any():
                    yield f"{table}.{name}.{key}: nobody's age is known. {_AGE_ADVICE}"
            if each.sex and not sexed:
                yield f"{table}.{name}.sex: nobody's sex is known. {_SEX_ADVICE}"
    for name, settings in study.analyses.items():
        where, alone = f"analyses.{name}", not DESIGNS[settings.design].needs_comparator
        if alone and not {"observation_start", "observation_end"} <= set(tables.people):
            yield (
                f"{where}: {settings.design} needs the time before and after exposure. Give people "
                "the columns observation_start and observation_end."
            )
        own = [each for each in study.subgroups.values() if each.studied_by(name)]
        ages = {settings.min_age, settings.max_age}.union(*({s.min_age, s.max_age} for s in own))
        limited = ages != {None}
        yield from lacking(where, settings.reads_age or (alone and limited), settings.reads_sex)
    for name, rates in study.incidence.items():
        where = f"incidence.{name}.strata"
        yield from lacking(where, "age" in rates.strata, "sex" in rates.strata)


def _supplied_faults(tables: PlainTables, study: Study) -> Iterator[str]:
    for name, settings in study.analyses.items():
        asked = (each for each in study.questions if each.answered_by(name, settings))
        pairs = dict.fromkeys(tuple(each.arms) for each in asked)
        uses = Counter(study.cohorts[arm].exposure for pair in pairs for arm in pair)
        for column in settings.supplied_columns:
            where, values = f"analyses.{name}: the column {column}", tables.supplied[column]
            values = values[tables.people.exposure.isin(list(uses))]
            if (most := uses.most_common(1))[0][1] > 1:
                yield f"{where} can serve {most[0][0]} in one comparison only. Give each its own."
            if column == getattr(settings, "own_weights", None):
                wrong, right = ~values.between(0, 1e15), "a weight of 0 or more"
            else:
                wrong, right = ~values.between(0, 1, "neither"), "a score above 0 and below 1"
            if wrong.any():
                yield (
                    f"{where} has {values[wrong].iloc[0]:g}, and {wrong.sum():,} such values in "
                    f"all. Give everybody {right}."
                )


def _same_day_faults(tables: PlainTables, study: Study, ids: list[str]) -> Iterator[str]:
    """Covariates go by person and day, so two entries on one day cannot each have their own."""
    day = ["person_id", "start"]
    for name, settings in study.analyses.items():
        if getattr(settings, "in_both_cohorts", None) != "keep_all":
            continue
        asked = (each for each in study.questions if each.answered_by(name, settings))
        for pair in dict.fromkeys(tuple(each.arms) for each in asked):
            exposures = [study.cohorts[arm].exposure for arm in pair]
            rows = tables.people.loc[tables.people.exposure.isin(exposures), day]
            rows = rows[rows.duplicated(keep=False)]
            columns = tables.columns.loc[rows.index].drop(columns=ids, errors="ignore")
            parts = columns, tables.supplied.loc[rows.index]
            alike = pd.concat([rows, *parts], axis=1, ignore_index=True).duplicated().sum()
            if unlike := len(rows) // 2 - alike:
                yield (
                    f"analyses.{name}.in_both_cohorts: keep_all cannot serve people who start "
                    f"{' and '.join(pair)} on one day with different covariates, scores or weights "
                    f"({unlike:,} in people). Make their two rows alike, or choose another rule."
                )


def _covariate_faults(
    tables: PlainTables,
    study: Study,
    rows: Integers,
    ids: list[str],
    entries: Mapping[str, pd.DataFrame],
) -> Iterator[str]:
    covariates = tables.covariates(rows, CovariateSettings(), ids)
    outcomes = {
        name: Events.of(entries[name].person.to_numpy(), entries[name].start_day.to_numpy())
        for name in dict.fromkeys(name for each in study.questions for name in each.outcomes)
    }
    if len(dead := tables.entries(CohortDefinition(death=True))):
        outcomes.setdefault("death", Events.of(dead.person.to_numpy(), dead.start_day.to_numpy()))
    telling = telling_columns(tables, rows, covariates, outcomes)
    codes = [] if tables.codes is None else tables.codes.code.cat.categories.tolist()
    known = dict.fromkeys([*tables.headers, *codes])
    for name, settings in study.analyses.items():
        own, where = settings.covariates, f"analyses.{name}"
        for key in ("columns", "categories", "exclude_columns", "trusted"):
            among = tables.headers if key in ("columns", "categories") else known
            for column in (each for each in getattr(own, key) if each not in among):
                yield f"{where}.covariates.{key}: there is no {column!r}. {suggest(column, among)}"
        used = [
            column
            for column in covariates.sources.unique()
            if column not in own.exclude_columns
            and (column not in tables.columns or column in (own.columns or [column]))
        ]
        for column in (each for each in settings.forced_names if each not in used):
            yield f"{where}.propensity.force: {column!r} is no covariate. {suggest(column, used)}"
        for column in (each for each in telling if each in used and each not in own.trusted):
            yield (
                f"The covariate {column} {telling[column]}, so it seems to be measured after day "
                "0, and adjusting for it would hide an effect. List it under "
                "covariates.exclude_columns, or if it was known on day 0, under covariates.trusted."
            )
    flags = covariates.reference[covariates.reference.is_binary]
    names = flags.covariate_name[flags.covariate_id == flags.covariate_name.map(own_id)].tolist()
    for name, subgroup in study.subgroups.items():
        for asked in (subgroup.covariate, subgroup.without_covariate):
            if isinstance(asked, str) and asked not in names:
                advice = suggest(asked, names)
                yield f"subgroups.{name}: there is no flag or level {asked!r}. {advice}"


def _remarks(tables: PlainTables, study: Study, ids: list[str]) -> Iterator[str]:
    for name in ids:
        yield (
            f"The column {name} looks like an id, as most people have a value of their own, and "
            "is left out. To use it, list it under covariates.trusted."
        )
    for name, value in placeholders(tables):
        yield (
            f"The column {name} has the value {value:g}, far from all others, and it is taken as a "
            "number. If it stands for a missing value, leave those cells empty."
        )
    if (tables.event_person < 0).mean() > _MOST_STRANGERS:
        yield "Most events are of nobody in people. Check that both tables spell person_id alike."
    repeats = tables.people.dropna(subset="exposure").person_id.duplicated().any()
    if repeats and tables.codes is not None and "start" not in tables.codes:
        yield (
            "Some people have several rows, and their codes count for each. If a code may "
            "follow a row's start, give codes a column start, to say which row each is for."
        )
    values = tables.events.outcome.cat.categories
    unused = [header for header in values if header not in study.cohorts][:1000]
    for name in (each.outcome or "" for each in study.cohorts.values()):
        if name and name not in values and (near := difflib.get_close_matches(name, unused, 1)):
            yield f"events has no outcome {name!r}, though it has {near[0]!r}."
    for name in (h for h in tables.columns if header_key(str(h)) in _MISNAMED):
        yield f"The column {name} is taken as a covariate. If that is wrong, rename or exclude it."
    lacking = {"observation_start": _needs_washout, "observation_end": _outlasts_exposure}
    for column, needs in lacking.items():
        names = [name for name, each in study.analyses.items() if needs(each)]
        if names and column not in tables.people:
            yield f"people has no column {column}, so in {listing(names)} {_WITHOUT[column]}"


_MISNAMED = {"ps", "pscore", "propensity", "propensityscore", "weights", "iptw", "ipw"}
_WITHOUT = {
    "observation_start": "washout_days cannot be checked, and everybody is taken to meet it.",
    "observation_end": "time at risk stops at each person's last end, whatever its setting.",
}


def _needs_washout(settings: AnalysisSettings) -> bool:
    later = getattr(settings, "second_pass", settings)
    return bool(settings.washout_days or later.washout_days)


def _outlasts_exposure(settings: AnalysisSettings) -> bool:
    window = getattr(settings, "time_at_risk", None)
    end = Moment.parse(window.end if window else "cohort_end")
    return end.anchor != "end" or end.days > 0
