import inspect
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

import pytest

import affidavit as af
from tests.paths import ROOT

pytest.importorskip("mcp")

from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.server import Server
from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, ListToolsResult, Tool

from affidavit.integrations import mcp

pytestmark = pytest.mark.anyio
one_backend = pytest.mark.parametrize("anyio_backend", ["trio"])

SHOP = Path(__file__).with_name("mcp_shop.py")
OPTIONS = {"get_order": {"effect": "read"}, "refund": {"approval": True}}


@pytest.fixture
def ledger(tmp_path):
    (tmp_path / "ledger").touch()
    return tmp_path / "ledger"


@pytest.fixture
def in_process(ledger):
    return runpy.run_path(str(SHOP))["shop"](ledger)


@pytest.fixture
def over_stdio(ledger):
    return StdioServerParameters(command=sys.executable, args=[str(SHOP), str(ledger)])


def paid(ledger):
    return [line.split()[:2] for line in ledger.read_text().splitlines()]


def refunding(shop):
    flow = af.Flow("refund")

    @flow.step(tools=shop)
    async def payment(then: str = "answer") -> str:
        order = await shop.get_order(order_id="A-1")
        return await shop["refund"](order_id="A-1", cents=order["cents"], then=then)

    return flow


def calling(shop, name, *calls):
    """Its output has each call's result, or the error that the step caught."""
    flow = af.Flow("calling")

    @flow.step(tools=shop)
    async def results() -> list:
        found = []
        for arguments in calls:
            try:
                found.append(await shop[name](**arguments))
            except Exception as error:
                found.append(f"{type(error).__name__}: {error}")
        return found

    return flow


def echoing(schema):
    """Its tool `echo` is on the second page of its list, and returns the arguments."""

    async def list_tools(context, params):
        if params is None or params.cursor is None:
            first = Tool(name="first", input_schema={"type": "object"})
            return ListToolsResult(tools=[first], next_cursor="2")
        return ListToolsResult(tools=[Tool(name="echo", description="Echo.", input_schema=schema)])

    async def call_tool(context, params):
        return CallToolResult(content=[], structured_content=params.arguments)

    return Server("echo", on_list_tools=list_tools, on_call_tool=call_tool)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_write_over_stdio_waits_for_approval_across_a_restart_and_replays_offline(
    store, ledger, over_stdio, tmp_path
):
    async with Client(over_stdio) as client, af.open_runtime(store) as runtime:
        shop = await mcp.discover(client, options=OPTIONS)
        run = await runtime.run(refunding(shop))
    [request] = run.waiting_on
    assert (request.kind, request.tool, paid(ledger)) == ("approval", "refund", [])
    assert request.arguments == {"order_id": "A-1", "cents": 4900, "then": "answer"}
    mcp.save(shop, tmp_path / "shop.json")

    async with af.open_runtime(store) as runtime:
        await runtime.approve(run.id, by="ops")
        shop = mcp.load(tmp_path / "shop.json", over_stdio, options=OPTIONS)
        run = await runtime.resume(run.id, refunding(shop))
        assert (run.status, run.outputs) == ("accepted", {"payment": "R-1"})
        offline = mcp.load(tmp_path / "shop.json", options=OPTIONS)
        assert (await runtime.replay(run.id, refunding(offline))).verdict == "acceptable"
    assert paid(ledger) == [["A-1", "4900"]]


@one_backend
async def test_a_server_that_dies_in_a_write_leaves_it_unknown_and_later_ones_unsent(
    runtime, ledger, over_stdio
):
    async with Client(over_stdio) as client:
        shop = await mcp.discover(client)
        cut = await runtime.run(refunding(shop), {"then": "die"})
        later = await runtime.run(refunding(shop))
    assert [request.kind for request in cut.waiting_on] == ["unknown_outcome"]
    assert (later.status, paid(ledger)) == ("failed", [["A-1", "4900"]])
    assert "was not called" in later.failure.message


@one_backend
async def test_hints_count_only_when_trusted_and_the_user_overrules_them(in_process):
    async def declared(**choices):
        plan = await af.plan(refunding(await mcp.discover(in_process, **choices)))
        return {t.name: (t.effect, t.idempotent) for t in plan.manifest.steps[0].tools}

    assert await declared() == {"get_order": ("write", False), "refund": ("write", False)}
    assert await declared(trust_hints=True, prefix="shop_") == {
        "shop_get_order": ("read", False),
        "shop_refund": ("write", True),
    }
    overruled = {"get_order": {"effect": "write"}, "refund": {"idempotent": False}}
    assert await declared(trust_hints=True, options=overruled) == await declared()
    assert list(await declared(only=["refund"])) == ["refund"]


