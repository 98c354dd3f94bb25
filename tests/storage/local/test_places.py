"""The table `run_places` makes reading a run cheap, and can't change what is read."""

import re

import pytest

from affidavit.contracts.payloads import refs_in
from affidavit.storage.local.tables import events, payloads
from affidavit.storage.migrations.runner import shipped
from tests.storage.records import Run, opened, sql


@pytest.fixture
def runs(path):
    """Sealed and open runs over several flushes, all of which share their first payload."""
    made = [Run(f"order-{number}") for number in range(6)]
    with opened(path) as store:
        for number, run in enumerate(made):
            for value in ("shared", f"{number}a", f"{number}b"):
                run.step(store, value, sync=False)
                store.flush_journal()
            if number % 3:
                store.write([run.event("run.sealed")], [])
    return made


def refs_of(run):
    return {ref for entry in run.entries for ref in refs_in(entry.body)}


def test_a_sealed_run_is_read_from_its_own_positions(path, runs, monkeypatch):
    stretches, scans = [], []
    entries_of, located = events.entries_of, payloads._located

    def counted_entries(connection, tenant, run_ids, positions):
        stretches.extend([positions] if run_ids else [])
        return entries_of(connection, tenant, run_ids, positions)

    def counted_keys(connection, keys, within=None):
        scans.extend(keys if within is None else ())
        return located(connection, keys, within)

    monkeypatch.setattr(events, "entries_of", counted_entries)
    monkeypatch.setattr(payloads, "_located", counted_keys)
    with opened(path) as store:
        for run in (runs[2], runs[4]):
            assert store.entries_of("acme", [run.id]) == {run.id: run.entries}
            assert store.payloads("acme", refs_of(run)).keys() == refs_of(run)
    assert list(map(len, stretches)) == [4, 4]
    assert len(scans) == 1  # For the shared payload, the first time.


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM run_places",
        "DELETE FROM run_places WHERE last_event % 2 = 0",
        "UPDATE run_places SET first_event = first_event + 1, first_payload = first_payload + 1",
        "UPDATE run_places SET last_event = last_event - 1, last_payload = last_payload - 1",
        "UPDATE run_places "
        "SET first_event = 1, last_event = 2, first_payload = 9, last_payload = 1",
        "UPDATE run_places "
        "SET first_event = -9223372036854775808, last_event = 9223372036854775807",
        "UPDATE run_places SET first_payload = -9223372036854775808, last_payload = 1e18",
    ],
)
def test_wrong_places_hide_nothing(path, runs, edit):
    sql(path, edit)
    with opened(path) as store:
        runs[0].step(store, "only in the journal")
        for run in runs:
            assert store.entries_of("acme", [run.id]) == {run.id: run.entries}
            assert store.payloads("acme", refs_of(run)).keys() == refs_of(run)
        assert store.entries_of("acme", [run.id for run in runs]) == {r.id: r.entries for r in runs}


def test_an_upgrade_gives_older_runs_the_places_that_a_flush_would_have(path, runs):
    query = (
        "SELECT key, min(first_event), max(last_event) FROM run_places GROUP BY key ORDER BY key"
    )
    flushed = sql(path, query)
    made = re.findall(r"CREATE (TABLE|VIEW) (\w+)", shipped()[2])
    sql(path, "".join(f"DROP {kind} {name};" for kind, name in made) + shipped()[2])
    assert sql(path, query) == flushed


def test_an_upgrade_leaves_a_users_table_of_places_alone(tmp_path):
    path = tmp_path / "older"
    with opened(path, migrations=shipped()[:2]):
        pass
    sql(path, "CREATE TABLE places AS SELECT 'Oslo' AS city")
    with opened(path) as store:
        Run("r").step(store, "value")
    assert sql(path, "FROM places") == [("Oslo",)]


def test_a_store_of_format_2_from_before_the_table_does_without(tmp_path):
    path = tmp_path / "older"
    views = shipped()[2][shipped()[2].index("CREATE OR REPLACE VIEW") :]
    run = Run("r")
    with opened(path, migrations=(*shipped()[:2], views)) as store:
        run.step(store, "before")
    with opened(path) as store:
        run.step(store, "after")
        assert store.audit(None).problems == ()
        assert store.entries_of("acme", ["r"]) == {"r": run.entries}
