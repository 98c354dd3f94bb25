import re

import httpx
import pytest

import affidavit as af
from affidavit.contracts.secrets import redactor

pytestmark = pytest.mark.anyio

MOST = 50_000
LONG = "start " + "x y " * 400_000 + "end"
MARK = re.compile(r"\[([\d,]+) characters cut here, hash [0-9a-f]{16}\]")


def failing(error):
    flow = af.Flow("failing")

    @flow.step
    async def step() -> None:
        raise error

    return flow


def assert_cut(text, whole=LONG):
    """Both ends are there, and the mark accounts for all between them."""
    head, count, tail = MARK.split(text[text.index(whole[:6]) :])
    assert len(text) <= MOST and whole.startswith(head) and whole.endswith(tail) and tail
    assert len(head) + int(count.replace(",", "")) + len(tail) == len(whole)


class Watched(af.FolderPayloadStore):
    read_bytes = 0

    def for_store(self, store_id):
        return self  # A copy would have a count of its own.

    def get(self, tenant, refs):
        found = super().get(tenant, refs)
        self.read_bytes += sum(map(len, found.values()))
        return found


async def test_a_steps_error_is_cut_and_says_where(runtime):
    run = await runtime.run(failing(ValueError(LONG)))
    assert_cut(run.failure.message)
    assert "in step" in run.failure.traceback and len(run.failure.traceback) <= MOST
    assert (await runtime.runs())[0].failure == run.failure


async def test_a_text_at_the_bound_is_kept_whole(runtime):
    text = "é" * (MOST - len("ValueError: "))
    assert (await runtime.run(failing(ValueError(text)))).failure.message.endswith(f": {text}")


async def test_findings_narratives_and_evidence_are_cut(runtime):
    flow, seen = af.Flow("wordy"), {}

    @flow.step
    async def step(ctx: af.Context) -> int:
        seen["artifact"] = await ctx.artifact(1, narrative=LONG)
        seen["evidence"] = await ctx.evidence("proof", passed=True, detail=LONG)
        return 1

    @flow.check
    def wordy(step: int) -> af.Finding:
        return af.Finding(False, LONG)

    run = await runtime.run(flow)
    assert_cut(next(found.reason for found in run.findings if found.rule == "wordy"))
    assert_cut((await runtime.artifact(seen["artifact"].id)).narrative)
    assert_cut(seen["evidence"].detail)


async def test_no_part_of_a_secret_is_left_at_a_cut(store):
    secret = "QZ" * 20
    async with af.open_runtime(store, secrets={"KEY": secret}) as runtime:
        for shift in range(0, 40, 13):
            run = await runtime.run(failing(ValueError("." * shift + f"{secret} " * 9_000)))
            for text in (run.failure.message, run.failure.traceback):
                assert MARK.search(text) and not re.search("Q|Z", text)
                assert text.count("[redacted") == text.count("[redacted:KEY]")


async def test_a_step_gets_the_same_bounded_copy_on_every_pass(runtime):
    class ApiError(Exception):
        pass

    flow, copies, huge = af.Flow("catching"), [], "z" * 9 * 2**20

    @af.tool(effect="read")
    async def fetch() -> None:
        error = ApiError(LONG)
        error.status, error.body, error.dump, error.rows = 502, LONG, huge, [huge]
        raise error from KeyError(LONG)

    @flow.step(tools=[fetch])
    async def step(ctx: af.Context) -> None:
        try:
            await fetch()
        except ApiError as error:
            with pytest.raises(Exception, match="rows"):
                _ = error.rows
            copies.append((error.args, error.__cause__.args, error.status, error.body, error.dump))
        await ctx.ask("Go on?")

    run = await runtime.run(flow)
    await runtime.answer(run.id, "yes", by="ops")
    assert (await runtime.resume(run.id, flow)).status == "accepted"
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert copies == [copies[0]] * 3
    (text,), (cause,), status, body, dump = copies[0]
    assert (status, body, cause) == (502, LONG, text)
    assert_cut(text)
    assert_cut(dump, huge)


async def test_a_group_of_long_errors_keeps_every_member_within_a_bound(runtime):
    flow = af.Flow("grouped")

    @af.tool(effect="read")
    async def fetch() -> None:
        raise ExceptionGroup("all", [ValueError(f"{n} {LONG[:40_000]}") for n in range(200)])

    @flow.step(tools=[fetch])
    async def sizes() -> list:
        try:
            await fetch()
        except ExceptionGroup as group:
            return [len(str(e)) for e in group.exceptions if type(e) is ValueError]

    found = (await runtime.run(flow)).outputs["sizes"]
    assert len(found) == 200 and found[0] > 40_000 and found[-1] <= 2_000


async def test_a_replay_tells_apart_errors_that_differ_only_in_what_was_cut(runtime):
    run = await runtime.run(failing(ValueError(f"{LONG} a {LONG}")))
    same = await runtime.replay(run.id, failing(ValueError(f"{LONG} a {LONG}")))
    other = await runtime.replay(run.id, failing(ValueError(f"{LONG} b {LONG}")))
    assert (len(same.differences), len(other.differences)) == (0, 1)


async def test_a_response_with_a_large_body_keeps_no_message_from_a_listing(runtime):
    request = httpx.Request("GET", "http://127.0.0.1/")
    response = httpx.Response(502, content=bytes(2 * 2**20), request=request)
    await runtime.run(failing(httpx.HTTPStatusError("502", request=request, response=response)))
    assert (await runtime.runs())[0].failure.message.endswith("HTTPStatusError: 502")


async def test_a_listing_does_not_read_a_text_that_was_stored_whole(store, tmp_path, monkeypatch):
    with monkeypatch.context() as as_in_format_1:
        as_in_format_1.setattr(redactor, "bounded", lambda data: data)
        async with af.open_runtime(store, payload_store=Watched(tmp_path / "blobs")) as runtime:
            run = await runtime.run(failing(ValueError(LONG)))
            await runtime.run(failing(ValueError(LONG[-70_000:])))
    watched = Watched(tmp_path / "blobs")
    async with af.open_runtime(store, payload_store=watched) as runtime:
        long, huge = await runtime.runs()
        assert 0 < watched.read_bytes < 200_000
        assert MARK.search(long.failure.message) and len(long.failure.message) <= MOST
        assert huge.status == "failed" and "cut from this listing" in huge.failure.message
        assert (await runtime.get(run.id)).failure.message.endswith(LONG)
        assert not (await runtime.replay(run.id, failing(ValueError(LONG)))).differences
