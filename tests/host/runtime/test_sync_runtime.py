import asyncio
import contextvars
import inspect
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anyio
import pytest
import sniffio

import affidavit as af
from affidavit.runtime.sync import Options

backends = pytest.mark.parametrize("backend", ["trio", "asyncio"])
caller = contextvars.ContextVar("caller", default=None)


@contextmanager
def no_thread_left():
    before = set(threading.enumerate())
    yield
    # trio renames a pooled thread while it works, and ends an idle one by itself.
    left = [t for t in set(threading.enumerate()) - before if not t.name.startswith("Trio thread")]
    assert "affidavit" not in [thread.name for thread in left]
    for thread in left:
        thread.join(10)
        assert not thread.is_alive() or thread.name.startswith("Trio thread"), thread.name


def stalling_flow(on_stall):
    """Its first pass writes and then stalls. Later passes finish."""
    written, passes = [], []

    @af.tool(effect="write")
    async def pay() -> int:
        written.append(1)
        return len(written)

    flow = af.Flow("stalling")

    @flow.step(tools=[pay])
    async def payment() -> int:
        paid = await pay()
        passes.append(1)
        if len(passes) == 1:
            on_stall()
            await anyio.sleep_forever()
        return paid

    return flow, written


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def test_every_public_method_of_the_runtime_is_mirrored():
    def public(cls):
        names = (name for name in dir(cls) if not name.startswith("_"))
        members = {name: getattr(cls, name) for name in names}
        return {name: inspect.signature(getattr(m, "fget", m)) for name, m in members.items()}

    assert public(af.SyncRuntime) == public(af.Runtime)


def test_every_option_of_open_runtime_is_mirrored():
    parameters = inspect.signature(af.open_runtime).parameters.values()
    wanted = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
    wanted = {name: hint for name, hint in wanted.items() if not name.startswith("_")}
    assert Options.__annotations__ == wanted


@backends
@pytest.mark.slow
def test_many_threads_share_a_runtime_and_steps_see_their_own_caller(store, backend):
    flow = af.Flow("shared")
    all_running = threading.Barrier(8, timeout=30)

    @flow.step
    def in_thread() -> int:
        all_running.wait()
        return caller.get()

    @flow.step
    async def on_loop() -> list:
        return [caller.get(), sniffio.current_async_library()]

    def serve(number):
        caller.set(number)
        return runtime.run(flow).outputs

    with (
        no_thread_left(),
        af.open_sync_runtime(store, backend=backend) as runtime,
        ThreadPoolExecutor(8) as threads,
    ):
        outputs = list(threads.map(serve, range(16)))
        assert runtime.audit().ok
    assert outputs == [{"in_thread": n, "on_loop": [n, backend]} for n in range(16)]


@backends
def test_follow_is_an_iterator_of_a_live_run_and_can_be_left_early(store, backend):
    go_on = threading.Event()
    flow = af.Flow("followed")
    flow.step(lambda: go_on.wait(30), id="slow")
    with af.open_sync_runtime(store, backend=backend) as runtime:
        run, kinds = runtime.start(flow), []
        abandoned = runtime.follow(run.id)
        assert next(abandoned).kind == "run.started"
        for event in runtime.follow(run.id):
            kinds.append(event.kind)
            if event.kind == "step.started":
                go_on.set()
        assert (kinds[-1], runtime.get(run.id).outputs) == ("run.sealed", {"slow": True})
        with pytest.raises(af.Refusal) as unknown:
            list(runtime.follow("nothing"))
    with pytest.raises(af.Refusal) as closed:
        next(abandoned)
    assert (unknown.value.code, closed.value.code) == ("run.unknown", "runtime.closed")


