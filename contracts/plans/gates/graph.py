"""Putting steps in order, and finding the cycles that prevent it."""

from collections.abc import Mapping, Sequence


def ordered(parents: Mapping[str, Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    """Every id after its parents, otherwise as given, and the cycles met on the way.

    In a cycle each id waits for the next, and the last for the first. Cycles that close on a
    step of an earlier one are left out, so that one tangle isn't reported many times.
    """
    done: dict[str, None] = {}
    cycles: list[list[str]] = []
    tangled: set[str] = set()
    for start in parents:
        if start in done:
            continue
        path, depth, pending = [start], {start: 0}, [iter(parents[start])]
        while path:
            parent = next(pending[-1], None)
            if parent is None:
                pending.pop()
                del depth[path[-1]]
                done[path.pop()] = None
            elif parent in depth:
                if parent not in tangled and path[-1] not in tangled:
                    cycles.append(path[depth[parent] :])
                    tangled.update(cycles[-1])
            elif parent not in done:
                depth[parent] = len(path)
                path.append(parent)
                pending.append(iter(parents[parent]))
    return list(done), cycles
