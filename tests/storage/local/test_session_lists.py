"""A session's items come from events, whatever is done to the index."""

import shutil

import duckdb
import pytest

import affidavit as af
from tests.host.runtime.sessions.chats import CHAT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    store = tmp_path_factory.mktemp("sessions") / "store"
    with af.open_sync_runtime(store) as runtime:
        runtime.signal_session("s", "paid")
        for session, item in ("sa", "sb", "tx"):
            runtime.run(CHAT, {"say": [item]}, session=session)
    return store


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ("UPDATE session_appends SET number = 1 - number WHERE session = 's'", ["a", "b"]),
        ("UPDATE session_appends SET session = 's', number = 2 WHERE session = 't'", None),
        ("DELETE FROM session_appends WHERE number = 0", None),
        ("DELETE FROM session_appends WHERE number = 1", ["a"]),
        ("DELETE FROM session_signals", ["a", "b"]),
        ("UPDATE events SET at_us = 0 WHERE kind = 'session.appended'", None),
    ],
)
def test_no_change_gives_other_items_and_an_audit_finds_each(recorded, tmp_path, change, read):
    store = shutil.copytree(recorded, tmp_path / "store")
    with duckdb.connect(store / "store.duckdb") as connection:
        connection.execute(change)
    with af.open_sync_runtime(store) as runtime:
        if read is None:
            with pytest.raises(af.Refusal, match="can't be trusted"):
                runtime.session_items("s")
        else:
            assert runtime.session_items("s") == read
        assert not runtime.audit().ok
