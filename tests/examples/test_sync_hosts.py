import runpy

import pytest

from tests.paths import ROOT

HOSTS = ROOT / "examples" / "hosts"


@pytest.fixture
def output_of(store, monkeypatch, capsys):
    monkeypatch.setenv("AFFIDAVIT_STORE", str(store))

    def run(name):
        runpy.run_path(str(HOSTS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_threaded_host_sends_a_repeated_request_once(output_of):
    output = output_of("threaded_host.py")
    assert output.count("sending the invoice for A-1") == 1
    assert output.splitlines()[-3:] == ["A-1: accepted", "A-2: accepted", "A-1: accepted"]


def test_the_trio_host_asks_only_for_the_large_refund(output_of):
    lines = output_of("trio_host.py").splitlines()
    assert [line for line in lines if "request" in line] == ["A-2: request.opened refund"]
    assert {"A-1: accepted, refunded 4900 cents", "A-2: accepted, refunded 25000 cents"} < {*lines}
