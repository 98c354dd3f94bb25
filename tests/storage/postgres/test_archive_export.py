import pytest

from affidavit.storage.archive import parquet
from affidavit.storage.local import archive_export
from affidavit.storage.postgres import archive_export as exporting
from tests.postgres.stores import opened_host
from tests.storage.postgres.test_erasure import LONG, erase, sealed


@pytest.fixture
def host(postgres_url):
    with opened_host(postgres_url) as store:
        yield store


def test_a_batch_is_read_in_pages_and_copies_no_other_run(host, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_RUNS_AT_ONCE", 2)
    monkeypatch.setattr(archive_export, "BATCH_EVENTS", 15)
    runs = [sealed(host, f"run-{number}", number) for number in range(7)]
    copied, append_rows, span = [], exporting.append_rows, None

    def counting(connection, table, rows):
        copied.extend(rows)
        append_rows(connection, table, rows)

    monkeypatch.setattr(exporting, "append_rows", counting)
    for batch in (runs[:5], runs[5:]):
        span = host.export_sealed("acme", span, None, tmp_path)
        assert parquet.read_runs(tmp_path) == {run.id: run.entries for run in batch}
    assert len(copied) == sum(len(run.entries) for run in runs)


def test_a_run_that_is_erased_as_it_is_read_is_exported_as_erased(
    host, postgres_url, tmp_path, monkeypatch
):
    gone, stored_blobs = sealed(host, "gone", LONG), exporting.stored_blobs

    def then_erased(*given):
        monkeypatch.setattr(exporting, "stored_blobs", stored_blobs)
        recipes = stored_blobs(*given)
        with opened_host(postgres_url) as other:
            erase(other, "gone")
        return recipes

    monkeypatch.setattr(exporting, "stored_blobs", then_erased)
    host.export_sealed("acme", None, None, tmp_path)
    assert parquet.read_payloads(tmp_path) == ({}, {gone.output.ref})
