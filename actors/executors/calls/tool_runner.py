"""One send of a granted call: running the tool's code, and reporting its outcome to the planner."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import aclosing, nullcontext
from functools import lru_cache, partial
from types import GenericAlias
from typing import Any, TypeAlias

import anyio
from attrs import evolve

from affidavit.actors.executors.bound_call import BoundCall
from affidavit.actors.executors.call_site import CallSite, Visit, Workers, current_site
from affidavit.actors.executors.calls.rest import Asker
from affidavit.actors.executors.calls.simulation import simulation
from affidavit.actors.executors.divergence import stop_at_refusal
from affidavit.actors.executors.execution import Execution
from affidavit.actors.executors.step_pass import PendingCall, StepPass
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.offload import offload
from affidavit.actors.redaction import redaction_warning
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.containment import (
    Cancelled,
    Error,
    Outcome,
    Value,
    wait_for_late,
    wrong_loop,
)
from affidavit.actors.usercode.errors.payloads import (
    record_error,
    says_nothing_happened,
    unwrap_group,
    was_lost,
)
from affidavit.actors.usercode.errors.writer import message_of
from affidavit.contracts.budgets import NO_COST, Cost, Retry, retry_after_worker_loss
from affidavit.contracts.calls import ToolError
from affidavit.contracts.matching.history import ANOTHER_ATTEMPT, NO_HISTORY, History, MatchPolicy
from affidavit.contracts.names import CALL_SEGMENT, RECONCILE_SEGMENT, join, step_name
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.record.events import Call, CallChunks
from affidavit.contracts.record.state import is_unknown_write
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.streams import StreamRedactor
from affidavit.contracts.values.codec import LARGE_BYTES, encode, is_large, read, write
from affidavit.contracts.values.jsontext import Json, dumps
from affidavit.contracts.vocabulary import Cut, Effect

OutcomeEvent: TypeAlias = e.CallReceipt | e.CallFailed | e.CallUnknown | e.CallVoid

_NO_TIMEOUT = nullcontext()
_RESENDS = Retry()
_PUBLISH_SECONDS = 0.05
"""How often a stream under way is recorded for followers. A quick one costs only its receipt."""


class _LeaseRanOut(Exception):
    """Raised in place of a tool's code."""


