import json
import random
import subprocess
import sys

import pytest

import affidavit as af
from tests.paths import ROOT

pytestmark = pytest.mark.anyio
AIRLINE = ROOT / "examples" / "airline.py"


def size_of(store):
    return sum(f.stat().st_size for f in store.rglob("*") if f.is_file() and f.suffix != ".sqlite")


@pytest.mark.slow
async def test_the_airline_conversations_take_under_10_mb_unredacted(public_data, store):
    file = public_data / "airline" / "conversations.jsonl"
    subprocess.run([sys.executable, AIRLINE, file, "--store", store], check=True)
    print(f"{size_of(store):,} bytes")
    assert size_of(store) < 10_000_000
    async with af.open_runtime(store) as runtime:
        runs = await runtime.runs()
        assert len(runs) == 148
        assert [warning for run in runs for warning in run.warnings] == []


@pytest.mark.slow
@pytest.mark.folder_only
async def test_a_thousand_turns_take_at_most_five_times_their_transcript(store):
    transcript, flow, noise = [], af.Flow("chat"), random.Random(1)

    @af.tool(effect="model")
    async def model(messages: list[dict]) -> dict:
        return {"role": "assistant", "content": noise.randbytes(1_000).hex(" ", 4)[:2_000]}

    @flow.step(tools=[model])
    async def chat() -> int:
        for _ in range(1_000):
            transcript.append(await model(transcript))
        return len(transcript)

    async with af.open_runtime(store) as runtime:
        assert (await runtime.run(flow)).outputs == {"chat": 1_000}
    whole = len(json.dumps(transcript))
    print(f"{size_of(store):,} bytes for {whole:,}")
    assert size_of(store) <= 5 * whole
