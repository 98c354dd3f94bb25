"""Two records side by side: which of their parts correspond, and how two values compare."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from attrs import evolve, frozen

from affidavit.contracts.matching.differences import briefs
from affidavit.contracts.matching.history import is_binding
from affidavit.contracts.names import CHILD_MARK, last_segment, lineage, step_name
from affidavit.contracts.payloads import Ref, withheld_for
from affidavit.contracts.plans.envelope import EXACT, Envelope, may_differ, tolerates
from affidavit.contracts.record.arguments import shown_arguments
from affidavit.contracts.record.calls import arguments_of, enclosing_calls, was_withheld
from affidavit.contracts.record.events import ArtifactMade, Call, CallState
from affidavit.contracts.record.state import Product, Record, StepState
from affidavit.contracts.secrets.details import cut
from affidavit.contracts.values.difference import Change, changes
from affidavit.contracts.values.generated_fields import steady
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.values.locations import Trail
from affidavit.contracts.verdicts.reports import ComparedCall, Difference
from affidavit.contracts.vocabulary import Effect, StepStatus, TurnKind, Visibility

T = TypeVar("T")


MOST_TOLERATED = 10
"""How many tolerated changes of one value are listed."""

_ENDED = (StepStatus.FINISHED, StepStatus.FAILED)


def was_cut(step: StepState | None) -> bool:
    """Whether a stop kept a recorded step from ending, so that its record just runs out."""
    return step is not None and (step.timed_out or step.status not in _ENDED)


def matched(
    old: Iterable[T], new: Iterable[T], *keys: Callable[[T], Hashable]
) -> list[tuple[T | None, T | None]]:
    """Pairs items by the first key, and what is left by the next. Those with none stand alone."""
    olds, news = list(old), dict(enumerate(new))
    partners: dict[int, T] = {}
    for key in keys:
        waiting: dict[Hashable, list[int]] = {}
        for index, item in reversed(news.items()):
            waiting.setdefault(key(item), []).append(index)
        for index, item in enumerate(olds):
            if index not in partners and (candidates := waiting.get(key(item))):
                partners[index] = news.pop(candidates.pop())
    return [
        *((item, partners.get(index)) for index, item in enumerate(olds)),
        *((None, item) for item in news.values()),
    ]


def refs_to_compare(old: Record, new: Record) -> set[Ref]:
    """The payloads that a comparison may need: those that the two records don't share."""

    def refs(record: Record) -> Iterator[tuple[Hashable, Ref | None]]:
        for path, flow in record.flows.items():
            yield from ((("input", path, i.name), i.value) for i in flow.admission.inputs)
        for path, step in record.steps.items():
            yield (step.status, path), step.output or step.error
        for call_id, state in record.calls.items():
            yield ("arguments", call_id), state.call.arguments
            yield ("sent", call_id), arguments_of(state)
            yield ("bound", call_id), state.call.bound
            yield ("result", call_id), state.result
            yield (state.status, call_id), state.error
            if state.call.effect is Effect.WRITE:  # It is reported whole if any part differs.
                parts = state.call.arguments, state.call.bound, state.edited
                yield from (((call_id, parts, was_withheld(state)), ref) for ref in parts)
        for path, product in record.products.items():
            if isinstance(product.event, ArtifactMade):
                yield ("artifact", path), product.event.value

    strays = [step.stray for record in (old, new) for step in record.steps.values() if step.stray]
    twins = [old.calls[call.id] for call in strays if call.id in old.calls]
    calls = *strays, *(twin.call for twin in twins)
    wanted = {ref for call in calls for ref in (call.arguments, call.bound)}
    wanted |= {twin.edited for twin in twins}
    wanted |= {ref for _, ref in set(refs(old)) ^ set(refs(new))}
    return set(filter(None, wanted))


