import json

import anyio
import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import affidavit as af
from affidavit.integrations.otel import Tracing
from tests.host.integrations.clients import agents
from tests.host.integrations.clients.provider import Reply
from tests.host.runtime.sessions.chats import say

pytestmark = pytest.mark.anyio


class Collector(SpanProcessor):
    def __init__(self):
        self.started = 0
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("host").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started += 1

    def open_runtime(self, store, **options):
        tracing = Tracing(self.provider, **options)
        return af.open_runtime(store, instruments=[tracing], grace_seconds=0.05)

    @property
    def spans(self):
        spans = self.exporter.get_finished_spans()
        assert len(spans) == self.started, "a span was left open"
        return spans

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def outcomes(self, name):
        return [span.attributes["affidavit.outcome"] for span in self.named(name)]

    def parents(self):
        names = {span.context.span_id: span.name for span in self.spans}
        return {span.name: span.parent and names[span.parent.span_id] for span in self.spans}


@pytest.fixture
def seen(caplog):
    yield Collector()
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelname == "ERROR"] == []


def support(seen, **step_options):
    flow, child = af.Flow("support"), af.Flow("filing")
    child.step(lambda: None, id="file")

    @af.tool(effect="read")
    def lookup(name: str) -> str:
        with seen.span("in a thread"):
            return f"{name} Lovelace"

    @af.tool(effect="model", reserve=af.Cost(tokens=9, usd="0.0000001"))
    async def model(prompt: str) -> str:
        with seen.span("in a tool"):
            return "Dear " + await af.current().call(lookup, prompt)

    @flow.step(tools=[lookup, model], **step_options)
    async def reply(name: str, ctx: af.Context) -> str:
        text = await model(name)
        await ctx.run(child)
        with seen.span("after a call"):
            return text

    return flow


async def test_spans_nest_from_the_callers_down_to_the_users_own_and_hold_no_content(seen, store):
    async with seen.open_runtime(store) as runtime:
        with seen.span("request"):
            run = await runtime.run(support(seen), {"name": "Ada"})
            with seen.span("afterwards"):
                assert run.status == "accepted"
    assert seen.parents() == {
        "request": None,
        "afterwards": "request",
        "invoke_workflow support": "request",
        "step reply": "invoke_workflow support",
        "chat model": "step reply",
        "in a tool": "chat model",
        "execute_tool lookup": "chat model",
        "in a thread": "execute_tool lookup",
        "invoke_workflow filing": "step reply",
        "step file": "invoke_workflow filing",
        "after a call": "step reply",
    }
    [root], [chat], [tool] = map(
        seen.named, ("invoke_workflow support", "chat model", "execute_tool lookup")
    )
    assert [span.attributes["gen_ai.operation.name"] for span in (root, chat, tool)] == [
        "invoke_workflow",
        "chat",
        "execute_tool",
    ]
    assert root.attributes["gen_ai.workflow.name"] == "support"
    assert tool.attributes["gen_ai.tool.name"] == "lookup"
    assert tool.attributes["affidavit.run.id"] == run.id
    assert chat.attributes["affidavit.cost.tokens"] == 9
    assert chat.attributes["affidavit.cost.usd"] == "0.0000001"
    assert root.start_time <= chat.start_time <= tool.end_time <= root.end_time
    assert not [span.name for span in seen.spans if "Ada" in span.to_json()]


async def test_content_is_given_on_request_but_never_a_secret_or_a_hidden_steps(seen, store):
    key = "sk-" + "a1B2" * 12
    async with seen.open_runtime(store, content=True) as runtime:
        await runtime.run(support(seen), {"name": "Ada"})
        await runtime.run(support(seen, visibility="flow"), {"name": "Grace"})
        flow = af.Flow("keys")
        fetch = af.tool(effect="read", name="fetch")(lambda: f"it is {key}")
        flow.step(lambda: fetch(), id="get", tools=[fetch])
        await runtime.run(flow)
    tool = seen.named("execute_tool lookup")[0].attributes
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"name": "Ada"}
    assert json.loads(tool["gen_ai.tool.call.result"]) == "Ada Lovelace"
    assert "Dear Ada" in seen.named("chat model")[0].attributes["affidavit.call.result"]
    everything = "".join(span.to_json() for span in seen.spans)
    assert "it is " in everything
    assert "Grace" not in everything
    assert key not in everything


