"""A flow's inputs as payloads, and the record of its admission."""

from collections.abc import Mapping

from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.identity import policy_fingerprint
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.events import Admission, Input
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import Json, digest, dumps


def encoded_inputs(program: Program, inputs: Mapping[str, object]) -> dict[str, Json]:
    return {name: encode(value, program.types[name], path=name) for name, value in inputs.items()}


def admit(program: Program, inputs: Mapping[str, Json]) -> tuple[Admission, tuple[Payload, ...]]:
    """The admission of `program` with encoded `inputs`, and the payloads that it refers to."""
    payloads = {name: Payload.of(dumps(tree)) for name, tree in inputs.items()}
    manifest = program.plan.manifest
    admission = Admission(
        name=manifest.name,
        fingerprint=program.plan.fingerprint,
        plan=program.stored_plan.ref,
        inputs=tuple(Input(name, payload.ref) for name, payload in payloads.items()),
        inputs_digest=digest(dict(inputs)),
        policy=policy_fingerprint(manifest.policy),
        budget=manifest.budget,
    )
    return admission, (program.stored_plan, *payloads.values())
