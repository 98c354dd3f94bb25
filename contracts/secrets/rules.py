"""Redaction rules: what a user can add, and the key shapes that always apply."""

import re
from collections.abc import Iterator

from attrs import field, frozen

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.clues import Clue
from affidavit.contracts.secrets.masks import LABEL, Span


@frozen
class RedactionRule:
    """Masks each match of `pattern`, or only its group named `secret` if it has one."""

    name: str
    pattern: str | re.Pattern[str]
    _regex: re.Pattern[str] = field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(LABEL, self.name):
            raise Refusal(
                "option.invalid",
                f"{self.name!r:.80} can't name a redaction rule. Use 1 to 64 ASCII letters, "
                "digits, '_', '.' or '-'.",
            )
        object.__setattr__(self, "_regex", _compiled(self.name, self.pattern))

    def spans(self, text: str) -> Iterator[Span]:
        group = self._regex.groupindex.get("secret", 0)
        for match in self._regex.finditer(text):
            # The group may belong to another branch of the pattern than the one that matched.
            start, end = match.span(group if match.start(group) >= 0 else 0)
            if start < end:
                yield Span(start, end, self.name)


def _compiled(name: str, pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    """A pattern may spell out a secret, so no message quotes it."""
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        fault = f"is of type {type(pattern).__name__}. Give a regular expression as text"
    else:
        try:
            regex = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            fault = f"is not a regular expression: {error}. Use re.escape for literal text"
        else:
            if not regex.fullmatch(""):
                return regex
            fault = "matches empty text. Make it require at least one character"
    raise Refusal("option.invalid", f"The pattern of the redaction rule {name!r} {fault}.")


def _word(prefix: str, width: int) -> str:
    """`prefix` where it starts a word. An escape or a colour code before it is no part of one.

    The prefix comes first, and the look back second, since `re` skips ahead only to a literal.
    """
    before = (r"\\[nrtbf]", r"\\x..", r"\\u....", "%..", "%25..", r"\[\dm", r"[\[;]\d\dm", r"\[m")
    escapes = "".join(f"|(?<={escape}.{{{width}}})" for escape in before)
    return f"{prefix}(?:(?<![A-Za-z0-9].{{{width}}}){escapes})"


_TOKEN = "[A-Za-z0-9_-]"
_ALNUM = "[A-Za-z0-9]"
_SK = _word("sk-", 3)

_PEM_LABEL = "[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_PEM_BODY = "(?:[^-]|-(?!----))"
_PRIVATE_KEY = (
    f"-----BEGIN {_PEM_LABEL}(?={_PEM_BODY}{{0,200}}?[A-Za-z0-9+/]{{20}})"
    rf"(?:{_PEM_BODY}{{0,16384}}+-----END {_PEM_LABEL}"
    r"|(?:[\sA-Za-z0-9+/=:,]|-(?!----)|\\++[nr/])++)"  # One that was cut short.
)

_URL_USER = r""":\\*+/\\*+/[^\s/:"<>\\\[?#]{0,128}+:"""
_URL_PASSWORD = r"""[^\s/"<>\\]"""
_PORT_OR_TEMPLATE = r"\d{1,5}[?#,;')|]|\$?\{|\$[A-Z_]+@|\*+@|%s@"

_AWS_NAMES = ("secret_access_key", "SECRET_ACCESS_KEY", "SecretAccessKey", "secretAccessKey")
_ASSIGNED = r"""[\\"' :=]{1,24}+"""

DEFAULT_RULES = (
    RedactionRule("anthropic", f"{_SK}ant-{_TOKEN}{{20,}}"),
    RedactionRule(
        "openai",
        f"{_SK}(?:(?:proj|svcacct|admin)-{_TOKEN}{{20}}|(?:{_ALNUM}{{1,10}}-){{0,2}}{_ALNUM}{{20}})"
        f"{_TOKEN}*",
    ),
    RedactionRule("github", f"gh[pousr]_{_ALNUM}{{30,}}|github_pat_{_ALNUM}{{20}}[A-Za-z0-9_]*"),
    RedactionRule("aws", _word("A[KS]IA", 4) + f"[A-Z0-9]{{16}}(?!{_ALNUM})"),
    RedactionRule("aws", f"(?:{'|'.join(_AWS_NAMES)}){_ASSIGNED}(?P<secret>[A-Za-z0-9/+]{{40,}})"),
    RedactionRule("slack", rf"x(?:ox[abeprs]|app)-\d{_TOKEN}{{9,}}"),
    RedactionRule(
        "slack", r"hooks\.slack\.com\\*+/services\\*+/(?P<secret>T(?:[A-Z0-9]++\\*+/){2}\w{20,})"
    ),
    RedactionRule(
        "stripe", _word("[sr]k_", 3) + f"(?:live|test)_{_ALNUM}{{16,}}|whsec_{_ALNUM}{{24,}}"
    ),
    RedactionRule("private-key", _PRIVATE_KEY),
    RedactionRule(
        "url-password", f"{_URL_USER}(?!{_PORT_OR_TEMPLATE})(?P<secret>{_URL_PASSWORD}+)@"
    ),
)

# Each match of a default rule holds one of these clues, however often it was escaped. A clue
# starts with a rare byte: `in` rules that out at memory speed, and `re` skips ahead to it.
_CLUES = tuple(
    Clue(clue)
    for clue in (
        rb"-(?:(?<=sk-)[\w-]{20}|(?<=xox.-)\d|(?<=xapp-)|----BEGIN )",
        rb"_(?<=[kpousrbtcT]_)"
        rb"(?:(?<=gh[pousr]_)\w{20}|(?<=k_)(?:live|test)_|pat_|(?<=whsec_)|access_key|ACCESS_KEY)",
        rb"A(?:[KS]IA[A-Z0-9]{16}|ccessKey)",
        rb'/(?:services\\*+/T|(?<=[:\\]/)\\*+/[^\s/:"<>\[?#]*+:[^\s/@"<>]*+@)',
    )
)


def may_hold_key(data: bytes) -> bool:
    """False only if no default rule matches in `data`, which is text or JSON."""
    for clue in _CLUES:  # noqa: SIM110 (a generator would double the time)
        if clue.is_in(data):
            return True
    return False


_TOKEN_PREFIXES = (
    *("sk_", "rk_", "whsec_", "github_pat_", "AKIA", "ASIA", "xapp-"),
    *(f"gh{kind}_" for kind in "pousr"),
    *(f"xox{kind}-" for kind in "abeprs"),
)

# Each is searched for alone: `re` is many times slower on an alternation than on a literal.
_UNFINISHED = tuple(
    (rare, re.compile(rf"{pattern}\Z").search)
    for rare, pattern in (
        ("sk-", f"{_SK}{_TOKEN}{{0,64}}+"),
        *((prefix, f"{prefix}{_TOKEN}{{0,64}}+") for prefix in _TOKEN_PREFIXES),
        ("-----", "-----BEGIN [A-Z0-9 ]{0,40}+-{0,4}"),
        ("-----", f"-----BEGIN {_PEM_LABEL}{_PEM_BODY}{{0,16384}}+(?:-{{5}}[A-Z0-9 ]*+-{{0,4}})?"),
        ("/", f"{_URL_USER}{_URL_PASSWORD}*+"),
        *((name, f"{name}{_ASSIGNED}[A-Za-z0-9/+]{{0,40}}+") for name in _AWS_NAMES),
        ("hooks.", r"hooks\.slack\.com[\w\\/]{0,128}+"),
    )
)

_CUT_PREFIXES = frozenset(
    prefix[:length]
    for prefix in ("sk-", "-----BEGIN ", *_TOKEN_PREFIXES)
    for length in range(1, len(prefix))
)
_LONGEST_CUT = max(map(len, _CUT_PREFIXES))


def unfinished_key(text: str) -> int:
    """Where a match of a default rule starts that more text could complete, else `len(text)`."""
    end = len(text)
    starts = [at for at in range(max(0, end - _LONGEST_CUT), end) if text[at:] in _CUT_PREFIXES]
    starts += [m.start() for rare, search in _UNFINISHED if rare in text and (m := search(text))]
    return min(starts, default=end)
