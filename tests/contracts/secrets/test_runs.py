"""Secrets in whole runs: what tools get, what steps see and what the store keeps."""

import json
from contextlib import suppress
from pathlib import Path

import pydantic
import pytest

import affidavit as af
from tests.contracts.secrets.planted import BODY, JWT, OPENAI
from tests.contracts.secrets.searching import places_holding

pytestmark = pytest.mark.anyio

MASK = "[redacted:openai]"


@pytest.fixture
def anyio_backend():
    return "trio"


def flow_of(body, *tools):
    flow = af.Flow("job")
    flow.step(body, id="work", tools=tools)
    return flow


def recording(got, **options):
    @af.tool(effect="write", **options)
    async def send(text: str) -> str:
        got.append(text)
        return f"sent {text}"

    return send


def spreading(key, seen):
    """A flow that puts `key` everywhere, asks a question midway and then fails."""

    @af.tool(effect="read")
    async def fetch():
        return {key: json.dumps({"a": json.dumps(f"\n{key}")}), "raw": key.encode()}

    @af.tool(effect="read")
    async def broken():
        raise ValueError(f"bad key {key}", {"key": key})

    @af.tool(effect="model")
    async def talk(cut: bool):
        for at in range(0, len(key), 9):
            yield {"choices": [{"delta": {"content": key[at : at + 9]}}]}
        if cut:
            raise ConnectionError(key)

    flow = af.Flow("spreading")

    @flow.step
    async def first(given: str):
        return {"given": given, "own": key, "large": f"{'x ' * 200_000}{key}"}

    @flow.check(blocking=False)
    def judged(first: dict):
        return af.Finding(False, f"I saw {key}")

    @flow.step(tools=[fetch, broken, talk])
    async def second(first: dict, ctx: af.Context):
        view = [first["given"], first["own"], await fetch()]
        try:
            await broken()
        except ValueError as error:
            view.append(str(error))
        for cut in (False, True):
            view.append("")
            with suppress(ConnectionError):
                async for chunk in talk(cut):
                    view[-1] += chunk["choices"][0]["delta"]["content"]
        seen.append(view)
        seen.append(await ctx.ask("Which key?"))
        error = RuntimeError(f"gave up on {key}")
        error.add_note(key)
        raise error from KeyError(key)

    return flow


async def spread(runtime, key):
    seen = []
    flow = spreading(key, seen)
    run = await runtime.run(flow, {"given": key})
    assert run.status == "waiting", run.reason
    await runtime.answer(run.id, key, by="ops")
    run = await runtime.resume(run.id, flow)
    assert run.status == "failed", run.reason
    return run, seen


@pytest.mark.parametrize(
    ("key", "options", "name"),
    [
        (OPENAI, {}, "openai"),
        (JWT, {}, "jwt"),
        (BODY, {"secrets": {"TOKEN": BODY}}, "TOKEN"),
        (f"acme{BODY}", {"rule": r"acme\w{32}"}, "acme"),
    ],
    ids=["shape", "jwt", "registered", "rule"],
)
async def test_a_planted_key_is_nowhere_in_the_store(store, key, options, name):
    if "rule" in options:
        options = {"redaction": [af.RedactionRule(name, options["rule"])]}
    async with af.open_runtime(store, **options) as runtime:
        run, (first, resumed, answer) = await spread(runtime, key)
        assert places_holding(store, BODY) == set()
        assert BODY not in repr([run, await runtime.trace(run.id), first])
        assert (await runtime.audit()).ok
    assert places_holding(store, BODY) == set()
    mask = f"[redacted:{name}]"
    assert first == resumed
    assert [*first[:2], *first[-2:], answer] == [mask] * 5
    assert f"gave up on {mask}" in run.failure.traceback
    assert any(name in warning for warning in run.warnings)


async def test_the_search_finds_text_that_no_rule_covers(store):
    async with af.open_runtime(store) as runtime:
        await spread(runtime, BODY)
        in_files = {"files"} if isinstance(store, Path) else set()
        assert places_holding(store, BODY) == {"tables", "payloads"} | in_files
    assert places_holding(store, BODY) >= {"tables", "payloads"}


