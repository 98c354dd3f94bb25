"""JWTs, and the tokens of more providers, each known by its prefix."""

import re

from affidavit.contracts.secrets.examples import is_example
from affidavit.contracts.secrets.shapes import ALNUM, TOKEN, Family, Shape, word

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
_PREFIXES = tuple(prefix for _, prefixes, _ in _PROVIDERS for prefix in prefixes)

# It can't start inside a run of its own characters, so no text is read more than three times.
_JWT_START = word("eyJ", 3, TOKEN)


def _start(prefix: str) -> str:
    return word(re.escape(prefix), len(prefix))


def _provider(name: str, prefix: str, rest: str) -> Shape:
    return Shape(name, _start(prefix) + rest, lambda m: not is_example(m[0][len(prefix) :]))


def _after(separator: str) -> bytes:
    """A clue for the prefixes that end in `separator`."""
    ends = "|".join(f"(?<={re.escape(p)})" for p in _PREFIXES if p.endswith(separator))
    return rf"{re.escape(separator)}(?=[\w-]{{16}})(?:{ends})".encode()


TOKENS = Family(
    shapes=(
        *(_provider(name, p, rest) for name, prefixes, rest in _PROVIDERS for p in prefixes),
        Shape("jwt", rf"{_JWT_START}{TOKEN}{{8,}}+\.e[wy]{TOKEN}{{8,}}+\.{TOKEN}*+"),
    ),
    clues=(
        *map(_after, "_-."),
        rb"\.e[wy][\w-]{8}",
        rb"AIza",
    ),
    unfinished=(
        *((p, rf"{_start(p)}[\w.-]{{0,256}}+") for p in _PREFIXES),
        ("eyJ", rf"{_JWT_START}{TOKEN}*+(?:\.{TOKEN}*+)?"),
    ),
    word_prefixes=(*_PREFIXES, "eyJ"),
)
