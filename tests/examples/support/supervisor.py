"""Serves the app in the working directory on the socket whose descriptor it is given.

At each line of input it kills the server with SIGKILL and starts another. They are forked, since
importing the libraries anew would take most of a test's time.
"""

import gc
import importlib
import os
import signal
import sys
import time
from contextlib import contextmanager

import uvicorn

sys.path.insert(0, os.getcwd())

import shop
from app import app

database = shop.database


@contextmanager
def slow_to_answer():
    """So that many kills fall between a change to the shop and its receipt."""
    with database() as db:
        yield db
    time.sleep(0.1)


shop.database = slow_to_answer

# What each server would otherwise import for itself, or walk at each collection.
importlib.import_module("genai_prices.data")
gc.freeze()

while True:
    if (server := os.fork()) == 0:
        uvicorn.run(app, fd=int(sys.argv[1]), log_level="warning")
        os._exit(1)
    line = sys.stdin.readline()
    os.kill(server, signal.SIGKILL)
    _, status = os.waitpid(server, 0)
    assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL, "it had stopped by itself"
    if not line:
        break
