"""The immutable plan that the resolution gate admits."""

from functools import lru_cache

from attrs import frozen

from affidavit.contracts.plans.manifest import Manifest, Port
from affidavit.contracts.values.annotations.converter import structure
from affidavit.contracts.values.jsontext import loads


@frozen(kw_only=True)
class Environment:
    """Where a plan was resolved. A change here is drift, not a change of plan."""

    fingerprint: str
    python: str
    implementation: str
    platform: str
    packages: tuple[tuple[str, str], ...]
    """Name and installed version of Affidavit and of each package that the manifest requires."""


@frozen
class Node:
    """A step with the steps that must finish before it."""

    id: str
    parents: tuple[str, ...]


@frozen(kw_only=True)
class Plan:
    fingerprint: str
    """SHA-256 of the manifest's identity. It leaves out the environment."""
    manifest: Manifest
    inputs: tuple[Port, ...]
    order: tuple[Node, ...]
    """Every step, each after its parents."""
    environment: Environment
    warnings: tuple[str, ...] = ()


@lru_cache(maxsize=16)
def read_plan(data: bytes) -> Plan:
    """Many runs share a plan, and it is slow to rebuild."""
    plan: Plan = structure(loads(data), Plan)
    return plan
