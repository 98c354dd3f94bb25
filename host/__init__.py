"""A runtime for agent flows: budgets, crash recovery, a tamper-evident trace and replay."""

from affidavit.actors.executors.context import Context, current
from affidavit.contracts.budgets import Budget, Cost, Retry
from affidavit.contracts.calls import Call, Calls, Denied, Happened, NotHappened, ToolError
from affidavit.contracts.plans.authority import Grant
from affidavit.contracts.plans.manifest import Dataset, Policy
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.refusals import Problem, Refusal
from affidavit.contracts.results import (
    Answer,
    AuditReport,
    CallTrace,
    Coverage,
    Difference,
    Failure,
    Finding,
    ReplayReport,
    Request,
    Run,
    RunEvent,
    Spent,
    StepTrace,
    Trace,
)
from affidavit.contracts.vocabulary import (
    CallStatus,
    Category,
    Effect,
    Gate,
    Mode,
    Owner,
    RequestKind,
    Result,
    State,
    Status,
    StepKind,
    StepStatus,
    Verdict,
)
from affidavit.declaring.datasets import dataset_hash
from affidavit.declaring.flow import Flow
from affidavit.declaring.loading import load_flow
from affidavit.declaring.tools import tool
from affidavit.running.opening import open_runtime, plan, run, store_exists
from affidavit.running.runtime import Runtime

__all__ = [
    "Answer",
    "AuditReport",
    "Budget",
    "Call",
    "CallStatus",
    "CallTrace",
    "Calls",
    "Category",
    "Context",
    "Cost",
    "Coverage",
    "Dataset",
    "Denied",
    "Difference",
    "Effect",
    "Failure",
    "Finding",
    "Flow",
    "Gate",
    "Grant",
    "Happened",
    "Mode",
    "NotHappened",
    "Owner",
    "Plan",
    "Policy",
    "Problem",
    "Refusal",
    "ReplayReport",
    "Request",
    "RequestKind",
    "Result",
    "Retry",
    "Run",
    "RunEvent",
    "Runtime",
    "Spent",
    "State",
    "Status",
    "StepKind",
    "StepStatus",
    "StepTrace",
    "ToolError",
    "Trace",
    "Verdict",
    "current",
    "dataset_hash",
    "load_flow",
    "open_runtime",
    "plan",
    "run",
    "store_exists",
    "tool",
]
