"""The verifier: runs checks and guards, and arbitrates once a flow has nothing in flight."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

from attrs import evolve

from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.offload import are_large, offload
from affidavit.actors.redaction import RedactorFeed, redaction_warnings
from affidavit.actors.settings import Settings
from affidavit.actors.store_access import StoreAccess
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.checks import (
    CallHistory,
    Verdicts,
    among,
    proposed_call,
    read_verdict,
    seen_calls,
)
from affidavit.actors.usercode.containment import Containment, Error, Outcome, Value, wrong_loop
from affidavit.actors.verifier.kinds import contract_verdicts, contradiction_verdicts
from affidavit.actors.verifier.replays import judge_replay
from affidavit.contracts.names import ROOT, RunKey, last_segment, parent
from affidavit.contracts.payloads import Ref, ref_of
from affidavit.contracts.plans.program import Function
from affidavit.contracts.plans.schedule import Duty
from affidavit.contracts.record.events import Found, Stop, Warned
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.verdicts.arbitration import arbitrate
from affidavit.contracts.verdicts.builtin_checks import BUILTIN, PAYLOAD_HASH
from affidavit.contracts.vocabulary import Result, Status

_UNAVAILABLE = "payload.unavailable"


class Outage(BaseException):
    """Evidence is out of reach for now, which must decide nothing.

    It is no `Exception`, since a check takes any of those for missing evidence.
    """

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.code = refusal.code


class EvidenceAccess(StoreAccess):
    """Raises `Outage` where the payload store is unavailable."""

    async def fetched(self, reply: Reply[Mapping[Ref, bytes]]) -> Mapping[Ref, bytes]:
        try:
            return reply.peek() or await reply.wait()
        except Refusal as refusal:
            if refusal.code == _UNAVAILABLE:
                raise Outage(refusal) from None
            raise

    async def stop_for(self, outage: Outage, key: RunKey, redactor: Redactor) -> Stop:
        detail = redactor.pack(detail_of(str(outage)))
        await self.offer(key, detail)
        return Stop(
            Status.INTERRUPTED, outage.code, "The run can't be verified yet", detail=detail.ref
        )


class Verifier:
    def __init__(self, inboxes: m.Inboxes, settings: Settings, feed: RedactorFeed) -> None:
        self._inboxes = inboxes
        self._store = EvidenceAccess(inboxes.planner)
        self._containment = Containment(settings.max_threads)
        self._feed = feed
        self._cancellers: dict[int, Canceller] = {}
        self._histories: WeakKeyDictionary[m.Token, dict[bool, CallHistory]] = WeakKeyDictionary()

    async def serve(self) -> None:
        async with loop.open_task_group() as tasks:
            async for batch in self._inboxes.verifier:
                for message in batch:
                    self._receive(message, tasks)

    def _receive(self, message: m.ToVerifier, tasks: loop.TaskGroup) -> None:
        match message:
            case m.RunCheck() | m.RunGuards():
                for scope in message.scopes if isinstance(message, m.RunGuards) else ():
                    history = self._history(scope)
                    history.update(scope.earlier.changed, scope.earlier.removed)
                    history.offer(scope.payloads)
                self._cancellers[message.check_id] = Canceller(message.deadline)
                message.context.copy().run(tasks.start_soon, self._verify, message)
            case m.CancelCheck():
                if canceller := self._cancellers.get(message.check_id):
                    canceller.cancel()
            case m.Arbitrate():
                tasks.start_soon(self._arbitrate, message)

    def _history(self, scope: m.GuardScope) -> CallHistory:
        histories = self._histories.setdefault(scope.earlier.token, {})
        recorded = scope.earlier.as_of is not None
        if recorded not in histories:
            histories[recorded] = CallHistory(scope.program.tools[scope.step])
        return histories[recorded]

    async def _verify(self, message: m.RunCheck | m.RunGuards) -> None:
        key, canceller = message.key, self._cancellers[message.check_id]
        try:
            if isinstance(message, m.RunCheck):
                answer: m.ToPlanner = await self._check(message, canceller)
            else:
                answer = await self._guard(message, canceller)
        except Outage as outage:
            stop = await self._store.stop_for(outage, key, self._feed.current())
            answer = m.CannotVerify(key, stop, check_id=message.check_id)
        del self._cancellers[message.check_id]
        await self._inboxes.planner.send(answer)

    async def _check(self, message: m.RunCheck, canceller: Canceller) -> m.CheckEnded:
        program, spec = message.program, message.work.spec

        async def values() -> dict[str, Any]:
            return await self._store.values(message.key, message.values, program.types)

        async def prepare() -> Callable[[], Any]:
            arguments = await values()
            for name, states in message.calls:
                arguments[name] = await seen_calls(
                    self._store, message.key, states, program.tools.get(name, {})
                )
            return partial(program.checks[spec.name].call, **arguments)

        targets = tuple(port.name for port in spec.takes)
        blank = Found(
            message.flow,
            spec.name,
            targets,
            Result.ERROR,
            spec.blocking,
            spec.deterministic,
            visibility=message.visibility,
        )
        match message.work.duty:
            case Duty.CHECK:
                outcome = await self._run_rule(program.checks[spec.name], prepare, canceller)
                verdicts = read_verdict(blank, outcome, among(message.calls))
            case Duty.CONTRACT:
                verdicts = await contract_verdicts(message, blank, values)
            case Duty.CONTRADICTION:
                verdicts = await contradiction_verdicts(blank, values)
            case Duty.GUARD:
                verdicts = await self._guard_observed(
                    message, evolve(blank, engine="guard"), canceller
                )
        return m.CheckEnded(
            message.key, message.check_id, *await self._with_reasons(message.key, verdicts)
        )

    async def _guard_observed(
        self, message: m.RunCheck, blank: Found, canceller: Canceller
    ) -> Verdicts:
        """Put each call of an observed step to a guard, up to the first that it refuses."""
        program, ((step, states),) = message.program, message.calls
        guard = program.guards[blank.rule]
        tools = next(spec.tools for spec in program.plan.manifest.guards if spec.name == blank.rule)

        granted = program.tools.get(step, {})
        history = CallHistory(granted)
        told = 0

        async def prepare(index: int) -> Callable[[], Any]:
            nonlocal told
            state, more, told = states[index], states[told:index], index
            history.update(more)
            await history.fetch(self._store, message.key)
            stored = await self._store.fetch(message.key, [state.call.arguments])
            call = await proposed_call(state.call, stored[state.call.arguments], granted)
            return partial(guard.call, call, history.calls())

        undecided: Verdicts = []
        for index, state in enumerate(states):
            if state.call.tool in tools:
                outcome = await self._run_rule(guard, partial(prepare, index), canceller)
                verdicts = read_verdict(evolve(blank, calls=(state.call.id,)), outcome, history.has)
                if not verdicts or verdicts[0][0].result is Result.FAILED:
                    return verdicts
                if verdicts[0][0].result is not Result.PASSED:
                    undecided = undecided or verdicts
        return undecided or [(evolve(blank, result=Result.PASSED), None)]

    async def _check_hashes(self, message: m.Arbitrate) -> tuple[Found, ...]:
        """Whether the store gives back each step's output as the trace names it."""
        flow = message.flow
        outputs = {
            last_segment(path): step.finished.output
            for path, step in message.record.steps.items()
            if step.finished and parent(path) == flow and step.started.gives_output
        }
        try:
            payloads = await self._store.fetched(message.outputs)
            intact = await offload(
                are_large(payloads.values()), partial(_are_intact, outputs.values(), payloads)
            )
        except Refusal:
            intact = False
        result = Result.PASSED if intact else Result.ERROR
        return (
            (Found(flow, PAYLOAD_HASH, tuple(outputs), result, engine=BUILTIN),) if outputs else ()
        )

    async def _guard(self, message: m.RunGuards, canceller: Canceller) -> m.GuardsEnded:
        """Run the guards of a proposed call, innermost flow first, until one objects."""

        async def prepare(scope: m.GuardScope, guard: Function) -> Callable[[], Any]:
            history, tools = self._history(scope), scope.program.tools[scope.step]
            await history.fetch(self._store, message.key)
            if isinstance(edited := message.edited, str):
                edited = (await self._store.fetch(message.key, [edited]))[edited]
            call = await proposed_call(message.call, message.arguments, tools, edited)
            return partial(guard.call, call, history.calls(as_of=scope.earlier.as_of))

        for scope in message.scopes:
            for name in scope.guards:
                guard = scope.program.guards[name]
                outcome = await self._run_rule(guard, partial(prepare, scope, guard), canceller)
                if isinstance(outcome, Value) and outcome.value is True:
                    continue
                blank = Found(
                    scope.flow,
                    name,
                    (scope.step,),
                    Result.ERROR,
                    False,
                    engine="guard",
                    visibility=message.visibility,
                    calls=(message.call.id,),
                )
                verdicts = read_verdict(blank, outcome, self._history(scope).has)
                if not verdicts:
                    return m.GuardsEnded(message.key, message.check_id, None, out_of_time=True)
                if verdicts[0][0].result is not Result.PASSED:
                    (finding,), warnings = await self._with_reasons(message.key, verdicts)
                    return m.GuardsEnded(message.key, message.check_id, finding, warnings=warnings)
        return m.GuardsEnded(message.key, message.check_id, None)

    async def _run_rule(
        self,
        rule: Function,
        prepare: Callable[[], Awaitable[Callable[[], Any]]],
        canceller: Canceller,
    ) -> Outcome:
        try:
            work = await prepare()
        except Refusal as missing_evidence:
            return Error(missing_evidence)
        outcome = await self._containment.run(work, canceller, is_async=rule.is_async)
        if rule.is_async and isinstance(outcome, Error) and (mismatch := wrong_loop(outcome.error)):
            raise Outage(mismatch)
        return outcome

    async def _with_reasons(
        self, key: RunKey, verdicts: Verdicts
    ) -> tuple[tuple[Found, ...], tuple[Warned, ...]]:
        """The findings, with each one's reason redacted and stored."""
        findings, warnings = [], list[Warned]()
        for finding, reason in verdicts:
            if reason is not None:
                payload = self._feed.current().pack(reason)
                await self._store.offer(key, payload)
                warnings += redaction_warnings(f"a finding of {finding.rule!r}", [payload])
                finding = evolve(finding, reason=payload.ref)
            findings.append(finding)
        return tuple(findings), tuple(warnings)

    async def _arbitrate(self, message: m.Arbitrate) -> None:
        try:
            answer: m.ToPlanner = await self._decide(message)
        except Outage as outage:
            key = message.record.key
            stop = await self._store.stop_for(outage, key, self._feed.current())
            answer = m.CannotVerify(key, stop, flow=message.flow)
        await self._inboxes.planner.send(answer)

    async def _decide(self, message: m.Arbitrate) -> m.Decided:
        record, source = message.record, message.source
        hashes = await self._check_hashes(message)
        # A built-in finding that passed bears on no decision, but a replay compares them all.
        if source is not None or any(found.result is not Result.PASSED for found in hashes):
            own = (*record.findings.get(message.flow, ()), *hashes)
            findings = MappingProxyType({**record.findings, message.flow: own})
            record = evolve(record, findings=findings)
            message = evolve(message, record=record)
        approvals = source.requests if source else None
        decision = arbitrate(
            record, message.flow, message.plan, message.problems, approvals=approvals
        )
        decided = m.Decided(record.key, message.flow, message.problems, decision, findings=hashes)
        if source is not None and message.flow == ROOT:
            decided = await judge_replay(message, source, decided, self._store, self._feed)
            await self._store.fetch(record.key, (), require_delivered=True)
        return decided


def _are_intact(refs: Iterable[Ref], payloads: Mapping[Ref, bytes]) -> bool:
    return all(ref in payloads and ref_of(payloads[ref]) == ref for ref in set(refs))
