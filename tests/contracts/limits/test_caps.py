"""Far past a default limit, the refusal comes within a cap on memory and processor time."""

import pytest

from tests.contracts.limits.capped import capped

SCRIPT = """
import pathlib, struct, sys
import affidavit as af
from affidavit.storage.local import sharing

def told(work):
    try:
        print(work().failure.code)
    except af.Refusal as refusal:
        print(refusal.code)

def returning(value):
    flow = af.Flow("capped")
    flow.step(lambda: value, id="only")
    return runtime.run(flow)

def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value

def deep(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value

def long_plan():
    flow, step = af.Flow("long"), lambda: 1
    for number in range(100_001):
        flow.step(step, id=f"s{number}")
    return runtime.run(flow)

def huge_message():
    with sharing.connect(store) as connection:
        connection.settimeout(60)
        connection.sendall(struct.pack(">I", 2**32 - 1))
        said = connection.makefile("rb").read()
    raise af.Refusal("message.limit" if b"message.limit" in said else "store.io", "")

store = pathlib.Path(sys.argv[1])
with af.open_sync_runtime(store) as runtime:
    told(lambda: eval(sys.argv[2]))
    print(runtime.audit().ok)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "code"),
    [
        ("returning(['x' * 2**20] * 100_000)", "value.limit"),
        ("returning(dict.fromkeys(map(str, range(100_000)), b'x' * 2**27))", "value.limit"),
        ("returning(doubled([0] * 100_000, 60))", "value.limit"),
        ("returning(deep(100_000))", "value.limit"),
        ("long_plan()", "plan.limit"),
        ("huge_message()", "message.limit"),
    ],
    ids=["100 GB of text", "13 TB of bytes", "2**60 lists", "100,000 levels", "steps", "message"],
)
@pytest.mark.folder_only
def test_the_refusal_needs_little_and_leaves_the_runtime_working(store, work, code):
    done = capped("-c", SCRIPT, store, work)
    assert done.stdout.split() == [code, "True"], done.stderr


RUNAWAY = """
import sys
import affidavit as af

@af.tool(effect="read")
async def poll() -> None: ...

flow = af.Flow("runaway")

@flow.step(tools=[poll])
async def forever() -> None:
    while True:
        await poll()

run = af.run(flow, store=sys.argv[1], limits=af.Limits(max_run_events=int(sys.argv[2])))
print(run.status, run.failure.code, run.spent.calls)
"""


@pytest.mark.slow
def test_a_loop_with_no_end_stops_at_the_limit_of_events(store):
    done = capped("-c", RUNAWAY, store, 10_000)
    assert done.stdout.split() == ["interrupted", "run.limit", "5000"], done.stderr
