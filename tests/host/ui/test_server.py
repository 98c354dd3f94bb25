"""Who may ask the viewer, what it lets them see, and how it takes answers."""

import html
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

import affidavit as af
from tests.host.ui import flows
from tests.host.ui.serving import serving


@pytest.fixture
def client(host, store):
    with serving(store) as client:
        yield client


def answer(client, run, action, *, headers=None, **fields):
    form = {"run": run.id, "request": run.waiting_on[0].id, "action": action, "by": "ops"}
    return client.post("answer", data=form | fields, headers=headers)


def test_strangers_can_neither_read_nor_answer(host, client):
    run = host.run(flows.shop([]), {"order_id": "A-1"})
    root = client.headers["Origin"]
    for path in ("/", "/inbox", f"/run?id={run.id}", "/style.css", f"/{'A' * 32}/", "/%C3%A9/"):
        assert client.get(root + path).status_code == 403, path
    for headers in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Host": "evil.test"}):
        assert client.get("inbox", headers=headers).status_code == 403
        assert answer(client, run, "approve", headers=headers).status_code == 403
    rebound = {"Host": "evil.test", "Origin": "http://evil.test"}
    assert answer(client, run, "approve", headers=rebound).status_code == 403
    del client.headers["Origin"]
    assert answer(client, run, "approve").status_code == 403
    assert client.get(f"answer?run={run.id}&action=approve").status_code == 405
    assert host.get(run.id).waiting_on == run.waiting_on

    policy = client.get("inbox").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_a_signal_is_shown_on_its_run_and_asks_nothing_of_a_person(host, client):
    flow = af.Flow("listens")

    @flow.step
    async def paid(ctx: af.Context) -> None:
        await ctx.receive("<u>paid", timeout=60)

    page = client.get(f"run?id={host.run(flow, {}).id}").text
    assert "Waiting for a signal" in page and "<u>paid" not in page
    assert "A person must answer" not in page and 'value="approve"' not in page
    assert "waits for an answer" in client.get("inbox").text


def test_a_refusal_that_leaves_a_body_unread_says_that_the_connection_closes(client):
    for path, origin, status in ("answer", {"Origin": "null"}, 403), ("inbox", {}, 405):
        refusal = client.post(path, data={"by": "ops"}, headers=origin)
        assert (refusal.status_code, refusal.headers.get("Connection")) == (status, "close")


def test_the_command_listens_on_loopback_with_a_new_token_each_time(host, viewer):
    first, second = (urlsplit(viewer()) for _ in range(2))
    assert first.hostname == "127.0.0.1" and first.path != second.path
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", first.port))


@pytest.mark.parametrize(
    ("build", "action", "fields", "status", "outputs"),
    [
        (flows.asking, "answer", {"text": '{"n": 2}', "json": "on"}, "accepted", [{"n": 2}]),
        (flows.asking, "answer", {"text": "1.10"}, "accepted", ["1.10"]),
        (flows.asking, "answer", {"text": "a\r\nb é"}, "accepted", ["a\nb é"]),
        (lambda: flows.asking(["1", 1]), "answer", {"option": r'"\"1\""'}, "accepted", ["1"]),
        (lambda: flows.asking(["1", 1]), "answer", {"option": '"1"'}, "accepted", [1]),
        (flows.asking, "deny", {"reason": "no"}, "rejected", []),
        (lambda: flows.doubtful([]), "happened", {"text": "ref-7"}, "accepted", ["ref-7"]),
        (lambda: flows.doubtful([]), "resend", {}, "accepted", ["wired"]),
        (lambda: flows.doubtful([]), "fail", {}, "failed", []),
        (flows.escalating, "approve", {}, "accepted", ["Dear customer"]),
        (flows.escalating, "deny", {}, "rejected", ["Dear customer"]),
        (flows.thrifty, "raise", {"text": " $0.60", "dimension": "usd"}, "accepted", [3]),
    ],
)
def test_each_kind_of_request_is_answered_once(
    host, client, build, action, fields, status, outputs
):
    run = host.run(flow := build())
    assert f'name="action" value="{action}"' in client.get("inbox").text
    for _ in range(2):
        sent = answer(client, run, action, by="finance", **fields)
        assert sent.status_code == 303
        receipt = client.get(sent.headers["Location"]).text
        assert "on record: finance" in receipt and "<button" not in receipt
    again = answer(client, run, action, **fields)
    assert again.status_code == 400 and "request.answered" in again.text
    assert "finance" in again.text
    done = host.resume(run.id, flow)
    assert (done.status, list(done.outputs.values())) == (status, outputs)
    assert [given.by for given in host.trace(run.id).answers] == ["finance"]


def test_another_answer_under_the_same_name_is_not_taken_for_a_repeat(host, client):
    run = host.run(flows.asking())
    assert answer(client, run, "answer", text="large").status_code == 303
    for other in answer(client, run, "answer", text="small"), answer(client, run, "deny"):
        assert other.status_code == 400 and "large" in other.text
    assert client.get(f"answered?run={run.id}&request=req-0").status_code == 400


def test_a_form_sent_many_times_at_once_is_confirmed_each_time(host, client):
    run = host.run(flows.shop([]), {"order_id": "A-1"})
    with ThreadPoolExecutor(4) as pool:
        sent = list(pool.map(lambda _: answer(client, run, "approve").status_code, range(4)))
    assert sent == [303] * 4 and len(host.trace(run.id).answers) == 1


