"""Checking the mode that a host asks for, with a dry run's simulators or an unsafe run's drops."""

import copy
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from attrs import frozen

from affidavit.actors.mail.channels import Snapshot
from affidavit.actors.mail.messages import Simulators
from affidavit.contracts.plans.manifest import chosen, strings
from affidavit.contracts.plans.program import Program
from affidavit.contracts.plans.undoing import with_undos
from affidavit.contracts.record.calls import ASK, RECEIVE
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import digest
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.vocabulary import Guarantee, Mode
from affidavit.flows.tools import granted

_RUNNABLE = (Mode.LIVE, Mode.DRY_RUN, Mode.UNSAFE)


@frozen
class ModeOptions:
    mode: Mode = Mode.LIVE
    simulators: Simulators = MappingProxyType({})
    reason: str | None = None
    drops: tuple[Guarantee, ...] = ()

    def simulator_digests(self) -> tuple[tuple[str, str], ...]:
        """By tool, a digest of each simulated result. A function's is empty."""
        return tuple(sorted((name, _digest(given)) for name, given in self.simulators.items()))


_LIVE = ModeOptions()


def _digest(simulator: object) -> str:
    if not isinstance(simulator, Snapshot):
        return ""
    result = simulator.copy()
    try:
        return digest(encode(result, own_type(result)))[:8]
    except Refusal:
        return ""


def checked_mode(
    program: Program,
    mode: str,
    simulators: Mapping[Any, Any] | None,
    reason: str | None,
    drops: Iterable[str],
) -> ModeOptions:
    if (mode, simulators, reason, drops) == (Mode.LIVE, None, None, ()):
        return _LIVE
    if mode not in _RUNNABLE:
        method = {Mode.JUDGMENT: "rejudge"}.get(mode, mode)  # type: ignore[call-overload]
        instead = (
            f"Use runtime.{method}()." if mode in tuple(Mode) else f"Use {', '.join(_RUNNABLE)}."
        )
        raise Refusal("mode.unknown", f"A run can't be started in mode {mode!r}. {instead}")
    dropped = sorted(
        {chosen("a guarantee to drop", name, Guarantee) for name in strings("drops", drops)}
    )
    if mode == Mode.UNSAFE and not (dropped and isinstance(reason, str) and reason.strip()):
        raise Refusal(
            "mode.unsafe",
            f"An unsafe run needs a reason, and the guarantees to drop: {', '.join(Guarantee)}.",
        )
    if (mode != Mode.UNSAFE and (dropped or reason)) or (
        mode != Mode.DRY_RUN and simulators is not None
    ):
        raise Refusal(
            "option.invalid",
            f"The mode is {mode}, so nothing was run. Simulators go with mode 'dry-run', and a "
            "reason and drops with mode 'unsafe'.",
        )
    named = _by_name(program, {} if simulators is None else simulators)
    return ModeOptions(Mode(mode), MappingProxyType(named), reason, tuple(dropped))


def _by_name(program: Program, simulators: object) -> dict[str, Any]:
    if not isinstance(simulators, Mapping):
        wanted = "Give a dict of results or functions, by tool or its name."
        raise Refusal("option.invalid", f"simulators={simulators!r:.80} is not valid. {wanted}")
    named = {_tool_name(program, key): value for key, value in simulators.items()}
    for name, simulator in named.items():
        if granted(simulator):
            raise Refusal(
                "option.invalid",
                f"The simulator of {name!r} is a tool, and a dry run executes none. "
                "Give a result, or a plain function.",
            )
    return {name: _snapshot(name, simulator) for name, simulator in named.items()}


def _snapshot(name: str, simulator: object) -> object:
    """A copy, so that the host can't change a simulated result once the run has begun."""
    try:
        return simulator if callable(simulator) else Snapshot(simulator, copy.deepcopy)
    except (TypeError, copy.Error) as error:
        message = f"The simulator of {name!r} is no function, and no value to store: {error}."
        raise Refusal("option.invalid", message) from None


def _tool_name(program: Program, given: object) -> str:
    tool = granted(given)
    name = tool.tool.spec.name if tool else str(given)
    known = {
        ASK,
        RECEIVE,
        *(name for tools in program.tools.values() for name in with_undos(tools)),
    }
    if name not in known:
        raise Refusal(
            "tool.unknown", f"The flow has no tool {name!r} to simulate.{suggestion(name, known)}"
        )
    return name
