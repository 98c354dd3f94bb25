"""Marking the fields that our own classes have gained since a release."""

from types import MappingProxyType

ADDED = MappingProxyType({"affidavit.added": True})
"""As a field's `metadata`: it isn't stored while it holds its default.

A step may pass such a class to a tool, or return it. Without this, every call that an earlier
release recorded with one would now differ from its record.
"""
