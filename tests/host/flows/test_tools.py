from __future__ import annotations

import inspect
import typing
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pydantic
import pytest

from affidavit.actors.executors import entry
from affidavit.actors.executors.context import Context
from affidavit.contracts.budgets import Cost, Retry
from affidavit.contracts.plans.program import Role
from affidavit.contracts.refusals import Refusal
from affidavit.flows.flow import Flow
from affidavit.flows.tools import tool

if TYPE_CHECKING:
    from sqlite3 import Connection

    import affidavit as af


@tool(effect="write")
async def refund(ctx: Context, order_id: str, cents: int = 1) -> Receipt:
    """Send money back."""


@dataclass
class Receipt:
    id: str


def pay(order_id: str, cents: int): ...


async def later(cents): ...


def with_context(ctx: Context): ...


def counting():
    yield 1


def test_a_tool_looks_like_its_function_without_the_context():
    assert (refund.__name__, refund.__doc__) == ("refund", "Send money back.")
    assert inspect.iscoroutinefunction(refund)
    assert list(inspect.signature(refund).parameters) == ["order_id", "cents"]
    assert typing.get_type_hints(refund) == {"order_id": str, "cents": int, "return": Receipt}
    schema = pydantic.TypeAdapter(refund).json_schema()
    assert (list(schema["properties"]), schema["required"]) == (["order_id", "cents"], ["order_id"])


def test_a_class_defined_after_a_tool_is_known_once_the_flow_resolves():
    flow = Flow("f")
    flow.step(lambda: 1, id="s", tools=[refund])
    granted = flow.program().tools["s"]["refund"].tool
    assert granted is refund.__affidavit_tool__
    assert granted.function.returns is Receipt


def test_annotations_are_resolved_one_by_one():
    class Local: ...

    @tool(effect="read", unrecorded="db")
    def find(db: Connection, items: list[Local], ctx: Context | None = None) -> Local: ...

    function = find.__affidavit_tool__.function
    assert [p.annotation for p in function.parameters[:2]] == [Any, list[Local]]
    assert (function.parameters[2].role, function.returns) == (Role.CONTEXT, Local)
    assert find.__annotations__ == {"db": "Connection", "items": list[Local], "return": Local}
    assert not inspect.iscoroutinefunction(find)


def test_context_and_calls_count_when_imported_only_for_type_checking():
    flow = Flow("f")

    @flow.step
    def pay(ctx: af.Context): ...

    @flow.check
    def paid_once(pay: af.Calls): ...

    assert flow.program().plan.inputs == ()
    assert flow.program().checks["paid_once"].parameters[0].role is Role.CALLS


def test_a_method_is_granted_with_its_receiver_which_is_not_recorded():
    class Shop:
        @tool(effect="write")
        def refund(self, cents: int): ...

    shop, flow = Shop(), Flow("f")
    flow.step(lambda: 1, id="s", tools=[shop.refund, shop.refund])
    granted = flow.program().tools["s"]["refund"]
    assert (granted.receiver, granted.tool.spec.unrecorded) == ((shop,), ("self",))
    assert list(inspect.signature(shop.refund).parameters) == ["cents"]


def test_a_tool_called_outside_a_step_does_not_run():
    ran = []
    note = tool(effect="write", name="note")(lambda: ran.append(1))
    with pytest.raises(Refusal) as refusal:
        note()
    assert (refusal.value.code, ran) == ("call.outside_step", [])


@pytest.mark.anyio
async def test_closing_a_streaming_tool_closes_the_runtimes_stream(monkeypatch):
    closed = []

    async def call_stream(tool, args, kwargs):
        try:
            yield args[0]
        finally:
            closed.append(tool.spec.name)

    @tool(effect="model")
    async def chat(prompt: str) -> AsyncIterator[str]:
        yield prompt

    monkeypatch.setattr(entry, "call_stream", call_stream)
    assert inspect.isasyncgenfunction(chat)
    assert chat.__affidavit_tool__.function.returns is str
    stream = chat("hello")
    assert await anext(stream) == "hello"
    await stream.aclose()
    assert closed == ["chat"]


def test_options_reach_the_tool():
    async def reconcile(order_id, ctx: Context): ...

    built = tool(
        effect="write",
        approval=lambda cents, limit=5: cents > limit,
        reserve=Cost(usd="1"),
        cost=Cost(usd="0.5"),
        raises=KeyError,
        reconcile=reconcile,
        identity=lambda **arguments: arguments,
        timeout=2,
        retry=4,
    )(pay).__affidavit_tool__
    assert built.spec.rules == ("approval", "identity", "reconcile")
    assert (built.spec.approval, built.spec.retry, built.raises) == (True, Retry(4), (KeyError,))
    assert [p.name for p in built.approval.parameters] == ["cents"]
    assert built.identity.takes_rest and built.reconcile.is_async
    assert built.cost("any result") == Cost(usd="0.5")


@pytest.mark.parametrize(
    ("options", "function", "said"),
    [
        ({"effect": "wirte"}, pay, "Did you mean 'write'"),
        ({"effect": "wait"}, pay, "'read', 'model', 'write'"),
        ({"unrecorded": ["order"]}, pay, "Did you mean 'order_id'"),
        ({"effect": "read", "reconcile": pay}, pay, "reconcile"),
        ({"effect": "model", "idempotent": True}, pay, "idempotent"),
        ({"idempotent": "no"}, pay, "True or False"),
        ({"approval": "yes"}, pay, "approval='yes'"),
        ({"approval": lambda cent: True}, pay, "Did you mean 'cents'"),
        ({"approval": later}, pay, "can't be async"),
        ({"reserve": with_context}, pay, "af.Context"),
        ({"reserve": 0.5}, pay, "af.Cost"),
        ({"reserve": Cost}, pay, "af.Cost"),
        ({"identity": lambda cents, /: cents}, pay, "by name"),
        ({"approval": lambda *args: True}, pay, "by name"),
        ({"cost": pay}, pay, "one argument"),
        ({"raises": Exception}, pay, "could then be repeated"),
        ({"raises": (KeyError, BaseException)}, pay, "could then be repeated"),
        ({"raises": ["KeyError"]}, pay, "subclasses of Exception"),
        ({"timeout": 0}, pay, "timeout=0"),
        ({"retry": True}, pay, "retry=True"),
        ({}, counting, "plain generator"),
        ({}, refund, "a tool already"),
        ({}, lambda: 1, "name="),
        ({}, staticmethod(pay), "above @af.tool"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, function, said):
    with pytest.raises(Refusal, match=said) as refusal:
        tool(**{"effect": "write"} | options)(function)
    assert refusal.value.code == "tool.invalid"


def test_a_bare_decorator_is_told_to_name_an_effect():
    with pytest.raises(Refusal, match="needs an effect"):
        tool(pay)
