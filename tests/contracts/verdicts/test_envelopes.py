"""What an envelope accepts as a declaration, and which places its paths cover."""

from decimal import Decimal

import pytest

import affidavit as af
from affidavit.contracts.plans.envelope import tolerates


@pytest.mark.parametrize(
    ("path", "place", "covered"),
    [
        ("a", ("a", "b", 0), True),
        ("a.b", ("a",), False),
        ("a.b", ("a", "bc"), False),
        ("a[1]", ("a", 1), True),
        ("a[1]", ("a", "1"), False),
        ("a[1]", ("a", True), False),
        ("a[*].c", ("a", 7, "c"), True),
        ("a.*.c", ("a", "x", "y", "c"), False),
        ("a.**.c", ("a", "x", 0, "c"), True),
        ("a.**.c", ("a", "c"), True),
        ("*.id_*", ("a", "id_7"), True),
        ("a.ok?", ("a", "oks"), False),
        ("['a.b']['*']", ("a.b", "*"), True),
        ("['a.b']['*']", ("a.b", "c"), False),
    ],
)
def test_a_path_covers_what_it_names_and_all_beneath(path, place, covered):
    assert tolerates(af.Envelope(may_differ=path), place, "old", "new") is covered


@pytest.mark.parametrize(
    ("place", "before", "after", "tolerated"),
    [
        (("a", "n"), 1, 2.0, True),
        (("a", "n"), Decimal("1.5"), Decimal("2.51"), False),
        (("a", "n"), 1, True, False),
        (("a", "n"), 10**400, 10**400 + 1, True),
        (("a", "n"), 1, Decimal("1e999999999"), False),
        (("a",), {"n": 1}, None, False),
        (("a", "text"), "x", None, True),
    ],
)
def test_a_tolerance_holds_even_inside_what_may_differ(place, before, after, tolerated):
    envelope = af.Envelope(may_differ="a", tolerances={"a.n": 1})
    assert tolerates(envelope, place, before, after) is tolerated


@pytest.mark.parametrize(
    "options",
    [
        {"may_differ": ""},
        {"may_differ": "a..b"},
        {"may_differ": "a[x]"},
        {"may_differ": "$.a"},
        {"may_differ": [3]},
        {"tolerances": 0.1},
        {"tolerances": {"a": -1}},
        {"tolerances": {"a": "a bit"}},
        {"tolerances": {"a": float("inf")}},
        {"samples": 0},
        {"pass_rate": 90},
    ],
)
def test_a_malformed_envelope_is_refused(options):
    with pytest.raises(af.Refusal) as refused:
        af.Envelope(**options)
    assert refused.value.code == "option.invalid"


def test_a_plan_depends_on_what_an_envelope_means_and_not_on_how_it_is_written(tmp_path):
    (tmp_path / "steps.py").write_text("def a():\n    return 1\n")

    def fingerprint(table):
        file = tmp_path / "flow.toml"
        file.write_text(f'name = "f"\n{table}\n[[steps]]\nid = "a"\nfunction = "steps.py:a"\n')
        return af.load_flow(str(file)).program().plan.fingerprint

    bounded = fingerprint('[envelope]\ntolerances = {"a.x" = 1, "a.y" = "5%"}')
    assert bounded == fingerprint('[envelope]\ntolerances = {"a.y" = "5.0%", "a.x" = 1.0}')
    assert bounded != fingerprint('[envelope]\ntolerances = {"a.x" = 2, "a.y" = "5%"}')
    assert bounded != fingerprint("") == fingerprint('envelope = "exact"')
