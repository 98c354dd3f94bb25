from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PATHS, anchors_of, links_of
from tests.paths import ROOT


def broken_links(path):
    for link in links_of(path):
        parts = urlsplit(link)
        if not (parts.scheme or parts.netloc):
            target = path.parent / unquote(parts.path) if parts.path else path
            anchor = unquote(parts.fragment)
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                yield link


@pytest.mark.parametrize(
    "path", [*PATHS, *ROOT.glob("examples/*/*.md")], ids=lambda path: path.name
)
def test_every_relative_link_leads_to_a_file_and_a_heading(path):
    assert list(broken_links(path)) == []


def test_a_missing_file_image_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# It's `here`\n\n[a](#its-here) [b](page.md#gone) ![c](gone.png)\n\n"
        "| Page |\n|---|\n| [d](gone.md) [e](https://example.com/gone) |\n"
    )
    assert list(broken_links(page)) == ["page.md#gone", "gone.png", "gone.md"]
