"""The benchmark's world: no drug has any effect, and each stratum misleads in its own way.

The four main outcomes share 25 pairs of drugs. Three of the four main exposures share 25 outcomes.
"""

from dataclasses import dataclass, replace
from datetime import date
from itertools import product
from typing import Literal

from ohdsi_lite.simulation.demo_chart import GUT, MIND, condition
from ohdsi_lite.simulation.demo_world import CONTROLS
from ohdsi_lite.simulation.world import (
    Code,
    DrugPair,
    Event,
    Illness,
    Prescribing,
    Prompt,
    Risk,
    World,
    spread,
)

STRATUM_SIZE = 25
# Drugs and outcomes both gather in older women. Every design allows for that, and it puts
# enough events on each drug without many records.
INDICATION_RISK = Risk(age=2.4, female=12.0)
OUTCOME_RISK = Risk(age=1.9, female=10.0)
PREVALENCE, YEARLY_RATE = 0.022, 0.0023
COMORBIDITY = Illness("Heart failure", 0.25)
HARMFUL_INDICATION = "Chronic kidney disease"

INDICATIONS = (
    "Acid reflux", "Allergic rhinitis", "Anxiety", "Asthma", "Back pain", "Constipation", "Eczema",
    "Enuresis", "Epilepsy", "Essential tremor", "Glaucoma", "Gout", "High blood pressure",
    "High cholesterol", "Insomnia", "Iron deficiency", "Migraine", "Neuralgia", "Osteoporosis",
    "Overactive bladder", "Psoriasis", "Restless legs", "Rosacea", "Underactive thyroid", "Vertigo",
)  # fmt: skip
DRUG_STEMS = ("Fabu", "Ficto", "Mytho", "Simu", "Phanta")
DRUG_ENDINGS = (
    "lastine", "lukast", "pezil", "setron", "triptan", "zosin", "dipine", "fenacin", "gliptin",
    "vaptan",
)  # fmt: skip


@dataclass(frozen=True)
class BiasStratum:
    name: str
    kind: Literal["Exposure control", "Outcome control"]
    bias: str
    mechanism: str
    controls: list[tuple[DrugPair, Event]]
    prompts: tuple[Prompt, ...] = ()


def benchmark_strata() -> list[BiasStratum]:
    return [*_of_main_outcomes(), *_of_main_exposures()]


def benchmark_world(strata: list[BiasStratum]) -> World:
    controls = [control for stratum in strata for control in stratum.controls]
    pairs = {pair.indication: pair for pair, _ in controls}
    outcomes = {event.code.name: event for _, event in controls}
    visits = {COMORBIDITY.name: 1.0} | dict.fromkeys(pairs, 0.1)
    return World(
        name="Simulated benchmark population",
        first_day=date(2014, 1, 1),
        last_day=date(2023, 12, 31),
        yearly_mortality=0.004,
        mortality_risk=Risk(age=2.0, female=0.7),
        illnesses=(COMORBIDITY, *(Illness(name, PREVALENCE, INDICATION_RISK) for name in pairs)),
        drug_classes={},
        pairs=tuple(pairs.values()),
        chart=tuple(
            Event(condition(name, "Long-term illness"), rate, among=name)
            for name, rate in visits.items()
        ),
        outcomes=(),
        negative_controls=tuple(outcomes.values()),
        effects=(),
        prompts=tuple(prompt for stratum in strata for prompt in stratum.prompts),
    )


def _pair(indication: str, target: str, comparator: str) -> DrugPair:
    return DrugPair(
        indication=indication,
        target=Code(target, "Drug"),
        comparator=Code(comparator, "Drug"),
        treated_share=0.9,
        choice=Prescribing(target_share=0.62),
        days_supply=180,
        mean_fills=3.5,
        switch_share=0.03,
        restart_share=0.07,
        uptake=1.0,
    )


