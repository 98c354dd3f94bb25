import asyncio
import uuid
from typing import Annotated, Any, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime, tool
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt
from pydantic import SecretStr

import affidavit as af
from affidavit.integrations.langgraph import Governance
from affidavit.testing import check_recovery
from tests.host.integrations.langgraph_tests.chats import (
    KEY,
    PAY,
    THREAD,
    approved,
    count,
    extend,
    held,
    opened,
    said,
    saved,
    say,
    steps,
)
from tests.host.integrations.langgraph_tests.flows import HELP, both_ways, flow_of, one_node, paying
from tests.host.integrations.runs import accepted, assert_replays, calls_of
from tests.host.integrations.scripted_graphs import script

pytestmark = pytest.mark.anyio


def chat_flow(make, governance, kind, *others):
    flow = af.Flow("chat")

    def blocking(given: Any):
        return said(make().invoke(Command(resume=given) if given else HELP, THREAD))

    async def awaited(given: Any):
        return said(await make().ainvoke(Command(resume=given) if given else HELP, THREAD))

    flow.step(blocking if kind == "sync" else awaited, id="chat", tools=[governance, *others])
    return flow


@pytest.mark.parametrize("governed", ["in the module", "in the step"])
async def test_a_thread_is_saved_once_when_the_graph_returns(runtime, saver, kind, governed):
    paid, governance = [], Governance()
    pay = paying(paid, "sync", approval=True)
    agent = create_agent(governance.model(script(PAY)), [pay], checkpointer=saver)
    graph = governance.graph(agent)
    make = (lambda: graph) if governed == "in the module" else lambda: governance.graph(agent)
    flow = chat_flow(make, governance, kind)
    run = await runtime.run(flow, {"given": None})
    assert await saved(saver) == []

    run = await approved(runtime, run, flow)
    first = ["help", "", "paid", "told paid"]
    assert (run.outputs["chat"], await held(graph), paid) == (first, first, [5])
    assert [one.metadata["step"] for one in await saved(saver)] == [3, 2, 1, 0, -1]

    second = await runtime.run(flow, {"given": None})
    assert second.outputs["chat"] == await held(graph) == [*first, "help", "told paid"]
    before = await saved(saver)
    await assert_replays(runtime, run, flow)
    await assert_replays(runtime, second, flow)
    assert await saved(saver) == before


async def test_a_run_does_not_hide_a_turn_that_was_saved_while_it_waited(runtime, saver, kind):
    governance, pay = Governance(), paying([], "sync", approval=True)
    slow = governance.graph(one_node(lambda state: say(pay(5)), saver))
    quick = governance.graph(one_node(count, saver))
    flow = chat_flow(lambda: slow, governance, kind, pay)
    run = await runtime.run(flow, {"given": None})
    await runtime.run(chat_flow(lambda: quick, governance, kind), {"given": None})
    run = await approved(runtime, run, flow)
    assert (run.status, await held(quick)) == ("accepted", ["help", "seen 1", "help", "paid"])
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("fails", ["in the graph", "after it"])
@pytest.mark.parametrize("kind", ["sync"])
async def test_a_step_that_is_tried_again_saves_its_turn_once(runtime, saver, fails):
    governance, flow, failures = Governance(), af.Flow("chat"), [fails]

    def fail(where):
        if where in failures:
            raise ConnectionError(failures.pop())

    graph = governance.graph(one_node(lambda state: fail("in the graph") or count(state), saver))

    @flow.step(tools=[governance], retry=af.Retry(attempts=2, backoff_seconds=0))
    def chat():
        state = graph.invoke(HELP, THREAD)
        return fail("after it") or said(state)

    run = await accepted(runtime, flow)
    assert run.outputs["chat"] == await held(graph) == ["help", "seen 1"]
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("kind", ["async"])
async def test_a_stream_of_events_saves_its_turn(runtime, saver, version):
    governance = Governance()
    graph = governance.graph(one_node(count, saver))

    async def chat():
        events = graph.astream_events(HELP, THREAD, version=version)
        return bool([event async for event in (await events if version == "v3" else events)])

    await accepted(runtime, steps(chat, governance))
    await graph.aupdate_state(THREAD, say("from outside"))
    assert await held(graph) == ["help", "seen 1", "from outside"]


async def test_a_dry_run_has_a_thread_of_its_own(runtime, saver):
    governance = Governance()
    graph = governance.graph(one_node(count, saver))
    flow = steps(lambda: [said(graph.invoke(HELP, THREAD))[-1] for _ in "12"], governance)
    await accepted(runtime, flow)
    before = await saved(saver)
    run = await runtime.run(flow, mode="dry-run")
    assert (run.outputs["chat"], await saved(saver)) == (["seen 1", "seen 3"], before)


