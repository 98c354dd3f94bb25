"""A quote opens its passage, in the research example."""

import re
import runpy

from tests.host.ui.flows import MARKUP
from tests.paths import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples/research.py"))
QUOTE = 'A "cycle" in a value\nis refused.'
TEXT = f"Café naïve, über alles.\n\nFirst {MARKUP} here. {QUOTE} Then more.\n\nNothing else.\n"


def test_a_quote_in_the_answer_opens_its_passage_at_its_bytes(page, expect, viewer, host, tmp_path):
    (folder := tmp_path / "docs").mkdir()
    (file := folder / "a&b values.md").write_bytes(TEXT.encode())
    (folder / "other.md").write_text("A value is stored.")
    inputs, url = {"question": "cycle value"}, viewer()
    run = host.run(EXAMPLE["research"](folder), inputs)
    assert run.status == "accepted"

    def shows_the_quote():
        expect(page.locator("h1")).to_have_text(file.name)
        assert page.text_content("#passage mark") == QUOTE
        facts = page.text_content("#passage .facts")
        (start, end), (first, last) = (map(int, n) for n in re.findall(r"(\d+) to (\d+)", facts))
        assert file.read_bytes()[first:last].decode() == QUOTE
        assert file.read_bytes()[start:end].decode() == page.text_content("#passage pre")
        assert "It matches its hash" in facts and page.locator("#planted").count() == 0

    page.goto(f"{url}run?id={run.id}&step=answer")
    page.locator(".step[open]").get_by_role("link", name="in a value is refused").click()
    shows_the_quote()
    for holder in (".exactly", "blockquote"):
        page.goto(f"{url}artifact?id={run.id}~answer")
        page.locator(holder).get_by_role("link", name="in a value is refused").click()
        shows_the_quote()
    for holder in (".exactly", "#sources"):
        page.go_back()
        page.locator(holder).get_by_role("link", name="other.md").click()
        expect(page.locator(".passage pre")).to_have_text("A value is stored.")
    address = page.url
    assert page.request.get(address.replace("other.md", "../other.md")).status == 404
    elsewhere = viewer("--tenant", "acme")
    for theirs in (address.removeprefix(url), f"value?id={run.id}~passages&of=payload"):
        assert [page.request.get(at + theirs).status for at in (url, elsewhere)] == [200, 404]

    forged = host.run(EXAMPLE["research"](folder, EXAMPLE["forged_quote"]), inputs)
    page.goto(f"{url}artifact?id={forged.id}~claims")
    expect(page.locator("blockquote")).to_contain_text("This is not in the passage that it cites")
    page.locator("blockquote a").first.click()
    expect(page.locator("#passage")).to_be_visible()
    expect(page.locator("mark")).to_have_count(0)

    host.erase(everything=True, by="ops")
    page.goto(address)
    expect(page.locator("main")).to_contain_text("(erased)")
    assert "is stored" not in page.text_content("main")
    page.goto(f"{url}run?id={run.id}&step=answer")
    expect(page.locator(".step[open] .exactly")).to_contain_text("(erased)")
