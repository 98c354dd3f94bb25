import json
import shutil
import subprocess
from contextlib import ExitStack

import pytest

import affidavit as af
from tests.processes import python

QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@pytest.fixture
def host(store):
    with af.open_sync_runtime(store) as runtime:
        yield runtime


@pytest.fixture
def viewer(store):
    """Starts `affidavit ui` on the store, and gives its address."""
    with ExitStack() as processes:

        def start(*options):
            command = ("-m", "affidavit", "ui", "--json", "--store", store, "--by", "ops", *options)
            process = processes.enter_context(python(*command, stdout=subprocess.PIPE))
            printed = ""
            while not printed.rstrip().endswith("}"):
                printed += (line := process.stdout.readline())
                assert line, "the viewer ended"
            return json.loads(printed)["url"]

        yield start


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def new_page(browser, viewer):
    """Each fails the test at any console error or dialog, or a request that leaves loopback.

    They close before `viewer` stops, since a run's page keeps asking it.
    """
    problems = []

    def check(request):
        if not request.url.startswith(("http://127.0.0.1:", "file:", "data:")):
            problems.append(request.url)

    def open_page(**options):
        page = contexts.enter_context(browser.new_context(**options)).new_page()
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("request", check)
        return page

    with ExitStack() as contexts:
        yield open_page
    assert problems == []


@pytest.fixture
def page(new_page):
    return new_page()


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect
