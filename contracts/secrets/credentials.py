"""Secrets that are known by where they stand: in a URL, a header or a connection string.

Each pattern starts at one literal, and a test reads a bounded stretch of text around the match.
"""

import re
from base64 import b64decode
from urllib.parse import unquote

from attrs import evolve

from affidavit.contracts.secrets.rules import DefaultRule, Family, is_example

_REACH = 128
_NAME = re.compile(r"(?:[a-z]++\d{0,4}+[-_.])++[a-z]*+\d{0,4}")


def _before(match: re.Match[str], pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(match.string, max(0, match.start() - _REACH), match.start()))


def _is_real(match: re.Match[str]) -> bool:
    return not is_example(match["secret"])


def _looks_random(text: str) -> bool:
    """Unlike a word, a name or a number."""
    start = text[:_REACH]
    if len(text) < 16 or _NAME.fullmatch(start) or not re.search("[A-Za-z]", start):
        return False
    return bool(re.search("[0-9]", start)) or len(re.findall("[a-z][A-Z]", start)) >= 5


# URLs

_URL_USER = r""":\\*+/\\*+/[^\s/:"<>\\\[?#]{0,128}+:"""
_URL_PASSWORD = r"""[^\s/"<>\\]"""
_PORT_OR_TEMPLATE = r"\d{1,5}[?#,;')|]|\$?\{|\$[A-Z_]+@|\*+@|%s@"
_IN_URL = DefaultRule(
    "url-password", f"{_URL_USER}(?!{_PORT_OR_TEMPLATE})(?P<secret>{_URL_PASSWORD}+)@"
)

ANY_URL_PASSWORD = Family(
    rules=(_IN_URL,),
    clues=(rb'/(?<=[:\\]/)\\*+/[^\s/:"<>\[?#]*+:[^\s/@"<>]*+@',),
    unfinished=(("/", f"{_URL_USER}{_URL_PASSWORD}*+"),),
)
URL_PASSWORD = evolve(ANY_URL_PASSWORD, rules=(evolve(_IN_URL, test=_is_real),))

# Headers

_WORD = r"(?:(?:[A-Z]?[a-z]++|[A-Z]++)\d{0,4}+|\d{1,8}+[A-Za-z]?)"
_TITLE = re.compile(rf"(?=.*[a-z]{{4}})(?:{_WORD}[-_./:]++)++{_WORD}?")
_CREDENTIAL = r"(?:[A-Za-z0-9._~+/=:-]|\\++/)"
_HEADER_VALUE = r"""[\\"']{0,16}+ ?[:=,] ?b?[\\"']{0,16}+"""
_AUTHORIZATION = f"(?:uthorization|UTHORIZATION){_HEADER_VALUE}"
_KEY_HEADER = f"-(?i:(?<=api-)key|(?<=private-)token|(?<=auth-)token){_HEADER_VALUE}"
_BASIC = "asic (?![A-Za-z][a-z]{0,24}+(?![A-Za-z0-9+/=]))"  # No plain word is a login.
_SCHEME = "(?i:bearer|basic|token|bot|api-?key|key|ssws|oauth) "


def _is_header(match: re.Match[str]) -> bool:
    secret = match["secret"]
    if _login(secret):
        return _is_login(match)
    is_token = _looks_random(secret) or (match["scheme"] and re.search("[0-9=]", secret))
    return bool(is_token) and _is_real(match)


def _is_bare_token(match: re.Match[str]) -> bool:
    """With no header's name before it, `Bearer` may begin the title of a bond or a cheque."""
    secret = match["secret"]
    return _looks_random(secret) and not _TITLE.fullmatch(secret[:_REACH]) and _is_real(match)


def _is_login(match: re.Match[str]) -> bool:
    login = _login(match["secret"])
    return bool(login) and not is_example(login.partition(":")[2])


def _login(encoded: str) -> str:
    """The `user:password` that it spells in base64, if any."""
    try:
        text = b64decode(encoded.replace("\\", "") + "==").decode()
    except ValueError:
        return ""
    return text if text.isprintable() and ":" in text else ""


