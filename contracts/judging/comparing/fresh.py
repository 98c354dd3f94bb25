"""Which tools a replay executes."""

from collections.abc import Iterable

from affidavit.contracts.plans.program import Program
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.vocabulary import Effect


def fresh_tools(wanted: Iterable[str], program: Program, wrote: Iterable[str]) -> tuple[str, ...]:
    """`wanted` holds tools' names and effects. `wrote` names the recorded plan's write tools.

    A tool that was a write when the run was recorded stays one, however it is declared now.
    """
    listed = (granted.tool for tools in program.tools.values() for granted in tools.values())
    specs = {tool.spec for tool in listed if tool.in_plan}
    writes = {*wrote, *(spec.name for spec in specs if spec.effect is Effect.WRITE)}
    known = {spec.name for spec in specs}
    chosen = set()
    for name in wanted:
        if name in (Effect.READ, Effect.MODEL) and name not in known:
            chosen |= {spec.name for spec in specs if spec.effect == name} - writes
        elif name in writes or (name == Effect.WRITE and name not in known):
            raise Refusal(
                "replay.write",
                f"{str(name)!r} can't be fresh, because a replay never performs a write. "
                "Name read or model tools, or the effects 'read' and 'model'.",
            )
        elif name in known:
            chosen.add(str(name))
        else:
            raise Refusal(
                "tool.unknown",
                f"{name!r:.80} can't be fresh: flow {program.plan.manifest.name!r} has no such "
                f"tool.{suggestion(name, [*known, Effect.READ.value, Effect.MODEL.value])}",
            )
    return tuple(sorted(chosen))
