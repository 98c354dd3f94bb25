"""For the pages whose code would call OpenAI."""

from contextlib import contextmanager

import pytest

from tests.host.integrations.clients.provider import KEY, serving


@contextmanager
def openai_on_loopback():
    with serving() as provider, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        patch.setenv("OPENAI_API_KEY", KEY)
        yield provider
        assert provider.requests