def _of_main_outcomes() -> list[BiasStratum]:
    names = [stem + ending for ending, stem in product(DRUG_ENDINGS, DRUG_STEMS)]
    pairs = list(map(_pair, INDICATIONS, names[:STRATUM_SIZE], names[STRATUM_SIZE:]))

    def stratum(event: Event, bias: str, mechanism: str) -> BiasStratum:
        controls = [(pair, event) for pair in pairs]
        return BiasStratum(event.code.name, "Exposure control", bias, mechanism, controls)

    def prompted(plain: BiasStratum, most: float, days: tuple[int, int]) -> BiasStratum:
        prompts = (Prompt(plain.name, p, most * spread(n, 3), days) for n, p in enumerate(pairs))
        return replace(plain, prompts=tuple(prompts))

    def outcome(name: str, group: str) -> Event:
        return Event(condition(name, group), YEARLY_RATE, OUTCOME_RISK)

    pancreatitis = stratum(
        outcome("Acute pancreatitis", GUT),
        "none",
        "The drugs are chosen at random, their use is steady, and so is the outcome's rate.",
    )
    bleeding = stratum(
        outcome("Gut bleeding", GUT),
        "protopathic bias",
        "Early symptoms lead to the target 1 to 30 days before the outcome, in up to 2% of events "
        "for each drug.",
    )
    stroke = stratum(
        replace(outcome("Stroke", MIND), fatal=0.4),
        "fatal outcome",
        "40% of events kill on the day, which ends observation and rules out later treatment.",
    )
    colitis = stratum(
        outcome("Colitis", GUT),
        "reverse causation",
        "The outcome leads to the target 1 to 60 days later, in up to 3% of events for each drug.",
    )
    return [
        pancreatitis,
        prompted(bleeding, 0.02, (-30, -1)),
        stroke,
        prompted(colitis, 0.03, (1, 60)),
    ]


def _of_main_exposures() -> list[BiasStratum]:
    codes = [condition(name, group) for group, names in CONTROLS.items() for name in names]
    steady = [
        Event(
            code,
            0.72 * YEARLY_RATE,
            replace(
                OUTCOME_RISK,
                frailty=1 + 0.8 * spread(n, 2),
                illnesses={
                    COMORBIDITY.name: 1 + 2 * spread(n, 3),
                    HARMFUL_INDICATION: 1 + spread(n, 5),
                },
            ),
        )
        for n, code in enumerate(codes[0::2])
    ]
    rising = [
        Event(code, 0.8 * YEARLY_RATE, OUTCOME_RISK, trend=1.1 + 0.2 * spread(n, 2))
        for n, code in enumerate(codes[1::2])
    ]

    def stratum(pair: DrugPair, outcomes: list[Event], bias: str, mechanism: str) -> BiasStratum:
        controls = [(pair, event) for event in outcomes]
        return BiasStratum(pair.target.name, "Outcome control", bias, mechanism, controls)

    return [
        stratum(
            _pair(HARMFUL_INDICATION, "Fablopril", "Legendosartan"),
            steady,
            "confounding by indication",
            "The illness that both drugs treat multiplies each outcome's rate by 1 to 2.",
        ),
        stratum(
            replace(
                _pair("Type 2 diabetes", "Inventformin", "Storyglitazone"),
                choice=Prescribing(0.5, Risk(age=1.3), chart={COMORBIDITY.name: 10}),
            ),
            steady,
            "measured confounding",
            "The target goes to older people and those with heart failure on record, which "
            "multiplies each outcome's rate by 1 to 3.",
        ),
        stratum(
            replace(
                _pair("Osteoarthritis", "Fictoprofen", "Mythoxicam"),
                choice=Prescribing(0.62, Risk(frailty=3)),
            ),
            steady,
            "unmeasured confounding",
            "The target goes to frail people. Frailty is never recorded, and each SD of it "
            "multiplies an outcome's rate by 1 to 1.8.",
        ),
        stratum(
            replace(_pair("Depression", "Dreamoxetine", "Reveriline"), uptake=1.4),
            rising,
            "time trends",
            "Starts of both drugs rise by 40% a year, and each outcome's rate by 10 to 30%.",
        ),
    ]
