"""Keys, and a packet's signature: an in-toto Statement about its index, in a DSSE envelope."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from hashlib import sha256
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import Json, dumps
from affidavit.extras import needs
from affidavit.packets.container import ATTESTATION, INDEX, FilePath, cause, checked_path
from affidavit.packets.layout import Tampered, read_json, write_json

Key: TypeAlias = FilePath | bytes
"""A PEM file, or its content."""
PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:affidavit:packet:v1"
MAX_SIGNATURES = 16
_LARGEST_KEY_BYTES = 64 << 10
_MAKE_PRIVATE = "Make one with `openssl genpkey -algorithm ed25519 -out key.pem`."
_MAKE_PUBLIC = "The signer gets it with `openssl pkey -in key.pem -pubout -out key.pub`."


@frozen
class Signer:
    id: str
    sign: Callable[[bytes], bytes]


@frozen
class TrustedKey:
    id: str
    verifies: Callable[[bytes, bytes], bool]
    """Whether this key made a signature over a message."""


def load_signer(key: Key) -> Signer:
    needs("cryptography", "sign")
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    wanted = "an unencrypted private key"
    private = _load(key, lambda pem: load_pem_private_key(pem, None), wanted, _MAKE_PRIVATE)
    scheme = _scheme(private.public_key())
    return Signer(_id(private.public_key()), lambda message: private.sign(message, *scheme))


def load_trusted(key: Key) -> TrustedKey:
    needs("cryptography", "sign")
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    public = _load(key, load_pem_public_key, "a public key", _MAKE_PUBLIC)
    scheme = _scheme(public)

    def verifies(signature: bytes, message: bytes) -> bool:
        try:
            public.verify(signature, message, *scheme)
        except InvalidSignature:
            return False
        return True

    return TrustedKey(_id(public), verifies)


def _load(key: Key, parse: Callable[[bytes], Any], wanted: str, advice: str) -> Any:
    from cryptography.exceptions import UnsupportedAlgorithm

    name, pem = _read(key)
    try:
        return parse(pem)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise Refusal("key.invalid", f"{name} is not {wanted} in PEM form. {advice}") from None


def _read(key: Key) -> tuple[str, bytes]:
    """What to call it in a message, which must never quote a key, and its bytes."""
    if isinstance(key, str) and "-----BEGIN" in key:
        key = key.encode(errors="replace")
    if isinstance(key, bytes):
        return "The key", key
    path = checked_path(key, "the key")
    try:
        with path.open("rb") as file:
            return str(path), file.read(_LARGEST_KEY_BYTES)
    except OSError as error:
        message = f"The key {path} can't be read: {cause(error)}. Name a PEM file."
        raise Refusal("key.invalid", message) from None


def _scheme(public: Any) -> tuple[Any, ...]:
    """What `sign` and `verify` take after the message."""
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519
    from cryptography.hazmat.primitives.hashes import SHA256

    if isinstance(public, ed25519.Ed25519PublicKey):
        return ()
    if isinstance(public, ec.EllipticCurvePublicKey) and isinstance(public.curve, ec.SECP256R1):
        return (ec.ECDSA(SHA256()),)
    raise Refusal("key.invalid", f"The key is neither Ed25519 nor ECDSA P-256. {_MAKE_PRIVATE}")


def _id(public: Any) -> str:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return sha256(public.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()


@frozen
class DsseEnvelope:
    payload: bytes
    signatures: tuple[bytes, ...]

    def is_signed_by(self, key: TrustedKey) -> bool:
        """A `keyid` is only a hint that anyone can write, so every signature is tried."""
        message = _signed_bytes(self.payload)
        return any(key.verifies(signature, message) for signature in self.signatures)

    def statement(self) -> Json:
        return read_json(f"the statement in {ATTESTATION}", self.payload)


def subject_of(index: bytes) -> Json:
    return [{"name": INDEX, "digest": {"sha256": sha256(index).hexdigest()}}]


def attests_another_index(envelope: bytes, index: bytes) -> bool:
    """Whether the envelope is a readable attestation of ours, about some other index."""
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


def read_envelope(data: bytes) -> DsseEnvelope:
    match read_json(ATTESTATION, data):
        case {"payloadType": kind, "payload": payload, "signatures": list(signatures)} if (
            kind == PAYLOAD_TYPE and len(signatures) <= MAX_SIGNATURES
        ):
            try:
                return DsseEnvelope(
                    _decoded(payload), tuple(_decoded(s["sig"]) for s in signatures)
                )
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
