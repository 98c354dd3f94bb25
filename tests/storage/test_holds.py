import os
import subprocess
import sys
import threading

from storage.records import opened


def test_a_hold_outlives_its_store_and_is_released_from_any_thread(path):
    with opened(path) as store:
        release = store.hold("acme", "../r")
    with opened(path) as store:
        assert store.is_held("acme", "../r")
        assert not store.is_held("rival", "../r")
        thread = threading.Thread(target=release)
        thread.start()
        thread.join()
        assert sorted(os.listdir(path)) == ["head", "store.duckdb"]
        assert not store.is_held("acme", "../r")


def test_a_run_is_held_until_its_last_hold_is_released(store):
    first, second = store.hold("acme", "r"), store.hold("acme", "r")
    first()
    first()
    assert store.is_held("acme", "r")
    second()
    assert not store.is_held("acme", "r")


HOLDER = """
import pathlib, sys
from affidavit.storage.store import Store
store = Store.open(pathlib.Path(sys.argv[1]))
store.hold("acme", "r")
store.close()
print(flush=True)
input()
"""


def test_another_process_sees_a_hold_until_the_holder_dies(path):
    command = [sys.executable, "-c", HOLDER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with opened(path) as store:
            assert store.is_held("acme", "r")
            holder.kill()
            holder.wait()
            assert not store.is_held("acme", "r")
    assert sorted(os.listdir(path)) == ["head", "store.duckdb"]
