"""OpenTelemetry spans for runs, steps and calls, named by the GenAI conventions."""

from collections.abc import Mapping
from typing import Any

from attrs import define, field

from affidavit.contracts.budgets import Cost
from affidavit.contracts.names import CALL_SEGMENT, ROOT, RunKey, join, last_segment, lineage
from affidavit.contracts.record import events as e
from affidavit.contracts.vocabulary import Effect, Status, StepKind
from affidavit.extras import needs

needs("opentelemetry", "otel")

from opentelemetry import context, trace  # noqa: E402
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider  # noqa: E402

__all__ = ["Tracing"]

_OPERATION = "gen_ai.operation.name"
_OUTCOME = "affidavit.outcome"


class Tracing:
    """For one runtime's `instruments=`. Spans go to `tracer_provider`, or else the global one.

    With `content=True`, a call's span has its arguments and result, redacted as in the store.
    """

    def __init__(
        self, tracer_provider: TracerProvider | None = None, *, content: bool = False
    ) -> None:
        self._tracer = trace.get_tracer("affidavit", tracer_provider=tracer_provider)
        self._content = content
        self._runs: dict[RunKey, _Spans] = {}

    def began(self, tenant: str, run_id: str, started: e.RunStarted, at_us: int) -> None:
        if left := self._runs.pop((tenant, run_id), None):  # By a runtime that broke down.
            left.end(ROOT, at_us, Status.INTERRUPTED)
        shared = {
            "affidavit.run.id": run_id,
            "affidavit.tenant": tenant,
            "affidavit.mode": started.mode.value,
            **{f"affidavit.label.{key}": value for key, value in started.labels},
        }
        spans = self._runs[tenant, run_id] = _Spans(self._tracer, shared)
        spans.start_flow(ROOT, started.flow, at_us)

    def happened(self, tenant: str, run_id: str, event: e.Event, at_us: int) -> None:
        if spans := self._runs.get((tenant, run_id)):
            if isinstance(event, e.RunPaused | e.RunSealed):
                del self._runs[tenant, run_id]
            spans.apply(event, at_us)

    def entered(self, run: RunKey, subject: str) -> None:
        spans = self._runs.get(run)
        if spans and (span := spans.of(subject)) is not None:
            # Never detached: this context is the step's or the call's own, and ends with it.
            context.attach(trace.set_span_in_context(span))

    def content(self, run: RunKey, call_id: str, part: str, data: bytes) -> None:
        spans = self._runs.get(run) if self._content else None
        if spans and (span := spans.of(call_id)) is not None:
            # A model tool's values needn't be in the conventions' schema for messages.
            is_model = spans.calls[call_id].effect is Effect.MODEL
            prefix = "affidavit.call" if is_model else "gen_ai.tool.call"
            span.set_attribute(f"{prefix}.{part}", data.decode())


