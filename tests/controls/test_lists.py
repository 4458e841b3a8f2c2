import json
from collections import Counter

import pytest

from ohdsi_lite import InputError
from ohdsi_lite.controls.lists import (
    read_exposure_controls,
    read_outcome_controls,
    read_reference_set,
)


def read(tmp_path, text, reader=read_outcome_controls):
    path = tmp_path / "controls.csv"
    path.write_bytes(text.encode())
    return reader(path)


@pytest.mark.parametrize(
    "text",
    [
        "concept_id,name\n4329847,a\n81151,b\n",
        "\ufeffControls, 2024\r\n\r\nName;Concept ID\r\na;4329847\r\n;\r\nb; 81151 \r\n",
        'Id,Code,Name\n"4,329,847",1,a\n81151.0,2,b',
        "outcomeId\n4 329 847\n81.151\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == [4329847, 81151]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("concept_id\n2.009E+09\n", r"line 2, column concept_id: '2.009E\+09': the id has lost"),
        ("concept_id\n4,329,847\n", "line 2: 3 cells under 1 headers"),
        ("concept_id,name\n,Asthma\n", "line 2, column concept_id: '': write a concept id"),
        ("id,condition_concept_id\n1,81151\n", "more than one kind of id"),
        ("concept_id,groundTruth\n81151,1\n", "a believed effect is no negative control"),
        ("4329847\n81151\n", "no column headed concept_id"),
        ("concept_id\n", "no rows under its header"),
    ],
)
def test_a_doubtful_list_is_refused_with_the_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_stratum_is_what_its_controls_share(tmp_path):
    text = (
        "target_id,target_name,outcome_id,outcome_name,type,target_concept_ids\n"
        "1,statins,7,Stroke,Exposure control,11;12\n2,aspirin,8,Rash,outcome control,\n"
    )
    rows = read(tmp_path, text, read_reference_set)
    assert [(row["target"], row["stratum"]) for row in rows] == [
        ([11, 12], "Stroke"),
        ([2], "aspirin"),
    ]


@pytest.mark.parametrize(
    ("name", "rows", "believed", "strata"),
    [
        ("ohdsi_benchmark_negative_controls", 200, 0, 8),
        ("ohdsi_development_negative_controls", 76, 0, 1),
        ("omop_reference_set", 399, 165, 4),
    ],
)
def test_published_sets_load_whole(shared, name, rows, believed, strata):
    pairs = read_reference_set(shared / "reference" / "reference_sets" / f"{name}.csv")
    assert len(pairs) == len({json.dumps(pair) for pair in pairs}) == rows
    assert sum(pair["believed_effect"] for pair in pairs) == believed
    assert len(Counter(pair["stratum"] for pair in pairs)) == strata


def test_the_eu_adr_set_and_the_book_s_list_load_whole(shared):
    folder = shared / "reference" / "reference_sets"
    truths = Counter(
        p["believed_effect"] for p in read_reference_set(folder / "euadr_reference_set.csv")
    )
    assert truths == {True: 43, False: 50}
    assert len(set(read_outcome_controls(folder / "book_acei_thz_negative_controls.csv"))) == 76


def test_exposure_controls_for_outcomes_by_id_are_refused(tmp_path):
    with pytest.raises(InputError, match="gives outcomes by id"):
        read(tmp_path, "targetId,outcomeId\n1,2\n", read_exposure_controls)
