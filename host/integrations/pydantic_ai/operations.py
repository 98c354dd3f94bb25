"""Other capabilities' `@durable_operation` methods and workspace calls, as recorded calls."""

from collections.abc import Awaitable, Callable

from pydantic_ai.durable_exec import (
    CapabilityOperationId,
    DurableOperationId,
    JournalCallableOperationBackend,
    RoleBasedOperationConfig,
    WorkspaceCall,
)
from pydantic_core import to_jsonable_python

from affidavit.integrations.frameworks.governor import exempt
from affidavit.integrations.frameworks.roster import Roster
from affidavit.integrations.pydantic_ai.messages import steady


class Operations(JournalCallableOperationBackend[None]):
    def __init__(self, agent_name: str, roster: Roster) -> None:
        config = RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name=agent_name, config=config)
        self._roster = roster

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        # Models and tools are wrapped directly, so nothing else is ever bound to this backend.
        assert isinstance(operation_id, CapabilityOperationId)
        name = f"{operation_id.capability_id}.{operation_id.operation}"
        if self._roster.is_inline(name):
            return await body()

        async def send() -> object:
            with exempt():
                return await body()

        given = cache_key[0] if isinstance(cache_key[0], WorkspaceCall) else cache_key[1]
        entry = self._roster.entry(name, steady(to_jsonable_python(given, bytes_mode="base64")))
        return await entry.awaited(send)
