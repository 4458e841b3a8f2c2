# ruff: noqa: E501  (a table of cases, one on each line)
import json
import re
from datetime import date

import pytest

from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.study.reading import parse_study, read_study
from testbed.studies import STUDY, write_study

DESIGN = 'design = "cohort_method"'


def study(tmp_path, *edits):
    return read_study(write_study(tmp_path, *edits)).finish()


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        ((DESIGN, f"{DESIGN}\nwashout_day = 1"), "analyses.crude.washout_day: unknown key. Did you mean washout_days?"),
        (("strata = 5", "stata = 5"), "analyses.stratified.adjustment.stata: unknown key. Did you mean strata?"),
        (("drugs = [100]", "drugs = [100], exlude = [1]"), "cohorts.ace.exlude: unknown key. Did you mean exclude?"),
        (("title", "Title"), "Title: unknown key. Did you mean title?"),
        ((DESIGN, f"{DESIGN}\nwashout_days = true"), "washout_days: write a whole number without quotes, not true."),
        ((DESIGN, f"{DESIGN}\nwashout_days = -1"), "washout_days: must be greater than or equal to 0, not -1."),
        ((DESIGN, f'{DESIGN}\nstudy_end = "03/04/2020"'), "study_end: write a date as year-month-day"),
        ((DESIGN, f"{DESIGN}\nmin_age = 60\nmax_age = 50"), "min_age (60) is after max_age (50)"),
        (('"stratify"', '"stratified"'), "unknown method 'stratified'. Did you mean stratify?"),
        (('"cohort_method"', '"cohort"'), "there is no design 'cohort'. Did you mean cohort_method?"),
        (('+ 1"', '+ 9", end = "cohort_start + 3"'), "it starts (cohort_start + 9) after it ends"),
        (("cohort_start + 1", "day 1"), 'time_at_risk.start: write "cohort_start" or'),
        (('same_as = "crude"', 'same_as = "crud"'), "there is no analysis 'crud'. Did you mean crude?"),
        (('same_as = "crude"', 'same_as = "stratified"'), "goes round in a circle"),
        (('target = "ace"', 'target = "ACE"'), "questions[1]: there is no cohort 'ACE'. Did you mean ace?"),
        (('target = "ace"', 'target = "thiazide"'), "thiazide is named twice"),
        (('comparator = "thiazide"', ""), "questions[1].comparator: missing"),
        (("drugs = [100]", "drugs = [100], devices = [700]"), "cohorts.ace: it mixes drug eras with single days"),
        (("drugs = [100]", "procedures = [400]"), "ace ends on the day that it starts"),
        (("[100]", '["100"]'), "cohorts.ace.drugs"),
        (("[controls]", "[controls]\npositive_effect_sizes = [nan]"), "write a finite number"),
        (("negative_outcomes = ", 'negative_outcomes = "no.csv" #'), "no.csv cannot be read"),
        (('"A small study"', "\u201cA small study\u201d"), "is not valid TOML"),
    ],
)  # fmt: skip
def test_a_fault_is_named_once_with_what_to_do(tmp_path, edit, fault):
    faults = read_study(write_study(tmp_path, edit)).faults
    assert fault in faults[0]
    assert len({each.partition(": ")[2] for each in faults}) == 1


def test_all_faults_are_listed_together(tmp_path):
    edits = ("title", "titel"), ("strata = 5", "strata = 1"), ('["angioedema"]', '["rash"]')
    assert len(read_study(write_study(tmp_path, *edits)).faults) == 3


def test_same_as_merges_tables_unless_the_method_differs(tmp_path):
    more = '[analyses.late]\nsame_as = "stratified"\ntime_at_risk = { end = "cohort_end + 30" }\n'
    more += '[analyses.matched]\nsame_as = "late"\nadjustment = { method = "match" }\n'
    analyses = read_study(write_study(tmp_path, text=STUDY + more)).finish().analyses
    window = analyses["matched"].time_at_risk
    assert (window.start, window.end) == ("cohort_start + 1", "cohort_end + 30")
    assert analyses["late"].adjustment.strata == 5
    assert analyses["matched"].adjustment.method == "match"


def test_the_protocol_hash_follows_meaning_and_not_spelling(tmp_path):
    plain = study(tmp_path).protocol_hash
    for edit in [
        ("A small study", "Another title"),
        (DESIGN, f"{DESIGN}\nwashout_days = 365  # the default"),
        ("cohort_start + 1", "Cohort start+1 day"),
        ("[1000, 1001,", "[1001, 1000, 1000,"),
        ("\ntitle", "\ufeff\r\ntitle"),
    ]:
        assert study(tmp_path, edit).protocol_hash == plain, edit
    for edit in [("strata = 5", "strata = 6"), ("[1000, ", "["), ("[310]", "[301]")]:
        assert study(tmp_path, edit).protocol_hash != plain, edit


def test_a_stored_study_reads_back_the_same_without_its_files(tmp_path):
    (tmp_path / "list.csv").write_text("concept_id\n1000\n")
    edits = (
        (DESIGN, f"{DESIGN}\nstudy_end = 2020-12-31"),
        ("_outcomes = [", '_outcomes = "list.csv" #'),
    )
    first = study(tmp_path, *edits)
    again = parse_study(json.loads(first.to_json()), tmp_path / "elsewhere").finish()
    assert again == first
    assert again.protocol_hash == first.protocol_hash
    assert again.analyses["crude"].study_end == date(2020, 12, 31)


def test_the_starter_file_is_sound_with_all_its_comments_switched_on(tmp_path):
    text = (data_folder("templates") / "study.toml").read_text("utf-8")
    lines = [re.sub(r"^# (\w+ = )", r"\1", line) for line in text.splitlines()]
    assert len(set(lines) - set(text.splitlines())) > 10
    assert read_study(write_study(tmp_path, text="\n".join(lines))).faults == []
