"""What becomes of the commits of a run that another host has taken."""

from collections.abc import Callable, Iterator

from attrs import evolve

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.store_access import RecentPayloads
from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Payload, refs_in
from affidavit.contracts.record.chain import read_event
from affidavit.contracts.record.events import CallReceipt
from affidavit.contracts.record.requests import LateReceipt
from affidavit.storage.protocols import ForwardedRequest, Undelivered


def without_lost(commit: sm.Commit, is_lost: Callable[[RunKey], bool]) -> sm.Commit:
    """It keeps every ack. `acknowledge` decides what each is told."""
    entries = tuple(entry for entry in commit.entries if not is_lost(entry[:2]))
    named = {(entry.tenant, ref) for entry in entries for ref in refs_in(entry.body)}
    payloads = tuple(each for each in commit.payloads if (each[0], each[1].ref) in named)
    return evolve(commit, entries=entries, payloads=payloads)


def late_receipts(
    commit: sm.Commit, is_lost: Callable[[RunKey], bool], recent: RecentPayloads
) -> Iterator[Undelivered]:
    offered = {payload.ref: payload for _, payload in commit.payloads}
    for entry in commit.entries:
        if entry.kind == CallReceipt.kind and is_lost(entry[:2]):
            receipt = read_event(entry)
            assert isinstance(receipt, CallReceipt)
            data = recent.get(entry.tenant, receipt.result)
            if result := offered.get(receipt.result) or (data and Payload(receipt.result, data)):
                yield Undelivered(ForwardedRequest(*entry[:2], LateReceipt(receipt), (result,)))


def acknowledge(ack: sm.Ack, is_lost: Callable[[RunKey], bool], leased_until: float) -> None:
    """No call of a lost run may start, and no one may be shown a record that wasn't stored."""
    if ack.intent and not isinstance(ack.value, sm.Withheld):
        ack.reply.send(sm.Leased(ack.value, 0.0 if is_lost(ack.intent[:2]) else leased_until))
    elif ack.reports and is_lost(ack.reports):
        ack.reply.fail(sm.taken_run(ack.reports))
    else:
        ack.reply.send(ack.value)
