"""Sending a run a signal."""

import uuid
from hashlib import sha256

from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.redaction import public_name, redaction_warnings
from affidavit.actors.system import System
from affidavit.contracts.answers.expectations import Expected, Written
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.requests import Signal
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.runtime.reader import Reader


async def send(
    system: System, reader: Reader, run_id: str, name: str, value: object, key: str | None
) -> Run:
    signal, payload = packed(system, name, value, key)
    request = m.Respond(
        tenant=reader.tenant,
        run_id=reader.checked_id(run_id),
        reply=Reply(),
        order=signal,
        payloads=(payload,),
    )
    return await reader.current_run(await system.drive(request))


def packed(system: System, name: str, value: object, key: str | None) -> tuple[Signal, Payload]:
    """One with no `key` gets an id too, so that passing it to the run's owner twice adds one."""
    if key is not None and not (isinstance(key, str) and key):
        message = f"idempotency_key={key!r:.80} is not valid. Give some text, or None."
        raise Refusal("option.invalid", message)
    redactor, limits = system.redactor(), system.settings.limits
    name = public_name(redactor, "the name of a signal", name)
    if isinstance(value, Written):
        content = dumps(Expected().accept(value, "value", limits))
    else:
        content = dumps(encode(value, own_type(value), path="value", limits=limits))
    limits.check_payload("The signal", len(content))
    payload = redactor.pack(content)
    unique = uuid.uuid4().bytes if key is None else key.encode(errors="surrogatepass")
    warnings = tuple(redaction_warnings("a signal", [payload]))
    return Signal("sig-" + sha256(unique).hexdigest()[:32], name, payload.ref, warnings), payload
