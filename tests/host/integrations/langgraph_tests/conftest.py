import pytest

from tests.host.integrations.langgraph_tests.chats import opened


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["async", "sync", "memory"])
def kind(request):
    return request.param


@pytest.fixture
async def saver(kind, tmp_path):
    async with opened(kind, tmp_path / "threads.db") as saver:
        yield saver