class ToolRunner:
    def __init__(
        self,
        asker: Asker,
        pending: PendingCall,
        call: e.Call,
        bound: BoundCall,
        state: e.CallState | None,
        repeats: str | None,
        live_buffer: "StreamBuffer | None",
    ) -> None:
        self.asker, site = asker, asker.site
        self.repeats = repeats
        """The identical write that happened while this one was held."""
        self.state = state
        """The call's latest recorded state."""
        self.reserve = NO_COST
        self.once: m.OnceKey | None = None
        self.sends = 0
        self.leased_until: float | None = None
        """As `Leased.until`, where runs are leased."""
        self.late: Reply[m.Recorded | None] | None = None
        """Set while the code of a write that was given up on is still running."""
        self.simulated = site.step_pass.simulates(call.tool)
        self.site, self.step_pass, self._services = site, site.step_pass, site.step_pass.services
        self.pending, self.call, self.bound, self.tool = pending, call, bound, bound.tool
        self._workers = None if self.simulated or not bound.tool.spec.remote else site.workers
        is_write = call.effect is Effect.WRITE
        self.lease_us = self._workers.lease_us if self._workers and is_write else 0
        self._was_unknown = False
        """An earlier send may have taken effect, which no later failure can rule out."""
        self._may_be_running = False
        """A worker was given the latest send, and has not said that it is over."""
        self._live_buffer = live_buffer
        self._chunks: StreamBuffer | None = None

    @property
    def retry(self) -> Retry:
        return self.tool.spec.retry or _RESENDS

    @property
    def is_key_in_doubt(self) -> bool:
        """Another run, with another idempotency key, may have made it after the store's backup."""
        return self.once is not None and self.state is not None and self.state.cut is Cut.RESTORED

    async def back_off(self) -> bool:
        """Pause between two sends. Says whether the next may still be made."""
        await self.sleep(self.retry.pause_after(self.sends))
        return not self.pending.is_stopped and self.site.may_begin

    async def sleep(self, seconds: float) -> bool:
        """Says whether it slept to the end."""
        with self.pending.canceller.scope() as scope:
            await anyio.sleep(seconds)
        return not scope.cancelled_caught

    async def execute(self, granted: m.Granted) -> m.Recorded:
        """Run the tool once, and return when its outcome is recorded."""
        pending, spec, canceller = self.pending, self.tool.spec, self.pending.canceller
        self._was_unknown = self.state is not None and is_unknown_write(self.state)
        self.state = granted.state
        if granted.state.cut is Cut.RESTORED:
            return await self.report_outcome(e.CallUnknown(self.call.id, Cut.RESTORED))
        if spec.effect is Effect.WRITE:
            self._services.writing[canceller] = self.step_pass.token
        pending.dispatched = pending.dispatched or not pending.is_stopped
        pending.parked_inside = False
        for state in filter(may_have_written, granted.inside.calls):
            pending.writes_inside[state.call.id] = None
        self.sends += 1
        self.step_pass.publish_content(self.call, "arguments", self.bound.sent)
        timeout = spec.timeout_seconds
        # A host that takes the run counts on this timeout, however long the store is away.
        is_firm = self.leased_until is not None and spec.effect is Effect.WRITE
        while True:
            with _NO_TIMEOUT if timeout is None else canceller.within(timeout, is_firm=is_firm):
                outcome = await self._run_tool(granted.inside)
            if not (isinstance(outcome, Error) and isinstance(outcome.error, _LeaseRanOut)):
                break
            self.leased_until = await self._services.store.lease_end(self.step_pass.token.key)
            if self.leased_until is None:
                self._services.writing.pop(canceller, None)
                return await self.report_outcome(e.CallVoid(self.call.id, "runtime"))
        if isinstance(outcome, Cancelled) and outcome.late is not None and outcome.late.done():
            late = outcome.late.result()
            is_known = isinstance(late, Value) or self._is_harmless(late.error)
            outcome = late if is_known else Cancelled()
        late_future = outcome.late if isinstance(outcome, Cancelled) else None
        executing = late_future is not None and spec.effect is Effect.WRITE and not self.simulated
        if not executing:
            self._services.writing.pop(canceller, None)
        recorded = await self.report_outcome(
            await self._outcome_event(outcome), executing=executing
        )
        if executing and late_future is not None:
            self.late = Reply()
            keep = partial(self._keep_late_outcome, late_future, self.late)
            self.step_pass.follow_up(self.call, keep)
        return recorded

    async def reconcile(self, canceller: Canceller) -> Outcome:
        """Run the tool's `reconcile`. It must see the present, so all its reads are sent."""
        rule = self.tool.reconcile
        assert rule is not None
        site = self._site_for_tool(NO_HISTORY, canceller, RECONCILE_SEGMENT)
        salt = f"@{self._services.settings.now_us()}"
        site = evolve(site, salt=salt, key_in_doubt=self.is_key_in_doubt)
        return await self._run(site, partial(self.bound.rule_call, rule), canceller, rule.is_async)

    async def receipt(self, value: Any, *, streamed: bool, by: str | None = None) -> e.CallReceipt:
        returns, step_pass = self.tool.function.returns, self.step_pass
        annotation = GenericAlias(list, returns) if self.tool.streams else returns
        if streamed and self._chunks:
            data = dumps(self._chunks.trees)
        else:
            writing = partial(write, value, annotation, path="result", limits=step_pass.limits)
            data = await offload(is_large(value), writing)
        result = await step_pass.add_payload(data, f"a result of {self.call.tool}")
        step_pass.publish_content(self.call, "result", result)
        cost, estimated = self._cost(lambda: read(data, annotation) if streamed else value)
        return e.CallReceipt(self.call.id, result.ref, cost, estimated, by)

    async def report_outcome(self, outcome: OutcomeEvent, *, executing: bool = False) -> m.Recorded:
        """Have the outcome recorded. `executing` says that the tool's code is still running."""
        if self._may_be_running and isinstance(outcome, e.CallUnknown):
            outcome = evolve(outcome, lease_us=self.lease_us)
        reply: Reply[m.Recorded] = Reply()
        step_pass = self.step_pass
        await step_pass.tell_planner(m.CallEnded(step_pass.token.key, outcome, executing, reply))
        recorded = await reply.wait()
        self.state = recorded.state
        if self.call.id in step_pass.recovered:
            step_pass.recovered[self.call.id] = recorded.state
        if is_unknown_write(recorded.state):
            step_pass.unknown_writes[self.call.id] = None
        else:
            step_pass.unknown_writes.pop(self.call.id, None)
        return recorded

    def _run_tool(self, inside: History) -> Awaitable[Outcome]:
        step_pass, canceller = self.step_pass, self.pending.canceller
        site = self._site_for_tool(inside, canceller)
        if self.simulated:
            work = simulation(self.bound, step_pass.assignment.simulators, step_pass.limits)
            return self._run(site, lambda *_: work, canceller, is_async=True)
        if self._workers is None:
            return self._run(site, self._invocation, canceller, self.tool.function.is_async)
        return self._run_remotely(self._workers, site)

    async def _run_remotely(self, workers: Workers, site: CallSite) -> Outcome:
        current_site.set(site)
        try:
            outcome, self._may_be_running = await self._run_on_worker(workers, site)
        finally:
            site.execution.tool_ended()
        self._chunks = None
        if self.tool.streams and isinstance(outcome, Value):
            self._chunks = self._live_buffer or StreamBuffer()
            invoke = partial(as_stream, outcome.value)
            try:
                await self._chunks.drain(invoke, self.step_pass, self.call, self.tool)
            except Refusal as unstorable:
                return Error(unstorable)
        return outcome

    async def _run_on_worker(self, workers: Workers, site: CallSite) -> tuple[Outcome, bool]:
        if _has_passed(self.leased_until):
            return Error(_LeaseRanOut()), False
        try:
            receiver = self.step_pass.tools[self.call.tool].receiver
            arguments = self.bound.for_worker(receiver, self._secrets())
        except Exception as error:
            return _not_run(error), False
        try:
            return await workers.run_tool(site, arguments, self.pending.canceller)
        except Refusal as no_worker:
            await stop_at_refusal(self.step_pass, no_worker)
            self.pending.stop(Cut.STOPPED)
            return Cancelled(started=False), False

    def _site_for_tool(self, history: History, canceller: Canceller, *segments: str) -> CallSite:
        site, outer = self.site, self.site.execution.drive()
        path = "/".join((join(self.call.path, CALL_SEGMENT + self.call.id), *segments))
        policy = _policy_in_tool(outer.policy.sends, outer.policy.fresh, outer.policy.repeats)
        if outer.policy.pairs or outer.policy.trial:
            policy = evolve(policy, pairs=outer.policy.pairs, trial=outer.policy.trial)
        execution = Execution(self.step_pass, path, canceller, policy, history, outer)
        self._services.settings.instruments.tell("entered", self.step_pass.token.key, self.call.id)
        return CallSite(
            site.step_pass,
            execution,
            Visit(path),
            site.context_at,
            site.workers,
            self.call,
            self.pending,
        )

    async def _run(
        self,
        site: CallSite,
        work_for: Callable[[object, Mapping[str, str]], Callable[[], Any]],
        canceller: Canceller,
        is_async: bool,
    ) -> Outcome:
        current_site.set(site)
        try:
            large = len(self.bound.sent.data) > LARGE_BYTES
            secrets = {} if self.simulated else self._secrets()
            work = await offload(large, partial(work_for, site.context_at(site), secrets))
        except Exception as error:
            return _not_run(error)
        depth = 2 if self.site.inside else self.step_pass.depth + 1
        running = site.visit.run(
            self._services.containment, work, canceller, is_async=is_async, depth=depth
        )
        del work  # Or each call in flight would hold it.
        outcome = await running
        site.execution.tool_ended()
        if is_async and isinstance(outcome, Error) and (mismatch := wrong_loop(outcome.error)):
            await stop_at_refusal(self.step_pass, mismatch)
            self.pending.stop(Cut.STOPPED)
            return Cancelled()
        return outcome

    def _secrets(self) -> dict[str, str]:
        """Looked up at each send, since a value may have been rotated."""
        return self._services.vault.reveal_all(self.bound.secrets_to_send())

    def _invocation(self, context: object, secrets: Mapping[str, str]) -> Callable[[], Any]:
        run_tool = self._services.settings.run_tool
        invoke = partial(run_tool, self.tool, self.call, self.bound.invocation(context, secrets))
        if self.tool.streams:
            self._chunks = self._live_buffer or StreamBuffer()
            invoke = partial(self._chunks.drain, invoke, self.step_pass, self.call, self.tool)
        until = self.leased_until
        return invoke if until is None else partial(_begin_before, until, invoke)

    async def _outcome_event(self, outcome: Outcome, *, last: bool = False) -> OutcomeEvent:
        call, pending = self.call, self.pending
        match outcome:
            case Value(value):
                try:
                    streamed = self.tool.streams and not self.simulated
                    return await self.receipt(value, streamed=streamed)
                except Exception as unstorable:
                    return await self._failure(unstorable, Cut.ERROR, harmless=False, last=True)
            case Error(error):
                harmless, cut = self._is_harmless(error), _cut_by(unwrap_group(error))
                return await self._failure(unwrap_group(error), cut, harmless=harmless, last=last)
            case Cancelled(started=started) if (
                self.simulated or not started
            ) and not self._was_unknown:
                if pending.is_stopped:
                    return e.CallVoid(call.id, "runtime")
                return await self._failure(self._timeout(), Cut.TIMEOUT, harmless=True, last=last)
            case _ if pending.is_stopped:
                return e.CallUnknown(
                    call.id, pending.cut or Cut.STOPPED, None, await self._chunks_so_far()
                )
        return await self._failure(self._timeout(), Cut.TIMEOUT, harmless=False, last=last)

    def _timeout(self) -> TimeoutError:
        spec = self.tool.spec
        return TimeoutError(f"{spec.name} took more than its {spec.timeout_seconds} seconds")

    def _is_harmless(self, error: BaseException) -> bool:
        """A tool can't say that nothing happened when a write inside it may have."""
        if self.simulated:
            return True
        declared = says_nothing_happened(unwrap_group(error), self.tool.raises)
        return declared and not self.pending.writes_inside

    def _cost(self, result: Callable[[], Any]) -> tuple[Cost, bool]:
        """What to charge, and whether any of that is a guess."""
        reserve, rule = self.reserve, self.tool.cost
        if rule is None:
            return reserve, self.call.effect is Effect.MODEL and reserve != NO_COST
        try:
            cost = rule(result())
        except (Exception, SystemExit):
            cost = None
        if not isinstance(cost, Cost):
            return reserve, True
        known = evolve(
            cost,
            tokens=reserve.tokens if cost.tokens is None else cost.tokens,
            usd=reserve.usd if cost.usd is None else cost.usd,
            estimated=False,
            provider=cost.provider or reserve.provider,
            model=cost.model or reserve.model,
        )
        return known, cost.estimated or (known.tokens, known.usd) != (cost.tokens, cost.usd)

    async def _failure(
        self, error: BaseException, cut: Cut, *, harmless: bool, last: bool
    ) -> OutcomeEvent:
        call = self.call
        record = record_error(error, self.tool)
        detail = await self.step_pass.add_payload(record, f"an error of {call.tool}")
        if call.effect is Effect.WRITE and (not harmless or self._was_unknown):
            return e.CallUnknown(call.id, cut, detail.ref)
        retry, seen = self.tool.spec.retry, self._live_buffer and self._live_buffer.trees
        retry = retry_after_worker_loss(retry) if was_lost(error) else retry
        assert self.state is not None
        final = last or bool(seen) or retry is None or self.state.failures + 1 >= retry.attempts
        is_free = harmless and not (self._chunks and self._chunks.trees)
        cost = NO_COST if is_free else self.reserve
        estimated = not is_free and (cost != NO_COST or self.tool.cost is not None)
        chunks = await self._chunks_so_far()
        return e.CallFailed(call.id, detail.ref, cost, estimated, final, chunks)

    async def _chunks_so_far(self) -> str | None:
        if self._live_buffer is None or not self._live_buffer.trees:
            return None
        return (await self.step_pass.add_payload(dumps(self._live_buffer.trees), "a stream")).ref

    async def _keep_late_outcome(
        self, late: "Future[Value | Error]", reply: Reply[m.Recorded | None]
    ) -> None:
        """Wait for a write whose code could not be stopped, and record how it ended."""
        event = await self._outcome_event(await wait_for_late(late), last=True)
        self._services.writing.pop(self.pending.canceller, None)
        if isinstance(event, e.CallUnknown):
            await self._services.planner.send(m.ToolExited(self.step_pass.token.key, self.call.id))
            reply.send(None)
        else:
            reply.send(await self.report_outcome(event))