async def test_neither_an_upgrade_nor_a_replay_touches_the_checkpointer(runtime, monkeypatch):
    governance, saver, pay = Governance(), InMemorySaver(), paying([], "sync", approval=True)
    graph = governance.graph(one_node(count, saver))

    def chat():
        return [said(graph.invoke(HELP, THREAD)), pay(5)]

    old, new = (steps(chat, governance, pay) for _ in range(2))
    new.check(lambda chat: True, name="polite")
    run = await runtime.run(old)
    with monkeypatch.context() as patch:
        for name in ("get_tuple", "list", "put", "put_writes"):
            patch.setattr(saver, name, None)
        assert await runtime.upgrade(new, by="ci") == {run.id: None}
        run = await approved(runtime, run, new)
        assert (await runtime.replay(run.id, new)).verdict == "acceptable_with_warnings"
    assert run.outputs["chat"][0] == await held(graph) == ["help", "seen 1"]


async def test_a_sample_has_the_thread_as_its_run_had_it_and_saves_nothing(runtime, saver):
    governance = Governance()
    graph = governance.graph(one_node(count, saver))

    def flow_with(turns):
        return steps(lambda: [said(graph.invoke(HELP, THREAD))[-1] for _ in turns], governance)

    runs = [await accepted(runtime, flow_with("1")) for _ in range(3)]
    before = await saved(saver)
    report = await runtime.experiment(flow_with("12"), budget=af.Budget(), run_ids=[runs[1].id])
    sample = await runtime.get(report.runs[0].samples[0].id)
    assert (report.counts["same"], sample.outputs["chat"]) == (1, ["seen 3", "seen 5"])
    assert await saved(saver) == before


@pytest.mark.parametrize("kind", ["sync", "memory"])
async def test_a_crash_around_any_call_needs_no_person_and_saves_nothing_twice(saver):
    governance = Governance()
    graph = governance.graph(one_node(one_node(count), saver))
    flow = steps(lambda: [said(graph.invoke(HELP, THREAD))[-1] for _ in "12"], governance)

    def world():
        return said(graph.get_state(THREAD).values), len(list(saver.list(THREAD)))

    await check_recovery(flow, reset=lambda: saver.delete_thread("chat"), world=world)
    assert world() == (["help", "seen 1", "help", "seen 3"], 12)


@pytest.mark.parametrize("puts", [0, 2, 4, 5])
async def test_a_later_pass_finishes_a_save_that_was_cut(runtime, puts):
    class Failing(InMemorySaver):
        left = puts

        def put(self, *args):
            if self.left == 0:
                raise OSError("the disk is gone")
            self.left -= 1
            return super().put(*args)

    governance, saver = Governance(), Failing()
    graph = governance.graph(one_node(one_node(count), saver))
    flow = chat_flow(lambda: graph, governance, "sync")
    run = await runtime.run(flow, {"given": None})
    saver.left = -1
    await runtime.resolve(run.id, happened=False, by="ops")
    run = await runtime.resume(run.id, flow)
    assert run.outputs["chat"] == await held(graph) == ["help", "seen 1"]
    newest, middle, oldest = graph.get_state_history(THREAD)
    assert (newest.parent_config, middle.parent_config) == (middle.config, oldest.config)


async def test_several_invocations_and_updates_go_on_across_an_approval(runtime, saver):
    def talk(graph, between):
        graph.invoke(say("one"), THREAD)
        graph.update_state(THREAD, say("noted"))
        between()
        graph.invoke(say("two"), THREAD)
        history = [(s.metadata["step"], said(s.values)) for s in graph.get_state_history(THREAD)]
        return [said(graph.get_state(THREAD).values), history]

    alone, plain = one_node(count, InMemorySaver()), one_node(count, saver)
    alone.invoke(say("zero"), THREAD)
    await asyncio.to_thread(plain.invoke, say("zero"), THREAD)
    wanted = talk(alone, lambda: None)

    governance, pay = Governance(), paying([], "sync", approval=True)
    graph = governance.graph(plain)
    flow = steps(lambda: talk(graph, lambda: pay(5)), governance, pay)
    run = await approved(runtime, await runtime.run(flow), flow)
    assert (run.outputs["chat"], await held(plain)) == (wanted, wanted[0])
    assert len(await saved(saver)) == len(wanted[1])
    await assert_replays(runtime, run, flow)


def asks_twice(state):
    return {"messages": [("ai", f"{interrupt('first?')} {interrupt('second?')}")]}


