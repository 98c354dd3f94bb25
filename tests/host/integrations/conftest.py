import os

import pytest

# Before the libraries are imported, so that none calls home.
os.environ.update(
    FASTMCP_CHECK_FOR_UPDATES="off",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)


@pytest.fixture
def provider():
    from tests.host.integrations.clients.provider import serving

    with serving() as server:
        yield server
