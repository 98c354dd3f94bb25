"""Storing a flow's inputs as artifacts when it is admitted, and the `Admission` that lists them."""

from collections.abc import Callable, Mapping

from affidavit.contracts.artifacts.records import Artifact
from affidavit.contracts.limits import Limits
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.manifest import Manifest
from affidavit.contracts.plans.plan import policy_fingerprint
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.events import Admission, Input
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import digest, dumps, loads
from affidavit.contracts.values.schemas import schema_of, schema_problem
from affidavit.contracts.values.typecheck import mismatch
from affidavit.contracts.vocabulary import Visibility


def admit(
    program: Program,
    inputs: Mapping[str, object],
    pack: Callable[[bytes | Payload], Payload],
    limits: Limits,
    at_most: str = Visibility.OPERATOR,
    plan: Payload | None = None,
) -> tuple[Admission, tuple[Payload, ...]]:
    """The admission of `program`, and the payloads that it refers to, as `pack` redacted them.

    An input that is an artifact is cited, and stays as hidden as that was. Give `plan` if
    it has been packed already.
    """
    manifest, payloads, trees, recorded = program.plan.manifest, [], {}, []
    for name, given in inputs.items():
        source = given if isinstance(given, Artifact) else None
        value = source.payload if source else given
        if problem := schema_problem(value) or (source and mismatch(value, program.types[name])):
            raise Refusal("input.invalid", f"Input {name!r} doesn't fit its type: {problem}.")
        tree = encode(value, program.types[name], path=name, limits=limits)
        data = dumps(tree)
        limits.check_payload(name, len(data))
        payload = pack(data)
        payloads.append(payload)
        trees[name] = loads(payload.data) if payload.redactions else tree
        levels = (at_most, _declared(manifest, name), source.visibility if source else at_most)
        size, visibility = len(payload.data), Visibility.narrowest(*levels)
        recorded.append(
            Input(
                name,
                payload.ref,
                size,
                *schema_of(value),
                visibility,
                source.id if source else None,
            )
        )
    plan = plan or pack(program.stored_plan)
    admission = Admission(
        name=manifest.name,
        fingerprint=program.plan.fingerprint,
        plan=plan.ref,
        inputs=tuple(recorded),
        inputs_digest=digest(trees),
        policy=policy_fingerprint(manifest.policy),
        budget=manifest.budget,
    )
    return admission, (plan, *payloads)


def _declared(manifest: Manifest, name: str) -> Visibility:
    if name in manifest.secret_inputs:
        return Visibility.SECRET
    return Visibility.FLOW if name in manifest.flow_inputs else Visibility.OPERATOR
