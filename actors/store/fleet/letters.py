"""Passing answers and cancels to the host that is running their run, through the database."""

from collections.abc import Mapping

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.store.mailboxes import Mailboxes
from affidavit.actors.store.peers import Peers
from affidavit.actors.store.sharing.wire import CARRIED, decoded, refusal_of
from affidavit.contracts.refusals import Refusal, closed_runtime
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import dumps_text
from affidavit.storage.fleet import Letter
from affidavit.storage.protocols import Direct, ForwardedRequest

_CONTENT = ForwardedRequest | tuple[int, tuple[str, str] | None]
"""A request, or the number of one that was handled, with its refusal."""


class Letters(Mailboxes):
    """The peers of a fleet are its other hosts. What is sent to one is kept here to be posted."""

    def __init__(self) -> None:
        super().__init__()
        self.hosts: Mapping[int, int] = {}
        """As `Roster.hosts`."""
        self.outgoing: list[Letter] = []

    def send(self, peer: int, request: Direct) -> bool:
        if peer == sm.HOLDER:
            return super().send(peer, request)
        if peer in self.hosts:
            self.outgoing.append(Letter(peer, _text(request), self.hosts[peer]))
        return peer in self.hosts

    def read(self, letter: Letter, peers: Peers) -> None:
        content = decoded(letter.text.encode(), _CONTENT)
        if not isinstance(content, ForwardedRequest):
            number, refused = content
            refusal = refused and refusal_of(*refused)
            report = (refusal.code, refusal.message) if refusal else None
            return peers.handled(sm.Handled(number, report, letter.host))
        reply = _Answer(self, letter.host, content.number)
        if peers.live.get((content.tenant, content.run_id)) != sm.HOLDER:
            return reply.send(False)
        return peers.forward(sm.Forward(content, reply))


class _Answer(Reply[bool]):
    """A reply whose waiter is on another host."""

    def __init__(self, letters: Letters, host: int, number: int) -> None:
        self._letters, self._host, self._number = letters, host, number

    def send(self, value: bool) -> None:
        return self._post(None) if value else self.fail(closed_runtime())

    def fail(self, error: BaseException) -> None:
        assert isinstance(error, Refusal)
        self._post((error.code, error.message))

    def _post(self, refusal: tuple[str, str] | None) -> None:
        self._letters.outgoing.append(Letter(self._host, _text((self._number, refusal))))


def _text(content: object) -> str:
    return dumps_text(encode(content, CARRIED))
