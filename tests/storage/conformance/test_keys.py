from affidavit.contracts.once.table import Holder
from affidavit.contracts.record import events as e
from affidavit.contracts.vocabulary import KeyState
from tests.storage.records import Run, payload

KEY, RESULT = "a" * 64, payload("done").ref


def holder(store, tenant="acme"):
    return store.holders([(tenant, KEY)])[tenant, KEY]


def claim(store, run_id):
    run = Run(run_id)
    store.write([run.started(), run.record(e.KeyClaimed(KEY, "call", "s", "same"))], [])
    return run


def test_the_first_claim_holds_a_key_however_many_follow(opened):
    with opened() as store:
        first = claim(store, "first")
        for number in range(40):
            claim(store, f"later-{number}")
            assert (holder(store).run_id, holder(store).awaited) == ("first", True)
        store.write([first.record(e.KeyChanged(KEY, "call", KeyState.HAPPENED, RESULT))], [])
    with opened() as store:
        found = holder(store)
        assert (found.state, found.result, found.reused) == ("happened", RESULT, False)
        claim(store, "again")
        assert (holder(store).writer, holder(store).reused) == ("first", True)
        assert holder(store, "rival") == Holder()
        assert not store.is_erased("acme", "first")
        assert not store.is_restored("acme")


def test_a_run_that_waits_for_a_key_is_unblocked_once_that_is_free(store):
    first, second = claim(store, "first"), claim(store, "second")
    store.write([second.event("request.opened", id="a", request_kind="once", once_key=KEY)], [])
    assert store.unblocked_runs(None, 0) == ()
    store.write([first.record(e.KeyChanged(KEY, "call", KeyState.FREE))], [])
    assert store.unblocked_runs(None, 0) == (("acme", "second"),)
    assert store.unblocked_runs(("rival",), 0) == ()
