import signal
import subprocess
import sys
from contextlib import closing

import agents
import pytest
from agents import Agent, Runner, SQLiteSession, function_tool

import affidavit as af
from affidavit.contracts.values.generated_fields import steady
from affidavit.integrations.openai_agents import Governance
from tests.host.integrations.openai_agents import crashing_chat
from tests.host.integrations.openai_agents.agent_flows import WAYS, finished, flow_of, governed_flow
from tests.host.integrations.openai_agents.scripted_openai import asks
from tests.host.integrations.runs import accepted, assert_replays, calls_of
from tests.waiting import until_run

pytestmark = pytest.mark.anyio

EARLIER = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


class Watched(SQLiteSession):
    touched = 0

    async def get_items(self, limit=None):
        self.touched += 1
        return await super().get_items(limit)

    async def add_items(self, items):
        self.touched += 1
        await super().add_items(items)


@pytest.fixture
async def session(tmp_path):
    with closing(Watched("chat", tmp_path / "chat.db")) as opened:
        await opened.add_items(EARLIER)
        yield opened


@function_tool
def refund(cents: int) -> str:
    return "paid"


async def ungoverned(script, provider, questions=("Hello",), way="run", **settings):
    """What the session and the provider get without Affidavit."""
    with closing(SQLiteSession("chat", **settings)) as session:
        await session.add_items(EARLIER)
        provider.script, provider.requests = list(script), []
        for question in questions:
            await finished(Agent("clerk", tools=[refund]), way, question, session=session)
        return steady(await session.get_items(100)), steady(provider.requests)


@pytest.mark.parametrize("way", WAYS)
async def test_a_session_is_saved_once_across_an_approval(runtime, provider, session, way):
    provider.script += (script := [asks("refund", cents=5), "Paid"])
    flow = governed_flow([refund], {"refund": {"approval": True}}, way, session=session)
    run = await runtime.run(flow)
    assert (run.status, await session.get_items()) == ("waiting", EARLIER)

    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    seen = steady(await session.get_items()), steady(provider.requests)
    assert seen == await ungoverned(script, provider, way=way.removesuffix("_sync"))
    calls = await calls_of(runtime, run)
    assert [(call.tool, call.effect) for call in calls if "session" in call.tool] == [
        ("agents.read_session", "read"),
        ("agents.save_session", "write"),
    ]

    session.touched = 0
    await assert_replays(runtime, run, flow)
    assert session.touched == 0


async def test_what_is_added_during_a_wait_is_kept_and_not_seen(runtime, provider, session):
    provider.script += [asks("refund", cents=5)]
    flow = governed_flow([refund], {"refund": {"approval": True}}, session=session)
    run = await runtime.run(flow)
    await session.add_items(meanwhile := [{"role": "user", "content": "Any news?"}])
    await runtime.approve(run.id, by="ops")

    assert (await runtime.resume(run.id, flow)).status == "accepted"
    items = await session.get_items()
    assert (items[:3], len(items), len(provider.requests)) == (EARLIER + meanwhile, 7, 2)


@pytest.mark.parametrize("limit", [None, 1])
async def test_several_runs_in_a_step_each_see_those_before(runtime, provider, session, limit):
    governance, flow = Governance(tools={"refund": {"approval": True}}), af.Flow("support")
    agent, questions = governance.agent(Agent("clerk", tools=[refund])), ["Hi", "Hi", "Pay"]
    session.session_settings = settings = agents.SessionSettings(limit=limit)

    @flow.step(tools=[governance])
    async def answer() -> None:
        for question in questions:
            await Runner.run(agent, question, session=session)

    provider.script += (script := ["Yes", "Yes", asks("refund", cents=5), "Paid"])
    run = await runtime.run(flow)
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    await assert_replays(runtime, run, flow)
    seen = steady(await session.get_items(100)), steady(provider.requests)
    assert seen == await ungoverned(script, provider, questions, session_settings=settings)


@pytest.mark.parametrize("way", WAYS)
async def test_the_turns_up_to_max_turns_are_saved(runtime, provider, session, way):
    provider.script += [asks("refund", cents=5)]
    run = await runtime.run(governed_flow([refund], way=way, session=session, max_turns=1))
    assert "Max turns" in run.failure.message
    assert (await session.get_items())[-1]["output"] == "paid"


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("kind", ["InputGuardrail", "OutputGuardrail"])
async def test_a_tripwire_leaves_the_session_as_it_would(runtime, provider, session, way, kind):
    options = {"run_in_parallel": False} if kind == "InputGuardrail" else {}
    rail = getattr(agents, kind)(lambda *_: agents.GuardrailFunctionOutput("", True), **options)
    agent = Agent("clerk", tools=[refund])
    (agent.input_guardrails if options else agent.output_guardrails).append(rail)
    governance = Governance()
    provider.script = [asks("refund", cents=5), "Paid"] * 2
    run = await runtime.run(flow_of(governance, governance.agent(agent), way, session=session))
    assert "tripwire" in run.failure.message

    with closing(SQLiteSession("chat")) as other:
        await other.add_items(EARLIER)
        with pytest.raises(agents.AgentsException, match="tripwire"):
            await finished(agent, way, session=other)
        assert steady(await session.get_items()) == steady(await other.get_items())


