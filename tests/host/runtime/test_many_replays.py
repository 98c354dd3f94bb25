"""Holding new code to many recorded runs."""

from datetime import datetime

import anyio
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


def till(body, name="till"):
    flow = af.Flow(name, version="1")

    @flow.step
    async def total(n: int):
        return await body(n)

    return flow


async def original(n):
    return {"rows": [0] * n + [n], "tax": 1 / n}


async def test_runs_are_grouped_by_where_they_first_diverge(runtime):
    async def edited(n):
        return {**await original(n), **({"tax": 0} if n == 1 else {"rows": [0] * n + [n % 3]})}

    for n in range(1, 6):
        await runtime.run(till(original), {"n": n}, run_id=f"r{n}")
    await runtime.run(till(original, "other"), {"n": 1})
    await runtime.run(till(original), {"n": 1}, mode="dry-run")
    seen = []
    summary = await runtime.replay_all(till(edited), progress=lambda *told: seen.append(told[1:]))
    assert (summary.verdict, summary.counts["acceptable"]) == ("unacceptable", 1)
    assert [(group.place, group.run_ids) for group in summary.groups] == [
        ("output · step total · at $.rows[*]", ("r5", "r4", "r3")),
        ("output · step total · at $.tax", ("r1",)),
    ]
    assert seen == [(done, 5) for done in range(1, 6)]


async def test_filters_choose_the_runs_and_choosing_none_is_no_success(runtime):
    flow = till(original)
    runs = [await runtime.run(flow, {"n": n}, run_id=f"r{n}") for n in range(4)]
    for filters, wanted in [
        ({"status": "failed"}, ["r0"]),
        ({"limit": 2}, ["r3", "r2"]),
        ({"since": runs[2].started_at}, ["r3", "r2"]),
        ({"until": runs[2].started_at, "limit": 1}, ["r1"]),
        ({"name": "absent"}, []),
    ]:
        summary = await runtime.replay_all(flow, **filters)
        assert [report.run_id for report in summary.reports] == wanted
        assert summary.verdict == ("acceptable" if wanted else "non_certifiable")
    for bad in {"since": datetime(2020, 1, 1)}, {"concurrency": 0}, {"status": "waiting"}:
        with pytest.raises(af.Refusal) as refused:
            await runtime.replay_all(flow, **bad)
        assert refused.value.code == "option.invalid"


async def test_replays_overlap_up_to_the_given_number(runtime):
    inside, counts, full = set(), [], anyio.Event()

    async def meeting(n):
        inside.add(n)
        counts.append(len(inside))
        if len(inside) == 3:
            full.set()
        await full.wait()
        inside.remove(n)
        return await original(n)

    for n in range(1, 8):
        await runtime.run(till(original), {"n": n})
    with anyio.fail_after(30):
        summary = await runtime.replay_all(till(meeting), concurrency=3)
    assert (summary.counts["acceptable"], max(counts)) == (7, 3)


async def test_a_run_that_the_flow_cannot_take_does_not_stop_the_others(runtime):
    older = af.Flow("till")
    older.step(lambda: 1, id="total")
    await runtime.run(till(original), {"n": 1})
    await runtime.run(older)
    summary = await runtime.replay_all(till(original))
    assert [report.verdict for report in summary.reports] == ["non_certifiable", "acceptable"]
    assert "input.missing" in summary.groups[0].example.message


async def test_run_ids_narrows_the_runs_that_are_replayed(runtime):
    flow = af.Flow("narrowed")
    flow.step(lambda: 1, id="one")
    for run_id in "abc":
        await runtime.run(flow, run_id=run_id)
    summary = await runtime.replay_all(flow, run_ids=["a", "c", "unknown"])
    assert [report.run_id for report in summary.reports] == ["c", "a"]


def desk(prompt, *, spoils=(), one_step=True):
    @af.tool(effect="model")
    async def ask(prompt: str, n: int) -> int:
        return -n if n in spoils else n

    @af.tool(effect="write")
    async def book(seat: int) -> None: ...

    flow = af.Flow("desk")

    @flow.step(tools=[ask, book])
    async def seat(n: int) -> int:
        chosen = await ask(prompt, n)
        if one_step:
            await book(chosen)
        return chosen

    @flow.step(tools=[book])
    async def booking(seat: int) -> None:
        if not one_step:
            await book(seat)

    return flow


def points_to_experiments(report):
    return any("affidavit experiment" in warning for warning in report.warnings)


@pytest.mark.parametrize("one_step", [True, False])
async def test_changed_writes_lead_the_groups_and_are_not_blamed_on_the_prompt(runtime, one_step):
    for n in range(1, 6):
        await runtime.run(desk("old", one_step=one_step), {"n": n}, run_id=f"r{n}")
    new = desk("new", spoils=[2, 4], one_step=one_step)
    summary = await runtime.replay_all(new, fresh=["model"])
    assert [(g.example.tool, g.example.path, g.run_ids) for g in summary.groups] == [
        ("book", "$.seat", ("r4", "r2")),
        ("ask", "$.prompt", ("r5", "r3", "r1")),
    ]

    # With no fresh model each step stops at the prompt, so no write is known to have changed.
    summary = await runtime.replay_all(new)
    assert [(g.example.tool, len(g.run_ids)) for g in summary.groups] == [("ask", 5)]
    assert [found.unreached for found in summary.reports[0].differences] == [False, True]


async def test_only_a_replay_that_first_differs_in_a_model_call_points_to_experiments(runtime):
    await runtime.run(desk("old"), {"n": 1}, run_id="r")
    assert points_to_experiments(await runtime.replay("r", desk("new")))
    assert points_to_experiments((await runtime.replays("r"))[0])
    assert points_to_experiments(await runtime.replay("r", desk("old", spoils=[1]), fresh="model"))
    assert not points_to_experiments(await runtime.replay("r", desk("old"), fresh="model"))
    moved = await runtime.replay("r", desk("old", one_step=False))
    assert moved.verdict == "unacceptable" and not points_to_experiments(moved)
