"""One recorded run, and each kind of edit to its code, data or policy with its verdict."""

import pytest

import affidavit as af

pytestmark = pytest.mark.anyio

SOURCE = """
import affidavit as af

executed = []

@af.tool(effect="read")
async def look(sku):
    executed.append("look")
    return {"cents": 100}

@af.tool(effect="model")
async def draft(prompt):
    executed.append("draft")
    return "Dear customer"

@af.tool(effect="write")
async def pay(to, cents):
    executed.append("pay")
    return "paid"

@af.tool(effect="write", identity=lambda topic: topic)
async def mail(topic, body):
    executed.append("mail")

prices = af.Dataset("prices", version="1", hash=HASH, location=FILE)
envelope = af.Envelope(
    may_differ=["report.text", "report.rows[*].note", "artifact:memo.wording", "tool:pay"],
    tolerances={"report.score": 0.05, "report.total": "10%"},
)
flow = af.Flow("shop", datasets=[prices], envelope=envelope)
shipping = af.Flow("shipping")

async def tip(staff):
    await pay(staff, 1)

@shipping.step(tools=[pay])
async def postage(grams):
    return await pay("post", grams)

@flow.step(tools=[look])
async def order(sku):
    item = await look(sku)
    return {"cents": item["cents"], "sizes": [1, 2]}

@flow.check
def affordable(order):
    return order["cents"] <= 500

@flow.step(tools=[pay])
async def payment(order, ctx: af.Context):
    await pay("shop", 100)
    await pay("courier", 5)
    await ctx.map(tip, ["ann", "bo"])
    await ctx.run(shipping, {"grams": 20})

@flow.step(tools=[draft, mail], needs=["payment"])
async def letter():
    await mail("receipt", await draft("thank them"))

@flow.step
async def report(ctx: af.Context):
    await ctx.artifact({"wording": "a", "amount": 1}, name="memo")
    return {"text": "done", "score": 0.8, "total": 200, "rows": [{"id": 1, "note": "x"}]}

@flow.check
def polite(report):
    return "idiot" not in report["text"]
"""

SAME, WARNED, WRONG = "acceptable", "acceptable_with_warnings", "unacceptable"
SHOP, COURIER = '    await pay("shop", 100)\n', '    await pay("courier", 5)\n'
OPTIONS, CHECK = "envelope=envelope", "@flow.check\ndef polite"
GUARD = (
    "@flow.guard(tools=[pay])\ndef small(call, calls):\n    return call.arguments['cents'] < {}\n"
)

