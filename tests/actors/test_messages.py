"""What the actors send each other, and the tables that they share."""

import copy
import inspect
import re
from datetime import datetime
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import MappingProxyType
from typing import get_args

import attrs
import pytest

import affidavit as af
from affidavit.actors.mail import messages, store_messages
from affidavit.actors.mail.channels import Inbox, Reply, Snapshot
from affidavit.actors.mail.purse import Purse
from affidavit.actors.planner import actor as planner
from affidavit.contracts.matching.history import NO_HISTORY
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.record import transitions as t

pytestmark = pytest.mark.anyio

ATOMS = (type(None), str, bytes, int, float, Decimal, Enum)
OPAQUE = (Reply, Snapshot, Purse, PurePath, datetime, inspect.Signature)
"""The way back, what hands out only copies, a semaphore, and the library's immutable classes."""
USERS_CODE = {"call", "annotation", "returns", "variadics", "types", "raises", "preset"}
"""The fields of a program that hold the user's functions and annotations."""


def mutable_parts(value, path):
    if isinstance(value, ATOMS + OPAQUE) or inspect.isfunction(value):
        return
    if isinstance(value, tuple | frozenset):
        parts = [("[]", item) for item in value]
    elif isinstance(value, MappingProxyType):
        parts = [("[]", item) for item in value.items()]
    elif attrs.has(type(value)) and is_frozen(value):
        skipped = USERS_CODE if type(value).__module__ == Program.__module__ else ()
        names = [f.name for f in attrs.fields(type(value)) if f.name not in skipped]
        parts = [("." + name, getattr(value, name)) for name in names]
    else:
        yield f"{path} is a {type(value).__name__}"
        return
    for name, part in parts:
        yield from mutable_parts(part, path + name)


def is_frozen(value):
    return inspect.getattr_static(type(value), "__setattr__") is vars(af.Run)["__setattr__"]


def test_the_walk_finds_a_list_deep_in_a_frozen_value():
    assert list(mutable_parts((af.Coverage(checked=([],)),), "")) == ["[].checked[] is a list"]


@pytest.mark.parametrize("module", [messages, store_messages])
def test_every_kind_of_message_is_frozen_and_declares_nothing_mutable(module):
    own = [cls for cls in vars(module).values() if isinstance(cls, type) and attrs.has(cls)]
    assert len(own) > 10
    assert [cls for cls in own if not is_frozen(object.__new__(cls))] == []
    fields = [f"{cls.__name__}.{f.name}: {f.type}" for cls in own for f in attrs.fields(cls)]
    assert [field for field in fields if re.search(r"\b(list|dict|set|deque)\[", field)] == []


def test_the_planner_has_a_handler_for_every_message_that_it_can_be_sent():
    assert planner._HANDLERS.keys() == set(get_args(messages.ToPlanner))
    assert planner._STEP_HANDLERS.keys() == set(get_args(messages.FromStep))


def test_a_snapshot_changes_with_neither_its_source_nor_its_copies():
    source = [[1]]
    snapshot = Snapshot(source, copy.deepcopy)
    source[0].append(2)
    snapshot.copy()[0].append(3)
    assert snapshot.copy() == [[1]]


