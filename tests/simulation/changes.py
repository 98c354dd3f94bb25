"""A change to a flow's code, made for one resume or one replay."""

from attrs import evolve, frozen

from tests.simulation.episodes import SPARE_WRITE


@frozen
class Change:
    kind: str
    """`drop`, `alter`, `add` a write after it, `swap` it with the next, or `rebind` a partial."""
    target: str
    """The name of a call or a pause."""


def changed(body, change):
    names = [getattr(action, "name", None) for action in body]
    if change is None or change.target not in names:
        return body
    place = names.index(change.target)
    before, action, after = body[:place], body[place], body[place + 1 :]
    match change.kind:
        case "drop":
            return (*before, *after)
        case "alter":
            return (*before, evolve(action, alias=f"{action.name} altered"), *after)
        case "add":
            return (*before, action, SPARE_WRITE, *after)
        case "swap":
            return (*before, after[0], action, *after[1:])
    return body
