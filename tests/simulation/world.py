"""The world outside the runtime. It outlives every crash, and notes each broken rule."""

import json
import math
from collections import Counter
from decimal import Decimal
from random import Random

import anyio
from attrs import Factory, define, frozen

import affidavit as af
from affidavit.contracts.names import lineage
from tests.simulation.scenarios import WRITES
from tests.simulation.sites import call_in_progress

RUN_ID = "simulated"
TOOL_TIMEOUT_SECONDS = 4
DIVERGENCE_SECONDS = 5.0
_LEFTOVER_SECONDS = 4
"""The longest that work which an earlier episode left behind can keep a run active."""


@frozen
class Effect:
    key: str
    name: str
    arguments: dict
    result: object


@frozen
class Send:
    """A tool's request on its way."""

    job: object
    call: object
    arguments: dict
    result: object
    idempotency_key: str


@define
class Setting:
    """What the runs of one store have in common."""

    seed: int
    disk: object
    backend: str
    additions: object
    violations: list = Factory(list)
    story: list = Factory(list)
    idempotent_results: dict = Factory(dict)


class Witness:
    """Keeps the story of a trial, and the rules that its living processes broke."""

    def __init__(self, violations, story):
        self.violations, self.story = violations, story
        self.process = None

    def tell(self, what):
        self.story.append(f"{self.process.now_us() / 10**6 % 10**5:10.4f}  {what}")

    def require(self, holds, rule, detail):
        if self.process.alive and not holds:
            self.violate(rule, detail)

    def violate(self, rule, detail):
        self.violations.append((rule, detail))
        self.tell(f"VIOLATION {rule}: {detail}")


