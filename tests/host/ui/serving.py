import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2
import trio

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