def _not_run(error: Exception) -> Error:
    """Its arguments couldn't be made, as when the host's look-up of a secret raises."""
    return Error(ToolError(message_of(error)))


def _has_passed(leased_until: float | None) -> bool:
    return leased_until is not None and time.time() >= leased_until


def _begin_before(leased_until: float, invoke: Callable[[], Any]) -> Any:
    """In the tool's own task or thread: it may have queued, or its host have been suspended."""
    if _has_passed(leased_until):
        raise _LeaseRanOut
    return invoke()


@lru_cache(maxsize=16)
def _policy_in_tool(sends: bool, fresh: frozenset[str], repeats: frozenset[str]) -> MatchPolicy:
    return MatchPolicy(attempt=ANOTHER_ATTEMPT, sends=sends, fresh=fresh, repeats=repeats)


def _cut_by(error: BaseException) -> Cut:
    """A client library's own timeout leaves its request under way, just as ours does."""
    names = (cls.__name__.lower() for cls in type(error).__mro__)
    return Cut.TIMEOUT if was_lost(error) or any("timeout" in n for n in names) else Cut.ERROR


class StreamBuffer:
    """What a streaming tool has given so far."""

    def __init__(self, wake: Callable[[], None] = lambda: None) -> None:
        self.trees: list[Json] = []
        self.wake = wake
        self._published = 0
        self._publishing = False
        self._flowing = False

    async def drain(
        self,
        invoke: Callable[[], AsyncGenerator[Any, None]],
        step_pass: StepPass,
        call: Call,
        tool: Tool,
    ) -> None:
        limits, size_bytes = step_pass.limits, 1
        redactor, self._flowing = StreamRedactor(step_pass.redactor), True
        try:
            async with aclosing(invoke()) as stream:
                async for chunk in stream:
                    redactor.redactor = step_pass.redactor
                    tree = encode(chunk, tool.function.returns, path="chunk", limits=limits)
                    size_bytes += len(dumps(tree)) + 1
                    limits.check_payload(f"The stream of {call.tool}", size_bytes)
                    self.trees += redactor.feed(tree)
                    self.wake()
                    if not self._publishing and call.effect is not Effect.WRITE:
                        self._publishing = True
                        step_pass.services.tasks.start_soon(self._publish, step_pass, call)
                    await anyio.lowlevel.checkpoint()
        finally:
            self._flowing = False
            self.trees += redactor.close()
            where = f"a stream of {call.tool} in step {step_name(call.step)!r}"
            step_pass.unsent_events += (redaction_warning(where, rule) for rule in redactor.fired)

    async def _publish(self, step_pass: StepPass, call: Call) -> None:
        while self._published < len(self.trees):
            await anyio.sleep(_PUBLISH_SECONDS)
            if not self._flowing:
                break
            first, self._published = self._published, len(self.trees)
            batch = await step_pass.add_payload(dumps(self.trees[first:]), "a stream")
            if self._flowing:
                step_pass.unsent_events.append(CallChunks(call.id, first, batch.ref))
                await step_pass.tell_planner(None)
        self._publishing = False


async def as_stream(chunks: list[Any]) -> AsyncGenerator[Any, None]:
    for chunk in chunks:
        yield chunk