async def test_a_run_that_waits_or_is_interrupted_leaves_no_span_open(seen, store):
    flow, child, sent = af.Flow("outer"), af.Flow("inner"), anyio.Event()

    @af.tool(effect="write", approval=True)
    async def pay() -> None:
        sent.set()
        await anyio.sleep_forever()

    @child.step(tools=[pay])
    async def payment() -> None:
        await pay()

    @flow.step(tools=[pay])
    async def delegate(ctx: af.Context) -> None:
        await ctx.run(child)

    async with seen.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        assert seen.outcomes("invoke_workflow outer") == ["waiting"]
        assert {span.status.status_code for span in seen.spans} == {StatusCode.UNSET}
        assert seen.named("step payment")[0].events[0].name == "affidavit.request.opened"
        await runtime.approve(run.id, by="ops")
        await runtime.start_resume(run.id, flow)
        await sent.wait()
    assert seen.outcomes("invoke_workflow outer") == ["waiting", "interrupted"]
    assert seen.outcomes("execute_tool pay") == ["unknown"]


async def test_each_send_and_attempt_has_a_span_and_an_error_gives_no_text(seen, store):
    flow = af.Flow("flaky", budget=af.Budget(calls=9))

    @af.tool(effect="read", retry=af.Retry(2, backoff_seconds=0))
    async def fetch() -> None:
        raise ConnectionError("private")

    @flow.step(tools=[fetch], kind="agent", retry=af.Retry(2, backoff_seconds=0))
    async def helper() -> None:
        await fetch()

    async with seen.open_runtime(store) as runtime:
        await runtime.run(flow)
    assert seen.outcomes("execute_tool fetch") == ["failed"] * 4
    assert [s.attributes["affidavit.attempt"] for s in seen.named("invoke_agent helper")] == [1, 2]
    assert seen.named("invoke_workflow flaky")[0].attributes["error.type"] == "step.failed"
    assert {span.status.status_code for span in seen.spans} == {StatusCode.ERROR}
    assert not [span.name for span in seen.spans if "private" in span.to_json()]


async def test_a_model_span_has_its_model_provider_and_tokens(seen, store, provider):
    provider.script = [Reply(usage={"prompt_tokens_details": {"cached_tokens": 16}})]
    async with seen.open_runtime(store) as runtime:
        await runtime.run(agents.calling(provider.openai(), agents.chat))
    [span] = seen.named("chat gpt-4o")
    assert {name: span.attributes[name] for name in span.attributes if "gen_ai" in name} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.usage.input_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 16,
        "gen_ai.usage.output_tokens": 5,
    }


async def test_gen_ai_names_are_those_of_the_semantic_conventions(seen, store, provider):
    pytest.importorskip("opentelemetry.semconv.version", minversion="0.63b0")
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions

    provider.script = [Reply(usage={"prompt_tokens_details": {"cached_tokens": 16}})]
    async with seen.open_runtime(store, content=True) as runtime:
        await runtime.run(support(seen), {"name": "Ada"})
        await runtime.run(agents.calling(provider.openai(), agents.chat))
    names = {name for span in seen.spans for name in span.attributes if "gen_ai" in name}
    assert [name for name in names if name not in vars(conventions).values()] == []
    operations = {span.attributes.get("gen_ai.operation.name") for span in seen.spans} - {None}
    assert operations <= {known.value for known in conventions.GenAiOperationNameValues}
    assert operations >= {"chat", "execute_tool", "invoke_workflow"}


async def test_an_append_to_a_session_has_a_span(anyio_backend, store):
    collector = Collector()
    async with collector.open_runtime(store) as runtime:
        await say(runtime, "a")
    assert sum("ctx.session.append" in span.name for span in collector.spans) == 1


async def test_every_span_has_the_runs_labels(seen, store):
    async with seen.open_runtime(store) as runtime:
        flow = af.Flow("labelled")
        flow.step(lambda: None, id="only")
        await runtime.run(flow, labels={"customer": "42"})
    assert [span.attributes["affidavit.label.customer"] for span in seen.spans] == ["42", "42"]
