"""Giving a call the arguments that a person approved in place of those that were asked for."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from attrs import evolve

from affidavit.actors.executors.binder import binder_of
from affidavit.actors.executors.bound_call import BoundCall
from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.calls.once import once_key
from affidavit.actors.mail import messages as m
from affidavit.actors.usercode.errors.writer import safe_text
from affidavit.actors.usercode.questions import typed_value
from affidavit.contracts.answers.edits import changed, is_secret, stored_types
from affidavit.contracts.answers.surprises import surprise
from affidavit.contracts.payloads import Payload, Ref, read_object
from affidavit.contracts.record.arguments import read_arguments
from affidavit.contracts.record.events import CallState
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.values.codec import Forms, decode, decode_plain, encode
from affidavit.contracts.values.hints import has_fields
from affidavit.contracts.values.jsontext import Json, dumps
from affidavit.contracts.values.stored.decoder import tag_of


def editable_types(site: CallSite, bound: BoundCall) -> Ref:
    """What a request records, so that a process without the flow can hold an edit to it."""
    payload = site.step_pass.redactor.pack(stored_types(_editable(site, bound)))
    site.step_pass.unsent_payloads.append(payload)
    return payload.ref


async def with_edit(site: CallSite, bound: BoundCall, state: CallState) -> BoundCall:
    """The call as `state` says to send it."""
    edit = (
        await _edit(site, bound, state.edited, was_sent=state.tries > 0) if state.edited else None
    )
    if site.editor is not None:
        site.editor.use(read_arguments(edit.changes) if edit else {})
    return evolve(bound, edit=edit)


async def _edit(site: CallSite, bound: BoundCall, ref: Ref, *, was_sent: bool) -> m.Edit:
    """Until its first send, an edit is as the person gave it. After that it is as it was sent."""
    step_pass = site.step_pass
    data = (await step_pass.services.store.fetch(step_pass.token.key, [ref]))[ref]
    asked, approved = read_object(bound.arguments.data), Payload(ref, data)
    changes = changed(asked, read_object(data))
    if was_sent:
        return m.Edit(ref, approved, dumps(changes))
    try:
        changes = _fitted(site, bound, changes)
        arguments = Payload.of(dumps(asked | changes))
        step_pass.limits.check_payload("The edited arguments", len(arguments.data))
        edit = m.Edit(ref, arguments, dumps(changes))
        evolve(bound, edit=edit).reserve()
        once_key(step_pass.token.key[0], evolve(bound, edit=edit))
    except (Exception, SystemExit) as error:  # Validators and `reserve` are users' code.
        why = await step_pass.add_payload(detail_of(safe_text(error)), "an objection to an edit")
        return m.Edit(ref, approved, dumps({}), why.ref)
    step_pass.unsent_payloads.append(arguments)
    return edit


async def tell_of_edit(site: CallSite, state: CallState) -> None:
    """It reads only the record, so an integration hears the same on every pass."""
    if site.on_edit is not None and state.edited is not None:
        refs, step_pass = (state.call.arguments, state.edited), site.step_pass
        stored = await step_pass.services.store.fetch(step_pass.token.key, refs)
        if changes := changed(*(read_object(stored[ref]) for ref in refs)):
            site.on_edit(state.call.tool, read_arguments(dumps(changes)))


def _editable(site: CallSite, bound: BoundCall) -> dict[str, Any]:
    """The annotation of each argument that a person may change."""
    tool = bound.tool
    names = [
        name
        for name, tree in read_object(bound.arguments.data).items()
        if not (name in tool.preset or is_secret(tree))
    ]
    if site.editor is None:
        return {name: binder_of(tool).whole_annotation(name) for name in names}
    return {name: hint for name, hint in site.editor.types().items() if name in names}


def _fitted(site: CallSite, bound: BoundCall, changes: Mapping[str, Json]) -> dict[str, Json]:
    """Classes and their validators are known only here, where the flow is."""
    types, step_pass = _editable(site, bound), site.step_pass
    if fixed := changes.keys() - types.keys():
        raise ValueError(f"{min(fixed)} can't be edited.")
    stored = read_object(bound.arguments.data)
    asked, entered = (
        {name: decode(trees[name], types[name]) for name in changes} for trees in (stored, changes)
    )
    if site.editor is None:
        values = {name: _built(tree, types[name], asked[name]) for name, tree in changes.items()}
    else:
        values = site.editor.fit({name: decode_plain(tree) for name, tree in changes.items()})
    for name, value in values.items():
        if objection := surprise(name, asked[name], entered[name], value):
            raise ValueError(objection)
    annotation = binder_of(bound.tool).annotation
    trees = {
        name: encode(value, annotation(name), path=name, limits=step_pass.limits, forms=Forms.ALL)
        for name, value in values.items()
    }
    if is_secret(trees) or step_pass.redactor.pack(dumps(trees)).redactions:
        raise ValueError("It holds a secret, which an edit can't give a tool.")
    return trees


def _built(tree: Json, annotation: Any, asked: object) -> Any:
    """Fields that fit several classes of a union are those of the class that was asked for."""
    value = typed_value(tree, annotation)
    if has_fields(type(asked)) and has_fields(type(value)) and type(value) is not type(asked):
        with suppress(Refusal):
            return value if tag_of(tree) else typed_value(tree, type(asked))
    return value
