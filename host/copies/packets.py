"""Replaying a packet."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio

from affidavit.contracts.judging.reports import ReplayReport
from affidavit.contracts.refusals import Refusal
from affidavit.copies.opening import open_copy
from affidavit.declaring.flow import Flow
from affidavit.packets.file.container import MAX_BYTES
from affidavit.packets.file.files import FilePath
from affidavit.packets.file.signing import Key
from affidavit.packets.verifying import read_packet
from affidavit.running.runtime import Runtime


@asynccontextmanager
async def open_packet(
    path: FilePath, *, key: Key | None = None, max_bytes: int = MAX_BYTES, **options: Any
) -> AsyncIterator[tuple[Runtime, str]]:
    """A runtime that can read and replay the packet's run, and that run's id.

    A packet that doesn't verify is refused before anything is loaded. `options` are those of
    `open_runtime`. However the block ends, the temporary store is removed.
    """
    verified = await anyio.to_thread.run_sync(read_packet, path, key, max_bytes)
    dossier, contents = verified.dossier, verified.report.contents
    if dossier is None or contents is None:
        raise Refusal(
            "packet.tampered",
            f"The packet {path} can't be trusted: {verified.report.problems[0]}. "
            "Verify it to see every problem, and ask for a new export.",
        )
    async with open_copy(dossier, contents.withheld, contents.erased, options) as runtime:
        yield runtime, contents.run_id


def recorded_backend(
    path: FilePath, key: Key | None = None, max_bytes: int = MAX_BYTES
) -> str | None:
    """The event loop that the packet's run began on, if it verifies and says. It blocks."""
    dossier = read_packet(path, key, max_bytes).dossier
    return None if dossier is None else dossier.chains[0].record.started.backend


async def replay_packet(
    path: FilePath,
    flow: Flow,
    *,
    key: Key | None = None,
    max_bytes: int = MAX_BYTES,
    **options: Any,
) -> ReplayReport:
    """Verify a packet and replay its run. `options` are those of `Runtime.replay`.

    Cancelled or not, it leaves nothing behind: the replay's own record goes with its store.
    """
    async with open_packet(path, key=key, max_bytes=max_bytes) as (runtime, run_id):
        return await runtime.replay(run_id, flow, **options)