def test_a_bad_answer_or_address_is_refused_with_its_cause(host, client):
    run, asked = host.run(flows.thrifty()), host.run(flows.asking(["a"]))
    for response in (
        answer(client, run, "raise", dimension="usd", text="lots"),
        answer(client, run, "raise", dimension="usd", text="0.10"),
        answer(client, run, "raise", dimension="usd", text="1", by=" "),
        answer(client, run, "approve"),
        answer(client, asked, "answer", option='"b"'),
        answer(client, asked, "answer", option="a"),
        answer(client, asked, "answer"),
        answer(client, asked, "answer", option='"a"', reason="x" * 2**20),
        *map(client.get, ("?since=monday", "?status=lost", "?mode=x", "activity?until=0")),
        *map(client.get, ("?since=9999-12-31T23:59-12:00", "?since=2027-02-01&until=2027-01-01")),
    ):
        assert response.status_code == 400 and "Refused" in response.text, response.request.url
    for address in ("run?id=nothing", "artifact?id=nothing~x", "diff?a=last&b=nothing"):
        assert client.get(address).status_code == 404, address
    assert len(host.runs(status="waiting")) == 2 and not host.trace(run.id).answers


def test_a_label_is_found_as_it_is_or_as_it_is_typed(host, client):
    flow = flows.hostile()
    odd, plain = (host.run(flow, {"text": to}, labels={"to": to}).id for to in (" a ", "b"))
    assert odd in client.get("./", params={"label": "to= a "}).text
    assert plain in client.get("./", params={"label": "To = b "}).text
    host.cancel(odd)
    host.erase(run_id=odd, by="ops")
    assert ["was erased" in client.get(f"run?id={id}").text for id in (odd, plain)] == [True, False]


def test_an_edit_that_was_paid_is_not_taken_for_one_refused_beside_it(host, client):
    flow = flows.refunds(paid := [], 2)

    @flow.guard(tools=["refund"])
    def capped(call: af.Call, earlier: af.Calls) -> bool:
        return call.arguments["number"] < 100

    run, states = host.run(flow), []
    for asked, number in zip(run.waiting_on, (7, 700), strict=True):
        host.approve(run.id, by="ops", request=asked.id, arguments={"number": number})
    host.resume(run.id, flow)
    for asked in run.waiting_on:
        states.append(client.get(f"standing?run={run.id}&request={asked.id}").json()["state"])
    assert (paid, states) == ([7], ["closed", "refused"])


def test_pages_of_runs_hold_each_run_once(host, client):
    flow = flows.chain(1)
    wanted, seen, address = [host.run(flow).id for _ in range(30)], [], "./?flow=chain"
    host.run(flows.asking())
    while address:
        text = client.get(html.unescape(address)).text
        seen += re.findall(r'href="./run\?id=(\w+)"', text)
        address = next(iter(re.findall(r'href="([^"]+)" rel="next"', text)), None)
    assert seen == wanted[::-1]


def test_tenants_visibility_and_redaction_hold_on_every_page(store):
    key, flow = "sk-ant-api03-" + "Ab1x" * 20, af.Flow("private", visibility={"pin": "secret"})

    @af.tool(effect="read")
    async def look_up(pin: str) -> str:
        return f"balance-for-{pin}"

    @flow.step(tools=[look_up], visibility="flow")
    async def hidden(pin: str) -> str:
        return await look_up(pin)

    @flow.step
    async def shown(hidden: str) -> str:
        return f"plain \x1b[2J\u202e {key}"

    with ExitStack() as stack:
        host = stack.enter_context(af.open_sync_runtime(store))
        run, other = (host.run(flow, {"pin": f"pin-{n}"}) for n in (4711, 4712))
        theirs = host.run(flows.shop([]), {"order_id": "A-1"}, tenant="acme")
        client = stack.enter_context(serving(store))
        addresses = ("", "inbox", "activity", f"run?id={run.id}", f"diff?a={run.id}&b={other.id}")
        lineage = (f"artifact?id={run.id}~{name}" for name in ("pin", "hidden", "shown"))
        pages = [client.get(address).raise_for_status().text for address in (*addresses, *lineage)]
        assert client.get(f"run?id={theirs.id}").status_code == 404
        assert answer(client, theirs, "approve").status_code == 404
    text = "".join(pages)
    assert "withheld" in text and "plain \\u001b[2J\\u202e" in text
    for unseen in ("pin-471", key, theirs.id, "\x1b", "\u202e"):
        assert unseen not in text


def test_every_sort_of_record_has_a_page(host, client):
    parent, child = af.Flow("parent"), flows.chain(2)

    @parent.step
    async def nested(ctx: af.Context) -> str:
        return (await ctx.run(child)).id

    run, erased = host.run(parent), host.run(child)
    host.erase(run_id=erased.id, by="ops")
    cancelled = host.cancel(host.run(flows.asking()).id, by="ops")
    for run_id in (
        *(run.id, run.outputs["nested"], erased.id, cancelled.id),
        host.replay(run.id, parent).id,
        host.rejudge(run.id, af.Policy(coverage=1), by="ops").id,
        host.fork(cancelled.id, flows.asking()).id,
        host.run(flows.shop([]), {"order_id": "A"}, mode="dry-run").id,
        host.run(child, mode="unsafe", reason="a drill", drops=["checks"]).id,
        host.run(flows.doubtful([])).id,
    ):
        assert run_id in client.get("run", params={"id": run_id}).raise_for_status().text
    for mode in ("", "replay", "judgment"):
        assert "No run matches" not in client.get(f"?mode={mode}").raise_for_status().text
