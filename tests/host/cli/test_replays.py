"""`affidavit replay` and `affidavit diff`."""

from pathlib import Path
from xml.etree import ElementTree

import pytest


@pytest.fixture
def paid(cli, shop):
    for cents in (5, 6, 70):
        cli("run", shop, "--run-id", f"r{cents}", "--input", f"cents={cents}")


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.slow
def test_replay_all_reports_progress_groups_and_junit(cli, shop, paid, sent):
    assert cli("replay", "--all", "--since", "7d", "--json").json["counts"]["acceptable"] == 3
    edit(shop, "pay(to, price)", "pay(to if price > 50 else '\\x1b<&\\ufffe', price)")
    printed = cli("replay", "--all", "--junit", "out/replay.xml")
    assert (printed.status, len(sent())) == (1, 3)
    assert "[3/3]" in printed.err and "\x1b" not in printed.out
    assert "2 runs  write · step payment · tool pay · at $.to" in printed.out
    suite = ElementTree.parse("out/replay.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert [case.get("name") for case in suite if case.find("failure") is not None] == ["r6", "r5"]
    assert cli("replay", "--all", "--flow", shop, "--limit", "1").status == 0
    assert cli("replay", "--all", "--until", "2001-01-01").status == 3


def test_misuse_is_refused_and_loses_nothing(cli, shop, paid):
    source = shop.read_text()
    for arguments, named in [
        ([], "--all"),
        (["r5", "--limit", "1"], "--limit"),
        (["--all", "--since", "last week"], "7d"),
        (["--all", "--junit", shop], ".xml"),
        (["--all", "--junit", "."], "--junit"),
        (["--all", "--fresh", "pay"], "never performs a write"),
        (["r5", "--fresh", "pay"], "never performs a write"),
        ([shop], "shop.py"),
    ]:
        printed = cli("replay", *arguments)
        assert printed.status == 2 and named in printed.err, arguments
    assert shop.read_text() == source


def test_a_packet_replays_with_no_store(cli, shop, paid):
    assert cli("export", "r5", "--out", "r5.zip").status == 0
    assert cli("replay", "r5.zip", "--store", "none").status == 0
    edit(shop, "pay(to, price)", "pay(to, price + 1)")
    assert cli("replay", "r5.zip", "--store", "none").status == 1
    assert not Path("none").exists()


def test_diff_shows_the_first_divergence_and_exits_zero(cli, paid):
    printed = cli("diff", "r5", "last")
    assert printed.status == 0
    assert (
        printed.out.index("Input 'cents'") < printed.out.index("follows") < printed.out.index("pay")
    )
    first = cli("diff", "r5", "r6", "--json").json["first"]
    assert (first["kind"], first["recorded"], first["replayed"]) == ("input", 5, 6)
    assert "alike" in cli("diff", "r5", "r5").out
    assert cli("diff", "r5", "absent").status == 2


def test_a_new_prompt_points_to_experiments_once_and_buries_no_write(cli, shop):
    model = (
        "@af.tool(effect='model', reserve=af.Cost(usd=0))\nasync def ask(prompt): ...\n\nflow = "
    )
    edit(shop, "flow = ", model)
    edit(shop, "tools=[pay]", "tools=[ask, pay]")
    edit(shop, "    return await pay", "    await ask('old')\n    return await pay")
    for cents in (5, 6, 70):
        cli("run", shop, "--run-id", f"r{cents}", "--input", f"cents={cents}")
    edit(shop, "'old'", "'new'")
    edit(shop, "pay(to, price)", "pay(to, min(price, 50))")
    assert "affidavit experiment" in cli("replay", "r5").out
    out = cli("replay", "--all", "--fresh", "model", "--junit", "replay.xml").out
    assert out.index("1 run  write") < out.index("2 runs  call")
    assert out.count("affidavit experiment") == 1
    failure = ElementTree.parse("replay.xml").find(".//testcase[@name='r70']/failure")
    assert failure.get("message").startswith("write")
