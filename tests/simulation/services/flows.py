"""The flows and tools of services. Each step hands its work to the service's case."""

from contextvars import ContextVar
from functools import cache, partial

import anyio
from attrs import frozen

import affidavit as af
from tests.simulation.sites import call_in_progress, run_in_progress
from tests.simulation.styles import to_the_end

MOST_CENTS = 1000
"""A guard refuses a payment of more."""

current_service = ContextVar("service")
"""The style of the process's code, and the case."""


@frozen
class Declared:
    """A tool whose code is the case's `work`. Its `options` are pairs, for `af.tool`."""

    name: str
    effect: str
    options: tuple = ()
    undo: "Declared | None" = None


@frozen
class Shape:
    writes: str
    """`plain`, `idempotent` or `reconciled`."""
    tools: tuple = ("write",)
    steps: tuple = ("only",)
    """The last needs all the others."""
    approval_timeout: float | None = None
    version: str = "1"
    most_calls: int | None = None
    """The flow's budget."""
    rejects: bool = False
    """It has a blocking check that fails."""


@frozen
class Code:
    """What a step's code acts through, in any style."""

    ctx: af.Context
    style: object
    shape: Shape

    async def call(self, tool, name, value=0):
        declared = _tool(tool, self.shape.writes, self.shape.approval_timeout, self.style.blocks)
        return await self.style.result(declared(f"{self.ctx.run_id} {name}", value))

    async def use(self, tool, name, value=0):
        declared = _declared(tool, self.shape.writes, self.style.blocks)
        return await self.style.result(declared(name, value))

    async def do(self, method, *arguments, **options):
        return await self.style.on_loop(partial(method, *arguments, **options))

    async def note(self, fact, *arguments):
        """Only the loop touches the world."""

        async def tell():
            return fact(*arguments)

        return await self.style.on_loop(tell)


def current_code(shape):
    return Code(af.current(), current_service.get()[0], shape)


@cache
def flow_of(shape, blocks):
    async def run(**needs) -> list:
        return await current_service.get()[1].step(current_code(shape))

    def blocking(**needs) -> list:
        return to_the_end(run())

    def tool_of(tool):
        if isinstance(tool, Declared):
            return tool.name, _declared(tool, shape.writes, blocks)
        return tool, _tool(tool, shape.writes, shape.approval_timeout, blocks)

    tools = dict(map(tool_of, shape.tools))
    budget = None if shape.most_calls is None else af.Budget(calls=shape.most_calls)
    flow = af.Flow("service", version=shape.version, budget=budget)
    flow.loaded_from("simulation")
    for step in shape.steps:
        needs = shape.steps[:-1] if step == shape.steps[-1] else ()
        flow.step(blocking if blocks else run, id=step, needs=needs, tools=list(tools.values()))
    if guarded := [tools[name] for name in ("pay", "refund") if name in tools]:
        flow.guard(_guard, tools=guarded)
    if shape.rejects:
        flow.check(_NEVER[shape.steps[-1]], name="never")
    return flow


@cache
def _declared(tool, writes, blocks, *, is_undo=False):
    kind = writes if tool.effect == "write" else None

    async def undo(name: str, value: int, result: int) -> int:
        case = current_service.get()[1]
        return await case.work(current_code(case.script.shape), tool, name, value, result)

    async def whole(name: str, value: int) -> int:
        return await undo(name, value, None)

    def blocking_undo(name: str, value: int, result: int) -> int:
        return to_the_end(undo(name, value, result))

    def blocking(name: str, value: int) -> int:
        return to_the_end(whole(name, value))

    code = (blocking_undo, undo) if is_undo else (blocking, whole)
    return af.tool(
        name=tool.name,
        effect=tool.effect,
        idempotent=kind == "idempotent",
        reconcile=_look_up if kind == "reconciled" else None,
        undo=tool.undo and _declared(tool.undo, writes, blocks, is_undo=True),
        **dict(tool.options),
    )(code[not blocks])


@cache
def _tool(tool, writes, approval_timeout, blocks):
    """`model`, `write`, `pay`, which needs approval, or a read. `nest` runs the case's code."""
    effect = {"model": "model", "write": "write", "pay": "write"}.get(tool, "read")
    kind = writes if effect == "write" else None

    async def whole(name: str, value: int) -> int | list:
        style, case = current_service.get()
        if tool == "nest":
            return await case.nested(current_code(case.script.shape))
        key = af.current().idempotency_key if kind == "idempotent" else None
        return await style.on_loop(case.world.perform, effect, name, value, key)

    def blocking(name: str, value: int) -> int | list:
        return to_the_end(whole(name, value))

    return af.tool(
        name=tool,
        effect=effect,
        idempotent=kind == "idempotent",
        reconcile=_reconcile if kind == "reconciled" else None,
        approval=tool == "pay",
        approval_timeout=approval_timeout if tool == "pay" else None,
    )(blocking if blocks else whole)


async def _reconcile(name, value):
    await anyio.sleep(0.02)
    world = current_service.get()[1].world
    sent = {send.value for send in world.sends if send.name == name}
    world.require(sent <= {value}, "not the edit", f"{name} had {sent}, but reconcile got {value}")
    return _outcome(world)


async def _look_up():
    await anyio.sleep(0.02)
    return _outcome(current_service.get()[1].world)


def _outcome(world):
    effect = world.effect_of(run_in_progress(), call_in_progress().id)
    return af.Happened(effect.value) if effect else af.NotHappened()


async def _guard(call, calls):
    await anyio.sleep(0.01)
    return call.arguments["value"] <= MOST_CENTS


async def _fails_the_only_step(only):
    return False


async def _fails_the_child(child):
    return False


_NEVER = {"only": _fails_the_only_step, "child": _fails_the_child}
