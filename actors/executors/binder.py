"""Fitting a call to its tool's signature, with all that depends on the tool worked out once."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import GenericAlias
from typing import Any, NamedTuple

from affidavit.contracts.plans.program import Role, Tool
from affidavit.contracts.record.arguments import stored_annotations
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import Forms, encode
from affidavit.contracts.values.jsontext import Json

_KWARG_PREFIX = "**"
_P = inspect.Parameter


class Default(NamedTuple):
    """A default that is recorded as if it were given. It is encoded already."""

    tree: Json


class Binder:
    def __init__(self, tool: Tool) -> None:
        self._name = tool.spec.name
        self._call = tool.function.call
        self._signature = tool.signature
        self._unrecorded = tool.spec.unrecorded
        self._annotations = stored_annotations(tool)
        self._contexts = [p.name for p in tool.function.parameters if p.role is Role.CONTEXT]

        seen = tool.signature.parameters.values()
        self._defaults = [(p.name, p.default) for p in seen]
        self._positional = [p.name for p in seen if p.kind <= _P.POSITIONAL_OR_KEYWORD]
        self._keywords = {
            p.name for p in seen if p.kind in (_P.POSITIONAL_OR_KEYWORD, _P.KEYWORD_ONLY)
        }
        self._named = {*self._positional, *self._keywords}
        self._required = {p.name for p in seen if p.name in self._named and p.default is _P.empty}
        self._rest = next((p.name for p in seen if p.kind is _P.VAR_KEYWORD), None)
        self.receiver = next((p.name for p in list(seen)[:1] if p.name in ("self", "cls")), None)
        """The parameter that takes a method's object."""

        whole = inspect.signature(tool.function.call).parameters
        self._kinds = {name: p.kind for name, p in whole.items()}
        self._in_order = [name for name, p in whole.items() if p.kind <= _P.VAR_POSITIONAL]
        self._by_name = [name for name, p in whole.items() if p.kind is not _P.VAR_KEYWORD]

    def annotation(self, member: str) -> Any:
        if member in self._kinds:
            return self._annotations.get(member, Any)
        return self._annotations[_KWARG_PREFIX]

    def whole_annotation(self, member: str) -> Any:
        """As `annotation`, but for `*args` that of the tuple, and not of each item."""
        hint = self.annotation(member)
        is_spread = self._kinds.get(member) is _P.VAR_POSITIONAL
        return GenericAlias(tuple, (hint, ...)) if is_spread else hint

    def members(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments to record and the others, by name, with defaults and `**kwargs` spread out.

        Raises `TypeError`, as a plain function would, if they don't fit.
        """
        given = self._given(args, kwargs)
        recorded: dict[str, Any] = {}
        unrecorded: dict[str, Any] = {}
        for name, default in self._defaults:
            members = unrecorded if name in self._unrecorded else recorded
            if name not in given:
                if default is not _P.empty:
                    stored = None if members is unrecorded else self._stored(name, default)
                    (recorded if stored else unrecorded)[name] = stored or default
            elif name == self._rest:
                members.update(self._spread(given[name]))
            else:
                members[name] = given[name]
        return recorded, unrecorded

    def recorded_defaults(self) -> dict[str, Json]:
        named = (each for each in self._defaults if each[0] not in self._unrecorded)
        stored = ((n, self._stored(n, default)) for n, default in named if default is not _P.empty)
        return {name: default.tree for name, default in stored if default}

    def invocation(self, members: Mapping[str, Any], context: object) -> Callable[[], Any]:
        values = dict(members)
        for name in self._contexts:
            values[name] = context
        args = []
        for name in self._in_order:
            if name not in values:
                break
            if self._kinds[name] is _P.VAR_POSITIONAL:
                args += values.pop(name)
            else:
                args.append(values.pop(name))
        if not values:
            return partial(self._call, *args)
        kwargs = {name: values.pop(name) for name in self._by_name if name in values}
        if len(self._by_name) < len(self._kinds):
            kwargs |= {key.removeprefix(_KWARG_PREFIX): value for key, value in values.items()}
        return partial(self._call, *args, **kwargs)

    def _given(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """As `Signature.bind`, which is left the rare calls, and to say what is wrong with one."""
        given = dict(zip(self._positional, args, strict=False))
        is_usual = len(given) == len(args)
        for name, value in kwargs.items():
            if name in self._keywords and name not in given:
                given[name] = value
            elif self._rest and name not in self._named:
                given.setdefault(self._rest, {})[name] = value
            else:
                is_usual = False
        if is_usual and given.keys() >= self._required:
            return given
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None

    def _stored(self, name: str, default: object) -> Default | None:
        """A default that can't be stored, or is mutable, is not recorded."""
        if default is None or type(default) is bool:
            return Default(default)
        if isinstance(default, Hashable):
            with suppress(Refusal):
                return Default(encode(default, self.annotation(name), forms=Forms.BASIC))
        return None

    def _spread(self, rest: Mapping[str, Any]) -> dict[str, Any]:
        """`**kwargs` as members beside the named arguments, marking any that could pass for one."""
        marked = (_KWARG_PREFIX, "$")
        return {
            _KWARG_PREFIX + key if key in self._kinds or key.startswith(marked) else key: value
            for key, value in rest.items()
        }


@lru_cache(maxsize=1024)
def binder_of(tool: Tool) -> Binder:
    return Binder(tool)
