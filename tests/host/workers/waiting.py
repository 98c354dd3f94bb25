from pathlib import Path

import anyio

import affidavit as af


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


async def resolved(runtime, run_id, **answer):
    """Waits out the lease of the write's worker."""
    with anyio.fail_after(60):
        while True:
            try:
                return await runtime.resolve(run_id, by="ops", **answer)
            except af.Refusal as refusal:
                assert refusal.code == "run.busy"
            await anyio.sleep(0.1)
