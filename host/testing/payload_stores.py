"""What a `PayloadStore` must do."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import shake_128
from uuid import uuid4

from attrs import frozen

from affidavit.contracts.names import MAX_NAME_LENGTH
from affidavit.contracts.payloads import Ref, ref_of
from affidavit.storage.protocols import PayloadStore

_MORE_THAN_A_PAGE = 1_001
"""Object stores list and delete a thousand at a time."""


def check_payload_store(connect: Callable[[], PayloadStore]) -> None:
    """Raise one `AssertionError` that names every rule that a payload store breaks.

    Each call of `connect` must give a new handle on the same storage. Use storage that holds
    nothing you need. No check can see whether `put` would survive a power cut.
    """
    broken = []
    for rule in _RULES:
        try:
            rule(_Trial(connect, connect(), f"check-{uuid4().hex[:12]}"))
        except Exception as error:
            how = str(error) if isinstance(error, _Broken) else f"it raised {error!r}"
            broken.append(f"- {rule.__name__.strip('_').replace('_', ' ')}: {how}")
    if broken:
        raise AssertionError("\n".join(["The payload store breaks these rules:", *broken]))


class _Broken(Exception):
    """In place of `assert`, which `python -O` removes."""


@frozen
class _Trial:
    connect: Callable[[], PayloadStore]
    store: PayloadStore
    tenant: str


def _blobs(*contents: bytes) -> dict[Ref, bytes]:
    return {ref_of(data): data for data in contents}


def _expect(
    store: PayloadStore, tenant: str, blobs: Mapping[Ref, bytes], *, without: Mapping[Ref, bytes]
) -> None:
    got = store.get(tenant, [*without, *blobs])
    if got.keys() != blobs.keys():
        raise _Broken(f"get gave {_against(set(got), set(blobs))}")
    if any(type(got[ref]) is not bytes or got[ref] != data for ref, data in blobs.items()):
        raise _Broken("get gave something other than the bytes that were put")
    if (listed := set(store.list(tenant))) != blobs.keys():
        raise _Broken(f"list gave {_against(listed, set(blobs))}")


def _against(found: set[Ref], expected: set[Ref]) -> str:
    return f"{len(found - expected)} that it shouldn't, and left out {len(expected - found)}"


def _round_trip(store: PayloadStore, tenant: str, blobs: Mapping[Ref, bytes]) -> None:
    store.put(tenant, blobs)
    _expect(store, tenant, blobs, without={})
    store.delete(tenant, set(blobs))
    _expect(store, tenant, {}, without=blobs)


def _bytes_come_back_exactly(trial: _Trial) -> None:
    blobs = _blobs(b"", b" a\r\n\0\n", bytes(range(256)), shake_128().digest(17 << 20))
    _round_trip(trial.store, trial.tenant, blobs)


def _what_is_absent_is_no_error(trial: _Trial) -> None:
    store, tenant, absent = trial.store, trial.tenant, _blobs(b"absent")
    _expect(store, tenant, {}, without=absent)
    _expect(store, tenant, {}, without={})
    store.delete(tenant, list(absent))


def _putting_again_is_no_error(trial: _Trial) -> None:
    trial.store.put(trial.tenant, _blobs(b"twice"))
    _round_trip(trial.store, trial.tenant, _blobs(b"twice", b"once"))


def _delete_removes_only_what_it_names(trial: _Trial) -> None:
    store, tenant, kept, gone = trial.store, trial.tenant, _blobs(b"kept"), _blobs(b"gone")
    store.put(tenant, kept | gone)
    store.delete(tenant, [])
    store.delete(tenant, [ref_of(b"absent"), *gone])
    _expect(store, tenant, kept, without=gone)
    store.delete(tenant, list(kept))


def _deleted_bytes_can_be_put_again(trial: _Trial) -> None:
    for _ in range(2):
        _round_trip(trial.store, trial.tenant, _blobs(b"again"))


def _tenants_are_kept_apart(trial: _Trial) -> None:
    store, stem, both = trial.store, trial.tenant, _blobs(b"both")
    endings = ("", "2", "/a", "/A", "_a", "/a/", "/b/../a", "%2Fa", " ", "%", "*", "'é\"", "'e\"")
    names = [stem + ending for ending in endings]
    names += [stem.ljust(MAX_NAME_LENGTH - 1, "ß") + last for last in "12"]
    own = {name: _blobs(name.encode()) for name in names}
    every = both | _blobs(*(name.encode() for name in names))
    for name in names:
        store.put(name, own[name] | both)
    # Each is looked at after those before it have deleted every blob by name.
    for name in names:
        _expect(store, name, own[name] | both, without=every)
        store.delete(name, list(every))


def _changes_are_seen_through_a_new_handle(trial: _Trial) -> None:
    blobs = _blobs(b"durable")
    trial.store.put(trial.tenant, blobs)
    _expect(trial.connect(), trial.tenant, blobs, without={})
    trial.store.delete(trial.tenant, list(blobs))
    _expect(trial.connect(), trial.tenant, {}, without=blobs)


def _long_batches_are_whole(trial: _Trial) -> None:
    _round_trip(trial.store, trial.tenant, _blobs(*(b"%d" % n for n in range(_MORE_THAN_A_PAGE))))


def _calls_can_come_from_any_thread(trial: _Trial) -> None:
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_round_trip, trial.store, trial.tenant, _blobs(b"thread")).result()


_RULES = (
    _bytes_come_back_exactly,
    _what_is_absent_is_no_error,
    _putting_again_is_no_error,
    _delete_removes_only_what_it_names,
    _deleted_bytes_can_be_put_again,
    _tenants_are_kept_apart,
    _changes_are_seen_through_a_new_handle,
    _long_batches_are_whole,
    _calls_can_come_from_any_thread,
)
