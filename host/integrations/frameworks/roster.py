"""The `af.tool` that stands for each of a framework's own tools. Undeclared, it is a write."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.contracts.calls import ToolError
from affidavit.contracts.plans.program import Role
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.vocabulary import Effect
from affidavit.declaring.functions import Declared
from affidavit.declaring.tools import granted, tool
from affidavit.integrations.frameworks.relay import SEND, Relay
from affidavit.integrations.own_tools import tool_of

INLINE = "inline"
"""In place of an effect: the function is the step's own code, and runs on every pass."""

Declarations: TypeAlias = Mapping[str, str | Mapping[str, Any]]
"""By a tool's name, its effect or the options that `af.tool` would be given."""

_RULES = ("approval", "reserve", "reconcile", "simulate")
_OPTIONS = (*_RULES, "effect", "cost", "raises", "idempotent", "timeout", "retry")
# By name, because each HTTP library has classes of its own, and few of them are installed.
_NO_ANSWER = frozenset(
    (
        "TimeoutError",
        "Timeout",
        "ConnectionError",
        "APIConnectionError",
        "TransportError",
        "MCPError",
    )
)


class NoAnswer(Exception):
    """A write asked for another try without knowing how its own had gone."""


@frozen
class Entry:
    relay: Relay
    arguments: dict[str, Any]

    @property
    def writes(self) -> bool:
        return is_write(self.relay)

    def check_declined(self, error: Exception) -> None:
        """Raise `NoAnswer` if a write's "try again" stands for a timeout or a lost connection."""
        for cause in _causes(error) if self.writes else ():
            if isinstance(cause, (ToolError, *tool_of(self.relay).raises)):
                return
            if _NO_ANSWER.intersection(cls.__name__ for cls in type(cause).__mro__):
                raise NoAnswer(f"{error} ({type(cause).__name__})") from error


class Roster:
    def __init__(self, prefix: str, declarations: Declarations | None) -> None:
        if not isinstance(declarations, Mapping | None):
            raise Refusal(
                "option.invalid",
                f"tools={declarations!r:.80} is not valid. Map tools' names to their effects, as "
                'in {"search": "read"}.',
            )
        self._inline = {name for name, given in (declarations or {}).items() if given == INLINE}
        self._relays = {
            name: _relay(name, _options(name, given))
            for name, given in (declarations or {}).items()
            if name not in self._inline
        }
        self._declared = frozenset(self._relays)
        self._own: dict[Any, None] = {}
        self._unlisted = _relay(f"{prefix}.tool", {})

    @property
    def tools(self) -> tuple[Callable[..., Any], ...]:
        return (*self._own, *self._relays.values(), self._unlisted)

    def is_inline(self, name: str) -> bool:
        return name in self._inline

    def is_declared(self, name: str) -> bool:
        return name in self._declared

    def enlist(self, name: str, function: object) -> bool:
        """Make a tool known before its step is declared. True if it is an `af.tool` already."""
        if granted(function) is None:
            if name not in self._relays and name not in self._inline:
                self._relays[name] = _relay(name, {})
            return False
        if name in self._declared:
            raise Refusal(
                "option.invalid",
                f"{name!r} is an af.tool, so tools= can't declare it. Give the options to af.tool.",
            )
        self._own[function] = None
        return True

    def check_names(self, known: Collection[str]) -> None:
        """A misspelt name would leave the real tool without its approval."""
        for name in sorted(self._declared.difference(known)):
            raise Refusal(
                "option.invalid",
                f"tools= declares {name!r}, but there is no tool of that name."
                + suggestion(name, known),
            )

    def entry(self, name: str, arguments: dict[str, Any]) -> Entry:
        if name in self._relays:
            return Entry(self._relays[name], arguments)
        return Entry(self._unlisted, {"name": name, "arguments": arguments})


def is_write(function: object) -> bool:
    found = granted(function)
    return found is not None and found.tool.spec.effect is Effect.WRITE


def _causes(error: BaseException) -> Iterator[BaseException]:
    seen = {id(error)}
    # `raise ... from None` hides the context from tracebacks, but keeps it.
    while (cause := error.__cause__ or error.__context__) is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield (error := cause)


def _options(name: str, given: str | Mapping[str, Any]) -> Mapping[str, Any]:
    options = given if isinstance(given, Mapping) else {"effect": given}
    for key in options:
        if key not in _OPTIONS:
            raise Refusal(
                "option.invalid",
                f"Tool {name!r} can't have the option {key!r:.80} in tools=. Give some of "
                f"{', '.join(_OPTIONS)}, or make it an af.tool." + suggestion(str(key), _OPTIONS),
            )
    return options


def _relay(name: str, options: Mapping[str, Any]) -> Relay:
    # This function's text is part of each plan's identity, so it does nothing but delegate.
    def relay(send: Callable[[], Any], /, **arguments: Any) -> Any:
        return send()

    make = inspect.Parameter
    relay.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [make(SEND, make.POSITIONAL_ONLY), *_asked(options), make("_rest", make.VAR_KEYWORD)]
    )
    return tool(**{"effect": Effect.WRITE, **options}, name=name, unrecorded=SEND)(relay)


def _asked(options: Mapping[str, Any]) -> list[inspect.Parameter]:
    """What the rules ask for, since `af.tool` gives a rule only parameters that the tool names."""
    asked = {}
    for rule in (Declared(options[key]) for key in _RULES if callable(options.get(key))):
        written = rule.signature().parameters
        for parameter in rule.function().parameters:
            if parameter.role is not Role.CONTEXT:
                asked[parameter.name] = inspect.Parameter(
                    parameter.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=written[parameter.name].default,
                )
    return list(asked.values())
