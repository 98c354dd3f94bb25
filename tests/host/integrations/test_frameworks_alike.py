"""What holds in each of the three frameworks."""

import functools
import inspect
import re

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

import affidavit as af
from affidavit.integrations import langgraph, openai_agents
from affidavit.integrations import pydantic_ai as governed_pydantic_ai
from tests.host.integrations import scripted_agents, scripted_graphs
from tests.host.integrations.clients.provider import Reply
from tests.host.integrations.openai_agents.scripted_openai import asks, serving
from tests.host.integrations.runs import accepted, assert_replays, calls_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def on_pydantic_ai(governance, function, arguments, provider):
    model = scripted_agents.Script([(function.__name__, arguments)]).model
    agent = pydantic_ai.Agent(model, tools=[function], capabilities=[governance] * bool(governance))

    async def ask():
        return (await agent.run("help")).output

    return ask


def on_langgraph(governance, function, arguments, provider):
    model = scripted_graphs.script([(function.__name__, arguments)])
    model = governance.model(model) if governance else model
    graph = create_agent(model, [tool(function, description="A tool")])
    graph = governance.graph(graph) if governance else graph

    async def ask():
        return str((await graph.ainvoke({"messages": ["help"]}))["messages"][-1].text)

    return ask


def on_the_agents_sdk(governance, function, arguments, provider):
    model = agents.OpenAIResponsesModel("scripted", provider.client())
    agent = agents.Agent("clerk", model=model, tools=[agents.function_tool(function)])
    agent = governance.agent(agent) if governance else agent
    provider.script.insert(0, asks(function.__name__, **arguments))

    async def ask():
        result = await agents.Runner.run(agent, "help")
        return f"told {result.new_items[1].output}"

    return ask


@pytest.fixture(
    params=[
        (governed_pydantic_ai.Governance, on_pydantic_ai),
        (langgraph.Governance, on_langgraph),
        (openai_agents.Governance, on_the_agents_sdk),
    ],
    ids=lambda param: param[1].__name__,
)
def framework(request):
    """Its `Governance`, and what makes an agent whose model asks for one tool."""
    governance, make = request.param
    with serving() as provider:
        yield governance, lambda by, function, **given: make(by, function, given, provider)


def flow_of(ask, governance):
    flow = af.Flow("support")
    flow.step(ask, id="answer", tools=[governance])
    return flow


async def test_a_dict_in_tools_takes_every_option_of_af_tool_but_remote(framework):
    parameters = inspect.signature(af.tool).parameters.values()
    options = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    remote = {"remote": options.pop("remote")}
    framework[0](tools={"refund": options | {"effect": "write", "name": "refund"}})
    with pytest.raises(af.Refusal, match="can't have the option 'remote'"):
        framework[0](tools={"refund": remote})


def delegating(framework, paid, declared, *, governed):
    async def refund() -> str:
        paid.append(5)
        return "paid"

    async def expert() -> str:
        return await subagent()

    tools = {"refund": {"approval": declared == "inline"}} if governed else {}
    if declared == "af.tool":
        expert = af.tool(effect="write")(expert)
    elif declared:
        tools["expert"] = declared
    governance = framework[0](tools=tools, prices=scripted_agents.PRICES)
    subagent = framework[1](governance if governed else None, refund)
    return flow_of(framework[1](governance, expert), governance)


@pytest.mark.parametrize("declared", [None, "read", "inline"])
async def test_an_ungoverned_subagent_in_a_frameworks_tool_is_refused(runtime, framework, declared):
    flow = delegating(framework, paid := [], declared, governed=False)
    run = await runtime.run(flow)
    assert (run.status, paid) == ("failed" if declared else "waiting", [])
    assert "was not run" in run.reason
    assert declared == "inline" or '"model" to leave it ungoverned' in run.reason


@pytest.mark.parametrize("declared", ["model", "af.tool"])
async def test_a_tool_that_answers_for_its_subagent_may_run_it(runtime, framework, declared):
    await accepted(runtime, delegating(framework, paid := [], declared, governed=False))
    assert paid == [5]


@pytest.mark.parametrize("declared", [None, "inline"])
async def test_a_governed_subagent_runs_in_a_tool(runtime, framework, declared):
    flow = delegating(framework, paid := [], declared, governed=True)
    run = await runtime.run(flow)
    if declared:
        await runtime.approve(run.id, by="ops")
        run = await runtime.resume(run.id, flow)
    assert (run.status, paid, run.warnings) == ("accepted", [5], ()), run.reason
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("config", [None, {"configurable": {"thread_id": "own"}}])
@pytest.mark.parametrize("inner", ["graph", "model", "governed graph", "tool"])
async def test_what_a_langchain_tool_may_run(runtime, inner, config):
    paid, governance = [], langgraph.Governance()

    @tool
    def refund() -> str:
        """Refund."""
        return paid.append(5) or "paid"

    model = scripted_graphs.script([("refund", {})])
    graph = create_agent(governance.model(model), [refund], checkpointer=config and InMemorySaver())
    runnable, given = {
        "graph": (graph, {"messages": ["help"]}),
        "governed graph": (governance.graph(graph), {"messages": ["help"]}),
        "model": (model, "help"),
        "tool": (refund | str, {}),
    }[inner]

    def expert() -> bool:
        return bool(runnable.invoke(given, config))

    run = await runtime.run(flow_of(on_langgraph(governance, expert, {}, None), governance))
    if inner in ("graph", "model"):
        assert ("isn't governed" in run.reason, paid, model.asked) == (True, [], [])
    else:
        assert (run.status, paid) == ("accepted", [5]), run.reason


