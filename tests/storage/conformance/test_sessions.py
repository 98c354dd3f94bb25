from affidavit.contracts.record import events as e
from affidavit.contracts.sessions import Append
from tests.storage.records import Run, payload

REF = payload(1).ref


def numbers(entries):
    return [Append.of(entry).event.number for entry in entries]


def test_appends_are_read_whole_and_back_to_the_last_replace(store):
    for number, (items, replace) in enumerate([(1, False), (1, True), (2, False), (1, False)]):
        run = Run(f"r{number}")
        run.started(session="chat")
        run.record(e.SessionAppended("chat", "s", number, (REF,) * items, replace))
        run.record(e.SessionAppended("chat", "s", 9, (REF,), private=True))
        store.write(run.entries, [])
    assert [store.session_length(tenant, "chat") for tenant in ("acme", "rival")] == [4, 0]
    assert numbers(store.latest_appends("acme", "chat", None, None)) == [1, 2, 3]
    assert numbers(store.latest_appends("acme", "chat", 2, None)) == [2, 3]
    assert numbers(store.latest_appends("acme", "chat", None, 1)) == [0]
    assert numbers(store.appends_at("acme", "chat", ((0, 1), (2, 4)))) == [0, 2, 3]
    assert store.appends_at("rival", "chat", ((0, 1),)) == ()


def test_a_signal_is_kept_once_until_it_is_received_and_wakes_who_waits_for_it(store):
    run = Run("r")
    run.started(session="chat")
    run.event("session.queued", session="chat")
    run.event("request.opened", id="a", request_kind="signal", signal="paid")
    run.event("run.paused", status="waiting", due_us=2 * 10**15)
    store.write(run.entries, [])
    other, paid = (e.SessionSignalled("chat", name, name, REF) for name in ("other", "paid"))
    store.write([first := store.signal_entry("acme", other, 1)], [])
    assert store.awaiting_signals(None, None, 0) == ()
    store.write([second := store.signal_entry("acme", paid, 2)], [])
    assert store.unreceived_signals("acme", "chat") == (first, second)
    assert store.unreceived_signals("rival", "chat") == ()
    assert store.awaiting_signals(None, None, 0) == (("acme", "r"),)
    assert store.awaiting_signals(("acme",), "chat", 0) == (("acme", "r"),)
    for unlike in ((("rival",), None, 0), (None, "other", 0), (None, None, 2 * 10**15)):
        assert store.awaiting_signals(*unlike) == ()
    store.write([run.record(e.SessionReceived("paid"))], [])
    assert store.unreceived_signals("acme", "chat") == (first,)
    assert store.signal_entry("acme", paid, 3) is None
    assert store.signal_entry("rival", paid, 3) is not None
