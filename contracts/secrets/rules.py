"""A redaction rule that a user adds."""

import re
from collections.abc import Iterator

from attrs import field, frozen

from affidavit.contracts.refusals import Refusal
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
