import shutil
from types import SimpleNamespace

import pytest
import trio
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import affidavit as af
from tests.host.packets.flows import NOTE, refund_flow


def key_pair(private):
    return SimpleNamespace(
        key=private,
        private=private.private_bytes(
            pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
        ),
        public=private.public_key().public_bytes(
            pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo
        ),
    )


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture(scope="session")
def keys():
    return key_pair(Ed25519PrivateKey.generate())


@pytest.fixture(scope="session")
def made(tmp_path_factory, keys):
    """A closed store with three runs, an earlier copy of it, and packets. Change none of them."""
    folder = tmp_path_factory.mktemp("packets")
    (folder / "notes").mkdir()
    (folder / "notes" / "terms.txt").write_text(NOTE)
    flow, store = refund_flow(folder / "notes", []), folder / "store"
    paths = {name: folder / f"{name}.zip" for name in ("accepted", "rejected", "waiting", "signed")}

    async def make():
        async with af.open_runtime(store) as runtime:
            await runtime.run(flow, {"cents": 5000}, run_id="rejected")
        shutil.copytree(store, folder / "earlier")
        async with af.open_runtime(store) as runtime:
            await runtime.run(flow, {"cents": 500}, run_id="waiting")
            await runtime.run(flow, {"cents": 50}, run_id="accepted")
            await runtime.replay("rejected", flow)
            await runtime.rejudge("rejected", af.Policy(advisory_checks=["within_limit"]))
            await runtime.rejudge("accepted", af.Policy(required_checks=["within_limit"]))
            replay = await runtime.replay("accepted", flow)
            for name in ("accepted", "rejected", "waiting"):
                await runtime.export(name, paths[name])
            await runtime.export("accepted", paths["signed"], key=keys.private)
            return replay.id, (await runtime.audit()).head

    replay, head = trio.run(make)
    places = {name: folder / name for name in ("notes", "store", "earlier")}
    return SimpleNamespace(replay=replay, head=head, **places, **paths)


@pytest.fixture
def copy(made, tmp_path):
    return shutil.copytree(made.store, tmp_path / "copy")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zip"