async def test_a_key_given_as_a_name_or_a_reason_is_not_stored(store):
    async def work(ctx: af.Context):
        ctx.uuid(OPENAI)
        return await ctx.ask("Go on?")

    flow = flow_of(work)
    async with af.open_runtime(store) as runtime:
        denied, key = await runtime.run(flow), f"sk-{BODY}"
        for act in (
            lambda: runtime.run(flow, run_id=key),
            lambda: runtime.run(flow, tenant=key),
            lambda: runtime.cancel(denied.id, by=key),
            lambda: runtime.deny(denied.id, by=key),
        ):
            with pytest.raises(af.Refusal, match=r"A secret \(openai\)") as refused:
                await act()
            assert BODY not in refused.value.message
        await runtime.deny(denied.id, by="ops", reason=f"use {OPENAI}")
        assert (await runtime.resume(denied.id, flow)).status == "rejected"
    assert places_holding(store, BODY) == set()


async def test_a_key_that_an_error_message_would_cut_short_is_not_stored(store):
    async def work(length: int):
        raise ValueError("x" * length + " " + OPENAI)

    async with af.open_runtime(store) as runtime:
        for limit in (200, 300, 500, 1000, 2000, 4000, 4096, 8000, 10_000):
            for before in (22, 34):
                run = await runtime.run(flow_of(work), {"length": limit - before})
                assert run.status == "failed"
    assert places_holding(store, BODY) == set()


@pytest.mark.parametrize("source", ["mapping", "function", "environment"])
async def test_only_the_tool_gets_a_secret_live_and_after_resume(store, source, monkeypatch):
    got = []
    send = recording(got)

    async def work(token: str, ctx: af.Context):
        before = await send(token)
        await ctx.ask("Again?")
        return [token, before, await send(af.Secret("TOKEN"))]

    secrets = {"TOKEN": BODY}
    options = {"mapping": {"secrets": secrets}, "function": {"secrets": secrets.get}}
    if source == "environment":
        monkeypatch.setenv("TOKEN", BODY)
    flow = flow_of(work, send)
    async with af.open_runtime(store, **options.get(source, {})) as runtime:
        run = await runtime.run(flow, {"token": af.Secret("TOKEN")})
        await runtime.answer(run.id, "yes", by="ops")
    async with af.open_runtime(store, **options.get(source, {})) as runtime:
        run = await runtime.resume(run.id, flow)
        assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert (run.status, got) == ("accepted", [BODY, BODY])
    assert run.outputs["work"] == [af.Secret("TOKEN"), *["sent [redacted:TOKEN]"] * 2]
    assert places_holding(store, BODY) == set()


async def test_a_secret_first_revealed_to_a_stream_is_masked_in_its_chunks(store):
    @af.tool(effect="model")
    async def echo(token: str):
        for letter in token[:-1]:
            yield letter
        raise ConnectionError("reset")

    async def work():
        text = ""
        with suppress(ConnectionError):
            async for letter in echo(af.Secret("TOKEN")):
                text += letter
        return text

    async with af.open_runtime(store, secrets={"TOKEN": BODY}.get) as runtime:
        run = await runtime.run(flow_of(work, echo))
    assert run.outputs == {"work": "[redacted:TOKEN]"}


async def test_reconcile_gets_the_secret_and_an_approver_only_its_name(store):
    got = []

    async def look_up(token):
        got.append(token)
        return af.Happened(f"found {token}")

    @af.tool(effect="write", approval=True, reconcile=look_up)
    async def pay(token: str) -> str:
        raise ConnectionError(f"reset with {token}")

    async def work():
        return await pay(af.Secret("TOKEN"))

    flow = flow_of(work, pay)
    async with af.open_runtime(store, secrets={"TOKEN": BODY}.get) as runtime:
        run = await runtime.run(flow)
        assert run.waiting_on[0].arguments == {"token": af.Secret("TOKEN")}
        await runtime.approve(run.id, by="ops")
        run = await runtime.resume(run.id, flow)
    assert (run.outputs, got) == ({"work": "found [redacted:TOKEN]"}, [BODY])
    assert places_holding(store, BODY) == set()


@pytest.mark.parametrize("form", [str, str.encode], ids=["text", "bytes"])
async def test_a_file_that_was_read_masked_is_not_written_back(runtime, form):
    saved = []

    @af.tool(effect="read")
    async def load():
        return form(f"key = {OPENAI}\ndebug = false")

    @af.tool(effect="write")
    async def save(content):
        saved.append(content)

    async def work():
        await save((await load()).replace(form("false"), form("true")))

    run = await runtime.run(flow_of(work, load, save))
    assert (run.status, run.failure.code, saved) == ("failed", "call.masked", [])
    assert run.spent.calls == 1


