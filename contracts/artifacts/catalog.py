"""Ready-made schemas for what coding agents hand to each other. A list is taken for a tuple."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from attrs import Attribute, field, frozen

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.schemas import schema
from affidavit.contracts.values.typecheck import mismatch


def _require(holds: object, record: object, name: str, rule: str) -> None:
    if not holds:
        raise Refusal("value.malformed", f"{type(record).__name__}.{name} {rule}.")


def _typed(record: object, attribute: "Attribute[Any]", value: object) -> None:
    wrong = mismatch(value, attribute.type)
    _require(not wrong, record, attribute.name, f"doesn't fit its annotation at {wrong}")


def _several(record: object, attribute: "Attribute[Any]", value: object) -> None:
    _require(isinstance(value, tuple), record, attribute.name, "must be a list, even of one item")


def _filled(record: object, attribute: "Attribute[Any]", value: Any) -> None:
    _require(value.strip() if isinstance(value, str) else value, record, attribute.name, "is empty")


def _relative(record: object, attribute: "Attribute[Any]", value: Any) -> None:
    for path in [value] if isinstance(value, str) else value or ():
        parts = path.replace("\\", "/").split("/")
        inside = parts[0] and ".." not in parts and not re.match("[A-Za-z]:$", parts[0])
        _require(inside, record, attribute.name, "must be a relative path, without '..'")


def _not_negative(record: object, attribute: "Attribute[Any]", value: Any) -> None:
    _require(value is None or 0 <= value < math.inf, record, attribute.name, "must be 0 or more")


def _fraction(record: object, attribute: "Attribute[Any]", value: Any) -> None:
    _require(value is None or 0 <= value <= 1, record, attribute.name, "must be from 0 to 1")


def _hex_hash(record: object, attribute: "Attribute[Any]", value: Any) -> None:
    is_hash = value is None or re.fullmatch("[0-9a-f]{64}", value)
    _require(is_hash, record, attribute.name, "must be a SHA-256 in 64 lowercase hex digits")


def _distinct(record: object, name: str, key: str) -> None:
    counts = Counter(getattr(item, key) for item in getattr(record, name))
    _require(all(n == 1 for n in counts.values()), record, name, f"has two with the same {key}")


def _frozen(items: Any) -> Any:
    # Not `tuple` itself, which would take a string apart.
    is_several = isinstance(items, Iterable) and not isinstance(items, str | bytes | dict)
    return tuple(items) if is_several else items


def _one(*rules: Any, **default: Any) -> Any:
    return field(validator=[_typed, *rules], **default)


def _many(*rules: Any, **default: Any) -> Any:
    return field(converter=_frozen, validator=[_typed, _several, *rules], **default)


@frozen
class Module:
    path: str = _one(_relative)
    purpose: str = _one(_filled)
    depends_on: Sequence[str] = _many(_relative, default=())


@schema("repository_map")
@frozen
class RepositoryMap:
    repository: str = _one(_filled)
    revision: str = _one(_filled)
    modules: Sequence[Module] = _many(_filled)
    entry_points: Sequence[str] = _many(default=())
    test_command: str | None = _one(default=None)

    def __attrs_post_init__(self) -> None:
        _distinct(self, "modules", "path")


@frozen
class File:
    path: str = _one(_relative)
    sha256: str = _one(_hex_hash)
    size_bytes: int = _one(_not_negative)


@schema("file_set")
@frozen
class FileSet:
    files: Sequence[File] = _many()
    purpose: str = _one(default="")

    def __attrs_post_init__(self) -> None:
        _distinct(self, "files", "path")


@frozen
class Screen:
    route: str = _one(_filled)
    title: str = _one(_filled)
    components: Sequence[str] = _many(default=())
    leads_to: Sequence[str] = _many(default=())
    """The routes of other screens."""


@schema("ui_map")
@frozen
class UIMap:
    screens: Sequence[Screen] = _many(_filled)

    def __attrs_post_init__(self) -> None:
        _distinct(self, "screens", "route")
        routes = {screen.route for screen in self.screens}
        for index, screen in enumerate(self.screens):
            known = routes.issuperset(screen.leads_to)
            _require(known, self, f"screens[{index}]", "leads to a route that is not in the map")


@frozen
class Change:
    id: str = _one(_filled)
    description: str = _one(_filled)
    paths: Sequence[str] = _many(_relative, default=())
    after: Sequence[str] = _many(default=())
    """The ids of the changes that it needs, which come before it in the plan."""


@schema("change_plan")
@frozen
class ChangePlan:
    goal: str = _one(_filled)
    changes: Sequence[Change] = _many(_filled)
    risks: Sequence[str] = _many(default=())
    acceptance: Sequence[str] = _many(default=())

    def __attrs_post_init__(self) -> None:
        _distinct(self, "changes", "id")
        earlier: set[str] = set()
        for index, change in enumerate(self.changes):
            ordered = earlier.issuperset(change.after)
            _require(ordered, self, f"changes[{index}]", "needs a change that is not before it")
            earlier.add(change.id)


@frozen
class Patch:
    path: str = _one(_relative)
    diff: str = _one(_filled)
    action: Literal["add", "modify", "delete"] = _one(default="modify")
    base_sha256: str | None = _one(_hex_hash, default=None)
    """The hash of the file that the diff applies to."""


@schema("patch_set")
@frozen
class PatchSet:
    base_revision: str = _one(_filled)
    patches: Sequence[Patch] = _many(_filled)
    summary: str = _one(default="")

    def __attrs_post_init__(self) -> None:
        _distinct(self, "patches", "path")


@frozen
class TestCase:
    __test__ = False  # pytest would collect it from any test file that imports it.

    name: str = _one(_filled)
    outcome: Literal["passed", "failed", "error", "skipped"] = _one()
    seconds: float | None = _one(_not_negative, default=None)
    message: str = _one(default="")


@schema("test_report")
@frozen
class TestReport:
    __test__ = False

    command: str = _one(_filled)
    exit_code: int = _one()
    cases: Sequence[TestCase] = _many(default=())

    @property
    def passed(self) -> bool:
        """A run in which no test passed has shown nothing."""
        outcomes = {case.outcome for case in self.cases}
        return self.exit_code == 0 and outcomes - {"skipped"} == {"passed"}


@frozen
class Vulnerability:
    title: str = _one(_filled)
    severity: Literal["low", "medium", "high", "critical"] = _one()
    path: str | None = _one(_relative, default=None)
    line: int | None = _one(_not_negative, default=None)
    remedy: str = _one(default="")


@schema("security_review")
@frozen
class SecurityReview:
    reviewed: Sequence[str] = _many(_filled)
    """Paths or artifact ids."""
    verdict: Literal["approved", "changes_needed", "blocked"] = _one()
    vulnerabilities: Sequence[Vulnerability] = _many(default=())

    def __attrs_post_init__(self) -> None:
        grave = any(one.severity in ("high", "critical") for one in self.vulnerabilities)
        rule = "can't be 'approved' with a high or critical vulnerability"
        _require(not (grave and self.verdict == "approved"), self, "verdict", rule)


@schema("failure_diagnosis")
@frozen
class FailureDiagnosis:
    symptom: str = _one(_filled)
    cause: str = _one(_filled)
    evidence_ids: Sequence[str] = _many(default=())
    remedy: str = _one(default="")
    retryable: bool = _one(default=False)
    confidence: float | None = _one(_fraction, default=None)


@frozen
class Verification:
    name: str = _one(_filled)
    passed: bool = _one()
    deterministic: bool = _one(default=True)
    evidence_ids: Sequence[str] = _many(default=())


@schema("verification_bundle")
@frozen
class VerificationBundle:
    artifact_ids: Sequence[str] = _many(_filled)
    verifications: Sequence[Verification] = _many(_filled)
    missing_steps: Sequence[str] = _many(default=())

    @property
    def passed(self) -> bool:
        return not self.missing_steps and all(one.passed for one in self.verifications)


@schema("operator_summary")
@frozen
class OperatorSummary:
    headline: str = _one(_filled)
    done: Sequence[str] = _many(default=())
    remaining: Sequence[str] = _many(default=())
    decisions_needed: Sequence[str] = _many(default=())
    artifact_ids: Sequence[str] = _many(default=())


@frozen
class ReleaseEntry:
    kind: Literal["added", "changed", "deprecated", "removed", "fixed", "security"] = _one()
    text: str = _one(_filled)
    breaking: bool = _one(default=False)


@schema("release_notes")
@frozen
class ReleaseNotes:
    version: str = _one(_filled)
    entries: Sequence[ReleaseEntry] = _many(_filled)
    upgrading: str = _one(default="")

    def __attrs_post_init__(self) -> None:
        breaks = any(entry.breaking for entry in self.entries)
        rule = "must say what to do about the breaking entries"
        _require(self.upgrading.strip() or not breaks, self, "upgrading", rule)


@schema("memory_candidate")
@frozen
class MemoryCandidate:
    statement: str = _one(_filled)
    artifact_ids: Sequence[str] = _many(_filled)
    """What it was learned from."""
    scope: Literal["run", "flow", "tenant"] = _one(default="flow")
    confidence: float | None = _one(_fraction, default=None)
    tags: Sequence[str] = _many(default=())
