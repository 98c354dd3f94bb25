"""Declaring an undo, in Python and in a manifest."""

import pytest

import affidavit as af
from affidavit.flows.loader import load_flow


def write(function, name="release", effect="write", **options):
    return af.tool(effect=effect, name=name, **options)(function)


def book(seat, client=None):
    pass


@pytest.mark.parametrize(
    ("undo", "options", "said"),
    [
        (lambda seat: None, {}, "is no tool"),
        (write(lambda seat: None, effect="read"), {}, "is declared as a read"),
        (write(lambda seat: None), {"effect": "model"}, "nothing to undo in a model"),
        (write(lambda saet: None), {}, "asks for 'saet'.*'seat'"),
        (write(lambda seat, /: None), {}, "by position only"),
        (write(lambda client: None), {"unrecorded": "client"}, "which is unrecorded"),
        (write(lambda self: None), {}, "is a method, and the tool isn't"),
        (write(lambda seat: None, name="book"), {}, "has that tool's name"),
        (write(lambda seat: None, once_per=lambda seat: seat), {}, "has once_per"),
    ],
)
def test_an_undo_that_could_not_be_called_is_refused_when_declared(undo, options, said):
    with pytest.raises(af.Refusal, match=said) as refused:
        write(book, name="book", undo=undo, **options)
    assert refused.value.code == "tool.invalid"


def flow_of(*tools):
    flow = af.Flow("trip")
    flow.step(lambda: None, id="trip", tools=tools)
    return flow


def test_an_undo_and_its_options_are_part_of_the_plan():
    def release(seat):
        pass

    undos = None, write(release), write(release, idempotent=True)
    plans = [flow_of(write(book, name="book", undo=undo)).program().plan for undo in undos]
    assert len({plan.fingerprint for plan in plans}) == 3


@pytest.mark.anyio
async def test_an_undo_cannot_have_the_name_of_another_of_its_steps_tools(runtime):
    booking = write(book, name="book", undo=write(lambda seat: None))
    with pytest.raises(af.Refusal, match="two tools named 'release'"):
        await runtime.run(flow_of(booking, write(lambda: None)))


DESK = """
import affidavit as af

log = []

def book(seat: int) -> None: log.append(seat)
def release(seat: int) -> None: log.append(-seat)

async def trip(ctx: af.Context) -> None:
    await ctx.call("book", 4)
    raise ValueError
"""
MANIFEST = """
name = "trip"
tools = [
    { function = "desk.py:book", effect = "write", undo = "%s" },
    { function = "desk.py:release", effect = "write" },
]
steps = [{ function = "desk.py:trip", tools = ["book"] }]
"""


@pytest.mark.anyio
async def test_a_manifest_names_an_undo_among_its_tools(runtime, tmp_path):
    (tmp_path / "desk.py").write_text(DESK)
    (path := tmp_path / "flow.toml").write_text(MANIFEST % "relaese")
    with pytest.raises(af.Refusal, match=r"no tool 'relaese'.*ahead of this one if"):
        load_flow(str(path))
    path.write_text(MANIFEST % "release")
    run = await runtime.run(load_flow(str(path)))
    calls = [call for step in (await runtime.trace(run.id)).steps for call in step.calls]
    assert [(call.tool, call.status) for call in calls] == [
        ("book", "returned"),
        ("release", "returned"),
    ]


def test_a_tool_in_a_manifest_cannot_be_its_own_undo(tmp_path):
    (tmp_path / "desk.py").write_text(DESK)
    (path := tmp_path / "flow.toml").write_text(MANIFEST % "book")
    with pytest.raises(af.Refusal, match="undo: a tool can't undo itself"):
        load_flow(str(path))
