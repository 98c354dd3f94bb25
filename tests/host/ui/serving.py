import socket
import threading
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import urlsplit

import httpx2
import trio
import uvicorn
from starlette.applications import Starlette

import affidavit as af
from affidavit.ui.server import Viewer


@contextmanager
def serving(store, **options):
    """As `affidavit ui` does, but in a thread, which starts sooner."""
    ready, stop, urls = threading.Event(), threading.Event(), []

    async def serve():
        async with af.open_runtime(store, **options) as runtime, trio.open_nursery() as nursery:
            viewer = Viewer(runtime, by="ops", tenant=options.get("tenant", "default"), port=0)
            urls.append(viewer.url)
            nursery.start_soon(viewer.serve)
            ready.set()
            await trio.to_thread.run_sync(stop.wait)
            nursery.cancel_scope.cancel()

    thread = threading.Thread(target=trio.run, args=[serve])
    thread.start()
    try:
        assert ready.wait(50)
        origin = {"Origin": f"http://{urlsplit(urls[0]).netloc}"}
        with httpx2.Client(base_url=urls[0], headers=origin, trust_env=False, timeout=50) as client:
            yield client
    finally:
        stop.set()
        thread.join()


STAFF = {
    "dana": af.Operator("dana", "default", True),
    "sam": af.Operator("sam", "default", False),
    "eve": af.Operator("eve", "acme", True),
}


def by_cookie(request):
    return STAFF.get(request.cookies.get("user"))


@contextmanager
def mounted(store, authenticate=by_cookie, path="/team/console", **options):
    """As a host on asyncio and uvicorn does. Gives the viewer's address."""
    ready = threading.Event()

    @asynccontextmanager
    async def lifespan(app):
        async with af.open_runtime(store, **options) as runtime:
            app.mount(path, af.viewer(runtime, authenticate=authenticate))
            ready.set()
            yield

    server = uvicorn.Server(
        uvicorn.Config(Starlette(lifespan=lifespan), log_config=None, ws="none")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            assert ready.wait(50)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{path}/"
        finally:
            server.should_exit = True
            thread.join()
