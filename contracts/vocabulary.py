"""The enumerations that code, CLI, SQL and docs share."""

from enum import StrEnum


class Effect(StrEnum):
    """What a call does to the world."""

    READ = "read"
    MODEL = "model"
    WRITE = "write"
    WAIT = "wait"
    """The runtime's own sleeps, `ctx.ask` and `ctx.receive`. No tool can declare it."""


class Mode(StrEnum):
    PLAN = "plan"
    DRY_RUN = "dry-run"
    LIVE = "live"
    OBSERVE = "observe"
    UNSAFE = "unsafe"
    REPLAY = "replay"
    JUDGMENT = "judgment"
    EXPERIMENT = "experiment"
    """These three are the modes of the records that `replay`, `rejudge` and `experiment` leave."""

    @property
    def reruns(self) -> bool:
        """Whether it runs a flow's code in its parent's name, and sends no write."""
        return self is Mode.REPLAY or self is Mode.EXPERIMENT


LINKED_MODES = (Mode.REPLAY, Mode.JUDGMENT, Mode.EXPERIMENT)
"""Their records are about other runs, and so are left out of listings."""


class Guarantee(StrEnum):
    """What an unsafe run can drop. Its record, and never repeating a write, are not among them."""

    APPROVALS = "approvals"
    BUDGETS = "budgets"
    CHECKS = "checks"
    GUARDS = "guards"


class Status(StrEnum):
    RUNNING = "running"
    WAITING = "waiting"
    INTERRUPTED = "interrupted"
    ACCEPTED = "accepted"
    REJECTED = "rejected"
    NON_CERTIFIABLE = "non_certifiable"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def sealed(self) -> bool:
        return self not in (Status.RUNNING, Status.WAITING, Status.INTERRUPTED)


class StepKind(StrEnum):
    STEP = "step"
    RETRIEVAL = "retrieval"
    REASONING = "reasoning"
    AGENT = "agent"


class StepStatus(StrEnum):
    RUNNING = "running"
    SUSPENDED = "suspended"
    """Unwound without an outcome: it waits, was stopped, or was cut by a crash."""
    RETRYING = "retrying"
    FINISHED = "finished"
    FAILED = "failed"


class CallStatus(StrEnum):
    REQUESTED = "requested"
    """Not sent: it was put to a person."""
    SENT = "sent"
    RETURNED = "returned"
    FAILED = "failed"
    UNKNOWN = "unknown"
    VOID = "void"
    """Its outcome was unknown, and has been found not to have happened."""
    DENIED = "denied"


class Cut(StrEnum):
    """Why a call has no known outcome."""

    CRASH = "crash"
    ERROR = "error"
    TIMEOUT = "timeout"
    STOPPED = "stopped"
    """The runtime unwound its step."""
    ABANDONED = "abandoned"
    """The step's own code stopped waiting for it."""
    UNREPORTED = "unreported"
    """It was observed, and its result was not."""
    RESTORED = "restored"
    """The run may have made it after the backup that this store was opened from."""


class TurnKind(StrEnum):
    """What a step or tool did about one of its calls."""

    ASK = "ask"
    ANSWER = "answer"
    """It got the outcome."""
    LEAVE = "leave"
    """It stopped waiting, say by its own timeout. To ask again is to ask for the same call."""
    DROP = "drop"
    """It left a stream that had given it chunks."""
    SKIP = "skip"
    """It went on without a call that an earlier pass made."""


class RequestKind(StrEnum):
    APPROVAL = "approval"
    QUESTION = "question"
    UNKNOWN_OUTCOME = "unknown_outcome"
    BUDGET = "budget"
    ESCALATION = "escalation"
    REPEAT = "repeat"
    """A write was asked for while the same one was under way, and that one has happened."""
    UNDO = "undo"
    """An undo failed, was denied, or would take back a write that another run has reused."""
    SIGNAL = "signal"
    TIMER = "timer"
    QUOTA = "quota"
    ONCE = "once"
    """The first write with the same `once_per` key is in flight, or its outcome is unknown."""

    @property
    def needs_a_person(self) -> bool:
        return self not in (RequestKind.SIGNAL, RequestKind.TIMER) and not self.waits_for_store

    @property
    def waits_for_store(self) -> bool:
        """Whether it waits for something that other runs can change."""
        return self in (RequestKind.ONCE, RequestKind.QUOTA)

    @property
    def is_a_wait(self) -> bool:
        """Whether its call stays open in its pass, where it can be raced against others."""
        by_a_person = self in (RequestKind.APPROVAL, RequestKind.QUESTION)
        return by_a_person or self in (RequestKind.SIGNAL, RequestKind.TIMER)


