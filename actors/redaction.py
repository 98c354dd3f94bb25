"""Telling each actor of the secrets that the vault learns, and warning of what was redacted."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import anyio
from attrs import field, frozen

from affidavit.contracts.labels import Labels, checked_labels
from affidavit.contracts.limits import MAX_LABELS
from affidavit.contracts.names import MAX_NAME_LENGTH, checked_name
from affidavit.contracts.payloads import Payload, storable
from affidavit.contracts.record.events import Warned
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.redactor import Redactor


@frozen
class SecretLearned:
    """From the executors, who own the vault. It is sent before any tool is given the value."""

    name: str
    value: str = field(repr=False)


class RedactorFeed:
    """A redactor for the verifier or the host, which the vault keeps current by message.

    The messages have a channel of their own, which is emptied each time the redactor is asked for.
    So nothing is stored with one still unread. It holds at most one for each value of a secret.
    """

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self.sender, self._receiver = anyio.create_memory_object_stream[SecretLearned](math.inf)

    def current(self) -> Redactor:
        """Call it on the event loop. Any thread can use what it gives, which never changes."""
        with suppress(anyio.WouldBlock, anyio.ClosedResourceError):
            while True:
                learned = self._receiver.receive_nowait()
                self._redactor = self._redactor.with_secret(learned.name, learned.value)
        return self._redactor

    def close(self) -> None:
        self.current()
        self.sender.close()
        self._receiver.close()


def public_name(redactor: Redactor, what: str, name: object, *, forbidden: str = "") -> str:
    """A name that goes into an event. Events are never redacted, so it may hold no secret."""
    _check_no_secret(redactor, what, name)
    return checked_name(what, name, forbidden=forbidden)


def public_labels(redactor: Redactor, labels: object, option: str = "labels") -> Labels:
    """Labels that go into an event, where each key and value is a `public_name`."""
    if isinstance(labels, Mapping) and len(labels) <= MAX_LABELS:
        for key, value in labels.items():
            _check_no_secret(redactor, "a label's key", key)
            _check_no_secret(redactor, f"the value of label {key!r:.80}", value)
    return checked_labels(labels, option)


def _check_no_secret(redactor: Redactor, what: str, name: object) -> None:
    """It comes before the other checks, whose refusals quote the name."""
    if isinstance(name, str) and len(name) > MAX_NAME_LENGTH:  # Not searched, so not quoted.
        advice = f"Use 1 to {MAX_NAME_LENGTH} printable characters"
        raise Refusal("name.invalid", f"{len(name):,} characters can't be {what}. {advice}.")
    if isinstance(name, str) and (rules := redactor.redact_text(storable(name))[1]):
        raise Refusal("name.invalid", f"A secret ({rules[0]}) can't be part of {what}.")


def redaction_warning(where: str, rule: str) -> Warned:
    return Warned("redaction", f"A secret ({rule}) was redacted from {where}.")


def redaction_warnings(where: str, payloads: Iterable[Payload]) -> Iterator[Warned]:
    return (redaction_warning(where, rule) for payload in payloads for rule in payload.redactions)
