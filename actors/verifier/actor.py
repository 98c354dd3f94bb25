"""The verifier: runs checks and guards, and arbitrates once a flow has nothing in flight."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import anyio
from attrs import evolve

from affidavit.actors import messages as m
from affidavit.actors.containment import Containment, Error, Leash, Outcome
from affidavit.actors.custody import Custody
from affidavit.actors.settings import Settings
from affidavit.actors.vault import redaction_warnings
from affidavit.actors.verdicts import Verdicts, read_verdict
from affidavit.actors.verifier.kinds import contract_verdicts
from affidavit.actors.verifier.replays import judge_replay
from affidavit.contracts.calls import Call, Calls
from affidavit.contracts.judging.arbitration import arbitrate
from affidavit.contracts.names import ROOT
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.program import Function, GrantedTool
from affidavit.contracts.reading.arguments import read_arguments, read_result
from affidavit.contracts.reading.details import read_detail
from affidavit.contracts.record.events import CallState, Found, Warned
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import decode
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import CallStatus, Result, Visibility


class Verifier:
    def __init__(self, inboxes: m.Inboxes, settings: Settings) -> None:
        self._inboxes = inboxes
        self._custody = Custody(inboxes.store)
        self._containment = Containment(settings.max_threads)
        self._vault = settings.vault
        self._leashes: dict[tuple[str, int], Leash] = {}

    async def serve(self) -> None:
        async with anyio.create_task_group() as tasks:
            async for batch in self._inboxes.verifier:
                for message in batch:
                    match message:
                        case m.RunCheck() | m.RunGuards():
                            self._leashes[message.run_id, message.ticket] = Leash(message.deadline)
                            message.context.run(tasks.start_soon, self._verify, message)
                        case m.Drop():
                            if leash := self._leashes.get((message.run_id, message.ticket)):
                                leash.pull()
                        case m.Arbitrate():
                            tasks.start_soon(self._arbitrate, message)

    async def _verify(self, message: m.RunCheck | m.RunGuards) -> None:
        key = message.run_id, message.ticket
        if isinstance(message, m.RunCheck):
            answer: m.ToPlanner = await self._check(message, self._leashes[key])
        else:
            answer = await self._guard(message, self._leashes[key])
        del self._leashes[key]
        await self._inboxes.planner.send(answer)

    async def _check(self, message: m.RunCheck, leash: Leash) -> m.Checked:
        program, spec = message.program, message.spec

        async def values() -> dict[str, Any]:
            payloads = await self._custody.fetch(message.tenant, dict(message.values).values())
            return {n: decode(loads(payloads[ref]), program.types[n]) for n, ref in message.values}

        async def prepare() -> Callable[[], Any]:
            arguments = await values()
            for name, states in message.calls:
                arguments[name] = await self._calls(message.tenant, states, program.tools[name])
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
        if message.contract is None:
            outcome = await self._consult(program.checks[spec.name], prepare, leash)
            verdicts = read_verdict(blank, outcome)
        else:
            verdicts = await contract_verdicts(message, blank, values)
        return m.Checked(
            message.run_id, message.ticket, *await self._kept(message.tenant, verdicts)
        )

    async def _guard(self, message: m.RunGuards, leash: Leash) -> m.Guarded:
        async def prepare(scope: m.GuardScope, guard: Function) -> Callable[[], Any]:
            proposed = CallState(message.call, CallStatus.REQUESTED, 0, 0, 0)
            tools = scope.program.tools[scope.step]
            *earlier, call = await self._calls(message.tenant, (*scope.earlier, proposed), tools)
            return partial(guard.call, call, Calls(earlier))

        for scope in message.scopes:
            for name in scope.guards:
                guard = scope.program.guards[name]
                outcome = await self._consult(guard, partial(prepare, scope, guard), leash)
                blank = Found(
                    scope.flow,
                    name,
                    (scope.step,),
                    Result.ERROR,
                    False,
                    engine="guard",
                    visibility=message.visibility,
                )
                verdicts = read_verdict(blank, outcome)
                if not verdicts:
                    return m.Guarded(message.run_id, message.ticket, None, out_of_time=True)
                if verdicts[0][0].result is not Result.PASSED:
                    (finding,), warnings = await self._kept(message.tenant, verdicts)
                    return m.Guarded(message.run_id, message.ticket, finding, warnings=warnings)
        return m.Guarded(message.run_id, message.ticket, None)

    async def _consult(
        self, rule: Function, prepare: Callable[[], Awaitable[Callable[[], Any]]], leash: Leash
    ) -> Outcome:
        try:
            work = await prepare()
        except Refusal as missing_evidence:
            return Error(missing_evidence)
        return await self._containment.run(work, leash, is_async=rule.is_async)

    async def _kept(
        self, tenant: str, verdicts: Verdicts
    ) -> tuple[tuple[Found, ...], tuple[Warned, ...]]:
        findings, warnings = [], list[Warned]()
        for finding, reason in verdicts:
            if reason is not None:
                payload = self._vault.pack(reason)
                await self._custody.keep(tenant, payload)
                warnings += redaction_warnings(f"a finding of {finding.rule!r}", [payload])
                finding = evolve(finding, reason=payload.ref)
            findings.append(finding)
        return tuple(findings), tuple(warnings)

    async def _calls(
        self, tenant: str, states: Sequence[CallState], tools: Mapping[str, GrantedTool]
    ) -> Calls:
        refs = (ref for s in states for ref in (s.call.arguments, s.result, s.error))
        payloads = await self._custody.fetch(tenant, refs)
        return Calls(_seen(state, tools.get(state.call.tool), payloads) for state in states)

    async def _arbitrate(self, message: m.Arbitrate) -> None:
        record, source = message.record, message.source
        decision = arbitrate(record, message.flow, message.plan, message.problems)
        decided = m.Decided(record.run_id, message.flow, message.problems, decision)
        if source is not None and message.flow == ROOT:
            decided = await judge_replay(message, source, decided, self._custody, self._vault)
        await self._inboxes.planner.send(decided)


def _seen(state: CallState, granted: GrantedTool | None, payloads: Mapping[Ref, bytes]) -> Call:
    tool = granted.tool if granted else None
    result = None
    if state.result is not None:
        result = read_result(payloads[state.result], tool, by_person=state.by is not None)
    return Call(
        tool=state.call.tool,
        effect=state.call.effect,
        arguments=read_arguments(payloads[state.call.arguments], tool),
        result=result,
        status=state.status,
        error=read_detail(payloads, state.error, Visibility.OPERATOR),
    )
