"""Signals, labels and sessions are taken up to their limits and no further, by any way in."""

from contextlib import ExitStack

import pytest

import affidavit as af
from affidavit.cli.main import invoke
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.storage import sessions
from tests.fuzz.desk import FLOW, commits
from tests.host.ui.serving import serving

HI = {"what": "hi"}
TAKE_A_NAME = [
    lambda host, name: host.run(FLOW, HI, session=name),
    lambda host, name: host.run(FLOW, HI, labels={name: "v"}),
    lambda host, name: host.run(FLOW, HI, labels={"k": name}),
    lambda host, name: host.signal("question", name),
    lambda host, name: host.signal_session("chat", name),
    lambda host, name: host.signal_session(name, "paid"),
    lambda host, name: host.set_quota(af.Quota(name, calls=9, where={name: name}), by="ops"),
    lambda host, name: host.session_items(name),
    lambda host, name: host.requests(session=name),
]


def labels(count):
    return {f"k{n}": "v" for n in range(count)}


def refused(act, *arguments, match, **options):
    with commits() as seen, pytest.raises(af.Refusal, match=match):
        act(*arguments, **options)
    assert seen == []


def test_a_name_has_256_characters_and_a_longer_one_is_not_searched_for_secrets(host, monkeypatch):
    searched, redact = [], Redactor.redact_text
    monkeypatch.setattr(
        Redactor, "redact_text", lambda self, text: searched.append(text) or redact(self, text)
    )
    for take in TAKE_A_NAME:
        take(host, "é" * 256)
        refused(take, host, "é" * 257, match="1 to 256")
    assert "é" * 256 in searched and "é" * 257 not in searched
    refused(host.run, FLOW, HI, labels=labels(33), match="limit of 32")
    assert "k0" not in searched
    assert host.run(FLOW, HI, labels=labels(32)).labels == labels(32)


def test_the_command_line_and_the_viewer_have_the_same_limits(host, own_store, capfd):
    def status(*words):
        with ExitStack() as streams:
            return invoke([*words, "--store", str(own_store)], streams)

    with serving(own_store) as viewer:
        for more, exit_status, http_status in ((0, 0, 200), (1, 2, 400)):
            name, pairs = "n" * (256 + more), [f"{key}=v" for key in labels(32 + more)]
            for words in (
                ["signal", "question", name],
                ["signal", "--session", name, "paid"],
                ["list", "--label", f"k={name}"],
                ["list", *(f"--label={pair}" for pair in pairs)],
            ):
                assert status(*words) == exit_status
            for query in ({"session": name}, {"label": f"{name}=v"}, {"label": pairs}):
                assert viewer.get("./", params=query).status_code == http_status


def test_a_signals_value_is_one_payload(host, own_store):
    with af.open_sync_runtime(own_store, limits=af.Limits(max_payload_bytes=4096)) as strict:
        for send, to in ((strict.signal, "question"), (strict.signal_session, "chat")):
            send(to, "other", "x" * 4094)
            refused(send, to, "other", "x" * 4095, match="limit of 4,096 bytes")


def test_a_full_session_takes_a_signal_again_once_a_run_has_received_one(host, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSION_SIGNALS", 2)
    for key in "abb":
        host.signal_session("full", "paid", key, idempotency_key=key)
    with pytest.raises(af.Refusal, match="2 signals that no run has received"):
        host.signal_session("full", "paid", "refused")
    received = host.run(FLOW, {"what": "signal"}, session="full").outputs["work"]
    host.signal_session("full", "paid", "c")
    for _ in range(2):
        received += host.run(FLOW, {"what": "signal"}, session="full").outputs["work"]
    assert received == ["a", "b", "c"]


def test_an_append_has_10_000_items(host):
    async def append(ctx: af.Context, count: int) -> None:
        await ctx.session.append(*[0] * count)

    flow = af.Flow("appends")
    flow.step(append)
    runs = [host.run(flow, {"count": count}, session="long") for count in (10_000, 10_001)]
    assert (runs[0].status, runs[1].failure.code) == ("accepted", "value.limit")
    assert len(host.session_items("long")) == 10_000
