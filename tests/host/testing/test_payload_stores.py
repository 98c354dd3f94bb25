import threading

import pytest

import affidavit as af
from affidavit.testing import check_payload_store


class Memory:
    def __init__(self, shelves):
        self.shelves = shelves

    def shelf(self, tenant):
        return self.shelves.setdefault(tenant, {})

    def put(self, tenant, blobs):
        self.shelf(tenant).update(blobs)

    def get(self, tenant, refs):
        return {ref: self.shelf(tenant)[ref] for ref in refs if ref in self.shelf(tenant)}

    def delete(self, tenant, refs):
        for ref in refs:
            self.shelf(tenant).pop(ref, None)

    def list(self, tenant):
        return [*self.shelf(tenant)]


class FoldsCase(Memory):
    def shelf(self, tenant):
        return super().shelf(tenant.lower())


class Strips(Memory):
    def put(self, tenant, blobs):
        super().put(tenant, {ref: data.strip() for ref, data in blobs.items()})


class NeverDeletes(Memory):
    def delete(self, tenant, refs):
        pass


class RaisesForAbsent(Memory):
    def get(self, tenant, refs):
        return {ref: self.shelf(tenant)[ref] for ref in refs}


class ListsOnePage(Memory):
    def list(self, tenant):
        return super().list(tenant)[:1000]


class Forgets(Memory):
    def __init__(self, shelves):
        super().__init__({})


class KeepsToOneThread(Memory):
    def shelf(self, tenant):
        if threading.current_thread() is not threading.main_thread():
            raise OSError("another thread")
        return super().shelf(tenant)


def test_sound_stores_pass(tmp_path):
    shelves = {}
    check_payload_store(lambda: Memory(shelves))
    check_payload_store(lambda: af.FolderPayloadStore(tmp_path / "blobs"))
    assert not any(shelves.values())


@pytest.mark.parametrize(
    ("broken", "rule"),
    [
        (FoldsCase, "tenants are kept apart"),
        (Strips, "bytes come back exactly"),
        (NeverDeletes, "delete removes only what it names"),
        (RaisesForAbsent, "what is absent is no error"),
        (ListsOnePage, "long batches are whole"),
        (Forgets, "changes are seen through a new handle"),
        (KeepsToOneThread, "calls can come from any thread"),
    ],
)
def test_a_broken_store_is_told_the_rule_it_breaks(broken, rule):
    shelves = {}
    with pytest.raises(AssertionError, match=rule):
        check_payload_store(lambda: broken(shelves))
