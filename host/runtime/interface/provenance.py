"""Reading artifacts, evidence and lineage."""

from typing import Any

from affidavit.contracts.artifacts.records import (
    Artifact,
    ArtifactRecord,
    Evidence,
    Lineage,
    artifacts_of,
)
from affidavit.runtime.interface.base import RuntimeBase
from affidavit.runtime.lineage import Lineages


class Provenance(RuntimeBase):
    async def artifact(
        self, artifact_id: str, type: Any = None, *, tenant: str | None = None
    ) -> Artifact:
        """With its payload, checked against its hash: plain data, or rebuilt as `type`."""
        return await Lineages(self._reader(tenant)).artifact(artifact_id, type)

    async def artifacts(self, run_id: str, *, tenant: str | None = None) -> list[ArtifactRecord]:
        """The records of a run's inputs, outputs and other artifacts, in the order of its trace."""
        return artifacts_of((await self._reader(tenant).find(run_id)).record)

    async def evidence(self, run_id: str, *, tenant: str | None = None) -> list[Evidence]:
        reader = self._reader(tenant)
        return await Lineages(reader).evidence((await reader.find(run_id)).record, None)

    async def why(self, artifact_id: str, *, tenant: str | None = None) -> Lineage:
        """Why an artifact exists, who produced it, from what, and what consumed it."""
        return await Lineages(self._reader(tenant)).why(artifact_id)
