import json
import random
from collections import OrderedDict
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PureWindowsPath
from urllib.parse import quote, urlencode
from uuid import UUID

import pydantic
import pytest

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.secrets.rules import RedactionRule, holds_mask
from affidavit.contracts.values.codec import decode, encode
from affidavit.contracts.values.jsontext import digest, dumps, loads
from affidavit.contracts.values.placeholders import Secret
from tests.contracts.secrets.planted import BODY, OPENAI, PASSWORD, SHAPES
from tests.paths import PUBLIC_DATA

AIRLINE = PUBLIC_DATA / "airline" / "conversations.jsonl"
MASK = "[redacted:openai]"
DEFAULT = Redactor()
KNOWING = Redactor(secrets={"DB": PASSWORD})


def redacted(value, redactor=DEFAULT, annotation=object):
    data, fired = redactor.redact(dumps(encode(value, annotation)))
    assert holds_mask(data) == bool(fired)
    assert redactor.redact(data) == (data, ())
    return decode(loads(data), annotation)


def nested(text, times):
    for _ in range(times):
        text = json.dumps({"inner": text})
    return text


@pytest.mark.parametrize(("name", "before", "key", "after"), SHAPES)
def test_a_well_known_key_is_masked_however_deeply_it_is_nested(name, before, key, after):
    text, expected = (f"é\n{before}{part}{after}\n." for part in (key, f"[redacted:{name}]"))
    assert DEFAULT.redact_text(text) == (expected, (name,))
    assert redacted(text.encode()) == expected.encode()
    for times in range(4):
        assert redacted(nested(text, times)) == nested(expected, times)


@pytest.mark.parametrize("before", ["KEY=", "_", "%20", "%253D", r"\u00e9", "\x1b[1;31m", "鍵"])
def test_an_escape_before_a_key_does_not_hide_it(before):
    assert redacted(before + OPENAI) == before + MASK


def test_a_private_key_that_was_cut_short_is_masked():
    cut = f"-----BEGIN PRIVATE KEY-----\n{BODY}\n{BODY}"
    assert redacted(nested(cut, 1)) == nested("[redacted:private-key]", 1)


@pytest.mark.parametrize(
    "value",
    [
        f"task-{BODY} risk-proj-{BODY} disk_test_{BODY} EURASIA{'A' * 16}",
        "sk-learn-is-a-library-for-machine-learning sk-ecdsa-sha2-nistp256@openssh.com",
        {"password": "correct horse", "api_key": "abc", "aws_secret_access_key": "unset"},
        "http://localhost:8080?to=ann@example.com https://example.com:443/@ann ssh://git@host:22",
        "postgres://ann:${PASSWORD}@db postgres://ann:{password}@db postgres://ann:***@db",
        'pem.replace("-----BEGIN PRIVATE KEY-----", "").replace("-----END PRIVATE KEY-----", "")',
        "xoxo-hugs-and-kisses [redacted] [redacted: see above]",
        "postgres://user:password@localhost/app mysql://root:YOUR_PASSWORD@db amqp://a:xxxx@mq",
        "Authorization: Bearer YOUR_ACCESS_TOKEN_HERE, Authorization: Bearer <token>",
        'headers = {"Authorization": f"Bearer {token}", "x-api-key": settings.anthropic_api_key}',
        "Authorization: required. Bearer authentication, Basic information, Basic Economy",
        {"authorization": "AUTH-12345", "note": "Card authorization: 48213377 approved"},
        "Bearer bonds-2031-series-A, Bearer Notes-2031-Series-B2. Bearer 2031/bonds/series-7A.",
        quote(f"https://x/?api_key=YOUR_API_KEY&page_token={BODY}&key=q1/report-2024.pdf", ""),
        quote("postgres://user:password@localhost/app http://x:8080?to=ann@example.com", ""),
        'SIGNED = ("authorization", "x-amz-content-sha256")',
        ("authorization", "x-amz-content-sha256"),
        "Authorization: Basic dXNlcjpwYXNzd29yZA==",
        "/v1?api_key=YOUR_API_KEY&token={token}&secret=${SECRET} ?key=reports/2024-q1-final.pdf",
        f"/items?page_token={BODY}&cursor={BODY}&sort_key=created_at&key=customer_name_last",
        "connect(host=host, user=user, password=settings.db_pass) sorted(rows, key=itemgetter1)",
        'host=db password=%s; "Server=db;Password=" + password + ";" Server=db;Password=<yours>;',
        f"hf_{'x' * 34} hf_hub_download npm_package_config_something_long_and_plain a.eyJ.b",
        [b"\x00\xff", '{"$bytes":"a"}', Secret("DB")],
    ],
)
def test_ordinary_data_comes_back_as_the_same_object(value):
    data = dumps(encode(value))
    assert KNOWING.redact(data)[0] is data
    assert not holds_mask(data)


