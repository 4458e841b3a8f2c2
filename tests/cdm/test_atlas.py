"""ATLAS definitions and concept sets, on timelines worked by hand."""

import json

import pytest

from ohdsi_lite.cdm.cohorts.atlas import cohort_steps
from ohdsi_lite.cdm.cohorts.build import build_cohorts, fingerprint
from ohdsi_lite.cdm.cohorts.checks import definition_faults
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition, with_files_read
from ohdsi_lite.cdm.cohorts.members import Members
from ohdsi_lite.errors import InputError
from testbed.atlas_json import concept_set, item, new_users, rule, with_entry
from testbed.timelines import (
    ASTHMA,
    INPATIENT,
    LISINOPRIL,
    LISINOPRIL_TABLET,
    LISINOPRIL_WITH_THIAZIDE,
    LUNG_DISEASE,
    SEVERE_ASTHMA,
    THIAZIDE,
    day,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def read(tmp_path):
    def from_file(key, content):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "x.json").write_text(text, encoding="utf-8")
        return CohortDefinition.model_validate(with_files_read({key: "x.json"}, tmp_path))

    return from_file


def spans(cdm, definition):
    cohort = build_cohorts(cdm, {1: definition}, of_people_in=None)["cohort"]
    return [
        (row.subject_id, row.start_day - day(0), row.end_day - day(0))
        for row in cohort.itertuples()
    ]


def test_entries_and_inclusion_counts_worked_by_hand(timelines, tmp_path, read):
    tablet = LISINOPRIL_TABLET
    timelines.person(1).condition(ASTHMA, -5).drug(tablet, 0, 29).drug(tablet, 50, 80)
    timelines.person(2).drug(tablet, 0, 29)
    timelines.person(3).condition(SEVERE_ASTHMA, -5).drug(THIAZIDE, -9, 0).drug(tablet, 0, 29)
    timelines.person(4, observed=[(-100, 100)]).condition(ASTHMA, -5).drug(tablet, 0, 29)
    timelines.person(5, born=None).condition(ASTHMA, -5).drug(tablet, 0, 29)
    definition = read("atlas", new_users())
    with timelines.open(tmp_path) as cdm:
        assert definition_faults(cdm, {"x": definition}) == []
        assert spans(cdm, definition) == [(1, 0, 80)]
        both = build_cohorts(
            cdm, {1: CohortDefinition(drugs=[THIAZIDE]), 2: definition}, of_people_in=[2]
        )
        entering = Members(cdm, [definition]).entering(definition)
    assert both["size"].persons.tolist() == [1, 1]
    assert both["steps"].iloc[:, 2:].to_numpy().tolist() == [
        ["Entry events", 4, 4],
        ["Has asthma", 3, 3],
        ["No thiazide", 2, 2],
        ["After the limit per person and the exit rules", 2, 2],
        ["Of a known person, with a start date", 1, 1],
    ]
    assert entering == {LISINOPRIL, tablet, LISINOPRIL_WITH_THIAZIDE}


@pytest.mark.parametrize("ends", [(10, 40), (40, 10)])
def test_the_order_of_one_days_records_decides_nothing(ends, timelines, tmp_path, read):
    person = timelines.person(1)
    for end in ends:
        person.drug(LISINOPRIL, 0, end)
    until_its_end = {"DateOffset": {"DateField": "EndDate", "Offset": 0}}
    definition = read("atlas", new_users(InclusionRules=[], EndStrategy=until_its_end))
    with timelines.open(tmp_path) as cdm:
        assert spans(cdm, definition) == [(1, 0, 10)]


@pytest.mark.parametrize(("limit", "starts"), [("All", [0, 366]), ("Last", [366])])
def test_calendar_entries_that_atlas_leaves_tied_are_in_order(
    limit, starts, timelines, tmp_path, read
):
    """Born in 2019, the person is too young for the earliest of the three dates."""
    timelines.person(1, born=2019)
    dates = [{"StartDate": f"{year}-01-01"} for year in (2020, 2021, 2019)]
    entry = {
        "CriteriaList": [{"ObservationPeriod": {"UserDefinedPeriod": each}} for each in dates],
        "ObservationWindow": {},
        "PrimaryCriteriaLimit": {"Type": limit},
    }
    given = {
        "PrimaryCriteria": entry,
        "AdditionalCriteria": {
            "Type": "ALL",
            "DemographicCriteriaList": [{"Age": {"Op": "gt", "Value": 0}}],
        },
        "QualifiedLimit": {"Type": "All"},
        "ExpressionLimit": {"Type": "All"},
        "EndStrategy": {"DateOffset": {"Offset": 0}},
    }
    with timelines.open(tmp_path) as cdm:
        assert spans(cdm, read("atlas", given)) == [(1, start, start) for start in starts]