@pytest.mark.parametrize("depth", [0, 2])
async def test_an_interrupt_is_answered_by_a_later_run(runtime, saver, kind, depth):
    governance, node = Governance(), asks_twice
    for _ in range(depth):
        node = one_node(node)
    graph = governance.graph(one_node(node, saver))
    flow = chat_flow(lambda: graph, governance, kind)
    runs = [await runtime.run(flow, {"given": given}) for given in (None, "yes", "no")]
    assert runs[-1].outputs["chat"] == await held(graph) == ["help", "yes no"]
    for run in runs:
        await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("depth", [0, 2])
async def test_an_interrupt_answered_in_a_later_pass_is_saved_where_it_stopped(
    runtime, saver, kind, depth
):
    governance, node, pay = Governance(), asks_twice, paying([], "sync", approval=True)
    for _ in range(depth):
        node = one_node(node)
    graph = governance.graph(one_node(node, saver))

    def chat():
        graph.invoke(HELP, THREAD)
        pay(5)
        graph.invoke(Command(resume="yes"), THREAD)
        return graph.get_state(THREAD, subgraphs=True).interrupts[0].value

    flow = steps(chat, governance, pay)
    run = await approved(runtime, await runtime.run(flow), flow)
    assert run.outputs["chat"] == "second?"
    await assert_replays(runtime, run, flow)
    run = await runtime.run(chat_flow(lambda: graph, governance, kind), {"given": "no"})
    assert run.outputs["chat"] == ["help", "yes no"]


async def test_langchains_own_review_of_a_write_spans_two_runs(runtime, saver, kind):
    paid, governance = [], Governance()
    review = HumanInTheLoopMiddleware({"pay": True})
    model, pay = governance.model(script(PAY)), paying(paid, "sync")
    graph = governance.graph(create_agent(model, [pay], middleware=[review], checkpointer=saver))
    flow = chat_flow(lambda: graph, governance, kind)
    await runtime.run(flow, {"given": None})
    assert paid == []
    run = await runtime.run(flow, {"given": {"decisions": [{"type": "approve"}]}})
    await assert_replays(runtime, run, flow)
    assert (run.outputs["chat"][-1], paid) == ("told paid", [5])


@pytest.mark.parametrize("kind", ["async"])
@pytest.mark.parametrize(
    "options", [{}, {"stream_mode": ["values"], "subgraphs": True}, {"version": "v2"}]
)
async def test_a_reader_may_leave_a_stream_at_its_interrupt(runtime, saver, options):
    governance = Governance()
    graph = governance.graph(one_node(asks_twice, saver))

    async def chat():
        async for chunk in graph.astream(HELP, THREAD, **options):
            if "first?" in str(chunk):
                break

    await accepted(runtime, steps(chat, governance))
    assert (await graph.aget_state(THREAD)).interrupts[0].value == "first?"


async def test_a_checkpointer_may_be_opened_in_the_step(runtime, tmp_path):
    governance = Governance()

    async def chat():
        async with opened("async", tmp_path / "threads.db") as saver:
            graph = governance.graph(one_node(count, saver))
            return [said(s)[-1] async for s in graph.astream(HELP, THREAD, stream_mode="values")]

    for flow, seen in (
        (steps(chat, governance), 1),
        (steps(lambda: asyncio.run(chat()), governance), 3),
    ):
        run = await accepted(runtime, flow)
        assert run.outputs["chat"] == ["help", f"seen {seen}"]
        await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("listed", [True, False])
async def test_an_in_memory_checkpointer_may_be_new_on_each_pass(runtime, listed):
    governance, pay = Governance(), paying([], approval=True)

    async def chat():
        graph = governance.graph(one_node(asks_twice, InMemorySaver()))
        thread = {"configurable": {"thread_id": str(uuid.uuid4())}}
        [asked] = (await graph.ainvoke(HELP, thread))["__interrupt__"]
        await pay(5)
        await graph.ainvoke(Command(resume={asked.id: "yes"}), thread)
        await graph.ainvoke(Command(resume="no"), thread)
        return said(graph.get_state(thread).values)

    flow = steps(chat, pay, *[governance] * listed)
    run = await approved(runtime, await runtime.run(flow), flow)
    assert run.outputs["chat"] == ["help", "yes no"]
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("kind", ["sync"])
async def test_what_could_not_be_recorded_is_refused_and_saves_nothing(runtime, saver):
    governance = Governance()
    graph = governance.graph(one_node(count, saver))

    async def on_the_loop():
        graph.invoke(HELP, THREAD)

    unlisted = await runtime.run(steps(lambda: graph.invoke(HELP, THREAD)))
    blocking = await runtime.run(steps(on_the_loop, governance))
    assert (unlisted.failure.code, blocking.failure.code) == ("call.undeclared", "call.on_loop")
    assert await saved(saver) == []


class Notes(TypedDict):
    messages: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]


def delta(saver):
    builder = StateGraph(Notes).add_node("work", lambda s: {"messages": [len(s["messages"])]})
    return builder.add_edge(START, "work").compile(saver)


