import affidavit as af
from tests.host.ui import flows
from tests.host.ui.serving import serving


def test_no_page_has_the_password_even_when_the_store_is_refused(postgres_url, postgres_server):
    run = af.run(flows.shop([]), {"order_id": "A-1"}, store=postgres_url)
    form = {"run": run.id, "request": run.waiting_on[0].id, "action": "approve", "by": "ops"}
    schema = postgres_url.rpartition("=")[2]
    with serving(postgres_url) as client:
        pages = [client.get(path).text for path in ("", "inbox", f"run?id={run.id}")]
        assert all(run.id in page for page in pages)
        postgres_server.admin(f"UPDATE {schema}.head SET version = 99; SELECT {schema}.fence_all()")
        refusal = client.post("answer", data=form).text
    assert "newer version" in refusal
    assert postgres_server.password not in "".join([*pages, refusal])