def test_a_drug_within_an_entry_visit_defines_the_cohort(timelines, tmp_path, read):
    nested = {"Type": "ALL", "Groups": [rule("", "DrugExposure", 0, 1)["expression"]]}
    nested["CriteriaList"] = rule("", "DrugExposure", 2, 0)["expression"]["CriteriaList"]
    given = with_entry({"VisitOccurrence": {"CorrelatedCriteria": nested}}) | {"EndStrategy": None}
    definition = read("atlas", given)
    timelines.person(1)
    with timelines.open(tmp_path) as cdm:
        entering = Members(cdm, [definition]).entering(definition)
    assert LISINOPRIL in entering
    assert THIAZIDE not in entering


def drug(**keys):
    return with_entry({"DrugExposure": {"CodesetId": 0, **keys}})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (new_users(InclusionRule=[]), "InclusionRule is an unknown key"),
        (drug(first=True), r"CriteriaList\[1\]\.DrugExposure\.first is an unknown key"),
        (with_entry({"Note": {}}), "Note is no known kind"),
        (with_entry({"LocationRegion": {}}), "LocationRegion is not supported"),
        (with_entry({"CustomEra": {"GapDays": 3}}), "CustomEra is not supported"),
        (with_entry(None), "is empty"),
        (drug(OccurrenceEndDate={"Op": "lt", "Value": "2020-01-01"}), "the start date in its"),
        (drug(EffectiveDrugDose={"Op": "gt", "Value": 5}), "EffectiveDrugDose is not supported"),
        (drug(StopReason={"Op": "contains", "Text": "it's"}), "StopReason is not supported"),
        (drug(Age={"Op": "gt", "Value": 17.5}), "Age.Value would be changed from 17.5"),
        (drug(Quantity={"Op": "gt", "Value": 0.00001}), "it may have 4 decimals"),
        (drug(Age={"Op": "bt", "Value": 17}), "Age.Extent is missing"),
        (drug(Age={"Op": "debt", "Value": 17}), "Op must be one of"),
        (drug(OccurrenceStartDate={"Op": "lt", "Value": "01-02-2020"}), "must be a date"),
        (drug(CodesetId=9), "concept set 9, which is not there"),
        (drug(CodesetId=0.5), "must be a whole number"),
        (drug(Gender="female"), r"DrugExposure\.Gender must be a list"),
        (drug(First="maybe"), r"CriteriaList\[1\]\.DrugExposure\.First cannot be"),
        (drug(CodesetId=[0, 1]), "CodesetId cannot be"),
        (with_entry({"Death": {}, "Specimen": {}}), "an object with one key"),
        (new_users(ExpressionLimit={"Type": "Second"}), "must be one of All, First, Last"),
        (new_users(InclusionRules=[rule("r", "DrugExposure", 0, 1)] * 51), "over 50 rules"),
        (concept_set(item(ASTHMA)), "This is a concept set"),
        ({}, "PrimaryCriteria is missing"),
        ("[1]", "not an ATLAS export"),
        ('{"Title": 1, "Title": 2}', "Title twice"),
        ("[" * 100_000, "not valid JSON"),
        ('{"a":' * 99 + "1" + "}" * 99, "nested over"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_the_compiler_would_get_wrong_is_named(given, message, read):
    with pytest.raises(InputError, match=message):
        read("atlas", given)


def test_names_never_reach_the_sql(read):
    given = new_users(InclusionRules=[rule("it's; @x {y}", "DrugExposure", 0, 1)], Title="it's")
    given["ConceptSets"][0]["name"] = "it's"
    assert "it's" not in "".join(cohort_steps(read("atlas", given).atlas).values())


def test_a_file_as_other_tools_save_it_is_the_same_definition(read):
    clean = read("atlas", new_users())
    loose = new_users(AdditionalCriteria=None)
    loose["PrimaryCriteria"]["ObservationWindow"]["PriorDays"] = "365"
    assert read("atlas", "\ufeff" + json.dumps(loose, indent=2).replace("\n", "\r\n")) == clean
    assert read("atlas", {"name": "x", "expression": json.dumps(loose)}) == clean
    assert CohortDefinition.model_validate(json.loads(clean.model_dump_json())) == clean


def as_r_writes_it(value):
    """Every value is boxed."""
    if isinstance(value, dict):
        return {key: as_r_writes_it(each) for key, each in value.items()} or []
    return [as_r_writes_it(each) for each in value] if isinstance(value, list) else [value]


def test_the_forms_that_r_gives_a_definition_are_the_same_definition(read, tmp_path):
    clean = read("atlas", new_users())
    assert read("atlas", as_r_writes_it(new_users())) == clean
    assert read("atlas", [{"expression": [json.dumps(new_users())]}]) == clean
    loose = new_users(AdditionalCriteria={"CriteriaList": [], "Type": {}}, Title={})
    [entry] = loose["PrimaryCriteria"]["CriteriaList"]
    entry["DrugExposure"] |= {"Age": {}, "Gender": {}, "StopReason": {"Op": {}}, "Refills": []}
    loose["PrimaryCriteria"]["CriteriaList"] = entry | {"Death": {}, "Specimen": {"Age": {}}}
    loose["PrimaryCriteria"]["PrimaryCriteriaLimit"]["Type"] = "FIRST"
    assert read("atlas", loose) == clean
    text = json.dumps(new_users(Title="Sjögren"), ensure_ascii=False)
    for encoding in ("cp1252", "utf-16"):
        (tmp_path / "x.json").write_bytes(text.encode(encoding))
        assert with_files_read({"atlas": "x.json"}, tmp_path)["atlas"]["Title"] == "Sjögren"


def test_a_definition_reads_as_a_sentence(read):
    definition = read("atlas", new_users())
    assert definition.has_duration
    assert definition.describe({}) == (
        'ATLAS definition: the first drug exposure of "ACE"; observed for 365 days before and 0 '
        'after; inclusion rules: "Has asthma", "No thiazide"; until the end of exposure to "ACE", '
        "with gaps of up to 30 days."
    )
    assert not read("atlas", new_users(EndStrategy={"DateOffset": {"Offset": 0}})).has_duration


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (with_entry({"DrugEra": {"CodesetId": 0}}), "reads drug_era, which is empty"),
        (drug(VisitType=[{"CONCEPT_ID": INPATIENT}]), "reads visit_occurrence, which is empty"),
        (drug(DrugType=[{"CONCEPT_ID": 1}]), "tests drug_type_concept_id, which drug_exposure"),
        (drug(DrugSourceConcept=0), "tests drug_source_concept_id"),
        (drug(CorrelatedCriteria=rule("", "DrugExposure", 0, 1)["expression"]), "drug_exposure_id"),
    ],
)
def test_an_absent_table_or_column_is_named(given, message, timelines, tmp_path, read):
    timelines.person(1).drug(LISINOPRIL, 0, 9)
    with timelines.open(tmp_path) as cdm:
        [fault] = definition_faults(cdm, {"x": read("atlas", given)})
    assert message in fault


