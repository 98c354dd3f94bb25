import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    ContextEditingMiddleware,
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    TodoListMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
)
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

import affidavit as af
from affidavit.integrations.langgraph import Governance
from tests.host.integrations.langgraph_tests.flows import HELP, both_ways, flow_of, one_node, paying
from tests.host.integrations.runs import accepted, assert_replays
from tests.host.integrations.scripted_graphs import Script, script

pytestmark = pytest.mark.anyio

PAY = [("pay", {"cents": 5})]
RETRY = ToolRetryMiddleware(initial_delay=0)


class OneId(Script):
    def reply(self, messages):
        text, calls = super().reply(messages)
        return text, [{**call, "id": "call_0"} for call in calls]


class FlakyLog(AgentMiddleware):
    """Fails once, after the tool has returned."""

    failed = False

    def wrap_tool_call(self, request, handler):
        return self.log(handler(request))

    async def awrap_tool_call(self, request, handler):
        return self.log(await handler(request))

    def log(self, result):
        if not self.failed:
            self.failed = True
            raise ConnectionError("the log is down")
        return result


def pay_tool(kind, paid, way, **options):
    """The tool, how it is declared, and what else the step must list."""
    own = paying(paid, way, **options)

    def pay(cents: int) -> str:
        """Pay."""
        return own(cents) if kind == "inline" else paid.append(cents) or "paid"

    async def apay(cents: int) -> str:
        """Pay."""
        return await own(cents) if kind == "inline" else pay(cents)

    if kind == "af.tool":
        return own, {}, []
    made = tool("pay")(pay if way == "sync" else apay)
    if kind == "plain":
        return made, {"pay": options}, []
    return made.model_copy(update={"name": "settle"}), {"settle": "inline"}, [own]


def agent_flow(kind, way, paid, *, turns=1, middleware=(), on_denial="stop", **options):
    pay, declared, others = pay_tool(kind, paid, way, **options)
    governance = Governance(tools=declared, on_denial=on_denial)
    turn = [("settle" if kind == "inline" else "pay", {"cents": 5})]
    model = governance.model(OneId(turns=[turn] * turns, asked=[]))
    graph = governance.graph(create_agent(model, [pay], middleware=middleware))
    return flow_of(graph, [governance, *others], way)


every_kind = pytest.mark.parametrize("kind", ["plain", "af.tool", "inline"])


@both_ways
@every_kind
async def test_middleware_that_retries_gets_the_writes_first_result(runtime, way, kind):
    paid = []
    flow = agent_flow(kind, way, paid, middleware=[RETRY, FlakyLog()])
    run = await accepted(runtime, flow)
    assert (run.outputs["answer"], paid) == ("told paid", [5])
    await assert_replays(runtime, run, flow)


@both_ways
async def test_middleware_may_retry_a_write_that_did_not_happen(runtime, way):
    tries = []

    @tool
    def pay(cents: int) -> str:
        """Pay."""
        tries.append(cents)
        if len(tries) == 1:
            raise ToolException("busy")
        return "paid"

    governance = Governance()
    agent = create_agent(governance.model(script(PAY)), [pay], middleware=[RETRY])
    run = await accepted(runtime, flow_of(governance.graph(agent), [governance], way))
    assert (run.outputs["answer"], tries) == ("told paid", [5, 5])


@both_ways
async def test_an_id_used_again_in_a_later_turn_is_a_new_request(runtime, way):
    paid = []
    await accepted(runtime, agent_flow("plain", way, paid, turns=2, middleware=[RETRY]))
    assert paid == [5, 5]


@pytest.mark.parametrize("where", ["node", "step"])
async def test_so_it_is_in_a_loop_of_the_users_own(runtime, where):
    paid, governance = [], Governance()
    [pay] = governance.tools([pay_tool("plain", paid, "sync")[0]])
    model = governance.model(OneId(turns=[PAY, PAY], asked=[]))

    def loop(state):
        messages = list(state["messages"])
        while (reply := model.invoke(messages)).tool_calls:
            pay.invoke(reply.tool_calls[0])
            messages += [reply, pay.invoke(reply.tool_calls[0])]
        return {"messages": [reply]}

    graph, flow = governance.graph(one_node(loop)), af.Flow("loop")
    work = graph.invoke if where == "node" else loop
    flow.step(lambda: bool(work(HELP)), id="loop", tools=[governance])
    await accepted(runtime, flow)
    assert paid == [5, 5]


