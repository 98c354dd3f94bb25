"""Opens the bucket or payload store at a location: a folder, or `s3://BUCKET/PREFIX`."""

import os
from pathlib import Path
from typing import Any, TypeAlias

from affidavit.contracts.refusals import Refusal
from affidavit.extras import needs
from affidavit.storage.buckets import Bucket, FolderBucket, MutableBucket, without_credentials
from affidavit.storage.payload_stores import BucketPayloadStore, FolderPayloadStore
from affidavit.storage.protocols import PayloadStore

Location: TypeAlias = str | os.PathLike[str]

_S3 = "s3://"


class S3PayloadStore(BucketPayloadStore):
    """Payloads under `s3://BUCKET/PREFIX`, which any number of stores can share.

    `options` go to obstore's `S3Store`, which also reads the `AWS_*` variables.
    """

    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(_s3_bucket(url, **options))


def bucket_at(location: Location) -> Bucket:
    text = _checked(location)
    if text.startswith(_S3):
        return _s3_bucket(text)
    return FolderBucket(Path(os.path.abspath(os.path.expanduser(text))))


def payload_store_at(location: Location) -> PayloadStore:
    text = _checked(location)
    return S3PayloadStore(text) if text.startswith(_S3) else FolderPayloadStore(text)


def _checked(location: object) -> str:
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else ""
    if not (text and text.isprintable()) or ("://" in text and not text.startswith(_S3)):
        shown = without_credentials(text) if isinstance(text, str) and text else location
        raise Refusal(
            "option.invalid", f"{shown!r:.200} is no place. Give a folder or s3://BUCKET/PREFIX."
        )
    return text


def _s3_bucket(url: str, **options: Any) -> MutableBucket:
    needs("obstore", "s3")
    from affidavit.storage.s3 import S3Bucket

    return S3Bucket(url, **options)
