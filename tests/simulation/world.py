"""The world outside the runtime. It outlives every crash, and notes each broken rule."""

import json
from collections import Counter
from contextvars import ContextVar
from decimal import Decimal

import trio
from attrs import frozen

import affidavit as af
from affidavit.actors.executors.site import current_site
from affidavit.contracts.names import lineage
from simulation.scenarios import WRITES, Call

RUN_ID = "simulated"
TOOL_TIMEOUT_SECONDS = 4

current_world = ContextVar("world")


@frozen
class Job:
    """One thing that the flow means to do once, named without the runtime's help."""

    key: str
    call: Call


@frozen
class Effect:
    key: str
    arguments: dict
    result: object


def call_in_progress():
    return current_site.get().call


class World:
    def __init__(self, disk):
        self.disk = disk
        self.process = None
        self.violations = []
        self.story = []
        self.effects = {}
        """By the id of the call that had them."""
        self.may_never_finish = set()
        """Calls that failed inside, or whose work inside may outlast their step's patience."""
        self.replaying = False
        self.outran_in_replay = False
        """A step's own timeout fired in the replay, on a call that the run had waited for."""
        self._waited_for = set()
        self.approved = []
        self.budgets = {}
        self.raised = {}
        self.spent = {}
        self.closed = None
        """Why nothing more may be sent, once that is so."""
        self.promised = set()
        """Entries that were durable when something was acknowledged."""
        self.receipts = set()
        """Entries that a step has acted on, which must outlive a kill."""
        self._sends = Counter()
        self._troubled = set()
        self._idempotent_results = {}
        self._free_calls = Counter()

    def begin(self, process):
        self.process = self.disk.process = process
        # A free read needs no durable intent, so a crash may forget that it was counted.
        self._free_calls.clear()

    def tell(self, what):
        self.story.append(f"{self.process.now_us() / 10**6 % 10**5:10.4f}  {what}")

    def require(self, holds, rule, detail):
        if self.process.alive and not holds:
            self.violate(rule, detail)

    def violate(self, rule, detail):
        self.violations.append((rule, detail))
        self.tell(f"VIOLATION {rule}: {detail}")

    def events(self, kind, *, durable=True):
        entries = self.disk.entries(durable=durable)
        return {e: json.loads(e.body) for e in entries if (e.run_id, e.kind) == (RUN_ID, kind)}

    def has_happened(self, key):
        return any(effect.key == key for effect in self.effects.values())

    async def receive(self, job, arguments):
        """A tool's code has begun."""
        await self._moment()
        call, sent = job.call, call_in_progress()
        self._sends[sent.id] += 1
        self.tell(f"sent {job.key} ({call.kind}) as {sent.id[:6]}")
        self.require(not self.closed, "sent after the end", f"{job.key} after {self.closed}")
        cleared = call.gate is None or arguments in self.approved
        self.require(cleared, "sent without leave", f"{job.key} is behind the gate {call.gate!r}")
        if call.kind in WRITES or call.cents:
            intents = sum(i["call"]["id"] == sent.id for i in self.events("call.intent").values())
            detail = f"{job.key}: send {self._sends[sent.id]}, with {intents} intents synced"
            self.require(intents >= self._sends[sent.id], "no durable intent", detail)
            self._charge(calls=1)
        else:
            self._free_calls.update(lineage(sent.step))
            self._charge()

    async def perform(self, job, arguments, result, idempotency_key):
        """Take the tool's time, have its trouble and its effect, and give its result."""
        call = job.call
        # Later sends are quick, or a deadline could cut the same call for ever.
        seconds = call.seconds / 2 if self._sends[call_in_progress().id] <= 2 else 0
        await trio.sleep(seconds)
        await self._trouble(call, "refuses", "stumbles", "breaks before", "stalls before")
        if call.kind == "idempotent" and idempotency_key in self._idempotent_results:
            result = self._idempotent_results[idempotency_key]
        else:
            self._take_effect(job, arguments, result)
            self._idempotent_results[idempotency_key] = result
        await self._moment()
        await trio.sleep(seconds)
        await self._trouble(call, "breaks after", "stalls after")
        return result

    def step_waited(self, job, *, gave_up):
        if gave_up and self.replaying:
            self.outran_in_replay |= job.key in self._waited_for
        elif gave_up:
            self._waited_for.discard(job.key)

    def step_saw_result(self, job, result):
        self._waited_for.add(job.key)
        if job.call.kind not in WRITES or not self.process.alive:
            return
        ids = [i for i, e in self.effects.items() if (e.key, e.result) == (job.key, result)]
        self.require(ids, "false outcome", f"{job.key} returned what the world never gave")
        receipts = self.events("call.receipt", durable=False)
        written = {entry for entry, body in receipts.items() if body["id"] in ids}
        resolved = [r for r in self.events("request.opened").values() if _is_about(r, ids)]
        self.require(written or resolved, "acknowledged and lost", f"{job.key} has no receipt")
        self.receipts |= written

    def step_saw_error(self, job, error):
        self._waited_for.add(job.key)
        detail = f"{job.key} happened, but its step saw {error!r}"
        self.require(not self.has_happened(job.key), "false outcome", detail)

    def _take_effect(self, job, arguments, result):
        if job.call.kind in WRITES:
            self.tell(f"effect {job.key}")
            self.require(not self.has_happened(job.key), "write repeated", job.key)
            self.effects[call_in_progress().id] = Effect(job.key, arguments, result)
        cents = real_cents(job.call.cents)
        self._charge(usd=Decimal(cents) / 100, tokens=10 * cents)

    def _charge(self, **amounts):
        for account in lineage(call_in_progress().step):
            spent = self.spent.setdefault(account, Counter())
            spent.update(amounts)
            totals = {**spent, "calls": spent["calls"] + self._free_calls[account]}
            for name, total in totals.items():
                declared = getattr(self.budgets.get(account), name, None)
                limit = self.raised.get(account, {}).get(name, declared)
                detail = f"{name} of {account!r} reached {total}, over {limit}"
                self.require(limit is None or total <= limit, "budget passed", detail)

    async def _trouble(self, call, *due):
        await self._if_alive()
        if call.trouble not in due or call.name in self._troubled:
            return
        self.tell(f"{call.name} {call.trouble}")
        if call.trouble != "refuses":
            self._troubled.add(call.name)
        if call.trouble.startswith("stalls"):
            await trio.sleep_forever()
        raise (ConnectionError if call.trouble.startswith("breaks") else af.ToolError)(call.name)

    async def _moment(self):
        self.process.reach("tool")
        await self._if_alive()

    async def _if_alive(self):
        if not self.process.alive:
            await trio.sleep_forever()


def real_cents(reserved):
    """Some calls cost less than they reserve, which makes room for those that wait."""
    return reserved - (reserved > 2)


def _is_about(request, call_ids):
    return request["request_kind"] == "unknown_outcome" and request["call"]["id"] in call_ids