@frozen(slots=False)
class Side:
    record: Record
    words: str
    """How a message names it."""

    @cached_property
    def calls(self) -> Mapping[str, list[CallState]]:
        """By step, in the order in which they were made."""
        by_step: dict[str, list[CallState]] = {}
        for state in sorted(self.record.calls.values(), key=lambda state: state.opened):
            by_step.setdefault(state.call.step, []).append(state)
        return by_step

    @cached_property
    def products(self) -> Mapping[str, list[Product]]:
        by_step: dict[str, list[Product]] = {}
        for product in self.record.products.values():
            by_step.setdefault(product.event.step, []).append(product)
        return by_step

    @cached_property
    def turns(self) -> Mapping[str, Mapping[tuple[TurnKind, str], int]]:
        """For each step that spells out its order, the place of each turn in its last attempt."""
        steps = self.record.steps
        return {
            path: {(turn.kind, turn.key): n for n, turn in enumerate(order.turns)}
            if order.attempt == steps[path].started.attempt
            else {}
            for path, order in self.record.orders.items()
            if path in steps and order.attempt
        }

    def name_of(self, step: str) -> str:
        """A step's path without the digests that tell one run of a child flow from another."""
        steps = [path for path in lineage(step) if path in self.record.steps]
        return "/".join(map(last_segment, reversed(steps)))