@one_backend
@pytest.mark.parametrize(
    ("choices", "code"),
    [
        ({"options": {"refnud": {"approval": True}}}, "tool.unknown"),
        ({"options": {"refund": {"aproval": True}}}, "tool.invalid"),
        ({"options": {"refund": "read"}}, "tool.invalid"),
        ({"only": ["refnud"]}, "tool.unknown"),
    ],
)
async def test_a_misspelt_choice_is_refused(in_process, choices, code):
    with pytest.raises(af.Refusal) as refused:
        await mcp.discover(in_process, **choices)
    assert refused.value.code == code


async def test_an_error_result_of_a_write_is_no_proof_that_nothing_happened(
    runtime, ledger, in_process
):
    shop = await mcp.discover(in_process, options={"get_order": {"effect": "read"}})
    run = await runtime.run(refunding(shop), {"then": "fail"})
    assert ([r.kind for r in run.waiting_on], len(paid(ledger))) == (["unknown_outcome"], 1)

    run = await runtime.run(calling(shop, "get_order", {"order_id": "none"}))
    assert run.outputs["results"][0].startswith("ServerError: ")
    vouched = await mcp.discover(in_process, options={"refund": {"raises": mcp.ServerError}})
    assert (await runtime.run(refunding(vouched), {"then": "fail"})).status == "failed"


@one_backend
async def test_each_resend_of_an_idempotent_write_carries_the_same_key(runtime, ledger, in_process):
    await runtime.run(refunding(await mcp.discover(in_process, trust_hints=True)), {"then": "fail"})
    sent = ledger.read_text().splitlines()
    assert (len(sent), len(set(sent))) == (3, 1)


@one_backend
async def test_an_error_result_keeps_its_structured_content(runtime):
    async def fail(*_):
        return CallToolResult(content=[], structured_content={"code": "SLOW_DOWN"}, is_error=True)

    listing = [Tool(name="stock", input_schema={"type": "object"})]

    async def list_tools(*_):
        return ListToolsResult(tools=listing)

    server = Server("shop", on_list_tools=list_tools, on_call_tool=fail)
    shop, flow = await mcp.discover(server, options={"stock": {"effect": "read"}}), af.Flow("stock")

    @flow.step(tools=shop)
    async def seen():
        with pytest.raises(mcp.ServerError, match="SLOW_DOWN") as raised:
            await shop.stock()
        return raised.value.structured_content

    assert (await runtime.run(flow)).outputs == {"seen": {"code": "SLOW_DOWN"}}


@one_backend
async def test_an_empty_cursor_is_not_the_end_of_a_listing():
    async def list_tools(_, params):
        name, cursor = ("second", None) if params and params.cursor == "" else ("first", "")
        tool = Tool(name=name, input_schema={"type": "object"})
        return ListToolsResult(tools=[tool], next_cursor=cursor)

    assert len(await mcp.discover(Server("shop", on_list_tools=list_tools))) == 2


NEEDS_AN_ID = {"properties": {"id": {"type": "string"}}, "required": ["id"]}


@one_backend
@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [NEEDS_AN_ID]},
        {"allOf": [NEEDS_AN_ID]},
        {"$ref": "#/$defs/a", "$defs": {"a": NEEDS_AN_ID}},
    ],
)
async def test_a_schema_may_name_its_arguments_indirectly(runtime, schema):
    shop = await mcp.discover(echoing({"type": "object", **schema}))
    fits, misfit = (await runtime.run(calling(shop, "echo", {"id": "7"}, {}))).outputs["results"]
    assert fits == {"id": "7"} and misfit.startswith("ToolError")


@one_backend
async def test_a_transport_that_opens_only_once_is_refused(over_stdio):
    with pytest.raises(af.Refusal, match="Open a Client on it"):
        await mcp.discover(stdio_client(over_stdio))


AWKWARD = {
    "type": "object",
    "required": ["from", "self"],
    "$defs": {"Speed": {"enum": ["slow", "fast"]}},
    "properties": {
        "from": {"type": "string", "description": "Who\nsends it."},
        "self": {"type": "number", "minimum": 0},
        "x-id": {"type": "array", "items": {"type": "integer"}, "default": []},
        "x_id": {"$ref": "#/$defs/Speed", "default": "slow"},
        "note": {"type": ["string", "null"]},
        "extra": {"type": "object", "default": None},
    },
}


