"""`ctx.map` and `ctx.run`: work inside a step that has a path of its own."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import anyio
from attrs import evolve

from affidavit.actors.aside import are_large, aside
from affidavit.actors.executors.attempt import Place, callers_context, current_place
from affidavit.actors.executors.calls.authority import check_authority, check_may_write, proceed
from affidavit.actors.executors.calls.flights import fly
from affidavit.actors.executors.divergence import diverge, hold, unpaid
from affidavit.actors.executors.products import Products
from affidavit.actors.executors.track import Track
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.resolving import Resolvable, resolve
from affidavit.actors.usercode.containment import Error, Leash, Outcome, Value
from affidavit.contracts.artifacts.records import artifact_id, namesake
from affidavit.contracts.judging.comparing.drift import DRIFT_CODES
from affidavit.contracts.names import CHILD_SEGMENT, MAP_SEGMENT, parent
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Program
from affidavit.contracts.reading.runs import refs_of_run, run_of
from affidavit.contracts.record.admission import admit
from affidavit.contracts.record.events import Admission
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.values.annotations.owntype import own_type
from affidavit.contracts.values.bulk import is_large
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import digest
from affidavit.contracts.vocabulary import Effect


class _Branch:
    """Named for what it is given, not for its position, so that order doesn't matter."""

    def __init__(self, track: Track, prefix: str, name: str, given: str) -> None:
        identity = digest([name, given])[:16]
        occurrence = track.count(prefix, identity)
        self.path = track.branch(f"{prefix}{identity}#{occurrence}")
        self.give_back = partial(track.uncount, prefix, identity, occurrence)


def item_identity(item: object) -> str:
    try:
        return digest(encode(item, own_type(item)))
    except Refusal:
        # Such items are told apart only by their count, which is their position.
        return ""


async def map_items(
    place: Place, function: Callable[[Any], Any], items: Sequence[Any], limit: int
) -> list[Any]:
    containment, is_async = place.attempt.shop.containment, inspect.iscoroutinefunction(function)

    async def run(index: int, here: Place) -> Outcome:
        current_place.set(here)
        work = partial(function, items[index])
        return await containment.run(work, Leash(), is_async=is_async, depth=2)

    name = getattr(function, "__name__", "")
    return await fan_out(place, name, [item_identity(item) for item in items], run, limit)


async def fan_out(
    place: Place,
    name: str,
    items: Sequence[str],
    run: Callable[[int, Place], Awaitable[Outcome]],
    limit: int,
) -> list[Any]:
    """Gives each of the identities in `items` a path, and `run`s it there."""
    await check_authority(place)
    track, tape = place.track, place.track.tape
    paths = [_Branch(track, MAP_SEGMENT, name, item).path for item in items]
    last_recorded = max((i for i, path in enumerate(paths) if path in tape.paths), default=-1)
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    slots = anyio.Semaphore(limit)

    async def run_item(index: int) -> None:
        here = evolve(place, track=Track(tape, paths[index], track))
        match await run(index, here):
            case Value(value):
                results[index] = value
                if (missed := unpaid(here.track)) is not None:
                    await diverge(here, None, missed)
            case Error(error):
                errors[index] = error
        slots.release()

    async with anyio.create_task_group() as tasks:
        for index in range(len(items)):
            if index == last_recorded + 1 > 0:
                # A recorded failure must be met again before items that it kept from starting.
                await tape.wait_while(lambda: slots.value < limit)
            await slots.acquire()
            if errors and index > last_recorded:
                break
            tasks.start_soon(run_item, index)
    if errors:
        raise errors[min(errors)]
    return results


async def run_child(place: Place, flow: Resolvable, inputs: Mapping[str, object]) -> Run:
    """The child runs to its end even if the caller stops waiting, and the step waits for it."""
    await check_authority(place)
    attempt, track, token = place.attempt, place.track, place.attempt.token
    overlooked = DRIFT_CODES if track.tape.replaying else ()
    program = await resolve(flow, token.tenant, inputs, overlooked, limits=attempt.limits)
    inputs = await Products(place).as_stored(inputs, program)
    pack = attempt.shop.settings.vault.pack
    admitted = partial(admit, program, inputs, pack, attempt.limits, token.visibility)
    admission, payloads = await aside(is_large(inputs), admitted)
    attempt.warn_of_redactions("a child flow's input", *payloads)
    effects = {tool.effect for step in program.plan.manifest.tool_users for tool in step.tools}
    if Effect.WRITE in effects:
        check_may_write(place, f"child flow {admission.name!r}")
        place.before_write(f"child flow {admission.name!r}")
        for flight in place.flights():
            flight.ran_writing_child = True
    branch = _Branch(track, CHILD_SEGMENT, admission.name, admission.inputs_digest)
    try:
        if effects - {Effect.READ} and branch.path not in track.tape.paths:
            await hold(place, None)
        return await _join_child(place, branch.path, program, admission, payloads)
    except Exception:
        raise
    except BaseException:
        # The caller stopped waiting. If it asks again, it gets this child and not a second.
        branch.give_back()
        raise


async def _join_child(
    place: Place, path: str, program: Program, admission: Admission, payloads: Iterable[Payload]
) -> Run:
    attempt, token = place.attempt, place.attempt.token
    recorded = path in place.track.tape.paths
    await proceed(place, recorded=recorded)
    context = callers_context()

    async def request() -> Record | m.Parked | m.Unrecorded:
        reply: Reply[Record | m.Parked | m.Unrecorded] = Reply()
        await attempt.shop.custody.keep(token.tenant, *payloads)
        await attempt.tell_planner(m.RunChild(token, path, program, admission, context, reply))
        outcome = await reply.wait()
        if isinstance(outcome, m.Parked):
            attempt.suspend(answerable=outcome.answerable)
        elif isinstance(outcome, Record) and place.call is not None:
            attempt.tape.note_child(path, outcome.calls.values())
        return outcome

    outcome = await fly(place, attempt.take_off(None, place, recorded=recorded), request)
    if isinstance(outcome, m.Unrecorded):
        changed = (
            f"The plan of child flow {admission.name!r} has changed. Restore it, or fork the run"
        )
        await diverge(place, None, None, because=changed)
    if isinstance(outcome, m.Parked):
        await attempt.park(place)
    stored = await attempt.shop.custody.fetch(token.tenant, refs_of_run(outcome, path))
    outputs = (
        step for step, state in outcome.steps.items() if state.output and parent(step) == path
    )
    attempt.cites.update({artifact_id(namesake(token.run_id, token.run), s): None for s in outputs})
    run = partial(run_of, outcome, stored, flow=path, types=program.types, to_parent=True)
    return await aside(are_large(stored.values()), run)
