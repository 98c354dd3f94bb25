"""What lies outside a service: its clients, the receiver of its notices, and its tools' effects."""

import json
import math
from collections import Counter
from random import Random

import anyio
from attrs import define, frozen

import affidavit as af
from tests.simulation.sites import call_in_progress, run_in_progress
from tests.simulation.world import Witness

_FOR_NO_PERSON = ("signal", "timer", "quota", "once")
_CLOSINGS = ("request.answered", "request.withdrawn")


@frozen
class Event:
    """An entry as it lies on the disk, read with none of the product's rules."""

    run_id: str
    seq: int
    kind: str
    at_us: int
    body: dict

    @property
    def tool(self):
        return (self.body.get("call") or {}).get("tool")


@define
class Deed:
    """Something that a client asked of the runtime. It took effect between these two times."""

    began_us: int
    ended_us: float = math.inf
    tries: int = 0
    result: object = None
    refusal: str | None = None

    @property
    def has_ended(self):
        return self.ended_us != math.inf


@frozen
class Send:
    run_id: str
    call_id: str
    name: str
    value: object


@define
class Uptime:
    """How long a process is known to have been in working order."""

    wakes: bool
    began_us: int
    ended_us: int


class ServiceWorld(Witness):
    def __init__(self, seed, disk):
        super().__init__([], [])
        self.seed, self.disk = seed, disk
        self.deeds = {}
        self.sends = []
        self.effects = {}
        """The send that had each, by its write's name."""
        self.notices = {}
        """The id of each that was delivered, by its kind, run and request."""
        self.did = set()
        """What came about, for a sweep's tally."""
        self.replaying = False
        self.shift_began_us = None
        self.wakes = False
        self.began_us = None
        self.uptimes = []
        self.power_cuts = 0
        self._events = {}
        self._keys = set()
        self._attempts = Counter()
        self._changed = None
        self._seen = 0

    def begin(self, *, wakes):
        self.shift_began_us, self.wakes, self.replaying = self.now_us(), wakes, False
        self.began_us = self.began_us or self.shift_began_us
        self.uptimes.append(Uptime(wakes, self.shift_began_us, self.shift_began_us))
        self._changed = anyio.Event()

    def random(self, *parts):
        return Random(" ".join(map(str, (self.seed, *parts))))

    def now_us(self):
        return self.process.now_us()

    def time_us(self, seconds):
        """So long after the service first started."""
        return self.began_us + round(seconds * 10**6)

    # The record

    def events(self, *kinds, run_id=None, durable=True):
        found = []
        for entry in self.disk.entries(durable=durable):
            if (not kinds or entry.kind in kinds) and run_id in (None, entry.run_id):
                if entry.hash not in self._events:
                    fields = entry.run_id, entry.seq, entry.kind, entry.at_us
                    self._events[entry.hash] = Event(*fields, json.loads(entry.body))
                found.append(self._events[entry.hash])
        return found

    def is_sealed(self, *run_ids):
        return {event.run_id for event in self.events("run.sealed")} >= set(run_ids)

    def requests(self, run_id, tool):
        """The waits for that tool, which a person may have heard of by now."""
        opened = self.events("request.opened", run_id=run_id)
        return [e for e in opened if e.tool == tool and e.body["request_kind"] != "unknown_outcome"]

    def answer_to(self, request):
        answers = self.events("request.answered", run_id=request.run_id)
        return next((e for e in answers if e.body["id"] == request.body["id"]), None)

    def unknown_outcomes(self):
        closed = {event.body["id"] for event in self.events(*_CLOSINGS)}
        opened = (e for e in self.events("request.opened") if e.body["id"] not in closed)
        return [event for event in opened if event.body["request_kind"] == "unknown_outcome"]

    # Clients

    def look(self):
        """Wakes those who wait for the record, if that has grown."""
        if not self.process.struck:
            self.uptimes[-1].ended_us = self.now_us()
        if (count := len(self.disk.entries(durable=True))) != self._seen:
            self._seen, changed, self._changed = count, self._changed, anyio.Event()
            changed.set()

    async def until(self, condition):
        while not (found := condition()):
            await self._changed.wait()
        return found

    async def sleep_until(self, at_us):
        await anyio.sleep(max(0, at_us - self.now_us()) / 10**6)

    async def once(self, name, act, *refusals):
        """A client asks again of each new process, until it has had a reply."""
        await self.if_alive()
        deed = self.deeds.setdefault(name, Deed(self.now_us()))
        if not deed.has_ended:
            deed.tries += 1
            self.tell(f"{name}...")
            result = code = None
            try:
                result = await act()
            except af.Refusal as refusal:
                if (code := refusal.code) not in refusals:
                    raise
            await self.if_alive()
            deed.ended_us, deed.result, deed.refusal = self.now_us(), result, code
            self.tell(f"{name}: {code or 'done'}")
        return deed

    # Notices

    def owed_notices(self, run_ids):
        """Every request to a person is closed by the time that its run is sealed."""
        opened = (e for e in self.events("request.opened") if e.run_id in run_ids)
        return {("run.sealed", run_id, None) for run_id in run_ids} | {
            (kind, event.run_id, event.body["id"])
            for event in opened
            if event.body["request_kind"] not in _FOR_NO_PERSON
            for kind in ("request.opened", "request.closed")
        }

    async def notify(self, notice):
        await self.moment()
        kind, request_id = str(notice.kind), notice.request and notice.request.id
        key = kind, notice.run.id, request_id
        causes = self.events(*_CLOSINGS if kind == "request.closed" else [kind], run_id=key[1])
        is_true = any(event.body.get("id") == request_id for event in causes)
        self.require(is_true, "false notice", f"{key} has no durable event")
        self._attempts[key] += 1
        random = self.random("notify", key, self._attempts[key])
        await anyio.sleep(random.choice((0, 0, 0, 0.3)))
        if self._attempts[key] <= 2 and random.random() < 0.12:
            self.tell(f"the notice {key} fails")
            self.did.add("notice failed")
            raise ConnectionError("the receiver is down")
        await self.if_alive()
        self.tell(f"notice {key}")
        first = self.notices.setdefault(key, notice.id)
        owners = [other for other, its_id in self.notices.items() if its_id == notice.id]
        detail = f"{key} came as {first} and {notice.id}, which is the id of {owners}"
        self.require(owners == [key], "false notice", detail)

    # Tools

    async def perform(self, effect, name, value, idempotency_key):
        """Gives the tool's result. A write may break once, before or after its effect."""
        await self.moment()
        send = Send(run_in_progress(), call_in_progress().id, name, value)
        self.tell(f"sent {name} with {value!r}")
        self.require(not self.replaying, "sent after the end", f"{name} in a replay")
        earlier = [each.call_id for each in self.sends if each.name == name]
        self.sends.append(send)
        if effect != "read":
            intents = [
                e for e in self.events("call.intent") if e.body["call"]["id"] == send.call_id
            ]
            self.require(len(intents) > earlier.count(send.call_id), "no durable intent", name)
        if effect == "model":
            receipts = self.events("call.receipt", durable=False)
            is_answered = any(event.body["id"] in earlier for event in receipts)
            self.require(not is_answered, "model call repeated", f"{name} has its reply on record")
        random = self.random("tool", name)
        seconds = random.choice((0, 0, 0.02, 0.3))
        trouble = random.choice((None,) * 8 + ("before", "after"))
        breaks = trouble if effect == "write" and not earlier else None
        await anyio.sleep(seconds)
        await self.if_alive()
        if effect == "write" and breaks != "before" and idempotency_key not in self._keys:
            self.require(name not in self.effects, "write repeated", name)
            self.effects[name] = send
            self._keys.update(filter(None, [idempotency_key]))
        await self.moment()
        await anyio.sleep(seconds)
        if breaks:
            self.tell(f"{name} breaks {breaks} its effect")
            raise ConnectionError(name)
        return value

    def effect_of(self, run_id, call_id):
        sends = (send for send in self.effects.values() if send.run_id == run_id)
        return next((send for send in sends if send.call_id == call_id), None)

    async def moment(self):
        self.process.reach("tool")
        await self.if_alive()

    async def if_alive(self):
        if not self.process.alive:
            await anyio.sleep_forever()
