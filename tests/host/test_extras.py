"""The advice for a missing extra names the place that Affidavit was installed from."""

import json
from importlib import metadata

import pytest

from affidavit.extras import MissingExtra, needs

GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc"}}
ORIGINS = [
    ("{uri}", {"dir_info": {}}, "'{path}[ui]'"),
    ("{uri}", {"dir_info": {"editable": True}}, "-e '{path}[ui]'"),
    ("{uri}/deleted.whl", {"archive_info": {}}, "'PATH[ui]'"),
    ("https://a.example/a.whl", {"archive_info": {}}, "'affidavit[ui] @ https://a.example/a.whl'"),
    ("https://a.example/a", GIT, "'affidavit[ui] @ git+https://a.example/a@abc'"),
    ("file:///a.git", GIT, "'affidavit[ui] @ git+file://localhost/a.git@abc'"),
    (None, {}, "'PATH[ui]'"),
]


@pytest.mark.parametrize(("url", "details", "target"), ORIGINS)
def test_the_command_works_from_any_folder(tmp_path, monkeypatch, url, details, target):
    (folder := tmp_path / "my clone").mkdir()
    if url:
        origin = {"url": url.format(uri=folder.as_uri()), **details}
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(
        metadata, "distributions", lambda name: [metadata.Distribution.at(tmp_path)]
    )
    with pytest.raises(MissingExtra) as refused:
        needs("not_installed", "ui")
    assert f"`pip install {target.format(path=folder)}`" in refused.value.message