@pytest.mark.parametrize(
    ("argument", "code"),
    [(MASK, "call.masked"), (OPENAI, "call.masked"), (af.Secret("UNSET"), "secret.unknown")],
    ids=["mask", "raw", "unknown"],
)
async def test_a_call_that_cannot_have_its_secret_is_never_sent(runtime, store, argument, code):
    got = []
    send = recording(got)

    async def work():
        await send(argument)

    run = await runtime.run(flow_of(work, send))
    assert (run.status, run.failure.code, got) == ("failed", code, [])
    assert places_holding(store, BODY) == set()


@pytest.mark.parametrize("effect", ["read", "model"])
async def test_a_key_that_a_customer_pastes_goes_on_as_a_mask(runtime, store, effect):
    @af.tool(effect=effect)
    async def reply(message: str) -> str:
        return f"You said: {message}"

    async def work(message: str):
        return await reply(message)

    flow = flow_of(work, reply)
    run = await runtime.run(flow, {"message": f"{OPENAI} fails"})
    assert (run.status, run.outputs) == ("accepted", {"work": f"You said: {MASK} fails"})
    assert (await runtime.replay(run.id, flow)).differences == ()
    assert places_holding(store, BODY) == set()


@pytest.mark.parametrize(("effect", "sent"), [("read", BODY), ("model", "[redacted:query-key]")])
async def test_a_raw_key_reaches_a_read_but_no_model_and_no_record(runtime, store, effect, sent):
    got, keys = [], iter([BODY, BODY[::-1]])

    @af.tool(effect=effect)
    async def fetch(url: str) -> None:
        got.append(url)

    async def work(ctx: af.Context):
        await fetch(f"/v1?api_key={next(keys)}")
        await ctx.ask("Go on?")

    flow = flow_of(work, fetch)
    run = await runtime.run(flow)
    await runtime.answer(run.id, "yes", by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, got) == ("accepted", [f"/v1?api_key={sent}"])
    assert any("arguments of fetch" in warning for warning in run.warnings)
    assert places_holding(store, BODY) == set()


class Login(pydantic.BaseModel):
    user: str
    password: pydantic.SecretStr
    seed: pydantic.SecretBytes = pydantic.SecretBytes(b"")


@pytest.mark.parametrize("effect", ["read", "model", "write"])
async def test_a_secret_field_reaches_its_tool_and_no_record(runtime, store, effect):
    got = []

    @af.tool(effect=effect, approval=True)
    async def sign_in(login: Login) -> None:
        got.append((login.password.get_secret_value(), login.seed.get_secret_value()))

    async def work():
        await sign_in(Login(user="ann", password=BODY, seed=BODY.encode()))

    flow = flow_of(work, sign_in)
    run = await runtime.run(flow)
    assert run.waiting_on[0].arguments["login"]["password"] == "[redacted:secret-field]"
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, got) == ("accepted", [(BODY, BODY.encode())])
    assert places_holding(store, BODY) == set()


@pytest.mark.parametrize(
    ("use", "code"), [("read it", "value.unrebuildable"), ("write it", "call.masked")]
)
async def test_a_recorded_secret_field_is_never_taken_for_its_value(store, use, code):
    got = []

    @af.tool(effect="write")
    async def create() -> Login:
        return Login(user="ann", password=BODY)

    @af.tool(effect="write")
    async def save(login: Login) -> None:
        got.append(login)

    async def work():
        login = await create()
        got.append((login.model_dump_json(), bool(login.password), login.seed.get_secret_value()))
        got.append(login.password.get_secret_value() if use == "read it" else await save(login))

    async with af.open_runtime(store, redaction=[af.RedactionRule("word", "field]")]) as runtime:
        run = await runtime.run(flow_of(work, create, save))
    assert (run.status, run.failure.code) == ("failed", code)
    assert got == [('{"user":"ann","password":"**********","seed":""}', True, b"")]
    assert places_holding(store, BODY) == set()


