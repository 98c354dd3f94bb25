"""Run recorded airline-support conversations as live agent loops, under one rule:
a booking changes only when the customer's latest message says "yes".

FILE has one conversation a line, as OpenAI chat messages under "traj", the way tau-bench saves
them. It stands in for the model, the customer and the airline. Every stand-in answers from a
call's arguments alone, so you can kill this program at any point and run it again.
"""

import argparse
import hashlib
import json
import re
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import trio

import affidavit as af

Message = dict[str, Any]

BOOKING_CHANGES = (
    "book_reservation",
    "cancel_reservation",
    "update_reservation_baggages",
    "update_reservation_flights",
    "update_reservation_passengers",
)
WRITES = (*BOOKING_CHANGES, "send_certificate")
READS = (
    "calculate",
    "get_reservation_details",
    "get_user_details",
    "list_all_airports",
    "search_direct_flight",
    "search_onestop_flight",
    "think",
    "transfer_to_human_agents",
)


class Place(NamedTuple):
    """Where a reply belongs. The model's own call ids won't do: it reuses them."""

    conversation: str
    position: int


class World:
    """The model, the customer and the airline, played from a file.

    The airline's changes are real: each adds a row to a SQLite ledger, which would take the same
    one twice. Only the runtime keeps that from happening.
    """

    def __init__(self, conversations: dict[str, list[Message]], ledger: Path) -> None:
        self.conversations = conversations
        self.ledger = ledger
        self.tools_executed = 0

    def says(self, role: str, place: Place) -> Message | None:
        """`None` once the conversation is over."""
        self.tools_executed += 1
        messages = self.conversations[place.conversation]
        if place.position >= len(messages):
            return None
        if messages[place.position]["role"] != role:
            raise af.ToolError(f"Message {place.position} is not the turn of the {role}.")
        return messages[place.position]

    def reply(self, place: Place) -> str:
        message = self.says("tool", place)
        if message is None:
            raise af.ToolError("The conversation ends before the airline replies.")
        return message["content"]

    def change(self, key: str, tool: str, place: Place) -> str:
        reply = self.reply(place)
        self._execute("INSERT INTO changes VALUES (?, ?, ?, ?, ?)", key, tool, *place, reply)
        return reply

    def find_change(self, key: str) -> af.Happened | af.NotHappened:
        rows = self._execute("SELECT reply FROM changes WHERE key = ?", key)
        return af.Happened(rows[0][0]) if rows else af.NotHappened()

    def changes(self) -> list[tuple[str, Place]]:
        rows = self._execute("SELECT tool, conversation, position FROM changes ORDER BY rowid")
        return [(tool, Place(*place)) for tool, *place in rows]

    def _execute(self, statement: str, *values: object) -> list[Any]:
        with closing(sqlite3.connect(self.ledger)) as db, db:
            db.execute(
                "CREATE TABLE IF NOT EXISTS changes (key, tool, conversation, position, reply)"
            )
            return db.execute(statement, values).fetchall()


def airline_tools(world: World) -> list[Any]:
    """One tool for each of the airline's functions.

    `place` only helps the stand-in, so it is left out of the record. Two calls with the same
    arguments are then told apart by the runtime, as they would be with a real airline.
    """

    async def reconcile(ctx: af.Context) -> af.Happened | af.NotHappened:
        return world.find_change(ctx.idempotency_key)

    def reading(name: str) -> Any:
        @af.tool(effect="read", name=name, unrecorded=["place"])
        async def read(place: Place, **arguments: Any) -> str:
            return world.reply(place)

        return read

    def writing(name: str) -> Any:
        @af.tool(effect="write", name=name, unrecorded=["place"], reconcile=reconcile)
        async def write(place: Place, **arguments: Any) -> str:
            return world.change(af.current().idempotency_key, name, place)

        return write

    return [*map(reading, READS), *map(writing, WRITES)]


def latest_says_yes(calls: list[af.Call] | af.Calls) -> bool:
    latest = next((call.result for call in reversed(calls) if call.tool == "customer"), None)
    return bool(latest and re.search(r"\byes\b", latest["content"], re.IGNORECASE))


def ended(messages: list[Message], reason: str) -> af.AgentResult:
    return af.AgentResult(len(messages), [message["role"] for message in messages], reason)


