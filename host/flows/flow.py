"""`af.Flow`: steps, checks and guards, declared one by one and resolved together."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from affidavit.contracts.budgets import Budget, Retry, as_retry, checked_seconds
from affidavit.contracts.names import as_printed, checked_name, composed
from affidavit.contracts.plans.admission import input_problems, tenant_problems
from affidavit.contracts.plans.determinism import Determinism, as_determinism
from affidavit.contracts.plans.envelope import Envelope, as_envelope
from affidavit.contracts.plans.manifest import (
    CheckSpec,
    Dataset,
    GuardSpec,
    Manifest,
    Policy,
    Remote,
    as_remote,
    chosen,
    strings,
)
from affidavit.contracts.plans.program import GrantedTool, Program
from affidavit.contracts.refusals import Problem, Refusal
from affidavit.contracts.vocabulary import Effect, State, StepKind, Visibility
from affidavit.flows.datasets import dataset_problems
from affidavit.flows.functions import Declared, is_function_kind, name_of
from affidavit.flows.origins import OwnCode, declaring_modules, found_origin
from affidavit.flows.resolution import Resolution, Step, resolve
from affidavit.flows.tools import granted, one_or_several, refresh_annotations, tools_in

F = TypeVar("F", bound=Callable[..., Any])


class Flow:
    """A graph of steps. A step's parameters name the steps or the inputs that it takes.

    `version` stands in for the functions' source in the plan's identity. `python` is a version
    specifier and `packages` are requirements. A flow with no `tenant` runs under any.
    `visibility` narrows who may read an input, by its name.
    """

    def __init__(
        self,
        name: str,
        *,
        version: str | None = None,
        budget: Budget | None = None,
        policy: Policy | None = None,
        envelope: Envelope | str | None = None,
        datasets: Iterable[Dataset] = (),
        determinism: Determinism | str | None = None,
        tenant: str | None = None,
        state: State | str = "validated",
        python: str | None = None,
        packages: Iterable[str] = (),
        visibility: Mapping[str, Visibility | str] | None = None,
    ) -> None:
        levels = _option("visibility", visibility, Mapping | None, "a dict by input name") or {}
        hidden = {name: Visibility(level) for name, level in composed(dict(levels)).items()}
        self._header = Manifest(
            name=checked_name("a flow's name", as_printed(name), forbidden="/"),
            version=None
            if version is None
            else checked_name("a flow's version", as_printed(version)),
            state=chosen("a flow's state", state, State),
            tenant=None if tenant is None else checked_name("a tenant", as_printed(tenant)),
            python=_option("python", python, str | None, "a specifier such as '>=3.11'"),
            packages=strings("packages", packages),
            flow_inputs=tuple(n for n in hidden if hidden[n] is Visibility.FLOW),
            secret_inputs=tuple(n for n in hidden if hidden[n] is Visibility.SECRET),
            determinism=as_determinism(determinism),
            envelope=None if envelope is None else as_envelope(envelope),
            datasets=tuple(map(_dataset, one_or_several(datasets))),
            budget=_option("budget", budget, Budget | None, "an af.Budget"),
            policy=_option("policy", policy, Policy | None, "an af.Policy") or Policy(),
        )
        self._steps: list[Step] = []
        self._checks: list[tuple[CheckSpec, Declared, tuple[GrantedTool, ...]]] = []
        self._guards: list[tuple[GuardSpec, Declared]] = []
        self._functions: dict[int, Declared] = {}
        self._tools: dict[int, object] = {}
        self._modules = declaring_modules(sys._getframe(1))
        self.own_code = OwnCode(str(sys._getframe(1).f_globals.get("__name__")))
        self._origin: str | None = None
        self._folder = Path()
        self._resolution: Resolution | None = None

    def __repr__(self) -> str:
        return f"<Flow {self.name!r}, {len(self._steps)} steps>"

    @property
    def name(self) -> str:
        return self._header.name

    @property
    def version(self) -> str | None:
        return self._header.version

    @property
    def tenant(self) -> str | None:
        return self._header.tenant

    @property
    def state(self) -> State:
        return self._header.state

    @property
    def budget(self) -> Budget | None:
        return self._header.budget

    @property
    def policy(self) -> Policy:
        return self._header.policy

    @property
    def step_count(self) -> int:
        return len(self._steps)

    @property
    def datasets(self) -> tuple[Dataset, ...]:
        return self._header.datasets

    @overload
    def step(
        self,
        function: F,
        /,
        *,
        id: str | None = None,
        needs: Iterable[str] = (),
        tools: Iterable[object] = (),
        kind: StepKind | str = "step",
        budget: Budget | None = None,
        retry: Retry | int | None = None,
        timeout: float | None = None,
        role: str | None = None,
        visibility: Visibility | str = "operator",
        remote: Remote | bool = False,
    ) -> F: ...
    @overload
    def step(
        self,
        /,
        *,
        id: str | None = None,
        needs: Iterable[str] = (),
        tools: Iterable[object] = (),
        kind: StepKind | str = "step",
        budget: Budget | None = None,
        retry: Retry | int | None = None,
        timeout: float | None = None,
        role: str | None = None,
        visibility: Visibility | str = "operator",
        remote: Remote | bool = False,
    ) -> Callable[[F], F]: ...
    def step(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        id: str | None = None,
        needs: Iterable[str] = (),
        tools: Iterable[object] = (),
        kind: StepKind | str = "step",
        budget: Budget | None = None,
        retry: Retry | int | None = None,
        timeout: float | None = None,
        role: str | None = None,
        visibility: Visibility | str = "operator",
        remote: Remote | bool = False,
    ) -> Any:
        """Add a step, and return its function unchanged.

        `needs` lists steps that must finish first although no parameter names them. A function
        with `**kwargs` gets their outputs there. `timeout` is in seconds, for one attempt.
        `remote` runs it on a worker of the runtime's executor.
        """
        needed = tuple(sorted(set(map(composed, strings("The ids in needs", needs)))))
        listed = _listed(tools)
        grants = self._grants(listed)

        def declare(call: F) -> F:
            declared = self._declared("step", call)
            step = Step(
                # Or a parameter that looks the same as this id would be taken for an input.
                id=composed(_name("step", "id", id, call)),
                declared=declared,
                kind=chosen("a step's kind", kind, StepKind),
                needs=needed,
                tools=grants,
                budget=_option("budget", budget, Budget | None, "an af.Budget"),
                retry=as_retry(retry),
                role=None if role is None else checked_name("a role", as_printed(role)),
                visibility=Visibility(visibility),
                remote=as_remote(remote),
                timeout_seconds=None if timeout is None else checked_seconds("timeout", timeout),
            )
            self._steps.append(step)
            self.own_code.note_listed(call, listed)
            self._resolution = None
            return call

        return declare if function is None else declare(function)

    @overload
    def check(
        self,
        function: F,
        /,
        *,
        name: str | None = None,
        blocking: bool = True,
        deterministic: bool = True,
        tools: Iterable[object] = (),
        budget: Budget | None = None,
    ) -> F: ...
    @overload
    def check(
        self,
        /,
        *,
        name: str | None = None,
        blocking: bool = True,
        deterministic: bool = True,
        tools: Iterable[object] = (),
        budget: Budget | None = None,
    ) -> Callable[[F], F]: ...
    def check(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        blocking: bool = True,
        deterministic: bool = True,
        tools: Iterable[object] = (),
        budget: Budget | None = None,
    ) -> Any:
        """Add a check on the steps and inputs that its parameters name.

        A parameter annotated `af.Calls` gets that step's calls in place of its output. With
        `tools` it is a judge, whose calls are recorded and budgeted. One that can call a model is
        never deterministic.
        """
        listed = _listed(tools)
        grants = self._grants(listed)
        effects = {granted.tool.spec.effect for granted in grants}
        if Effect.WRITE in effects:
            raise Refusal("tool.invalid", "A check can't have a write tool. Write in a step.")

        def declare(call: F) -> F:
            declared = self._declared("check", call)
            spec = CheckSpec(
                name=_name("check", "name", name, call),
                blocking=_option("blocking", blocking, bool, "True or False"),
                deterministic=_option("deterministic", deterministic, bool, "True or False")
                and Effect.MODEL not in effects,
                tools=tuple(granted.tool.spec for granted in grants),
                budget=_option("budget", budget, Budget | None, "an af.Budget"),
                source=declared.source,
            )
            self._checks.append((spec, declared, grants))
            self.own_code.note_listed(call, listed)
            self._resolution = None
            return call

        return declare if function is None else declare(function)

    @overload
    def guard(self, function: F, /, *, tools: Iterable[object], name: str | None = None) -> F: ...
    @overload
    def guard(self, /, *, tools: Iterable[object], name: str | None = None) -> Callable[[F], F]: ...
    def guard(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        tools: Iterable[object] = (),
        name: str | None = None,
    ) -> Any:
        """Add a rule `(call, calls)` that must pass before each call to one of `tools` is sent."""
        planned = [t for t in tools_in(tools) if isinstance(t, str) or _tool(t).tool.in_plan]
        names = {t if isinstance(t, str) else _tool(t).tool.spec.name for t in planned}
        if not names:
            raise Refusal("flow.invalid", "A guard needs tools to guard. Give it tools=[...].")

        def declare(call: F) -> F:
            declared = self._declared("guard", call)
            own = _name("guard", "name", name, call)
            if not declared.accepts(2):
                raise Refusal(
                    "flow.invalid",
                    f"Guard {own!r} must take two arguments: the call, and the earlier calls.",
                )
            spec = GuardSpec(name=own, tools=tuple(sorted(names)), source=declared.source)
            self._guards.append((spec, declared))
            self._resolution = None
            return call

        return declare if function is None else declare(function)

    def program(self) -> Program:
        """The plan with its functions, or one refusal that lists every problem.

        Only a fault of structure prevents it, so that the runs of a deprecated flow can still be
        read and replayed. Ask `problems` before starting a run.
        """
        resolution = self._resolution or self._resolve()
        if resolution.program is None:
            raise Refusal.of(resolution.problems)
        return resolution.program

    def problems(
        self, tenant: str, inputs: Mapping[str, object] | None, *, untyped: Collection[str] = ()
    ) -> list[Problem]:
        """All that the resolution gate has against this run, short of reading the datasets."""
        resolution = self._resolution or self._resolve()
        return [
            *resolution.problems,
            *tenant_problems(resolution.manifest, tenant),
            *(() if inputs is None else input_problems(resolution.wiring, inputs, untyped)),
        ]

    def dataset_problems(self) -> list[Problem]:
        """Hash each dataset and compare it with its declaration. This blocks on the disk."""
        return dataset_problems(self.datasets, self._folder)

    def loaded_from(self, origin: str, folder: Path | None = None) -> None:
        """Note where the flow can be loaded again, and the folder that its datasets lie under."""
        self._origin = origin
        self._folder = folder or self._folder
        self._resolution = None

    def _resolve(self) -> Resolution:
        for given in self._tools.values():
            refresh_annotations(given)
        origin = self._origin or found_origin(self, self._modules)
        self._resolution = resolve(
            self._header, self._steps, self._checks, self._guards, origin, self._folder
        )
        return self._resolution

    def _declared(self, what: str, call: Callable[..., Any]) -> Declared:
        if id(call) not in self._functions:
            _check_function(what, call)
            self._functions[id(call)] = Declared(call)
            (self.own_code.steps if what == "step" else self.own_code.others).append(call)
        return self._functions[id(call)]

    def _grants(self, tools: object) -> tuple[GrantedTool, ...]:
        grants = {}
        for given in tools_in(tools):
            grant = _tool(given)
            if id(grant.tool) not in self._tools:
                self.own_code.others.append(grant.tool.function.call)
            self._tools[id(grant.tool)] = given
            grants[grant.tool, *map(id, grant.receiver)] = grant
        return tuple(sorted(grants.values(), key=lambda grant: grant.tool.spec.name))


def _option(key: str, value: Any, kind: Any, wanted: str) -> Any:
    if not isinstance(value, kind):
        raise Refusal("option.invalid", f"{key}={value!r:.80} is not valid. Give {wanted}.")
    return value


def _dataset(given: Any) -> Dataset:
    dataset: Dataset = _option("datasets", given, Dataset, "a list of af.Dataset")
    checked_name("a dataset's id", dataset.id)
    checked_name("a dataset's version", dataset.version)
    if "\0" in dataset.location:
        raise Refusal("option.invalid", f"{dataset.location!r:.80} is no path. Remove its NUL.")
    if dataset.tenant is not None:
        checked_name("a tenant", dataset.tenant)
    return dataset


def _listed(tools: object) -> tuple[object, ...]:
    """Read once, since it may be a generator. An integration may be given without a list."""
    return (tools,) if hasattr(tools, "__affidavit_tools__") else one_or_several(tools)


def _tool(given: Any) -> GrantedTool:
    if (grant := granted(given)) is None:
        raise Refusal(
            "tool.invalid",
            f"{getattr(given, '__name__', given)!r:.80} is not a tool. List the function itself, "
            "decorated with @af.tool(effect=...).",
        )
    return grant


def _name(what: str, key: str, given: str | None, call: Callable[..., Any]) -> str:
    if given is None and (given := name_of(call)) is None:
        raise Refusal("name.invalid", f"A lambda has no name. Give this {what} one with {key}=.")
    return checked_name(f"a {what}'s {key}", as_printed(given), forbidden="/")


def _check_function(what: str, call: object) -> None:
    if not callable(call):
        raise Refusal(
            "flow.invalid",
            f"A {what} is a function, and {call!r:.80} isn't one. Give options by keyword.",
        )
    if is_function_kind(call, inspect.isgeneratorfunction) or is_function_kind(
        call, inspect.isasyncgenfunction
    ):
        raise Refusal(
            "flow.invalid",
            f"The {what} {name_of(call)!r} is a generator. Make it return its result.",
        )
