"""The shapes of the first edition, which never change: private keys and six providers' keys."""

from affidavit.contracts.secrets.shapes import ALNUM, TOKEN, Family, Shape, word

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
    shapes=(
        Shape("anthropic", f"{_SK}ant-{TOKEN}{{20,}}"),
        Shape(
            "openai",
            f"{_SK}(?:(?:proj|svcacct|admin)-{TOKEN}{{20}}|(?:{ALNUM}{{1,10}}-){{0,2}}{ALNUM}{{20}})"
            f"{TOKEN}*",
        ),
        Shape("github", f"gh[pousr]_{ALNUM}{{30,}}|github_pat_{ALNUM}{{20}}[A-Za-z0-9_]*"),
        Shape("aws", word("A[KS]IA", 4) + f"[A-Z0-9]{{16}}(?!{ALNUM})"),
        Shape("aws", f"(?:{'|'.join(_AWS_NAMES)}){_ASSIGNED}(?P<secret>[A-Za-z0-9/+]{{40,}})"),
        Shape("slack", rf"x(?:ox[abeprs]|app)-\d{TOKEN}{{9,}}"),
        Shape(
            "slack",
            r"hooks\.slack\.com\\*+/services\\*+/(?P<secret>T(?:[A-Z0-9]++\\*+/){2}\w{20,})",
        ),
        Shape("stripe", word("[sr]k_", 3) + f"(?:live|test)_{ALNUM}{{16,}}|whsec_{ALNUM}{{24,}}"),
        Shape("private-key", _PRIVATE_KEY),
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