# Each row: the edit, as pairs of old and new text; the verdict; the first divergence's kind, or
# for an acceptable one `tolerated` or the kind of its drift.
CHANGES = {
    "nothing": ([], SAME, None),
    "a comment": (["    item =", "    # Once.\n    item ="], SAME, None),
    "a renamed variable": (["item", "found"], WARNED, "plan"),
    "key order": (
        ['"cents": item["cents"], "sizes": [1, 2]', '"sizes": [1, 2], "cents": item["cents"]'],
        WARNED,
        "plan",
    ),
    "arguments by keyword": (['pay("shop", 100)', 'pay(cents=100, to="shop")'], WARNED, "plan"),
    "a tool's body": (['return "paid"', 'return "sent"'], WARNED, "plan"),
    "a version": ([OPTIONS, f"{OPTIONS}, version='2'"], WARNED, "plan"),
    "a deprecated flow": ([OPTIONS, f"{OPTIONS}, state='deprecated'"], WARNED, "plan"),
    "a budget": ([OPTIONS, f"{OPTIONS}, budget=af.Budget(calls=99)"], WARNED, "plan"),
    "a looser check": (["<= 500", "<= 900"], WARNED, "plan"),
    "a removed check": ([CHECK, "def polite"], WARNED, "plan"),
    "a guard that passes": ([CHECK, GUARD.format(999) + CHECK], WARNED, "plan"),
    "a dropped dependency": ([', needs=["payment"]', ""], WARNED, "plan"),
    "a required check": (
        [OPTIONS, f"{OPTIONS}, policy=af.Policy(required_checks=['polite'])"],
        WARNED,
        "policy",
    ),
    "a narrower envelope": ([OPTIONS, "envelope='exact'"], WARNED, "policy"),
    "a dataset's version": (['version="1"', 'version="2"'], WARNED, "dataset"),
    "a deprecated dataset": (["=FILE", "=FILE, state='deprecated'"], WARNED, "dataset"),
    "a dataset's content": (["=FILE", "=EDITED"], WARNED, "dataset"),
    "a missing dataset": (["=FILE", "=FILE + '.gone'"], WARNED, "dataset"),
    "an unmet package": ([OPTIONS, f"{OPTIONS}, packages=['attrs<1']"], WARNED, "environment"),
    "an unmet Python": ([OPTIONS, f"{OPTIONS}, python='<3'"], WARNED, "environment"),
    "free text": (['"done"', '"finished"'], WARNED, "tolerated"),
    "free text in a list": (['"note": "x"', '"note": "y"'], WARNED, "tolerated"),
    "free text in an artifact": (['"wording": "a"', '"wording": "b"'], WARNED, "tolerated"),
    "a number on its bound": (["0.8,", "0.85,"], WARNED, "tolerated"),
    "a number within its share": (["200", "180"], WARNED, "tolerated"),
    "a number past its bound": (["0.8,", "0.851,"], WRONG, "output"),
    "a number past its share": (["200", "221"], WRONG, "output"),
    "a number that became NaN": (["0.8,", "float('nan'),"], WRONG, "output"),
    "a number that became text": (["0.8,", "'0.8',"], WRONG, "output"),
    "free text that fails its check": (['"done"', '"idiot"'], WRONG, "finding"),
    "free text whose check is gone": (['"done"', '"x"', CHECK, "def polite"], WRONG, "finding"),
    "free text beside a fixed field": (['"done"', '"x"', '"id": 1', '"id": 2'], WRONG, "output"),
    "a longer list": (['"x"}]', '"x"}, {}]'], WRONG, "output"),
    "list order": (["[1, 2]", "[2, 1]"], WRONG, "output"),
    "an integer as a float": (["[1, 2]", "[1.0, 2]"], WRONG, "output"),
    "a list as a tuple": (["[1, 2]", "(1, 2)"], WRONG, "output"),
    "an envelope widened afterwards": (
        ["[1, 2]", "[3]", '"report.text"', '"*"'],
        WRONG,
        "output",
    ),
    "an artifact's content": (['"amount": 1', '"amount": 2'], WRONG, "artifact"),
    "an artifact's name": (['name="memo"', 'name="note"'], WRONG, "artifact"),
    "a read's argument": (["await look(sku)", "await look(sku + 's')"], WRONG, "call"),
    "a dropped read": (["await look(sku)", "{'cents': 100}"], WRONG, "call"),
    "a prompt": (["thank them", "thank you"], WRONG, "call"),
    "an exception": (["    item =", "    1 / 0\n    item ="], WRONG, "call"),
    "a new step": ([CHECK, f"flow.step(lambda: 1, id='new')\n{CHECK}"], WRONG, "step"),
    "a stricter check": (["<= 500", "<= 50"], WRONG, "finding"),
    "a crashing check": (["<= 500", "<= None"], WRONG, "finding"),
    "a write's amount": (['"shop", 100', '"shop", 101'], WRONG, "write"),
    "a write's amount as a float": (['"shop", 100', '"shop", 100.0'], WRONG, "write"),
    "a dropped write": ([COURIER, ""], WRONG, "write"),
    "a repeated write": ([COURIER, COURIER * 2], WRONG, "write"),
    "swapped writes": ([SHOP + COURIER, COURIER + SHOP], WRONG, "write"),
    "a write in a map item": (["pay(staff, 1)", "pay(staff, 2)"], WRONG, "write"),
    "a dropped map item": (['["ann", "bo"]', '["ann"]'], WRONG, "write"),
    "a write in a child flow": (['"post", grams', '"post", grams + 1'], WRONG, "write"),
    "a child flow's input": (['"grams": 20', '"grams": 21'], WRONG, "input"),
    "a dropped child flow": (['await ctx.run(shipping, {"grams": 20})', "pass"], WRONG, "step"),
    "an argument outside a write's identity": (
        ['await draft("thank them")', 'await draft("thank them") + "!"'],
        WRONG,
        "write",
    ),
    "a write declared as a read": (['"write", identity', '"read", identity'], WRONG, "write"),
    "a guard that refuses a write": ([CHECK, GUARD.format(50) + CHECK], WRONG, "write"),
    "a removed step that wrote": (
        ['@flow.step(tools=[draft, mail], needs=["payment"])\n', ""],
        WRONG,
        "step",
    ),
    "a dependency between writes turned round": (
        [
            ', needs=["payment"]',
            "",
            "(tools=[pay])\nasync def payment",
            "(tools=[pay], needs=['letter'])\nasync def payment",
        ],
        WRONG,
        "write",
    ),
}
WRITES_LOST_ON_THE_WAY = {
    "a read's argument",
    "a prompt",
    "an exception",
    "a child flow's input",
    "a dropped child flow",
    "a removed step that wrote",
}


