"""Evidence that is out of reach for now is not missing, and must decide nothing."""

from collections.abc import Mapping

from affidavit.actors.custody import Custody
from affidavit.actors.mail.channels import Reply
from affidavit.actors.vault import Vault
from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Ref
from affidavit.contracts.reading.details import detail_of
from affidavit.contracts.record.events import Stop
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Status

CODE = "payload.unavailable"


class Outage(Exception):
    """No `Refusal`, which a check takes for missing evidence."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.code = refusal.code


class EvidenceCustody(Custody):
    async def _fetched(self, reply: Reply[Mapping[Ref, bytes]]) -> Mapping[Ref, bytes]:
        try:
            return await reply.wait()
        except Refusal as refusal:
            if refusal.code == CODE:
                raise Outage(refusal) from None
            raise

    async def stop_for(self, outage: Outage, key: RunKey, vault: Vault) -> Stop:
        detail = vault.pack(detail_of(str(outage)))
        await self.offer(key, detail)
        return Stop(
            Status.INTERRUPTED, outage.code, "The run can't be verified yet", detail=detail.ref
        )
