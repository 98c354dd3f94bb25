"""Filling the templates. Whatever they print is escaped, and has its control characters spelled."""

import json
from base64 import b64encode
from datetime import UTC, datetime
from functools import cache, partial
from hashlib import sha256
from importlib.resources import files
from typing import Any

import anyio
import jinja2
from markupsafe import Markup

from affidavit.contracts import phrases
from affidavit.contracts.names import step_name
from affidavit.contracts.results import Answer
from affidavit.ui import addresses
from affidavit.ui.cards import card
from affidavit.ui.conversations import pieces, raw_text

_LOOKS = {
    word: look
    for look, words in {
        ("good", "✓"): "accepted finished returned passed acceptable acceptable_with_warnings "
        "same better",
        ("bad", "✗"): "rejected failed cancelled denied unacceptable worse changed",
        ("doubt", "!"): "child_failed",
        ("doubt", "?"): "non_certifiable unknown error unstable inconclusive",
        ("open", "●"): "running sent retrying",
        ("open", "‖"): "waiting interrupted suspended requested escalated",
    }.items()
    for word in words.split()
}


@cache
def style() -> str:
    return _joined("base.css", "lists.css", "run.css", "requests.css", "comparisons.css")


@cache
def script() -> str:
    return _joined("requests.js", "app.js")


def _joined(*names: str) -> str:
    folder = files("affidavit.ui").joinpath("static")
    return "\n".join(folder.joinpath(name).read_text(encoding="utf-8") for name in names)


def _shown(value: object) -> object:
    if isinstance(value, Markup):
        return value
    return "" if value is None else phrases.harmless(str(value), keep="\n\t")


def _moment(at: datetime) -> str:
    return at.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S")


def who_and_how(answer: Answer) -> str:
    return f"{answer.by} {phrases.answered(answer)} at {_moment(answer.at)} UTC"


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("affidavit.ui"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {
        "link": addresses.link,
        "call_link": addresses.call_link,
        "step_link": addresses.step_link,
        "anchor": addresses.anchor,
        "wholes": addresses.Wholes,
        "pieces": pieces,
        "raw_text": raw_text,
        "look": lambda word: _LOOKS.get(word, ("idle", "○")),
        "card": card,
        "amount": phrases.amount,
        "style": Markup(style()),
        "style_hash": b64encode(sha256(style().encode()).digest()).decode(),
    }
    environment.filters |= {
        "exact": partial(phrases.exact, indent=2),
        "inline": phrases.exact,
        "moment": _moment,
        "step_name": step_name,
        "quoted": json.dumps,
        "number": "{:,}".format,
        "words": lambda name: str(name).replace("_", " "),
        **{
            name: getattr(phrases, name)
            for name in ("answered", "counted", "dollars", "duration", "keywords", "shortened")
        },
    }
    return environment


def compile_templates() -> None:
    """So that no page's first reader waits for it."""
    for name in _templates().list_templates():
        _templates().get_template(name)


async def render(template: str, *, served: bool = True, visit: object = None, **values: Any) -> str:
    """In a thread: this process may hold the store, and then hosts wait on its loop."""
    page = _templates().get_template(f"{template}.html")
    return await anyio.to_thread.run_sync(partial(page.render, values, served=served, visit=visit))