@frozen(slots=False)
class Pair:
    old: Side
    new: Side
    payloads: Mapping[Ref, bytes]
    envelope: Envelope = EXACT
    is_replay: bool = False
    """`new` is a replay of `old`. It can't get past that record, and ran no tool's own calls."""

    def steps(self) -> list[tuple[StepState | None, StepState | None]]:
        """The steps of both records, paired up, each after those that it depends on."""

        def named(side: Side) -> list[tuple[str, StepState]]:
            steps = side.record.steps
            paths = sorted(steps, key=lambda path: steps[path].closed or float("inf"))
            return [(side.name_of(path), steps[path]) for path in paths if self.sees(path)]

        pairs = matched(
            named(self.old), named(self.new), lambda s: s[1].started.step, lambda s: s[0]
        )
        return [(old[1] if old else None, new[1] if new else None) for old, new in pairs]

    @cached_property
    def stalled(self) -> frozenset[str]:
        """Replayed steps that got no further because the record or a fresh call fell short."""
        old, new = self.old.record, self.new.record

        def with_enclosing(paths: Iterable[str]) -> frozenset[str]:
            return frozenset(p for path in paths for p in lineage(path) if p in new.steps)

        left = with_enclosing(filter(self.left_old_code, new.steps))
        if not (self.is_replay and new.started.fresh):
            return left | with_enclosing(path for path, step in new.steps.items() if step.doubt)
        strayed = with_enclosing(path for path, step in new.steps.items() if step.stray)
        return left | frozenset(
            path
            for path, step in new.steps.items()
            if was_cut(step) and not step.error and path not in strayed
            if not any(was_cut(old.steps.get(outer)) for outer in lineage(path))
        )

    @cached_property
    def paired(self) -> frozenset[str]:
        """The ids of the model calls whose replies an upgrade gave to changed ones."""
        return frozenset(self.old.record.upgrades.pairs.values())

    def is_before_upgrade(self, path: str) -> bool:
        """Whether the replay of a step got no further than the run had when it was upgraded."""
        at, step = self.old.record.upgrades.at, self.old.record.steps.get(path)
        if not (self.is_replay and at and step):
            return False
        earlier = (s for s in self.old.calls.get(path, ()) if s.opened < at and is_binding(s))
        missed = (s for s in earlier if s.call.id not in self.new.record.calls)
        return 0 < step.closed < at or any(self.sees(state.call.path) for state in missed)

    def left_old_code(self, path: str) -> bool:
        """Whether a step stopped at a read or model call that differs from older code's."""
        stray = self.new.record.steps[path].stray
        return bool(stray and stray.effect is not Effect.WRITE and self.is_before_upgrade(path))

    def sees(self, path: str) -> bool:
        """Whether both records can have `path`. A replay has nothing from inside a tool."""
        return not (self.is_replay and enclosing_calls(path))

    def both(self, subject: str, was: object, now: object) -> str:
        return f"{subject} {was} in {self.old.words}, and {now} in {self.new.words}"

    def whole(self, difference: Difference, place: Trail | None) -> Difference:
        """A difference in all of what lies at `place`. With no place, nothing tolerates it."""
        return evolve(difference, tolerated=place is not None and may_differ(self.envelope, place))

    def values(
        self, about: Difference, place: Trail | None, old: Ref, new: Ref
    ) -> Iterator[Difference]:
        """The tolerated changes up to the first that isn't. `about.message` names the value."""
        if old == new:
            return
        trees = loads(self.payloads[old]), loads(self.payloads[new])
        if any(map(withheld_for, trees)):
            yield evolve(about, message=f"{about.message} has another hash, and was erased")
            return
        if about.kind != "write":
            trees = steady(trees[0]), steady(trees[1])
        listed = 0
        for change in changes(*trees):
            if self._only_ids_differ(change):
                continue
            if place is None or not tolerates(
                self.envelope, (*place, *change.trail), change.before, change.after
            ):
                yield self._changed(about, change)
                return
            if (listed := listed + 1) <= MOST_TOLERATED:
                yield evolve(self._changed(about, change), tolerated=True)

    def with_calls(self, about: Difference, was: Call | None, now: Call | None) -> Difference:
        """Two runs are compared by what they sent, and a replay by what was asked for."""
        if about.kind != "write":
            return about
        old, new = (
            self.whole_call(side, call, edited=not self.is_replay) if call else None
            for side, call in ((self.old, was), (self.new, now))
        )
        return evolve(about, recorded_call=old, replayed_call=new)

    def whole_call(
        self, side: Side, call: Call, *, edited: bool, visibility: str = Visibility.OPERATOR
    ) -> ComparedCall | None:
        state = side.record.calls.get(call.id)
        edit = state.edited if edited and state and state.call is call else None
        if not self.payloads.keys() >= set(filter(None, (call.arguments, call.bound, edit))):
            return None  # Both records have it, just so.
        return ComparedCall(
            id=call.id,
            step=call.step,
            tool=call.tool,
            effect=call.effect.value,
            arguments=shown_arguments(call, self.payloads, visibility, edit),
        )

    def without_ids(self, text: str) -> str:
        """With each artifact id of either run reduced to the step that made it."""
        return self._artifact_ids.sub(rf"{CHILD_MARK}\1", text)

    @cached_property
    def _artifact_ids(self) -> re.Pattern[str]:
        runs = "|".join(re.escape(side.record.run_id) for side in (self.old, self.new))
        return re.compile(rf"(?<![\w-])(?:{runs}){CHILD_MARK}(?:(\S+?)/[0-9a-f]{{16}}\b)?")

    def _only_ids_differ(self, change: Change) -> bool:
        before, after = change.before, change.after
        if self.is_replay or not (type(before) is str and type(after) is str):
            return False
        return before != after and self.without_ids(before) == self.without_ids(after)

    def _changed(self, about: Difference, change: Change) -> Difference:
        before, after = briefs(change.before, change.after)
        message = (
            f"{about.message} differs at {change.path}: {self.old.words} has {before}, "
            f"and {self.new.words} has {after}"
        )
        return evolve(
            about, message=message, path=change.path, recorded=change.before, replayed=change.after
        )

    def error_text(self, error: Ref | None) -> str:
        """Empty for an error that both records share, or that was erased."""
        detail = loads(self.payloads[error]) if error and error in self.payloads else {}
        return f" with {cut(detail['message'])}" if "message" in detail else ""


def as_visible(difference: Difference, levels: Sequence[str]) -> Difference:
    """Without its values, or the path to them, unless every level lets an operator read them."""
    if Visibility.narrowest(*levels) is Visibility.OPERATOR or difference.kind == "evidence":
        return difference
    step = difference.step
    owner = f"Step {step_name(step)!r}" if step else f"Input {difference.name!r}"
    message = f"{owner} has a difference of kind {difference.kind!r}, whose values are withheld"
    bare = evolve(difference, recorded=None, replayed=None, recorded_call=None, replayed_call=None)
    return evolve(bare, message=message, path=None)