@backends
@pytest.mark.parametrize("entry", ["open_sync_runtime", "run"])
def test_ctrl_c_leaves_no_thread_or_lock_and_the_run_resumes(store, backend, entry):
    flow, written = stalling_flow(press_ctrl_c)
    with no_thread_left(), pytest.raises(KeyboardInterrupt):
        if entry == "run":
            af.run(flow, store=store, run_id="once", backend=backend)
        else:
            with af.open_sync_runtime(store, backend=backend) as runtime:
                runtime.run(flow, run_id="once")
    with af.open_sync_runtime(store) as runtime:
        assert runtime.get("once").status == "interrupted"
        assert runtime.resume("once", flow).outputs == {"payment": 1}
    assert written == [1]


@backends
def test_closing_releases_every_thread_that_waits_or_keeps_calling(store, backend):
    stalled = threading.Event()
    flow, _ = stalling_flow(stalled.set)

    def keep_calling():
        while True:
            runtime.runs()

    with no_thread_left(), ThreadPoolExecutor(3) as threads:
        with af.open_sync_runtime(store, backend=backend) as runtime:
            waiter = threads.submit(runtime.run, flow)
            assert stalled.wait(30)
            callers = [threads.submit(keep_calling) for _ in range(2)]
        assert [one.exception(30).code for one in callers] == ["runtime.closed"] * 2
        refusal = waiter.exception(30)
        assert (refusal.code if refusal else waiter.result().status) in (
            "runtime.closed",
            "interrupted",
        )


def test_a_refused_opening_leaves_no_thread(store):
    for options in ({"create": False}, {"backend": "curio"}, {"max_runs": 0}):
        with no_thread_left(), pytest.raises(af.Refusal), af.open_sync_runtime(store, **options):
            pass


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_calls_that_could_never_be_answered_are_refused(store):
    flow = af.Flow("reentrant")

    @flow.step
    async def on_loop() -> list:
        return runtime.runs()

    with af.open_sync_runtime(store, backend="asyncio") as runtime:
        assert "plain `def`" in runtime.run(flow).failure.message
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            try:
                runtime.runs()
            except af.Refusal as refusal:
                os._exit(0 if "after the fork" in refusal.message else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def in_a_cell(cell):
    """As a notebook's kernel runs code: in a task, with Python's own handler for Ctrl-C."""

    async def task():
        try:
            return cell()
        except KeyboardInterrupt as interrupt:
            return interrupt

    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(task())
    finally:
        loop.close()


def test_in_a_notebook_steps_can_use_asyncio_and_see_the_cells_context(store):
    flow = af.Flow("notebook")

    @flow.step
    async def gathered() -> list:
        return await asyncio.gather(asyncio.sleep(0, caller.get()), asyncio.to_thread(int, "2"))

    def cell():
        caller.set(1)
        return af.run(flow, store=store)

    with no_thread_left():
        assert in_a_cell(cell).outputs == {"gathered": [1, 2]}


def test_an_interrupted_cell_leaves_nothing_behind_and_resumes_when_run_again(store):
    flow, written = stalling_flow(press_ctrl_c)
    with no_thread_left():
        interrupted = in_a_cell(lambda: af.run(flow, store=store, run_id="once"))
    assert isinstance(interrupted, KeyboardInterrupt)
    again = in_a_cell(lambda: af.run(flow, store=store, run_id="once", backend="trio"))
    assert (again.status, written) == ("accepted", [1])


@backends
def test_a_sessions_run_is_signalled_upgraded_and_answered(store, backend):
    async def turn(ctx: af.Context) -> None:
        said = [await ctx.receive("own"), await ctx.receive("shared"), await ctx.ask("And?")]
        await ctx.session.append(*said)

    old, new = (af.Flow("chat", version=version) for version in "12")
    for flow in (old, new):
        flow.step(turn)
    with af.open_sync_runtime(store, backend=backend) as runtime:
        run = runtime.run(old, session="s")
        runtime.signal(run.id, "own", 1)
        runtime.signal_session("s", "shared", 2)
        runtime.resume(run.id, old)
        assert runtime.upgrade(new, by="ci") == {run.id: None}
        [question] = runtime.requests(session="s")
        runtime.answer(run.id, 3, by="ann", request=question.id)
        assert runtime.resume(run.id, new).status == "accepted"
        assert runtime.session_items("s") == [1, 2, 3]
