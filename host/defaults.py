"""Choices and defaults that the command line's help names, apart from the code that uses them."""

BACKENDS = ("trio", "asyncio")
PACKET_BYTES = 512 << 20
"""The most that a packet may unpack to."""
SQL_ROWS = 100_000
SQL_SECONDS = 30.0
