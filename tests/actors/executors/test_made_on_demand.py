"""A first pass builds only what its code uses."""

from collections import Counter

import pytest

import affidavit as af
from affidavit.actors.executors.calls.recovery import Recovery
from affidavit.actors.executors.matcher_driver import MatcherDriver
from affidavit.actors.usercode.entropy import Entropy
from affidavit.contracts.matching.history import History
from affidavit.contracts.matching.matcher import Matcher


@pytest.fixture
def made(monkeypatch):
    counts = Counter()

    def count(kind):
        real = kind.__init__

        def init(self, *args, **kwargs):
            counts[kind] += 1
            real(self, *args, **kwargs)

        monkeypatch.setattr(kind, "__init__", init)

    for kind in (Entropy, History, Matcher, MatcherDriver, Recovery):
        count(kind)
    return counts


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("calls", "draws", "expected"),
    [(0, 0, {}), (0, 2, {Entropy: 1}), (2, 0, {Matcher: 1, MatcherDriver: 1})],
)
async def test_a_step_builds_only_what_it_uses(runtime, made, calls, draws, expected):
    flow = af.Flow("frugal")

    @af.tool(effect="write")
    async def write(number: int) -> int:
        return number

    @flow.step(tools=[write])
    async def work(ctx: af.Context) -> None:
        for _ in range(draws):
            ctx.uuid()
        for number in range(calls):
            await write(number)

    assert (await runtime.run(flow)).status == "accepted"
    assert made == expected
