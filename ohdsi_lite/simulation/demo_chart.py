"""The everyday medicine of the demo's world, from which a study draws its covariates."""

from ohdsi_lite.simulation.world import Code, Event, Illness, Reading, Risk

BONES = "Bone or joint disease"
HEART = "Heart or vessel disease"
GUT = "Digestive disease"
LUNGS = "Lung disease"
METABOLISM = "Metabolic disease"
MIND = "Mental or nervous disease"
SKIN = "Skin disease"
URINARY = "Kidney or urinary disease"


def condition(name: str, group: str, *subtypes: str) -> Code:
    return Code(name, "Condition", group, subtypes)


def drug(name: str, atc_code: str) -> Code:
    return Code(name, "Drug", atc_code, (f"{name} 10 mg tablet", f"{name} 20 mg tablet"))


ILLNESSES = (
    Illness("Osteoarthritis", 0.95, Risk(age=1.3)),
    Illness("Type 2 diabetes", 0.15, Risk(age=1.3, female=0.8)),
    Illness("High blood pressure", 0.35, Risk(age=1.6, illnesses={"Type 2 diabetes": 2.5})),
    Illness("Heart failure", 0.05, Risk(age=1.8, illnesses={"High blood pressure": 2.5})),
    Illness("Chronic kidney disease", 0.07, Risk(age=1.6, illnesses={"Type 2 diabetes": 3})),
    Illness("Heartburn", 0.22, Risk(age=1.1)),
    Illness("Asthma", 0.12, Risk(female=1.3)),
    Illness("Depression", 0.12, Risk(age=0.9, female=1.7)),
)

# No real ATC code starts with X, Y or Z.
DRUG_CLASSES = {
    "X": "Drugs for pain and mood",
    "X01": "Painkillers",
    "X01A": "Anti-inflammatory painkillers",
    "X01AA": "Fictoprofens",
    "X01AB": "Mythoxicams",
    "X01B": "Simple painkillers",
    "X01BA": "Pretendamols",
    "X02": "Drugs for mood",
    "X02A": "Antidepressants",
    "X02AA": "Dreamoxetines",
    "Y": "Drugs for heart and metabolism",
    "Y01": "Heart drugs",
    "Y01A": "Blood pressure drugs",
    "Y01AA": "Fabloprils",
    "Y01B": "Diuretics",
    "Y01BA": "Fantasemides",
    "Y02": "Drugs for metabolism",
    "Y02A": "Diabetes drugs",
    "Y02AA": "Inventformins",
    "Z": "Drugs for gut and lungs",
    "Z01": "Stomach drugs",
    "Z01A": "Acid blockers",
    "Z01AA": "Imaginazoles",
    "Z02": "Airway drugs",
    "Z02A": "Airway relaxants",
    "Z02AA": "Unrealterols",
}

_DIAGNOSES = (
    Event(
        condition("Osteoarthritis", BONES, "Knee osteoarthritis", "Hip osteoarthritis"),
        0.3,
        among="Osteoarthritis",
    ),
    Event(condition("Type 2 diabetes", METABOLISM), 1.5, among="Type 2 diabetes"),
    Event(condition("High blood pressure", HEART), 1.0, among="High blood pressure"),
    Event(condition("Heart failure", HEART), 2.0, among="Heart failure", admitted=0.15),
    Event(condition("Chronic kidney disease", URINARY), 1.5, among="Chronic kidney disease"),
    Event(condition("Heartburn", GUT), 1.5, among="Heartburn"),
    Event(condition("Asthma", LUNGS), 1.5, among="Asthma", admitted=0.03),
    Event(condition("Depression", MIND), 1.2, among="Depression"),
    Event(condition("Low back pain", BONES), 0.25, Risk(age=0.9), days=21),
    Event(condition("Migraine", MIND), 0.04, Risk(age=0.7, female=2.5)),
    Event(condition("Insomnia", MIND), 0.06, Risk(illnesses={"Depression": 3})),
    Event(condition("Eczema", SKIN), 0.05, Risk(illnesses={"Asthma": 3})),
    Event(condition("Bladder infection", URINARY), 0.03, Risk(age=1.2, female=4), days=5),
    Event(condition("High cholesterol", METABOLISM), 0.15, Risk(illnesses={"Type 2 diabetes": 3})),
    Event(condition("Heart attack", HEART), 0.006, Risk(age=1.6), admitted=1, fatal=0.1),
)

_PRESCRIPTIONS = (
    Event(drug("Pretendamol", "X01BA"), 0.2, Risk(age=1.1), days=14),
    Event(drug("Dreamoxetine", "X02AA"), 1.0, among="Depression", days=90),
    Event(drug("Fablopril", "Y01AA"), 1.2, among="High blood pressure", days=90),
    Event(drug("Fantasemide", "Y01BA"), 2.0, among="Heart failure", days=90),
    Event(drug("Inventformin", "Y02AA"), 1.5, among="Type 2 diabetes", days=90),
    Event(drug("Imaginazole", "Z01AA"), 1.2, among="Heartburn", days=30),
    Event(drug("Unrealterol", "Z02AA"), 1.2, among="Asthma", days=30),
)

_MEASUREMENTS = (
    Event(
        Code("Systolic blood pressure", "Measurement"),
        0.5,
        Risk(illnesses={"High blood pressure": 2}),
        reading=Reading(
            "millimeter mercury column", 122, 13, (90, 140), {"High blood pressure": 22}
        ),
    ),
    Event(
        Code("Creatinine", "Measurement"),
        0.2,
        Risk(age=1.2, illnesses={"Chronic kidney disease": 6}),
        reading=Reading(
            "milligram per deciliter", 0.95, 0.2, (0.6, 1.3), {"Chronic kidney disease": 0.9}
        ),
    ),
    Event(
        Code("Hemoglobin A1c", "Measurement"),
        0.1,
        Risk(illnesses={"Type 2 diabetes": 12}),
        reading=Reading("percent", 5.2, 0.5, (4, 6), {"Type 2 diabetes": 2}),
    ),
    Event(
        Code("Hemoglobin", "Measurement"),
        0.2,
        Risk(age=1.1),
        reading=Reading("gram per deciliter", 14, 1.3, (12, 17), {"Chronic kidney disease": -1.5}),
    ),
)

_OTHER_CARE = (
    Event(Code("Gastroscopy", "Procedure"), 0.02, Risk(illnesses={"Heartburn": 10})),
    Event(Code("Physiotherapy", "Procedure"), 0.25, Risk(age=0.85)),
    Event(Code("Joint X-ray", "Procedure"), 0.2),
    Event(Code("Electrocardiogram", "Procedure"), 0.1, Risk(illnesses={"Heart failure": 6})),
    Event(Code("Video consultation", "Procedure"), 0.08, Risk(age=0.8), trend=1.3),
    Event(Code("Joint replacement", "Procedure"), 0.015, Risk(age=1.4), admitted=1),
    Event(Code("Smoker", "Observation"), 0.12, Risk(female=0.8, illnesses={"Depression": 2})),
    Event(Code("Lives alone", "Observation"), 0.06, Risk(age=1.5)),
    Event(Code("Dietary advice", "Observation"), 0.08, Risk(illnesses={"Type 2 diabetes": 4})),
    Event(Code("Walking stick", "Device"), 0.04, Risk(age=1.8), days=180),
    Event(Code("Glucose meter", "Device"), 0.3, among="Type 2 diabetes", days=180),
)

EVENTS = _DIAGNOSES + _PRESCRIPTIONS + _MEASUREMENTS + _OTHER_CARE
