"""A database that comes back without a commit that a host has seen runs nothing, on any host."""

import subprocess
from contextlib import ExitStack

import pytest

import affidavit as af
from tests.postgres.servers import Postgres, programs_folder
from tests.waiting import eventually

pytestmark = pytest.mark.postgres


@pytest.fixture(scope="module")
def server(postgres_server):
    with Postgres(fast=True) as own:
        yield own


def shop(paid):
    flow = af.Flow("shop")

    @af.tool(effect="write")
    async def pay(n: int) -> None:
        paid.append(n)

    @flow.step(tools=[pay])
    async def payment(n: int) -> None:
        await pay(n)

    return flow


def client(server, program, *arguments, **options):
    command = [programs_folder() / program, f"--dbname={server.database.url()}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def dump(server, schema):
    """In two parts: the tables with their rows, and the indexes and triggers."""
    parts = ["--section=pre-data", "--section=data"], ["--section=post-data"]
    return [client(server, "pg_dump", f"--schema={schema}", *part) for part in parts]


def restore(server, schema, parts, between=lambda: None):
    drop = f"DROP SCHEMA {schema} CASCADE"
    # It may deadlock with a host's poll.
    eventually(lambda: "DROP SCHEMA" in client(server, "psql", input=drop))
    client(server, "psql", "--set=ON_ERROR_STOP=1", input=parts[0])
    between()
    client(server, "psql", "--set=ON_ERROR_STOP=1", input=parts[1])


@pytest.mark.parametrize("first", ["writer", "new host"])
@pytest.mark.parametrize("how", ["files", "dump"])
def test_every_host_finds_it_behind_and_no_write_is_repeated(server, how, first):
    schema, flow = f"{how}_{first[0]}", shop(paid := [])
    url = server.database.url(schema)
    with ExitStack() as stack:
        writer, idle = [stack.enter_context(af.open_sync_runtime(url)) for _ in range(2)]
        writer.run(flow, {"n": 1}, run_id="kept")
        copy = server.copy() if how == "files" else dump(server, schema)
        writer.run(flow, {"n": 2}, run_id="lost")
        server.put_back(copy) if how == "files" else restore(server, schema, copy)
        hosts = [writer, idle, None] if first == "writer" else [None, idle, writer]
        for host in hosts:
            with pytest.raises(af.Refusal) as refused:
                host = host or stack.enter_context(af.open_sync_runtime(url))
                host.run(flow, {"n": 2}, run_id="lost")
            assert refused.value.code == "store.behind"
    with af.open_sync_runtime(url) as reader:
        assert [run.id for run in reader.runs()] == ["kept"]
    assert paid == [1, 2]


def test_an_idle_host_that_only_saw_the_lost_commit_is_enough(server):
    url, flow = server.database.url("idle"), shop(paid := [])
    with af.open_sync_runtime(url) as idle:
        copy = server.copy()
        with af.open_sync_runtime(url) as writer:
            writer.run(flow, {"n": 1}, run_id="lost")
        idle.get("lost")
        server.put_back(copy)
        with pytest.raises(af.Refusal) as refused, af.open_sync_runtime(url) as new:
            new.run(flow, {"n": 1}, run_id="lost")
    assert (refused.value.code, paid) == ("store.behind", [1])


def test_hosts_wait_for_the_end_of_a_restore_and_go_on_if_it_lost_nothing(server):
    url, flow = server.database.url("whole"), shop(paid := [])

    def half_way():
        with pytest.raises(af.Refusal, match="being restored"), af.open_sync_runtime(url):
            pass

    with af.open_sync_runtime(url) as host:
        host.run(flow, {"n": 1})
        restore(server, "whole", dump(server, "whole"), half_way)
        assert host.run(flow, {"n": 2}).status == "accepted"
    assert paid == [1, 2]
