"""The DuckDB shell isn't a test dependency, so the same engine's Python package stands in."""

import os
import sys
from pathlib import Path

import pytest

from tests.docs.running import around
from tests.docs.shop import record_a_run

SHELL = f"""#!{sys.executable}
import sys, duckdb
_, flag, file, query = sys.argv
assert flag == "-readonly" and duckdb.connect(file, read_only=True).sql(query).fetchall()
"""


@around("duckdb -readonly")
async def _(page, block):
    await record_a_run()
    Path("duckdb").write_text(SHELL)
    Path("duckdb").chmod(0o700)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
        await block()
