"""A page that updates by itself leaves the reader where they are."""

import threading

import affidavit as af
from tests.host.ui import flows


def test_a_running_conversation_stays_put_as_it_grows(page, expect, viewer, host):
    turns, flow = threading.Semaphore(1), af.Flow("talking")

    @af.tool(effect="model")
    def chat(messages: list) -> dict:
        assert turns.acquire(timeout=100)
        return {"role": "assistant", "content": f"Reply to {len(messages)}"}

    @flow.step(tools=[chat])
    def talk() -> None:
        messages = [{"role": "user", "content": f"{n} " + "word " * 200} for n in range(30)]
        for _ in range(3):
            messages.append(chat(list(messages)))

    url = viewer()
    host.start(flow)
    page.goto(f"{url}run?id=last")
    host.run(flows.asking())
    box = page.locator(".talk > .scroll")
    expect(box).to_contain_text("Reply to 30")
    if not box.is_visible():
        page.locator("details.step > summary").click()
    message = box.locator("details").nth(9)
    message.locator("summary").click()
    message.locator("p").evaluate("one => getSelection().selectAllChildren(one)")
    where = "one => [one.scrollTop, getSelection().toString().slice(0, 6), one.offsetHeight]"
    before = box.evaluate(where)
    assert before[0] > 0 and before[1] == "9 word"

    for words in "Reply to 31", "Reply to 32":
        turns.release()
        expect(box).to_contain_text(words)
        expect(message).to_have_attribute("open", "")
        assert box.evaluate(where) == before
    expect(page.locator("#status h1")).to_contain_text("accepted")
    assert box.evaluate(where) == before
