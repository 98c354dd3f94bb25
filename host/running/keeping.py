"""Keeping a store: erasure, backup and SQL."""

from affidavit.running.base import RuntimeBase


class Keeping(RuntimeBase):
    pass
