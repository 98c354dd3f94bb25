"""What a run's page cuts or groups can still be reached whole."""

import html
import re

import affidavit as af
from tests.host.ui.serving import serving


def test_a_large_flows_steps_are_grouped_and_a_long_error_is_shown_whole(host, store):
    async def one():
        return 1

    async def last():
        raise ValueError("x" * 21_000 + "END")

    flow = af.Flow("large")
    for n in range(36):
        flow.step(one, id=f"{'abcdef'[n % 6]}{n}")
    flow.step(last)
    run = host.run(flow)
    with serving(store) as client:
        page = client.get(f"run?id={run.id}").text
        assert "a*" in page and "d3 and others" in page
        links = map(html.unescape, set(re.findall(r'href="([^"]*)">Show it whole', page)))
        wholes = [client.get(link).text for link in links]
        assert len(wholes) >= 3 and all("x" * 21_000 + "END" in whole for whole in wholes)
        assert client.get(f"value?id={run.id}&of=finding&key=999").status_code == 400
