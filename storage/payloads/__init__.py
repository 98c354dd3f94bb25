"""Custody of payloads: where their bytes are kept, and how they share them."""
