"""The tools of the simulated flows. Each gives a list of pairs, whole or as a stream.

A call's `job` is an unrecorded argument, and does all that the tool does.
"""

from decimal import Decimal
from functools import cache, partial
from threading import Lock

import anyio

import affidavit as af
from tests.simulation.episodes import Outer
from tests.simulation.scenarios import MOST_FAULTS, WRITES
from tests.simulation.sites import call_in_progress
from tests.simulation.styles import to_the_end
from tests.simulation.world import TOOL_TIMEOUT_SECONDS


def declared_for(call, blocks, account):
    """`account` is what a partial has bound."""
    match call.holder:
        case None if isinstance(call, Outer):
            blocks = blocks and not call.awaits
            return _function(call.kind, call.retries, True, False, blocks, call.timeout)
        case None:
            timeout = None if call.inner else TOOL_TIMEOUT_SECONDS
            nests, paid = bool(call.inner), call.cents > 0
            return _function(call.kind, call.retries, nests, paid, blocks, timeout)
        case "partial":
            return _partial(account, blocks)
    return _class_of(call.kind, call.holder == "counter", blocks).act


def callable_for(call, blocks, account, objects):
    """`objects` are those that the code has kept from earlier calls."""
    if call.holder in (None, "partial"):
        return declared_for(call, blocks, account)
    fresh = _class_of(call.kind, call.holder == "counter", blocks)(call.holder)
    return objects.setdefault(call.name, fresh).act


def _arguments(name, gate, cents, value, noise):
    return {"name": name, "gate": gate, "cents": cents, "value": value, "noise": noise}


async def _whole(job, *given):
    arguments = _arguments(*given)
    await job.receive(arguments)
    return await job.serve(arguments, [])


@cache
def _function(kind, retries, nests, paid, blocks, timeout):
    async def whole(name, gate, cents, value, noise, job):
        return await _whole(job, name, gate, cents, value, noise)

    def blocking(name, gate, cents, value, noise, job):
        return to_the_end(_whole(job, name, gate, cents, value, noise))

    async def stream(name, gate, cents, value, noise, job):
        arguments = _arguments(name, gate, cents, value, noise)
        await job.receive(arguments)
        early = [{"value": name}] if "after" in (job.call.trouble or "") else []
        for chunk in early:
            yield chunk
        for chunk in (await job.serve(arguments, early))[len(early) :]:
            yield chunk

    name = "paid_" * paid + kind + "_retried" * retries + "_outer" * nests
    declare = _declaration(name, kind, retries=retries, paid=paid, timeout=timeout)
    return declare(blocking if blocks else stream if "streamed" in kind else whole)


@cache
def _partial(account, blocks):
    async def whole(name, gate, cents, value, noise, job, *, account):
        return await _whole(job, name, gate, cents, value, noise)

    def blocking(name, gate, cents, value, noise, job, *, account):
        return to_the_end(_whole(job, name, gate, cents, value, noise))

    return _declaration("bound", "plain")(partial(blocking if blocks else whole, account=account))


@cache
def _class_of(kind, counts, blocks):
    async def whole(self, name, gate, cents, value, noise, job):
        self.uses += counts
        return await _whole(job, name, gate, cents, value, noise)

    def blocking(self, name, gate, cents, value, noise, job):
        return to_the_end(whole(self, name, gate, cents, value, noise, job))

    class Account:
        act = _declaration("counted" if counts else "method", kind)(blocking if blocks else whole)

        def __init__(self, name):
            self.name = name
            self.uses = 0
            self.connection = Lock() if name == "opaque" else None

    return Account


def _declaration(name, kind, *, retries=False, paid=False, timeout=TOOL_TIMEOUT_SECONDS):
    return af.tool(
        name=name,
        effect="write" if kind in WRITES else kind.removeprefix("streamed_"),
        idempotent=kind == "idempotent",
        reconcile=_reconcile if kind == "reconciled" else None,
        approval=_needs_approval,
        reserve=_cost if paid else None,
        cost=_real_cost if paid else None,
        unrecorded="job",
        timeout=timeout,
        # Each crash can use up a try, and a determinate flow needs two more.
        retry=af.Retry(MOST_FAULTS + 2, backoff_seconds=0.02) if retries else None,
    )


async def _reconcile(job):
    await anyio.sleep(0.02)
    effect = job.world.reconcile(job, call_in_progress().id)
    return af.Happened(effect.result) if effect else af.NotHappened()


def _needs_approval(gate):
    return gate in ("approve", "deny")


def _cost(cents):
    return af.Cost(tokens=10 * cents, usd=Decimal(cents) / 100)


def _real_cost(result):
    return _cost(result[-1]["cents"])
