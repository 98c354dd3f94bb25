"""Which flow to load for a recorded run.

Loading a flow executes its file, and a store may have come from anywhere. So a path that the
record names is followed only into the working directory.
"""

import os
import re
from pathlib import Path

import affidavit as af
from affidavit.cli.invocation import Invocation
from affidavit.contracts.refusals import Refusal

_ORIGIN = re.compile(r"(?P<manifest>/[^\0]*\.(?ai:toml|json))|(?P<module>/[^\0]*\.py)(:\w+)?")


def is_local(origin: str | None) -> bool:
    """Whether the file that `load_flow` would open for `origin` is under the working directory."""
    match = _ORIGIN.fullmatch(origin or "")
    if not match:
        return False
    # `load_flow` drops each ".." before it follows any link, so the order here is the same.
    file = os.path.abspath(match["manifest"] or match["module"])
    return Path(os.path.realpath(file)).is_relative_to(Path.cwd().resolve())


async def flow_of(
    invocation: Invocation, runtime: af.Runtime, run_id: str, target: str | None
) -> af.Flow:
    """The flow that `--flow` names, or else the recorded one."""
    if target is not None:
        return invocation.load(target)
    origin = (await runtime.trace(run_id)).origin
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
