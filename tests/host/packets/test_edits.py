"""Seeded edits to packets and stores. Every one that changes a record must be found."""

import json
import os
import random
import shutil
from collections import Counter
from contextlib import closing

import duckdb
import pytest

import affidavit as af
from affidavit.storage.local.store import FolderStore
from tests.host.packets import independent
from tests.host.packets.forging import entries_in, rechained, resealed, rezip, unzip

EDITS = 1000 if os.environ.get("CI") == "true" else 150
STORE_EDITS = EDITS // 10
"""Fewer, as each costs a few opens of DuckDB."""


def other(value, rng):
    match value:
        case bool():
            return rng.choice([not value, int(value)])
        case int():
            return value + rng.choice([-1, 1, 1000])
        case str() | bytes() if value:
            at = rng.randrange(len(value))
            one, two = ("a", "b") if isinstance(value, str) else (b"a", b"b")
            return value[:at] + (two if value[at : at + 1] == one else one) + value[at + 1 :]
    return "x" if value is None else None


def change_somewhere(tree, rng):
    while True:
        key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        if not (isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.9):
            break
        tree = tree[key]
    if rng.random() < 0.25:
        del tree[key]
    else:
        tree[key] = other(tree[key], rng)


def edit_json(members, name, rng):
    change_somewhere(tree := json.loads(members[name]), rng)
    members[name] = json.dumps(tree).encode()


def put_entries(members, entries):
    members["entries.jsonl"] = "".join(json.dumps(e._asdict()) + "\n" for e in entries).encode()


def index_field(members, rng):
    edit_json(members, "packet.json", rng)
    return members


def group_field(members, rng):
    edit_json(members, "groups.json", rng)
    return resealed(members)


def entry_field(members, rng):
    entries = entries_in(members)
    at, field = rng.randrange(len(entries)), rng.choice(entries[0]._fields)
    entries[at] = entries[at]._replace(**{field: other(getattr(entries[at], field), rng)})
    put_entries(members, entries)
    return resealed(members)


def entry_order(members, rng):
    entries = entries_in(members)
    a, b = rng.sample(range(len(entries)), 2)
    match rng.randrange(4):
        case 0:
            del entries[a]
        case 1:
            entries.insert(a, entries[b])
        case 2:
            entries[a], entries[b] = entries[b], entries[a]
        case 3:
            del entries[a:]
    put_entries(members, entries)
    return members


def rechained_event(members, rng):
    """In the run itself, whose last hash the groups name."""
    entries = entries_in(members)
    at = rng.randrange(sum(entry.run_id == entries[0].run_id for entry in entries))
    change_somewhere(body := json.loads(entries[at].body), rng)
    entries[at] = entries[at]._replace(body=json.dumps(body, separators=(",", ":")))
    put_entries(members, rechained(entries))
    return resealed(members)


def payload_bytes(members, rng):
    name = rng.choice([name for name in members if name.startswith("payloads/")])
    members[name] = other(members[name], rng)
    return resealed(members)


def membership(members, rng):
    data = members.pop(name := rng.choice(list(members)))
    return members | rng.choice([{}, {name + "x": data}, {name: data, "extra": data}])


PACKET_EDITS = [index_field, group_field, entry_field, entry_order]
PACKET_EDITS += [rechained_event, payload_bytes, membership]
SEEN_WITHOUT_A_FOLD = set(PACKET_EDITS) - {group_field}


def is_found(path, key):
    try:
        return not af.verify_packet(path, key=key).ok
    except af.Refusal as refusal:
        assert refusal.code.startswith("packet."), refusal
        return True


def flip_a_bit(data, rng):
    edited = bytearray(data)
    edited[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return edited


def test_every_edit_that_changes_a_packet_is_found(made, keys, out, record_property):
    packets = [(made.signed, keys.public)]
    packets += [(path, None) for path in (made.accepted, made.rejected, made.waiting)]
    originals = {path: unzip(path) for path, _ in packets}
    outcomes = Counter()
    for seed in range(EDITS - STORE_EDITS):
        rng = random.Random(seed)
        (path, key), edit = rng.choice(packets), rng.choice([*PACKET_EDITS, flip_a_bit])
        if edit is flip_a_bit:
            out.write_bytes(flip_a_bit(path.read_bytes(), rng))
        else:
            rezip(out, edit(dict(originals[path]), rng))
        found = is_found(out, key)
        outcomes["found" if found else "unchanged"] += 1
        # A bit in the ZIP's own headers, such as a date, changes no member.
        assert found or (edit is flip_a_bit and unzip(out) == originals[path]), seed
        if edit in SEEN_WITHOUT_A_FOLD:
            with pytest.raises(independent.Invalid):
                independent.verify(out)
    record_property("outcomes", dict(outcomes))


def edit_store(folder, rng):
    files = sorted(path for path in (folder / "payloads").rglob("*") if path.is_file())
    table = rng.choice(["events"] * 5 + ["commits", "payloads", "payloads", "files"])
    if table == "files":
        file = rng.choice(files)
        return (
            file.write_bytes(flip_a_bit(file.read_bytes(), rng))
            if rng.random() < 0.7
            else file.unlink()
        )
    with duckdb.connect(folder / "store.duckdb") as db:
        rows = db.execute(f"SELECT rowid, * FROM {table} ORDER BY 2").fetchall()
        columns = [column[0] for column in db.description][1:]
        rowid, *values = rng.choice(rows)
        where = f"WHERE rowid = {rowid}"
        match rng.randrange(6):
            case 0:
                db.execute(f"DELETE FROM {table} {where}")
            case 1:
                db.execute(f"INSERT INTO {table} SELECT * FROM {table} {where}")
            case _:
                column, value = rng.choice([p for p in zip(columns, values, strict=True) if p[1]])
                db.execute(f"UPDATE {table} SET {column} = ? {where}", [other(value, rng)])


def audit_passes(folder):
    try:
        with closing(FolderStore.open(folder)) as store:
            return store.audit(None).ok
    except af.Refusal as refusal:
        assert refusal.code == "store.damaged", refusal
        return False


def test_every_edit_that_changes_a_store_is_found(made, copy):
    assert audit_passes(copy)
    for seed in range(STORE_EDITS):
        shutil.rmtree(copy)
        edit_store(shutil.copytree(made.store, copy), random.Random(seed))
        assert not audit_passes(copy), seed
