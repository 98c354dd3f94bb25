"""Turns a flow that is plain data into an `af.Flow` whose steps act on the simulated world."""

import inspect
from contextvars import ContextVar
from functools import cache, partial

import anyio
import attrs

import affidavit as af
from affidavit.contracts.names import parent
from tests.simulation.actions import Hand, Pass, do_all
from tests.simulation.scenarios import Call
from tests.simulation.sites import step_in_progress
from tests.simulation.styles import to_the_end
from tests.simulation.tools import declared_for

INPUTS = {"scope": "", "given": {"value": "", "noise": ""}}

current_host = ContextVar("host")
"""The style of the process's code, and each run's world by the id of the first run of its line."""


@cache
def flow_of(spec, blocks, account="north"):
    """If it `blocks`, its steps and tools are plain functions. Its partial binds `account`."""

    def tools(part):
        return [declared_for(call, blocks, account) for call in _calls((part, spec.spare))]

    flow = af.Flow(spec.name, version="1", budget=spec.budget)
    flow.loaded_from("simulation")  # Not this file's path, which differs between checkouts.
    barred = set()
    for step in spec.steps:
        flow.step(
            _step(spec, step, bool(barred & set(step.needs)), blocks, account),
            id=step.id,
            needs=step.needs,
            tools=tools(step),
            budget=step.budget,
            retry=af.Retry(step.attempts, backoff_seconds=0.02),
            timeout=step.timeout,
        )
        if step.check:
            check = _check(step.id, step.check)
            flow.check(check, name=f"check_{step.id}", blocking=step.check != "warns")
        if step.check in ("fails", "crashes"):
            barred.add(step.id)
    if any(call.gate == "guard" for call in _calls(spec)):
        flow.guard(_guard, tools=tools(spec))
    return flow


def _step(flow, step, is_barred, blocks, account):
    async def run(scope: str, given: dict, **needs) -> dict:
        style, worlds = current_host.get()
        world, path = worlds[af.current().run_id.partition(".")[0]], step_in_progress()
        world.require(not is_barred, "check ignored", f"{path} started after a failed check")
        world.budgets.setdefault(path, step.budget)
        world.budgets.setdefault(parent(path), flow.budget)
        child_flow = partial(flow_of, blocks=blocks)
        at = Pass(world, style, world.begin_pass(path), child_flow, account, world.objects_kept())
        hand = Hand(at, scope, **given).plus(*(needs[name] for name in step.needs))
        return (await do_all(step.body, hand)).pair

    def blocking(scope: str, given: dict, **needs) -> dict:
        return to_the_end(run(scope, given, **needs))

    return blocking if blocks else run


@cache
def _check(step_id, verdict):
    async def check(**_):
        await anyio.sleep(0.03)
        if verdict == "crashes":
            raise ValueError(step_id)
        return verdict == "passes"

    check.__signature__ = inspect.Signature(
        [inspect.Parameter(step_id, inspect.Parameter.KEYWORD_ONLY)]
    )
    return check


async def _guard(call, calls):
    await anyio.sleep(0.01)
    return call.arguments["gate"] != "guard"


def _calls(part):
    """All those in any part of a flow."""
    if isinstance(part, Call):
        yield part
        yield from _calls(part.inner)
    elif isinstance(part, tuple) or attrs.has(type(part)):
        for inner in part if isinstance(part, tuple) else attrs.astuple(part, recurse=False):
            yield from _calls(inner)