@pytest.mark.parametrize("on_denial", ["stop", "continue"])
@pytest.mark.parametrize("own", [True, False])
async def test_a_model_may_be_told_that_its_write_held_a_mask(runtime, framework, on_denial, own):
    noted, governance = [], framework[0](on_denial=on_denial)

    async def note(text: str) -> None:
        noted.append(text)

    note = af.tool(effect="write")(note) if own else note
    flow = flow_of(framework[1](governance, note, text="key [redacted:github]"), governance)
    run = await runtime.run(flow)
    assert (noted, {call.effect for call in await calls_of(runtime, run)}) == ([], {"model"})
    if on_denial == "stop":
        assert run.failure.code == "call.masked"
    else:
        assert run.outputs["answer"].startswith("told The call was not sent")
        assert "call.masked" in str(run.warnings)
        await assert_replays(runtime, run, flow)


def serving_with_langgraph(provider, paid):
    from langchain.agents import create_agent
    from langchain.tools import ToolRuntime
    from langchain_openai import ChatOpenAI

    from affidavit.integrations.langgraph import Governance

    def refund(cents: int, runtime: ToolRuntime[str]) -> str:
        """Pay it back."""
        return paid.append(runtime.context) or "paid"

    governance = Governance()
    model = governance.model(ChatOpenAI(model="gpt-4o", base_url=f"{provider.url}/v1", api_key="x"))
    graph = governance.graph(create_agent(model, [refund]))
    return governance, lambda who: graph.ainvoke({"messages": [("user", "Hi")]}, context=who)


def serving_with_the_agents_sdk(provider, paid):
    agents = pytest.importorskip("agents")
    import openai

    from affidavit.integrations.openai_agents import Governance

    @agents.function_tool
    def refund(ctx: agents.RunContextWrapper[str], cents: int) -> str:
        return paid.append(ctx.context) or "paid"

    client = openai.AsyncOpenAI(base_url=f"{provider.url}/v1", api_key="x")
    model, governance = agents.OpenAIResponsesModel("gpt-4o", client), Governance()
    agent = governance.agent(agents.Agent("clerk", model=model, tools=[refund]))
    return governance, lambda who: agents.Runner.run(agent, "Hi", context=who)


@pytest.mark.parametrize("make", [serving_with_langgraph, serving_with_the_agents_sdk])
async def test_a_write_for_one_context_is_not_taken_for_anothers(runtime, provider, make):
    paid, customer, provider.script = [], ["alice"], [Reply(calls=[("refund", {"cents": 5})])]
    governance, serve = make(provider, paid)
    flow = af.Flow("refunds")

    @flow.step(tools=[governance])
    async def work():
        await serve(customer[0])

    run = await runtime.run(flow)
    assert ((await runtime.replay(run.id, flow)).verdict, paid) == ("acceptable", ["alice"])
    customer[0] = "mallory"
    assert (await runtime.replay(run.id, flow)).verdict in ("unacceptable", "non_certifiable")


async def test_a_wrapped_tool_is_undone_when_its_run_is_rejected(runtime, framework):
    released = []

    async def book(seat: int) -> str:
        return "R-1"

    @af.tool(effect="write")
    async def release(seat: int, result) -> None:
        released.append((seat, result))

    governance = framework[0](tools={"book": {"undo": release}}, prices=scripted_agents.PRICES)
    flow = flow_of(framework[1](governance, book, seat=4), governance)
    flow.check(lambda answer: False, name="polite")
    run = await runtime.run(flow)
    assert (run.status, released) == ("rejected", [(4, "R-1")])
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


@pytest.mark.parametrize("is_decorated", [False, True], ids=["when declared", "when called"])
async def test_a_function_that_asks_for_what_its_tool_lacks_is_refused_by_name(
    runtime, framework, is_decorated
):
    booked = []

    async def book(trip: str) -> str:
        return booked.append(trip) or "F1"

    @functools.wraps(book)
    async def decorated(*args, **kwargs):
        return await book(*args, **kwargs)

    @af.tool(effect="write")
    async def cancel(ref: str) -> None: ...

    def flow_with(options):
        governance = framework[0](tools={"book": options}, prices=scripted_agents.PRICES)
        ask = framework[1](governance, decorated if is_decorated else book, trip="A")
        return flow_of(ask, governance)

    for options, named in (
        ({"undo": cancel}, "The undo 'cancel'"),
        ({"reconcile": lambda ref: af.NotHappened()}, "The reconcile function"),
    ):
        words = f"{named} of tool 'book' asks for 'ref', but it can have only .trip"
        if is_decorated:
            run = await runtime.run(flow_with(options))
            assert run.failure.code == "tool.invalid"
            assert re.search(words, run.reason)
        else:
            with pytest.raises(af.Refusal, match=words):
                flow_with(options)
    assert booked == []
    await accepted(runtime, flow_with({"approval": lambda trip, ref=None: False}))
