"""How far a sample's arguments may be from its run's, and still be the same call."""

from collections.abc import Collection, Iterable, Iterator

from attrs import frozen

from affidavit.contracts.plans.manifest import Manifest
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.values.difference import ABSENT, Change, changes
from affidavit.contracts.values.jsontext import Json
from affidavit.contracts.values.locations import Trail, covers, parsed

_TOOL = "tool:"


@frozen
class Leeway:
    may_differ: tuple[str, ...]
    is_observed: bool
    """The run's arguments are as a model wrote them, without defaults or with nulls."""

    def differences(self, tool: str, then: Json, now: Json) -> Iterator[Change]:
        return (change for change in changes(then, now) if not self._tolerates(tool, change))

    def allows(self, tool: str, then: Json, now: Json, defaulted: Collection[Trail]) -> bool:
        """`defaulted` has the places at which `now` holds its defaults."""
        found = self.differences(tool, then, now)
        return all(self.may_be_a_default(each) and each.trail in defaulted for each in found)

    def covers_self(self, tool: str) -> bool:
        """Whether the state of a method's object may differ."""
        return self._covers(tool, ("self",))

    def may_be_a_default(self, change: Change) -> bool:
        return self.is_observed and change.before is ABSENT

    def _tolerates(self, tool: str, change: Change) -> bool:
        sides = change.before, change.after
        if {*map(type, sides)} == {int, float} and change.before == change.after:
            return True
        if self.is_observed and all(side is None or side is ABSENT for side in sides):
            return True
        return self._covers(tool, change.trail)

    def _covers(self, tool: str, trail: Trail) -> bool:
        place = _TOOL + tool, "arguments", *trail
        return any(covers(parsed(path), place) for path in self.may_differ)


def check_paths(paths: Iterable[str], manifest: Manifest) -> None:
    """Refuse a path that can cover nothing, before money is spent on finding that out."""
    tools = {tool.name for step in manifest.tool_users for tool in step.tools}
    for path in paths:
        pattern = parsed(path)
        if not path.startswith(_TOOL):
            steps = (step.id for step in manifest.steps)
            if path.startswith("artifact:") or any(covers(pattern[:1], (s,)) for s in steps):
                continue  # Outputs and artifacts are never compared.
            raise _misplaced(path, next((t for t in tools if path.startswith(t)), "TOOL"))
        starts = [pattern[:size] for size in range(1, len(pattern) + 1)]
        named = sorted(t for t in tools if any(covers(s, (_TOOL + t,)) for s in starts))
        if not named:
            name = path.removeprefix(_TOOL).partition(".")[0]
            raise Refusal(
                "tool.unknown",
                f"may_differ has {path!r:.80}, but flow {manifest.name!r} has no such tool."
                f"{suggestion(name, tools)}",
            )
        for tool in named:
            rest = pattern[tool.count(".") + 1 :][:1]
            if covers(rest, ("arguments",)) or covers(rest, ("result",)):
                break
        else:
            raise _misplaced(path, named[0])


def _misplaced(path: str, tool: str) -> Refusal:
    return Refusal(
        "option.invalid",
        f"may_differ has {path!r:.80}, which is no place in a call. Write it as "
        f"'{_TOOL}{tool}.arguments.NAME'.",
    )