@one_backend
async def test_a_schema_gives_a_real_signature_and_only_what_fits_it_is_sent(runtime):
    shop = await mcp.discover(echoing(AWKWARD))
    parameters = inspect.signature(shop.echo).parameters
    assert {name: p.annotation for name, p in parameters.items()} == {
        "from_": str,
        "self_": float,
        "x_id_": list[int] | None,
        "x_id": Literal["slow", "fast"],
        "note": str | None,
        "extra": dict[str, Any] | None,
    }
    assert shop.echo.__doc__ == "Echo.\n\nArgs:\n    from_: Who sends it."
    least = {"from_": "a", "self_": 1}
    most = {"from_": "a", "self_": 1.5, "x_id_": [2], "note": None, "extra": {"k": [1]}}
    run = await runtime.run(calling(shop, "echo", least, most, {"from_": "a", "self_": -1}))
    first, second, misfit = run.outputs["results"]
    assert first == {"from": "a", "self": 1, "x_id": "slow"}
    assert second == {**first, "self": 1.5, "x-id": [2], "note": None, "extra": {"k": [1]}}
    assert misfit.startswith("ToolError: MCP tool 'echo' was not called")
    assert "minimum" in misfit


@one_backend
async def test_a_schema_cannot_make_the_host_open_a_url(runtime, tmp_path):
    (tmp_path / "never.json").write_text("false")
    elsewhere = {"$ref": (tmp_path / "never.json").as_uri()}
    schema = {"type": "object", "properties": {"a": elsewhere}, "additionalProperties": True}
    run = await runtime.run(calling(await mcp.discover(echoing(schema)), "echo", {"a": 1, "b": 2}))
    assert run.outputs["results"] == [{"a": 1, "b": 2}]


@one_backend
async def test_the_plan_follows_the_schema_and_a_changed_server_is_not_called(runtime, tmp_path):
    properties = AWKWARD["properties"]
    reordered = {**AWKWARD, "properties": dict(reversed(properties.items()))}
    changed = {**AWKWARD, "properties": {**properties, "self": {"type": "number", "minimum": 1}}}
    shops = [await mcp.discover(echoing(schema)) for schema in (AWKWARD, reordered, changed)]
    mcp.save(shops[0], tmp_path / "saved.json")
    shops.append(mcp.load(tmp_path / "saved.json", echoing(changed)))
    flows = [calling(shop, "echo", {"from_": "a", "self_": 1}) for shop in shops]
    first, *others = [(await af.plan(flow)).fingerprint for flow in flows]
    assert [other == first for other in others] == [True, False, True]
    assert "has changed its schema" in (await runtime.run(flows[3])).outputs["results"][0]


def test_a_file_that_lists_no_tools_is_refused(tmp_path):
    (tmp_path / "other.json").write_text("[1]")
    for name in ("other.json", "absent.json"):
        with pytest.raises(af.Refusal, match="holds no list of MCP tools"):
            mcp.load(tmp_path / name)


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ImportError, match=r"affidavit\[mcp\]"):
        runpy.run_path(mcp.__file__)


def test_the_example_resumes_in_a_second_process(tmp_path):
    example = ROOT / "examples" / "hosts" / "mcp_agent.py"
    first, second = [
        subprocess.run(
            [sys.executable, example], cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout
        for _ in range(2)
    ]
    assert first.startswith("waiting")
    assert second.splitlines() == ["accepted: refunded 4900 cents of A-1001", "replay: acceptable"]


async def test_one_of_a_servers_tools_undoes_another_and_need_not_be_granted(runtime, tmp_path):
    server, held = MCPServer("desk", log_level="CRITICAL"), []

    @server.tool()
    def book(seat: int) -> str:
        held.append(seat)
        return "R-1"

    @server.tool()
    def release(seat: int, result: str) -> None:
        held.append((seat, result))

    choices = {"only": ["book"], "options": {"book": {"undo": "release"}}}
    mcp.save(await mcp.discover(server, **choices), tmp_path / "tools.json")
    desk = mcp.load(tmp_path / "tools.json", server, **choices)
    flow = calling(desk, "book", {"seat": 4})
    flow.check(lambda results: False, name="cheap")
    assert ((await runtime.run(flow)).status, len(desk)) == ("rejected", 1)
    assert held == [4, (4, "R-1")]


async def test_a_servers_tool_writes_once_for_a_key(runtime):
    server, sent = MCPServer("desk", log_level="CRITICAL"), []

    @server.tool()
    def refund(order: str, cents: int = 100) -> str:
        sent.append(order)
        return f"R-{len(sent)}"

    desk = await mcp.discover(server, options={"refund": {"once_per": lambda order: order}})
    calls = {"order": "A"}, {"order": "A"}, {"order": "A", "cents": 5}, {"order": "B"}
    runs = [await runtime.run(calling(desk, "refund", arguments)) for arguments in calls]
    first, again, other, second = (run.outputs["results"][0] for run in runs)
    assert (first, again, second, sent) == ("R-1", "R-1", "R-2", ["A", "B"])
    assert other.startswith("Denied")
