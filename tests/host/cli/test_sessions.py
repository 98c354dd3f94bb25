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
