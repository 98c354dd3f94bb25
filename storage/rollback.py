"""A copy of the blocks that a checkpoint overwrites, to put back if it is cut short.

DuckDB writes data to free blocks and then switches its header, but it rewrites its metadata blocks
in place. A kill or a power cut can stop that write between two pages, and the database then fails
its checksum and never opens again.

The copy is the file's headers, and then each block after its offset and length.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

import duckdb

_HEADERS_BYTES = 3 * 4096
_PLACE = struct.Struct("<QQ")
_METADATA_BLOCKS = f"""
    SELECT {_HEADERS_BYTES} + block_id * block_size, block_size
    FROM pragma_metadata_info(), pragma_database_size()
    WHERE database_name = current_database()
"""


def path_for(database: Path) -> Path:
    return database.with_name(database.name + ".rollback")


def copy(connection: duckdb.DuckDBPyConnection, file: int) -> bytes:
    parts = [os.pread(file, _HEADERS_BYTES, 0)]
    for offset, length in connection.execute(_METADATA_BLOCKS).fetchall():
        block = os.pread(file, length, offset)
        parts += _PLACE.pack(offset, len(block)), block
    return b"".join(parts)


def blocks_to_restore(saved: bytes, file: int) -> Iterator[tuple[bytes, int]]:
    """Each with its offset. None once the header has changed: a checkpoint writes that last."""
    if os.pread(file, _HEADERS_BYTES, 0) != saved[:_HEADERS_BYTES]:
        return
    at = _HEADERS_BYTES
    while at + _PLACE.size <= len(saved):
        offset, length = _PLACE.unpack_from(saved, at)
        at += _PLACE.size + length
        yield saved[at - length : at], offset


def is_needed(saved: bytes, database: Path) -> bool:
    """A disk that fills mostly stops a checkpoint before it has overwritten anything."""
    with database.open("rb") as file:
        blocks = blocks_to_restore(saved, file.fileno())
        return any(os.pread(file.fileno(), len(block), at) != block for block, at in blocks)
