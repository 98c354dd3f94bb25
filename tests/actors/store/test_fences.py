"""Whose commits of a run the holder takes, when messages of several owners cross."""

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.store.mailboxes import Mailboxes
from affidavit.actors.store.peers import Peers
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import next_entry

KEY = "default", "run"


def commit_by(peer):
    return sm.Commit((next_entry(None, *KEY, e.RunResumed(), 0, ()),), (), peer=peer)


def test_a_dead_owners_late_load_does_not_take_the_run_from_the_next():
    peers = Peers(Mailboxes())
    peers.fence(KEY, peer=2, claimed_us=20)
    peers.fence(KEY, peer=1, claimed_us=10)
    assert (peers.is_fenced(commit_by(2)), peers.is_fenced(commit_by(1))) == (False, True)


def test_a_stored_commit_of_a_former_owner_fences_no_one():
    peers = Peers(Mailboxes())
    peers.fence(KEY, peer=2, claimed_us=20)
    assert not peers.is_fenced(peers.without_taken_runs(commit_by(1)))
