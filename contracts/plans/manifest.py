"""A flow's declaration as plain data. Python and manifest files both produce one."""

import sys
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar

from attrs import asdict, field, frozen

from affidavit.contracts.budgets import Budget, Cost, Retry
from affidavit.contracts.names import JUDGE_SEGMENT
from affidavit.contracts.plans.determinism import Determinism
from affidavit.contracts.plans.envelope import Envelope
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.vocabulary import Effect, State, StepKind, Visibility

TOOL_EFFECTS = (Effect.READ, Effect.MODEL, Effect.WRITE)

Choice = TypeVar("Choice", bound=str)


def chosen(
    what: str, value: object, choices: Iterable[Choice], code: str = "option.invalid"
) -> Choice:
    """The member of `choices` that equals `value`."""
    by_text = {str(choice): choice for choice in choices}
    if isinstance(value, str) and value in by_text:
        return by_text[value]
    raise Refusal(
        code,
        f"{value!r:.80} can't be {what}. Use one of {', '.join(map(repr, by_text))}."
        + suggestion(str(value).lower(), by_text),
    )


def strings(what: str, given: object) -> tuple[str, ...]:
    """A lone string or an iterable of strings, sorted and without repeats."""
    items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for item in items:
        if not isinstance(item, str):
            raise Refusal("option.invalid", f"{what} must be strings, and {item!r:.80} isn't one.")
    return tuple(sorted(set(map(str, items))))


def _amount(value: float) -> float:
    if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
        raise Refusal("option.invalid", f"{value!r:.80} is no amount. Give zero or more.")
    return float(value)


def _amounts(given: Mapping[str, float]) -> Mapping[str, float]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise Refusal("option.invalid", f"resources={given!r:.80} is not valid. Give a dict.")
    return MappingProxyType({name: _amount(given[name]) for name in sorted(given)})


@frozen(kw_only=True)
class Remote:
    """What a worker must have. It is no part of the fingerprint, so a run can resume elsewhere."""

    cpus: float = field(default=1.0, converter=_amount)
    gpus: float = field(default=0.0, converter=_amount)
    memory_bytes: float = field(default=0.0, converter=_amount)
    resources: Mapping[str, float] = field(
        factory=dict, converter=_amounts, hash=False, repr=lambda amounts: repr(dict(amounts))
    )
    """Amounts of the cluster's own named resources."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A read-only mapping can't be pickled or copied."""
        options: dict[str, Any] = asdict(self) | {"resources": dict(self.resources)}
        return partial(Remote, **options), ()

    @property
    def only_cpus(self) -> bool:
        """CPUs are all that a waiting worker can lend to the work that it waits for."""
        return not (self.gpus or self.memory_bytes or any(self.resources.values()))


def as_remote(given: object) -> Remote | None:
    if isinstance(given, bool):
        return Remote() if given else None
    if not isinstance(given, Remote | None):
        raise Refusal(
            "option.invalid", f"remote={given!r:.80} is not valid. Give True or an af.Remote."
        )
    return given


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return strings("The names in a policy", names)


def _effects(effects: Iterable[str]) -> tuple[Effect, ...]:
    return tuple(chosen("an effect", name, TOOL_EFFECTS) for name in strings("Effects", effects))


def _state(state: str) -> State:
    return chosen("a state", state, State)


def _hash(text: str) -> str:
    return str(text).strip().lower().removeprefix("sha256:")


@frozen
class Dataset:
    """Data that a flow depends on, pinned by the SHA-256 of the file or folder at `location`."""

    id: str
    version: str = field(kw_only=True)
    hash: str = field(kw_only=True, converter=_hash)
    location: str = field(kw_only=True, converter=str)
    tenant: str | None = field(kw_only=True, default=None)
    state: State = field(kw_only=True, default=State.VALIDATED, converter=_state)


class Arbitration(StrEnum):
    UNANIMOUS = "unanimous"
    """Every blocking or required check must pass. The others only warn."""
    QUORUM = "quorum"
    """That, and enough of all the checks must pass."""
    FIRST_FAILURE = "first_failure"
    """Any check that fails stops the run."""


class OnFailure(StrEnum):
    REJECT = "reject"
    ESCALATE = "escalate"
    """A person decides on a missed quorum, or on the failure of a non-deterministic check."""


def _arbitration(name: str) -> Arbitration:
    return chosen("a rule of arbitration", name, Arbitration)


def _on_failure(name: str) -> OnFailure:
    return chosen("on_failure", name, OnFailure)


def _share(value: float) -> float:
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise Refusal("option.invalid", f"coverage={value!r} is not valid. Give 0 to 1.")
    return float(value)


