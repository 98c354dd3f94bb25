"""The simulated disk is as harsh as it claims to be, and no harsher."""

from random import Random

import pytest

from tests.simulation.database import shared_database
from tests.simulation.disk import FOLDER, FaultyDisk
from tests.simulation.process import Process
from tests.simulation.scenarios import Fault

PATH = FOLDER / "file"
SYNCED, UNSYNCED = b"s" * 512, b"u" * 2048


def _written(seed, fault=None):
    random = Random(seed)
    disk = FaultyDisk(shared_database(), random)
    disk.process = Process(fault, random, 0, 0)
    file = disk.create(PATH)
    disk.pwrite(file, SYNCED, 0)
    disk.fdatasync(file)
    disk.sync_folder(FOLDER)
    disk.pwrite(file, UNSYNCED, len(SYNCED))
    return disk, file


def _unsynced_bytes_after_power_cut(disk):
    disk.lose_power()
    assert disk.read(PATH).startswith(SYNCED)
    return disk.read(PATH).count(b"u")


def test_a_power_cut_keeps_what_was_synced_and_keeps_tears_or_loses_the_rest():
    kept = {_unsynced_bytes_after_power_cut(_written(seed)[0]) for seed in range(30)}
    assert kept > {0, len(UNSYNCED)}


def test_a_killed_process_leaves_what_it_wrote_and_can_write_no_more():
    disk, file = _written(0, Fault("kill", "scheduler", 1, power_cut=False))
    disk.process.alive = False
    with pytest.raises(OSError):
        disk.pwrite(file, UNSYNCED, 0)
    assert disk.read(PATH) == SYNCED + UNSYNCED


def test_a_later_sync_does_not_make_up_for_one_that_failed():
    def kept(seed):
        disk, file = _written(seed, Fault("failed sync", "sync", 3, power_cut=False))
        with pytest.raises(OSError):
            disk.fdatasync(file)
        disk.fdatasync(file)
        return _unsynced_bytes_after_power_cut(disk)

    assert 0 in map(kept, range(10))
