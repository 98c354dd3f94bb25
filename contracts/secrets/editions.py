"""The default rules, by edition. A run keeps the edition that it began under.

Its ids and digests were made from what those rules left in the clear, so under others its later
passes would not match its record. To change what a default rule masks, add an edition.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.credentials import (
    ANY_URL_PASSWORD,
    HEADERS,
    NESTED,
    SETTINGS,
    URL_PASSWORD,
)
from affidavit.contracts.secrets.rules import (
    ALNUM,
    TOKEN,
    Clue,
    DefaultRule,
    Family,
    compiled,
    is_example,
    word,
)

_SK = word("sk-", 3)

_PEM_LABEL = "[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_PEM_BODY = "(?:[^-]|-(?!----))"
_PRIVATE_KEY = (
    f"-----BEGIN {_PEM_LABEL}(?={_PEM_BODY}{{0,200}}?[A-Za-z0-9+/]{{20}})"
    rf"(?:{_PEM_BODY}{{0,16384}}+-----END {_PEM_LABEL}"
    r"|(?:[\sA-Za-z0-9+/=:,]|-(?!----)|\\++[nr/])++)"  # One that was cut short.
)

_AWS_NAMES = ("secret_access_key", "SECRET_ACCESS_KEY", "SecretAccessKey", "secretAccessKey")
_ASSIGNED = r"""[\\"' :=]{1,24}+"""

_PREFIXES = (
    *("sk_", "rk_", "whsec_", "github_pat_", "AKIA", "ASIA", "xapp-"),
    *(f"gh{kind}_" for kind in "pousr"),
    *(f"xox{kind}-" for kind in "abeprs"),
)

KEYS = Family(
    rules=(
        DefaultRule("anthropic", f"{_SK}ant-{TOKEN}{{20,}}"),
        DefaultRule(
            "openai",
            f"{_SK}(?:(?:proj|svcacct|admin)-{TOKEN}{{20}}|(?:{ALNUM}{{1,10}}-){{0,2}}{ALNUM}{{20}})"
            f"{TOKEN}*",
        ),
        DefaultRule("github", f"gh[pousr]_{ALNUM}{{30,}}|github_pat_{ALNUM}{{20}}[A-Za-z0-9_]*"),
        DefaultRule("aws", word("A[KS]IA", 4) + f"[A-Z0-9]{{16}}(?!{ALNUM})"),
        DefaultRule(
            "aws", f"(?:{'|'.join(_AWS_NAMES)}){_ASSIGNED}(?P<secret>[A-Za-z0-9/+]{{40,}})"
        ),
        DefaultRule("slack", rf"x(?:ox[abeprs]|app)-\d{TOKEN}{{9,}}"),
        DefaultRule(
            "slack",
            r"hooks\.slack\.com\\*+/services\\*+/(?P<secret>T(?:[A-Z0-9]++\\*+/){2}\w{20,})",
        ),
        DefaultRule(
            "stripe", word("[sr]k_", 3) + f"(?:live|test)_{ALNUM}{{16,}}|whsec_{ALNUM}{{24,}}"
        ),
        DefaultRule("private-key", _PRIVATE_KEY),
    ),
    clues=(
        rb"-(?:(?<=sk-)[\w-]{20}|(?<=xox.-)\d|(?<=xapp-)|----BEGIN )",
        rb"_(?<=[kpousrbtcT]_)"
        rb"(?:(?<=gh[pousr]_)\w{20}|(?<=k_)(?:live|test)_|pat_|(?<=whsec_)|access_key|ACCESS_KEY)",
        rb"A(?:[KS]IA[A-Z0-9]{16}|ccessKey)",
        rb"/services\\*+/T",
    ),
    unfinished=(
        ("sk-", f"{_SK}{TOKEN}{{0,64}}+"),
        *((prefix, f"{prefix}{TOKEN}{{0,64}}+") for prefix in _PREFIXES),
        ("-----", "-----BEGIN [A-Z0-9 ]{0,40}+-{0,4}"),
        ("-----", f"-----BEGIN {_PEM_LABEL}{_PEM_BODY}{{0,16384}}+(?:-{{5}}[A-Z0-9 ]*+-{{0,4}})?"),
        *((name, f"{name}{_ASSIGNED}[A-Za-z0-9/+]{{0,40}}+") for name in _AWS_NAMES),
        ("hooks.", r"hooks\.slack\.com[\w\\/]{0,128}+"),
    ),
    prefixes=("sk-", "-----BEGIN ", *_PREFIXES),
)


_HEX = "[a-f0-9]"

# The rule's name, its prefixes, and what follows one. That starts with 16 or more of `TOKEN`.
_PROVIDERS = (
    ("digitalocean", ("dop_v1_", "doo_v1_", "dor_v1_"), f"{_HEX}{{64,}}"),
    ("docker", ("dckr_pat_",), f"{TOKEN}{{24,}}"),
    ("gitlab", ("glpat-", "gldt-", "glrt-", "glptt-"), rf"{TOKEN}{{20,}}(?:\.{TOKEN}+){{0,2}}"),
    ("google", ("AIza",), f"{TOKEN}{{35,}}"),
    ("google", ("GOCSPX-",), f"{TOKEN}{{24,}}"),
    ("google", ("ya29.",), rf"{TOKEN}{{20,}}(?:\.{TOKEN}+){{0,2}}"),
    ("groq", ("gsk_",), f"{ALNUM}{{40,}}"),
    ("huggingface", ("hf_",), f"{ALNUM}{{30,}}"),
    ("langsmith", ("lsv2_pt_", "lsv2_sk_"), f"{_HEX}{{32}}_{_HEX}{{10,}}"),
    ("linear", ("lin_api_",), f"{ALNUM}{{32,}}"),
    ("notion", ("ntn_",), f"{ALNUM}{{40,}}"),
    ("npm", ("npm_",), f"{ALNUM}{{36,}}"),
    ("perplexity", ("pplx-",), f"{ALNUM}{{40,}}"),
    ("pypi", ("pypi-",), f"AgE{TOKEN}{{50,}}"),
    ("replicate", ("r8_",), f"{ALNUM}{{36,}}"),
    ("sendgrid", ("SG.",), rf"{TOKEN}{{22}}\.{TOKEN}{{43,}}"),
    ("shopify", ("shpat_", "shpca_", "shppa_", "shpss_"), f"{_HEX}{{32,}}"),
    ("xai", ("xai-",), f"{ALNUM}{{40,}}"),
)
_TOKEN_PREFIXES = tuple(prefix for _, prefixes, _ in _PROVIDERS for prefix in prefixes)

# It can't start inside a run of its own characters, so no text is read more than three times.
_JWT_START = word("eyJ", 3, TOKEN)


def _start(prefix: str) -> str:
    return word(re.escape(prefix), len(prefix))


def _provider(name: str, prefix: str, rest: str) -> DefaultRule:
    return DefaultRule(name, _start(prefix) + rest, lambda m: not is_example(m[0][len(prefix) :]))


def _after(separator: str) -> bytes:
    """A clue for the prefixes that end in `separator`."""
    ends = "|".join(f"(?<={re.escape(p)})" for p in _TOKEN_PREFIXES if p.endswith(separator))
    return rf"{re.escape(separator)}(?=[\w-]{{16}})(?:{ends})".encode()


TOKENS = Family(
    rules=(
        *(_provider(name, p, rest) for name, prefixes, rest in _PROVIDERS for p in prefixes),
        DefaultRule("jwt", rf"{_JWT_START}{TOKEN}{{8,}}+\.e[wy]{TOKEN}{{8,}}+\.{TOKEN}*+"),
    ),
    clues=(
        *map(_after, "_-."),
        rb"\.e[wy][\w-]{8}",
        rb"AIza",
    ),
    unfinished=(
        *((p, rf"{_start(p)}[\w.-]{{0,256}}+") for p in _TOKEN_PREFIXES),
        ("eyJ", rf"{_JWT_START}{TOKEN}*+(?:\.{TOKEN}*+)?"),
    ),
    word_prefixes=(*_TOKEN_PREFIXES, "eyJ"),
)


_FAMILIES = {
    1: (KEYS, ANY_URL_PASSWORD),
    2: (KEYS, TOKENS, URL_PASSWORD, HEADERS, SETTINGS, NESTED),
}
LATEST_EDITION = max(_FAMILIES)

_WORD_START = re.compile(word("", 0))


class Edition:
    def __init__(self, families: tuple[Family, ...]) -> None:
        self.rules = tuple(rule for family in families for rule in family.rules)
        self._clues = _joined(clue for family in families for clue in family.clues)
        # Each is searched for alone: `re` is many times slower on an alternation than on a literal.
        self._unfinished = tuple(pair for family in families for pair in family.unfinished)
        self._partial_prefixes = _beginnings(p for family in families for p in family.prefixes)
        self._partial_words = _beginnings(p for family in families for p in family.word_prefixes)
        self._longest_partial = max(map(len, self._partial_prefixes | self._partial_words))

    def may_match(self, data: bytes) -> bool:
        """False only if no rule matches in `data`, which is text or JSON."""
        for clue in self._clues:  # noqa: SIM110 (a generator would double the time)
            if clue.first in data and clue.search(data):
                return True
        return False

    def unfinished_at(self, text: str) -> int:
        """Where a match starts that more text could complete, else `len(text)`."""
        end = len(text)
        starts = [
            at
            for at in range(max(0, end - self._longest_partial), end)
            if (cut := text[at:]) in self._partial_prefixes
            or (cut in self._partial_words and _WORD_START.match(text, at))
        ]
        starts += [
            match.start()
            for literal, pattern in self._unfinished
            if literal in text and (match := compiled(rf"{pattern}\Z").search(text))
        ]
        return min(starts, default=end)


@cache
def edition(number: int) -> Edition:
    if number not in _FAMILIES:
        raise Refusal(
            "store.newer",
            f"This run was redacted by edition {number} of the default rules, and this release "
            f"has editions 1 to {LATEST_EDITION}. Upgrade Affidavit.",
        )
    return Edition(_FAMILIES[number])


def _beginnings(prefixes: Iterable[str]) -> frozenset[str]:
    return frozenset(prefix[:length] for prefix in prefixes for length in range(1, len(prefix)))


def _joined(clues: Iterable[bytes]) -> tuple[Clue, ...]:
    """Those that start with the same byte share one pass over the data."""
    rests = defaultdict(list)
    for clue in clues:
        first = clue.removeprefix(b"\\")[:1]
        rests[first].append(clue.partition(first)[2])
    return tuple(Clue(first, b"|".join(each)) for first, each in rests.items())
