import shlex
from pathlib import Path

import pytest

CHAT = """
import affidavit as af

flow = af.Flow("chat")

@flow.step
async def turn(ctx: af.Context) -> list:
    await ctx.session.append(await ctx.receive("said"))
    return await ctx.session.items()
"""


@pytest.mark.slow
def test_a_session_is_signalled_run_listed_and_erased(cli):
    Path("chat.py").write_text(CHAT)
    assert "There is no store" in cli("signal", "--session=s", "said", "lost").err
    cli("run", "chat.py", "--session=another")
    assert cli("signal", "--session=s", "said", "hi", "--json").json["session"] == "s"
    run = cli("run", "chat.py", "--session=s", "--json").json
    assert (run["session"], run["outputs"]) == ("s", {"turn": ["hi"]})
    assert "ctx.session.append" in cli("show", run["id"]).out
    cli("show", run["id"], "--html", "run.html")
    assert "ctx.session.append" in Path("run.html").read_text(encoding="utf-8")
    assert [each["id"] for each in cli("list", "--session=s", "--json").json] == [run["id"]]
    assert cli("list", "--session=t", "--json").json == []
    cli("signal", "--session=another", "said", "late")
    assert [each["status"] for each in cli("resume-all", "chat.py", "--json").json.values()] == [
        "accepted"
    ]
    [turn] = cli("session", "another", "--json").json["turns"]
    assert (turn["items"], turn["run"]["status"]) == (["late"], "accepted")
    cli("run", "chat.py", "--session=another")
    older = cli("session", "another", "--limit=1").out.split()[-1]
    assert '\n  "late"\n' in cli("session", "another", *shlex.split(older)).out
    assert cli("erase", "--session=s", "--json").json["runs"] == [run["id"]]
    assert "Give RUN NAME" in cli("signal", "--session=s", "said", "hi", "more").err


def test_what_an_erasure_leaves_and_what_a_packet_lacks_are_said(cli):
    Path("chat.py").write_text(
        CHAT.replace("    await ctx", "    await ctx.session.items()\n    await ctx")
    )
    for run_id in ("one", "two", "three"):
        cli("run", "chat.py", "--session=s", "--run-id", run_id)
        if run_id != "three":
            cli("signal", run_id, "said", "hi")
            cli("resume", run_id)
    for said in (cli("export", "two", "--out=two.zip"), cli("verify", "two.zip")):
        assert "lacks:\n    the items that it read from other runs of session 's'" in said.out
    erased = cli("erase", "--session=s")
    assert (erased.status, erased.out.splitlines()) == (
        1,
        [
            "Nothing was erased.",
            "✗ not erased  3 runs",
            "  three is open",
            "  one is needed by three",
            "  two is needed by three",
            "  Let the open runs end, or cancel them. Then erase again.",
        ],
    )
    cli("cancel", "three")
    assert cli("erase", "--session=s").status == 0
