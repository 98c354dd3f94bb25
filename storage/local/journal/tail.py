"""The commits that are in the journal only. Reading them here spares a look-up a fold."""

from collections.abc import Collection, Iterable

from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.chain import Entry
from affidavit.storage.local.journal.frames import Commit
from affidavit.storage.payloads.blobs import Blob


class Unfolded:
    """Indexed only when it is read, so that writing pays nothing."""

    def __init__(self, commits: Iterable[Commit]) -> None:
        self.commits = list(commits)
        self._indexed = 0
        self._runs: dict[RunKey, list[Entry]] = {}
        self._blobs: dict[tuple[str, Ref], Blob] = {}

    def entries(self, tenant: str, run_id: str) -> list[Entry]:
        self._index()
        return self._runs.get((tenant, run_id), [])

    def blobs(self, tenant: str, refs: Collection[Ref]) -> list[Blob]:
        self._index()
        return [self._blobs[tenant, ref] for ref in refs if (tenant, ref) in self._blobs]

    def clear(self) -> None:
        self.commits.clear()
        self._runs.clear()
        self._blobs.clear()
        self._indexed = 0

    def _index(self) -> None:
        for commit in self.commits[self._indexed :]:
            for entry in commit.entries:
                self._runs.setdefault((entry.tenant, entry.run_id), []).append(entry)
            for blob in commit.blobs:
                self._blobs.setdefault((blob.tenant, blob.ref), blob)
        self._indexed = len(self.commits)