@frozen(kw_only=True)
class Policy:
    """What a run must satisfy to start and to be accepted."""

    effects: tuple[Effect, ...] = field(
        default=(Effect.MODEL, Effect.READ, Effect.WRITE), converter=_effects
    )
    """The effects that the flow's tools may have."""
    required_checks: tuple[str, ...] = field(default=(), converter=_names)
    """Checks that must exist and pass, blocking or not."""
    checked_steps: tuple[str, ...] = field(default=(), converter=_names)
    """Steps that a check of the flow's own must name."""
    coverage: float = field(default=0.0, converter=_share)
    """The share of all steps that a check of the flow's own must name."""
    advisory_checks: tuple[str, ...] = field(default=(), converter=_names)
    """Checks whose failure is only a warning, even if they were declared as blocking."""
    arbitration: Arbitration = field(default=Arbitration.UNANIMOUS, converter=_arbitration)
    quorum: int | None = field(default=None)
    """How many of the flow's checks must pass. By default, more than half."""
    on_failure: OnFailure = field(default=OnFailure.REJECT, converter=_on_failure)

    @quorum.validator
    def _goes_with_its_rule(self, _: object, value: object) -> None:
        counted = self.arbitration is Arbitration.QUORUM and type(value) is int and value > 0
        if value is not None and not counted:
            wanted = "one or more, with arbitration='quorum'"
            raise Refusal("option.invalid", f"quorum={value!r} is not valid. Give {wanted}.")

    def lacks_coverage(self, steps: Collection[str], checked: Collection[str]) -> str | None:
        if unchecked := [name for name in self.checked_steps if name not in checked]:
            return f"The policy requires a check on step {unchecked[0]!r}, and there is none"
        covered = sum(name in checked for name in steps)
        if steps and covered / len(steps) < self.coverage:
            wanted = f"the policy requires {self.coverage:.0%}"
            return f"Checks name {covered} of {len(steps)} steps, and {wanted}"
        return None


@frozen(kw_only=True)
class ToolSpec:
    name: str
    effect: Effect
    idempotent: bool = False
    approval: bool = False
    """Whether any call can need approval. A rule that decides it is among `rules`."""
    approval_timeout_seconds: float | None = None
    reserve: Cost | None = None
    cost: Cost | None = None
    """The cost of every call, where it is a constant."""
    raises: tuple[str, ...] = ()
    unrecorded: tuple[str, ...] = ()
    timeout_seconds: float | None = None
    retry: Retry | None = None
    remote: Remote | None = None
    rules: tuple[str, ...] = ()
    """The options that were given as functions, such as `approval` and `once_per`."""
    source: str = ""
    """A digest of the tool's own source and that of its rules."""
    undo: "ToolSpec | None" = None

    @property
    def is_paid(self) -> bool:
        """Whether it needs a reserve under a budget of tokens or money."""
        return self.effect is Effect.MODEL or "cost" in self.rules


@frozen
class Port:
    """A named value that a function takes, with its type as text."""

    name: str
    type: str = "Any"
    required: bool = True


@frozen(kw_only=True)
class StepSpec:
    id: str
    kind: StepKind = StepKind.STEP
    takes: tuple[Port, ...] = ()
    returns: str = "Any"
    needs: tuple[str, ...] = ()
    """Steps that must finish first, besides those that `takes` names."""
    tools: tuple[ToolSpec, ...] = ()
    budget: Budget | None = None
    retry: Retry | None = None
    timeout_seconds: float | None = None
    role: str | None = None
    """Its artifacts' producer role, if that isn't its kind."""
    visibility: Visibility = Visibility.OPERATOR
    remote: Remote | None = None
    source: str = ""


@frozen(kw_only=True)
class CheckSpec:
    name: str
    takes: tuple[Port, ...] = ()
    blocking: bool = True
    deterministic: bool = True
    tools: tuple[ToolSpec, ...] = ()
    budget: Budget | None = None
    source: str = ""

    @property
    def as_step(self) -> StepSpec:
        """A check with tools, a judge, runs as a step does: recorded, and within budgets."""
        return StepSpec(
            id=JUDGE_SEGMENT + self.name, takes=self.takes, tools=self.tools, budget=self.budget
        )


@frozen(kw_only=True)
class GuardSpec:
    name: str
    tools: tuple[str, ...]
    source: str = ""


@frozen(kw_only=True)
class Manifest:
    name: str
    version: str | None = None
    state: State = State.VALIDATED
    tenant: str | None = None
    python: str | None = None
    """A version specifier, such as `>=3.11`."""
    packages: tuple[str, ...] = ()
    """Requirements, such as `httpx>=0.27`."""
    datasets: tuple[Dataset, ...] = ()
    flow_inputs: tuple[str, ...] = ()
    secret_inputs: tuple[str, ...] = ()
    """The inputs whose visibility is `flow`, and those whose visibility is `secret`."""
    steps: tuple[StepSpec, ...] = ()
    checks: tuple[CheckSpec, ...] = ()
    guards: tuple[GuardSpec, ...] = ()
    budget: Budget | None = None
    policy: Policy = field(factory=Policy)
    determinism: Determinism | None = None
    envelope: Envelope | None = None

    @property
    def tool_users(self) -> tuple[StepSpec, ...]:
        """The steps, and the judges among the checks."""
        return (*self.steps, *(check.as_step for check in self.checks if check.tools))
