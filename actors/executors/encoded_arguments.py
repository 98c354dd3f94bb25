"""A call's arguments as JSON, whole or without the head of a list that an earlier call had."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from affidavit.actors.executors import transcripts
from affidavit.actors.executors.binder import Default, binder_of
from affidavit.actors.executors.bound_call import secret_names
from affidavit.actors.executors.transcripts import Transcript
from affidavit.actors.executors.vault import Vault
from affidavit.contracts.limits import Limits
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.rules import holds
from affidavit.contracts.values.codec import Forms, encode, is_large
from affidavit.contracts.values.heads import has_list
from affidavit.contracts.values.jsontext import Json, dumps
from affidavit.contracts.values.stored import library

_SECRET_FIELD = library.MASK.encode()


class Encoded(NamedTuple):
    """A call's arguments before they are redacted."""

    trees: dict[str, Json]
    unrecorded: dict[str, Any]
    data: bytes
    written: bytes
    """As `data`, but with the values of pydantic's secret fields."""
    secrets: tuple[str, ...]
    earlier: Transcript | None
    """What has been cut out of them."""


def encode_arguments(
    tool: Tool,
    members: Mapping[str, Any],
    unrecorded: dict[str, Any],
    limits: Limits,
    earlier: Transcript | None = None,
) -> Encoded:
    trees = _trees(tool, members, limits, Forms.ALL)
    written = data = dumps(trees)
    limits.check_payload(f"The arguments of {tool.spec.name}", len(data))
    if holds(data, _SECRET_FIELD):
        written = dumps(_trees(tool, members, limits, Forms.CLEAR))
    secrets = secret_names(tool, data, unrecorded)
    return Encoded(trees, unrecorded, data, written, secrets, earlier)


def encode_cut(
    tool: Tool,
    members: Mapping[str, Any],
    unrecorded: dict[str, Any],
    limits: Limits,
    vault: Vault,
    kept: list[Transcript],
) -> Encoded | None:
    """Without what an earlier call had too. `None` if they must be taken whole, or be refused."""
    found = transcripts.find(kept, tool, vault.redactor, members)
    if found is None or is_large(found[1]):
        return None
    earlier, cut = found
    try:
        encoded = encode_arguments(tool, cut, unrecorded, limits, earlier)
    except Refusal:  # It would give a wrong index.
        return None
    fits = len(encoded.data) + earlier.given.size_bytes <= limits.max_payload_bytes
    if not (fits and has_list(encoded.trees, earlier.given)):
        return None
    vault.learn(encoded.secrets)
    return encoded if vault.redactor is earlier.redactor else None


def _trees(tool: Tool, members: Mapping[str, Any], limits: Limits, forms: Forms) -> dict[str, Json]:
    annotation = binder_of(tool).annotation
    return {
        name: value.tree
        if type(value) is Default
        else encode(value, annotation(name), path=name, limits=limits, forms=forms)
        for name, value in members.items()
    }
