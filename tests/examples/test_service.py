import json
import signal

import pytest

from tests.paths import ROOT
from tests.processes import uvicorn
from tests.waiting import eventually

SERVICE = ROOT / "examples" / "hosts" / "fastapi_service.py"


def events(client, **headers):
    blocks = client.get("/refunds/A-1/events", headers=headers).text.split("\n\n")[:-1]
    return [dict(line.split(": ", 1) for line in block.splitlines()) for block in blocks]


@pytest.mark.slow
def test_the_example_service_streams_waits_for_approval_and_goes_on_by_itself(store):
    with uvicorn(SERVICE, store) as (server, client):
        assert client.put("/refunds/A-1", json={"cents": 49}).json()["status"] == "running"
        first = events(client)
        chunks = [json.loads(e["data"])["chunk"] for e in first if e["event"] == "stream.chunk"]
        assert "".join(chunks) == "We will refund 49 cents."
        assert first[-1]["event"] == "run.paused"
        assert client.get("/refunds/A-1").json()["waiting_on"] == [
            {"tool": "refund", "arguments": {"order_id": "A-1", "cents": 49}}
        ]
        assert client.put("/refunds/A-1", json={"cents": 50}).json()["code"] == "run.conflict"
        assert client.get("/refunds/A-2/events").status_code == 404

        answers = [client.post("/refunds/A-1/approval", json={"by": "ops"}) for _ in range(2)]
        assert [answer.status_code for answer in answers] == [200, 409]
        eventually(lambda: client.get("/refunds/A-1").json()["status"] == "accepted")
        again = client.put("/refunds/A-1", json={"cents": 49}).json()
        assert again["outputs"]["payment"] == "refunded 49 on A-1"
        rest = [e["event"] for e in events(client, **{"Last-Event-ID": first[-1]["id"]})]
        assert (rest[0], rest[-1]) == ("request.answered", "run.sealed")
        assert rest.count("call.intent") == 1

        server.send_signal(signal.SIGINT)
        server.wait(30)
    assert not {"store.socket", "owners.lock", "journal"} & {path.name for path in store.iterdir()}
