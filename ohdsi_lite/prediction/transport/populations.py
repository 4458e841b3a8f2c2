"""From the user's two tables to checked samples, with every fault told."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.parse import MISSING
from ohdsi_lite.io.table import Source, header_key
from ohdsi_lite.prediction.outcomes import allow_for_losses
from ohdsi_lite.prediction.people import OTHER_HEADERS, PersonTable, horizon_faults, level_key
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.transport.covariates import Covariate, as_in_source, read_covariate
from ohdsi_lite.prediction.transport.request import (
    SPLIT,
    STRATA,
    TIMES,
    UNIT,
    WEIGHTS,
    ChosenTerms,
    TransportRequest,
)
from ohdsi_lite.prediction.transport.stats.sample import (
    RISK,
    YES_NO,
    Clusters,
    Moments,
    PersonRows,
    Shares,
    TargetSummary,
    indicators,
    log_odds,
)


class Populations:
    """`source`, and either `target` or `summary`."""

    def __init__(
        self, source: Source, target: Source | TargetSummary, request: TransportRequest
    ) -> None:
        self._request = request
        needed = [] if request.tailor or request.model else [request.risk]
        self._tables = tables = [
            PersonTable(source, [request.outcome_column, *needed], [request.risk], "The source")
        ]
        self._told: dict[str, Moments | Shares] = {}
        if isinstance(target, TargetSummary):
            theirs = {header_key(name): name for name in target.covariates}
            self._told = {header_key(name): told for name, told in target.covariates.items()}
        else:
            tables.append(PersonTable(target, needed, [request.risk], "The target"))
            theirs = tables[1].headers
        has_risk = request.model is not None or all(request.risk in table for table in tables)
        choice = ChosenTerms(request, tables[0], theirs, has_risk=has_risk and len(tables) > 1)
        self.plan, self.notices = choice.plan, choice.notices
        self.subject = tables[0].subject(request.outcome_column)
        self.subject["Data"] = " to ".join(filter(None, (table.file for table in tables)))
        for table in tables[1:]:
            self._point_to_validation(table, choice)

        covariates = {name: self._covariate(name, choice) for name in choice.covariates}
        if has_risk:
            covariates[RISK] = Covariate([self._risks(table) for table in tables])
        self._check_functions(choice, covariates)
        samples = [self._sample(place, covariates) for place in range(len(tables))]
        self.target: PersonRows | TargetSummary = (
            self._aligned(target, covariates) if isinstance(target, TargetSummary) else samples[1]
        )
        if faults := [fault for table in tables for fault in table.faults]:
            raise InputError(faults)
        for table, sample in zip(tables, samples, strict=True):
            if any(np.isnan(values).all() for values in sample.columns.values()):
                raise InputError([f"{table.name} has no complete row left.", *self.notices])
        self.source = samples[0]
        if not any(np.isnan(v).any() for sample in samples for v in sample.columns.values()):
            self.plan = replace(self.plan, imputations=0)

    def _point_to_validation(self, target: PersonTable, choice: ChosenTerms) -> None:
        names = {header_key(n) for n in (self._request.outcome, "event", *OTHER_HEADERS["event"])}
        for key in sorted(names & target.headers.keys() - set(map(header_key, choice.covariates))):
            column = target.headers[key]
            if len({cell.lower() for cell in target.text(column)}.difference(MISSING)) > 1:
                self.notices.append(
                    f"The target has outcomes of its own in {column}, which transport does not "
                    "use. `ohdsi-lite validate` measures the model on them, without assuming that "
                    "the source's risks hold there. Where the two differ, believe that one."
                )

    def _covariate(self, name: str, choice: ChosenTerms) -> Covariate:
        key = header_key(name)
        places = [(table, table.header(name) or name) for table in self._tables]
        categorical = name in choice.categorical or any(key in t.categorical for t in self._tables)
        faults_before = sum(len(table.faults) for table in self._tables)
        covariate = read_covariate(places, categorical=categorical, told=self._told.get(key))
        if sum(len(table.faults) for table in self._tables) > faults_before:
            return covariate
        if covariate.unshared:
            self.notices.append(
                f"Only one population has these categories of {name}: "
                f"{', '.join(map(repr, covariate.unshared))}. Check their spelling."
            )
        for (table, header), values in zip(places, covariate.values, strict=True):
            if np.isnan(values).all():
                table.faults.append(f"{table.name}: {header} is empty. Give --ignore {header}.")
            elif not (self._request.impute or self._request.complete_cases):
                advice = "Give --impute 10 to impute it, or --complete-cases to drop those rows."
                table.refuse(np.isnan(values), header, "is missing", advice)
        return covariate

    def _risks(self, table: PersonTable) -> Floats:
        request = self._request
        if request.model is None:
            return table.risks(request.risk, allow_missing=request.complete_cases)
        values = {}
        for name, coding in request.model.predictors.items():
            if header := table.header(name):
                values[name] = coding.read(table, header)
            else:
                table.faults.append(f"{table.name} has no column {name}, which the model needs.")
        if table.faults:
            return np.full(len(table), math.nan)
        return request.model.predict(values, request.horizon).risk

    def _check_functions(self, choice: ChosenTerms, covariates: dict[str, Covariate]) -> None:
        source = self._tables[0]
        for factor in choice.factors:
            covariate, name = covariates[factor.column], factor.column
            if factor.function == "not" and covariate.levels != YES_NO:
                source.faults.append(f"The term {factor} needs a column of 0 and 1.")
            elif covariate.levels not in ((), YES_NO) and str(factor) != name:
                source.faults.append(f"The term {factor} needs numbers, but {name} has categories.")
            elif factor.function in ("log", "log1p", "logit"):
                for table, values in zip(self._tables, covariate.values, strict=True):
                    bad = values <= 0 if factor.function == "log" else values < 0
                    bad |= (values > 1) & (factor.function == "logit")
                    header = self._request.risk if name == RISK else table.header(name) or name
                    advice = "Correct the value, or change the term."
                    table.refuse(bad, header, f"has no {factor.function}", advice)

    def _sample(self, place: int, covariates: dict[str, Covariate]) -> PersonRows:
        table, request, is_source = self._tables[place], self._request, place == 0
        weights: Floats
        if is_source:
            weights, (outcomes, at) = np.ones(len(table)), _read_outcomes(table, request)
        else:
            weights, outcomes, at = self._weights(table), np.full(len(table), math.nan), None
        sample = PersonRows(
            {name: each.values[place] for name, each in covariates.items()},
            {name: each.levels for name, each in covariates.items() if each.levels},
            weights,
            outcomes,
            _test_rows(table) if request.tailor and not self._request.ignores(SPLIT) else None,
            None if is_source or self._request.ignores(UNIT) else _clusters(table),
        )
        if at:
            time = np.where(at.outlasted, np.inf, at.follow_up.time)
            sample = replace(sample, time=time, of_loss=_columns_of_loss(table, request))
            self.notices += filter(None, [_doubt_of_loss(table, request, at, sample)])
        if is_source and (weight := table.header(request.weight or WEIGHTS[0], *WEIGHTS)):
            self.notices.append(f"The source's {weight} is not used: its rows count alike.")
        dropped = {"a survey weight of 0": weights == 0}
        if lost := sample.lost.sum():
            self.notices.append(
                f"{lost:,} of the source's {len(table):,} people were lost before the horizon. "
                "Those like them who were not are weighted to stand for them."
            )
        if request.complete_cases:
            values = [*sample.columns.values(), *[sample.outcome] * (is_source and not at)]
            dropped["missing values"] = np.isnan(values).any(axis=0)
        self.notices += [
            f"{rows.sum():,} of the {'source' if is_source else 'target'}'s {len(table):,} rows "
            f"have {cause} and were left out. The figures hold for the rest."
            for cause, rows in dropped.items()
            if rows.any()
        ]
        return sample.rows(~np.any(list(dropped.values()), axis=0))

    def _weights(self, table: PersonTable) -> Floats:
        asked = self._request.weight
        column = table.header(asked) if asked else table.header(*WEIGHTS)
        if column is None:
            doubtful = table.header("weight")
            if asked:
                table.faults.append(f"{table.name} has no column {asked} for --weight.")
            elif (
                doubtful
                and not self._tables[0].header(doubtful)
                and not self._request.ignores(doubtful)
            ):
                table.faults.append(
                    f"{table.name}: {doubtful} may be a survey weight or a body weight. Give "
                    f"--weight {doubtful} or --ignore {doubtful}."
                )
        if column is None or self._request.ignores(column):
            return np.ones(len(table))
        weight = table.numbers(column)
        table.refuse(weight < 0, column, "is negative", "Correct it.")
        return weight

    def _aligned(self, summary: TargetSummary, covariates: dict[str, Covariate]) -> TargetSummary:
        aligned, faults = {}, self._tables[0].faults
        for name, covariate in covariates.items():
            if name != RISK:
                try:
                    aligned[name] = as_in_source(self._told[header_key(name)], covariate)
                except ValueError as advice:
                    faults.append(f"The summary: {name} {advice}")
        return TargetSummary(summary.n, aligned)


def _test_rows(table: PersonTable) -> Flags | None:
    column = table.header(SPLIT)
    if column is None:
        return None
    values = table.numbers(column)
    bad = ~np.isin(values, (0, 1)) & ~np.isnan(values)
    table.refuse(bad, column, "is not 0 or 1", "Write 1 for test rows and 0 for training rows.")
    return values == 1


def _clusters(table: PersonTable) -> Clusters | None:
    unit, stratum = table.header(UNIT), table.header(*STRATA)
    if unit is None:
        return None
    strata = _labels(table, stratum) if stratum else np.zeros(len(table), dtype=np.int64)
    clusters = Clusters.of(strata, _labels(table, unit))
    if clusters.stratum_of_unit.size < 2:
        table.faults.append(f"{table.name}: {unit} is the same in every row. Remove the column.")
    return clusters


def _labels(table: PersonTable, column: str) -> Integers:
    codes, cells = pd.factorize(np.array(table.text(column), dtype=object))
    missing = np.array([cell.lower() in MISSING for cell in cells])[codes]
    table.refuse(missing, column, "is missing", "Fill it in, or remove the row.")
    return np.unique([str(level_key(cell)) for cell in cells], return_inverse=True)[1][codes]


def _read_outcomes(
    table: PersonTable, request: TransportRequest
) -> tuple[Floats, AtHorizon | None]:
    """Yes or no as given, or by the horizon: NaN for the lost, and no for those who died first."""
    ones, time = np.ones(len(table)), table.header(*TIMES)
    if time is None or request.ignores(time):
        if request.horizon is not None and request.model is None:
            table.faults.append(f"{table.name} has no column time for --horizon. Add it.")
        return _yes_or_no(table, request), None
    horizon = request.risk_horizon
    if horizon is None:
        table.faults.append(
            f"{table.name} has times, so give --horizon: the time that the risks are for. "
            f"If {request.outcome_column} is known by then for everybody, give --ignore {time}."
        )
        return ones, None
    event, death = table.outcomes(request.outcome_column, request.two_means)
    followed = table.times(time)
    table.faults += [] if table.faults else horizon_faults(table.name, followed, event, horizon)
    if table.faults:
        return ones, None
    at = AtHorizon(FollowUp(followed, event, death), horizon)
    return np.where(at.case | at.control, at.case, np.nan), at


def _columns_of_loss(table: PersonTable, request: TransportRequest) -> tuple[Floats, ...]:
    terms = []
    for name in request.censoring_on:
        if column := table.header(name) or (name in table and name):
            terms += table.covariate(column)
        else:
            table.faults.append(f"{table.name} has no column {name} for --censoring-on.")
    # What is missing has a term of its own.
    return tuple(np.where(np.isfinite(each), each, 0) for each in terms)


def _doubt_of_loss(
    table: PersonTable, request: TransportRequest, at: AtHorizon, source: PersonRows
) -> str | None:
    """As `validate` would raise it: too few are followed, or loss depends on an unused column."""
    known = {name: np.nan_to_num(values) for name, values in source.columns.items()}
    if RISK not in known or table.faults:
        return None
    risk, terms = known.pop(RISK), list(source.of_loss)
    for name, values in known.items():
        terms += (
            list(indicators(values, source.levels[name]).T) if name in source.levels else [values]
        )

    def others() -> dict[str, list[Floats]]:
        used = set(map(header_key, (*known, *TIMES, *request.ignore)))
        found = {} if request.censoring_on else table.other_covariates(np.arange(len(table)))
        return {name: each for name, each in found.items() if header_key(name) not in used}

    return allow_for_losses(at, [log_odds(risk)], [risk], terms, others).doubt


def _yes_or_no(table: PersonTable, request: TransportRequest) -> Floats:
    column = request.outcome_column
    values = table.numbers(column, allow_missing=request.complete_cases, coded=True)
    bad = ~np.isin(values, (0, 1)) & ~np.isnan(values)
    table.refuse(bad, column, "is not 0 or 1", "Write 1 for the event and 0 for none.")
    for value, lack in ((0, "no events"), (1, "nobody without the event")):
        if (values == value).all():
            table.faults.append(
                f"{table.name} has {lack}: {column} is {value} in all {len(table):,} rows. "
                "Write 1 for the event and 0 for none."
            )
    return values
