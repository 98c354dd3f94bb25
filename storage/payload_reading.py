"""Joining blobs into payloads, and checking those against their hashes."""

from collections.abc import Callable, Collection, Mapping

from affidavit.contracts.payloads import Ref, ref_of
from affidavit.contracts.refusals import Refusal
from affidavit.storage.blobs import Blob, Form, assemble
from affidavit.storage.protocols import ERASED, PayloadStore


def with_contents(
    external: PayloadStore | None, tenant: str, blobs: Collection[Blob]
) -> dict[Ref, Blob]:
    """The blobs with their content. External ones that can't be found are left out."""
    away = [blob.ref for blob in blobs if blob.form is Form.EXTERNAL]
    contents = external.get(tenant, away) if away and external is not None else {}
    found = {}
    for blob in blobs:
        if blob.form is not Form.EXTERNAL:
            found[blob.ref] = blob
        elif blob.ref in contents:
            found[blob.ref] = blob._replace(form=Form.INLINE, content=contents[blob.ref])
    return found


def checked_payloads(
    refs: Collection[Ref],
    blobs: Mapping[Ref, Blob],
    erased_among: Callable[[set[Ref]], Collection[Ref]],
    *,
    missing_ok: bool,
    mark_erased: bool,
) -> dict[Ref, bytes]:
    """As `Log.payloads`, from blobs and their parts."""
    absent = set(refs) - blobs.keys()
    erased = erased_among(absent) if absent and (mark_erased or not missing_ok) else ()
    found = {}
    for ref in dict.fromkeys(refs):
        data = assemble(ref, blobs)
        if data is not None and ref_of(data) == ref:
            found[ref] = data
        elif ref in erased:
            found[ref] = ERASED
        elif not missing_ok:
            raise _refusal(ref, blobs)
    return found


def _lacks_part(ref: Ref, blobs: Mapping[Ref, Blob]) -> bool:
    seen, level = {ref}, {ref}
    while level and level <= blobs.keys():
        level = {part for whole in level for part in blobs[whole].parts} - seen
        seen |= level
    return bool(level)


def _refusal(ref: Ref, blobs: Mapping[Ref, Blob]) -> Refusal:
    advice = "Audit the store, and restore it from a backup if it was damaged."
    if ref not in blobs:
        return Refusal("payload.missing", f"The store has no payload {ref}. {advice}")
    if _lacks_part(ref, blobs):
        return Refusal("payload.missing", f"A part of payload {ref} is missing. {advice}")
    return Refusal("payload.corrupt", f"Payload {ref} no longer matches its hash. {advice}")
