"""The tutorial's world: the Book of OHDSI's example, with invented people and rates.

Its drugs and outcomes have their real concept ids, so that its study also runs on a real CDM.
"""

from dataclasses import replace

from ohdsi_lite.simulation import demo_chart as chart
from ohdsi_lite.simulation.demo_chart import condition, drug
from ohdsi_lite.simulation.demo_world import FRAILTY_ODDS_RATIO, TYPICAL_FRAILTY_RATIO, demo_world
from ohdsi_lite.simulation.world import Choice, Effect, Event, Risk, World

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
TARGET, COMPARATOR = drug("Lisinopril", "C09AA"), drug("Hydrochlorothiazide", "C03AA")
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


def tutorial_world(effect: float, unmeasured: float) -> World:
    """The demo's clinics and controls, with another indication, pair of drugs and outcomes."""
    demo = demo_world(effect, unmeasured)
    choice = Choice(
        target_share=0.45,
        risk=Risk(age=1.1, female=0.75, frailty=FRAILTY_ODDS_RATIO**unmeasured),
        chart={"Type 2 diabetes": 2.5, "Heart failure": 2.5, "Chronic kidney disease": 1.8},
    )
    pair = replace(
        demo.pairs[0], indication=INDICATION, target=TARGET, comparator=COMPARATOR, choice=choice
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
        effects=(Effect(TARGET.name, ANGIOEDEMA.code.name, effect),),
    )
