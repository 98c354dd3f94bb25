from pathlib import Path

import affidavit as af
from tests.waiting import until


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


async def resolved(runtime, run_id, **answer):
    """Waits out the lease of the write's worker."""

    async def resolve():
        try:
            return await runtime.resolve(run_id, by="ops", **answer)
        except af.Refusal as refusal:
            assert refusal.code == "run.busy"

    return await until(resolve)