def test_descendants_without_ancestors_are_refused(timelines, tmp_path, read):
    timelines.person(1).drug(LISINOPRIL, 0, 9)
    timelines.tables["concept_ancestor"].clear()
    given = {"a": read("atlas", new_users()), "b": read("drugs", concept_set(item(LISINOPRIL)))}
    with timelines.open(tmp_path) as cdm:
        faults = definition_faults(cdm, given)
    assert [fault[0] for fault in faults if "concept_ancestor" in fault] == ["a", "b"]


class TestConceptSets:
    OLD_CODE = 399

    @pytest.fixture(autouse=True)
    def people(self, timelines):
        timelines.concept(self.OLD_CODE, "Old code", "Condition", standard_concept=None)
        mapping = {"concept_id_1": self.OLD_CODE, "concept_id_2": ASTHMA}
        timelines.add("concept_relationship", relationship_id="Maps to", **mapping)
        for concept in (LUNG_DISEASE, ASTHMA, SEVERE_ASTHMA, self.OLD_CODE):
            timelines.person(concept).condition(concept, 0)

    def test_each_flag_is_honoured(self, timelines, tmp_path, read):
        lungs, alone = item(LUNG_DISEASE), {"includeDescendants": False}
        cases = [
            ([item(ASTHMA, **alone)], [301]),
            ([item(ASTHMA), item(777)], [301, 302]),
            ([lungs, item(ASTHMA, isExcluded=True)], [300]),
            ([lungs, item(ASTHMA, isExcluded=True, **alone)], [300, 302]),
            ([item(LUNG_DISEASE, includeMapped=True)], [300, 301, 302, 399]),
            ([item(399), lungs, item(ASTHMA, isExcluded=True, includeMapped=True)], [300]),
        ]
        definitions = {n: read("conditions", concept_set(*case[0])) for n, case in enumerate(cases)}
        with timelines.open(tmp_path) as cdm:
            assert definition_faults(cdm, definitions) == []
            cohort = build_cohorts(cdm, definitions, of_people_in=None)["cohort"]
            *_, fault = definition_faults(cdm, {"x": read("drugs", concept_set(lungs))})
        found = cohort.groupby("cohort_definition_id").subject_id.agg(list).tolist()
        assert found == [people for _, people in cases]
        assert "List it under conditions" in fault
        assert definitions[3].describe({300: "Lungs", 301: "Asthma"}) == (
            "Days with a diagnosis of Lungs with its descendants (but not Asthma alone)."
        )

    def test_fingerprint_follows_whether_a_mapping_is_valid(self, timelines, tmp_path, read):
        definition = read("conditions", concept_set(item(ASTHMA, includeMapped=True)))
        seen = []
        for reason in (None, "D"):
            timelines.tables["concept_relationship"][0]["invalid_reason"] = reason
            with timelines.open(tmp_path) as cdm:
                people = len(spans(cdm, definition))
                seen.append((cdm.fingerprint(), fingerprint(cdm, [definition]), people))
        assert [len(set(each)) for each in zip(*seen, strict=True)] == [1, 2, 2]

    def test_a_misspelt_flag_is_refused(self, read):
        with pytest.raises(InputError, match=r"items\[1\]\.excluded is an unknown key"):
            read("conditions", concept_set(item(ASTHMA, excluded=True)))
