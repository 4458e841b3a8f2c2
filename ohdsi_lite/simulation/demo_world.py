"""The worlds of the demo and of the tutorial, which share their clinics and controls.

The demo has two invented painkillers, one real harm and one false alarm. Prescribers give the
newer drug to older and sicker people, which the records show, and to frail people, which they do
not. Frailty also brings on most outcomes, so some bias outlasts adjustment.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from statistics import NormalDist

from ohdsi_lite.simulation import demo_chart as chart
from ohdsi_lite.simulation.demo_chart import condition, drug
from ohdsi_lite.simulation.world import (
    DrugEffect,
    DrugPair,
    Event,
    Prescribing,
    Risk,
    World,
    spread,
)

FRAILTY_ODDS_RATIO = 1.7  # of getting the target drug, for one SD, when `unmeasured` is 1
TYPICAL_FRAILTY_RATIO = 1.43  # of an outcome's rate, for one SD
FRAILTY_RATIO_SPREAD = 1.35  # geometric SD of that ratio among the controls
CONTROL_YEARLY_RATES = (0.0003, 0.035)

TARGET = drug("Fictoprofen", "X01AA")
COMPARATOR = drug("Mythoxicam", "X01AB")

REAL_HARM = Event(
    condition("Stomach bleeding", chart.GUT, "Bleeding stomach ulcer", "Bleeding gastritis"),
    yearly_rate=0.025,
    risk=Risk(
        age=1.3,
        female=0.8,
        frailty=TYPICAL_FRAILTY_RATIO,
        illnesses={"Heartburn": 1.8, "Heart failure": 1.5, "Chronic kidney disease": 1.5},
    ),
    days=7,
    admitted=0.6,
    fatal=0.03,
)
FALSE_ALARM = Event(
    condition("Chest infection", chart.LUNGS, "Acute bronchitis", "Pneumonia"),
    yearly_rate=0.13,
    risk=Risk(age=1.15, frailty=1.75, illnesses={"Asthma": 1.8, "Heart failure": 1.5}),
    days=14,
    admitted=0.1,
    fatal=0.005,
)

CONTROLS = {
    chart.SKIN: (
        "Ingrown nail", "Acne", "Wart", "Athlete's foot", "Skin tag", "Dandruff", "Corn of toe",
        "Sebaceous cyst", "Impetigo", "Scabies", "Ringworm", "Head lice",
    ),
    "Eye disease": (
        "Stye", "Cataract", "Dry eye", "Short sight", "Astigmatism", "Blocked tear duct",
        "Eye floaters",
    ),
    "Ear, nose or throat disease": (
        "Impacted earwax", "Swimmer's ear", "Deviated septum", "Tonsil stone", "Snoring",
        "Laryngitis",
    ),
    "Mouth disease": ("Tooth decay", "Cold sore", "Impacted wisdom tooth", "Teeth grinding"),
    chart.BONES: (
        "Bunion", "Ganglion cyst", "Hammer toe", "Trigger finger", "Flat foot", "Heel spur",
        "Tennis elbow",
    ),
    chart.GUT: ("Inguinal hernia", "Lactose intolerance", "Gallstone", "Pinworm", "Appendicitis"),
    "Injury": (
        "Insect bite", "Sprained ankle", "Splinter", "Dog bite", "Cut finger", "Blister of foot",
        "Scald", "Whiplash", "Frostbite",
    ),
}  # fmt: skip

# The tutorial is the Book of OHDSI's example, with invented people and rates. Its drugs and
# outcomes have their real concept ids, so that its study also runs on a real CDM.
INDICATION = "High blood pressure"
CLASSES = {
    "C": "Cardiovascular system",
    "C03": "Diuretics of the cardiovascular system",
    "C03A": "Thiazides and the like",
    "C03AA": "Thiazides",
    "C09": "Drugs for the renin-angiotensin system",
    "C09A": "Plain ACE inhibitors",
    "C09AA": "ACE inhibitors",
}
ACE_INHIBITOR, THIAZIDE = drug("Lisinopril", "C09AA"), drug("Hydrochlorothiazide", "C03AA")
# Known to the vocabulary, as the file that `init` writes names them, but taken by nobody.
UNUSED = (drug("Enalapril", "C09AA"), drug("Ramipril", "C09AA"), drug("Chlorthalidone", "C03AA"))

# Both are far commoner than in life, so that a small CDM has the power.
ANGIOEDEMA = Event(
    condition("Angioedema", chart.SKIN),
    yearly_rate=0.02,
    risk=Risk(female=1.3, frailty=TYPICAL_FRAILTY_RATIO, illnesses={"Asthma": 1.5}),
    days=3,
    admitted=0.2,
)
INFARCTION = Event(
    condition("Myocardial infarction", chart.HEART),
    yearly_rate=0.03,
    risk=Risk(
        age=1.4,
        female=0.7,
        frailty=TYPICAL_FRAILTY_RATIO,
        illnesses={"Type 2 diabetes": 2, "Heart failure": 2},
    ),
    days=7,
    admitted=1,
    fatal=0.05,
)


def demo_world(effect: float, unmeasured: float) -> World:
    choice = Prescribing(
        target_share=0.22,
        risk=Risk(age=1.25, female=1.25, frailty=FRAILTY_ODDS_RATIO**unmeasured),
        trend=1.06,
        chart={
            "Heartburn": 1.9,
            "Heart failure": 1.8,
            "Chronic kidney disease": 1.8,
            "Type 2 diabetes": 1.4,
            "Asthma": 1.4,
            "Low back pain": 0.7,
            "Imaginazole": 1.5,
            "Fablopril": 1.3,
            "Gastroscopy": 1.6,
            "Physiotherapy": 0.7,
            "Creatinine": 1.4,
            "Smoker": 1.3,
            "Walking stick": 1.5,
        },
    )
    pair = DrugPair(
        indication="Osteoarthritis",
        target=TARGET,
        comparator=COMPARATOR,
        treated_share=0.97,
        choice=choice,
        days_supply=60,
        mean_fills=8,
        switch_share=0.12,
        restart_share=0.25,
    )
    return World(
        name="Simulated joint pain clinics",
        first_day=date(2014, 1, 1),
        last_day=date(2023, 12, 31),
        yearly_mortality=0.006,
        mortality_risk=Risk(age=2.0, female=0.7, frailty=1.5, illnesses={"Heart failure": 2.5}),
        illnesses=chart.ILLNESSES,
        drug_classes=chart.DRUG_CLASSES,
        pairs=(pair,),
        chart=chart.EVENTS,
        outcomes=(REAL_HARM, FALSE_ALARM),
        negative_controls=tuple(_negative_controls()),
        effects=(DrugEffect(TARGET.name, REAL_HARM.code.name, effect),),
    )


def _negative_controls() -> Iterator[Event]:
    """Controls from rare to common, each confounded in its own way, the same for every seed."""
    codes = [condition(name, group) for group, names in CONTROLS.items() for name in names]
    rarest, commonest = CONTROL_YEARLY_RATES
    for position, code in enumerate(codes):
        rate, frailty, age, sex = (spread(position, prime) for prime in (2, 3, 5, 7))
        illness = chart.ILLNESSES[position % len(chart.ILLNESSES)].name
        risk = Risk(
            age=0.95 + 0.35 * age,
            female=0.8 + 0.5 * sex,
            frailty=TYPICAL_FRAILTY_RATIO * FRAILTY_RATIO_SPREAD ** NormalDist().inv_cdf(frailty),
            illnesses={illness: 1.5},
        )
        yield Event(code, rarest * (commonest / rarest) ** rate, risk)


def tutorial_world(effect: float, unmeasured: float) -> World:
    """The demo's clinics and controls, with another indication, pair of drugs and outcomes."""
    demo = demo_world(effect, unmeasured)
    choice = Prescribing(
        target_share=0.45,
        risk=Risk(age=1.1, female=0.75, frailty=FRAILTY_ODDS_RATIO**unmeasured),
        chart={"Type 2 diabetes": 2.5, "Heart failure": 2.5, "Chronic kidney disease": 1.8},
    )
    pair = replace(
        demo.pairs[0],
        indication=INDICATION,
        target=ACE_INHIBITOR,
        comparator=THIAZIDE,
        choice=choice,
    )
    shares = {INDICATION: 0.95, "Osteoarthritis": 0.2}
    replaced = ("Fablopril", "Heart attack")
    return replace(
        demo,
        name="Simulated blood pressure clinics",
        illnesses=tuple(
            replace(each, prevalence=shares.get(each.name, each.prevalence))
            for each in demo.illnesses
        ),
        drug_classes={**demo.drug_classes, **CLASSES},
        pairs=(pair,),
        chart=(
            *(event for event in demo.chart if event.code.name not in replaced),
            *(Event(code, yearly_rate=0) for code in UNUSED),
        ),
        outcomes=(ANGIOEDEMA, INFARCTION),
        effects=(DrugEffect(ACE_INHIBITOR.name, ANGIOEDEMA.code.name, effect),),
    )
