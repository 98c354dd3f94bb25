"""From a call as the step wrote it to its recorded arguments, and back to the tool's."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import GenericAlias
from typing import Any, NamedTuple, TypeVar

from attrs import field, frozen

from affidavit.actors.executors import transcripts
from affidavit.actors.executors.binder import Default, binder_of
from affidavit.actors.executors.object_labels import receiver_of
from affidavit.actors.executors.transcripts import Transcript
from affidavit.actors.executors.vault import Vault
from affidavit.actors.offload import offload
from affidavit.contracts.budgets import NO_COST, Cost
from affidavit.contracts.limits import Limits
from affidavit.contracts.matching.incoming import Receiver
from affidavit.contracts.payloads import Payload, Ref, read_object, ref_of
from affidavit.contracts.plans.program import Function, Role, Tool
from affidavit.contracts.record.arguments import holds_tag, read_arguments, stored_annotations
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.secrets.rules import holds, holds_mask
from affidavit.contracts.values.codec import Forms, encode, is_large
from affidavit.contracts.values.heads import MOST_KEPT_BYTES, Head, has_list, next_head
from affidavit.contracts.values.jsontext import Json, canonical, digest, dumps, loads
from affidavit.contracts.values.placeholders import Secret
from affidavit.contracts.values.stored import library
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.vocabulary import Effect

T = TypeVar("T")

_SECRET_FIELD = library.MASK.encode()


class _Stored(NamedTuple):
    """Arguments as JSON, but for the head of a list, if they have been cut."""

    data: bytes
    head: Head | None = None

    def read(
        self, tool: Tool, reveal: Callable[[str], str] | None = None, rule: Function | None = None
    ) -> dict[str, Any]:
        """A fresh copy. For a `rule`, only the members that it takes are sure to be whole."""
        data = self.data
        values = read_arguments(data, tool, reveal) if holds_tag(data) else read_object(data)
        if self.head and (rule is None or _takes(rule, self.head.keys[0])):
            self.head.restore(values)
        return values


class _Own(NamedTuple):
    """The arguments as this pass gave them."""

    ref: Ref
    recorded: _Stored
    sent: _Stored
    """What the tool gets in place of recorded arguments that have masks. It is never stored."""


@frozen
class BoundCall:
    """A tool with the arguments of one call, encoded and redacted."""

    tool: Tool
    arguments: Payload
    digest: str
    """Of the arguments, or of what the tool's `identity` picks. It is part of the call's id."""
    unrecorded: Mapping[str, Any]
    """The arguments that are not stored, and are given to the tool as they are."""
    secrets: tuple[str, ...]
    returns: tuple[Payload, ...] = field(default=(), kw_only=True)
    """The stored type of a write's result, if that needs a payload."""
    preset: Payload | None = None
    """What the tool has bound, if it is a `partial`."""
    receiver: Receiver | None = None
    own: _Own = field(kw_only=True, repr=False)

    @property
    def payloads(self) -> tuple[Payload, ...]:
        own = (self.arguments, self.preset) if self.preset else (self.arguments,)
        return own + self.returns

    def secrets_to_send(self) -> tuple[str, ...]:
        """A call that is sent again has its recorded arguments, which may name other secrets."""
        if self.arguments.ref == self.own.ref:
            return self.secrets
        return _secret_names(self.tool, self.arguments.data, self.unrecorded)

    def values(
        self, secrets: Mapping[str, str] | None = None, rule: Function | None = None
    ) -> dict[str, Any]:
        """A fresh copy by parameter name, with `**kwargs` spread out.

        With the values of `secrets_to_send`, it is what the tool gets. Otherwise it is as recorded.
        """
        reveal = None if secrets is None else secrets.__getitem__
        if self.arguments.ref != self.own.ref:
            stored = _Stored(self.arguments.data)
        else:
            stored = self.own.sent if reveal else self.own.recorded
        values = stored.read(self.tool, reveal, rule)
        for name, value in self.unrecorded.items():
            values[name] = reveal(value.name) if reveal and type(value) is Secret else value
        return values

    def for_worker(
        self, receiver: tuple[object, ...], secrets: Mapping[str, str]
    ) -> dict[str, Any]:
        """The values, without the `self` and the defaults that a worker has its own of."""
        parameters = self.tool.signature.parameters
        theirs = {*list(parameters)[: len(receiver)]} | {
            name
            for name, value in self.unrecorded.items()
            if name in parameters and value is parameters[name].default
        }
        return {name: v for name, v in self.values(secrets).items() if name not in theirs}

    def invocation(self, context: object, secrets: Mapping[str, str]) -> Callable[[], Any]:
        return invocation(self.tool, self.values(secrets), context)

    def rule_call(
        self, rule: Function, context: object = None, secrets: Mapping[str, str] | None = None
    ) -> Callable[[], Any]:
        """A call of the tool's `approval`, `reserve` or `reconcile` with these arguments."""
        return _rule_call(rule, self.values(secrets, rule), context)

    def needs_approval(self) -> bool:
        if self.tool.approval is None:
            return self.tool.spec.approval
        return _checked_answer(self.tool, "approval", self.rule_call(self.tool.approval)(), bool)

    def reserve(self) -> Cost:
        if self.tool.reserve is None:
            return self.tool.spec.reserve or self.tool.spec.cost or NO_COST
        return _checked_answer(self.tool, "reserve", self.rule_call(self.tool.reserve)(), Cost)


