"""Artifacts and evidence: schemas, the contracts of step kinds, lineage and compiled context."""