HEADERS = Family(
    rules=(
        *(
            DefaultRule(
                "authorization",
                f"{name}(?P<scheme>{_SCHEME})?(?P<secret>{_CREDENTIAL}{{8,}}+)",
                _is_header,
            )
            for name in (_AUTHORIZATION, _KEY_HEADER)
        ),
        # In a dict of headers, the value is a text of its own.
        DefaultRule("authorization", f"Bearer (?P<secret>{_CREDENTIAL}{{16,}}+)", _is_bare_token),
        DefaultRule(
            "authorization", rf"B{_BASIC}(?P<secret>(?:[A-Za-z0-9+/]|\\++/){{8,}}+=*)", _is_login
        ),
    ),
    clues=(
        rb"""z(?<=uthoriz)ation[\\"' ]{0,200}+[:=,]""",
        rb"Z(?<=UTHORIZ)ATION",
        rb"""-(?i:(?<=api-)key|(?<=[eh]-)token)[\\"' ]{0,200}+[:=,]""",
        rb"Bearer [\w.~+/=:\\-]{16}",
        f"B{_BASIC}".encode(),
    ),
    unfinished=(
        *(
            (literal, rf"{name}(?:{_SCHEME})?{_CREDENTIAL}{{0,256}}+\\*+")
            for literal, name in (
                ("uthorization", _AUTHORIZATION),
                ("UTHORIZATION", _AUTHORIZATION),
                ("-", _KEY_HEADER),
            )
        ),
        *((scheme, rf"{scheme}{_CREDENTIAL}{{0,256}}+\\*+") for scheme in ("Bearer ", "Basic ")),
    ),
)

# Query strings and connection strings

_NAME_END = "=(?i:(?<=key=)|(?<=token=)|(?<=secret=)|(?<=password=)|(?<=passwd=)|(?<=pwd=))"
_QUERY = r"(?:[?&#]|&amp;|\\u0026)"
_SURE = (
    r"(?:(?:api|access|secret|subscription)[-_]?key"
    r"|(?:api|access|auth|refresh|private|security)[-_]?token|secret|password|passwd)\Z"
)
_SURE_NAME = re.compile(rf"{_QUERY}[\w-]{{0,24}}?{_SURE}", re.IGNORECASE)
_FIRST_IN_A_FORM = re.compile(_SURE, re.IGNORECASE), re.compile(r"&\w{1,40}+=")
_VAGUE_NAME = re.compile(rf"{_QUERY}(?:key|token)\Z", re.IGNORECASE)

_QUOTE = r"""(?:\\{0,16}+["'](?![\s+,;)]))?"""
_QUOTED = r"""(?<=["'])[^"'\\\n]{1,256}+(?=\\*+["'])|\{[^}\n]{1,256}+\}"""
_LIBPQ_KEY = "(?:host|hostaddr|port|dbname|user|sslmode)"
_LIBPQ_BEFORE = re.compile(rf"{_LIBPQ_KEY}=[^\s,]++ ++(?:\w++=[^\s,]++ ++)*password\Z")
_LIBPQ_AFTER = re.compile(rf"""(?<!,)[\\']{{0,4}} {_LIBPQ_KEY}=""")
_ODBC_BEFORE = re.compile(r"=[^=;\n]*+; ?[A-Za-z]++\Z")
_ODBC_AFTER = re.compile(r"""(?i)[\\"']{0,4}; ?(?:server|host|data source|database|user id|uid)=""")


def _is_in_query(match: re.Match[str]) -> bool:
    """`key` and `token` also name files and pages."""
    secret = match["secret"]
    if _before(match, _VAGUE_NAME):
        return _looks_random(secret) and not re.search(r"/|%2[Ff]|\.[a-z]{2,4}\Z", secret)
    name, following = _FIRST_IN_A_FORM
    is_first = _before(match, name) and following.match(match.string, match.end())
    return bool(is_first or _before(match, _SURE_NAME)) and _is_real(match)


