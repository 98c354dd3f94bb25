"""Audit, erasure, backup and archiving."""

from affidavit.storage.postgres.committer import Committer
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.lease import Lease
from affidavit.storage.postgres.link import Link


class PostgresMaintenance:
    """A store's `Maintenance`."""

    _link: Link
    _follower: Follower
    _committer: Committer
    _lease: Lease
