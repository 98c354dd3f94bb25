"""`affidavit stress`. Its counts are tested here, and its speed belongs to the benchmarks."""

import pytest

from affidavit.cli.commands.stress import Latencies, Load
from affidavit.storage.disk import Disk

SMALL = ("stress", "--runs", 12, "--concurrency", 5, "--steps", 3)


def test_every_step_meets_a_failure_and_no_write_is_repeated_or_lost(cli, project):
    printed = cli(*SMALL, "--failure-rate", 1, "--payload-bytes", 50_000, "--json")
    report = printed.json
    assert (printed.status, report["ok"], report["statuses"]) == (0, True, {"accepted": 12})
    assert (report["failures_injected"], report["writes_repeated"]) == (36, 0)
    assert (report["audit"]["ok"], report["audit"]["runs"]) == (True, 12)
    assert report["store_bytes"] > 12 * 50_000
    assert 0 < report["added_p50_seconds"] <= report["added_p99_seconds"]
    assert "0 of 12 runs" in printed.err
    assert not list(project.iterdir())


def test_the_report_names_each_figure(cli):
    printed = cli(*SMALL, "--tool-seconds", 0.001)
    assert printed.out.startswith("✓ held  12 runs of 3 write steps, 5 at once")
    for figure in ("steps/s", "p50", "p99", "peak memory", "store", "12 accepted", "intact"):
        assert figure in printed.out


def test_a_repeated_write_fails_it(cli, monkeypatch):
    strikes = Load._fails_now

    def refused_after_all(self, flight, step, failure):
        flight.writes[step] += failure.name == "REFUSED" and step == 0
        return strikes(self, flight, step, failure)

    monkeypatch.setattr(Load, "_fails_now", refused_after_all)
    printed = cli(*SMALL)
    assert printed.status == 1
    assert "12 repeated" in printed.out


@pytest.mark.folder_only
def test_a_disk_that_fails_is_a_refusal(cli, monkeypatch, project):
    pwrite = Disk.pwrite

    def full(self, file, data, offset):
        if b"call.receipt" in data:
            raise OSError(28, "No space left on device")
        pwrite(self, file, data, offset)

    monkeypatch.setattr(Disk, "pwrite", full)
    printed = cli(*SMALL, "--json")
    assert (printed.status, printed.json["code"]) == (2, "store.full")
    assert not list(project.iterdir())


@pytest.mark.parametrize("option", ["--runs=0", "--failure-rate=nan", "--tool-seconds=-1"])
def test_a_shape_that_makes_no_sense_is_refused(cli, option):
    printed = cli("stress", option)
    assert printed.status == 2
    assert option.partition("=")[0] in printed.err


def test_percentiles_are_within_two_percent():
    latencies = Latencies()
    for milliseconds in range(1, 1001):
        latencies.add(milliseconds / 1000)
    assert 0.5 <= latencies.percentile(50) <= 0.51
    assert 0.99 <= latencies.percentile(99) <= 0.99 * 1.02
