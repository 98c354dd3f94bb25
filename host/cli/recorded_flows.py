"""Which flow to load for a recorded run, and which event loop to give it.

Loading a flow executes its file, and a store may have come from anywhere. So a path that the
record names is followed only into the working directory.
"""

import os
import re
from contextlib import aclosing
from pathlib import Path

from attrs import frozen

import affidavit as af
from affidavit.cli.invocation import Invocation
from affidavit.contracts.names import CHILD_MARK
from affidavit.contracts.refusals import Refusal
from affidavit.flows.backends import last_backend

_ORIGIN = re.compile(r"(?P<manifest>/[^\0]*\.(?ai:toml|json))|(?P<module>/[^\0]*\.py)(:\w+)?")


@frozen
class Recorded:
    """What a run's record says about executing it again."""

    run_id: str
    origin: str | None
    backend: str | None


def is_local(origin: str | None) -> bool:
    """Whether the file that `load_flow` would open for `origin` is under the working directory."""
    match = _ORIGIN.fullmatch(origin or "")
    if not match:
        return False
    # `load_flow` drops each ".." before it follows any link, so the order here is the same.
    file = os.path.abspath(match["manifest"] or match["module"])
    return Path(os.path.realpath(file)).is_relative_to(Path.cwd().resolve())


async def read_recorded(runtime: af.Runtime, run_id: str, target: str | None) -> Recorded:
    """With a `--flow`, the origin isn't read, so a record that is damaged isn't refused here."""
    origin = (await runtime.trace(run_id)).origin if target is None else None
    return Recorded(run_id, origin, await recorded_backend(runtime, run_id))


async def recorded_backend(runtime: af.Runtime, run_id: str) -> str | None:
    """`None` if the run doesn't say, or can't be read: whatever executes it will tell why."""
    run_id, seen = run_id.partition(CHILD_MARK)[0], []
    try:
        is_live = (await runtime.get(run_id)).status == "running"
        async with aclosing(runtime.follow(run_id)) as events:
            async for event in events:
                seen.append((event.kind, event.body))
                if is_live:  # Following it would last until it stops.
                    break
        return last_backend(seen)
    except (Refusal, AttributeError, KeyError, TypeError, ValueError):  # It may have been edited.
        return None


def flow_of(invocation: Invocation, recorded: Recorded, target: str | None) -> af.Flow:
    """The flow that `--flow` names, or else the recorded one."""
    if target is not None:
        return invocation.load(target)
    run_id, origin = recorded.run_id, recorded.origin
    if origin is None:
        raise Refusal(
            "flow.not_found",
            f"Run {run_id} doesn't record where its flow is declared. Name it with --flow.",
        )
    if not is_local(origin):
        raise Refusal(
            "flow.not_found",
            f"Run {run_id} was declared in {origin}, which is outside the working "
            "directory and so isn't loaded unasked. If you trust that file, name it with --flow.",
        )
    return invocation.load(origin)
