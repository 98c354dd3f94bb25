"""Checks a whole store against its hashes."""
