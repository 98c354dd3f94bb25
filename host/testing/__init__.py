"""Checks for parts that you supply. They need no test framework, and raise `AssertionError`."""

from affidavit.testing.payload_stores import check_payload_store

__all__ = ["check_payload_store"]
