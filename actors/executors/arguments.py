"""From a call as the step wrote it to its recorded arguments: redacted, hashed and identified."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from affidavit.actors.executors import transcripts
from affidavit.actors.executors.binder import binder_of
from affidavit.actors.executors.bound_call import (
    BoundCall,
    OwnArguments,
    StoredArguments,
    rule_call,
)
from affidavit.actors.executors.encoded_arguments import Encoded, encode_arguments, encode_cut
from affidavit.actors.executors.object_labels import receiver_of
from affidavit.actors.executors.transcripts import Transcript
from affidavit.actors.executors.vault import Vault
from affidavit.actors.offload import offload
from affidavit.contracts.limits import Limits
from affidavit.contracts.matching.incoming import Receiver
from affidavit.contracts.payloads import Payload, Ref, ref_of
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.secrets.rules import holds, holds_mask
from affidavit.contracts.values.codec import encode, is_large
from affidavit.contracts.values.heads import MOST_KEPT_BYTES, next_head
from affidavit.contracts.values.jsontext import Json, canonical, digest, dumps, loads
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.vocabulary import Effect


async def bind(
    tool: Tool,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    limits: Limits,
    vault: Vault,
    edition: int,
    kept: list[Transcript],
    is_recorded: Callable[[Ref], bool] | None = None,
) -> BoundCall:
    """Raises `TypeError`, as a plain function would, if the arguments don't fit.

    `kept` is for the calls of one visit. It changes what they cost, and nothing else. Arguments
    that `is_recorded` knows with a secret unmasked, from before its first use, stay as they were.
    """
    members, unrecorded = binder_of(tool).members(args, kwargs)
    encoded = encode_cut(tool, members, unrecorded, limits, vault, kept) if kept else None
    large = encoded is None and is_large(members)
    if encoded is None:
        encoded = await offload(large, partial(encode_arguments, tool, members, unrecorded, limits))
        vault.learn(encoded.secrets)
    if is_recorded and vault.redactor.registered:
        redactor = vault.redactor.of_edition(edition)
        search = partial(_earlier_forms, tool, members, encoded, limits, redactor)
        for ref, bind_as_then in (await offload(large, search)).items():
            if is_recorded(ref):
                return (await offload(large, partial(bind_as_then, edition)))[0]
    work = partial(_bound, tool, encoded, limits, vault.redactor, edition)
    bound, transcript = await offload(large, work)
    if transcript:
        transcripts.keep(kept, transcript, encoded.earlier)
    return bound


def _earlier_forms(
    tool: Tool, members: Mapping[str, Any], encoded: Encoded, limits: Limits, redactor: Redactor
) -> dict[Ref, Callable[[int], tuple[BoundCall, object]]]:
    """By ref, how to bind them as a pass did that had yet to learn some of the secrets."""
    if (head := encoded.earlier) is not None:
        if not (head.redactions or redactor.redact(encoded.data)[1]):
            return {}
        encoded = encode_arguments(tool, members, encoded.unrecorded, limits)
    forms = redactor.earlier_forms(encoded.data).items()
    return {ref: partial(_bound, tool, encoded, limits, earlier) for ref, earlier in forms}


def _bound(
    tool: Tool, encoded: Encoded, limits: Limits, latest: Redactor, edition: int
) -> tuple[BoundCall, Transcript | None]:
    """Also gives what the next call may go on from."""
    trees, unrecorded, data, written, secrets, earlier = encoded
    redactor = latest.of_edition(edition)
    masked, rules = redactor.redact(data)
    stored = loads(masked) if rules else trees
    given, head = (earlier.given, earlier.stored) if earlier else (None, None)
    arguments = (
        transcripts.payload(stored, earlier, rules)
        if earlier
        else Payload(ref_of(masked), masked, rules)
    )
    recorded = StoredArguments(masked, head)
    sent = _to_send(tool, StoredArguments(written, given), recorded, arguments.redactions)
    is_long = transcripts.SMALLEST_BYTES <= len(arguments.data) <= MOST_KEPT_BYTES
    picked = None
    if tool.identity is None:
        identity = head.hexdigest(stored, canonical) if head else digest(stored)
    else:
        values = {**recorded.read(tool, rule=tool.identity), **unrecorded}
        value = rule_call(tool.identity, values, None)()
        identity, picked = transcripts.digest_of_picked(
            tool, value, earlier and earlier.picked, is_long
        )
    bound = BoundCall(
        tool,
        arguments,
        identity,
        unrecorded,
        secrets,
        _preset(tool, limits, redactor) if tool.preset else None,
        _receiver(tool, unrecorded),
        own=OwnArguments(arguments.ref, recorded, sent),
    )
    given = next_head(given, trees, len(data)) if is_long else None
    if given and (made := transcripts.redacted(given, earlier, arguments, redactor)):
        return bound, Transcript(tool, latest, given, *made, picked)
    return bound, None


def _preset(tool: Tool, limits: Limits, redactor: Redactor) -> Payload:
    """A partial's bound values, but for secrets and those that can't be stored."""
    trees: dict[str, Json] = {}
    for name, value in tool.preset.items():
        with suppress(Refusal):
            tree = encode(value, own_type(value), limits=limits)
            data = dumps({name: tree})
            if not (holds(data, b'"$secret"') or redactor.pack(data).redactions):
                trees[name] = tree
    return redactor.pack(dumps(trees))


def _receiver(tool: Tool, unrecorded: Mapping[str, Any]) -> Receiver | None:
    """The object of a method, unless its `identity` function takes that into account."""
    name = binder_of(tool).receiver
    if name is None or name not in unrecorded:
        return None
    rule = tool.identity
    if rule is not None and any(parameter.name == name for parameter in rule.parameters):
        return None
    return receiver_of(unrecorded[name])


def _to_send(
    tool: Tool, written: StoredArguments, recorded: StoredArguments, redactions: tuple[str, ...]
) -> StoredArguments:
    """The arguments that the tool gets.

    A model gets the redacted ones, so that it is never shown a secret. A write that holds a secret
    or a mask is refused, since the mask could overwrite the real thing.
    """
    effect = tool.spec.effect
    if effect is not Effect.WRITE:
        return recorded if effect is Effect.MODEL and redactions else written
    if redactions:
        held = f"a secret ({redactions[0]})"
    elif holds_mask(written.data):
        held = "the mask of a redacted secret"
    else:
        return written
    raise Refusal(
        "call.masked",
        f"The arguments of {tool.spec.name} hold {held}, so the call was not sent. Pass a secret "
        "as af.Secret(name), which only the tool sees the value of.",
    )
