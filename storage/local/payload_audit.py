"""Audits every blob against its hash, and that each payload an event names is stored or erased."""

import json
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypeAlias

from affidavit.contracts.payloads import Ref, ref_of, refs_in
from affidavit.contracts.record.chain import Entry
from affidavit.storage.audits import AuditProblems
from affidavit.storage.blobs import Blob, Form, assemble, in_batches, ref_from
from affidavit.storage.local.blob_store import BlobStore
from affidavit.storage.local.tables import erasures
from affidavit.storage.local.tables.payloads import COLUMNS, PayloadRow, stored
from affidavit.storage.sql import Connection, literal, streamed, windows

if TYPE_CHECKING:
    from hashlib import _Hash

Name: TypeAlias = tuple[str, Ref]

_WINDOW_ROWS = 1024
_BATCH_REFS = 20_000
_REMEMBERED = 1 << 15
_COPYING_KINDS = ("call.inherited", "call.reused", "artifact.cited")
"""These take their references from another run, which may have been erased a moment before."""


_REMOVES_NOTHING: dict[str, Any] = {"rows": 0, "tombstones": erasures.tombstones_hash(())}
_UNACCOUNTED = f"""
    WITH runs AS (SELECT DISTINCT tenant, {erasures.OWNING_RUN} AS run_id FROM dropped)
    (
        FROM runs
        EXCEPT
        SELECT tenant, unnest(try(body ->> '$.runs[*]')) FROM events
        WHERE run_id = '{erasures.CHAIN}' AND try(body ->> 'archive') IS NOT NULL
    )
    UNION
    SELECT tenant, run_id FROM events SEMI JOIN runs USING (tenant, run_id)
    ORDER BY ALL LIMIT 100
"""


class PayloadAudit:
    """Call `check_rows`, then `follow` with each event in order, and then `finish`."""

    def __init__(
        self, connection: Connection, blob_store: BlobStore, problems: AuditProblems
    ) -> None:
        self._connection = connection
        self._blob_store = blob_store
        self._problems = problems
        self._hashers: OrderedDict[Name, _Hash] = OrderedDict()
        """The state after each recent recipe, so that a prefix is not hashed again."""
        self._spoiled: dict[Name, Name] = {}
        """For a payload that can't be read, the blob to blame."""
        self._traced: set[Name] = set()
        self._wanted: dict[Name, tuple[str, int]] = {}
        self._stored_anew: set[Name] = set()
        """Those of `_wanted` whose bytes came with their event."""
        self._erasures = ErasureAudit(connection, problems)
        self._sound_rows = 0
        self._accounted_rows = 0

    def check_rows(self) -> None:
        last = 0
        for window in windows(self._connection, "payloads", COLUMNS, "position", _WINDOW_ROWS):
            blobs: dict[str, list[Blob]] = defaultdict(list)
            for row in map(PayloadRow._make, window):
                if row != PayloadRow.of(row.position, blob := row.blob):
                    self._accounted_rows += 1
                    self._blame((row.tenant, row.ref), "was changed, moved or inserted")
                elif row.position == last:
                    self._blame((row.tenant, row.ref), "has a second row")
                else:
                    self._sound_rows += 1
                    last = row.position
                    blobs[row.tenant].append(blob)
            for tenant, own in blobs.items():
                for batch in in_batches(own):
                    self._check_plain(tenant, [b for b in batch if b.form is not Form.RECIPE])
                    self._check_recipes(tenant, [b for b in batch if b.form is Form.RECIPE])

    def follow(self, entry: Entry) -> None:
        if entry.run_id == erasures.CHAIN:
            self._check_wanted()
            return self._erasures.follow(entry)
        for ref in refs_in(entry.body):
            self._wanted.setdefault((entry.tenant, ref), (entry.run_id, entry.seq))
            if entry.kind not in _COPYING_KINDS:
                self._stored_anew.add((entry.tenant, ref))
        if len(self._wanted) >= _BATCH_REFS:
            self._check_wanted()

    def finish(self, last_position: int) -> None:
        self._check_wanted()
        self._erasures.finish()
        known = self._sound_rows + self._accounted_rows + self._erasures.removed_rows
        if (lost := last_position - known) > 0:
            self._problems.add(None, f"{lost} payload rows that no event needs now were deleted")

    def _check_plain(self, tenant: str, blobs: Sequence[Blob]) -> None:
        found = self._blob_store.fetched(tenant, blobs)
        for blob in blobs:
            if blob.ref not in found:
                self._blame((tenant, blob.ref), "is missing from the payload store")
            elif ref_of(found[blob.ref].content) != blob.ref:
                self._blame((tenant, blob.ref), "no longer matches its hash")

    def _check_recipes(self, tenant: str, recipes: Sequence[Blob]) -> None:
        wanted, earlier = set(), set()
        for recipe in recipes:
            parts = recipe.parts
            resumes = parts and (parts[0] in earlier or (tenant, parts[0]) in self._hashers)
            wanted.update(parts[1:] if resumes else parts)
            earlier.add(recipe.ref)
        blobs = self._blob_store.gather(tenant, wanted)
        for recipe in recipes:
            if not self._matches(recipe, blobs):
                self._diagnose(recipe)
        while len(self._hashers) > _REMEMBERED:
            self._hashers.popitem(last=False)

    def _matches(self, recipe: Blob, blobs: Mapping[Ref, Blob]) -> bool:
        parts, hasher = recipe.parts, sha256()
        if len(parts) < 2:
            return False
        if (base := (recipe.tenant, parts[0])) in self._hashers:
            self._hashers.move_to_end(base)
            parts, hasher = parts[1:], self._hashers[base].copy()
        for part in parts:
            if (data := assemble(part, blobs)) is None:
                return False
            hasher.update(data)
        if ref_from(hasher.digest()) != recipe.ref:
            return False
        self._hashers[recipe.tenant, recipe.ref] = hasher
        return True

    def _diagnose(self, recipe: Blob) -> None:
        """Blames a bad part, if there is one, and not each payload that contains it."""
        name = recipe.tenant, recipe.ref
        parts = [(recipe.tenant, part) for part in recipe.parts]
        if culprit := next((self._spoiled[part] for part in parts if part in self._spoiled), None):
            return self._spoil(name, culprit)
        present = stored(self._connection, parts)
        absent = [part for part in parts if part not in present]
        if len(absent) in (0, len(parts)):
            return self._blame(name, "no longer matches its hash")
        for part in absent:
            self._accounted_rows += part not in self._problems
            self._blame(part, f"is missing, and {recipe.ref} is made from it")
        return self._spoil(name, absent[0])

    def _check_wanted(self) -> None:
        present = stored(self._connection, self._wanted)
        present |= self._erased(self._wanted.keys() - present)
        for name, (run_id, seq) in self._wanted.items():
            if name not in present and name not in self._problems:
                self._accounted_rows += 1
                self._blame(name, "is missing")
            if (culprit := self._spoiled.get(name)) and culprit not in self._traced:
                self._traced.add(culprit)
                whole = "" if culprit == name else f" as part of {name[1]}"
                self._problems.extend(culprit, f"; event {seq} of run {run_id} needs it{whole}")
        self._wanted.clear()
        self._stored_anew.clear()

    def _erased(self, absent: set[Name]) -> set[Name]:
        refs: dict[str, list[Ref]] = defaultdict(list)
        for tenant, ref in absent:
            refs[tenant].append(ref)
        erased: set[Name] = set()
        for tenant, own in refs.items():
            copied = {ref for ref in own if (tenant, ref) not in self._stored_anew}
            erased.update((tenant, ref) for ref in self._erasures.excused(tenant, own, copied))
        return erased

    def _blame(self, name: Name, what: str) -> None:
        self._spoil(name, name)
        self._problems.add(name[0], f"payload {name[1]} {what}", name)

    def _spoil(self, name: Name, culprit: Name) -> None:
        if len(self._spoiled) < 8 * _REMEMBERED:
            self._spoiled[name] = culprit


