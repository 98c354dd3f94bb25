"""Running flows from code that has no event loop of its own."""

from collections.abc import Mapping
from typing import Any

import anyio

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.vocabulary import Mode
from affidavit.declaring.flow import Flow
from affidavit.running.opening import StorePath, open_runtime


def run(
    flow: Flow,
    inputs: Mapping[str, Any] | None = None,
    *,
    store: StorePath | None = None,
    run_id: str | None = None,
    mode: Mode | str = Mode.LIVE,
    tenant: str = "default",
    backend: str = "trio",
    **mode_options: Any,
) -> Run:
    """Open a runtime, run one flow and close it. Its steps may need `backend="asyncio"`."""

    async def main() -> Run:
        async with open_runtime(store, tenant=tenant) as runtime:
            return await runtime.run(flow, inputs, run_id=run_id, mode=mode, **mode_options)

    try:
        anyio.get_cancelled_exc_class()
    except anyio.NoEventLoopError:
        return anyio.run(main, backend=backend)
    raise Refusal(
        "call.on_loop",
        "af.run would block the event loop that is running here. Use `async with "
        "af.open_runtime(...) as runtime` and `await runtime.run(...)`.",
    )
