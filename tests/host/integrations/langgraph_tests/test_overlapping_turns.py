"""A turn is saved to a thread that another run has added to meanwhile."""

import asyncio
import operator
from typing import Annotated

import pytest
from langchain_core.messages import RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, interrupt

from affidavit.integrations.langgraph import Governance
from tests.host.integrations.langgraph_tests.chats import (
    KEY,
    THREAD,
    approved,
    count,
    extend,
    held,
    said,
    say,
    steps,
)
from tests.host.integrations.langgraph_tests.flows import HELP, one_node, paying
from tests.host.integrations.runs import assert_replays

pytestmark = pytest.mark.anyio


class Ledger(MessagesState):
    turns: Annotated[int, operator.add]
    log: Annotated[list, operator.add]
    notes: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]
    last: str
    topic: str


class Desk:
    """A chat in which "pay" waits for approval, and "ask" stops at an interrupt."""

    def __init__(self, saver, **options):
        self.paid, governance = [], Governance()
        pay = paying(self.paid, "sync", approval=True)

        def work(state):
            text = state["messages"][-1].content
            update = {"turns": 1, "log": [text], "notes": [text], "last": text}
            reply = pay(5) if "pay" in text else "ok"
            return update | say(reply) | ({"topic": text} if text == "news" else {})

        def ask(state):
            return say(interrupt("sure?")) if "ask" in state["last"] else {}

        builder = StateGraph(Ledger).add_sequence([work, ask]).add_edge(START, "work")
        self.graph = governance.graph(builder.compile(saver))

        def chat(texts: list[str]):
            for text in texts:
                given = Command(resume=text) if text == "yes" else say(text)
                self.graph.invoke(given, THREAD, **options)

        self.flow = steps(chat, governance, pay)

    async def hears(self, runtime, *texts):
        return await runtime.run(self.flow, {"texts": list(texts)})

    async def state(self):
        state = (await asyncio.to_thread(self.graph.get_state, THREAD)).values
        return {**state, "messages": " ".join(said(state))}


@pytest.mark.parametrize("earlier", [[], ["hi"]])
async def test_a_turn_goes_on_top_of_one_that_was_saved_meanwhile(runtime, saver, earlier):
    desk = Desk(saver)
    await desk.hears(runtime, *earlier)
    run = await desk.hears(runtime, "one", "pay", "two")
    await desk.hears(runtime, "news")
    run = await approved(runtime, run, desk.flow)
    assert run.status == "accepted", run.reason
    await assert_replays(runtime, run, desk.flow)
    assert (await desk.state())["last"] == "two"
    await desk.hears(runtime, "bye")
    log = [*earlier, "one", "news", "pay", "two", "bye"]
    assert await desk.state() == {
        "messages": " ".join(f"{text} {'paid' if text == 'pay' else 'ok'}" for text in log),
        "turns": len(log),
        "log": log,
        "notes": log,
        "last": "bye",
        "topic": "news",
    }
    assert desk.paid == [5]


@pytest.mark.parametrize("answered", ["by the same run", "by a later one"])
async def test_a_turn_that_went_on_top_keeps_its_interrupt(runtime, saver, answered):
    desk, later = Desk(saver), ["yes"] * (answered == "by a later one")
    run = await desk.hears(runtime, "pay+ask", *["yes"] * (not later))
    await desk.hears(runtime, "news")
    await approved(runtime, run, desk.flow)
    await desk.hears(runtime, *later)
    state = await desk.state()
    assert (state["messages"], state["turns"]) == ("news ok pay+ask paid yes", 2)
    assert (state["notes"], desk.paid) == (["news", "pay+ask"], [5])


@pytest.mark.parametrize(
    ("waits", "puts", "lands"),
    [(True, 0, True), (True, 0, False), (False, 2, True), (False, 3, True)],
)
async def test_a_cut_save_lands_once_though_another_turn_follows(runtime, waits, puts, lands):
    class Failing(InMemorySaver):
        left, is_down = -1, False

        def put(self, *args):
            self.is_down, self.left = self.is_down or self.left == 0, self.left - 1
            config = super().put(*args) if lands or not self.is_down else None
            self.check()
            return config

        def list(self, *args, **options):
            return self.check() or super().list(*args, **options)

        def check(self):
            if self.is_down:
                raise OSError("the disk is gone")

    desk = Desk(saver := Failing())
    run = await desk.hears(runtime, "pay")
    await desk.hears(runtime, *["news"] * waits)
    saver.left = puts
    run = await approved(runtime, run, desk.flow)
    saver.is_down = False
    await desk.hears(runtime, "more")
    await runtime.resolve(run.id, happened=False, by="ops", request=run.waiting_on[0].id)
    assert (await runtime.resume(run.id, desk.flow)).status == "accepted"
    state, log = await desk.state(), ["news"] * waits + ["pay", "more"][:: 1 if lands else -1]
    assert (state["log"], state["notes"], state["turns"]) == (log, log, len(log))
    assert (state["messages"].count("pay paid"), desk.paid) == (1, [5])


async def test_a_save_waits_for_the_other_turns_interrupt_as_it_advises(runtime, saver):
    desk = Desk(saver)
    run = await desk.hears(runtime, "pay")
    await desk.hears(runtime, "ask")
    run = await approved(runtime, run, desk.flow)
    assert "answer its interrupt first. To save again, resolve" in run.reason
    await desk.hears(runtime, "yes")
    await runtime.resolve(run.id, happened=False, by="ops", request=run.waiting_on[0].id)
    assert (await runtime.resume(run.id, desk.flow)).status == "accepted"
    assert ((await desk.state())["messages"], desk.paid) == ("ask ok yes pay paid", [5])


@pytest.mark.parametrize("kind", ["sync"])
async def test_a_turn_that_cannot_go_on_top_may_be_added_by_hand(runtime, saver):
    desk = Desk(saver, durability="exit")
    run = await desk.hears(runtime, "pay")
    await desk.hears(runtime, "news")
    run = await approved(runtime, run, desk.flow)
    assert "what this run did to 'turns'" in run.reason and "with the result {}." in run.reason
    desk.graph.update_state(THREAD, say("paid"))
    await runtime.resolve(run.id, happened=True, result={}, by="ops", request=run.waiting_on[0].id)
    assert (await runtime.resume(run.id, desk.flow)).status == "accepted"
    assert ((await desk.state())["messages"], desk.paid) == ("news ok paid", [5])


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("kind", ["sync"])
async def test_a_summary_hides_neither_the_other_turn_nor_its_secret(runtime, saver, durability):
    def summarize(state):
        cleared = RemoveMessage(REMOVE_ALL_MESSAGES)
        return {"messages": [cleared, ("ai", "summary"), *state["messages"][1:], ("ai", pay(5))]}

    governance, pay = Governance(), paying([], "sync", approval=True)
    plain, graph = one_node(count, saver), governance.graph(one_node(summarize, saver))
    plain.invoke({"messages": ["old", KEY]}, THREAD)
    flow = steps(lambda: bool(graph.invoke(HELP, THREAD, durability=durability)), governance, pay)
    run = await runtime.run(flow)
    plain.invoke(say("news"), THREAD)
    await approved(runtime, run, flow)
    assert await held(plain) == ["summary", KEY, "seen 2", "news", "seen 4", "help", "paid"]
