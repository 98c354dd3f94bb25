"""Connects to a locked folder's database, and recovers whatever was left unfinished."""

from collections.abc import Sequence
from contextlib import ExitStack

from attrs import frozen

from affidavit.storage import failures
from affidavit.storage.committing import Committer
from affidavit.storage.disk import Connection
from affidavit.storage.fitness import Survey, survey
from affidavit.storage.folder import Folder
from affidavit.storage.keeping import erasing
from affidavit.storage.migrations import runner
from affidavit.storage.payloads.custody import Custody
from affidavit.storage.payloads.protocol import PayloadStore


@frozen
class Setup:
    folder: Folder
    migrations: Sequence[str]
    journal_bytes: int
    external: PayloadStore
    inline_bytes: int


@frozen
class Database:
    """All that belongs to one database file. An erasure replaces the file, and so all of this."""

    connection: Connection
    found: Survey
    committer: Committer
    custody: Custody
    resources: ExitStack


def open_database(setup: Setup) -> Database:
    folder, disk = setup.folder, setup.folder.disk
    with ExitStack() as resources:
        connection = folder.connect(setup.migrations)
        resources.callback(disk.disconnect, connection)
        with failures.refusing(folder.path, failures.read_refusal):
            version = runner.checked_version(folder.path, connection, setup.migrations)
            found = survey(folder, connection)
        committer = Committer(folder, connection, found, setup.journal_bytes)
        resources.callback(committer.release)
        if not found.unfit:
            runner.migrate(disk, connection, setup.migrations, version)
            if found.head is None:
                committer.save_head(journal=False)
            elif disk.exists(folder.journal):
                committer.retire_journal()
            erasing.finish(folder, connection, setup.external)
        custody = Custody(connection, committer.unfolded, setup.external, setup.inline_bytes)
        return Database(connection, found, committer, custody, resources.pop_all())
