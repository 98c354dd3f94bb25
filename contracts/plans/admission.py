"""The resolution gate's rules on circumstances: state, tenant, environment and inputs."""

from collections.abc import Collection, Iterator, Mapping

from affidavit.contracts.plans.manifest import Dataset, Manifest
from affidavit.contracts.plans.plan import Environment
from affidavit.contracts.plans.wiring import Suggestions, Wiring
from affidavit.contracts.refusals import Problem
from affidavit.contracts.values.hints import describe
from affidavit.contracts.values.typecheck import mismatch
from affidavit.contracts.vocabulary import State


def state_problems(manifest: Manifest) -> Iterator[Problem]:
    if manifest.state is State.DEPRECATED:
        yield Problem(
            "flow.deprecated",
            f"Flow {manifest.name!r} is deprecated. Run its successor, or change its state.",
        )
    for dataset in manifest.datasets:
        if dataset.state is State.DEPRECATED:
            yield Problem(
                "dataset.deprecated",
                f"Dataset {dataset.id!r}, version {dataset.version!r}, is deprecated. "
                "Declare a current version.",
            )


def is_remote(dataset: Dataset) -> bool:
    return "://" in dataset.location


def plan_warnings(manifest: Manifest) -> Iterator[str]:
    if manifest.state is State.DRAFT:
        yield f"Flow {manifest.name!r} is a draft."
    for dataset in manifest.datasets:
        if dataset.state is State.DRAFT:
            yield f"Dataset {dataset.id!r} is a draft."
        if is_remote(dataset):
            yield f"Dataset {dataset.id!r} is at a URL, so its hash was not checked."


def tenant_problems(manifest: Manifest, tenant: str) -> Iterator[Problem]:
    if manifest.tenant not in (None, tenant):
        yield Problem(
            "tenant.mismatch",
            f"Flow {manifest.name!r} belongs to tenant {manifest.tenant!r}, not {tenant!r}. "
            "Run it as its own tenant.",
        )
    for dataset in manifest.datasets:
        if dataset.tenant not in (None, tenant):
            yield Problem(
                "dataset.tenant",
                f"Dataset {dataset.id!r} belongs to tenant {dataset.tenant!r}, so a run for "
                f"{tenant!r} can't use it. Declare that tenant's own dataset.",
            )


def required_packages(manifest: Manifest) -> Iterator[str]:
    """The normalised names of the manifest's well-formed requirements."""
    for text in manifest.packages:
        from packaging.requirements import InvalidRequirement, Requirement
        from packaging.utils import canonicalize_name

        try:
            yield canonicalize_name(Requirement(text).name)
        except InvalidRequirement:
            continue


def environment_problems(manifest: Manifest, environment: Environment) -> Iterator[Problem]:
    if manifest.python is not None:
        yield from _python_problems(manifest.python, environment.python)
    for text in manifest.packages:
        yield from _package_problems(text, dict(environment.packages))


def _python_problems(wanted: str, running: str) -> Iterator[Problem]:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        specifier = SpecifierSet(wanted)
    except InvalidSpecifier:
        yield Problem(
            "manifest.invalid",
            f"python={wanted!r} is not a version specifier. Write one like '>=3.11' or '==3.12.*'.",
        )
        return
    if not specifier.contains(running, prereleases=True):
        yield Problem(
            "environment.python",
            f"The flow requires Python {wanted}, and this is Python {running}. "
            "Use another interpreter, or change the requirement.",
        )


def _package_problems(text: str, installed: Mapping[str, str]) -> Iterator[Problem]:
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    try:
        wanted = Requirement(text)
    except InvalidRequirement:
        yield Problem(
            "manifest.invalid",
            f"{text!r} in packages is not a requirement. Write one like 'httpx>=0.27'.",
        )
        return
    if wanted.marker is not None and not wanted.marker.evaluate():
        return
    version = installed.get(canonicalize_name(wanted.name))
    if version is None or not wanted.specifier.contains(version, prereleases=True):
        found = "it is not installed" if version is None else f"{version} is installed"
        yield Problem(
            "environment.package",
            f"The flow requires {text}, and {found}. Install it, or change the requirement.",
        )


def input_problems(
    wiring: Wiring, inputs: Mapping[str, object], untyped: Collection[str] = ()
) -> Iterator[Problem]:
    suggest = Suggestions()
    for name, wanted in wiring.inputs.items():
        if name not in inputs and wanted.port.required:
            near = suggest(name, (node.id for node in wiring.order))
            yield Problem(
                "input.missing",
                f"Input {name!r} ({wanted.port.type}) is missing: {wanted.taken_by} takes it, and "
                f"no step has that id. Give it as an input{', or name a step' * bool(near)}.{near}",
            )
    for name, value in inputs.items():
        if name not in wiring.inputs:
            yield _unknown_input(name, wiring, suggest)
            continue
        for annotation in () if name in untyped else wiring.inputs[name].annotations:
            if (fault := mismatch(value, annotation)) is not None:
                yield Problem(
                    "input.invalid", f"Input {name!r} must be {describe(annotation)}: {fault}"
                )
                break


def _unknown_input(name: object, wiring: Wiring, suggest: Suggestions) -> Problem:
    if name in wiring.types:
        advice = "It is a step, whose output can't be given."
    elif wiring.inputs:
        known = ", ".join(map(repr, wiring.inputs))
        advice = f"The flow takes {known:.400}.{suggest(str(name), wiring.inputs)}"
    else:
        advice = "The flow takes no inputs."
    return Problem("input.unknown", f"Input {name!r:.80} is unknown. {advice}")
