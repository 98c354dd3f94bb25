"""What a new plan means for a flow under way: its budgets, its checks and its finished steps."""

from collections.abc import Iterator

from attrs import evolve

from affidavit.contracts.budgets import DIMENSIONS, Budget
from affidavit.contracts.names import JUDGE_SEGMENT, join, last_segment, lineage, parent
from affidavit.contracts.plans.manifest import Manifest, StepSpec
from affidavit.contracts.plans.plan import by_key
from affidavit.contracts.record.calls import APPEND, MARKS, may_have_written
from affidavit.contracts.record.events import Call
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.ledger import limits_of
from affidavit.contracts.record.undos import is_undoing
from affidavit.contracts.verdicts.arbitration import QUORUM
from affidavit.contracts.vocabulary import Effect, Guarantee, Result, Status, StepKind


class PlanChange:
    """The flow at `path` of a run, between the manifest that it has and a new one."""

    def __init__(self, fold: Fold, path: str, old: Manifest, new: Manifest) -> None:
        self._fold, self._path, self._old, self._new = fold, path, old, new
        self._was: dict[str, StepSpec] = by_key(old.tool_users)
        self._now: dict[str, StepSpec] = by_key(new.tool_users)

    def problems(self) -> Iterator[str]:
        """What rules the upgrade out, whatever the open steps would do."""
        for name, call in self._writes():
            wrote = f"Step {name!r} wrote with {call.tool} ({call.id[:8]})"
            if name not in self._now:
                yield f"{wrote}, and is gone"
            elif (effect := _effect(self._now[name], call.tool)) not in (None, Effect.WRITE):
                yield f"{wrote}, which is now declared as a {effect}"
            elif effect is None and (others := self._may_repeat(name, call)):
                yield f"{wrote}, and step {others[0]!r} now has that tool, so could write again"
        yield from self._lost_undos()
        for name, spec in self._now.items():
            was = self._was.get(name, spec).kind
            if was not in (spec.kind, StepKind.STEP) and self._is_finished(name):
                yield f"Step {name!r} has finished as a {was} step, and is now of another kind"
        for path, budget in self.budgets():
            spent = self._fold.accounts[path].statement(self._fold.active_us)
            had = self._fold.accounts[path].limits
            for dimension, limit in limits_of(budget).items():
                if limit != had.get(dimension) and spent.get(dimension, 0) > limit:
                    owner = "the flow" if path == self._path else f"step {last_segment(path)!r}"
                    yield f"More has been spent than the new {dimension} budget of {owner} allows"

    def _lost_undos(self) -> Iterator[str]:
        undos = None if self._path else self._fold.undos
        for call in (state.call for state in undos.standing_under(self._path)) if undos else ():
            spec = self._now.get(call.step.partition("/")[0])
            if spec and not any(tool.name == call.tool and tool.undo for tool in spec.tools):
                yield (
                    f"The write with {call.tool} ({call.id[:8]}) may yet have to be undone, and "
                    f"step {spec.id!r} no longer has that tool with an undo"
                )

    def problems_once_ended(self) -> Iterator[str]:
        """A child flow that has ended isn't judged again, so it can't be given a new gate."""
        fold, had = self._fold, by_key(self._old.checks)
        if (
            fold.flows[self._path].status is Status.REJECTED
            or Guarantee.CHECKS in fold.started.drops
        ):
            return
        for check in self._new.checks:
            if check.blocking and had.get(check.name) != check:
                yield (
                    f"Child flow {self._new.name!r} has ended, so its new or changed check "
                    f"{check.name!r} can't be run"
                )

    def budgets(self) -> Iterator[tuple[str, Budget | None]]:
        """Those that change, by path. A finished step's stands."""
        if Guarantee.BUDGETS in self._fold.started.drops:
            return
        owners = [(self._path, self._old.budget, self._new.budget)]
        rejudged = {JUDGE_SEGMENT + name for name in self.rechecks()}
        for name, spec in self._now.items():
            if not self._is_finished(name) or name in rejudged:
                was = self._was.get(name)
                owners.append((join(self._path, name), was.budget if was else None, spec.budget))
        for path, old, new in owners:
            if old != new and (account := self._fold.accounts.get(path)):
                yield path, _keeping_raises(account.budget, old, new)

    def rechecks(self) -> tuple[str, ...]:
        """The rules whose findings, and what was decided on them, are void.

        They are those that are new, changed or gone, and those that passed and cost nothing to run
        again, since no plan shows a change in a check's constants or helpers.
        """
        old, new = by_key(self._old.checks), by_key(self._new.checks)
        rewired = self._was.keys() ^ self._now.keys()  # Such a name may have been an input's.
        names = [
            name
            for name, spec in (old | new).items()
            if old.get(name) != new.get(name) or any(port.name in rewired for port in spec.takes)
        ]
        if names or self._old.policy != self._new.policy:
            names.append(QUORUM)
        free = (name for name, spec in new.items() if spec.deterministic and not spec.tools)
        return tuple(dict.fromkeys((*names, *filter(self._has_passed, free))))

    def _has_passed(self, rule: str) -> bool:
        found = self._fold.findings_about(self._path, rule)
        return {each.result for each in found if each.engine == "check"} == {Result.PASSED}

    def moved(self) -> Iterator[tuple[str, str]]:
        """Each write of a finished step, with each other step to which it may have moved."""
        for name, call in self._writes():
            for other in self._may_repeat(name, call):
                yield join(self._path, other), call.id

    def gained(self) -> Iterator[tuple[str, str]]:
        """Those of `moved` whose step could not have made such a write before."""
        for name, call in self._writes():
            for other in self._may_repeat(name, call):
                if call.tool != APPEND and not self._had_tool(other, call):
                    yield join(self._path, other), call.id

    def _may_repeat(self, name: str, call: Call) -> list[str]:
        """An open step must ask for its writes again, so only a finished step's can move."""
        if not self._is_finished(name):
            return []
        is_changed, found = self._was.get(name) != self._now.get(name), []
        for other, spec in self._now.items():
            if self._is_finished(other) or _effect(spec, call.tool) is None:
                continue
            have_both_changed = is_changed and self._was.get(other) != spec
            is_suspect = have_both_changed or not self._had_tool(other, call)
            if is_suspect and not self._has(other, call):
                found.append(other)
        return found

    def _had_tool(self, name: str, call: Call) -> bool:
        return name in self._was and _effect(self._was[name], call.tool) is not None

    def _has(self, name: str, call: Call) -> bool:
        """Whether that step made such a call too, and under the old plan."""
        path = join(self._path, name)
        states = self._fold.calls_under(path) if path in self._fold.steps else ()
        return any((s.call.tool, s.call.digest) == (call.tool, call.digest) for s in states)

    def _writes(self) -> Iterator[tuple[str, Call]]:
        """Each with the id of the flow's own step that it was made in or under."""
        for state in filter(may_have_written, self._fold.calls_under(self._path)):
            if is_undoing(state.call.step) or state.call.tool in MARKS:
                continue
            steps = (p for p in lineage(state.call.step) if p and parent(p) == self._path)
            yield last_segment(next(steps)), state.call

    def _is_finished(self, name: str) -> bool:
        state = self._fold.steps.get(join(self._path, name))
        return state is not None and state.finished is not None


def _effect(spec: StepSpec, tool: str) -> Effect | None:
    undeclared = Effect.WRITE if tool == APPEND else None  # Any step may append.
    return next((each.effect for each in spec.tools if each.name == tool), undeclared)


def _keeping_raises(now: Budget | None, old: Budget | None, new: Budget | None) -> Budget | None:
    """A limit that a person has raised is not lowered again."""
    if now is None or new is None:
        return new
    raised = {
        name: max(limit, getattr(new, name))
        for name in DIMENSIONS
        if (limit := getattr(now, name)) not in (None, getattr(old, name, None))
        and getattr(new, name) is not None
    }
    return evolve(new, **raised)
