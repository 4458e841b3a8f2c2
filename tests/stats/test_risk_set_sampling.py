import numpy as np
from scipy.stats import chisquare

from ohdsi_lite.stats.events import Spans
from ohdsi_lite.stats.risk_set_sampling import RiskSetSampler, seeds_for

PEOPLE, CALIPER = 300, 200
rng = np.random.default_rng(0)
PERSON = np.repeat(np.arange(PEOPLE), 2)
START, END = np.sort(rng.choice(3000, (PEOPLE, 4)) * 4 + np.arange(4) - 5000).reshape(-1, 2).T
SEX, BIRTH = rng.integers(2, size=PEOPLE)[PERSON], rng.integers(-900, 0, PEOPLE)[PERSON]
BARRED_FROM = rng.integers(-5000, 20_000, PEOPLE)


def draw(row, day, seeds, controls):
    sampler = RiskSetSampler(Spans(PERSON, START, END, PEOPLE), SEX, BIRTH)
    barred = Spans(np.arange(PEOPLE), BARRED_FROM, np.full(PEOPLE, 10**6), PEOPLE)
    return sampler.draw(row, day, seeds, controls=controls, caliper_days=CALIPER, barred=barred)


def eligible(row, day):
    return [
        other
        for other in range(PERSON.size)
        if PERSON[other] != PERSON[row]
        and START[other] <= day <= END[other]
        and SEX[other] == SEX[row]
        and abs(BIRTH[other] - BIRTH[row]) <= CALIPER
        and day < BARRED_FROM[PERSON[other]]
    ]


def test_asking_for_enough_controls_gives_every_eligible_person_once():
    row = np.tile(np.arange(60), 2)
    day = np.concatenate([START[:60], END[:60]])
    case, control = draw(row, day, seeds_for(1, row, day), controls=PEOPLE)
    assert case.size > 500
    for number in range(row.size):
        assert sorted(control[case == number]) == eligible(row[number], day[number])


def test_every_pair_of_eligible_people_is_as_likely():
    row = next(row for row in range(PERSON.size) if len(eligible(row, START[row])) == 8)
    rows, days = np.full(20_000, row), np.full(20_000, START[row])
    _, control = draw(rows, days, seeds_for(1, np.arange(20_000), days), controls=2)
    pairs, counts = np.unique(control.reshape(-1, 2), axis=0, return_counts=True)
    assert len(pairs) == 8 * 7
    assert chisquare(counts).pvalue > 0.001


def test_controls_follow_the_seed_and_not_the_other_cases():
    row = np.arange(100)

    def controls_of_later_cases(first, seed):
        rows = row[first:]
        case, control = draw(rows, START[rows], seeds_for(seed, rows, START[rows]), controls=2)
        return control[rows[case] >= 50].tolist()

    assert controls_of_later_cases(0, seed=1) == controls_of_later_cases(50, seed=1)
    assert controls_of_later_cases(0, seed=1) != controls_of_later_cases(0, seed=2)
