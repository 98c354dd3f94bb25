"""The event loop that a flow gets when no one chooses."""

import sys
import textwrap
import threading
from pathlib import Path

import pytest

import affidavit as af

FLOW = """
import sniffio
import affidavit as af

flow = af.Flow("which")

@flow.step
async def loop() -> str:
    return sniffio.current_async_library()
"""
HELPER = "import asyncio\ndef both(a, b): return asyncio.gather(a, b)"
CHILD = "import asyncio, affidavit as af\nchild = af.Flow('child')"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(source, **siblings):
        for name, text in {**siblings, "which": FLOW + textwrap.dedent(source)}.items():
            Path(f"{name}.py").write_text(text)
        return af.load_flow("which.py")

    return load


def loop_of(flow, **options):
    return af.run(flow, store="store", **options).outputs["loop"]


@pytest.mark.parametrize(
    ("source", "loop"),
    [
        ("", "trio"),
        ("import asyncio", "asyncio"),
        ("from asyncio import gather", "asyncio"),
        ("import asyncio.tasks as tasks", "asyncio"),
        ("def later():\n    import asyncio", "asyncio"),
        ("import asyncio, trio", "trio"),
        ("import asyncio\nif __name__ == '__main__':\n    import trio", "trio"),
        ("'''\nimport asyncio\n'''", "trio"),
        ("from unittest import mock", "trio"),
        ("import anyio, asyncio", "asyncio"),
        ("import loop_helper", "asyncio"),
        ("from loop_helper import both", "asyncio"),
        ("import trio, loop_helper", "trio"),
        ("from loop_child import child", "asyncio"),
    ],
)
def test_a_flow_gets_asyncio_if_its_own_modules_import_that_and_not_trio(load, source, loop):
    assert loop_of(load(source, loop_helper=HELPER, loop_child=CHILD)) == loop


def test_the_modules_that_a_manifest_names_are_its_own(load):
    load("import asyncio")
    Path("flow.toml").write_text('name = "which"\n[[steps]]\nfunction = "which:loop"')
    assert loop_of(af.load_flow("flow.toml")) == "asyncio"


def test_code_with_no_file_is_judged_by_the_names_that_it_has_bound(load):
    cell = {"__name__": "cell"}
    exec(FLOW + "from asyncio import gather", cell)
    assert loop_of(cell["flow"]) == "asyncio"


def test_backend_comes_before_what_the_flow_imports(load):
    assert loop_of(load("import asyncio"), backend="trio") == "trio"


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pydantic_ai", "langgraph"])
@pytest.mark.parametrize(
    ("imports", "colour", "loop"),
    [
        ("", "async ", "asyncio"),
        ("", "", "asyncio"),
        ("import trio", "async ", "asyncio"),
        ("import trio", "", "trio"),
    ],
)
def test_a_governance_needs_asyncio_unless_a_trio_flow_keeps_it_in_a_thread(
    load, library, imports, colour, loop
):
    flow = load(f"""
        {imports}
        from affidavit.integrations.{library} import Governance

        @flow.step(tools=(each for each in [Governance()]))
        {colour}def agent() -> None: ...
    """)
    assert loop_of(flow) == loop


def test_a_sync_runtime_takes_the_loop_of_its_flows_and_still_attends_to_them(load):
    flow, answered = load("import asyncio"), threading.Event()

    @flow.step
    async def asking(ctx: af.Context) -> None:
        await ctx.ask("Go on?")
        answered.set()

    with af.open_sync_runtime("store", flows=iter([flow])) as runtime:
        run = runtime.run(flow)
        runtime.answer(run.id, True, by="ops")
        assert answered.wait(30)
        assert runtime.wait(run.id).outputs["loop"] == "asyncio"


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_run_records_the_loop_that_it_began_on(load, backend):
    with af.open_sync_runtime("store", backend=backend) as runtime:
        first, *_ = runtime.follow(runtime.run(load("")).id)
    assert first.body["backend"] == backend


def test_what_is_not_a_flow_is_refused_before_a_loop_is_chosen(load):
    with pytest.raises(af.Refusal) as refused:
        af.run("which.py")
    assert refused.value.code == "flow.invalid"
