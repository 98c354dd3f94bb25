"""Any address or form gets a page or a refusal, and only a form that is taken changes the store."""

import html
import re
from urllib.parse import parse_qsl, urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.desk import commits, waiting
from tests.fuzz.documents import costly, typed
from tests.host.ui.serving import serving

FILTERS = "flow=desk&mode=live&label=plan=free&since=2025-01-31&until=2999-01-01"
ADDRESSES = [
    f"?{FILTERS}&status=accepted&session=chat&before=signal",
    f"activity?{FILTERS}&status=accepted&session=chat",
    f"spending?{FILTERS}&by=label:customer&offset=0",
    "spending?by=tool&key=think&since=&until=",
    "run?id=all&page=1&step=work&call=&rows=all",
    "artifact?id=all~work",
    "value?id=all&of=output&key=work&as=text",
    "value?id=all~work&of=payload",
    "diff?a=all&b=undone",
    "session?id=chat&before=",
    "experiments?before=",
    "experiment?id=trial",
    "inbox?offset=0",
    "standing?run=approval&request=x",
]
WORDS = ["all", "undone", "trial", "chat", "all~work", "evidence", "answer", "run", "plan", "last"]
words = typed | st.sampled_from(WORDS)


@pytest.fixture(scope="module")
def viewer(own_store, host):
    with serving(own_store) as client:
        yield client


def spoiled(fields, data):
    """Encoded, with one or two of them left out, repeated or changed."""
    pairs = list(fields)
    for _ in range(data.draw(st.integers(1, 2))):
        name, _ = pair = data.draw(st.sampled_from(fields))
        how = data.draw(st.sampled_from(["change", "change", "change", "repeat", "leave"]))
        pairs = [each for each in pairs if each != pair or how == "repeat"]
        pairs += [] if how == "leave" else [(name, data.draw(words))]
    return urlencode(pairs, errors="surrogatepass")


def test_the_unspoiled_addresses_are_pages(viewer):
    assert [a for a in ADDRESSES if viewer.get(f"./{a}").status_code != 200] == []


@given(st.sampled_from([*ADDRESSES, "answered?run=all&request=x", "source?id=all~work"]), st.data())
def test_any_query_gets_a_page_or_a_refusal(viewer, address, data):
    page, _, query = address.partition("?")
    with commits() as seen:
        response = viewer.get(f"./{page}?{spoiled(parse_qsl(query, True), data)}")
    assert response.status_code in (200, 400, 404) and seen == []
    assert page == "standing" or not re.search("<b>[^<]*$|\x1b|\u202e", response.text)


FORMS = {
    "approval": {"action": "approve"},
    "question": {"action": "answer", "text": '{"amount": "1.50"}', "json": ""},
    "unknown": {"action": "happened", "text": "5", "reason": "", "option": '"5"'},
    "budget": {"action": "raise", "dimension": "usd", "text": "0.50"},
}


@costly
@given(st.sampled_from(sorted(FORMS)), st.data())
def test_any_form_answers_its_request_or_changes_nothing(viewer, host, what, data):
    request = waiting(host, what)
    fields = dict(FORMS[what])
    if what == "approval":
        page = viewer.get(f"./run?id={request.run_id}").text
        names = re.findall(r'name="(edit [^"]+)"', page)
        fields[html.unescape(data.draw(st.sampled_from(names)))] = ""
    which = urlencode({"run": request.run_id, "request": request.id, "by": "ops"})
    form = f"{which}&{spoiled([*fields.items(), ('by', 'ops')], data)}"
    with commits() as seen:
        response = viewer.post("./answer", content=form, headers={"accept": "application/json"})
    is_recorded = response.json()["state"] == "recorded"
    assert is_recorded == bool(seen) == bool(host.trace(request.run_id).answers)
