"""A request that goes on from an earlier one is metered and identified as it would be alone."""

from hypothesis import given, settings
from hypothesis import strategies as st

from affidavit.contracts.values.generated_fields import steady
from affidavit.contracts.values.heads import Folds
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.integrations.meter import meter
from affidavit.integrations.meter.api import size_of
from affidavit.integrations.meter.openai_api import CHAT, RESPONSES

IDS = st.sampled_from("abcdef")
ITEMS = st.one_of(
    IDS.map(lambda id: {"role": "tool", "tool_call_id": id, "content": "é"}),
    IDS.map(lambda id: {"tool_calls": [{"type": "function", "id": id, "function": {}}]}),
    st.sampled_from(
        [
            {"role": "user", "content": [{"type": "image_url"}]},
            {"type": "additional_tools", "tools": [{"type": "mcp"}]},
            {"type": "mcp_approval_response"},
            {"type": "unheard_of", "weight": 1.0},
            "text",
        ]
    ),
)
TURNS = st.tuples(st.lists(ITEMS, max_size=6), st.none() | st.integers(0, 30), st.none() | IDS)


@settings(deadline=None)
@given(st.sampled_from([CHAT, RESPONSES]), st.lists(TURNS, min_size=3, max_size=10))
def test_bounds_and_identity_are_the_same_whatever_came_before(api, turns):
    prompts, steadied, items = Folds(), Folds(), [{"role": "user", "content": "Hi"}] * 16
    for more, dropped, previous in turns:
        items = [item for at, item in enumerate(items) if at != dropped] + more
        body = loads(dumps({"model": "m", "previous_response_id": previous, api.prompt: items}))
        assert meter.bounds_of(api, body, prompts) == meter.bounds_of(api, body)
        assert dumps(steady(body, steadied)) == dumps(steady(body))


def test_the_size_of_a_request_is_that_of_its_json_and_only_its_end_is_read(monkeypatch):
    prompts, sizes = Folds(), []
    monkeypatch.setattr(meter, "size_of", lambda part: sizes.append(size_of(part)) or sizes[-1])
    for prompt in (None, "", "é", *([{"content": "é" * 50}] * count for count in range(60))):
        body = {"model": "m", "messages": prompt}
        assert meter.bounds_of(CHAT, body, prompts).input_tokens == size_of(body) + 128
    assert max(sizes) < 1000
