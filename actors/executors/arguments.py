"""From a call as the step wrote it to its recorded arguments, and back to the tool's."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from attrs import field, frozen

from affidavit.actors.executors.object_labels import receiver_of
from affidavit.actors.executors.vault import Vault
from affidavit.actors.offload import offload
from affidavit.contracts.budgets import NO_COST, Cost
from affidavit.contracts.limits import Limits
from affidavit.contracts.matching.incoming import Receiver
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.plans.program import Function, Role, Tool
from affidavit.contracts.record.arguments import read_arguments, stored_annotations
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.secrets.rules import holds, holds_mask
from affidavit.contracts.values.codec import Forms, encode, is_large
from affidavit.contracts.values.jsontext import Json, digest, dumps, loads
from affidavit.contracts.values.placeholders import Secret
from affidavit.contracts.values.stored import library
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.vocabulary import Effect

T = TypeVar("T")

_KWARG_PREFIX = "**"
_SECRET_FIELD = library.MASK.encode()
_REST = inspect.Parameter.VAR_KEYWORD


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
    clear: Mapping[Ref, bytes] = field(factory=dict, repr=False)
    """What the tool gets in place of recorded arguments that have masks. It is never stored."""

    @property
    def payloads(self) -> tuple[Payload, ...]:
        own = (self.arguments, self.preset) if self.preset else (self.arguments,)
        return own + self.returns

    def secrets_to_send(self) -> tuple[str, ...]:
        """A call that is sent again has its recorded arguments, which may name other secrets."""
        if self.arguments.ref in self.clear:
            return self.secrets
        return _secret_names(self.tool, self.arguments.data, self.unrecorded)

    def values(self, secrets: Mapping[str, str] | None = None) -> dict[str, Any]:
        """A fresh copy by parameter name, with `**kwargs` spread out.

        With the values of `secrets_to_send`, it is what the tool gets. Otherwise it is as recorded.
        """
        reveal = None if secrets is None else secrets.__getitem__
        unrecorded = {
            name: reveal(value.name) if reveal and type(value) is Secret else value
            for name, value in self.unrecorded.items()
        }
        recorded = self.arguments
        data = self.clear.get(recorded.ref, recorded.data) if reveal else recorded.data
        return {**read_arguments(data, self.tool, reveal), **unrecorded}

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
        return _rule_call(rule, self.values(secrets), context)

    def needs_approval(self) -> bool:
        if self.tool.approval is None:
            return self.tool.spec.approval
        return _checked_answer(self.tool, "approval", self.rule_call(self.tool.approval)(), bool)

    def reserve(self) -> Cost:
        if self.tool.reserve is None:
            return self.tool.spec.reserve or self.tool.spec.cost or NO_COST
        return _checked_answer(self.tool, "reserve", self.rule_call(self.tool.reserve)(), Cost)


def invocation(tool: Tool, given: Mapping[str, Any], context: object) -> Callable[[], Any]:
    values = {**given, **_contexts(tool.function, context)}
    whole, rest = _whole_signature(tool)
    named = {name: values.pop(name) for name in whole.parameters if name in values and name != rest}
    if rest is not None:
        named[rest] = {key.removeprefix(_KWARG_PREFIX): value for key, value in values.items()}
    bound = inspect.BoundArguments(whole, named)
    return partial(tool.function.call, *bound.args, **bound.kwargs)


async def bind(
    tool: Tool,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    limits: Limits,
    vault: Vault,
    edition: int,
) -> BoundCall:
    """Raises `TypeError`, as a plain function would, if the arguments don't fit."""
    try:
        given = tool.signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{tool.spec.name}(): {error}") from None
    recorded = [value for name, value in given.items() if name not in tool.spec.unrecorded]
    large = is_large(recorded)
    encoded = await offload(large, partial(_encode, tool, given, limits))
    vault.learn(encoded.secrets)
    redactor = vault.redactor.of_edition(edition)
    return await offload(large, partial(_bound, tool, encoded, limits, redactor))


class _Encoded(NamedTuple):
    """A call's arguments before they are redacted."""

    trees: dict[str, Json]
    unrecorded: dict[str, Any]
    data: bytes
    written: bytes
    """As `data`, but with the values of pydantic's secret fields."""
    secrets: tuple[str, ...]


def _encode(tool: Tool, given: Mapping[str, Any], limits: Limits) -> _Encoded:
    trees, unrecorded = _trees(tool, given, limits, Forms.ALL)
    written = data = dumps(trees)
    limits.check_payload(f"The arguments of {tool.spec.name}", len(data))
    if holds(data, _SECRET_FIELD):
        written = dumps(_trees(tool, given, limits, Forms.CLEAR)[0])
    return _Encoded(trees, unrecorded, data, written, _secret_names(tool, data, unrecorded))