@pytest.fixture
def anyio_backend():
    return "trio"


def edited(folder, number, edits):
    """The flow with these edits, and the list of the tools that it executes."""
    source = SOURCE
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    data, other = folder / "prices.csv", folder / "edited.csv"
    data.write_text("pen,100")
    other.write_text("pen,200")
    file = folder / f"shop{number}.py"
    file.write_text(source)
    names = {"HASH": af.dataset_hash(data), "FILE": str(data), "EDITED": str(other)}
    exec(compile(source, file, "exec"), names)
    return names["flow"], names["executed"]


def described(report):
    if report.first_divergence:
        return {report.first_divergence.kind}
    if report.differences:
        return {"tolerated"}
    return {change.partition(":")[0] for change in report.drift} or {None}


async def test_each_kind_of_change_gets_its_verdict_and_no_tool_is_executed(runtime, tmp_path):
    run = await runtime.run(edited(tmp_path, "", [])[0], {"sku": "pen"})
    assert run.status == "accepted", run.reason
    got, wanted = {}, {}
    for number, (name, (edits, verdict, kind)) in enumerate(CHANGES.items()):
        flow, executed = edited(tmp_path, number, edits)
        report = await runtime.replay(run.id, flow)
        writes = [found.tolerated for found in report.differences if found.kind == "write"]
        got[name] = str(report.verdict), described(report), bool(writes), any(writes), executed
        wanted[name] = verdict, {kind}, kind == "write" or name in WRITES_LOST_ON_THE_WAY, False, []
    assert {name: row for name, row in got.items() if row != wanted[name]} == {}


async def test_a_stopped_run_does_not_vouch_for_writes_that_it_never_showed(runtime, tmp_path):
    rejected = ['"idiot" not in report["text"]', "False", "def report(", "def report(letter, "]
    run = await runtime.run(edited(tmp_path, "", rejected)[0], {"sku": "pen"})
    assert run.status == "rejected"
    new_step = f"flow.step(lambda: 1, id='new', tools=[pay])\n{CHECK}"
    for number, (edits, verdict) in enumerate(
        [
            ([], SAME),
            ([CHECK, GUARD.format(50) + CHECK], WRONG),
            ([CHECK, new_step], "non_certifiable"),
        ]
    ):
        flow, _ = edited(tmp_path, number, [*rejected, *edits])
        assert (await runtime.replay(run.id, flow)).verdict == verdict, edits


async def test_a_write_that_was_put_to_a_person_must_be_proposed_unchanged(runtime, tmp_path):
    asking = ['(effect="write")', '(effect="write", approval=True)']
    flow, _ = edited(tmp_path, "", asking)
    run = await runtime.run(flow, {"sku": "pen"})
    await runtime.cancel(run.id)
    assert (await runtime.replay(run.id, flow)).verdict == SAME
    dearer, _ = edited(tmp_path, 1, [*asking, '"shop", 100', '"shop", 900'])
    first = (await runtime.replay(run.id, dearer)).first_divergence
    assert (first.kind, first.path, first.recorded, first.replayed) == (
        "write",
        "$.cents",
        100,
        900,
    )