class KeyState(StrEnum):
    """What has become of the write that took a `once_per` key."""

    FREE = "free"
    ASKED = "asked"
    """It awaits approval."""
    HELD = "held"
    """It, or its undo, is in flight or about to be."""
    UNKNOWN = "unknown"
    HAPPENED = "happened"


class Withdrawal(StrEnum):
    """Why a request ended without an answer."""

    EXPIRED = "expired"
    MET = "met"
    """Its signal was received, or its time came."""
    GIVEN_UP = "given_up"
    """Its step stopped waiting for it."""
    OVERTAKEN = "overtaken"
    """Its call got an outcome in another way."""
    ENDED = "ended"
    """Its step or flow has ended, or was stopped."""


class Period(StrEnum):
    """How often a quota starts again from zero, in UTC."""

    MINUTE = "minute"
    HOUR = "hour"
    DAY = "day"
    MONTH = "month"


class Lack(StrEnum):
    """Why a quota has no room for a call, the gravest first. The first three fail its run."""

    UNRESERVED = "unreserved"
    """The call is paid for, and doesn't say how much it may cost."""
    TOO_LARGE = "too_large"
    """It reserves more than a whole limit."""
    SPENT = "spent"
    PARKED = "parked"
    """As `SPENT`, in a quota whose runs wait."""
    RESERVED = "reserved"
    """It would fit if calls in flight settled for less."""


class Result(StrEnum):
    """What a check found."""

    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    ESCALATED = "escalated"
    """The check leaves it to a person."""


class Verdict(StrEnum):
    ACCEPTABLE = "acceptable"
    ACCEPTABLE_WITH_WARNINGS = "acceptable_with_warnings"
    UNACCEPTABLE = "unacceptable"
    NON_CERTIFIABLE = "non_certifiable"


class State(StrEnum):
    """Where a flow or a dataset is in its life."""

    DRAFT = "draft"
    VALIDATED = "validated"
    FROZEN = "frozen"
    DEPRECATED = "deprecated"


class Visibility(StrEnum):
    """Who may read a value, from the widest to the narrowest."""

    OPERATOR = "operator"
    FLOW = "flow"
    """The steps and checks of its own run, and no reader."""
    SECRET = "secret"
    """Only the steps and checks that name it, and a context only if `inputs=` names it."""

    @classmethod
    def _missing_(cls, value: object) -> "Visibility":
        return cls.SECRET

    @classmethod
    def narrowest(cls, *given: str) -> "Visibility":
        narrowest = "operator"
        for level in given:
            if level == "flow":
                narrowest = level
            elif level != "operator":
                return cls.SECRET
        return _VISIBILITIES[narrowest]


_VISIBILITIES = {level.value: level for level in Visibility}


class Scope(StrEnum):
    """Where in its run an artifact stands."""

    INPUT = "input"
    OUTPUT = "output"
    WORKING = "working"
    CONTEXT = "context"
    SESSION = "session"


class Gate(StrEnum):
    RESOLUTION = "resolution"
    AUTHORITY = "authority"
    FINALIZATION = "finalization"
    ARBITRATION = "arbitration"
    PERSISTENCE = "persistence"
    REPLAY = "replay"


class Category(StrEnum):
    STRUCTURAL = "structural"
    SEMANTIC = "semantic"
    ENVIRONMENTAL = "environmental"
    AUTHORITY = "authority"


class Owner(StrEnum):
    """The layer whose record was the first false one."""

    INGEST = "ingest"
    INDEX = "index"
    REASON = "reason"
    AGENT = "agent"
    RUNTIME = "runtime"
