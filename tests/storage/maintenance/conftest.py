import secrets
from contextlib import closing

import duckdb
import pytest

import affidavit as af
from tests.storage.either import sql


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture
def echo():
    flow = af.Flow("echo")

    @flow.step
    async def said(words: list[str]) -> list[str]:
        return [*words, "!"]

    return flow


@pytest.fixture
def sent():
    return []


@pytest.fixture
def pay(sent):
    """Waits for approval."""

    @af.tool(effect="write", approval=True)
    async def send(words: list[str]) -> int:
        sent.append(words)
        return len(words)

    flow = af.Flow("pay")

    @flow.step(tools=[send])
    async def paid(words: list[str]) -> int:
        return await send(words)

    return flow


@pytest.fixture
def words():
    """One that is kept in the database, one as a shared piece, and one as a file."""
    return lambda: [secrets.token_hex(size) for size in (16, 2_000, 40_000)]


@pytest.fixture
def traces():
    """The words that any file under a folder holds, as it is or once DuckDB has unpacked it."""

    def find(folder, words, *, closed=True):
        if isinstance(folder, str):  # The files of a server are out of reach.
            held = [content for (content,) in sql(folder, "SELECT content FROM payloads")]
            return [word for word in words if any(word.encode() in data for data in held)]
        held = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
        for file in folder.rglob("store.duckdb") if closed else ():
            with closing(duckdb.connect(file, read_only=True)) as db:
                held += [data or b"" for (data,) in db.sql("SELECT data FROM payloads").fetchall()]
        return [word for word in words if any(word.encode() in data for data in held)]

    return find
