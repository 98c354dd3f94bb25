"""`af.viewer` in a host's own server: who gets in, what they reach, and whose answers count."""

import html
import re
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx2
import pytest
from starlette.exceptions import HTTPException

import affidavit as af
from affidavit.ui.routes import PAGES
from tests.host.ui import flows
from tests.host.ui.serving import STAFF, mounted


def client_of(url, user):
    options = {"headers": {"Origin": f"http://{urlsplit(url).netloc}"}, "cookies": {"user": user}}
    return httpx2.Client(base_url=url, trust_env=False, timeout=50, **options)


@pytest.fixture
def url(host, store):
    with mounted(store) as url:
        yield url


@pytest.fixture
def signed_in(url):
    with ExitStack() as clients:
        yield lambda user: clients.enter_context(client_of(url, user))


def approval(run, **fields):
    return {"run": run.id, "request": run.waiting_on[0].id, "action": "approve"} | fields


def test_only_an_operator_who_may_answer_does_so_and_under_their_own_name(host, signed_in):
    run = host.run(flows.shop([]), {"order_id": "A-1"})
    stranger, reader, approver = map(signed_in, ("nobody", "sam", "dana"))
    for page in (*PAGES, "standing", "style.css", "script.js"):
        refused = stranger.get(page, params={"id": run.id})
        assert (refused.status_code, refused.text) == (403, "Sign in first."), page
    for page in ("inbox", f"run?id={run.id}"):
        text = reader.get(page).text
        assert "A-1" in text and 'method="post"' not in text and "read only" in text
    for forger in (stranger, reader):
        for accept in ("text/html", "application/json"):
            form = approval(run, by="dana", can_answer="true")
            assert forger.post("answer", data=form, headers={"Accept": accept}).status_code == 403
    assert host.get(run.id).waiting_on == run.waiting_on

    assert 'name="by"' not in approver.get("inbox").text
    sent = approver.post("answer", data=approval(run, by="the boss"), follow_redirects=True)
    assert sent.url.path == "/team/console/answered"
    assert re.search(r"dana approved a call .*\(refund, step payment, flow refund\)", sent.text)
    assert [answer.by for answer in host.trace(run.id).answers] == ["dana"]


def test_another_site_may_link_to_a_page_but_not_fetch_one_or_send_a_form(host, signed_in):
    run, dana = host.run(flows.shop([]), {"order_id": "A-1"}), signed_in("dana")
    for headers in (
        {"Origin": "http://evil.test"},
        {"Origin": "null"},
        {"Origin": dana.headers["Origin"] + "0"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "cors"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "no-cors"},
    ):
        assert dana.get("inbox", headers=headers).status_code == 403
        assert dana.post("answer", data=approval(run), headers=headers).status_code == 403
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    assert (
        "frame-ancestors 'none'"
        in dana.get("inbox", headers=link).headers["Content-Security-Policy"]
    )
    assert dana.get("inbox", headers=link).status_code == 200
    assert dana.post("answer", data=approval(run), headers=link).status_code == 403
    assert host.get(run.id).waiting_on == run.waiting_on

    proxied = {"Origin": "https://console.example", "Sec-Fetch-Site": "same-origin"}
    assert dana.post("answer", data=approval(run), headers=proxied).status_code == 303


def test_a_form_on_another_port_has_the_cookie_and_is_still_refused(browser, host, store, url):
    run = host.run(flows.shop([]), {"order_id": "A-1"})
    fields = "".join(f'<input name="{k}" value="{v}">' for k, v in approval(run).items())
    form = f'<form method="post" action="{url}answer">{fields}<button>Win</button></form>'
    with mounted(store) as elsewhere, browser.new_context() as context:
        context.add_cookies([{"name": "user", "value": "dana", "url": url}])
        page = context.new_page()
        page.route("**/forged", lambda route: route.fulfill(content_type="text/html", body=form))
        page.goto(elsewhere + "forged")
        with page.expect_response(f"{url}answer") as refused:
            page.get_by_role("button").click()
        assert refused.value.request.all_headers()["cookie"] == "user=dana"
        assert refused.value.status == 403
    assert host.get(run.id).waiting_on == run.waiting_on


