"""A run's page in Chromium: what happened in it is shown as what it is."""

import json
import re
import threading

import affidavit as af
from tests.host.runtime.experiments.desk import BUDGET, Desk, look
from tests.host.ui import flows
from tests.host.ui.flows import MARKUP
from tests.host.ui.test_browser import command

LONG = "word " * 5_000 + "THE END"


def is_harmless(page):
    return page.locator("#planted, img, main script").count() == 0


def open_all(page):
    page.evaluate("document.querySelectorAll('details').forEach((one) => (one.open = true))")


def name_of(row):
    return row.locator("> summary .name")


def giving(value):
    return lambda: value


def looking(count, fault):
    """Many steps, of which the last makes `count` calls. Its check names one of them."""

    @af.tool(effect="read")
    async def look(number: int) -> int:
        return number

    flow = flows.chain(60)

    @flow.step(tools=[look], needs=["task_0059"])
    async def looks() -> list:
        return [await look(number) for number in range(count)]

    @flow.check
    def lucky(looks: af.Calls) -> af.Finding:
        return af.Finding(False, MARKUP, calls=[looks[fault]])

    return flow


def family(note="fine"):
    """Runs a child for each size. One fails its check, and each runs a child of its own."""

    @af.tool(effect="read")
    async def weigh(size: int) -> int:
        return size

    @af.tool(effect="read")
    async def measure(size: int) -> int:
        return await weigh(size)

    leaf, child, flow = af.Flow("leaf"), af.Flow("sizing"), af.Flow("family")

    @leaf.step
    async def tip(size: int) -> str:
        return f"tip of {size}"

    @child.step(tools=[measure, weigh])
    async def sized(size: int, ctx: af.Context) -> dict:
        await ctx.run(leaf, {"size": size})
        return {"size": await measure(size), "note": note}

    @child.check
    def small(sized: af.Calls) -> af.Finding:
        return af.Finding(sized[0].result < 50, note, calls=sized[0])

    @flow.step(tools=[measure, weigh])
    async def fan(ctx: af.Context) -> list:
        async def one(size):
            return str((await ctx.run(child, {"size": size})).status)

        return await ctx.map(one, [1, 99])

    @flow.step(tools=[weigh], needs=["fan"])
    async def pairs(ctx: af.Context) -> list:
        async def both(size):
            return await weigh(size) + await weigh(-size)

        return await ctx.map(both, [3, 4])

    return flow


def wordy(text):
    """Has a long text wherever a run can have one."""

    @af.tool(effect="model")
    async def chat(messages: list) -> dict:
        return {"role": "assistant", "content": f"reply {text}", "refusal": None}

    @af.tool(effect="read")
    async def broken() -> None:
        raise af.ToolError(f"error {text}")

    child, flow = af.Flow("inner"), af.Flow("wordy")
    child.step(lambda: f"inner {text}", id="within")

    @flow.step(tools=[chat, broken], needs=["hidden"])
    async def said(given: str, ctx: af.Context) -> str:
        note = await ctx.artifact(f"artifact {text}", name="note", narrative=f"narrative {text}")
        await ctx.evidence("lint", passed=True, artifacts=[note], detail=f"evidence {text}")
        await chat([{"role": "user", "content": f"prompt {text}"}])
        await ctx.run(child)
        try:
            await broken()
        except af.ToolError:
            return f"output {text}"
        return ""

    @flow.step(visibility="flow")
    async def hidden(ctx: af.Context) -> str:
        await ctx.artifact("kept from operators", name="private", visibility="flow")
        return "kept from operators"

    @flow.check
    def short(said: str) -> af.Finding:
        return af.Finding(False, f"reason {text}")

    return flow


def test_a_finding_leads_to_its_call_and_a_box_to_its_step(page, expect, viewer, host):
    run, url = host.run(looking(400, 217)), viewer()
    (call,) = next(finding.calls for finding in run.findings if finding.calls)
    page.goto(f"{url}run?id={run.id}&page=2")
    expect(page.locator("details.call")).to_have_count(0)
    page.locator("#findings").get_by_role("link", name="look").click()
    assert page.url.endswith(f"run?id={run.id}&call={call}#call-{call}")
    row = page.locator(f"#call-{call}")
    expect(row.get_by_text("Named by lucky")).to_be_in_viewport()
    expect(name_of(row)).to_contain_text("✗ lucky number=217")
    expect(page.locator(".call.named, .call[open]")).to_have_count(1)
    assert is_harmless(page) and page.locator("details.call").count() < 200
    page.get_by_role("link", name=re.compile(r"Show \d+ more")).first.click()
    expect(page.locator("details.call")).to_have_count(400)

    page.goto(f"{url}run?id={run.id}&call={MARKUP}")
    expect(page.locator("#timeline")).to_contain_text("This run has no call <img")

    # These boxes' steps share no prefix, and all but the first lie past the first page.
    flow, names = af.Flow("wide"), [f"a{number}" for number in range(60)]
    for name in (*names, "left", "right", "up", "down", "over"):
        flow.step(lambda: 1, id=name, needs=[] if name in names else names)
    page.goto(f"{url}run?id={host.run(flow).id}")
    for number in range(page.locator("#graph a").count()):
        box = page.locator("#graph a").nth(number)
        name = re.split("[ :*]", box.locator("title").text_content())[0]
        box.click()
        expect(name_of(page.locator(".step[open]:target"))).to_contain_text(name)
        page.go_back()


