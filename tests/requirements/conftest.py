import pytest


@pytest.fixture
def anyio_backend():
    """Nothing here depends on the event loop."""
    return "trio"
