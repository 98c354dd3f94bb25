"""A backup: a closed store, made beside its place and then renamed into it."""

import os
import shutil
from pathlib import Path
from uuid import uuid4

from affidavit.contracts.payloads import ref_of
from affidavit.contracts.refusals import Refusal
from affidavit.storage.disk import Connection
from affidavit.storage.folder import Folder
from affidavit.storage.head import Head
from affidavit.storage.keeping.copying import attached, copy_database
from affidavit.storage.payloads.files import PayloadFiles
from affidavit.storage.payloads.protocol import PayloadStore
from affidavit.storage.tables import payload_rows


def back_up(
    source: Folder, connection: Connection, external: PayloadStore, head: Head, target: Path
) -> None:
    disk = source.disk
    _check_place(source, target)
    copy = Folder(target.with_name(f".partial-backup-{uuid4().hex}"), disk)
    try:
        disk.make_folder(copy.path)
        with attached(connection, copy.database):
            copy_database(connection)
        _copy_blobs(connection, external, PayloadFiles(copy.payloads, disk))
        disk.replace(copy.head, head.encode())
        # Renaming a folder replaces nothing but an empty one, whatever has appeared meanwhile.
        disk.rename(copy.path, target)
    finally:
        shutil.rmtree(copy.path, ignore_errors=True)


def _check_place(source: Folder, target: Path) -> None:
    if os.path.lexists(target):
        raise Refusal(
            "file.exists", f"{target} exists, and a backup never overwrites. Name a new folder."
        )
    if Path(os.path.realpath(target)).is_relative_to(source.path.resolve()):
        raise Refusal(
            "option.invalid", f"{target} is inside the store. Name a folder somewhere else."
        )


def _copy_blobs(connection: Connection, external: PayloadStore, files: PayloadFiles) -> None:
    """Also from a payload store of the user's, so that the copy needs nothing else."""
    for (tenant,) in connection.execute("SELECT DISTINCT tenant FROM payloads").fetchall():
        for ref in payload_rows.external(connection, tenant):
            data = external.get(tenant, [ref]).get(ref)
            if data is None or ref_of(data) != ref:
                raise Refusal(
                    "payload.missing" if data is None else "payload.corrupt",
                    "No backup was made, because a payload is missing from the payload store or "
                    "no longer matches its hash. Open the store with the payload_store that it "
                    "was written with, or audit it.",
                )
            files.put(tenant, {ref: data})
