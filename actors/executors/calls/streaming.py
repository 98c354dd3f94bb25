"""Reading a streaming tool to its end: encoded, redacted as joined text, and passed on."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import anyio

from affidavit.actors.executors.step_pass import StepPass
from affidavit.actors.vault import redaction_warning
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record.events import Call, CallChunks
from affidavit.contracts.secrets.streams import StreamRedactor
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import Json, dumps
from affidavit.contracts.vocabulary import Effect

_PUBLISH_SECONDS = 0.05
"""How often a stream under way is recorded for followers. A quick one costs only its receipt."""


class Chunks:
    """What a streaming tool has given so far."""

    def __init__(self, wake: Callable[[], None] = lambda: None) -> None:
        self.trees: list[Json] = []
        self.wake = wake
        self._published = 0
        self._publishing = False
        self._flowing = False

    async def drain(
        self,
        invoke: Callable[[], AsyncGenerator[Any, None]],
        step_pass: StepPass,
        call: Call,
        tool: Tool,
    ) -> None:
        limits, size_bytes = step_pass.limits, 1
        redactor, self._flowing = StreamRedactor(step_pass.redactor), True
        try:
            async with aclosing(invoke()) as stream:
                async for chunk in stream:
                    redactor.redactor = step_pass.redactor
                    tree = encode(chunk, tool.function.returns, path="chunk", limits=limits)
                    size_bytes += len(dumps(tree)) + 1
                    limits.check_payload(f"The stream of {call.tool}", size_bytes)
                    self.trees += redactor.feed(tree)
                    self.wake()
                    if not self._publishing and call.effect is not Effect.WRITE:
                        self._publishing = True
                        step_pass.services.tasks.start_soon(self._publish, step_pass, call)
                    await anyio.lowlevel.checkpoint()
        finally:
            self._flowing = False
            self.trees += redactor.close()
            where = f"a stream of {call.tool} in step {call.step!r}"
            step_pass.unnoted += (redaction_warning(where, rule) for rule in redactor.fired)

    async def _publish(self, step_pass: StepPass, call: Call) -> None:
        while self._published < len(self.trees):
            await anyio.sleep(_PUBLISH_SECONDS)
            if not self._flowing:
                break
            first, self._published = self._published, len(self.trees)
            batch = await step_pass.keep(dumps(self.trees[first:]), "a stream")
            if self._flowing:
                step_pass.unnoted.append(CallChunks(call.id, first, batch.ref))
                await step_pass.send_notices()
        self._publishing = False


async def as_stream(chunks: list[Any]) -> AsyncGenerator[Any, None]:
    for chunk in chunks:
        yield chunk
