"""Every word that events can have, and those that stored ones do have.

A word is a kind of event, a field as in `call.intent:gated`, or a value as in `RequestKind:once`.
"""

import enum

import attrs

from affidavit.contracts.record.chain import Entry, read_event
from affidavit.contracts.record.events import EVENT_CLASSES
from tests.compatibility.surface import enums_within, records_within, stored_name

OLD = """
    Budget:artifact_bytes Budget:artifacts Budget:events Budget:evidence Budget:seconds Budget:steps
    Budget:tokens Budget:usd CallState:cut CallState:error CallState:estimated
    CallState:failed_again CallState:failures CallState:final CallState:lease_us CallState:left
    CallState:waited_us Cost:estimated Input:schema_version Input:visibility Stop:owner
    Stop:visibility artifact.made:narrative artifact.made:revises artifact.made:role
    artifact.made:schema_version artifact.made:sources call.denied:reason call.failed:chunks
    call.failed:cost call.failed:estimated call.failed:final call.inherited:adopt
    call.inherited:set_aside call.left call.left:call call.left:waited_us call.receipt:estimated
    call.unknown:lease_us check.found:deterministic check.found:owner check.found:visibility
    child.ended:stop evidence.given:detail evidence.given:deterministic request.answered:budget
    run.finalized:problems run.started:children run.started:repeats step.failed:final
    step.failed:timed_out step.finished:cites step.finished:schema_version step.started:attempt
    step.started:budget step.started:judge step.started:role step.started:step_kind
    CallStatus:denied CallStatus:failed CallStatus:sent CallStatus:unknown CallStatus:void
    Guarantee:budgets Guarantee:checks Guarantee:guards Mode:plan Owner:agent Owner:index
    Owner:ingest Owner:reason Result:error Scope:context Scope:input Scope:output Status:rejected
    Status:running StepKind:agent StepKind:reasoning StepKind:retrieval
    Verdict:acceptable_with_warnings Verdict:unacceptable
"""
"""Format 1 had these already. Nothing records its `call.left` any more."""
LEFT_OUT = {*OLD.split(), "CallState:held", "CallState:taken_us"}
"""Those two last only until a step has the call's outcome, and forks copy a state after that."""


def possible():
    records = records_within(EVENT_CLASSES.values())
    fields = {f"{stored_name(cls)}:{field.name}" for cls in records for field in attrs.fields(cls)}
    values = {f"{cls.__name__}:{member.value}" for cls in enums_within(records) for member in cls}
    return {*EVENT_CLASSES, *fields, *values}


def words_in(value):
    if isinstance(value, enum.Enum):
        yield f"{type(value).__name__}:{value.value}"
    elif isinstance(value, tuple):
        for item in value:
            yield from words_in(item)
    elif attrs.has(type(value)):
        for field in attrs.fields(type(value)):
            if (part := getattr(value, field.name)) != field.default:
                yield f"{stored_name(type(value))}:{field.name}"
            yield from words_in(part)


def stored(runtime):
    entries = list(map(Entry._make, runtime.sql("SELECT * EXCLUDE position FROM events").rows))
    events = tuple(read_event(entry) for entry in entries if entry.kind in EVENT_CLASSES)
    return {entry.kind for entry in entries} | set(words_in(events))
