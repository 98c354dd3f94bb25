"""Runs the matcher through a table, with no event loop and no store.

A call is written `tool:argument`, then `#1` for a later occurrence and `@x` inside the map item x.
`map:xy` is a map over the items x and y, and `flow:c` a child flow. A `'` at the end tells a second
asking from the first.

Each line of a row is an input, and after `->` all the moves that it causes, in alphabetical order.
A move that names no call is for the input's own. A line with no arrow causes none. The inputs are
the matcher's methods, its questions (`unasked`, `skipped`, `turns`, `spent`, `waiting`,
`patience`, `gap`), and these:

    return X, fail X    fetched and ready
    take X              delivered and yielded
    finish X            return and take, where it must be delivered at once
"""

import re
from collections import defaultdict
from typing import NamedTuple

import pytest
from attrs import evolve

from affidavit.contracts.matching.forks import MovedWrites
from affidavit.contracts.matching.history import History, MatchPolicy
from affidavit.contracts.matching.incoming import MAIN, Action, Counts, IncomingCall, Receiver
from affidavit.contracts.matching.matcher import Matcher
from affidavit.contracts.record.calls import NO_ORDER, Order, call_id
from affidavit.contracts.record.events import Call, CallInherited, CallState, Turn
from affidavit.contracts.vocabulary import CallStatus, Effect, TurnKind

STEP = "s"
EFFECTS = {
    "look": Effect.READ,
    "count": Effect.READ,
    "think": Effect.MODEL,
    "words": Effect.MODEL,
    "pay": Effect.WRITE,
    "mail": Effect.WRITE,
    "sleep": Effect.WAIT,
}
STREAM = "words"
NOTHING = History()
LIVE, RETRY, REPLAY = MatchPolicy(), MatchPolicy(attempt=2), MatchPolicy(sends=False)


class Row(NamedTuple):
    rule: str
    history: History
    policy: MatchPolicy
    lines: list[str]


def table(*rows):
    cases = [Row(rule, history, policy, lines) for rule, history, policy, *lines in rows]
    return pytest.mark.parametrize("row", cases, ids=[row.rule for row in cases])


def played(row):
    """The row's lines, with the moves that the matcher really made."""
    rig, lines = Rig(row.history, row.policy), []
    for line in row.lines:
        given = line.partition(" -> ")[0]
        actions = rig.feed(given)
        lines.append(f"{given} -> {', '.join(actions)}" if actions else given)
        if lines[-1] != line:
            break
    return lines


# Histories


def item_path(item, step=STEP):
    return f"{step}/map:{item}#0" if item else step


def parse(name):
    tool, digest, number, item = re.fullmatch(r"(\w+):(\w+)(?:#(\d+))?(?:@(\w+))?'*", name).groups()
    return tool, digest, int(number or 0), item


def key_of(name):
    tool, digest, number, item = parse(name)
    if tool in EFFECTS:
        return call_id(item_path(item), tool, digest, number)
    return f"{item_path(item)}/{tool}:{digest}#{number}"


def name_of(call):
    item = re.search(r"map:(\w+)", call.path)
    number = f"#{call.occurrence}" if call.occurrence else ""
    return f"{call.tool}:{call.digest}{number}{f'@{item[1]}' if item else ''}"


def recorded(status, name, *, step=STEP, attempt=1, on="", bound=None, took_us=0, **fields):
    tool, digest, number, item = parse(name)
    path = item_path(item, step)
    key = call_id(path, tool, digest, number)
    call = Call(key, step, path, tool, EFFECTS[tool], digest, digest, number, bound, on)
    fields = {"tries": 1, "sent_us": 1, "ended_us": 1 + took_us, **fields}
    return CallState(call, status, attempt, 0, 1, **fields)


def returned(name, **fields):
    return recorded(CallStatus.RETURNED, name, result="result", **fields)


def failed(name, **fields):
    return recorded(CallStatus.FAILED, name, error="error", **fields)


def unknown(name, **fields):
    return recorded(CallStatus.UNKNOWN, name, **fields)


def history(*states, order="", attempt=1, **fields):
    """The nth call opens at 10n and, unless it says otherwise, closes before the next opens.

    `order` lists turns: `ask X LANE`, `answer X`, `leave X WAITED_US`, `drop X` and `skip X`.
    """
    calls = tuple(
        evolve(state, opened=10 * n, closed=state.closed or 10 * n + 1)
        for n, state in enumerate(states, 1)
    )
    turns = tuple(_turn(*text.split()) for text in order.split(", ") if text)
    return History(calls=calls, order=Order(attempt, turns) if turns else NO_ORDER, **fields)


def inherited(*states, adopt=False, set_aside=False, owed=False, **options):
    """The same for the calls of a run that is forked or replayed."""
    own = history(*states, **options)
    inherited_calls = tuple(CallInherited(state, adopt, set_aside, owed) for state in own.calls)
    return evolve(own, calls=(), inherited=inherited_calls)


def _turn(kind, name, number=None):
    if kind == "ask":
        return Turn(TurnKind.ASK, key_of(name), int(number or 1))
    return Turn(TurnKind(kind), key_of(name), waited_us=int(number or 0))