def _secret_names(tool: Tool, data: bytes, unrecorded: Mapping[str, Any]) -> tuple[str, ...]:
    names = [value.name for value in unrecorded.values() if type(value) is Secret]
    if holds(data, b'"$secret"'):
        read_arguments(data, tool, lambda name: names.append(name) or "")  # type: ignore[func-returns-value]
    return tuple(names)


def _bound(tool: Tool, encoded: _Encoded, limits: Limits, redactor: Redactor) -> BoundCall:
    trees, unrecorded, data, written, secrets = encoded
    arguments = redactor.pack(data)
    sent = _to_send(tool, written, arguments)
    identity: Json = loads(arguments.data) if arguments.redactions else trees
    if tool.identity is not None:
        values = {**read_arguments(arguments.data, tool), **unrecorded}
        picked = _rule_call(tool.identity, values, None)()
        identity = encode(picked, tuple[(*stored_annotations(tool).values(),)], path="identity")  # type: ignore[misc]
    return BoundCall(
        tool,
        arguments,
        digest(identity),
        unrecorded,
        secrets,
        _preset(tool, limits, redactor) if tool.preset else None,
        _receiver(tool, unrecorded),
        {arguments.ref: sent},
    )


def _trees(
    tool: Tool, given: Mapping[str, Any], limits: Limits, forms: Forms
) -> tuple[dict[str, Json], dict[str, Any]]:
    """The recorded arguments as trees, and the others as they are."""
    annotations, encoded = stored_annotations(tool), partial(encode, limits=limits, forms=forms)
    trees: dict[str, Json] = {}
    unrecorded: dict[str, Any] = {}
    for name, parameter in tool.signature.parameters.items():
        annotation = annotations.get(name, Any)
        if name not in given:
            _apply_default(tool, parameter, annotation, trees, unrecorded)
        elif name in tool.spec.unrecorded:
            unrecorded.update(
                _spread(tool, given[name]) if parameter.kind is _REST else {name: given[name]}
            )
        elif parameter.kind is _REST:
            for key, value in _spread(tool, given[name]).items():
                trees[key] = encoded(value, annotations[_KWARG_PREFIX], path=key)
        else:
            trees[name] = encoded(given[name], annotation, path=name)
    return trees, unrecorded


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
    name = next(iter(tool.signature.parameters), None)
    if name not in ("self", "cls") or name not in unrecorded:
        return None
    rule = tool.identity
    if rule is not None and any(parameter.name == name for parameter in rule.parameters):
        return None
    return receiver_of(unrecorded[name])


def _to_send(tool: Tool, written: bytes, recorded: Payload) -> bytes:
    """The arguments that the tool gets.

    A model gets the redacted ones, so that it is never shown a secret. A write that holds a secret
    or a mask is refused, since the mask could overwrite the real thing.
    """
    effect = tool.spec.effect
    if effect is not Effect.WRITE:
        return recorded.data if effect is Effect.MODEL and recorded.redactions else written
    if recorded.redactions:
        held = f"a secret ({recorded.redactions[0]})"
    elif holds_mask(written):
        held = "the mask of a redacted secret"
    else:
        return written
    raise Refusal(
        "call.masked",
        f"The arguments of {tool.spec.name} hold {held}, so the call was not sent. Pass a secret "
        "as af.Secret(name), which only the tool sees the value of.",
    )


def _spread(tool: Tool, rest: Mapping[str, Any]) -> dict[str, Any]:
    """`**kwargs` as members beside the named arguments, marking any that could pass for one."""
    names = _whole_signature(tool)[0].parameters
    return {
        _KWARG_PREFIX + key if key in names or key.startswith((_KWARG_PREFIX, "$")) else key: value
        for key, value in rest.items()
    }


def _apply_default(
    tool: Tool,
    parameter: inspect.Parameter,
    annotation: Any,
    trees: dict[str, Json],
    unrecorded: dict[str, Any],
) -> None:
    """Record a default as if it were given. One that can't be stored, or is mutable, is not."""
    name, default = parameter.name, parameter.default
    if default is parameter.empty:
        return
    if name not in tool.spec.unrecorded and isinstance(default, Hashable):
        try:
            trees[name] = encode(default, annotation, forms=Forms.BASIC)
        except Refusal:
            unrecorded[name] = default
    else:
        unrecorded[name] = default


@lru_cache(maxsize=1024)
def _whole_signature(tool: Tool) -> tuple[inspect.Signature, str | None]:
    whole = inspect.signature(tool.function.call)
    return whole, next((p.name for p in whole.parameters.values() if p.kind is _REST), None)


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