class ErasureAudit:
    """Checks that tombstones and dropped runs match the erasures on record, shown in order."""

    def __init__(self, connection: Connection, problems: AuditProblems) -> None:
        self._connection = connection
        self._problems = problems
        self._passed: dict[str, int] = {}
        self.removed_rows = 0

    def follow(self, entry: Entry) -> None:
        self._passed[entry.tenant] = entry.seq
        query = f"""
            SELECT ref FROM tombstones
            WHERE tenant = {literal(entry.tenant)} AND erasure = {entry.seq} ORDER BY ref
        """
        expected = erasures.tombstones_hash(ref for (ref,) in streamed(self._connection, query))
        try:
            fields = _REMOVES_NOTHING if entry.kind == erasures.ARCHIVED else json.loads(entry.body)
            self.removed_rows += fields["rows"]
            sound = fields["tombstones"] == expected
        except (ValueError, TypeError, KeyError):
            sound = False
        if not sound:
            self._problems.add(entry.tenant, f"the tombstones of erasure {entry.seq} were changed")

    def excused(self, tenant: str, absent: Collection[Ref], copied: Collection[Ref]) -> set[Ref]:
        """The absent payloads that were erased after the events that name them.

        An event after an erasure had its bytes stored again, so an older tombstone is no excuse,
        unless the event only `copied` the reference from another run.
        """
        passed = self._passed.get(tenant, 0)
        found = erasures.tombstones(self._connection, tenant, absent)
        return {ref for ref, erasure in found.items() if erasure > passed or ref in copied}

    def finish(self) -> None:
        for tenant, run_id in self._connection.execute(_UNACCOUNTED).fetchall():
            self._problems.add(tenant, f"run {run_id} was dropped in part, or not on record")
        query = "SELECT DISTINCT tenant, erasure FROM tombstones ORDER BY ALL"
        for tenant, erasure in self._connection.execute(query).fetchall():
            if not 1 <= erasure <= self._passed.get(tenant, 0):
                self._problems.add(
                    tenant, f"tombstones name erasure {erasure}, which is not on record"
                )
