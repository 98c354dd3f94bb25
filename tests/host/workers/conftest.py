import pytest


@pytest.fixture
def world(tmp_path):
    """A folder in which tools, in whatever process, leave a line for each thing that they do."""
    (folder := tmp_path / "world").mkdir()
    return str(folder)