@define
class _Spans:
    """Those that are open in one stretch of a run, from a start or resume to a pause or seal."""

    tracer: trace.Tracer
    shared: Mapping[str, str]
    by_path: dict[str, Span] = field(factory=dict)
    calls: dict[str, e.Call] = field(factory=dict)

    def of(self, subject: str) -> Span | None:
        call = self.calls.get(subject)
        return self.by_path.get(_path(call) if call else subject)

    def apply(self, event: e.Event, at_us: int) -> None:
        match event:
            case e.StepStarted():
                self._start_step(event, at_us)
            case e.StepFinished():
                self.end(event.step, at_us, "finished")
            case e.StepFailed():
                self.end(event.step, at_us, "failed", "timeout" if event.timed_out else event.kind)
            case e.StepSuspended():
                self.end(event.step, at_us, "suspended")
            case e.CallIntent():
                self._start_call(event.call, event.reserve, at_us)
            case e.CallReceipt():
                self._end_call(event.id, at_us, "returned", None, event.cost)
            case e.CallFailed():
                self._end_call(event.id, at_us, "failed", event.kind, event.cost)
            case e.CallUnknown():
                self._end_call(event.id, at_us, "unknown", event.kind, Cost())
            case e.CallVoid():
                self._end_call(event.id, at_us, "void", None, Cost())
            case e.CallWithheld():
                self._end_call(event.id, at_us, "withheld", None, Cost())
            case e.ChildStarted():
                self.start_flow(event.flow, event.admission, at_us)
            case e.ChildEnded():
                self.end(event.flow, at_us, event.status, event.stop.code if event.stop else None)
            case e.RunPaused() | e.RunSealed():
                self.end(ROOT, at_us, event.status, event.stop.code if event.stop else None)
            case e.CallDenied():
                about = {"gen_ai.tool.name": event.call.tool, "affidavit.guard": event.guard}
                self._note(event.call.path, event, about, at_us)
            case e.RequestOpened():
                about = {"affidavit.request.kind": event.request_kind.value}
                self._note(event.step or ROOT, event, about, at_us)
            case e.Found():
                about = {"affidavit.rule": event.rule, "affidavit.result": event.result.value}
                if event.engine != "builtin":
                    self._note(event.flow, event, about, at_us)

    def start_flow(self, path: str, flow: e.Admission, at_us: int) -> None:
        about = {_OPERATION: "invoke_workflow", "gen_ai.workflow.name": flow.name}
        self._start(path, f"invoke_workflow {flow.name}", about, at_us)

    def end(self, path: str, at_us: int, outcome: str, error: str | None = None) -> None:
        """The run's span takes with it all that is still open inside."""
        if path == ROOT:
            for inner in reversed([other for other in self.by_path if other != ROOT]):
                self.end(inner, at_us, "suspended")
        if (span := self.by_path.pop(path, None)) is not None:
            span.set_attribute(_OUTCOME, str(outcome))
            if error:
                span.set_attribute("error.type", error)
                span.set_status(StatusCode.ERROR)
            span.end(at_us * 1000)

    def _start_step(self, step: e.StepStarted, at_us: int) -> None:
        name = last_segment(step.step)
        about: dict[str, str | int] = {"affidavit.step": name, "affidavit.attempt": step.attempt}
        operation = "step"
        if step.step_kind is StepKind.AGENT:
            operation = "invoke_agent"
            about |= {_OPERATION: operation, "gen_ai.agent.name": name}
        self._start(step.step, f"{operation} {name}", about, at_us)

    def _start_call(self, call: e.Call, reserve: Cost, at_us: int) -> None:
        self.calls[call.id] = call
        about = {"affidavit.call.id": call.id, "affidavit.effect": call.effect.value}
        about |= _attributes(reserve)
        if call.effect is Effect.MODEL:
            about[_OPERATION], kind = "chat", SpanKind.CLIENT
        else:
            about[_OPERATION], kind = "execute_tool", SpanKind.INTERNAL
            about |= {"gen_ai.tool.name": call.tool, "gen_ai.tool.call.id": call.id}
        name = f"{about[_OPERATION]} {reserve.model or call.tool}"
        self._start(_path(call), name, about, at_us, kind)

    def _end_call(
        self, call_id: str, at_us: int, outcome: str, error: str | None, cost: Cost
    ) -> None:
        if (span := self.of(call_id)) is not None:
            span.set_attributes(_attributes(cost))
            if cost.tokens is not None:
                span.set_attribute("affidavit.cost.tokens", cost.tokens)
            if cost.usd is not None:
                span.set_attribute("affidavit.cost.usd", f"{cost.usd:f}")
            self.end(_path(self.calls.pop(call_id)), at_us, outcome, error)

    def _start(
        self,
        path: str,
        name: str,
        attributes: Mapping[str, str | int],
        at_us: int,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> None:
        if path in self.by_path:  # A child flow that was parked, with no event to say so.
            self.end(path, at_us, "suspended")
        # The root alone has no span around it here, and so takes the caller's.
        parent = None if path == ROOT else trace.set_span_in_context(self._around(path))
        self.by_path[path] = self.tracer.start_span(
            name, parent, kind, {**self.shared, **attributes}, start_time=at_us * 1000
        )

    def _note(self, path: str, event: e.Event, attributes: Mapping[str, str], at_us: int) -> None:
        self._around(path).add_event(f"affidavit.{event.kind}", attributes, at_us * 1000)

    def _around(self, path: str) -> Span:
        return next(self.by_path[outer] for outer in lineage(path) if outer in self.by_path)


def _attributes(cost: Cost) -> dict[str, Any]:
    stated = {
        "gen_ai.provider.name": cost.provider,
        "gen_ai.request.model": cost.model,
        "gen_ai.usage.input_tokens": cost.input_tokens,
        "gen_ai.usage.cache_read.input_tokens": cost.cached_tokens,
        "gen_ai.usage.output_tokens": cost.output_tokens,
    }
    return {name: value for name, value in stated.items() if value is not None}


def _path(call: e.Call) -> str:
    """Where the calls that this call's tool makes are."""
    return join(call.path, CALL_SEGMENT + call.id)