async def test_a_password_in_a_url_field_is_masked_and_not_written(runtime, store):
    class Database(pydantic.BaseModel):
        url: pydantic.PostgresDsn

    got = []

    @af.tool(effect="read")
    async def load() -> Database:
        return Database(url=f"postgres://ann:{BODY}@db.example/app")

    @af.tool(effect="write")
    async def save(database: Database) -> None: ...

    async def work():
        got.append(await load())
        await save(got[0])

    run = await runtime.run(flow_of(work, load, save))
    assert (run.failure.code, got[0].url.hosts()[0]["host"]) == ("call.masked", "db.example")
    assert places_holding(store, BODY) == set()


async def test_a_secret_too_short_to_mask_fails_the_call_before_it_is_sent(store):
    got = []
    send = recording(got)

    async def work():
        await send(af.Secret("PIN"))

    async with af.open_runtime(store, secrets={"PIN": "1234"}.get) as runtime:
        run = await runtime.run(flow_of(work, send))
    assert (run.status, got) == ("failed", [])
    assert "fewer than 8" in run.failure.message


async def test_a_key_in_a_childs_inputs_or_a_question_is_not_stored(runtime, store):
    async def inner(given: str):
        return given

    async def work(ctx: af.Context):
        child = await ctx.run(flow_of(inner), {"given": OPENAI})
        await ctx.ask(f"Is {OPENAI} the same as {child.outputs['work']}?")

    run = await runtime.run(flow_of(work))
    assert run.status == "waiting"
    assert places_holding(store, BODY) == set()


async def test_a_raw_secret_beside_its_own_reference_is_refused_on_first_use(store):
    got = []
    send = recording(got)

    async def work():
        await send([af.Secret("TOKEN"), BODY])

    async with af.open_runtime(store, secrets={"TOKEN": BODY}.get) as runtime:
        run = await runtime.run(flow_of(work, send))
    assert places_holding(store, BODY) == set()
    assert (run.failure.code, got) == ("call.masked", [])


@pytest.mark.parametrize("used_in", ["the same step", "a finished step"])
async def test_a_secret_used_before_a_restart_is_still_masked_after_it(store, used_in):
    send = recording([])

    @af.tool(effect="read")
    async def logs():
        return f"logged in with {BODY}"

    flow = af.Flow("job")

    @flow.step(tools=[send])
    async def login():
        if used_in == "a finished step":
            await send(af.Secret("TOKEN"))

    @flow.step(tools=[send, logs])
    async def work(login: None, ctx: af.Context):
        if used_in == "the same step":
            await send(af.Secret("TOKEN"))
        await ctx.ask("Go on?")
        return await logs()

    async with af.open_runtime(store, secrets={"TOKEN": BODY}.get) as runtime:
        run = await runtime.run(flow)
        await runtime.answer(run.id, "yes", by="ops")
    async with af.open_runtime(store, secrets={"TOKEN": BODY}.get) as runtime:
        run = await runtime.resume(run.id, flow)
    assert run.outputs["work"] == "logged in with [redacted:TOKEN]"


async def test_a_key_on_the_path_to_an_unstorable_value_is_not_stored(store):
    secret = BODY * 4

    async def work():
        return {secret: object()}

    async with af.open_runtime(store, secrets={"TOKEN": secret}) as runtime:
        run = await runtime.run(flow_of(work))
    assert run.failure.code == "value.unsupported"
    assert places_holding(store, BODY) == set()


async def test_a_key_in_an_artifact_evidence_a_resolution_or_a_fork_is_not_stored(runtime, store):
    @af.tool(effect="write")
    async def pay():
        raise ConnectionError("reset")

    async def work(given: str, ctx: af.Context, default: str = OPENAI):
        made = await ctx.artifact({"key": OPENAI}, narrative=f"about {OPENAI}")
        await ctx.evidence("review", passed=True, artifacts=[made], detail=OPENAI)
        raise ValueError(await pay())

    flow = flow_of(work, pay)
    run = await runtime.run(flow, {"given": "plain"})
    await runtime.resolve(run.id, happened=True, result=OPENAI, by="ops")
    assert MASK in (await runtime.resume(run.id, flow)).failure.message
    fork = await runtime.fork(run.id, flow, inputs={"given": OPENAI})
    assert (await runtime.trace(fork.id)).inputs["given"] == MASK
    assert places_holding(store, BODY) == set()
