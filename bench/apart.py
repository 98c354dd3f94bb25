"""Measuring in a fresh process, so that no figure depends on what ran before it."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

os.environ.update(LANGSMITH_TRACING="false", PYTHONDONTWRITEBYTECODE="")


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def add_folder_option(parser):
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("build/bench"),
        help="for results and scratch stores: it sets the disk measured (default: %(default)s)",
    )


@contextmanager
def scratch(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        yield Path(name).absolute()
