"""Checking a manifest's tables, with each fault noted at its place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from attrs import define, fields_dict

from affidavit.contracts.limits import Limits
from affidavit.contracts.plans.manifest import Policy
from affidavit.contracts.refusals import Problem, Refusal, suggestion
from affidavit.contracts.values.annotations.converter import structure
from affidavit.contracts.values.jsontext import dumps
from affidavit.flows.accents import composed
from affidavit.flows.documents import read_table


@define
class Place:
    """Somewhere in a manifest. Faults are gathered, so that one refusal can list them all."""

    label: str
    problems: list[Problem]

    def inner(self, label: str) -> "Place":
        return Place(f"{self.label}, {label}", self.problems)

    def fault(self, message: str, code: str = "manifest.invalid") -> None:
        self.problems.append(Problem(code, f"{self.label}: {message}"))

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            for problem in refusal.problems:
                if problem.code == "value.malformed":
                    # The converter's paths start at the value that this place names.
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
                with self.inner(key).gathering():
                    typed = structure(plain := _numbers(key, value), wanted)
                    dumps(plain)  # Or the plan would be refused later, with no place.
                    values[key] = typed
        for key in required:
            if data.get(key) is None:
                self.fault(f"{key!r} is missing. Add it.")
        return values

    def entries(
        self, data: Mapping[str, Any], key: str
    ) -> Iterator[tuple["Place", dict[str, Any]]]:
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


def read_policy(file: str, limits: Limits) -> Policy:
    """No module that a manifest names is imported."""
    data = composed(read_table(file, limits, "manifest.invalid", example='{"coverage": 0.8}'))
    place = Place(file, [])
    if not data:  # More likely a failed save than a wish for the most lenient policy.
        place.fault("it is empty. Give a policy's keys, such as coverage or required_checks.")
    for key in data:
        if "policy" in data and key in fields_dict(Policy):
            place.fault(f"{key!r} is beside the policy, where it would be ignored. Move it inside.")
    given = {"policy": data.get("policy", None if "steps" in data else data)}
    table = place.table(given, {"policy": Policy}, required=("policy",))
    if place.problems:
        raise Refusal.of(place.problems)
    policy: Policy = table["policy"]
    return policy
