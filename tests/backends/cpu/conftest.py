import pytest

import treadle as td


@pytest.fixture(autouse=True)
def three_threads():
    """An odd number, so that shares are uneven, and more than one on any machine."""
    before = td.get_num_threads()
    td.set_num_threads(3)
    yield
    td.set_num_threads(before)
