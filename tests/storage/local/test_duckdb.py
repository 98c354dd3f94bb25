"""What the store relies on DuckDB to do."""

import shutil
from pathlib import Path

import duckdb
import pytest

from affidavit.storage import failures
from affidavit.storage.disk import Disk


@pytest.fixture
def connection(tmp_path):
    connection = Disk().connect(tmp_path / "a.duckdb")
    connection.execute("CREATE TABLE t (text VARCHAR, data BLOB)")
    yield connection
    Disk().disconnect(connection)


def test_appended_rows_are_exact_and_belong_to_the_transaction(connection):
    rows = [("a\0é", b"\0\xff\\x41"), ("", b""), ("x", None)]
    connection.execute("BEGIN")
    with connection.appender("t") as appender:
        appender.append_rows(rows)
    assert connection.execute("FROM t").fetchall() == rows
    connection.execute("ROLLBACK")
    assert connection.execute("FROM t").fetchall() == []


def test_closing_does_not_checkpoint(connection, tmp_path):
    connection.close()
    assert (tmp_path / "a.duckdb.wal").exists()


def test_after_a_checkpoint_the_database_file_stands_alone(connection, tmp_path):
    connection.execute("INSERT INTO t VALUES ('kept', NULL)")
    Disk().checkpoint(connection)
    alone = shutil.copy(tmp_path / "a.duckdb", tmp_path / "alone.duckdb")
    with duckdb.connect(alone) as plain:
        assert plain.execute("SELECT text FROM t").fetchall() == [("kept",)]


def test_a_checkpoint_is_whole_though_a_reader_began_before_its_rows(connection, tmp_path):
    with Disk().second_connection(connection) as reader:
        for number in range(3):
            reader.execute("BEGIN; FROM t").fetchall()
            connection.execute("INSERT INTO t VALUES ('kept', NULL)")
            Disk().checkpoint(connection)
            alone = shutil.copy(tmp_path / "a.duckdb", tmp_path / f"{number}.duckdb")
            with duckdb.connect(alone) as plain:
                assert plain.execute("SELECT text FROM t").fetchall() == [("kept",)] * (number + 1)
            reader.execute("COMMIT")


def test_json_is_built_in_and_no_extension_is_fetched(connection):
    assert connection.execute("""SELECT '{"a":"b"}' ->> 'a'""").fetchall() == [("b",)]
    query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    assert connection.execute(query).fetchall() == [("false",), ("false",)]


def test_a_python_variable_never_stands_in_for_a_missing_table(connection):
    events = connection.sql("SELECT 1")  # noqa: F841
    with pytest.raises(duckdb.CatalogException):
        connection.execute("FROM events")


def test_a_full_disk_can_be_told_from_the_error(connection, tmp_path):
    if not Path("/dev/full").exists():
        pytest.skip("this system has no /dev/full")
    with pytest.raises(duckdb.Error) as caught:
        connection.execute("COPY (FROM range(9)) TO '/dev/full' (FORMAT csv, USE_TMP_FILE false)")
    assert failures.write_refusal(tmp_path, caught.value).code == "store.full"


def test_the_last_row_is_found_after_others_were_deleted(tmp_path):
    with Disk().connect(tmp_path / "a.duckdb") as connection:
        connection.execute("CREATE TABLE t (n BIGINT NOT NULL, h VARCHAR)")
        connection.execute("INSERT INTO t SELECT range, 'x' FROM range(1, 30); CHECKPOINT")
        connection.execute("DELETE FROM t WHERE n > 5; INSERT INTO t VALUES (6, 'x')")
        assert connection.execute("FROM t ORDER BY n DESC LIMIT 1").fetchall() == [(6, "x")]