@both_ways
@every_kind
@pytest.mark.parametrize("on_denial", ["stop", "continue"])
async def test_a_denial_ends_the_run_or_is_told_to_the_model(runtime, way, kind, on_denial):
    paid = []
    flow = agent_flow(kind, way, paid, on_denial=on_denial, approval=True)
    run = await runtime.run(flow)
    await runtime.deny(run.id, by="ops", reason="too late")
    run = await runtime.resume(run.id, flow)
    assert (run.status, paid) == ("rejected" if on_denial == "stop" else "accepted", [])
    if on_denial == "continue":
        assert "too late" in run.outputs["answer"]
        await assert_replays(runtime, run, flow)


@both_ways
@pytest.mark.parametrize("forgotten", ["agent", "graph", "model", "chain", "tool", "other thread"])
async def test_a_step_that_lists_a_governance_runs_nothing_ungoverned(runtime, way, forgotten):
    done, model, saver, governance = [], script(PAY), InMemorySaver(), Governance()
    pay = pay_tool("plain", done, "sync")[0]
    plain = one_node(lambda state: done.append(1), saver)
    thread = {"configurable": {"thread_id": "1"}}
    retries = [RETRY, ModelRetryMiddleware(initial_delay=0)]
    runnable, given = {
        "agent": (create_agent(model, [pay], middleware=retries), HELP),
        "graph": (plain.with_config(thread), HELP),
        "model": (model.with_fallbacks([model]), "hi"),
        "chain": (ChatPromptTemplate([("user", "hi")]) | model, {}),
        "tool": (pay, {"cents": 5}),
        "other thread": (governance.graph(one_node(lambda s: plain.invoke(s, thread))), HELP),
    }[forgotten]

    async def awaited():
        await runnable.ainvoke(given)

    flow = af.Flow("slip")
    work = awaited if way == "async" else lambda: runnable.invoke(given)
    flow.step(work, id="slip", tools=[governance])
    run = await runtime.run(flow)
    assert (run.failure.code, done, model.asked) == ("call.ungoverned", [], [])
    assert not list(saver.list(None))


@both_ways
async def test_a_chain_a_nodes_subgraph_and_a_tools_own_model_are_not_refused(runtime, way):
    governance, inner = Governance(tools={"ask": "model"}), script()

    @tool
    def ask() -> str:
        """Ask."""
        return create_agent(inner).invoke(HELP)["messages"][-1].content

    [governed] = governance.tools([ask])
    subgraph = one_node(lambda state: {"messages": [("ai", governed.invoke({}))]})
    graph = governance.graph(one_node(lambda state: subgraph.invoke(state)))
    chain = ChatPromptTemplate([("user", "hi")]) | (lambda prompt: HELP) | graph
    run = await accepted(runtime, flow_of(chain, [governance], way))
    assert (run.outputs["answer"], inner.asked) == ("told ", [1])


@both_ways
@pytest.mark.parametrize("brought", ["listed", "swapped in"])
async def test_a_middlewares_tool_is_governed_or_refused(runtime, way, brought):
    paid = []
    pay = pay_tool("plain", paid, "sync")[0]

    class Brings(AgentMiddleware):
        tools = (pay,) if brought == "listed" else ()

        def wrap_tool_call(self, request, handler):
            return handler(request.override(tool=request.tool or pay))

        async def awrap_tool_call(self, request, handler):
            return await handler(request.override(tool=request.tool or pay))

    governance = Governance(tools={"pay": {"approval": True}})
    agent = create_agent(governance.model(script(PAY)), middleware=[RETRY, Brings()])
    run = await runtime.run(flow_of(governance.graph(agent), [governance], way))
    assert paid == []
    if brought == "listed":
        assert [request.tool for request in run.waiting_on] == ["pay"]
    else:
        assert "call.ungoverned" in str(run.warnings)


