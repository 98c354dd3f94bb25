"""How `stored.tar.xz` was made, with the Python of the release that wrote format 1.

    python making.py    # in an empty folder that has a copy of hard_calls.py and of this file

What is packed already is never made again.
"""

import asyncio
import json
import sys
import tarfile
from pathlib import Path
from types import ModuleType

import affidavit as af


def load_flows():
    """With no `__file__`, so that neither origins nor tracebacks name a folder."""
    module = sys.modules["hard_calls"] = ModuleType("hard_calls")
    exec(compile(Path("hard_calls.py").read_text(), "hard_calls.py", "exec"), vars(module))
    return module.FLOWS


async def make():
    ids = {}
    async with af.open_runtime("store") as runtime:
        for case, flow in load_flows().items():
            for state in ("open", "sealed"):
                name = f"{case}-{state}"
                run = await runtime.run(flow, {"run": name}, run_id=name)
                if case == "fork":
                    run = await runtime.fork(name, flow)
                assert run.status == "waiting", (name, run)
                if state == "sealed":
                    await runtime.answer(run.id, "done", by="ops")
                    assert (await runtime.resume(run.id, flow)).status == "accepted", name
                    assert (await runtime.replay(run.id, flow)).verdict == "acceptable", name
                ids[name] = run.id
    Path("ids.json").write_text(json.dumps(ids, indent=1))


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    asyncio.run(make())
    with tarfile.open("stored.tar.xz", "w:xz") as packed:
        for name in ("store", "ids.json", "reads.txt", "writes.txt"):
            packed.add(name, filter=without_owner)
