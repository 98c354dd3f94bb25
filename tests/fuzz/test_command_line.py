"""Any value on a command line gives a result or a refusal, and a refusal changes nothing."""

import json
import shlex
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

import click
from hypothesis import example, given
from hypothesis import strategies as st

import affidavit as af
from affidavit.cli.main import invoke
from affidavit.cli.options import age_or_moment
from affidavit.contracts.values.locations import covers, parsed, segment
from affidavit.storage.addresses import Address, place_of
from tests.fuzz.desk import FLOW, WAITS, commits, waiting
from tests.fuzz.documents import costly, retyped, typed

# None of the values names a file, a flow or a server. Those after a `^` may be replaced.
COMMANDS = [
    "list --session ^chat --label ^plan=free --flow ^desk --limit ^5 --tenant ^default",
    "requests --session ^chat --label plan=^free --limit ^5",
    "spend --by ^tool --since ^7d --until ^2999-01-01 --label ^plan=free",
    "spend --by label:^plan",
    "show ^all",
    "why all~^work",
    "quota set ^q --usd ^5 --tokens ^9 --per ^customer --where plan=^paid --by ^ops --tenant q",
    "quota list --limit ^5 --label ^plan=free",
    "signal {signal} ^other ^5 --idempotency-key ^k",
    "signal --session ^chat ^other ^5",
    "approve {approval} --argument cents=^4 --argument due=^2025-02-01 --argument notes=^{{}}",
    "approve {approval} --argument ^to=me --by ^ops",
    "deny {approval} --reason ^no",
    "answer {question} ^null",
    "resolve {unknown} --happened --result ^5",
    "resolve {unknown} --not-happened --error ^no",
    "raise-budget {budget} --usd ^0.50 --seconds ^9 --calls ^9",
]
PLACES = [(command, at) for command in COMMANDS for at in range(command.count("^"))]
# No shell can pass a NUL, or half of a pair that doesn't stand for a byte.
arguments = typed.filter(lambda text: "\0" not in text and "\ud800" not in text)


def test_any_value_gives_a_result_or_a_refusal(host, own_store, capfd):
    @costly
    @given(st.sampled_from(PLACES), arguments, st.booleans())
    def check(place, text, as_json):
        command, at = place
        runs = {what: waiting(host, what).run_id for what in WAITS if f"{{{what}}}" in command}
        words = shlex.split(command.format(**runs))
        chosen = [index for index, word in enumerate(words) if "^" in word][at]
        words = [
            word.partition("^")[0] + text if index == chosen else word.replace("^", "")
            for index, word in enumerate(words)
        ]
        capfd.readouterr()
        with commits() as seen, ExitStack() as streams:
            status = invoke([*words, "--store", str(own_store), *["--json"] * as_json], streams)
        out, err = capfd.readouterr()
        assert status in (0, 1, 2, 4) and "\x1b" not in out + err
        assert status != 2 or (seen == [] and len(out + err) < 3000)
        assert not as_json or isinstance(json.loads(out), dict | list)

    check()


@given(typed | st.builds("{}{}".format, st.integers(0), st.sampled_from(["s", "m", " d", "w"])))
def test_an_age_is_in_the_past_and_any_time_has_a_zone(text):
    with suppress(click.BadParameter):
        when = age_or_moment(text)
        assert when.utcoffset() is not None and not text.endswith("m")
        if text.endswith(" d"):
            assert round((datetime.now(UTC) - when) / timedelta(1)) == int(text[:-1])


PASSWORD = "hunter2pass"
URLS = [
    f"postgresql://ann:{PASSWORD}@db.invalid:5432/shop?sslmode=require&schema=one",
    f"postgres://ann@[::1]:5432,db.invalid/shop?password={PASSWORD}",
]


@given(st.sampled_from(URLS), st.data())
def test_a_slip_in_a_stores_url_shows_no_password_and_what_is_shown_names_that_store(url, data):
    at = data.draw(st.integers(0, len(url)))
    slip = data.draw(st.sampled_from([*"@/:?&=%#;[], '\"\\\n", "", "%40", "%00", "\udc80"]))
    text = url[:at] + slip + url[at + data.draw(st.integers(0, 1)) :]
    try:
        place = place_of(text)
    except af.Refusal as refusal:
        assert refusal.code == "store.invalid" and PASSWORD not in refusal.message
    else:
        assert isinstance(place, Address) and PASSWORD not in f"{place} {place!r}"
        assert place_of(str(place)).shown == place.shown.rstrip()


@given(st.lists(st.integers(0, 99) | typed.filter(lambda key: len(key) <= 60), max_size=3))
@example(["C:\\a", "b\nc"])
def test_a_place_as_a_report_writes_it_is_a_path_that_covers_that_place(trail):
    path = "tool:pay.arguments" + "".join(map(segment, trail))
    assert covers(parsed(path), ("tool:pay", "arguments", *trail))
    assert not trail or not covers(parsed(path), ("tool:pay", "arguments", *trail[:-1], "other"))


@costly
@given(retyped("tool:pay.arguments.notes['a'][*].**"), st.booleans())
def test_an_experiment_takes_any_path_or_refuses_it_before_it_begins(host, data, listed):
    path = data.decode(errors="surrogateescape")
    options = {"may_differ": [path] if listed else path, "run_ids": ["all"], "samples": 1}
    with commits() as seen:
        try:
            report = host.experiment(FLOW, budget=af.Budget(usd="1"), **options)
        except af.Refusal:
            assert seen == []
        else:
            assert host.experiment_report(report.id).runs == report.runs
