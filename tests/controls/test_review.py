import pytest

from ohdsi_lite import InputError
from ohdsi_lite.controls.evidence import read_evidence
from ohdsi_lite.controls.lists import read_exposure_controls
from tests.controls.test_lists import read


def test_only_accepted_rows_count_as_a_spreadsheet_saves_them(tmp_path):
    text = (
        "\ufeffRank;Concept ID;Decision;Notes\r\n"
        '1;11;Accept ;"fine;\r\nsee above"\r\n2;12;REJECT;\r\n3;13;yes;\r\n4;14;FALSE;\r\n;;;\r\n'
    )
    assert read(tmp_path, text) == [11, 13]


def test_accepting_an_exposure_accepts_its_proposals(tmp_path):
    text = (
        "target_id,decision,proposed_comparator_id,proposed_indication_id\n1,y,2,3\n4,n,5,\n6,y,,"
    )
    assert read(tmp_path, text, read_exposure_controls) == [
        {"target": [1], "comparator": [2], "nesting": [3]},
        {"target": [6], "comparator": [], "nesting": []},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("concept_id,decision\n1,\n2,\n", "has not been reviewed"),
        ("concept_id,decision\n1,accept\n2,\n", r"no decision in 1 of its 2 rows \(line 3\)"),
        ("concept_id,decision\n1,x\n", "line 2, column decision: 'x': write accept or reject"),
        ("concept_id,decision\n1,reject\n", "rejects every candidate"),
        ("concept_id,decision\n1,accept\n1,reject\n", "line 3.*another row accepts the same"),
        ("concept_id,verdict,literature_on_descendants\n1,reject,\n", "no column headed decision"),
        ("Id,Suggested Negative Control\n1,Y\n2,N\n", "is an evidence export"),
    ],
)
def test_no_unreviewed_candidate_is_used(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("cell", ["1204", '"1,204"', "1.204", "1 204", "1204.0"])
def test_a_count_of_evidence_is_whole_however_it_is_grouped(tmp_path, cell):
    file = read(tmp_path, f"concept_id,label_count\n7,{cell}\n", read_evidence)
    assert file.counts.label_count[7] == 1204


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("concept_id,papers\n1,2\n", "no column headed literature_count"),
        ("concept_id,label_count\n1,-2\n", "line 2, column label_count: '-2': write a whole"),
        ("concept_id,label_count\n,2\n", "line 2, column concept_id"),
    ],
)
def test_doubtful_evidence_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, read_evidence)