@pytest.mark.skipif(not AIRLINE.exists(), reason="the airline conversations are not here")
def test_nothing_in_the_airline_conversations_is_redacted():
    lines = [dumps(loads(line)) for line in AIRLINE.read_bytes().splitlines()]
    assert lines
    assert [line for line in lines if DEFAULT.redact(line) != (line, ())] == []


@pytest.mark.parametrize(
    "spell",
    [
        str,
        repr,
        quote,
        lambda text: repr(text.encode()),
        lambda text: urlencode({"next": urlencode({"password": text})}),
        lambda text: json.dumps(text).replace("/", r"\/"),
        lambda text: nested(text, 5),
    ],
)
def test_a_registered_secret_is_masked_in_each_spelling(spell):
    assert redacted(spell(PASSWORD), KNOWING) == spell("HERE").replace("HERE", "[redacted:DB]")


@dataclass
class Login:
    password: str


class Open(pydantic.BaseModel, extra="allow"):
    note: str = ""


class Keys(Enum):
    LIVE = OPENAI


@pytest.mark.parametrize(
    "build",
    [
        lambda key: {key: 1, "other": [key]},
        lambda key: {1: key, (2, key): 3, key.encode(): 4},
        lambda key: {"$ref": key},
        lambda key: (b"\xff" + key.encode(), bytearray(key.encode())),
        lambda key: f"\udc80{key}\ud800",
        lambda key: [Path("/a", key, "b"), PureWindowsPath("c:/", key), Path(f"\udc80/{key}")],
        lambda key: {key, "m", "z"},
        lambda key: Login(key),
        lambda key: Open(**{key: key}),
        lambda key: Secret(key),
    ],
)
def test_every_stored_form_is_masked_and_still_decodes(build):
    assert redacted(build(OPENAI), annotation=Login | Open) == build(MASK)


def test_a_type_that_cannot_hold_a_mask_becomes_text():
    token = UUID(int=2**100 + 12345)
    redactor = Redactor(secrets={"T": str(token)})
    assert redacted([token, Keys.LIVE], redactor, list[Keys]) == ["[redacted:T]", MASK]


@pytest.mark.parametrize("tag", ["$bytes", "$map", "$set", "$object", "$path", "$other"])
def test_plain_data_that_looks_like_a_tag_is_masked_too(tag):
    data, _ = DEFAULT.redact(dumps({tag: {"a b": OPENAI}}))
    assert loads(data) == {tag: {"a b": MASK}}


def test_keys_and_members_that_mask_alike_stay_apart_whatever_their_order():
    value = {OPENAI + "a": 1, OPENAI + "b": 2, MASK: 3}
    expected = {"[redacted:openai#2]": 1, "[redacted:openai#3]": 2, MASK: 3}
    assert list(redacted(value).items()) == list(expected.items())
    assert digest(redacted(dict(reversed(value.items())))) == digest(expected)
    assert redacted(set(value)) == set(expected)
    assert redacted({(key,): n for key, n in value.items()}) == {
        (k,): n for k, n in expected.items()
    }


def test_a_rule_masks_its_secret_group_and_leaves_masks_and_structure_alone():
    redactor = Redactor(
        [RedactionRule("pin", r"pin=(?P<secret>\S+)"), RedactionRule("word", "red|class|pass")]
    )
    assert redactor.redact_text(f"pin=12 red {OPENAI}") == (
        f"pin=[redacted:pin] [redacted:word] {MASK}",
        ("openai", "pin", "word"),
    )
    assert redacted(Login("pin=1"), redactor, Login) == Login("pin=[redacted:pin]")


def test_overlapping_secrets_leave_no_remainder():
    redactor = Redactor(secrets={"A": "abcdefgh12", "B": "gh12345678"})
    assert redactor.redact_text("<abcdefgh12345678>")[0] == "<[redacted:A]>"


def test_a_secret_cannot_hide_in_something_like_a_mask():
    assert BODY not in DEFAULT.redact_text(f"[redacted:sk-{BODY}]")[0]


def test_a_url_encoded_mask_is_still_a_mask():
    assert holds_mask(dumps(urlencode({"key": MASK})))


