import pytest
from agents.models import _openai_shared, openai_provider

from tests.host.integrations.openai_agents.scripted_openai import serving


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def provider(monkeypatch):
    with serving() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "not-a-key")
        # What a test makes the SDK's default ends with it.
        monkeypatch.setattr(_openai_shared, "_default_openai_client", None)
        monkeypatch.setattr(openai_provider, "_http_client", None)
        yield server