@pytest.mark.parametrize("failing_turn", [0, 1, None])
async def test_a_retry_of_the_step_saves_the_run_once(runtime, provider, session, failing_turn):
    governance, flow, returned = Governance(), af.Flow("support"), []
    agent = governance.agent(Agent("clerk", tools=[refund]))

    @flow.step(tools=[governance], retry=2)
    async def answer() -> None:
        returned.append(await Runner.run(agent, "Hello", session=session))
        assert failing_turn is not None or len(returned) == 2

    provider.script += (script := [asks("refund", cents=5), "Paid"])
    if failing_turn is not None:
        provider.script.insert(failing_turn, 400)
    await accepted(runtime, flow)
    assert steady(await session.get_items()) == (await ungoverned(script, provider))[0]


async def test_a_stream_that_is_ended_after_its_turn_is_saved(runtime, provider, session):
    governance, flow, results = Governance(), af.Flow("support"), []

    @function_tool
    async def leave() -> str:
        results[0].cancel("after_turn")
        return "left"

    agent = governance.agent(Agent("clerk", tools=[leave]))

    @flow.step(tools=[governance])
    async def answer() -> None:
        results.append(Runner.run_streamed(agent, "Hello", session=session))
        async for _ in results[0].stream_events():
            pass

    provider.script += [asks("leave")]
    await accepted(runtime, flow)
    assert ((await session.get_items())[-1]["output"], len(provider.requests)) == ("left", 1)


async def test_a_dry_run_never_touches_the_session(runtime, provider, session):
    session.touched = 0
    run = await runtime.run(governed_flow([], session=session), mode="dry-run")
    assert (await calls_of(runtime, run))[0].tool == "agents.read_session"
    assert (session.touched, provider.requests) == (0, [])


async def test_an_upgrade_never_touches_the_session(runtime, provider, session):
    old, new = (
        governed_flow([refund], {"refund": {"approval": True}}, session=session) for _ in range(2)
    )
    new.check(lambda answer: True, name="polite")
    provider.script += [asks("refund", cents=5), "Paid"]
    run = await runtime.run(old)
    await runtime.approve(run.id, by="ops")
    session.touched = 0
    assert (await runtime.upgrade(new, by="ci"), session.touched) == ({run.id: None}, 0)
    assert (await runtime.resume(run.id, new)).status == "accepted"
    assert len(await session.get_items()) == len(EARLIER) + 4


async def test_a_sample_has_the_session_as_its_run_had_it(runtime, provider, session):
    flow = governed_flow([], session=session)
    await accepted(runtime, flow)
    session.touched = 0
    assert (await runtime.experiment(flow, budget=af.Budget())).counts["same"] == 1
    assert (session.touched, provider.requests[1]) == (0, provider.requests[0])


@pytest.mark.parametrize("when", ["before", "during", "after"])
async def test_a_crash_around_the_save_loses_and_repeats_nothing(provider, session, store, when):
    provider.script += ["Hi"]
    command = [sys.executable, crashing_chat.__file__, str(store), str(session.db_path), when]
    killed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert killed.returncode == -signal.SIGKILL, killed.stderr

    flow = crashing_chat.chat(session)
    async with af.open_runtime(store, settle_seconds=0.05) as runtime:
        run_id = await runtime.find("last")
        await until_run(runtime, run_id, lambda run: run.status == "interrupted")
        run = await runtime.resume(run_id, flow)
        if isinstance(store, str) and when != "after":  # Its host might only have been cut off.
            assert [request.kind for request in run.waiting_on] == ["unknown_outcome"]
            await runtime.resolve(run_id, happened=False, by="ops")
            run = await runtime.resume(run_id, flow)
        assert run.status == "accepted"
        await assert_replays(runtime, run, flow)
    seen = steady(await session.get_items()), steady(provider.requests)
    assert seen == await ungoverned(["Hi"], provider)


async def test_a_person_decides_if_the_session_no_longer_tells(runtime, provider):
    class Losing(SQLiteSession):
        async def add_items(self, items):
            await self.clear_session()
            raise ConnectionError("lost")

    with closing(Losing("chat")) as session:
        await SQLiteSession.add_items(session, EARLIER)
        run = await runtime.run(governed_flow([], session=session))
    assert [request.tool for request in run.waiting_on] == ["agents.save_session"]


async def test_a_session_that_the_provider_keeps_is_refused(runtime, provider):
    session = agents.OpenAIConversationsSession(openai_client=provider.client())
    governance = Governance()
    run = await runtime.run(flow_of(governance, governance.agent(Agent("a")), session=session))
    assert "only stores items" in run.failure.message
    assert provider.requests == []


async def test_a_key_that_a_customer_pastes_is_saved_as_its_mask(runtime, provider, session):
    governance, provider.script = Governance(), ["Never share that"]
    agent, flow = governance.agent(Agent("clerk")), af.Flow("chat")

    @flow.step(tools=[governance])
    async def reply(question: str):
        return (await Runner.run(agent, question, session=session)).final_output

    run = await runtime.run(flow, {"question": "Is sk-proj-" + "4fT9xQ2mZ7" * 5 + " mine?"})
    assert run.status == "accepted", run.failure
    assert (await session.get_items())[2]["content"] == "Is [redacted:openai] mine?"
