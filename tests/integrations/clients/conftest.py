import pytest
from integrations.clients.provider import serving


@pytest.fixture
def provider():
    with serving() as server:
        yield server
