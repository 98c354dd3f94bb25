"""Telling what a manual or a template writes in place of a secret from a secret."""

import re

_LONGEST = 80

_NOUN = "password|passwd|pass|pwd|secret|key|token|changeme"
_ADJECTIVE = "your|my|the|some|example|sample|dummy|fake|insert|db|api|access|auth|bearer|secret"
_EXAMPLE = re.compile(
    rf"(?i:(?:(?:{_ADJECTIVE})[-_]?){{0,4}}(?:{_NOUN})(?:[-_]?here)?|x{{3,}}|redacted)"
    r"|[*.…]+|<[^>]*>?|\$[A-Z_][A-Z0-9_]*|\$\{[^}]*\}?|\{\{?[A-Za-z_. ]*\}{0,2}|%s|%\(\w+\)s"
)


def is_example(text: str) -> bool:
    """As in `YOUR_API_KEY`, `password`, `<token>`, `${KEY}` or `xxxx`."""
    if len(text) > _LONGEST:
        return False
    return bool(_EXAMPLE.fullmatch(text) or _EXAMPLE.fullmatch(text.rstrip("`.,;)")))
