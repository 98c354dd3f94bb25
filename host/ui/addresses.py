"""Links between pages, and to places within a run's page. All are relative, so none has a token."""

from hashlib import sha256
from urllib.parse import urlencode

from attrs import frozen


def link(page: str, /, **query: object) -> str:
    """`None` is left out, and a list gives its name once for each item."""
    given = {name: value for name, value in query.items() if value is not None}
    return f"./{page}?{urlencode(given, doseq=True)}".removesuffix("?")


def anchor(kind: str, *names: str) -> str:
    """An element's id that is the same on each load, whatever else the run has done since."""
    digest = sha256("\n".join(names).encode(errors="replace")).hexdigest()
    return f"{kind}-{digest[:12]}"


def call_link(run_id: str, call_id: str) -> str:
    """To the page of the timeline that holds the call, with it and all around it open."""
    return f"{link('run', id=run_id, call=call_id)}#call-{call_id}"


def step_link(run_id: str, step: str, **query: object) -> str:
    return f"{link('run', id=run_id, step=step, **query)}#{anchor('step', step)}"


@frozen
class Wholes:
    """Where the values of a run or an artifact can be had in full, as `pages/value.py` names them.

    It gives what the macros of `values.html` take as `whole`: an address, `True` for a value that
    is not to be cut, or `None` for one that is cut with nowhere to go.
    """

    id: str | None = None
    """`None` in a file."""
    uncut: bool = False

    def __call__(self, of: str, key: object = None) -> str | bool | None:
        if self.id is None:
            return self.uncut or None
        return link("value", id=self.id, of=of, key=key)

    def within(self, other_id: str) -> "Wholes":
        """The same for a child flow, or an artifact."""
        return self if self.id is None else Wholes(other_id)