def invocation(tool: Tool, given: Mapping[str, Any], context: object) -> Callable[[], Any]:
    return binder_of(tool).invocation(given, context)


async def bind(
    tool: Tool,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    limits: Limits,
    vault: Vault,
    edition: int,
    kept: list[Transcript],
    is_recorded: Callable[[Ref], bool] | None = None,
) -> BoundCall:
    """Raises `TypeError`, as a plain function would, if the arguments don't fit.

    `kept` is for the calls of one visit. It changes what they cost, and nothing else. Arguments
    that `is_recorded` knows with a secret unmasked, from before its first use, stay as they were.
    """
    members, unrecorded = binder_of(tool).members(args, kwargs)
    encoded = _encode_cut(tool, members, unrecorded, limits, vault, kept) if kept else None
    large = encoded is None and is_large(members)
    if encoded is None:
        encoded = await offload(large, partial(_encode, tool, members, unrecorded, limits))
        vault.learn(encoded.secrets)
    if is_recorded and vault.redactor.registered:
        redactor = vault.redactor.of_edition(edition)
        search = partial(_earlier_forms, tool, members, encoded, limits, redactor)
        for ref, bind_as_then in (await offload(large, search)).items():
            if is_recorded(ref):
                return (await offload(large, partial(bind_as_then, edition)))[0]
    work = partial(_bound, tool, encoded, limits, vault.redactor, edition)
    bound, transcript = await offload(large, work)
    if transcript:
        transcripts.keep(kept, transcript, encoded.earlier)
    return bound


class _Encoded(NamedTuple):
    """A call's arguments before they are redacted."""

    trees: dict[str, Json]
    unrecorded: dict[str, Any]
    data: bytes
    written: bytes
    """As `data`, but with the values of pydantic's secret fields."""
    secrets: tuple[str, ...]
    earlier: Transcript | None
    """What has been cut out of them."""


def _encode(
    tool: Tool,
    members: Mapping[str, Any],
    unrecorded: dict[str, Any],
    limits: Limits,
    earlier: Transcript | None = None,
) -> _Encoded:
    trees = _trees(tool, members, limits, Forms.ALL)
    written = data = dumps(trees)
    limits.check_payload(f"The arguments of {tool.spec.name}", len(data))
    if holds(data, _SECRET_FIELD):
        written = dumps(_trees(tool, members, limits, Forms.CLEAR))
    secrets = _secret_names(tool, data, unrecorded)
    return _Encoded(trees, unrecorded, data, written, secrets, earlier)


def _encode_cut(
    tool: Tool,
    members: Mapping[str, Any],
    unrecorded: dict[str, Any],
    limits: Limits,
    vault: Vault,
    kept: list[Transcript],
) -> _Encoded | None:
    """Without what an earlier call had too. `None` if they must be taken whole, or be refused."""
    found = transcripts.find(kept, tool, vault.redactor, members)
    if found is None or is_large(found[1]):
        return None
    earlier, cut = found
    try:
        encoded = _encode(tool, cut, unrecorded, limits, earlier)
    except Refusal:  # It would give a wrong index.
        return None
    fits = len(encoded.data) + earlier.given.size_bytes <= limits.max_payload_bytes
    if not (fits and has_list(encoded.trees, earlier.given)):
        return None
    vault.learn(encoded.secrets)
    return encoded if vault.redactor is earlier.redactor else None


def _earlier_forms(
    tool: Tool, members: Mapping[str, Any], encoded: _Encoded, limits: Limits, redactor: Redactor
) -> dict[Ref, Callable[[int], tuple[BoundCall, object]]]:
    if (head := encoded.earlier) is not None:
        if not (head.redactions or redactor.redact(encoded.data)[1]):
            return {}
        encoded = _encode(tool, members, encoded.unrecorded, limits)
    forms = redactor.earlier_forms(encoded.data).items()
    return {ref: partial(_bound, tool, encoded, limits, earlier) for ref, earlier in forms}


def _secret_names(tool: Tool, data: bytes, unrecorded: Mapping[str, Any]) -> tuple[str, ...]:
    names = [value.name for value in unrecorded.values() if type(value) is Secret]
    if holds(data, b'$secret"'):
        read_arguments(data, tool, lambda name: names.append(name) or "")  # type: ignore[func-returns-value]
    return tuple(names)


