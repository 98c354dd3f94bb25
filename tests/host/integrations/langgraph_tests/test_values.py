"""The same agent, with a real `ChatOpenAI`, ungoverned and governed."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain.tools import ToolRuntime
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langchain_core.tools import ToolException, tool
from langchain_openai import ChatOpenAI
from langgraph.types import Command, Send
from pydantic import BaseModel, Field, SecretStr, field_validator

import affidavit as af
from affidavit.integrations.langgraph import Governance, values
from tests.host.integrations.langgraph_tests.flows import HELP, both_ways, governed_flow
from tests.host.integrations.runs import accepted, assert_replays
from tests.host.integrations.scripted_graphs import script

pytestmark = pytest.mark.anyio

VALIDATED = []
ARGUMENTS = {"price": {"inCents": 5}, "rate": "1.10", "pin": "1234"}


class Price(BaseModel):
    cents: int = Field(alias="inCents")

    @field_validator("cents")
    @classmethod
    def scaled(cls, cents):
        VALIDATED.append(cents)
        return cents * 100


class Login(BaseModel):
    password: SecretStr


@dataclass
class Row:
    amount: Decimal


class Frame:
    def __repr__(self):
        return "a frame of 3 rows"


class Closed(ToolException):
    pass


class State(AgentState):
    total: Decimal


class Provider(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        message = {"role": "assistant", "content": '{"inCents": 5}'}
        if body.get("tools") and body["messages"][-1]["role"] != "tool":
            function = {"name": "pay", "arguments": json.dumps(ARGUMENTS)}
            call = {"id": "call_1", "type": "function", "function": function}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choices = [{"index": 0, "finish_reason": "stop", "message": message}]
        usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
        head = {"id": "r1", "object": "chat.completion", "created": 1, "model": body["model"]}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({**head, "choices": choices, "usage": usage}).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.requests = []
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.model = ChatOpenAI(model="gpt-4o-mini", base_url=url, api_key="x", max_tokens=50)
        yield server
        server.shutdown()


def closed(call):
    raise Closed("closed today")


RESULTS = {
    "aliases": lambda call: Price(inCents=7),
    "secret": lambda call: Login(password="hush"),
    "decimals": lambda call: {"owed": Decimal("1.50"), 2: (Row(Decimal("0.10")),)},
    "set": lambda call: {8, 0},
    "surrogate": lambda call: "half \ud83d",
    "object": lambda call: Frame(),
    "nested object": lambda call: {"rows": [Frame()]},
    "blocks": lambda call: [{"type": "text", "text": "paid"}],
    "artifact": lambda call: (Frame(), [Row(Decimal("1.5")), Price(inCents=7)]),
    "error": closed,
    "command": lambda call: Command(
        update={"total": Decimal("1.5"), "messages": [ToolMessage("ok", tool_call_id=call)]}
    ),
}


def seen(provider, *more):
    found = (list(provider.requests), list(VALIDATED), *more)
    provider.requests.clear()
    VALIDATED.clear()
    return found


@both_ways
@pytest.mark.parametrize("case", RESULTS)
async def test_the_provider_and_the_users_code_get_the_same(runtime, provider, way, case):
    # OpenAI's own client raises for a lone surrogate.
    got, unsendable = [], [UnicodeEncodeError] * (case == "surrogate")

    @tool(response_format="content_and_artifact" if case == "artifact" else "content")
    def pay(price: Price, rate: Decimal, pin: SecretStr, runtime: ToolRuntime):
        """Pay."""
        got.append((price, rate, pin.get_secret_value()))
        return RESULTS[case](runtime.tool_call_id)

    pay.handle_tool_error = lambda error: f"{type(error).__name__}: {error}"

    def keep(state):
        fields = [vars(message) | {"id": None} for message in state["messages"]]
        got.append((fields, state.get("total")))
        return [message for message in state["messages"] if not getattr(message, "artifact", None)]

    def flow_for(agent, *tools):
        def blocking() -> list[AnyMessage]:
            with suppress(*unsendable):
                return keep(agent.invoke(HELP))
            return []

        async def awaited() -> list[AnyMessage]:
            with suppress(*unsendable):
                return keep(await agent.ainvoke(HELP))
            return []

        flow = af.Flow("values")
        flow.step(blocking if way == "sync" else awaited, id="chat", tools=tools)
        return flow

    VALIDATED.clear()
    await accepted(runtime, flow_for(create_agent(provider.model, [pay], state_schema=State)))
    wanted = seen(provider, list(got))
    got.clear()

    governance = Governance()
    agent = create_agent(governance.model(provider.model), [pay], state_schema=State)
    flow = flow_for(governance.graph(agent), governance)
    run = await accepted(runtime, flow)
    assert seen(provider, got) == wanted
    await assert_replays(runtime, run, flow)
    assert provider.requests == []


@pytest.mark.parametrize("asked_of", ["model", "agent"])
async def test_structured_output_is_validated_as_often(runtime, provider, asked_of):
    def ask(model, govern):
        if asked_of == "model":
            return model.with_structured_output(Price).invoke("how much?")
        agent = govern(create_agent(model, response_format=Price))
        return agent.invoke(HELP)["structured_response"]

    VALIDATED.clear()
    wanted = seen(provider, ask(provider.model, lambda agent: agent).cents)
    governance, flow = Governance(), af.Flow("structured")
    model = governance.model(provider.model)
    flow.step(lambda: ask(model, governance.graph).cents, id="cents", tools=[governance])
    run = await accepted(runtime, flow)
    assert seen(provider, run.outputs["cents"]) == wanted
    assert wanted[-1] == 500
    await assert_replays(runtime, run, flow)


@pytest.mark.parametrize("effect", ["write", "read"])
@pytest.mark.parametrize("how", ["raised", "returned"])
async def test_an_mcp_error_leaves_a_writes_outcome_unknown(runtime, how, effect):
    server, tries = pytest.importorskip("fastmcp").FastMCP("shop"), []
    from langchain.mcp import MCPAdapter

    @server.tool
    def refund() -> str:
        tries.append(1)
        raise TimeoutError("the bank paid, but its answer was lost")

    [adapted] = await MCPAdapter(server).list_tools()

    @tool("refund")
    async def forwarding(runtime: ToolRuntime):
        """Refund."""
        call = {"type": "tool_call", "name": "refund", "args": {}, "id": runtime.tool_call_id}
        return await adapted.ainvoke(call)

    governance, flow = Governance(tools={"refund": effect}), af.Flow("shop")
    model = governance.model(script([("refund", {})]))
    tools, retry = [adapted if how == "raised" else forwarding], ToolRetryMiddleware()
    graph = governance.graph(create_agent(model, tools, middleware=[retry]))

    @flow.step(tools=[governance])
    async def told() -> str:
        graph_state = await graph.ainvoke(HELP, interrupt_after=["tools"])
        return graph_state["messages"][-1].status

    run = await runtime.run(flow)
    assert tries == [1]
    if effect == "write":
        assert [request.kind for request in run.waiting_on] == ["unknown_outcome"]
    else:
        assert run.outputs["told"] == "error"


async def test_an_artifact_that_cannot_be_stored_is_refused(runtime):
    @tool(response_format="content_and_artifact")
    def look():
        """Look."""
        return "found", Frame()

    run = await runtime.run(
        governed_flow(script([("look", {})]), [look], declared={"look": "read"})
    )
    assert run.failure.code == "value.unsupported"


def test_a_result_recorded_in_format_1_still_loads():
    message = {"type": "tool", "data": {"content": "ok", "tool_call_id": "1"}}
    fields = {
        "update": {"messages": [{"langchain": ["message", message]}]},
        "goto": [{"langchain": ["send", ["next", {"n": 1}]]}],
    }
    assert values.load({"langchain": ["command", fields]}) == Command(
        update={"messages": [ToolMessage("ok", tool_call_id="1")]}, goto=[Send("next", {"n": 1})]
    )


@pytest.mark.parametrize("reply", ["as if", AIMessage("as if")])
async def test_a_dry_run_takes_a_message_or_its_text_for_a_models_reply(runtime, reply):
    governance, flow = Governance(), af.Flow("chat")
    model = governance.model(FakeListChatModel(responses=["real"]))

    @flow.step(tools=[governance])
    async def answer() -> str:
        return (await model.ainvoke("hi")).content

    run = await runtime.run(flow, mode="dry-run", simulators={"graph.request": reply})
    assert run.outputs == {"answer": "as if"}
