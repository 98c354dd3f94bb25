import pytest


@pytest.fixture
def anyio_backend():
    """Comparing is pure, and tests/running/test_replay.py drives it on both event loops."""
    return "trio"
