"""Keys and signatures. `cryptography` is imported only once a key is given."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any, TypeAlias

from attrs import frozen

from affidavit.contracts.refusals import Refusal
from affidavit.extras import needs
from affidavit.packets.file.files import FilePath, cause, checked_path

Key: TypeAlias = FilePath | bytes
"""A PEM file, or its content."""

_LARGEST_KEY_BYTES = 64 << 10
_MAKE_PRIVATE = "Make one with `openssl genpkey -algorithm ed25519 -out key.pem`."
_MAKE_PUBLIC = "The signer gets it with `openssl pkey -in key.pem -pubout -out key.pub`."


@frozen
class Signer:
    id: str
    sign: Callable[[bytes], bytes]


@frozen
class Trusted:
    id: str
    made: Callable[[bytes, bytes], bool]
    """Whether this key made a signature over a message."""


def load_signer(key: Key) -> Signer:
    needs("cryptography", "sign")
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    wanted = "an unencrypted private key"
    private = _load(key, lambda pem: load_pem_private_key(pem, None), wanted, _MAKE_PRIVATE)
    scheme = _scheme(private.public_key())
    return Signer(_id(private.public_key()), lambda message: private.sign(message, *scheme))


def load_trusted(key: Key) -> Trusted:
    needs("cryptography", "sign")
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    public = _load(key, load_pem_public_key, "a public key", _MAKE_PUBLIC)
    scheme = _scheme(public)

    def made(signature: bytes, message: bytes) -> bool:
        try:
            public.verify(signature, message, *scheme)
        except InvalidSignature:
            return False
        return True

    return Trusted(_id(public), made)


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
