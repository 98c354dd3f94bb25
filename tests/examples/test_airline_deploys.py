"""The airline conversations as a service holds them: a run for each turn, and deploys meanwhile."""

import json
import logging
import runpy
from collections import Counter

import anyio
import pytest

import affidavit as af
from tests.examples.test_airline import AIRLINE, BOOKING_CHANGE, changes_in_file, sample

__all__ = ["sample"]
pytestmark = [pytest.mark.anyio, pytest.mark.slow]

EXAMPLE = runpy.run_path(str(AIRLINE))
CANCEL = "cancel_reservation"


@pytest.fixture
def anyio_backend():
    return "trio"


class Airline:
    """The model and the airline's systems, which outlast deploys."""

    def __init__(self, file):
        self.conversations = EXAMPLE["read_conversations"](file, guard=False)
        self.model_calls, self.changes = Counter(), []

        @af.tool(effect="model")
        async def model(conversation: str, messages: list[dict]) -> dict | None:
            self.model_calls[conversation, len(messages)] += 1
            return next(iter(self.conversations[conversation][len(messages) :]), None)

        self.model = model
        self.tools = [self._tool(name, "read") for name in EXAMPLE["READS"]]
        self.tools += [self._tool(name, "write") for name in EXAMPLE["WRITES"]]

    def _tool(self, name, effect):
        approval = bool(BOOKING_CHANGE.fullmatch(name))

        @af.tool(effect=effect, name=name, approval=approval, unrecorded=["place"])
        async def call(place: tuple[str, int], **arguments) -> str:
            conversation, position = place
            if effect == "write":
                self.changes.append((conversation, name, position))
            return self.conversations[conversation][position]["content"]

        return call

    def release(self, number, *, changes_a_write=False):
        """Each has a prompt and a tool of its own, and all but the first another step function."""

        @af.tool(effect="read", name=f"bulletin_{number}")
        async def bulletin() -> str:
            return f"This is release {number}."

        async def converse(ctx, conversation, text, note):
            policy = self.conversations[conversation][0]
            prompt = {"role": "system", "content": policy["content"] + note}
            earlier = [prompt, *await ctx.session.items()]
            turn = [{"role": "user", "content": text}]
            while said := await self.model(conversation, earlier + turn):
                turn.append(said)
                if not said.get("tool_calls"):
                    break
                for wanted in said["tool_calls"]:
                    name, given = wanted["function"]["name"], wanted["function"]["arguments"]
                    more = {"notify": True} if changes_a_write and name == CANCEL else {}
                    place = conversation, len(earlier + turn)
                    reply = await ctx.call(name, place, **json.loads(given), **more)
                    turn.append({"role": "tool", "content": reply})
            await ctx.session.append(*turn)

        async def first(ctx: af.Context, conversation: str, text: str) -> None:
            await converse(ctx, conversation, text, "")

        async def later(ctx: af.Context, conversation: str, text: str) -> None:
            logging.getLogger(__name__).debug("A turn of %s", conversation)
            await converse(ctx, conversation, text, await bulletin())

        flow = af.Flow("airline")
        flow.step(later if number else first, id="turn", tools=[self.model, bulletin, *self.tools])
        return flow


class Service:
    """Takes every conversation as far as its next booking change."""

    def __init__(self, runtime, airline):
        self.runtime, self.airline = runtime, airline
        self.waiting = {}
        self.turns = {
            conversation: [each["content"] for each in messages if each["role"] == "user"]
            for conversation, messages in airline.conversations.items()
        }

    async def go_on(self, newest, code_of=None):
        """Approves what waits. `code_of` has the flow of each such run."""
        async with anyio.create_task_group() as tasks:
            for conversation in self.turns:
                tasks.start_soon(self._talk, conversation, newest, code_of)

    async def _talk(self, conversation, newest, code_of):
        runtime, turns = self.runtime, self.turns[conversation]
        if run := self.waiting.pop(conversation, None):
            [request] = run.waiting_on
            assert request.kind == "approval"
            await runtime.approve(run.id, request=request.id, by="agent")
            run = await runtime.resume(run.id, code_of[run.id])
        while turns and (run is None or run.status == "accepted"):
            inputs = {"conversation": conversation, "text": turns.pop(0)}
            run = await runtime.run(newest, inputs, session=conversation)
        if run and run.status != "accepted":
            assert run.status == "waiting", run.reason
            self.waiting[conversation] = run

    async def check_each_was_done_once(self, sample):
        airline, order = self.airline, list(self.airline.conversations)
        changes = sorted(airline.changes, key=lambda change: order.index(change[0]))
        assert [change[1:] for change in changes] == changes_in_file(sample)
        assert set(airline.model_calls.values()) == {1}
        for conversation, messages in airline.conversations.items():
            items = await self.runtime.session_items(conversation)
            assert [item["content"] for item in items] == [m["content"] for m in messages[1:]]


async def test_every_booking_change_waits_through_a_deploy_and_is_made_once(runtime, sample):
    service, deploys, upgrades = Service(runtime, airline := Airline(sample.file)), 0, 0
    await service.go_on(airline.release(0))
    while service.waiting:
        deploys += 1
        new, before = airline.release(deploys), (airline.model_calls.total(), len(airline.changes))
        outcomes = await runtime.upgrade(new, by="deploy")
        assert outcomes == {run.id: None for run in service.waiting.values()}
        assert (airline.model_calls.total(), len(airline.changes)) == before
        upgrades += len(outcomes)
        await service.go_on(new, dict.fromkeys(outcomes, new))
    assert upgrades == sample.booking_changes
    await service.check_each_was_done_once(sample)


async def test_a_deploy_that_changes_a_write_leaves_just_those_runs_to_the_old_code(
    runtime, sample, tmp_path
):
    rows = sample.file.read_text(encoding="utf-8").rstrip("\n").split("\n")
    sample = sample._replace(file=tmp_path / "some.jsonl")
    sample.file.write_text("\n".join(rows[:: 1 + len(rows) // 20]), "utf-8")
    service = Service(runtime, airline := Airline(sample.file))
    old, new = airline.release(0), airline.release(1, changes_a_write=True)
    await service.go_on(old)
    waiting = service.waiting.values()
    cancelling = {run.id for run in waiting if run.waiting_on[0].tool == CANCEL}
    assert 0 < len(cancelling) < len(waiting)

    outcomes = await runtime.upgrade(new, by="deploy")
    refused = {run_id: refusal for run_id, refusal in outcomes.items() if refusal}
    assert (len(outcomes), refused.keys()) == (len(waiting), cancelling)
    assert all(r.code == "upgrade.refused" and CANCEL in r.message for r in refused.values())
    while service.waiting:
        await service.go_on(
            new, {run.id: old if run.id in refused else new for run in service.waiting.values()}
        )
    await service.check_each_was_done_once(sample)