def _in_connection(pattern: str, before: re.Pattern[str], after: re.Pattern[str]) -> DefaultRule:
    """Beside another setting, and so not a keyword argument in source code."""

    def test(match: re.Match[str]) -> bool:
        is_inside = _before(match, before) or after.match(match.string, match.end())
        return bool(is_inside) and _is_real(match)

    return DefaultRule("connection-string", pattern, test)


SETTINGS = Family(
    rules=(
        DefaultRule(
            "query-key", rf"""{_NAME_END}(?P<secret>[^\s&#"'<>\\`)]{{6,}}+)""", _is_in_query
        ),
        _in_connection(
            rf"""=(?<=password=){_QUOTE}(?P<secret>{_QUOTED}|[^\s"'\\]++)""",
            _LIBPQ_BEFORE,
            _LIBPQ_AFTER,
        ),
        _in_connection(
            "=(?i:(?<=password=)|(?<=pwd=)|(?<=accountkey=)|(?<=accesskey=))"
            rf"""{_QUOTE}(?P<secret>{_QUOTED}|[^\s;"'\\]++)""",
            _ODBC_BEFORE,
            _ODBC_AFTER,
        ),
    ),
    clues=(_NAME_END.encode(),),
    unfinished=(
        (
            "=",
            rf"""{_NAME_END}(?:\\{{0,16}}+["'{{][^"'}}\n]{{0,256}}+)?\S{{0,256}}+[^\n]{{0,16}}+""",
        ),
    ),
)


_ENCODED_REACH = 256

# Each further encoding puts `25` after the percent sign.
_FIRST = "%(?P<depth>(?:25){0,2})"
_NEXT = "%(?P=depth)"
_PLAIN = r"""[^\s&#"'<>\\`)]"""

_ENCODED_NAME_END = "%(?i:(?<=key%)|(?<=token%)|(?<=secret%)|(?<=password%)|(?<=passwd%)|(?<=pwd%))"
_EQUALS = f"{_ENCODED_NAME_END}(?P<depth>(?:25){{0,2}})3[Dd]"
_VALUE = f"(?:(?!%(?:(?P=depth)|25|)2[36]){_PLAIN})"

_USER = rf"{_FIRST}3[Aa](?:{_NEXT}2[Ff]|\\*+/){{2}}(?:[\w.~+-]|{_NEXT}25){{0,128}}+{_NEXT}3[Aa]"
_PASSWORD = f"(?:(?!/|{_NEXT}2[Ff]){_PLAIN})"


def _encoded(name: str, pattern: str, plain: Family) -> DefaultRule:
    """It is a secret if the rules for a plain URL find one there once it is decoded."""

    def test(match: re.Match[str]) -> bool:
        text, (start, end) = match.string, match.span("secret")
        before, rest = (
            text[max(0, start - _ENCODED_REACH) : start],
            text[start : end + _ENCODED_REACH],
        )
        for _ in range(1 + len(match["depth"]) // 2):
            before, rest = unquote(before), unquote(rest)
        spans = (span for rule in plain.rules for span in rule.spans(before + rest))
        return any(span.start == len(before) for span in spans)

    return DefaultRule(name, pattern, test)


NESTED = Family(
    rules=(
        _encoded("query-key", f"{_EQUALS}(?P<secret>{_VALUE}{{6,}}+)", SETTINGS),
        _encoded("url-password", f"{_USER}(?P<secret>{_PASSWORD}+){_NEXT}40", URL_PASSWORD),
    ),
    clues=(
        f"{_ENCODED_NAME_END}(?:25)*+3[Dd]".encode(),
        rb"%(?:25){0,2}3[Aa](?:%(?:25){0,2}2[Ff]|[\\/])",
    ),
    unfinished=(
        ("%", rf"{_EQUALS}\S{{0,256}}+"),
        ("%", f"{_USER}{_PASSWORD}*+"),
    ),
)