def remembering_subgraph(saver):
    inner = one_node(count, True)
    return one_node(lambda state: {"messages": inner.invoke(HELP)["messages"][-1:]}, saver)


def fanned_out(saver):
    builder = StateGraph(MessagesState).add_node("work", one_node(count))
    builder.add_conditional_edges(START, lambda state: [Send("work", state), Send("work", HELP)])
    return builder.compile(saver)


def functional(saver):
    @entrypoint(checkpointer=saver)
    def chat(given, previous=None):
        return {"messages": [*(previous or given)["messages"], task(len)(given).result()]}

    return chat


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("make", [delta, remembering_subgraph, fanned_out, functional])
@pytest.mark.parametrize("kind", ["sync", "memory"])
async def test_a_graph_remembers_what_it_would_ungoverned(runtime, saver, make, durability):
    def turn(graph):
        state = graph.invoke({"messages": ["hi"]}, THREAD, durability=durability)
        return [getattr(message, "content", message) for message in state["messages"]]

    governance, alone, pay = Governance(), make(InMemorySaver()), paying([], "sync", approval=True)
    graph = governance.graph(make(saver))
    flow = steps(lambda: [turn(graph), pay(5), turn(graph)], governance, pay)
    for _ in range(2):
        run = await approved(runtime, await runtime.run(flow), flow)
        assert run.outputs.get("chat") == [turn(alone), "paid", turn(alone)], run.failure
        await assert_replays(runtime, run, flow)
    assert turn(make(saver)) == turn(alone)


async def test_a_threads_secret_is_masked_in_the_record_and_kept_in_the_thread(
    runtime, saver, kind
):
    governance, plain = Governance(), one_node(count, saver)
    await asyncio.to_thread(plain.invoke, say(f"my key is {KEY}"), THREAD)
    graph = governance.graph(plain)
    flow = chat_flow(lambda: graph, governance, kind)
    run = await runtime.run(flow, {"given": None})
    assert run.outputs["chat"][0] == "my key is [redacted:github]"
    assert await held(plain) == [f"my key is {KEY}", "seen 1", "help", "seen 3"]
    recorded = str([(call.arguments, call.result) for call in await calls_of(runtime, run)])
    assert ("my key is" in recorded, KEY in recorded) == (True, False)
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("kind", ["sync"])
async def test_a_changed_or_moved_value_that_holds_a_masked_secret_is_not_saved(runtime, saver):
    class State(TypedDict):
        log: str
        token: SecretStr
        more: str

    def work(state):
        if state["more"] == "move":
            return {"log": "", "more": state["log"]}
        return {"log": state["log"] + state["more"]}

    plain = StateGraph(State).add_node(work).add_edge(START, "work").compile(saver)
    plain.invoke({"log": KEY, "token": SecretStr("hush"), "more": ""}, THREAD)
    governance = Governance()
    graph = governance.graph(plain)
    await accepted(runtime, steps(lambda: bool(graph.invoke({"more": ""}, THREAD)), governance))
    for more in "!", "move":
        flow = steps(lambda more=more: bool(graph.invoke({"more": more}, THREAD)), governance)
        assert "would replace the secret" in (await runtime.run(flow)).failure.message
    assert plain.get_state(THREAD).values == {"log": KEY, "token": SecretStr("hush"), "more": ""}


async def test_a_guard_on_a_governance_leaves_its_memory_out_of_the_plan(runtime):
    governance, guarded = Governance(), []
    graph = governance.graph(create_agent(governance.model(script()), checkpointer=InMemorySaver()))
    flow = flow_of(graph.with_config(THREAD), [governance])
    flow.guard(lambda call, calls: not guarded.append(call.tool), tools=governance, name="all")
    await accepted(runtime, flow)
    assert guarded == ["graph.request"]


@both_ways
async def test_only_a_tool_may_write_to_the_graphs_store(runtime, way):
    governance, kept = Governance(), InMemoryStore()

    @tool
    def remember(runtime: ToolRuntime) -> str:
        """Remember."""
        runtime.store.put(("users",), "ann", {"likes": "tea"})
        return "kept"

    def node(state, store):
        store.put(("users",), "bob", store.get(("users",), "ann").value)

    agent = create_agent(governance.model(script([("remember", {})])), [remember], store=kept)
    flow = flow_of(governance.graph(agent), [governance], way)
    run = await accepted(runtime, flow)

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile(store=kept)
    refused = await runtime.run(flow_of(governance.graph(graph), [governance], way))
    assert (refused.failure.code, kept.get(("users",), "bob")) == ("call.ungoverned", None)
    kept.delete(("users",), "ann")
    await assert_replays(runtime, run, flow)
    assert kept.search(("users",)) == []
