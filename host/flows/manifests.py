"""Building a flow or a policy from TOML or JSON, by the calls that Python code would make."""

import builtins
import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Any

from attrs import define, fields_dict

from affidavit.contracts.budgets import Budget, Cost, Retry, as_retry
from affidavit.contracts.limits import Limits
from affidavit.contracts.names import composed
from affidavit.contracts.plans.determinism import Determinism
from affidavit.contracts.plans.envelope import Envelope
from affidavit.contracts.plans.manifest import Dataset, Policy, Remote, as_remote
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.refusals import Problem, Refusal, suggestion
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import dumps
from affidavit.flows.bypass import direct_uses
from affidavit.flows.documents import read_table
from affidavit.flows.flow import Flow
from affidavit.flows.modules import absolute, import_file, import_named, missing_file
from affidavit.flows.tools import granted, tool

_LISTS = ("datasets", "tools", "steps", "checks", "guards")
_FLOW = {
    "name": str,
    "version": str,
    "state": str,
    "tenant": str,
    "python": str,
    "packages": list[str],
    "budget": Budget,
    "policy": Policy,
    "envelope": (Envelope, str),
    "determinism": (Determinism, str),
    "visibility": dict[str, str],
    **dict.fromkeys(_LISTS),
}
_DATASET = dict.fromkeys(("id", "version", "hash", "location", "tenant", "state"), str)
_TOOL = {
    "name": str,
    "function": str,
    "effect": str,
    "idempotent": bool,
    "approval": bool | str,
    "approval_timeout": float,
    "reserve": (Cost, str),
    "cost": (Cost, str),
    "raises": list[str],
    "reconcile": str,
    "undo": str,
    "identity": str,
    "once_per": str,
    "unrecorded": list[str],
    "timeout": float,
    "retry": (Retry, int),
    "remote": (Remote, bool),
}
_RULES = ("approval", "reserve", "cost", "reconcile", "identity", "once_per")
_STEP = {
    "id": str,
    "function": str,
    "needs": list[str],
    "tools": list[str],
    "kind": str,
    "budget": Budget,
    "retry": (Retry, int),
    "timeout": float,
    "role": str,
    "visibility": str,
    "remote": (Remote, bool),
}
_CHECK = {
    "name": str,
    "function": str,
    "blocking": bool,
    "deterministic": bool,
    "tools": list[str],
    "budget": Budget,
}
_GUARD = {"name": str, "function": str, "tools": list[str]}
_PATHS = ("location", "function", "raises", *_RULES)


