"""Cutting the middle out of a text that is too long to keep."""

from hashlib import sha256

from affidavit.contracts.secrets.masks import MASK

MOST_CHARACTERS = 50_000
_MASK_REACH = 300


def cut(text: str, most: int = MOST_CHARACTERS) -> str:
    """Give it only redacted text: no rule would know the half of a secret.

    It leaves room, so that an error which quotes this one isn't cut again. The hash lets a replay
    tell apart two texts that differ only in what was cut.
    """
    if len(text) <= most:
        return text
    start, end = _outside_masks(text, most * 3 // 5), _outside_masks(text, len(text) - most // 5)
    fingerprint = sha256(text[start:end].encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{text[:start]}[{end - start:,} characters cut here, hash {fingerprint}]{text[end:]}"


def _outside_masks(text: str, at: int) -> int:
    masks = MASK.finditer(text, max(at - _MASK_REACH, 0), at + _MASK_REACH)
    return next((mask.start() for mask in masks if mask.start() < at < mask.end()), at)