def test_learning_a_secret_changes_no_earlier_redactor_and_forgets_nothing():
    assert KNOWING.with_secret("DB", PASSWORD) is KNOWING
    rotated = KNOWING.with_secret("DB", "from-a-file\n")
    text = f"{PASSWORD} from-a-file"
    assert rotated.redact_text(text)[0] == "[redacted:DB] [redacted:DB]"
    assert KNOWING.redact_text(text)[0] == "[redacted:DB] from-a-file"


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: RedactionRule("a", "(x"), "not a regular expression"),
        (lambda: RedactionRule("a", "x*"), "matches empty text"),
        (lambda: RedactionRule("a", b"x"), "of type bytes"),
        (lambda: RedactionRule("a]", "x"), "can't name"),
        (lambda: Redactor(["x+"]), "not a list of rules"),
        (lambda: Redactor(RedactionRule("a", "x")), "not a list of rules"),
        (lambda: Redactor(secrets={"A": None}), "'A' is of type NoneType"),
        (lambda: DEFAULT.with_secret("A", " "), "'A' is empty"),
        (lambda: DEFAULT.with_secret("A", "hunter2"), "fewer than 8"),
    ],
)
def test_a_bad_rule_or_secret_is_refused_with_its_cause(build, cause):
    with pytest.raises(Refusal, match=cause) as caught:
        build()
    assert caught.value.code == "option.invalid"
    assert "hunter2" not in caught.value.message


def test_the_prefilter_misses_no_match_and_redaction_is_idempotent():
    draw = random.Random(1)
    parts = ["".join(shape[1:]) for shape in SHAPES] + [*'\\\n"/:@-_ é', MASK, "pin=", PASSWORD]
    redactor = Redactor([RedactionRule("pin", r"pin=(?P<secret>\S+)")], {"DB": PASSWORD})
    matched = 0
    for _ in range(2000):
        text = "".join(part[: draw.choice([9, 30, 999])] for part in draw.choices(parts, k=3))
        if any(any(rule.spans(text)) for rule in DEFAULT.defaults.rules):
            matched += 1
            assert all(map(DEFAULT.defaults.may_match, (text.encode(), dumps(text)))), text
        once, _ = redactor.redact_text(text)
        assert redactor.redact_text(once) == (once, ())
    assert matched > 500


@pytest.mark.parametrize(
    "around",
    [
        lambda key: {"Authorization": f"Token {key}"},
        lambda key: {"headers": {"x-api-key": key}},
        lambda key: [["Accept", "*/*"], ["Authorization", f"Token {key}"]],
        lambda key: [{"$tuple": ["x-api-key", key]}],
        lambda key: f"client_secret={key}&grant_type=client_credentials",
        lambda key: f"https://shop.test/#access_token={key}",
    ],
)
def test_a_credential_is_masked_in_headers_a_form_and_a_fragment(around):
    key = bytes(range(160, 176)).hex()
    data, rules = Redactor().redact(dumps(around(key)))
    assert rules and key.encode() not in data
    assert Redactor().redact(data) == (data, ())
    assert Redactor().redact(dumps(around("YOUR_API_KEY")))[1] == ()


@pytest.mark.parametrize("name", ["X-Api-Key", b"x-api-key", b"authorization"])
@pytest.mark.parametrize("spell", [str, str.encode])
@pytest.mark.parametrize("holder", [list, dict, OrderedDict])
def test_a_header_is_masked_as_text_or_as_bytes(name, spell, holder):
    def headers(value):
        return dumps(encode(holder([(name, spell(value)), ("etag", spell(BODY))])))

    masked = headers("[redacted:authorization]")
    assert DEFAULT.redact(headers(BODY)) == (masked, ("authorization",))
    assert DEFAULT.redact(masked) == (masked, ())
    assert DEFAULT.of_edition(1).redact(headers(BODY)) == (headers(BODY), ())


@pytest.mark.parametrize(
    "token", [str(UUID(int=7**45)), "ABCD-1234-EFGH-5678", f"live-{BODY}", f"1234/{BODY}"]
)
def test_a_bearer_token_in_parts_is_not_taken_for_a_name(token):
    assert redacted(f"Bearer {token}") == "Bearer [redacted:authorization]"


def test_the_first_edition_does_not_look_into_a_nested_url():
    text = quote(f"https://ann:{BODY}@x/?api_key={BODY}", "")
    assert redacted(text, DEFAULT.of_edition(1)) == text
    assert BODY not in redacted(text)
