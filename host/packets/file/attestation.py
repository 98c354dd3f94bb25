"""An in-toto Statement about a packet's index, in a DSSE envelope."""

from base64 import b64decode, b64encode
from hashlib import sha256

from attrs import frozen

from affidavit.contracts.record.state import Record
from affidavit.contracts.values.jsontext import Json, dumps
from affidavit.packets.file.container import ATTESTATION, INDEX
from affidavit.packets.file.layout import Tampered, read_json, write_json
from affidavit.packets.file.signing import Signer, Trusted

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:affidavit:packet:v1"
MAX_SIGNATURES = 16


@frozen
class Envelope:
    payload: bytes
    signatures: tuple[bytes, ...]

    def is_signed_by(self, key: Trusted) -> bool:
        """A `keyid` is only a hint that anyone can write, so every signature is tried."""
        message = _signed_bytes(self.payload)
        return any(key.made(signature, message) for signature in self.signatures)

    def statement(self) -> Json:
        return read_json(f"the statement in {ATTESTATION}", self.payload)


def subject_of(index: bytes) -> Json:
    return [{"name": INDEX, "digest": {"sha256": sha256(index).hexdigest()}}]


def disowns(envelope: bytes, index: bytes) -> bool:
    """Whether it is an attestation of this version, about some other index."""
    try:
        statement = read_envelope(envelope).statement()
    except Tampered:
        return False
    ours = isinstance(statement, dict) and statement.get("predicateType") == PREDICATE_TYPE
    return ours and statement.get("subject") != subject_of(index)


def statement_of(index: bytes, run: Record, head: str) -> Json:
    return {
        "_type": STATEMENT_TYPE,
        "subject": subject_of(index),
        "predicateType": PREDICATE_TYPE,
        "predicate": {
            "tenant": run.tenant,
            "run_id": run.run_id,
            "flow": run.started.flow.name,
            "fingerprint": run.started.flow.fingerprint,
            "mode": str(run.started.mode),
            "status": str(run.status),
            "head": head,
        },
    }


def write_envelope(statement: Json, signer: Signer | None) -> bytes:
    payload, signatures = dumps(statement), []
    if signer is not None:
        signature = signer.sign(_signed_bytes(payload))
        signatures.append({"keyid": signer.id, "sig": b64encode(signature).decode()})
    encoded = b64encode(payload).decode()
    return write_json({"payloadType": PAYLOAD_TYPE, "payload": encoded, "signatures": signatures})


def read_envelope(data: bytes) -> Envelope:
    match read_json(ATTESTATION, data):
        case {"payloadType": kind, "payload": payload, "signatures": list(signatures)} if (
            kind == PAYLOAD_TYPE and len(signatures) <= MAX_SIGNATURES
        ):
            try:
                return Envelope(_decoded(payload), tuple(_decoded(s["sig"]) for s in signatures))
            except (ValueError, TypeError, KeyError):
                pass
    raise Tampered(f"{ATTESTATION} is not a DSSE envelope that holds an in-toto statement")


def _decoded(text: str) -> bytes:
    """DSSE allows both alphabets of Base64."""
    return b64decode(text, altchars=b"-_", validate=True)


def _signed_bytes(payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    kind = PAYLOAD_TYPE.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)
