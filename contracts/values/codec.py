"""The value codec: what is stored comes back exactly, or is refused with its path."""

from affidavit.contracts.values.display import readable
from affidavit.contracts.values.stored.decoding import decode, decode_plain
from affidavit.contracts.values.stored.encoding import MAX_DEPTH, MAX_ITEMS, encode

__all__ = ["MAX_DEPTH", "MAX_ITEMS", "decode", "decode_plain", "encode", "readable"]
