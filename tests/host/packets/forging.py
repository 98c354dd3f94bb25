"""Ways to mistreat a packet, from a careless edit to a rewrite with every hash computed again."""

import base64
import json
import zipfile
from hashlib import sha256

from affidavit.contracts.payloads import refs_in
from affidavit.contracts.record.chain import Entry, entry_hash
from affidavit.packets.bundle import RunBundle, chains_of, refs_of
from affidavit.packets.writer import assemble


def unzip(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rezip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def with_json(members, name, edit):
    tree = json.loads(members[name])
    edit(tree)
    return {**members, name: json.dumps(tree).encode()}


def resealed(members):
    """With the index and the statement brought up to date, as anyone can."""

    def index(tree):
        tree["files"] = {name: sha256(members[name]).hexdigest() for name in tree["files"]}

    def envelope(tree):
        statement = json.loads(base64.b64decode(tree["payload"]))
        statement["subject"][0]["digest"]["sha256"] = sha256(members["packet.json"]).hexdigest()
        tree["payload"] = base64.b64encode(json.dumps(statement).encode()).decode()

    members = with_json(members, "packet.json", index)
    return with_json(members, "attestation.json", envelope)


def entries_in(members):
    return [Entry(**json.loads(row)) for row in members["entries.jsonl"].splitlines()]


def rechained(entries):
    last = {}
    for entry in entries:
        seq, previous = last.get(entry.run_id, (0, ""))
        entry = entry._replace(seq=seq + 1)
        entry = entry._replace(hash=entry_hash(previous, *entry[:6]))
        last[entry.run_id] = entry.seq, entry.hash
        yield entry


def rewritten(members, edit, *, hide=()):
    """An unsigned packet of what `edit(kind, body)` makes of each event. `False` drops one."""
    entries = []
    for entry in entries_in(members):
        body = json.loads(entry.body)
        if edit(entry.kind, body) is not False:
            entries.append(entry._replace(body=json.dumps(body, separators=(",", ":"))))
    index, chains = json.loads(members["packet.json"]), chains_of(list(rechained(entries)))
    held = {ref: "withheld" if ref in hide else index["payloads"][ref] for ref in refs_of(chains)}
    payloads = {r: members[f"payloads/{r[7:]}"] for r, how in held.items() if how == "included"}
    return assemble(RunBundle(chains, payloads), held, index["head"], 0, None)[1]


def first_ref(members, kind):
    return next(refs_in(entry.body)[0] for entry in entries_in(members) if entry.kind == kind)
