"""`affidavit upgrade`."""

import pytest

pytestmark = pytest.mark.slow


def test_a_deploy_upgrades_the_runs_that_it_can(cli, shop, sent):
    for to in ("ann", "bob"):
        cli("run", shop, "--input", "cents=500", "--input", f"to={to}", "--run-id", to)
    shop.write_text(shop.read_text().replace("pay(to, price)", "pay(to.replace('o', ''), price)"))
    assert "affidavit upgrade" in cli("resume", "ann", "--json").json["message"]
    checked = cli("upgrade", shop, "--check", "--json")
    assert (checked.status, checked.json["ann"]) == (1, None)
    assert checked.json["bob"]["code"] == "upgrade.refused"
    assert cli("resume", "ann").status == 2
    assert "1 of 2 open runs" in cli("upgrade", shop, "--by", "ci").out
    assert cli("upgrade", shop, "--run", "an").status == 2
    assert cli("upgrade", shop, "--run", "ann").status == 0
    cli("approve", "ann")
    run = cli("resume", "ann", "--json").json
    assert (run["status"], sent()) == ("accepted", ["ann 500"])
    assert "'ci' upgraded" in cli("show", "ann").out
    assert run["fingerprint"] in cli("sql", "SELECT fingerprint FROM runs", "--json").out
