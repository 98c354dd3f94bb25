"""Exceptions as payloads, and back. A step only ever gets a copy that is made from the record."""
