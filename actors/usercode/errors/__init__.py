"""Exceptions as payloads, and back."""
