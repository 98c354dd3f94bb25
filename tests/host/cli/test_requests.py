"""`affidavit requests`."""


def test_requests_are_listed_oldest_first_with_the_commands_that_answer_them(cli, shop):
    for run_id in ("first", "second"):
        cli("run", shop, "--input", "cents=500", "--run-id", run_id)
    listed = cli("requests", "--json").json
    assert [(each["run_id"], each["kind"]) for each in listed] == [
        ("first", "approval"),
        ("second", "approval"),
    ]
    printed = cli("requests", "--limit", "1").out
    assert f"approve first --request {listed[0]['id']}" in printed
    assert "second" not in printed
    assert "No open requests" in cli("requests", "--kind", "question").out