def test_a_child_flow_is_shown_by_name_with_its_own_outcome(page, expect, viewer, host):
    run = host.run(family(MARKUP))
    assert run.outputs["fan"] == ["accepted", "rejected"]
    page.goto(f"{viewer()}run?id={run.id}")
    expect(page.locator("#graph")).to_contain_text("child failed")
    expect(page.locator("#children")).to_contain_text("1 of 4 failed")
    failed = page.locator("details.child[open]")
    expect(name_of(failed)).to_have_text("✗ sizing child flow ✗ rejected in a map size=99")
    expect(failed.locator(".findings li", has_text="small")).to_contain_text(MARKUP)
    expect(name_of(failed.locator(".call.named"))).to_contain_text("measure")
    expect(name_of(failed.locator(".call.named .call"))).to_contain_text("weigh")
    expect(failed.get_by_text('"size": 99,')).to_be_visible()
    open_all(page)
    items = [item.locator(".preview").all_inner_texts() for item in page.locator(".item").all()]
    assert sorted(items) == [["size=3", "size=-3"], ["size=4", "size=-4"]]
    assert is_harmless(page) and not re.search("flow:|map:|call:", page.inner_text("main"))

    page.locator("#children").get_by_role("link", name="sizing").click()
    expect(page.locator("#status h1")).to_have_text("✗ rejected sizing")
    expect(page.locator("#graph a")).to_have_text([re.compile("sized")])
    expect(name_of(page.locator("#timeline > .step"))).to_contain_text(["sized"])
    open_all(page)
    text = page.inner_text("main")
    assert "tip of 99" in text and not re.search("tip of 1|pairs|flow:|map:", text)
    page.get_by_role("link", name="Open the child flow").click()
    for step in ("sized", "fan"):
        page.locator("#status span", has_text=f"run by step {step}").get_by_role("link").click()
        expect(name_of(page.locator(".step[open]:target"))).to_contain_text(step)
    expect(page.locator("#status h1")).to_contain_text("family")


def test_a_value_keeps_its_keys_and_positions_and_has_a_raw_view(page, expect, viewer, host):
    def said(text, **more):
        return {"role": "assistant", "content": text, **more}

    called = {"id": "call-7", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    values = {
        "keyed": {"draft": said("one"), "final": said(MARKUP, refusal=None), "score": 3},
        "mixed": [1, said("two"), {"k": said("three")}],
        "chat": [said(None, tool_calls=[called])],
        "lines": "\nfirst\nsecond",
    }
    flow = af.Flow("shapes")
    for name in values:
        flow.step(giving(values[name]), id=name)
    page.goto(f"{viewer()}run?id={host.run(flow).id}")
    open_all(page)

    def shown(name):
        return page.locator(".step", has=page.get_by_text(name, exact=True)).locator(".exactly")

    expect(shown("keyed").locator("> pre, li > p, .aside")).to_have_text(
        ['{ "draft":', "one", '"final":', MARKUP, '{"refusal": null}', '"score": 3 }']
    )
    assert json.loads(shown("mixed").locator("pre").text_content()) == values["mixed"]
    expect(shown("chat").locator(".aside")).to_contain_text('null, "tool_calls[0].id": "call-7"')
    assert is_harmless(page)
    for name, value in values.items():
        open_all(page)
        shown(name).get_by_role("link", name="raw").click()
        assert json.loads(page.text_content("#whole")) == value and is_harmless(page)
        if name != "lines":
            page.go_back()
    page.get_by_role("link", name="Show it as text").click()
    assert page.text_content("#whole") == values["lines"]


def test_whatever_is_cut_can_be_had_whole_and_a_file_can_have_it_all(
    page, viewer, host, store, tmp_path
):
    kinds = [
        "input",
        "prompt",
        "reply",
        "error",
        "output",
        "inner",
        "reason",
        "artifact",
        "narrative",
        "evidence",
    ]
    text = LONG + MARKUP
    run, url = host.run(wordy(text), {"given": f"input {text}"}), viewer()
    note = next(each.id for each in host.artifacts(run.id) if each.name == "note")
    addresses, whole = set(), ""
    for address in (f"run?id={run.id}", f"artifact?id={note}"):
        page.goto(url + address)
        assert "THE END" not in page.text_content("main")
        links = page.locator(".more a").evaluate_all("all => all.map((one) => one.href)")
        assert len(links) == page.locator(".more").count()
        addresses.update(links)
    for address in addresses:
        page.goto(address)
        found = page.text_content("#whole")
        assert "THE END" in found and is_harmless(page)
        whole += found
    assert [kind for kind in kinds if f"{kind} {LONG}" not in whole] == []
    for query in (f"id={run.id}&of=output&key=hidden", f"id={run.id}~hidden&of=payload"):
        page.goto(f"{url}value?{query}")
        assert page.text_content("#whole") == "(withheld: flow)"
    for query in (
        "of=output&key=none",
        "of=finding&key=-1",
        "of=result",
        "of=x",
        "of=upgrade&key=0",
    ):
        assert page.request.get(f"{url}value?id={run.id}&{query}").status == 400
    assert page.request.get(f"{url}value?of=payload").status == 400

    requests, file = [], tmp_path / "run.html"
    command("-m", "affidavit", "show", run.id, "--store", store, "--html", file, "--all")
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri(), wait_until="networkidle")
    held = page.text_content("main")
    assert [kind for kind in kinds if f"{kind} {LONG}" not in held] == []
    assert "kept from operators" not in held and "more character" not in held
    assert page.locator("img, script, form, a:not([href^='#'])").count() == 0
    assert requests == [file.as_uri()]


