"""The type that a call records, in case a person has to supply its result."""

from functools import lru_cache
from types import GenericAlias

from affidavit.actors.vault import Vault
from affidavit.contracts.answers.expectations import Expected
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Tool


@lru_cache(maxsize=1024)
def result_type(tool: Tool) -> str | bytes:
    """A stream's result is the list of its chunks, and with none it had no chunks."""
    returns = tool.function.returns
    return Expected.of(GenericAlias(list, returns) | None if tool.streams else returns).stored()


def for_the_record(stored: str | bytes, vault: Vault) -> tuple[str, tuple[Payload, ...]]:
    """What goes in `Call.returns`, and any payload that it refers to."""
    if isinstance(stored, str):
        return stored, ()
    payload = vault.pack(stored)
    return payload.ref, (payload,)
