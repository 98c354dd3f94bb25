"""Looking for runs to remind reads no signal from before the oldest wait."""

import duckdb
import pytest

from affidavit.storage.local.session_signals import SessionSignals

TABLES = """
    CREATE TABLE events(tenant VARCHAR, run_id VARCHAR, kind VARCHAR, body JSON);
    CREATE TABLE open_runs AS
    SELECT 't' AS tenant, 'r' AS run_id, 0 AS position, 's' AS session, true AS paused,
        NULL::BIGINT AS due_us, 100 AS queued;
    CREATE TABLE open_requests AS
    SELECT 't' AS tenant, 'r' AS run_id, 101 AS position, 'paid' AS signal;
    CREATE VIEW session_signals AS
    SELECT 't' AS tenant, range AS position, 's' AS session, 'paid' AS name, range = 0 AS received,
        if(range < 100, error('an old signal was read'), range::VARCHAR) AS id
    FROM range(103);
"""


@pytest.mark.parametrize(("session", "due"), [(None, (("t", "r"),)), ("other", ())])
def test_signals_from_before_every_wait_are_not_read(session, due):
    with duckdb.connect() as connection:
        connection.execute(TABLES)
        signals = SessionSignals(connection, None, lambda index: index.table)
        assert signals.awaited(None, session, 0) == due
