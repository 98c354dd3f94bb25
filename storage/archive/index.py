"""An archive's index: numbered batches of one tenant's runs from one store, each naming the last.

A batch's claim settles which runs it has, so a second try writes the same files under the same
names. Its listing is written last, says that it is whole, and is never changed.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any, Self

from attrs import field, frozen, validators

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.converter import structure, unstructure
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.storage import failures
from affidavit.storage.audits import Anchor
from affidavit.storage.buckets import Bucket
from affidavit.storage.maintenance import SealRange

FORMAT = 2
"""The format of new batches. One archive may hold batches of every format up to it."""
_LISTING = re.compile(r"[^/]+/batches/([0-9a-f]{32})/([0-9]{10})\.(json|claim)")


@frozen(kw_only=True)
class Batch:
    """A batch's listing, as it is stored."""

    format: int = field(validator=validators.in_(range(1, FORMAT + 1)))
    store: str
    tenant: str
    number: int
    previous: str
    """The hash of the previous batch's listing, or nothing."""
    span: SealRange = field()
    runs: dict[str, str]
    """The hash of each run's last event, by its id."""
    files: dict[str, str] = field(
        validator=validators.deep_iterable(validators.matches_re("[a-z_]+"))
    )
    """The hash of each file, by its table."""

    @span.validator
    def _has_a_day(self, _: object, span: SealRange) -> None:
        if not re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", span.day):
            raise ValueError("its day is not a date")

    @property
    def data(self) -> bytes:
        return dumps(unstructure(self))

    @property
    def hash(self) -> str:
        return sha256(self.data).hexdigest()

    @property
    def head(self) -> str:
        return str(Anchor(self.store, self.number, self.hash))


def tenant_folder(tenant: str) -> str:
    """Readable, and still the tenant's alone on a file system that folds case."""
    plain = re.sub(r"[^A-Za-z0-9_]+", "-", tenant).strip("-")[:40] or "tenant"
    return f"{plain}-{sha256(tenant.encode()).hexdigest()[:16]}"


@frozen
class ArchiveIndex:
    bucket: Bucket
    tenant: str
    store: str

    @classmethod
    def all_in(cls, bucket: Bucket, tenant: str) -> list[Self]:
        names = bucket.names(f"{tenant_folder(tenant)}/batches")
        stores = {match[1] for match in map(_LISTING.fullmatch, names) if match}
        return [cls(bucket, tenant, store) for store in sorted(stores)]

    def length(self) -> int:
        matches = map(_LISTING.fullmatch, self.bucket.names(self._folder))
        return max((int(match[2]) for match in matches if match and match[3] == "json"), default=0)

    def batch(self, number: int) -> Batch:
        name = self._name(number, "json")
        batch: Batch | None = self.read(name, Batch)
        if batch is None:
            raise damaged(f"{name} is missing")
        if (batch.store, batch.tenant, batch.number) != (self.store, self.tenant, number):
            raise damaged(f"{name} belongs somewhere else")
        return batch

    def last(self) -> Batch | None:
        return self.batch(length) if (length := self.length()) else None

    def claimed(self, number: int) -> SealRange | None:
        span: SealRange | None = self.read(self._name(number, "claim"), SealRange)
        return span

    def claim(self, number: int, span: SealRange) -> bool:
        return self.bucket.create(self._name(number, "claim"), dumps(unstructure(span)))

    def enter(self, batch: Batch) -> bool:
        return self.bucket.create(self._name(batch.number, "json"), batch.data)

    def file_name(self, table: str, number: int, day: str) -> str:
        return f"{tenant_folder(self.tenant)}/{table}/day={day}/{self.store}-{number:010}.parquet"

    @property
    def _folder(self) -> str:
        return f"{tenant_folder(self.tenant)}/batches/{self.store}"

    def _name(self, number: int, suffix: str) -> str:
        return f"{self._folder}/{number:010}.{suffix}"

    def read(self, name: str, kind: type) -> Any:
        if (data := self.bucket.read(name)) is None:
            return None
        try:
            tree = loads(data)
            newer = isinstance(tree, dict) and tree.get("format", FORMAT) > FORMAT
            found = None if newer else structure(tree, kind)
        except (Refusal, TypeError) as error:
            raise damaged(f"{name} can't be read ({str(error).rstrip('.'):.200})") from None
        if newer:
            raise Refusal("archive.newer", f"{name} is of a newer format. Upgrade Affidavit.")
        return found


class Damaged(Refusal):
    what: str


def damaged(what: str) -> Damaged:
    refusal = Damaged("archive.damaged", f"The archive is damaged: {what}. Audit it to see more.")
    refusal.what = what
    return refusal


@contextmanager
def reaching(bucket: Bucket) -> Iterator[None]:
    """Turn a failure to read or write the archive into a refusal."""
    try:
        yield
    except failures.FAULTS as error:
        cause = " ".join(str(error).split())[:400].rstrip(".")
        message = f"The archive {bucket.location} can't be used: {cause}. Fix that and try again."
        raise Refusal("archive.io", message) from error
