"""From a call's recorded arguments back to those that its tool, or a rule of it, is given."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from attrs import field, frozen

from affidavit.actors.executors.binder import binder_of
from affidavit.actors.mail.messages import Edit
from affidavit.contracts.budgets import NO_COST, Cost
from affidavit.contracts.matching.incoming import Receiver
from affidavit.contracts.payloads import Payload, Ref, read_object
from affidavit.contracts.plans.program import Function, Role, Tool
from affidavit.contracts.record.arguments import holds_tag, read_arguments
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.rules import holds
from affidavit.contracts.values.heads import Head
from affidavit.contracts.values.placeholders import Secret

T = TypeVar("T")


class StoredArguments(NamedTuple):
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


class OwnArguments(NamedTuple):
    """The arguments as this pass gave them."""

    ref: Ref
    recorded: StoredArguments
    sent: StoredArguments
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
    own: OwnArguments = field(kw_only=True, repr=False)
    edit: Edit | None = field(default=None, kw_only=True)
    """A person's changes. The tool and its rules get them, while `arguments` stay as asked for."""

    @property
    def payloads(self) -> tuple[Payload, ...]:
        own = (self.arguments, self.preset) if self.preset else (self.arguments,)
        return own + self.returns

    @property
    def sent(self) -> Payload:
        return self.edit.arguments if self.edit else self.arguments

    def secrets_to_send(self) -> tuple[str, ...]:
        """A call that is sent again has its recorded arguments, which may name other secrets."""
        if self.arguments.ref == self.own.ref:
            return self.secrets
        return secret_names(self.tool, self.arguments.data, self.unrecorded)

    def values(
        self, secrets: Mapping[str, str] | None = None, rule: Function | None = None
    ) -> dict[str, Any]:
        """A fresh copy by parameter name, with `**kwargs` spread out.

        With the values of `secrets_to_send`, it is what the tool gets. Otherwise it is as recorded.
        """
        reveal = None if secrets is None else secrets.__getitem__
        if self.arguments.ref != self.own.ref:
            stored = StoredArguments(self.arguments.data)
        else:
            stored = self.own.sent if reveal else self.own.recorded
        values = stored.read(self.tool, reveal, rule)
        if self.edit is not None:
            values |= read_arguments(self.edit.changes, self.tool)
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
        return rule_call(rule, self.values(secrets, rule), context)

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


def secret_names(tool: Tool, data: bytes, unrecorded: Mapping[str, Any]) -> tuple[str, ...]:
    names = [value.name for value in unrecorded.values() if type(value) is Secret]
    if holds(data, b'$secret"'):
        read_arguments(data, tool, lambda name: names.append(name) or "")  # type: ignore[func-returns-value]
    return tuple(names)


def _takes(rule: Function, name: str) -> bool:
    return rule.takes_rest or any(parameter.name == name for parameter in rule.parameters)


def _contexts(function: Function, context: object) -> dict[str, object]:
    return {p.name: context for p in function.parameters if p.role is Role.CONTEXT}


def rule_call(rule: Function, values: dict[str, Any], context: object) -> Callable[[], Any]:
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
