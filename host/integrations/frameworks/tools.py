"""The `af.tool` that wraps each of a framework's own tools, and running a request only once."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from attrs import define, field

from affidavit.actors.executors.step_api import Step, refused
from affidavit.contracts.calls import Denied
from affidavit.contracts.plans.program import Role
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.values.codec import AnyLoaded
from affidavit.contracts.vocabulary import Effect
from affidavit.flows.functions import Declared
from affidavit.flows.sources import PINNED_SOURCE
from affidavit.flows.tools import granted, one_or_several, tool
from affidavit.integrations.frameworks.calls import WrappedCall, as_json
from affidavit.integrations.frameworks.edits import ArgumentEditor, notice
from affidavit.integrations.frameworks.needs import Needs, parameters_of
from affidavit.integrations.own_tools import tool_of

INLINE = "inline"
"""In place of an effect: the function is the step's own code, and runs on every pass."""

Declarations: TypeAlias = Mapping[str, str | Mapping[str, Any]]
"""By a tool's name, its effect or the options that `af.tool` would be given."""

_RULES = ("approval", "reserve", "identity", "reconcile", "simulate", "once_per")
_OPTIONS = (
    *(*_RULES, "effect", "name", "cost", "raises", "idempotent", "repeatable", "unrecorded"),
    *("timeout", "retry", "approval_timeout", "undo"),
)
SEND = "_affidavit_send"
"""The unrecorded parameter that takes the closure."""
_WRAPPER_SOURCE = "40d010d0f8c3da05dd60d5dec7f90313dbfdcd56d4c711d1fe9099d348f4de0f"
"""Stands for the wrapper's source in users' plans, and so can't change."""


class ToolTable:
    """By name, how each of a framework's tools runs: as its own `af.tool`, inline, or wrapped.

    A wrapped tool that isn't declared is a write. One that is first met during a run goes through
    the tool `<prefix>.tool`.
    """

    def __init__(self, prefix: str, declarations: Declarations | None) -> None:
        if not isinstance(declarations, Mapping | None):
            raise Refusal(
                "option.invalid",
                f"tools={declarations!r:.80} is not valid. Map tools' names to their effects, as "
                'in {"search": "read"}.',
            )
        self.inline = {name for name, given in (declarations or {}).items() if given == INLINE}
        self._wrappers = {
            name: _wrapper_tool(name, _options(name, given))
            for name, given in (declarations or {}).items()
            if name not in self.inline
        }
        self._declared = frozenset(self._wrappers)
        self._needs = {
            name: Needs(name, _rules(given), granted(given.get("undo")))
            for name, given in (declarations or {}).items()
            if isinstance(given, Mapping)
        }
        self._own: dict[Any, None] = {}
        self._unlisted = _wrapper_tool(f"{prefix}.tool", {})

    @property
    def tools(self) -> tuple[Callable[..., Any], ...]:
        return (*self._own, *self._wrappers.values(), self._unlisted)

    def is_inline(self, name: str) -> bool:
        return name in self.inline

    def is_declared(self, name: str) -> bool:
        return name in self._declared

    def writes(self, name: str) -> bool:
        return is_write(self._wrappers.get(name, self._unlisted))

    def register(self, name: str, function: object) -> bool:
        """Make a tool known before its step is declared. True if it is an `af.tool` already."""
        if granted(function) is None:
            if name not in self._wrappers and name not in self.inline:
                self._wrappers[name] = _wrapper_tool(name, {})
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

    def check_parameters(self, name: str, function: object) -> None:
        """For a tool whose recorded arguments are among the parameters of `function`."""
        names = parameters_of(function) if name in self._needs else None
        if names is not None and (problem := self._needs[name].unmet(names)):
            raise Refusal("tool.invalid", problem)

    def call_of(
        self, name: str, arguments: dict[str, Any], editor: ArgumentEditor | None = None
    ) -> WrappedCall:
        """`arguments` are as the framework has validated them."""
        if name not in self._wrappers:
            return WrappedCall(self._unlisted, {"name": name, "arguments": as_json(arguments)})
        # Some tools are first met here, and a model may leave an optional argument out.
        if name in self._needs and (problem := self._needs[name].unmet(arguments)):
            raise refused(name, "tool.invalid", f"{problem} The tool was not run.")
        hidden = tool_of(wrapper := self._wrappers[name]).spec.unrecorded
        return WrappedCall(
            wrapper,
            {k: v if k in hidden else as_json(v) for k, v in arguments.items()},
            editor or ArgumentEditor(),
        )


