import pytest

from tests.timelines import Timelines


@pytest.fixture
def timelines():
    return Timelines()
