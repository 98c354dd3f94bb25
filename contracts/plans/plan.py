"""The immutable plan that the resolution gate admits, and what makes two plans the same."""

from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from attrs import fields, frozen, has

from affidavit.contracts.plans.manifest import (
    CheckSpec,
    Dataset,
    GuardSpec,
    Manifest,
    Policy,
    Port,
    StepSpec,
    ToolSpec,
)
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import digest, loads

KEYS: dict[type, str] = {
    StepSpec: "id",
    Dataset: "id",
    ToolSpec: "name",
    CheckSpec: "name",
    GuardSpec: "name",
    Port: "name",
}
"""The field that identifies each kind of part. Plans are compared by it, and not by position."""

PLACEMENT = {"location", "remote"}
"""The fields that say only where data lies or code runs, which no fingerprint covers."""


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


def by_key(parts: Iterable[Any]) -> dict[str, Any]:
    return {getattr(part, KEYS[type(part)]): part for part in parts}


def plan_fingerprint(manifest: Manifest) -> str:
    left_out = PLACEMENT if manifest.version is None else PLACEMENT | {"source"}
    return digest(_Identity(left_out).of(manifest))


def code_fingerprint(manifest: Manifest) -> str:
    """As `plan_fingerprint`, but with every function's source even if the flow has a `version`."""
    return digest(_Identity(PLACEMENT).of(manifest))


@lru_cache(maxsize=256)
def policy_fingerprint(policy: Policy) -> str:
    return digest(_Identity(set()).of(policy))


class _Identity:
    """Writes a manifest's parts as JSON.

    A field at its default is left out, so that adding one later keeps every fingerprint.
    """

    def __init__(self, left_out: set[str]) -> None:
        self._left_out = left_out
        self._tools: dict[ToolSpec, str] = {}

    def of(self, value: Any) -> Any:
        match value:
            case bool() | None:
                return value
            case str() | int() | float():
                return str(value)
            case Decimal():
                # Unlike normalize(), this doesn't round to the caller's decimal context.
                return "{}/{}".format(*value.as_integer_ratio())
            case tuple() if value and has(type(value[0])):
                return {key: self.of(part) for key, part in by_key(value).items()}
            case tuple():
                return sorted(map(str, value))
            case ToolSpec():
                if value not in self._tools:
                    self._tools[value] = digest(self._fields(value))
                return self._tools[value]
            case _:
                return self._fields(value)

    def _fields(self, part: Any) -> dict[str, Any]:
        return {
            field.name: self.of(value)
            for field in fields(type(part))
            if field.name not in self._left_out
            and (value := getattr(part, field.name)) != field.default
        }
