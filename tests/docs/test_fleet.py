import pytest

from tests.docs.exceptions import NEED_THE_FLEET, NEVER_RUN
from tests.docs.pages import PATHS
from tests.docs.running import Reader

pytestmark = [pytest.mark.anyio, pytest.mark.fleet]

PAGES = [path for path in PATHS if path.name in {page for page, _ in NEED_THE_FLEET}]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
async def test_the_code_that_needs_ray_or_s3_runs(path, ray_address, s3_url, monkeypatch, request):
    monkeypatch.setenv("RAY_ADDRESS", ray_address)
    await Reader(path, request, {"s3://bucket": s3_url}).follow(leaving_out=NEVER_RUN)