def _bound(
    tool: Tool, encoded: _Encoded, limits: Limits, latest: Redactor, edition: int
) -> tuple[BoundCall, Transcript | None]:
    """Also gives what the next call may go on from."""
    trees, unrecorded, data, written, secrets, earlier = encoded
    redactor = latest.of_edition(edition)
    masked, rules = redactor.redact(data)
    stored = loads(masked) if rules else trees
    given, head = (earlier.given, earlier.stored) if earlier else (None, None)
    arguments = (
        _payload(stored, earlier, rules) if earlier else Payload(ref_of(masked), masked, rules)
    )
    recorded = _Stored(masked, head)
    sent = _to_send(tool, _Stored(written, given), recorded, arguments.redactions)
    is_long = transcripts.SMALLEST_BYTES <= len(arguments.data) <= MOST_KEPT_BYTES
    picked = None
    if tool.identity is None:
        identity = head.hexdigest(stored, canonical) if head else digest(stored)
    else:
        values = {**recorded.read(tool, rule=tool.identity), **unrecorded}
        value = _rule_call(tool.identity, values, None)()
        identity, picked = _digest_of_picked(tool, value, earlier and earlier.picked, is_long)
    bound = BoundCall(
        tool,
        arguments,
        identity,
        unrecorded,
        secrets,
        _preset(tool, limits, redactor) if tool.preset else None,
        _receiver(tool, unrecorded),
        own=_Own(arguments.ref, recorded, sent),
    )
    given = next_head(given, trees, len(data)) if is_long else None
    if given and (made := transcripts.redacted(given, earlier, arguments, redactor)):
        return bound, Transcript(tool, latest, given, *made, picked)
    return bound, None


def _payload(cut: Json, earlier: Transcript, rules: tuple[str, ...]) -> Payload:
    head, fired = earlier.stored, tuple(sorted(earlier.redactions.union(rules)))
    return Payload(f"sha256:{head.hexdigest(cut, dumps)}", dumps(head.whole(cut)), fired)


def _digest_of_picked(
    tool: Tool, value: object, head: Head | None, is_long: bool
) -> tuple[str, Head | None]:
    """Of what `identity` returned, which may hold a list that grows as the arguments' does."""
    annotation = GenericAlias(tuple, tuple(stored_annotations(tool).values()))
    if head and (cut := head.cut(value)) is not None:
        with suppress(Refusal):
            if has_list(tree := encode(cut, annotation), head):
                return head.hexdigest(tree, canonical), next_head(head, tree, len(dumps(tree)))
    tree = encode(value, annotation, path="identity")
    return digest(tree), next_head(None, tree, 0) if is_long else None


def _trees(tool: Tool, members: Mapping[str, Any], limits: Limits, forms: Forms) -> dict[str, Json]:
    annotation = binder_of(tool).annotation
    return {
        name: value.tree
        if type(value) is Default
        else encode(value, annotation(name), path=name, limits=limits, forms=forms)
        for name, value in members.items()
    }


def _preset(tool: Tool, limits: Limits, redactor: Redactor) -> Payload:
    """A partial's bound values, but for secrets and those that can't be stored."""
    trees: dict[str, Json] = {}
    for name, value in tool.preset.items():
        with suppress(Refusal):
            tree = encode(value, own_type(value), limits=limits)
            data = dumps({name: tree})
            if not (holds(data, b'"$secret"') or redactor.pack(data).redactions):
                trees[name] = tree
    return redactor.pack(dumps(trees))


def _receiver(tool: Tool, unrecorded: Mapping[str, Any]) -> Receiver | None:
    """The object of a method, unless its `identity` function takes that into account."""
    name = binder_of(tool).receiver
    if name is None or name not in unrecorded:
        return None
    rule = tool.identity
    if rule is not None and any(parameter.name == name for parameter in rule.parameters):
        return None
    return receiver_of(unrecorded[name])


def _to_send(
    tool: Tool, written: _Stored, recorded: _Stored, redactions: tuple[str, ...]
) -> _Stored:
    """The arguments that the tool gets.

    A model gets the redacted ones, so that it is never shown a secret. A write that holds a secret
    or a mask is refused, since the mask could overwrite the real thing.
    """
    effect = tool.spec.effect
    if effect is not Effect.WRITE:
        return recorded if effect is Effect.MODEL and redactions else written
    if redactions:
        held = f"a secret ({redactions[0]})"
    elif holds_mask(written.data):
        held = "the mask of a redacted secret"
    else:
        return written
    raise Refusal(
        "call.masked",
        f"The arguments of {tool.spec.name} hold {held}, so the call was not sent. Pass a secret "
        "as af.Secret(name), which only the tool sees the value of.",
    )


def _takes(rule: Function, name: str) -> bool:
    return rule.takes_rest or any(parameter.name == name for parameter in rule.parameters)


def _contexts(function: Function, context: object) -> dict[str, object]:
    return {p.name: context for p in function.parameters if p.role is Role.CONTEXT}


def _rule_call(rule: Function, values: dict[str, Any], context: object) -> Callable[[], Any]:
    if not rule.takes_rest:
        values = {p.name: values[p.name] for p in rule.parameters if p.name in values}
    return partial(rule.call, **{**values, **_contexts(rule, context)})


def _checked_answer(tool: Tool, rule: str, answer: object, wanted: type[T]) -> T:
    if not isinstance(answer, wanted):
        raise Refusal(
            "tool.invalid",
            f"The {rule} function of tool {tool.spec.name!r} returned {type(answer).__name__}, so "
            f"the call was not sent. It must return a {wanted.__name__}.",
        )
    return answer
