"""A verifier that knows only docs/reference/packets.md and the standard library."""

import base64
import hashlib
import itertools
import json
import re
import zipfile

NAMED = {"attestation.json", "packet.json", "entries.jsonl", "groups.json"}
PAYLOAD_TYPE = "application/vnd.in-toto+json"


class Invalid(Exception):
    pass


def need(condition, what):
    if not condition:
        raise Invalid(what)


def sha(data):
    return hashlib.sha256(data).hexdigest()


def verify(path, is_valid_signature=None):
    """Gives the run's status. `is_valid_signature(signature, message)` stands for a key."""
    try:
        return _verify(_members(path), is_valid_signature)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Invalid(f"malformed: {error!r}") from error


def _members(path):
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        need(len(set(names)) == len(names), "repeated names")
        need(all(n in NAMED or re.fullmatch("payloads/[0-9a-f]{64}", n) for n in names), "names")
        need(sum(info.file_size for info in archive.infolist()) <= 512 << 20, "size")
        return {name: archive.read(name) for name in names}


def _verify(members, is_valid_signature):
    envelope, index = json.loads(members["attestation.json"]), json.loads(members["packet.json"])
    need(index["format"] == "affidavit-packet" and index["version"] in (1, 2), "version")
    need(envelope["payloadType"] == PAYLOAD_TYPE, "payload type")
    body = base64.b64decode(envelope["payload"])
    if is_valid_signature:
        message = f"DSSEv1 {len(PAYLOAD_TYPE)} {PAYLOAD_TYPE} {len(body)} ".encode() + body
        signatures = [base64.b64decode(one["sig"]) for one in envelope["signatures"]]
        need(any(is_valid_signature(one, message) for one in signatures), "signature")
    need(envelope["signatures"] or not index["signer"], "stripped")
    for name in ("entries.jsonl", "groups.json"):
        need(sha(members[name]) == index["files"][name], name)
    payloads = {f"sha256:{name[9:]}": members[name] for name in members.keys() - NAMED}
    need(payloads.keys() == set(_held(index, "included")), "members")
    need(all(ref == f"sha256:{sha(data)}" for ref, data in payloads.items()), "payloads")
    run, *linked = _records(members["entries.jsonl"])
    need((run[0]["tenant"], run[0]["run_id"]) == (index["tenant"], index["run_id"]), "run")
    for first, *_ in linked:
        need(first["event"]["mode"] in ("replay", "judgment"), "linked mode")
        need(
            (first["tenant"], first["event"]["parent"]) == (index["tenant"], index["run_id"]),
            "link",
        )
    events = [entry["event"] for record in (run, *linked) for entry in record]
    need(set(_references(events)) == index["payloads"].keys(), "references")
    groups, derived = json.loads(members["groups.json"]), _groups(index, run, linked, payloads)
    for group, keys in derived.items():
        for key, value in keys.items():
            need(groups[group][key] == value, f"{group}.{key}")
    status, started = derived["closure"]["status"], run[0]["event"]
    names = {key: derived["identities"][key] for key in ("tenant", "run_id", "flow", "fingerprint")}
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": "packet.json", "digest": {"sha256": sha(members["packet.json"])}}],
        "predicateType": "urn:affidavit:packet:v1",
        "predicate": {**names, "mode": started["mode"], "status": status, "head": index["head"]},
    }
    need(json.loads(body) == statement, "statement")
    return status


def _held(index, how):
    return sorted(ref for ref, held in index["payloads"].items() if held == how)


def _records(data):
    entries = map(json.loads, data.splitlines())
    records = [list(group) for _, group in itertools.groupby(entries, lambda e: e["run_id"])]
    for record in records:
        previous = ""
        for seq, entry in enumerate(record, 1):
            parts = [entry[key] for key in ("tenant", "run_id", "seq", "at_us", "kind", "body")]
            previous = sha("\n".join(map(str, [previous, *parts])).encode())
            need((entry["seq"], entry["hash"]) == (seq, previous), "chain")
            entry["event"] = json.loads(entry["body"])
            del entry["event"]["causes"]
    return records


def _references(tree):
    if isinstance(tree, dict | list):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from _references(part)
    elif isinstance(tree, str) and re.fullmatch("sha256:[0-9a-f]{64}", tree):
        yield tree


def _last(record, *kinds):
    return next((entry["event"] for entry in reversed(record) if entry["kind"] in kinds), None)


def _groups(index, run, linked, payloads):
    def stored(ref):
        return json.loads(payloads[ref]) if ref in payloads else None

    def replay(record):
        decision = _last(record, "run.sealed")
        return {
            "run_id": record[0]["run_id"],
            "fingerprint": record[0]["event"]["flow"]["fingerprint"],
            "decision": decision,
            "report": stored((decision or {}).get("report")),
        }

    def judgment(record):
        decision = _last(record, "run.judged")
        policy = stored(decision["policy"])
        return {"run_id": record[0]["run_id"], "decision": decision, "policy": policy}

    started, sealed = run[0]["event"], _last(run, "run.sealed")
    for upgrade in (entry["event"] for entry in run if entry["kind"] == "flow.upgraded"):
        if not upgrade["flow"]:
            new = {**started, "flow": upgrade["admission"], "origin": upgrade.get("origin")}
            started = {key: value for key, value in new.items() if value is not None}
    flow, plan = started["flow"], stored(started["flow"]["plan"])
    turn = _last(run, "run.paused", "run.resumed", "run.sealed") or {}
    return {
        "identities": {
            "tenant": index["tenant"],
            "run_id": index["run_id"],
            "parent": started.get("parent"),
            "flow": flow["name"],
            **{key: flow[key] for key in ("fingerprint", "policy", "inputs_digest")},
            "datasets": plan and plan["manifest"].get("datasets", []),
        },
        "plan": {"ref": flow["plan"], "plan": plan},
        "authority": {"started": started},
        "execution": {
            "events": len(run),
            "last_hash": run[-1]["hash"],
            "checkpoints": [
                {"seq": e["seq"], "step": e["event"]["step"], "output": e["event"]["output"]}
                for e in run
                if e["kind"] == "step.finished"
            ],
        },
        "verification": {
            "findings": [entry["event"] for entry in run if entry["kind"] == "check.found"],
            "decision": sealed,
            "judgments": [judgment(r) for r in linked if r[0]["event"]["mode"] == "judgment"],
        },
        "custody": {
            "store": index["head"].split(":")[0],
            "head": index["head"],
            "included": {ref: len(data) for ref, data in payloads.items()},
            "withheld": _held(index, "withheld"),
            "erased": _held(index, "erased"),
        },
        "closure": {
            "status": turn.get("status", "running"),
            "sealed": sealed is not None,
            "finalization": _last(run, "run.finalized"),
            "replays": [replay(r) for r in linked if r[0]["event"]["mode"] == "replay"],
        },
    }
