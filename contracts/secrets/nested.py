"""Secrets in a URL that is percent-encoded, up to three times, as a parameter of another."""

import re
from urllib.parse import unquote

from affidavit.contracts.secrets.credentials import SETTINGS, URL_PASSWORD
from affidavit.contracts.secrets.shapes import Family, Shape

_REACH = 256

# Each further encoding puts `25` after the percent sign.
_FIRST = "%(?P<depth>(?:25){0,2})"
_NEXT = "%(?P=depth)"
_PLAIN = r"""[^\s&#"'<>\\`)]"""

_NAME_END = "%(?i:(?<=key%)|(?<=token%)|(?<=secret%)|(?<=password%)|(?<=passwd%)|(?<=pwd%))"
_EQUALS = f"{_NAME_END}(?P<depth>(?:25){{0,2}})3[Dd]"
_VALUE = f"(?:(?!%(?:(?P=depth)|25|)2[36]){_PLAIN})"

_USER = rf"{_FIRST}3[Aa](?:{_NEXT}2[Ff]|\\*+/){{2}}(?:[\w.~+-]|{_NEXT}25){{0,128}}+{_NEXT}3[Aa]"
_PASSWORD = f"(?:(?!/|{_NEXT}2[Ff]){_PLAIN})"


def _encoded(name: str, pattern: str, plain: Family) -> Shape:
    """It is a secret if the rules for a plain URL find one there once it is decoded."""

    def test(match: re.Match[str]) -> bool:
        text, (start, end) = match.string, match.span("secret")
        before, rest = text[max(0, start - _REACH) : start], text[start : end + _REACH]
        for _ in range(1 + len(match["depth"]) // 2):
            before, rest = unquote(before), unquote(rest)
        spans = (span for shape in plain.shapes for span in shape.spans(before + rest))
        return any(span.start == len(before) for span in spans)

    return Shape(name, pattern, test)


NESTED = Family(
    shapes=(
        _encoded("query-key", f"{_EQUALS}(?P<secret>{_VALUE}{{6,}}+)", SETTINGS),
        _encoded("url-password", f"{_USER}(?P<secret>{_PASSWORD}+){_NEXT}40", URL_PASSWORD),
    ),
    clues=(f"{_NAME_END}(?:25)*+3[Dd]".encode(), rb"%(?:25){0,2}3[Aa](?:%(?:25){0,2}2[Ff]|[\\/])"),
    unfinished=(
        ("%", rf"{_EQUALS}\S{{0,256}}+"),
        ("%", f"{_USER}{_PASSWORD}*+"),
    ),
)