def test_an_operator_reaches_nothing_of_another_tenant_by_any_address(host, signed_in):
    """Every address that the owner's pages lead to is tried, so a new page is covered too."""
    flow = flows.chatting("classified-flow")
    host.set_quota(af.Quota("classified-quota", usd="5", per="classified_key"), by="ops")
    options = {"session": "s1", "labels": {"classified_key": "classified-value"}}
    done = host.run(flow, {"text": "classified " * 3_000}, run_id="r1", **options)
    host.approve(done.id, by="classified-person")
    host.resume(done.id, flow)
    host.replay(done.id, flow)
    host.experiment(flow, budget=af.Budget(usd="1"), samples=1, experiment_id="x1")
    waiting = host.run(flow, {"text": "classified"}, run_id="r2", **options)
    found = af.Flow("classified-search")
    passage = {"dataset": "d", "location": "classified-file", "text": "classified", "hash": "h"}
    found.step(lambda: [passage], id="found", kind="retrieval")
    host.run(found, run_id="r1-search")
    own = host.run(flows.shop([]), {"order_id": "A-1"}, tenant="acme")

    dana, eve = signed_in("dana"), signed_in("eve")
    which = f"run=r1&request={done.waiting_on[0].id}"
    todo, seen = ["./", f"./answered?{which}", f"./standing?{which}"], set()
    while todo:
        if (address := todo.pop()) in seen:
            continue
        seen.add(address)
        theirs = dana.get(address).raise_for_status().text
        # A filter that is kept in each link of a page would multiply them.
        links = re.findall(r'(?:href|data-load)="(\./[^"#]*)', theirs)
        todo += [html.unescape(link) for link in links if link.count("&") < 3]
        joint = "&" if "?" in address else "?"
        for tried in address, f"{address}{joint}tenant=default":
            answer = eve.get(tried, headers={"X-Tenant": "default"})
            assert answer.status_code in (200, 400, 404), tried
            typed = set(re.findall(r"classified[-_]\w+", tried))
            assert set(re.findall(r"classified[-_]?\w*", answer.text)) <= typed, tried
            assert "$0.07" not in answer.text and 'class="count">2' not in answer.text
            if re.search(r"[?&](id|a|run)=(r1|r2|x1)", tried):
                assert answer.status_code == 404, tried
    assert {urlsplit(address).path.removeprefix("./") for address in seen} >= set(PAGES)
    assert own.id in eve.get("run?id=last").text
    assert eve.post("answer", data=approval(waiting, tenant="default")).status_code == 404
    assert host.get(waiting.id).waiting_on == waiting.waiting_on


def test_a_sign_in_may_redirect_and_one_that_gives_no_operator_lets_no_one_in(host, store, caplog):
    async def authenticate(request):
        match request.cookies["user"]:
            case "new":
                raise HTTPException(303, headers={"Location": "/login"})
            case "sloppy":
                return True
        return STAFF[request.cookies["user"]]

    granted = af.Grant(tenants=["default"])
    with mounted(store, authenticate, path="", grant=granted) as url:
        for user, status in {
            "new": 303,
            "sloppy": 500,
            "lost": 500,
            "eve": 400,
            "dana": 200,
        }.items():
            with client_of(url, user) as client:
                assert client.get("inbox").status_code == status, user
    assert "authenticate gave a bool" in caplog.text


def test_what_can_not_be_served_safely_is_refused_at_once(host):
    with pytest.raises(af.Refusal, match="open_runtime"):
        af.viewer(host, authenticate=STAFF.get)
    with pytest.raises(TypeError, match="authenticate"):
        af.viewer(host)
    for fields in ("ann", None, True), ("", "acme", True), ("ann", "acme", "false"):
        with pytest.raises(af.Refusal):
            af.Operator(*fields)