def build_flow(world: World, *, guard: bool) -> af.Flow:
    flow = af.Flow("airline", budget=af.Budget(calls=500))

    @af.tool(effect="model")
    async def model(conversation: str, messages: list[Message]) -> Message | None:
        return world.says("assistant", Place(conversation, len(messages)))

    @af.tool(effect="read")
    async def customer(conversation: str, position: int) -> Message | None:
        return world.says("user", Place(conversation, position))

    @flow.step(kind="agent", tools=[model, customer, *airline_tools(world)])
    async def agent(conversation: str, policy: str, ctx: af.Context) -> af.AgentResult:
        messages: list[Message] = [{"role": "system", "content": policy}]
        while heard := await customer(conversation, len(messages)):
            messages.append(heard)
            while True:
                said = await model(conversation, messages)
                if said is None:
                    return ended(messages, "the model had no more to say")
                messages.append(said)
                if not said.get("tool_calls"):
                    break
                for wanted in said["tool_calls"]:
                    name, arguments = wanted["function"]["name"], wanted["function"]["arguments"]
                    place = Place(conversation, len(messages))
                    reply = await ctx.call(name, place, **json.loads(arguments))
                    messages.append(
                        {"role": "tool", "tool_call_id": wanted["id"], "content": reply}
                    )
        return ended(messages, "the customer left")

    # A check judges the step afterwards. A guard stops the call before it is sent.
    def changes_follow_a_yes(agent: af.Calls) -> af.Finding:
        for index, call in enumerate(agent):
            if call.tool in BOOKING_CHANGES and not latest_says_yes(agent[:index]):
                reason = f"{call.tool} was called without a yes from the customer"
                return af.Finding(False, reason, calls=[call])
        return af.Finding(True)

    def change_follows_a_yes(call: af.Call, calls: af.Calls) -> af.Finding:
        if latest_says_yes(calls):
            return af.Finding(True)
        return af.Finding(False, f"{call.tool} needs a yes from the customer")

    if guard:
        flow.guard(tools=BOOKING_CHANGES)(change_follows_a_yes)
    else:
        flow.check(changes_follow_a_yes)
    return flow


def read_conversations(file: Path, *, guard: bool) -> dict[str, list[Message]]:
    """By run id. An id comes from the content, so a second pass finds the same runs."""
    conversations = {}
    for number, line in enumerate(file.read_text(encoding="utf-8-sig").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            raise ValueError(f"line {number} is not JSON: {error}") from None
        match record:
            case {"traj": [{"role": "system", "content": str()}, *_] as messages}:
                digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
                conversations[f"{'guarded' if guard else 'airline'}-{digest[:12]}"] = messages
            case _:
                raise ValueError(f'line {number} has no "traj" that starts with a system message')
    return conversations


async def run_one(runtime: af.Runtime, flow: af.Flow, world: World, run_id: str) -> af.Run:
    """Starts the run, resumes it, or returns it if it is over."""
    inputs = {"conversation": run_id, "policy": world.conversations[run_id][0]["content"]}
    return await runtime.run(flow, inputs, run_id=run_id)


async def run_all(runtime: af.Runtime, flow: af.Flow, world: World) -> dict[str, Any]:
    runs = [await run_one(runtime, flow, world, run_id) for run_id in world.conversations]
    traces = [await runtime.trace(run.id) for run in runs]
    calls = [call for trace in traces for step in trace.steps for call in step.calls]
    sent = Counter(call.tool for call in calls if call.status != "denied")
    changes = [tool for tool, place in world.changes() if place.conversation in world.conversations]
    return {
        "statuses": Counter(run.status for run in runs),
        "airline_calls": sum(sent[name] for name in (*READS, *WRITES)),
        "booking_changes": sum(tool in BOOKING_CHANGES for tool in changes),
        "problems": [f"{run.id}: {run.reason}" for run in runs if run.status != "accepted"],
    }


async def replay_all(runtime: af.Runtime, flow: af.Flow, world: World) -> dict[str, Any]:
    reports = [await runtime.replay(run_id, flow) for run_id in world.conversations]
    return {
        "verdicts": Counter(report.verdict for report in reports),
        "problems": [
            f"{report.run_id}: {report.differences[0].message}"
            for report in reports
            if report.differences
        ],
    }


async def summarise(options: argparse.Namespace, world: World) -> dict[str, Any]:
    flow = build_flow(world, guard=options.guard)
    async with af.open_runtime(options.store, create=not options.replay) as runtime:
        summary = await (replay_all if options.replay else run_all)(runtime, flow, world)
    return {
        "conversations": len(world.conversations),
        **summary,
        "tools_executed": world.tools_executed,
    }


def show(summary: dict[str, Any]) -> None:
    for problem in summary["problems"]:
        print(problem if problem.isprintable() else ascii(problem))
    for name, value in summary.items():
        if isinstance(value, Counter):
            print(", ".join(f"{count} {word}" for word, count in sorted(value.items())))
        elif name != "problems":
            print(value, name.replace("_", " "))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("file", type=Path, metavar="FILE", help="conversations, as JSON lines")
    parser.add_argument("--store", type=Path, default=Path(".affidavit"), metavar="DIR")
    parser.add_argument("--replay", action="store_true", help="replay the recorded runs")
    parser.add_argument("--guard", action="store_true", help="stop unconfirmed changes unsent")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    options = parser.parse_args()
    if ":/" in str(options.store):
        parser.error("--store must be a folder, since the airline's ledger is kept there too")
    try:
        conversations = read_conversations(options.file, guard=options.guard)
    except (OSError, ValueError) as error:
        parser.error(f"can't read {options.file}: {error}")
    world = World(conversations, options.store / "airline-ledger.sqlite")
    try:
        summary = trio.run(summarise, options, world)
    except af.Refusal as refusal:
        parser.error(refusal.message)
    if options.json:
        print(json.dumps(summary, indent=2))
    else:
        show(summary)
    # A rejection is the rule at work. Anything else that isn't a success is this program's failure.
    outcomes = summary["verdicts" if options.replay else "statuses"]
    expected = {"accepted", "rejected", "acceptable", "acceptable_with_warnings"}
    return 0 if outcomes.keys() <= expected else 1


if __name__ == "__main__":
    sys.exit(main())
