"""The boundary of the store: bytes become a payload only here, and only once redacted."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from affidavit.actors.instruments import log
from affidavit.actors.usercode.errors.writer import bounded
from affidavit.contracts.names import checked_name
from affidavit.contracts.payloads import Detail, Payload, ref_of
from affidavit.contracts.record.events import Warned
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.editions import LATEST_EDITION
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.secrets.rules import RedactionRule

Secrets: TypeAlias = Mapping[str, str] | Callable[[str], str | None]


class Vault:
    """Like the clock, a service of the host's that every actor uses. What it knows only grows."""

    def __init__(self, secrets: Secrets | None = None, rules: Sequence[RedactionRule] = ()) -> None:
        known = secrets if isinstance(secrets, Mapping) and secrets is not os.environ else {}
        self.redactor = Redactor(rules, known)
        self._learning = threading.Lock()
        source = os.environ if secrets is None else secrets
        self._look_up = source.get if isinstance(source, Mapping) else source

    def pack(self, content: bytes | Payload, edition: int = LATEST_EDITION) -> Payload:
        """Redacted under that edition of the default rules. The text of a `Detail` is then cut."""
        redactor = self.redactor.of_edition(edition)
        if not isinstance(content, Detail):
            return redactor.pack(content)
        whole = redactor.pack(bytes(content))
        data = bounded(whole.data)
        return whole if data is whole.data else Payload(ref_of(data), data, whole.redactions)

    def reveal(self, name: str) -> str:
        """A secret's value, which is redacted from everything from now on."""
        try:
            value = self._look_up(name)
        except KeyError:
            value = None
        if not isinstance(value, str):
            raise Refusal(
                "secret.unknown",
                f"There is no secret named {name!r}, so the call was not sent. Give it to "
                "open_runtime in secrets=, which by default is the environment.",
            )
        with self._learning:
            self.redactor = self.redactor.with_secret(name, value)
        return value

    def learn(self, names: Iterable[str]) -> None:
        """Redact these secrets from now on, as far as they can be resolved."""
        for name in names:
            try:
                self.reveal(name)
            except Refusal:
                pass
            except Exception as error:
                log.warning("Secret %s could not be looked up: %s", name, type(error).__name__)

    def name(self, what: str, name: object, *, forbidden: str = "") -> str:
        """A name for an event, which nothing can redact later."""
        text = checked_name(what, name, forbidden=forbidden)
        if rules := self.redactor.redact_text(text)[1]:
            raise Refusal("name.invalid", f"A secret ({rules[0]}) can't be part of {what}.")
        return text


def redaction_warning(where: str, rule: str) -> Warned:
    return Warned("redaction", f"A secret ({rule}) was redacted from {where}.")


def redaction_warnings(where: str, payloads: Iterable[Payload]) -> Iterator[Warned]:
    return (redaction_warning(where, rule) for payload in payloads for rule in payload.redactions)