async def test_all_real_traffic_is_deeply_frozen_and_never_changes(runtime, monkeypatch, tmp_path):
    traffic = []
    for carrier, name in ((Inbox, "send"), (Inbox, "offer"), (Reply, "send")):
        real = getattr(carrier, name)

        def spy(self, message, send=real):
            traffic.append((message, repr(message)))
            return send(self, message)

        monkeypatch.setattr(carrier, name, spy)

    @af.tool(effect="write", approval=True, reserve=af.Cost(usd="0.01"))
    async def pay(lines: list) -> dict:
        return {"lines": lines}

    child = af.Flow("child")
    child.step(lambda: [1], id="one")
    flow = af.Flow("busy", budget=af.Budget(usd="1", seconds=60))

    @flow.step(tools=[pay])
    async def agent(ctx: af.Context, lines: list):
        await ctx.run(child)
        await ctx.artifact(lines, name="lines")
        await ctx.evidence("counted", passed=True)
        return [ctx.now(), await ctx.ask("why?"), await pay(lines)]

    @flow.guard(tools=[pay])
    def allowed(call, calls):
        return True

    @flow.check
    def fine(agent: af.Calls):
        return af.Finding(True, "fine")

    run = await runtime.run(flow, {"lines": [{"a": 1}]})
    await runtime.answer(run.id, ["because"], by="ops")
    [request] = (await runtime.resume(run.id, flow)).waiting_on
    await runtime.approve(run.id, by="ops", request=request.id)
    assert (await runtime.resume(run.id, flow)).status == "accepted"
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert (await runtime.experiment(flow, budget=af.Budget(calls=1))).counts["same"] == 1
    await runtime.fork(run.id, flow)
    await runtime.runs()
    await runtime.audit()
    await runtime.run(flow, {"lines": []}, mode="dry-run", simulators={pay: {"lines": [1]}})
    await runtime.cancel((await runtime.run(flow, {"lines": []})).id)
    await runtime.rejudge(run.id, af.Policy())
    await runtime.activity()
    await runtime.export(run.id, tmp_path / "packet.zip")
    await runtime.backup(tmp_path / "backup")
    await runtime.archive(tmp_path / "archive")
    await runtime.erase(run_id=run.id, by="ops", archive=tmp_path / "archive")
    kinds = {type(message).__name__ for message, _ in traffic}
    assert kinds >= {"Start", "RunStep", "FromPass", "RunCheck", "RunGuards", "Batch", "Commit"}
    assert {p for sent, _ in traffic for p in mutable_parts(sent, type(sent).__name__)} == set()
    assert [type(sent) for sent, text in traffic if repr(sent) != text] == []


async def test_only_a_later_pass_is_sent_a_history(runtime, monkeypatch, bank, paying, carry_on):
    histories, send = [], Inbox.send

    def spy(inbox, message):
        if isinstance(message, messages.RunStep):
            histories.append(message.history)
        return send(inbox, message)

    monkeypatch.setattr(Inbox, "send", spy)
    flow = paying(bank.tool(approval=True), 5)
    await carry_on(runtime, await runtime.run(flow), flow)
    assert [history is NO_HISTORY for history in histories] == [True, False]


def allowed_from(check, statuses, kind):
    """The tables look only at an event's class."""
    legal = set()
    for status in statuses:
        try:
            check(status, object.__new__(kind))
        except t.IllegalEvent:
            continue
        legal.add(status)
    return legal


@pytest.mark.parametrize("kind", e.EVENT_CLASSES.values())
def test_nothing_happens_to_a_sealed_run(kind):
    assert allowed_from(t.check_run, af.Status, kind) <= {"running", "waiting", "interrupted"}


def test_work_starts_only_in_a_running_run_but_a_late_receipt_is_kept():
    for kind in (e.StepStarted, e.CallIntent, e.ChildStarted):
        assert allowed_from(t.check_run, af.Status, kind) == {"running"}
    assert allowed_from(t.check_run, af.Status, e.RunResumed) == {"waiting", "interrupted"}
    assert "waiting" in allowed_from(t.check_run, af.Status, e.CallReceipt)


def test_a_step_that_has_ended_never_starts_or_ends_again():
    statuses = (None, *af.StepStatus)
    assert allowed_from(t.check_step, statuses, e.StepStarted) == {None, "suspended", "retrying"}
    for kind in (e.StepFinished, e.StepFailed, e.StepSuspended):
        assert allowed_from(t.check_step, statuses, kind) == {"running"}


def test_a_receipt_needs_an_intent_and_is_final():
    statuses = (None, *af.CallStatus)
    assert allowed_from(t.check_call, statuses, e.CallReceipt) == {"sent", "unknown", "void"}
    assert "sent" not in allowed_from(t.check_call, statuses, e.CallIntent)
    for kind in t.CALL_FROM:
        assert not allowed_from(t.check_call, statuses, kind) & {"returned", "denied"}
