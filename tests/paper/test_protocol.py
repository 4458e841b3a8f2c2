"""The protocol says what the study file does, and nothing of any site."""

import html
import re

import pytest

from ohdsi_lite import check_study, write_protocol
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.paper.protocol import ProtocolView
from ohdsi_lite.paper.timeline_plot import stretch_words
from testbed import studies
from testbed.commands import as_json, command
from tests.subgroups import sexes


def planned(**settings):
    [analysis] = ProtocolView(check_study(sexes.study({}, analyses={"a": settings}))).analyses
    return analysis


def windows(**settings):
    return [
        stretch_words(each).replace("\N{MINUS SIGN}", "-").replace("\xa0", " ")
        for each in planned(**settings).timeline.stretches
    ]


def text_of(path):
    return html.unescape(
        re.sub(r"<(style|script).*?</\1>|<.*?>", " ", path.read_text("utf-8"), flags=re.S)
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {
                "design": "cohort_method",
                "washout_days": 180,
                "prior_outcome_days": 90,
                "covariates": {"include": ["conditions"], "long_term_days": 200, "gap_days": 3},
                "time_at_risk": {"start": "cohort_start + 7", "end": "cohort_end + 30"},
            },
            [
                "day -180 to day 0",
                "start of observation to day -1",
                "day -89 to day 6",
                "day -200 to day -3",
                "day -30 to day -3",
                "day 7 to end of exposure + 30 days",
            ],
        ),
        (
            {"design": "sccs", "pre_exposure_days": [60, 30], "end_of_observation_days": 10},
            [
                "start of observation + 365 days to end of observation",
                "day -60 to day -31",
                "day -30 to day -1",
                "day 1 to end of exposure",
                "end of observation - 9 days to end of observation",
            ],
        ),
        (
            {
                "design": "self_controlled_cohort",
                "washout_days": 0,
                "first_exposure_only": False,
                "time_at_risk": {"end": "cohort_start + 30"},
                "unexposed_time": {"gap_days": 14},
            },
            ["day -44 to day -15", "day 1 to day 30"],
        ),
        (
            {"design": "case_crossover", "washout_days": 10, "first_outcome_only": False},
            ["day -30 to day 0", "day -30", "day 0"],
        ),
    ],
)
def test_the_windows_are_those_worked_out_on_paper(settings, expected):
    assert windows(**settings) == expected


@pytest.mark.parametrize("design", DESIGNS)
def test_every_design_has_a_whole_trial_and_a_diagram_of_all_its_windows(design):
    analysis = planned(design=design)
    assert all(part.trial and part.emulation for part in analysis.components)
    emulation = " ".join(part.emulation for part in analysis.components)
    settings = DESIGNS[design].settings(design=design).model_dump(mode="json", exclude_none=True)
    assert all(said in emulation for said in DESIGNS[design].methods(settings).values())
    assert "at risk" in {each.purpose for each in analysis.timeline.stretches}
    assert len(analysis.plot.figure().axes[0].patches) == len(analysis.timeline.stretches)


def test_the_contrast_follows_the_end_of_the_time_at_risk():
    contrasts = [
        next(
            p.trial
            for p in planned(design="cohort_method", time_at_risk={"end": end}).components
            if p.name == "Causal contrast"
        )
        for end in ("cohort_end + 30", "observation_end", "cohort_start + 365")
    ]
    assert ["per-protocol" in each for each in contrasts] == [True, False, False]


def test_a_protocol_needs_no_cdm_and_keeps_names_as_text(tmp_path):
    study = sexes.study(title="<script>alert(1)</script>", diagnostics={"max_mdrr": 3.5})
    page = write_protocol(study, tmp_path / "p.html")
    assert "<script>alert" not in page.read_text("utf-8")
    wanted = [check_study(study).protocol_hash, *sexes.SUBGROUPS, *map(str, sexes.CONTROLS)]
    assert all(each in text_of(page) for each in [*wanted, "below 3.5", study["title"]])


@pytest.mark.slow
def test_with_a_cdm_it_names_concepts_and_counts_nobody(small_cdm, tmp_path):
    study, page = studies.write_study(tmp_path), tmp_path / "p.html"
    said = as_json("check", study, "--cdm", small_cdm, "--report", page)
    assert said["report"] == str(page)
    assert "Control 1000" in (text := text_of(page))
    people = [said["cdm"]["persons"], *(each["persons"] for each in said["cohorts"])]
    assert not {f"{n:,}" for n in people} & set(re.findall(r"\d[\d,]*\d", text))


@pytest.mark.slow
def test_a_specification_has_a_protocol_with_the_hash_of_its_check(shared, tmp_path):
    specification, page = shared / "strategus" / "specs" / "glp1_dili.json", tmp_path / "p.html"
    said = as_json("check", specification, "--report", page)
    text = text_of(page)
    assert all(each in text for each in [said["protocol_hash"], *said["not_run"]])
    assert all(each["name"] in text for each in said["analyses"])


def test_a_faulty_study_has_no_protocol_and_a_study_is_not_written_over(tmp_path):
    study = studies.write_study(tmp_path, ('target = "ace"', 'target = "none"'))
    before = study.read_bytes()
    for page in (tmp_path / "p.html", study, tmp_path / "absent" / "p.html"):
        command("check", study, "--report", page, exit_code=2)
    assert list(tmp_path.iterdir()) == [study]
    assert study.read_bytes() == before
