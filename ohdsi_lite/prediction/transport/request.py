"""What the user asks of a transport analysis, and which columns and terms follow from it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.table import header_key
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.prediction.outcomes import resample_faults
from ohdsi_lite.prediction.people import OTHER_HEADERS, PersonTable
from ohdsi_lite.prediction.transport.analysis import TransportPlan
from ohdsi_lite.prediction.transport.stats.estimation import Models
from ohdsi_lite.prediction.transport.stats.sample import (
    RISK,
    Term,
    TermFactor,
    holds_concepts,
    parse_term,
)

MAX_IMPUTATIONS = 100
WEIGHTS = ("survey_weight", "survey_weights", "sample_weight", "sampling_weight", "weights")
STRATA = ("stratum", "strata")
TIMES = ("time", *OTHER_HEADERS["time"])
UNIT, SPLIT = "psu", "is_test"
# A header that only ends in these letters, such as opioid, is no id.
_ID = re.compile(r"(?i:(^|[\W_])id$|^id[\W_])|[a-z]I[dD]$")
_ID_KEYS = re.compile(
    r"(person|patient|pat|subject|subj|usubj|participant|record|row|rand|study|p|u|uu)id"
    r"|seqn|mrn|index|row|rownames|rownumber|unnamed\d+"
)


@dataclass(frozen=True)
class TransportRequest:
    outcome: str
    risk: str
    model: RiskModel | None
    horizon: float | None
    two_means: str | None
    censoring_on: Sequence[str]
    terms: Sequence[str]
    outcome_terms: Sequence[str]
    ignore: Sequence[str]
    categorical: Sequence[str]
    by: str | None
    within: Sequence[str]
    weight: str | None
    tailor: bool
    impute: int
    complete_cases: bool
    bootstrap: int
    seed: int

    @property
    def risk_horizon(self) -> float | None:
        return self.model.horizon if self.model and self.horizon is None else self.horizon

    @property
    def outcome_column(self) -> str:
        """With a horizon, the default finds all that `validate` takes for the event."""
        in_time = self.risk_horizon is not None
        return "event" if in_time and self.outcome == "outcome" else self.outcome

    def ignores(self, column: str) -> bool:
        return header_key(column) in map(header_key, self.ignore)

    def check(self) -> None:
        rules = {
            f"--impute takes 2 to {MAX_IMPUTATIONS} imputations.": (
                self.impute == 0 or 2 <= self.impute <= MAX_IMPUTATIONS
            ),
            "Give --impute or --complete-cases, not both.": (
                not (self.impute and self.complete_cases)
            ),
            "Risks come from --risk or from --model. Give only one.": (
                self.model is None or self.risk == RISK
            ),
        }
        faults = [rule for rule, kept in rules.items() if not kept]
        if faults := resample_faults(self.bootstrap, self.seed) + faults:
            raise InputError(faults)


class ChosenTerms:
    """Covariates go by the source's headers. `theirs` has the target's, by key."""

    def __init__(
        self,
        request: TransportRequest,
        source: PersonTable,
        theirs: Mapping[str, str],
        *,
        has_risk: bool,
    ) -> None:
        self.notices: list[str] = []
        self._request, self._has_risk, self._faults = request, has_risk, list[str]()
        roles = [
            request.outcome_column,
            request.risk,
            "outcome",
            RISK,
            UNIT,
            SPLIT,
            *WEIGHTS,
            *TIMES,
        ]
        roles += [request.weight] if request.weight else []
        if request.weight or any(header_key(name) in theirs for name in (UNIT, *WEIGHTS)):
            roles += STRATA
        self._headers = source.headers | {k: theirs[k] for k in theirs if k not in source.headers}
        self._shared = {
            key: header
            for key, header in source.headers.items()
            if key in theirs and key not in map(header_key, roles)
        }
        self._left_out = {header_key(name) for name in (*roles, *request.ignore)}
        self._left_out |= set(map(header_key, request.censoring_on)) - self._shared.keys()
        self._faults += [
            f"--ignore {name}: neither table has that column."
            for name in request.ignore
            if header_key(name) not in self._headers
            and header_key(name) not in map(header_key, roles)
        ]
        self.categorical = {self._column(name, "--categorical") for name in request.categorical}
        terms = [self._term(text) for text in request.terms] or self._main_effects()
        outcome_terms = [self._term(text) for text in request.outcome_terms] or list(terms)
        by = self._column(request.by, "--by") if request.by else None
        if by == RISK:
            self._faults.append("--by needs a column of categories, not the risk.")
        elif by:
            self.categorical.add(by)
            terms.append((TermFactor(by),))
            outcome_terms.append((TermFactor(by),))
        within = tuple(self._column(name, "--within") for name in request.within)
        if self._faults:
            raise InputError(self._faults)
        unique = (tuple(dict.fromkeys(each)) for each in (terms, outcome_terms))
        models = Models(next(unique), next(unique), request.tailor)
        self.plan = TransportPlan(
            models, by, within, request.impute, request.bootstrap, request.seed
        )
        self.factors = list(dict.fromkeys(f for term in (*terms, *outcome_terms) for f in term))
        used = dict.fromkeys([*(factor.column for factor in self.factors), *within])
        self.covariates = [name for name in used if name != RISK]

    def _main_effects(self) -> list[Term]:
        offered = {k: header for k, header in self._headers.items() if k not in self._left_out}
        ids = [header for key, header in offered.items() if key in self._shared and is_id(header)]
        alone = [h for key, h in offered.items() if key not in self._shared and not is_id(h)]
        names = [header for key, header in offered.items() if key in self._shared]
        if ids:
            self.notices.append(f"Left out as ids: {', '.join(ids)}.")
        if alone:
            self.notices.append(f"Left out, as only one table has them: {', '.join(alone)}.")
        if "weight" in offered and "weight" in self._shared:
            self.notices.append(
                f"{offered['weight']} is taken as a covariate. If it is a survey weight, give "
                f"--weight {offered['weight']}."
            )
        if terms := [(TermFactor(name),) for name in names if name not in ids]:
            return list(terms)
        if not self._has_risk:
            self._faults.append("The source and the target share no covariate. Name them alike.")
        self.notices.append("The tables share no covariate, so the weights rest on the risk alone.")
        return [(TermFactor(RISK, "logit"),)]

    def _term(self, text: str) -> Term:
        if text.casefold() in map(str.casefold, self._shared.values()):
            return (TermFactor(self._column(text, "The term")),)
        try:
            factors = parse_term(text)
        except ValueError as advice:
            self._faults.append(f"The term {text!r} cannot be read. {advice}")
            return ()
        return tuple(replace(f, column=self._column(f.column, "The term")) for f in factors)

    def _column(self, name: str, where: str) -> str:
        key = header_key(name)
        if key == header_key(self._request.risk) and self._has_risk:
            return RISK
        # Marks that a key drops could turn x1^4 into the column x14.
        found = self._shared.get(key, "")
        if not found or any(mark in name and mark not in found for mark in "^(+:/"):
            self._faults.append(
                f"{where} {name!r} names no covariate that source and target share. They share: "
                f"{', '.join(self._shared.values())[:300] or 'none'}."
            )
        return found or name


def is_id(header: str) -> bool:
    found = _ID.search(header) or _ID_KEYS.fullmatch(header_key(header))
    return bool(found) and not holds_concepts(header)