@define
class _Section:
    """A table or key of a manifest. Faults are collected, so that one refusal lists them all."""

    label: str
    problems: list[Problem]

    def inner(self, label: str) -> "_Section":
        return _Section(f"{self.label}, {label}", self.problems)

    def fault(self, message: str, code: str = "manifest.invalid") -> None:
        self.problems.append(Problem(code, f"{self.label}: {message}"))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            for problem in refusal.problems:
                if problem.code == "value.malformed":
                    # The converter's paths start at the value that this section names.
                    message = self.label + problem.message.removeprefix("$")
                    self.problems.append(Problem("manifest.invalid", message))
                else:
                    self.fault(problem.message, problem.code)

    def table(
        self, data: Mapping[str, Any], keys: Mapping[str, Any], required: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """The values of `data` that are of the types in `keys`. A null counts as left out.

        Where a key has a pair of types, the first is for a table and the second for the rest.
        """
        values = {}
        for key, value in data.items():
            if key not in keys:
                advice = suggestion(key, keys) or f" The keys here are: {', '.join(keys)}."
                self.fault(f"{key!r:.80} is not a known key.{advice}")
            elif value is not None:
                wanted = keys[key]
                if isinstance(wanted, tuple):
                    wanted = wanted[not isinstance(value, dict)]
                with self.inner(key).collecting():
                    typed = structure(plain := _numbers(key, value), wanted)
                    dumps(plain)  # Or the plan would be refused later, with no place.
                    values[key] = typed
        for key in required:
            if data.get(key) is None:
                self.fault(f"{key!r} is missing. Add it.")
        return values

    def entries(
        self, data: Mapping[str, Any], key: str
    ) -> Iterator[tuple["_Section", dict[str, Any]]]:
        """The tables of one of the manifest's lists."""
        listed = data.get(key)
        if listed is not None and not isinstance(listed, list):
            self.fault(f"{key} must be a list of tables. In TOML, start each with [[{key}]].")
            return
        for index, entry in enumerate(listed or ()):
            if not isinstance(entry, dict):
                self.inner(f"{key}[{index}]").fault(f"expected a table, not {entry!r:.80}.")
                continue
            name = entry.get("id") or entry.get("name")
            yield self.inner(f"{key}[{index}]" + (f" ({name!r:.80})" if name else "")), entry


def _numbers(key: str, value: Any) -> Any:
    """Money keeps the digits that were written. Any other fraction is a float."""
    if isinstance(value, dict):
        return {inner: _numbers(inner, item) for inner, item in value.items()}
    if isinstance(value, list):
        return [_numbers("", item) for item in value]
    if key == "usd" and type(value) in (Decimal, int):
        return str(value)
    return float(value) if isinstance(value, Decimal) else value


def load_manifest(path: Path, limits: Limits) -> Flow:
    """`path` is absolute. If the manifest has faults, those of the flow are listed with them."""
    if not os.path.exists(path):
        raise missing_file(path)
    example = '{"name": ..., "steps": [...]}'
    written = read_table(
        path, limits, "manifest.invalid", example=example, called=path.name, fraction=Decimal
    )
    top, data = _Section(path.name, []), composed(written, but=_PATHS)
    flow = _flow(top, data, path.parent)
    builder = _Builder(flow, path.parent)
    for key, add in (
        ("tools", builder.add_tool),
        ("steps", builder.add_step),
        ("checks", builder.add_check),
        ("guards", builder.add_guard),
    ):
        # An undo is declared before the tools that name it, wherever it is written.
        for section, entry in sorted(top.entries(data, key), key=lambda each: "undo" in each[1]):
            with section.collecting():
                add(section, entry)
    flow.loaded_from(str(path), path.parent)
    if top.problems:
        with top.collecting():
            flow.program()
        raise Refusal.of(top.problems)
    return flow


def read_policy(file: str, limits: Limits) -> Policy:
    """No module that a manifest names is imported."""
    data = composed(read_table(file, limits, "manifest.invalid", example='{"coverage": 0.8}'))
    section = _Section(file, [])
    if not data:  # More likely a failed save than a wish for the most lenient policy.
        section.fault("it is empty. Give a policy's keys, such as coverage or required_checks.")
    for key in data:
        if "policy" in data and key in fields_dict(Policy):
            section.fault(
                f"{key!r} is beside the policy, where it would be ignored. Move it inside."
            )
    given = {"policy": data.get("policy", None if "steps" in data else data)}
    table = section.table(given, {"policy": Policy}, required=("policy",))
    if section.problems:
        raise Refusal.of(section.problems)
    policy: Policy = table["policy"]
    return policy


def _flow(top: _Section, data: Mapping[str, Any], folder: Path) -> Flow:
    options = top.table({k: v for k, v in data.items() if k not in _LISTS}, _FLOW, ("name",))
    datasets = []
    for section, entry in top.entries(data, "datasets"):
        required = ("id", "version", "hash", "location")
        values = section.table(entry, _DATASET, required)
        if all(key in values for key in required):
            values["location"] = _as_on_disk(folder, values["location"])
            with section.collecting():
                datasets.append(Dataset(**values))
    # Options are tried in turn, so that one bad value hides neither the others nor the steps'.
    sound: dict[str, Any] = {"name": "unnamed"}
    options["datasets"] = datasets
    for key, value in options.items():
        with top.inner(key).collecting():
            Flow(**sound | {key: value})
            sound[key] = value
    return Flow(**sound)


def _unloaded(*args: object) -> Any:
    """Stands for a function that couldn't be loaded, so that what names it isn't refused too."""


class _Builder:
    def __init__(self, flow: Flow, folder: Path) -> None:
        self._flow = flow
        self._folder = folder
        self._modules: dict[str, ModuleType | None] = {}
        self._tools: dict[str, Callable[..., Any] | None] = {}
        self._plain: dict[str, Callable[..., Any]] = {}
        self._uses: dict[int, list[str]] = {}

    def add_tool(self, section: _Section, entry: Mapping[str, Any]) -> None:
        options = section.table(entry, _TOOL, ("function",))
        reference = options.pop("function", None)
        function = self._named(section, reference)
        declared = granted(function)
        own = declared.tool.spec.name if declared else _last_name(reference)
        name = options.get("name", own)
        if name in self._tools:
            section.fault(
                f"another tool is named {name!r}. Give each its own name.", "tool.duplicate"
            )
            return
        if name is not None:
            self._tools[name] = None
        if "undo" in options and options["undo"] == name:
            section.inner("undo").fault("a tool can't undo itself. Name another.", "tool.invalid")
            return
        if not self._load_options(section, options) or function is None:
            return
        if "undo" in options:
            where = "under tools, and ahead of this one if it has an undo too"
            if not (undo := self._tools_named(section.inner("undo"), [options["undo"]], where)):
                return
            options["undo"] = granted(undo[0]) if declared else undo[0]
        if declared is not None:
            self._tools[name] = function
            _compare(section, options, declared.tool)
        elif "effect" in options:
            self._tools[name] = tool(**options | {"name": name})(function)
            self._plain[name] = function
        elif "effect" not in entry:
            section.fault(
                f'{reference} is not an @af.tool. Add effect = "read", "model" or "write".'
            )

    def add_step(self, section: _Section, entry: Mapping[str, Any]) -> None:
        options = section.table(entry, _STEP, ("function",))
        options["tools"] = self._tools_named(section, options.get("tools", ()))
        self._declare(section, self._flow.step, "id", options)

    def add_check(self, section: _Section, entry: Mapping[str, Any]) -> None:
        options = section.table(entry, _CHECK, ("function",))
        options["tools"] = self._tools_named(section, options.get("tools", ()))
        self._declare(section, self._flow.check, "name", options)

    def add_guard(self, section: _Section, entry: Mapping[str, Any]) -> None:
        options = section.table(entry, _GUARD, ("function", "tools"))
        listed = options.get("tools")
        options["tools"] = self._tools_named(section, listed or ())
        if options["tools"] or listed == []:
            self._declare(section, self._flow.guard, "name", options)

    def _declare(
        self, section: _Section, declare: Callable[..., Any], key: str, options: dict[str, Any]
    ) -> None:
        reference = options.pop("function", None)
        name = options.setdefault(key, _last_name(reference))
        if (function := self._named(section, reference)) is not None:
            self._refuse_bypass(section, function)
            with section.collecting():
                declare(function, **options)
                return
        # The cause has been reported, and a second refusal here would only repeat it.
        with _Section("", []).collecting():
            kept = {k: options[k] for k in (key, "needs", "tools") if k in options}
            if name is not None:
                declare(_unloaded, **kept)

    def _refuse_bypass(self, section: _Section, function: Callable[..., Any]) -> None:
        if not self._plain:
            return
        if id(function) not in self._uses:
            self._uses[id(function)] = direct_uses(function, self._plain)
        for name in self._uses[id(function)]:
            section.fault(
                f"its code refers directly to the plain function of tool {name!r}, and such a call "
                f"would be neither governed nor recorded. Use `await ctx.call({name!r}, ...)`, or "
                "decorate the function with @af.tool.",
                "tool.invalid",
            )

    def _tools_named(
        self, section: _Section, names: list[str] | tuple[()], where: str = "under tools"
    ) -> list[Callable[..., Any]]:
        for name in names:
            if name not in self._tools:
                section.fault(
                    f"there is no tool {name!r}. Declare it {where}."
                    + suggestion(name, self._tools),
                    "tool.unknown",
                )
        return [found for name in names if (found := self._tools.get(name)) is not None]

    def _load_options(self, section: _Section, options: dict[str, Any]) -> bool:
        """Replace the names of functions and errors by what they name. False if one is missing."""
        loaded = []
        for key in _RULES:
            if isinstance(options.get(key), str):
                options[key] = self._named(section.inner(key), options[key])
                loaded.append(options[key])
        if "raises" in options:
            options["raises"] = [
                vars(builtins).get(name) or self._named(section.inner("raises"), name)
                for name in options["raises"]
            ]
            loaded.extend(options["raises"])
        return all(found is not None for found in loaded)

    def _named(self, section: _Section, reference: str | None) -> Callable[..., Any] | None:
        if reference is None:
            return None
        where, _, path = reference.rpartition(":")
        if not where or not path or "\0" in where:
            section.fault(
                f"{reference!r} names no function. Write 'file.py:name' or 'module:name'."
            )
            return None
        found: Any = self._module(section, where)
        if found is None:
            return None
        for name in composed(path).split("."):
            if not hasattr(found, name):
                section.fault(f"{where} has no {path!r}.{suggestion(name, dir(found))}")
                return None
            found = getattr(found, name)
        if not callable(found):
            section.fault(f"{reference} is of type {type(found).__name__}. Name a function.")
            return None
        return found  # type: ignore[no-any-return]

    def _module(self, section: _Section, where: str) -> ModuleType | None:
        """A module that fails is reported once, however many functions name it."""
        if where not in self._modules:
            self._modules[where] = None
            with section.collecting():
                self._modules[where] = (
                    import_file(absolute(_as_on_disk(self._folder, where), self._folder))
                    if where.endswith(".py")
                    else import_named(where, self._folder)
                )
        return self._modules[where]


def _as_on_disk(folder: Path, name: str) -> str:
    """`name`, in the spelling that a file under `folder` has. macOS finds either, and Linux one."""
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((one for one in spellings if os.path.lexists(folder / one)), name)


def _last_name(reference: str | None) -> Any:
    return composed(reference or "").rpartition(":")[2].rpartition(".")[2] or None


def _compare(section: _Section, options: Mapping[str, Any], declared: Tool) -> None:
    """A manifest may restate an @af.tool's options, but not override them."""
    spec = declared.spec
    actual = {
        "name": spec.name,
        "effect": str(spec.effect),
        "idempotent": spec.idempotent,
        "approval": declared.approval.call if declared.approval else spec.approval,
        "approval_timeout": spec.approval_timeout_seconds,
        "reserve": declared.reserve.call if declared.reserve else spec.reserve,
        "cost": spec.cost or declared.cost,
        "raises": set(declared.raises),
        "reconcile": declared.reconcile and declared.reconcile.call,
        "undo": declared.undo,
        "identity": declared.identity and declared.identity.call,
        "once_per": declared.once_per and declared.once_per.call,
        "unrecorded": set(spec.unrecorded) - {"self", "cls"},
        "timeout": spec.timeout_seconds,
        "retry": spec.retry,
        "remote": spec.remote,
    }
    for key, value in options.items():
        stated = as_retry(value) if key == "retry" else value
        if key == "remote":
            stated = as_remote(value)
        if isinstance(value, list):
            stated = set(value) - {"self", "cls"}
        if key == "undo" and stated != declared.undo:
            section.fault("undo is another in its @af.tool. Leave it out here.", "tool.invalid")
        elif stated != actual[key]:
            section.fault(
                f"{key} is {value!r} here, and {actual[key]!r} in its @af.tool. "
                "Make them agree, or leave it out here.",
                "tool.invalid",
            )
