import pytest

from testbed.timelines import Timelines


@pytest.fixture
def timelines():
    return Timelines()
