"""Checking a tool's `undo=` when it is declared, and again when a step is given the tool."""

from collections.abc import Iterator, Sequence

from affidavit.contracts.plans.program import GrantedTool, Tool
from affidavit.contracts.plans.undoing import RESULT, takes_object, undo_of
from affidavit.contracts.refusals import Problem, Refusal, suggestion
from affidavit.contracts.vocabulary import Effect


def check_undo(write: Tool, undo: GrantedTool) -> None:
    """Found out when a run fails, any of these would leave its write in place."""
    if problem := next(_problems(write, undo), None):
        place = f"The undo {undo.tool.spec.name!r} of tool {write.spec.name!r}"
        raise Refusal("tool.invalid", f"{place} {problem}")


def _problems(write: Tool, granted: GrantedTool) -> Iterator[str]:
    undo, offered = granted.tool, write.signature.parameters
    if write.spec.effect is not Effect.WRITE:
        yield f'has nothing to undo in a {write.spec.effect}. Remove it, or declare effect="write".'
    if undo.spec.effect is not Effect.WRITE:
        yield f'is declared as a {undo.spec.effect}. Declare it with effect="write".'
    if undo.spec.name == write.spec.name:
        yield "has that tool's name. Give it one of its own."
    if undo.once_per is not None:
        yield (
            "has once_per, so a second write with that key would count as undone with nothing "
            "sent. Use a tool without it: an undo is already sent only once for each write."
        )
    is_method = takes_object(granted)
    if is_method and not (granted.receiver or takes_object(GrantedTool(write))):
        yield "is a method, and the tool isn't. Give it with its object, as in undo=desk.release."
    names = dict.fromkeys((*offered, *write.preset, RESULT))
    known = [name for name in names if name not in write.spec.unrecorded]
    is_open = write.function.takes_rest
    for parameter in list(undo.signature.parameters.values())[is_method:]:
        name = parameter.name
        if name in undo.preset or parameter.kind is parameter.VAR_KEYWORD:
            continue
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            yield f"gets its arguments by name, so it can't take {name!r} by position only."
        elif name in write.spec.unrecorded:
            yield (
                f"takes {name!r}, which is unrecorded. An undo gets only what is on record, since "
                "it may run in another process. Bind it with functools.partial, or use af.Secret."
            )
        elif name == RESULT and name in offered:
            yield f"takes {RESULT!r}, which is also a parameter of the tool. Rename that one."
        elif parameter.default is parameter.empty and not (name in known or is_open):
            can_have = f"it can have only ({', '.join(known)})"
            yield f"asks for {name!r}, but {can_have}.{suggestion(name, known)}"


def undo_problems(step: str, tools: Sequence[GrantedTool]) -> Iterator[Problem]:
    named = {each.tool.spec.name: each.tool for each in tools}
    for write in tools:
        if (undo := undo_of(write)) is None:
            continue
        name = undo.tool.spec.name
        if named.setdefault(name, undo.tool) is not undo.tool:
            yield Problem(
                "tool.duplicate",
                f"Step {step!r} has two tools named {name!r}, one of them as an undo. Give each "
                "its own name.",
            )
        elif takes_object(undo) and not undo.receiver:
            yield Problem(
                "tool.invalid",
                f"The undo {name!r} is a method, so step {step!r} must list its tool with the "
                f"object, as in tools=[desk.{write.tool.spec.name}].",
            )
