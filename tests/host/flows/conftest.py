import sys
import textwrap

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files under a working directory, and undoes what importing them leaves behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    for name, module in list(sys.modules.items()):
        # Another test's `shop.py` would keep its name, and this test's would be loaded twice.
        if (getattr(module, "__dict__", {}).get("__file__") or "").startswith(str(tmp_path.parent)):
            del sys.modules[name]
    before = set(sys.modules)
    yield write
    for name in set(sys.modules) - before:
        if str(tmp_path) in (vars(sys.modules[name]).get("__file__") or ""):
            del sys.modules[name]