def is_write(function: object) -> bool:
    found = granted(function)
    return found is not None and found.tool.spec.effect is Effect.WRITE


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


def _wrapper_tool(name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    def wrapper(send: Callable[[dict[str, Any]], Any], /, **arguments: Any) -> Any:
        return send(arguments)

    make = inspect.Parameter
    named = [make(SEND, make.POSITIONAL_ONLY), *_asked(options), make("_rest", make.VAR_KEYWORD)]
    signature = inspect.Signature(named, return_annotation=AnyLoaded)
    vars(wrapper).update({"__signature__": signature, PINNED_SOURCE: _WRAPPER_SOURCE})
    unrecorded = (SEND, *one_or_several(options.get("unrecorded", ())))
    given = {"effect": Effect.WRITE, "name": name, **options, "unrecorded": unrecorded}
    return tool(**given)(wrapper)


def _rules(options: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    return {key: options[key] for key in _RULES if callable(options.get(key))}


def _asked(options: Mapping[str, Any]) -> list[inspect.Parameter]:
    """The parameters that the rules take. `af.tool` gives a rule only those that its tool names."""
    asked = {
        name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in one_or_several(options.get("unrecorded", ()))
    }
    for rule in map(Declared, _rules(options).values()):
        written = rule.signature().parameters
        for parameter in rule.function().parameters:
            if parameter.role is not Role.CONTEXT:
                asked[parameter.name] = inspect.Parameter(
                    parameter.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=written[parameter.name].default,
                )
    return list(asked.values())


@define
class ToolRequest:
    """One request of the model's for a tool, over all the tries that middleware makes of it."""

    arguments: Any
    wrote: bool = False
    is_answered: bool = False
    result: Any = None
    error: Exception | None = None
    notes: list[str] = field(factory=list)
    """What the model is to be told of the calls that were edited, or given a reused result."""


class _Requests(dict[Hashable, ToolRequest]):
    pass


@contextmanager
def once_per_request(
    key: Hashable, name: str, arguments: Any, *, is_write: bool, context: object = None
) -> Iterator[ToolRequest]:
    """Keep middleware that retries a tool from sending its write again.

    Inside the block, run the tool and set the request's `result`, unless it `is_answered`. `key`
    tells this request from all others of the step, though a model may use an id twice. With
    `is_write` the tool is itself one write, so an error from it means that nothing happened.
    `context` is the user's object that the tool is given, such as the customer whom it serves.
    """
    step = Step.required(f"Tool {name!r}")
    requests = step.local(_Requests)
    request = requests.get(key) or ToolRequest(arguments)
    if request.error is not None:
        raise request.error
    if request.wrote and (request.arguments != arguments or not (request.is_answered or is_write)):
        raise refused(
            name,
            "call.repeated",
            f"Tool {name!r} was run again for one request of the model's, after it had begun a "
            "write. Retry a write with the tool's own retry=.",
        )

    def before_write(_: str) -> None:
        request.wrote, requests[key] = True, request

    def on_edit(tool: str, changes: dict[str, Any]) -> None:
        request.notes.append(notice(tool, changes))

    def on_reuse(tool: str) -> None:
        # Recorded model calls quote these words, so they can't change.
        request.notes.append(
            f"This is the result of an earlier call to {tool}. It was not done a second time."
        )

    try:
        with (
            step.watching_writes(before_write),
            Step.required(name).on_behalf_of(context),
            Step.required(name).watching_edits(on_edit),
            Step.required(name).watching_reuse(on_reuse),
        ):
            yield request
    except Exception as error:
        if is_write and not isinstance(error, Denied):  # A person is not asked twice.
            requests.pop(key, None)
        else:
            request.error = error
        raise
    request.is_answered = True
