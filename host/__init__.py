"""A runtime for agent flows: budgets, crash recovery, a tamper-evident trace and replay."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from affidavit import schemas
    from affidavit.actors.executors.context import Context, current
    from affidavit.buckets import S3PayloadStore
    from affidavit.contracts.artifacts.context.compiler import ContextPackage, Excerpt, Omission
    from affidavit.contracts.artifacts.records import (
        Artifact,
        ArtifactRecord,
        Consumer,
        Evidence,
        Lineage,
        Origin,
        Stale,
    )
    from affidavit.contracts.budgets import Budget, Cost, Retry
    from affidavit.contracts.calls import (
        Call,
        Calls,
        Denied,
        Happened,
        NotHappened,
        ToolError,
        WorkerLost,
    )
    from affidavit.contracts.experiments.report import (
        ExperimentChange,
        ExperimentEntry,
        ExperimentGroup,
        ExperimentOutcome,
        ExperimentReport,
        ExperimentRun,
        ExperimentSample,
        Rates,
        Usage,
    )
    from affidavit.contracts.limits import Limits
    from affidavit.contracts.plans.authority import Grant
    from affidavit.contracts.plans.determinism import Determinism, DeterminismLevel, Entropy
    from affidavit.contracts.plans.envelope import Envelope
    from affidavit.contracts.plans.manifest import Dataset, Policy, Remote
    from affidavit.contracts.plans.plan import Environment, Plan
    from affidavit.contracts.plans.step_kinds import AgentResult, Citation, Claim, Passage
    from affidavit.contracts.quotas.declaration import Quota, QuotaReport, QuotaUse
    from affidavit.contracts.refusals import Problem, Refusal
    from affidavit.contracts.results import (
        Answer,
        AuditReport,
        CallTrace,
        ChildTrace,
        Coverage,
        Editable,
        Failure,
        Finding,
        Judgment,
        Notice,
        Request,
        Run,
        RunEvent,
        Spent,
        StepTrace,
        Trace,
        Upgrade,
    )
    from affidavit.contracts.secrets.rules import RedactionRule
    from affidavit.contracts.summaries.listings import Activity, Names, Period
    from affidavit.contracts.summaries.spending import Spending, SpendingGroup
    from affidavit.contracts.summaries.turns import RequestContext, Turn, Turns
    from affidavit.contracts.values.placeholders import Secret, Withheld
    from affidavit.contracts.values.schemas import schema
    from affidavit.contracts.verdicts.reports import (
        ComparedCall,
        Difference,
        ReplayGroup,
        ReplayReport,
        ReplaySummary,
        RunDiff,
        Sample,
    )
    from affidavit.contracts.vocabulary import (
        CallStatus,
        Category,
        Effect,
        Gate,
        Guarantee,
        Mode,
        Owner,
        RequestKind,
        Result,
        Scope,
        State,
        Status,
        StepKind,
        StepStatus,
        Verdict,
        Visibility,
    )
    from affidavit.flows.datasets import dataset_hash
    from affidavit.flows.flow import Flow
    from affidavit.flows.loader import load_flow
    from affidavit.flows.tools import tool
    from affidavit.importers.files import read_observations
    from affidavit.importers.observations import (
        NOT_REPORTED,
        Observation,
        ObservedCall,
        ObservedStep,
    )
    from affidavit.offline import audit_archive, open_archived, open_packet, replay_packet
    from affidavit.packets.results import (
        ExportReport,
        Link,
        PacketContents,
        PacketReport,
        Signature,
    )
    from affidavit.packets.verification import verify_packet
    from affidavit.runtime.runtime import Runtime
    from affidavit.runtime.startup import move_store, open_runtime, plan, store_exists
    from affidavit.runtime.sync import SyncRuntime, open_sync_runtime, run
    from affidavit.storage.maintenance import (
        ArchiveReport,
        BackupReport,
        ErasureReport,
        MoveReport,
        QueryResult,
    )
    from affidavit.storage.payload_stores import FolderPayloadStore
    from affidavit.storage.protocols import PayloadStore
    from affidavit.ui.mounting import viewer
    from affidavit.ui.visit import Operator
    from affidavit.workers.ray_executor import RayExecutor

# Each name is loaded when it is first used. So `affidavit --help` loads none of these modules, and
# declaring a flow loads neither the runtime nor DuckDB.
_EXPORTS = {
    "affidavit.actors.executors.context": ("Context", "current"),
    "affidavit.buckets": ("S3PayloadStore",),
    "affidavit.contracts.artifacts.context.compiler": ("ContextPackage", "Excerpt", "Omission"),
    "affidavit.contracts.artifacts.records": (
        "Artifact",
        "ArtifactRecord",
        "Consumer",
        "Evidence",
        "Lineage",
        "Origin",
        "Stale",
    ),
    "affidavit.contracts.budgets": ("Budget", "Cost", "Retry"),
    "affidavit.contracts.calls": (
        "Call",
        "Calls",
        "Denied",
        "Happened",
        "NotHappened",
        "ToolError",
        "WorkerLost",
    ),
    "affidavit.contracts.experiments.report": (
        "ExperimentChange",
        "ExperimentEntry",
        "ExperimentGroup",
        "ExperimentOutcome",
        "ExperimentReport",
        "ExperimentRun",
        "ExperimentSample",
        "Rates",
        "Usage",
    ),
    "affidavit.contracts.limits": ("Limits",),
    "affidavit.contracts.plans.authority": ("Grant",),
    "affidavit.contracts.plans.determinism": ("Determinism", "DeterminismLevel", "Entropy"),
    "affidavit.contracts.plans.envelope": ("Envelope",),
    "affidavit.contracts.plans.manifest": ("Dataset", "Policy", "Remote"),
    "affidavit.contracts.plans.plan": ("Environment", "Plan"),
    "affidavit.contracts.plans.step_kinds": ("AgentResult", "Citation", "Claim", "Passage"),
    "affidavit.contracts.quotas.declaration": ("Quota", "QuotaReport", "QuotaUse"),
    "affidavit.contracts.refusals": ("Problem", "Refusal"),
    "affidavit.contracts.results": (
        "Answer",
        "AuditReport",
        "CallTrace",
        "ChildTrace",
        "Coverage",
        "Editable",
        "Failure",
        "Finding",
        "Judgment",
        "Notice",
        "Request",
        "Run",
        "RunEvent",
        "Spent",
        "StepTrace",
        "Trace",
        "Upgrade",
    ),
    "affidavit.contracts.secrets.rules": ("RedactionRule",),
    "affidavit.contracts.summaries.listings": ("Activity", "Names", "Period"),
    "affidavit.contracts.summaries.spending": ("Spending", "SpendingGroup"),
    "affidavit.contracts.summaries.turns": ("RequestContext", "Turn", "Turns"),
    "affidavit.contracts.values.placeholders": ("Secret", "Withheld"),
    "affidavit.contracts.values.schemas": ("schema",),
    "affidavit.contracts.verdicts.reports": (
        "ComparedCall",
        "Difference",
        "ReplayGroup",
        "ReplayReport",
        "ReplaySummary",
        "RunDiff",
        "Sample",
    ),
    "affidavit.contracts.vocabulary": (
        "CallStatus",
        "Category",
        "Effect",
        "Gate",
        "Guarantee",
        "Mode",
        "Owner",
        "RequestKind",
        "Result",
        "Scope",
        "State",
        "Status",
        "StepKind",
        "StepStatus",
        "Verdict",
        "Visibility",
    ),
    "affidavit.flows.datasets": ("dataset_hash",),
    "affidavit.flows.flow": ("Flow",),
    "affidavit.flows.loader": ("load_flow",),
    "affidavit.flows.tools": ("tool",),
    "affidavit.importers.files": ("read_observations",),
    "affidavit.importers.observations": (
        "NOT_REPORTED",
        "Observation",
        "ObservedCall",
        "ObservedStep",
    ),
    "affidavit.offline": ("audit_archive", "open_archived", "open_packet", "replay_packet"),
    "affidavit.packets.results": (
        "ExportReport",
        "Link",
        "PacketContents",
        "PacketReport",
        "Signature",
    ),
    "affidavit.packets.verification": ("verify_packet",),
    "affidavit.runtime.runtime": ("Runtime",),
    "affidavit.runtime.startup": ("move_store", "open_runtime", "plan", "store_exists"),
    "affidavit.runtime.sync": ("SyncRuntime", "open_sync_runtime", "run"),
    "affidavit.storage.maintenance": (
        "ArchiveReport",
        "BackupReport",
        "ErasureReport",
        "MoveReport",
        "QueryResult",
    ),
    "affidavit.storage.payload_stores": ("FolderPayloadStore",),
    "affidavit.storage.protocols": ("PayloadStore",),
    "affidavit.ui.mounting": ("viewer",),
    "affidavit.ui.visit": ("Operator",),
    "affidavit.workers.ray_executor": ("RayExecutor",),
}

__all__ = [
    "NOT_REPORTED",
    "Activity",
    "AgentResult",
    "Answer",
    "ArchiveReport",
    "Artifact",
    "ArtifactRecord",
    "AuditReport",
    "BackupReport",
    "Budget",
    "Call",
    "CallStatus",
    "CallTrace",
    "Calls",
    "Category",
    "ChildTrace",
    "Citation",
    "Claim",
    "ComparedCall",
    "Consumer",
    "Context",
    "ContextPackage",
    "Cost",
    "Coverage",
    "Dataset",
    "Denied",
    "Determinism",
    "DeterminismLevel",
    "Difference",
    "Editable",
    "Effect",
    "Entropy",
    "Envelope",
    "Environment",
    "ErasureReport",
    "Evidence",
    "Excerpt",
    "ExperimentChange",
    "ExperimentEntry",
    "ExperimentGroup",
    "ExperimentOutcome",
    "ExperimentReport",
    "ExperimentRun",
    "ExperimentSample",
    "ExportReport",
    "Failure",
    "Finding",
    "Flow",
    "FolderPayloadStore",
    "Gate",
    "Grant",
    "Guarantee",
    "Happened",
    "Judgment",
    "Limits",
    "Lineage",
    "Link",
    "Mode",
    "MoveReport",
    "Names",
    "NotHappened",
    "Notice",
    "Observation",
    "ObservedCall",
    "ObservedStep",
    "Omission",
    "Operator",
    "Origin",
    "Owner",
    "PacketContents",
    "PacketReport",
    "Passage",
    "PayloadStore",
    "Period",
    "Plan",
    "Policy",
    "Problem",
    "QueryResult",
    "Quota",
    "QuotaReport",
    "QuotaUse",
    "Rates",
    "RayExecutor",
    "RedactionRule",
    "Refusal",
    "Remote",
    "ReplayGroup",
    "ReplayReport",
    "ReplaySummary",
    "Request",
    "RequestContext",
    "RequestKind",
    "Result",
    "Retry",
    "Run",
    "RunDiff",
    "RunEvent",
    "Runtime",
    "S3PayloadStore",
    "Sample",
    "Scope",
    "Secret",
    "Signature",
    "Spending",
    "SpendingGroup",
    "Spent",
    "Stale",
    "State",
    "Status",
    "StepKind",
    "StepStatus",
    "StepTrace",
    "SyncRuntime",
    "ToolError",
    "Trace",
    "Turn",
    "Turns",
    "Upgrade",
    "Usage",
    "Verdict",
    "Visibility",
    "Withheld",
    "WorkerLost",
    "audit_archive",
    "current",
    "dataset_hash",
    "load_flow",
    "move_store",
    "open_archived",
    "open_packet",
    "open_runtime",
    "open_sync_runtime",
    "plan",
    "read_observations",
    "replay_packet",
    "run",
    "schema",
    "schemas",
    "store_exists",
    "tool",
    "verify_packet",
    "viewer",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "schemas":
            return _importlib.import_module("affidavit.schemas")
        for module, names in _EXPORTS.items():
            if name in names:
                globals()[name] = getattr(_importlib.import_module(module), name)
                return globals()[name]
        raise AttributeError(f"module 'affidavit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