class World(Witness):
    """As one run and its fork meet it."""

    def __init__(self, setting, run_id, *, dawdles=False):
        super().__init__(setting.violations, setting.story)
        self.seed, self.disk = setting.seed, setting.disk
        self.in_threads = setting.backend == "threads"
        self.line = (run_id, f"{run_id}.fork1")
        self.run_id = run_id
        """The one of the line that is being carried on."""
        self.effects = {}
        """By the id of the call that had them."""
        self.may_never_finish = set()
        """Calls that failed inside, or whose work inside may outlast their step's patience."""
        self.replaying = False
        self.dawdles = dawdles
        self.change = None
        """How the code differs for now from what it was."""
        self.revision = None
        """How the code of the run that is being carried on differs from its parent's."""
        self.to_repeat = {}
        """The parent's effects that its fork is to have again. They have left `effects`."""
        self.caches = {}
        self.reached = set()
        """The pauses that the code has got past."""
        self.twins = {}
        """By name, the writes that are asked for while under way, and whether two are wanted."""
        self.given_anothers_result = set()
        self.lone_calls = set()
        """Those that a step makes with no branch or timeout around them."""
        self.settling_seconds = 0.0
        """Time in which the run surely did nothing but wait to ask `reconcile` again."""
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
        self._unanswered = Counter()
        self._setting = setting
        self._free_calls = Counter()
        self._passes = Counter()
        self._objects = {}
        self._under_way = []
        self._late = []
        """Sends that were cut, each with the time at which it will land."""
        self._replacements = set()
        self._quiet_since = (None, 0)

    def begin(self, process):
        self.process = self.disk.process = process
        # A free read needs no durable intent, so a crash may forget that it was counted.
        self._free_calls.clear()
        self._under_way, self._objects, self._quiet_since = [], {}, (None, 0)
        self.change = None

    def begin_pass(self, path):
        self._passes[path] += 1
        if self.line[0] != RUN_ID:
            self.tell(f"pass {self._passes[path]} of {path}")
        return self._passes[path]

    def objects_kept(self):
        """In half the seeds a process keeps its objects. In the rest each pass makes its own."""
        return self._objects if self.seed % 2 else {}

    def tell(self, what):
        self._quiet_since = (None, 0)
        super().tell(what if self.run_id == RUN_ID else f"[{self.run_id}] {what}")

    def events(self, kind, *, durable=True):
        entries = self.disk.entries(durable=durable)
        return {e: json.loads(e.body) for e in entries if e.kind == kind and e.run_id in self.line}

    def has_waited(self):
        """Whether the question `go` has been put, so that all before it is on record for good."""
        return any(r["request_kind"] == "question" for r in self.events("request.opened").values())

    def has_happened(self, key):
        return any(effect.key == key for effect in self.effects.values())

    def has_written(self, name):
        return any(effect.name == name for effect in self.effects.values())

    def want_again(self, name):
        """A fork is told to repeat this write, so the first time no longer counts."""
        if not self.to_repeat:
            self.to_repeat = {i: self.effects.pop(i) for i in self.ids_of(name)}

    def want_once(self):
        """No such fork was made after all."""
        self.effects.update(self.to_repeat)
        self.to_repeat = {}

    def ids_of(self, name):
        return [i for i, effect in (self.to_repeat | self.effects).items() if effect.name == name]

    def land_late_writes(self, *, all_of_them=False):
        now_us = self.process.now_us()
        due = [send for at_us, send in self._late if all_of_them or at_us <= now_us]
        self._late = [(at_us, send) for at_us, send in self._late if send not in due]
        for send in due:
            self.tell(f"{send.job.key} lands late")
            self._arrive(send)

    def reconcile(self, job, call_id):
        """The truth so far."""
        if self._unanswered[job.key] < getattr(job.call, "unanswered", 0):
            self._unanswered[job.key] += 1
            self.tell(f"reconcile {job.key}: no answer")
            raise ConnectionError(job.key)
        (asked_of, asked_us), now_us = self._quiet_since, self.process.now_us()
        if asked_of == call_id and job.call.name in self.lone_calls:
            self.settling_seconds += max(0, (now_us - asked_us) / 10**6 - _LEFTOVER_SECONDS)
        self.land_late_writes()
        self.tell(f"reconcile {job.key}: {'happened' if call_id in self.effects else 'not so far'}")
        self._quiet_since = (call_id, now_us)
        return self.effects.get(call_id)

    async def outcome_of(self, call_id):
        """What a person finds who waits for as long as the write could still land."""
        while self.in_threads:
            await anyio.sleep(0.5)  # At least once: the runtime takes a moment to see a thread end.
            if call_id not in dict(self._under_way):
                break
        self.land_late_writes()
        if self._setting.additions.lands_late and call_id not in self.effects:
            await anyio.sleep(self._setting.additions.settle_seconds)
            self.land_late_writes()
        return self.effects.get(call_id)

    async def receive(self, job, arguments):
        """A tool's code has begun."""
        await self._moment()
        call, sent = job.call, call_in_progress()
        self._sends[sent.id] += 1
        self.tell(f"sent {job.key} ({call.kind}) as {sent.id[:6]}")
        self.require(not self.closed, "sent after the end", f"{job.key} after {self.closed}")
        cleared = call.gate is None or arguments in self.approved
        self.require(cleared, "sent without leave", f"{job.key} is behind the gate {call.gate!r}")
        if self.change and call.kind != "read" and not call.steady:
            self.require(False, "sent in its place", f"{job.key} was sent under {self.change}")
        if call.kind in WRITES:
            detail = f"{job.key} was sent again while its last send was under way"
            self.require(sent.id not in dict(self._under_way), "twin sent", detail)
        if call.name in self.twins:
            twins = [i for i, other in self._under_way if other == call.name and i != sent.id]
            self.require(not twins, "twin sent", f"{job.key} was sent while its twin was under way")
        if call.kind in WRITES or call.cents:
            intents = sum(i["call"]["id"] == sent.id for i in self.events("call.intent").values())
            detail = f"{job.key}: send {self._sends[sent.id]}, with {intents} intents synced"
            self.require(intents >= self._sends[sent.id], "no durable intent", detail)
            self._charge(sent, calls=1)
        else:
            self._free_calls.update(lineage(sent.step))
            self._charge(sent)

    async def perform(self, job, arguments, result, idempotency_key):
        """Take the tool's time, have its trouble and its effect, and give its result."""
        call, send = job.call, Send(job, call_in_progress(), arguments, result, idempotency_key)
        # Later sends are quick, or a deadline could cut the same call for ever.
        seconds = call.seconds / 2 if call.steady or self._sends[send.call.id] <= 2 else 0
        under_way = self._under_way
        under_way.append((send.call.id, call.name))
        try:
            try:
                await anyio.sleep(seconds)
                await self._trouble(call, "refuses", "stumbles", "breaks before", "stalls before")
            except anyio.get_cancelled_exc_class():
                self._cut(send)
                raise
            self.land_late_writes()
            result = self._arrive(send)
            await self._moment()
            await anyio.sleep(seconds)
            await self._trouble(call, "breaks after", "stalls after")
            return result
        finally:
            under_way.remove((send.call.id, call.name))

    def step_saw_result(self, job, result):
        whose = result[-1].get("whose", job.call.name)
        detail = f"{job.key} was given the result of {whose}"
        self.require(whose == job.call.name, "another's result", detail)
        if job.call.kind not in WRITES or not self.process.alive:
            return
        ids = [i for i, e in self.effects.items() if (e.key, e.result) == (job.key, result)]
        self.require(ids, "false outcome", f"{job.key} returned what the world never gave")
        receipts = self.events("call.receipt", durable=False)
        written = {entry for entry, body in receipts.items() if body["id"] in ids}
        kept = written or any(_is_about(r, ids) for r in self.events("request.opened").values())
        self.require(kept, "acknowledged and lost", f"{job.key} has no receipt")
        self.receipts |= written

    def step_saw_error(self, job, error):
        self.land_late_writes()
        detail = f"{job.key} happened, but its step saw {error!r}"
        self.require(not self.has_happened(job.key), "false outcome", detail)

    def _cut(self, send):
        additions, call = self._setting.additions, send.job.call
        if additions.lands_late and call.kind in WRITES and call.trouble != "refuses":
            random = Random(f"landing {self.seed} {send.job.key} {self._sends[send.call.id]}")
            if share := random.choice((0, 0.01, 0.3, 0.9, 0.9)):
                seconds = share * additions.settle_seconds
                self.tell(f"{send.job.key} is cut, and will land in {seconds:.2f} s")
                self._late.append((self.process.now_us() + seconds * 10**6, send))

    def _arrive(self, send):
        job, known = send.job, self._setting.idempotent_results
        if job.call.kind == "idempotent" and send.idempotency_key in known:
            return known[send.idempotency_key]
        known[send.idempotency_key] = send.result
        if job.call.kind in WRITES:
            self.tell(f"effect {job.key}")
            self.require(not self.has_happened(job.key), "write repeated", job.key)
            both = job.call.name in self._replacements or self.has_written(job.call.instead_of)
            self.require(not both, "write repeated", f"{job.key}, and the other of its fallback")
            self._replacements.add(job.call.instead_of)
            self.effects[send.call.id] = Effect(job.key, job.call.name, send.arguments, send.result)
        cents = real_cents(job.call.cents)
        self._charge(send.call, usd=Decimal(cents) / 100, tokens=10 * cents)
        return send.result

    def _charge(self, call, **amounts):
        for account in lineage(call.step):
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
            # Nothing can stop a thread, so its connection gives up after the tool has timed out.
            await anyio.sleep(TOOL_TIMEOUT_SECONDS + 1 if self.in_threads else math.inf)
        harmless = call.trouble in ("refuses", "stumbles")
        raise (af.ToolError if harmless else ConnectionError)(call.name)

    async def _moment(self):
        self.process.reach("tool")
        await self._if_alive()

    async def _if_alive(self):
        if not self.process.alive:
            await anyio.sleep_forever()


def real_cents(reserved):
    """Some calls cost less than they reserve, which makes room for those that wait."""
    return reserved - (reserved > 2)


def _is_about(request, call_ids):
    return request["request_kind"] == "unknown_outcome" and request["call"]["id"] in call_ids