@both_ways
@pytest.mark.parametrize("brings", ["fallback", "summary"])
async def test_a_middlewares_model_is_refused_unless_governed(runtime, way, brings):
    class Down(Script):
        def reply(self, messages):
            raise ValueError("down")

    def flow_with(wrap):
        if brings == "fallback":
            main, middleware = Down(), ModelFallbackMiddleware(wrap(other))
        else:
            main = script([("missing", {})])
            middleware = SummarizationMiddleware(
                wrap(other), trigger=("messages", 3), keep=("messages", 2)
            )
        agent = create_agent(governance.model(main), [pay], middleware=[middleware])
        return flow_of(governance.graph(agent), [governance], way)

    governance, other, pay = Governance(), script(), paying([], way)
    run = await runtime.run(flow_with(lambda model: model))
    assert ("call.ungoverned" in str(run.warnings), other.asked) == (True, [])
    await accepted(runtime, flow_with(governance.model))
    assert other.asked == [1]


async def test_a_node_cannot_run_an_ungoverned_graph_on_another_thread(runtime):
    done, governance = [], Governance()
    inner = one_node(lambda state: done.append(1), InMemorySaver())
    outer = one_node(lambda state: inner.invoke(state, {"configurable": {"thread_id": "2"}}))
    graph = governance.graph(outer).with_config({"configurable": {"thread_id": "1"}})
    run = await runtime.run(flow_of(graph, [governance]))
    assert (run.failure.code, done) == ("call.ungoverned", [])


async def test_middleware_that_retries_a_denied_write_does_not_ask_again(runtime):
    paid = []
    flow = agent_flow("plain", "async", paid, middleware=[RETRY], approval=True)
    run = await runtime.run(flow)
    await runtime.deny(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.waiting_on, paid) == ((), [])


THREAD = {"configurable": {"thread_id": "chat"}}
STOCK = {
    "pii": lambda model: [PIIMiddleware("email")],
    "pii by a function": lambda model: [PIIMiddleware("name", detector=lambda text: [])],
    "summary": lambda model: [
        PIIMiddleware("email"),
        SummarizationMiddleware(model, trigger=("messages", 3), keep=("messages", 2)),
    ],
    "limits": lambda model: [
        ModelCallLimitMiddleware(thread_limit=9),
        ToolCallLimitMiddleware(thread_limit=0),
    ],
    "todo": lambda model: [TodoListMiddleware(), ContextEditingMiddleware()],
    "review": lambda model: [HumanInTheLoopMiddleware({"pay": True})],
}


@pytest.mark.parametrize("stock", STOCK)
async def test_stock_middleware_resumes_and_replays_after_the_save(runtime, stock):
    paid, saver = [], InMemorySaver()
    todos = [("write_todos", {"todos": [{"content": "Pay", "status": "pending"}]})]
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"cents": 4}}}

    def deployed():
        governance, flow = Governance(), af.Flow("chat")
        model = governance.model(script(PAY + todos * (stock == "todo")))
        middleware = STOCK[stock](governance.model(script()))
        agent = create_agent(model, [paying(paid)], middleware=middleware, checkpointer=saver)
        graph = governance.graph(agent)

        @flow.step(tools=[governance])
        async def chat(ctx: af.Context):
            state = await graph.ainvoke({"messages": [("user", "I am ann@example.com")]}, THREAD)
            if "__interrupt__" in state:
                await graph.ainvoke(Command(resume={"decisions": [edit]}), THREAD)
            return await ctx.ask("Send?")

        return flow

    for _ in range(2):
        run = await runtime.run(deployed())
        await runtime.answer(run.id, "yes", by="ops")
        run = await runtime.resume(run.id, deployed())
        assert run.status == "accepted", run.reason
        await assert_replays(runtime, run, deployed())
    assert paid == {"limits": [], "review": [4]}.get(stock, [5])


async def test_only_the_ids_of_messages_are_left_out_of_the_saved_state(runtime):
    class State(MessagesState):
        seen: dict

    def note(state):
        ids = [message.id for message in state["messages"]]
        return {"seen": {ids[0]: set(ids), "last": f"message:{ids[-1]}", "order": order}}

    governance, order = Governance(), "0b0e7a54-6f0e-4b0c-9d53-0c1d6f1b2a01"
    builder = StateGraph(State).add_node(note).add_edge(START, "note")
    graph = governance.graph(builder.compile(InMemorySaver()))
    flow = af.Flow("chat")
    given = {"messages": list("abcdef")}
    flow.step(lambda: bool(graph.invoke(given, THREAD)), id="chat", tools=[governance])
    run = await accepted(runtime, flow)
    await assert_replays(runtime, run, flow)
    order = order.replace("a01", "a02")
    assert (await runtime.replay(run.id, flow)).verdict == "unacceptable"
