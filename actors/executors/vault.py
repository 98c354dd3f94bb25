"""The vault: looks secrets up by name, and knows every value that must be masked."""

from collections.abc import Callable, Iterable, Sequence

from anyio.streams.memory import MemoryObjectSendStream

from affidavit.actors.instruments import log
from affidavit.actors.redaction import SecretLearned
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.redactor import Redactor


class Vault:
    """The executors own it, and use it only on the event loop. What it knows only grows.

    It tells each of `feeds` of a new value, so that the verifier and the host mask it too.
    """

    def __init__(
        self,
        look_up: Callable[[str], str | None],
        redactor: Redactor,
        feeds: Sequence[MemoryObjectSendStream[SecretLearned]],
    ) -> None:
        self.redactor = redactor
        self._look_up = look_up
        self._feeds = feeds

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
        if (wider := self.redactor.with_secret(name, value)) is not self.redactor:
            self.redactor = wider
            for feed in self._feeds:
                feed.send_nowait(SecretLearned(name, value))
        return value

    def reveal_all(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self.reveal(name) for name in names}

    def learn(self, names: Iterable[str]) -> None:
        """Redact these secrets from now on, as far as they can be looked up."""
        for name in names:
            try:
                self.reveal(name)
            except Refusal:
                pass
            except Exception as error:
                log.warning("Secret %s could not be looked up: %s", name, type(error).__name__)