# Inputs


class Rig:
    def __init__(self, history, policy):
        moved = MovedWrites(STEP, history.inherited if policy.sends else (), frozenset())
        own = tuple(
            inherited_call
            for inherited_call in history.inherited
            if inherited_call.state.call.step == STEP
        )
        self.matcher = Matcher(STEP, STEP, policy, evolve(history, inherited=own), moved)
        self._incoming, self._counts, self._objects = {}, defaultdict(Counts), {}
        states = (*history.calls, *(inherited_call.state for inherited_call in history.inherited))
        self._names = {state.call.id: name_of(state.call) for state in states}

    def feed(self, line):
        verb, *words = line.split()
        said = getattr(self, f"_{verb}")(*words) or []
        subject = words[0].rstrip("'") if words else None
        actions = [
            self._describe(action, incoming, subject) for action, incoming in self.matcher.actions
        ]
        self.matcher.actions.clear()
        return said + sorted(actions)

    def _describe(self, action, incoming, subject):
        asked = next(name for name, each in self._incoming.items() if each is incoming)
        name = name_of(incoming.call) if incoming.call else asked.rstrip("'")
        words = [action.name.lower(), *([] if name == subject else [name])]
        if action is Action.RECALL and incoming.recorded.state.call.id != incoming.key:
            words += ["from", name_of(incoming.recorded.state.call)]
        if action is Action.RECALL and incoming.pace_us:
            words += ["in", str(incoming.pace_us)]
        if action is Action.SEND and incoming.duplicate_of and incoming.duplicate_of.happened:
            words += ["repeating", name_of(incoming.duplicate_of.call)]
        if incoming.against:
            words += ["against", name_of(incoming.against)]
        return " ".join(words)

    def _ask(self, name, *words):
        """Options: `by=TASK`, `on=OBJECT`, `beside=OBJECT`, `bound=VALUES` and `repeatable`."""
        options = dict(word.partition("=")[::2] for word in words)
        tool, digest, _, item = parse(name)
        path = item_path(item)
        incoming = self._incoming[name] = IncomingCall(
            path=path,
            counts=self._counts[path],
            tool=tool if tool in EFFECTS else f"{tool}:",
            digest=digest,
            effect=EFFECTS.get(tool),
            caller=options.get("by", path if item else MAIN),
            arguments=digest,
            bound=options.get("bound"),
            receiver=self._receiver(options),
            streams=tool == STREAM,
            repeatable="repeatable" in options,
            child_has_effects=tool == "flow",
            items=tuple(map(item_path, digest)) if tool == "map" else (),
        )
        self._names[key_of(name)] = name.rstrip("'")
        self.matcher.ask(incoming)

    def _receiver(self, options):
        """`ann` and `ann'` are two objects with the same attributes."""
        if "on" not in options:
            return None
        identity = self._objects.setdefault(options["on"], len(self._objects))
        return Receiver(options["on"].rstrip("'"), identity, lambda: {options.get("beside")})

    def _visit(self, item):
        self._counts[item_path(item)] = Counts()
        self.matcher.visit(item_path(item))

    def _fetched(self, name, status="returned"):
        incoming = self._incoming[name]
        state = incoming.call and CallState(incoming.call, CallStatus(status), 1, 1000, 1, tries=1)
        self.matcher.fetched(incoming, incoming.recorded.state if incoming.from_record else state)

    def _ready(self, name):
        self.matcher.ready(self._incoming[name])

    def _delivered(self, name):
        self.matcher.delivered(self._incoming[name])

    def _yielded(self):
        self.matcher.caller_yielded(0)

    def _cancel(self, name):
        return ["cancelled" if self.matcher.cancel(self._incoming[name]) else "put off"]

    def _leave(self, name, count=0):
        self.matcher.leave(self._incoming[name], 0, int(count))

    def _stall(self):
        self.matcher.stall()

    def _end(self):
        self.matcher.end()

    def _return(self, name, status="returned"):
        self._fetched(name, status)
        self._ready(name)

    def _fail(self, name):
        self._return(name, "failed")

    def _take(self, name):
        self._delivered(name)
        if self.matcher.caller_is_running:
            self._yielded()

    def _finish(self, name):
        self._return(name)
        if list(self.matcher.actions) != [(Action.DELIVER, self._incoming[name])]:
            return ["not delivered at once"]
        self.matcher.actions.clear()
        return self._take(name)

    def _unasked(self, item=None):
        call = self.matcher.unasked(item and item_path(item))
        return [name_of(call) if call else "none"]

    def _skipped(self):
        return [self._names[key] for key in self.matcher.skipped()] or ["none"]

    def _turns(self):
        _, turns = self.matcher.take_turns() or (0, ())
        return [f"{turn.kind} {self._names[turn.key]}" for turn in turns] or ["none"]

    def _spent(self):
        return ["yes" if self.matcher.cannot_go_on else "no"]

    def _waiting(self):
        return ["yes" if self.matcher.is_waiting else "no"]

    def _gap(self, name):
        return [str(self.matcher.gap_us(self._incoming[name]))]

    def _patience(self):
        return [str(self.matcher.extra_patience_us)]
