import pytest

from tests.report.examples import write_examples


@pytest.fixture(scope="session")
def examples(made_once, small_cdm):
    return made_once("reports", lambda folder: write_examples(folder, small_cdm))