def test_time_goes_on_during_a_slow_call_and_the_rows_keep_their_ids(page, expect, viewer, host):
    go, child, flow = threading.Event(), af.Flow("late"), af.Flow("slow")
    child.step(lambda: 1, id="within")

    @af.tool(effect="model")
    def think(messages: list) -> bool:
        return go.wait(100)

    @flow.step(tools=[think])
    async def first(ctx: af.Context) -> None:
        await ctx.call(think, [{"role": "user", "content": "long " * 200}])
        await ctx.run(child)

    flow.step(lambda: 2, id="second")

    def ids():
        every = page.locator("#timeline details, main .scroll")
        return set(every.evaluate_all("all => all.map((one) => `${one.id} ${one.className}`)"))

    url, run = viewer(), host.start(flow)
    page.goto(f"{url}run?id={run.id}")
    for time in (".call > summary .number", ".step[open] > summary .number", "#budget dd"):
        expect(page.locator(time).first).to_contain_text(re.compile(r"^([2-9]|\d\d)(\.\d)? s"))
    before = ids()
    go.set()
    expect(page.locator("#status h1")).to_contain_text("accepted")
    page.reload()
    assert before < ids() and not any(each.startswith(" ") for each in ids())
    assert name_of(page.locator("#timeline > .step")).count() == 2


def test_the_header_says_who_stopped_a_run_and_leads_to_what_it_belongs_to(
    page, expect, viewer, host
):
    url, status = viewer(), page.locator("#status")
    run = host.run(flows.asking(), session=MARKUP[:60], labels={"team": "<b>a&b"})
    host.cancel(run.id, by="<i>ann")
    page.goto(f"{url}run?id={run.id}")
    expect(status).to_contain_text("The run was cancelled by '<i>ann'.")
    assert is_harmless(page)
    status.get_by_role("link", name="team=<b>a&b").click()
    expect(page.locator("table.runs tbody tr")).to_have_count(1)
    page.go_back()
    status.get_by_role("link", name=MARKUP[:60]).click()
    expect(page.locator("h1")).to_contain_text(MARKUP[:60])

    run = host.run(flow := flows.thrifty())
    host.deny(run.id, by="bob", reason=MARKUP)
    host.resume(run.id, flow)
    page.goto(f"{url}run?id={run.id}")
    expect(status).to_contain_text(f"bob refused to raise the budget: “{MARKUP}”")

    run = host.run(flow := flows.shop([]), {"order_id": "A-1"})
    host.deny(run.id, by="cy", reason=MARKUP)
    host.resume(run.id, flow)
    page.goto(f"{url}run?id={run.id}")
    expect(page.locator("#answers li")).to_contain_text(re.compile("cy denied.*refund.*<img", re.S))
    assert is_harmless(page)

    page.goto(f"{url}run?id={host.replay(run.id, flow).id}")
    expect(status.locator("h1")).to_have_text("✓ acceptable refund")
    assert "non certifiable" not in page.text_content("main") + page.title()

    desk = Desk(look())
    host.run(desk.flow)
    report = host.experiment(desk.flow, budget=BUDGET)
    page.goto(f"{url}run?id={report.runs[0].samples[0].id}")
    experiment = status.locator("span", has_text="experiment ").get_by_role("link")
    expect(experiment).to_have_attribute("href", f"./experiment?id={report.id}")


def test_estimated_spend_is_marked(page, expect, viewer, host):
    @af.tool(effect="model", reserve=af.Cost(usd="0.30"), cost=lambda _: af.Cost())
    async def think() -> int:
        return 1

    flow = af.Flow("guessing")

    @flow.step(tools=[think])
    async def thought() -> int:
        return await think()

    page.goto(f"{viewer()}run?id={host.run(flow).id}")
    expect(page.locator("#status")).to_contain_text("spent $0.30 (estimated)")
    expect(page.locator("#budget")).to_contain_text("~$0.30")
