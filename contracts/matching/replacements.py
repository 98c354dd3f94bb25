"""Whether a later write may have been made in the place of one that failed.

Making the failed one anew could then do the same thing twice. A different write is known to be no
replacement only on a branch (a map item, child flow or tool) that had begun by the failure, or if
it is by the same tool in another item of the same map, or if the failure ended its item and the
map had yet to raise it.
"""

from collections.abc import Callable, Iterable, Mapping

from affidavit.contracts.names import lineage, parent
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.record.events import Call, CallState


class Replacements:
    def __init__(
        self,
        states: Iterable[CallState],
        children: Mapping[str, int],
        failed_items: Mapping[str, int],
        counts: Callable[[CallState], bool] = may_have_written,
    ) -> None:
        """The two mappings give the sequence number of each child's start and each map's error.

        `counts` picks the later calls to look for, if they are other than writes.
        """
        self._failed_items = failed_items
        self._children = children
        self._began: dict[str, int] = {}
        self._last_same: dict[tuple[str, str], int] = {}
        self._last_on: dict[str, int] = {}
        self._branches: dict[str, dict[str, dict[tuple[str, str], int]]] = {}
        """By path, then by branch: when each step's each tool last wrote in that branch."""
        self._latest: dict[tuple[str, str, str, bool], int] = {}
        for path, opened in children.items():
            self._begin(path, opened)
        for state in states:
            asked = state.asked or state.opened
            self._begin(state.call.path, asked)
            if counts(state):
                self._add_write(state.call, asked)

    def replaced(self, failed: CallState, later_maps: Iterable[str] = ()) -> bool:
        """`later_maps` are branches that are known to be of another map than the failure's."""
        call, since = failed.call, failed.closed
        if self._last_same.get((call.tool, call.digest), 0) > since:
            return True
        for path in lineage(call.path):
            latest = self._latest_branch(path, call, beneath=path == call.path)
            if max(latest, self._last_on.get(path, 0)) > since:
                return True
            since = max(since, self._failed_items.get(path, 0))
        return any(
            self._began[branch] > since
            for branch in later_maps
            if branch in self._branches.get(parent(branch), ())
        )

    def _latest_branch(self, path: str, failed: Call, *, beneath: bool) -> int:
        """The latest moment at which a branch of `path` could have been begun as a fallback."""
        key = path, failed.step, failed.tool, beneath
        if key not in self._latest:
            moments = [0]
            for branch, tools in self._branches.get(path, {}).items():
                if beneath and branch not in self._children:
                    moments += tools.values()
                elif beneath or tools.keys() - {(failed.step, failed.tool)}:
                    moments.append(self._began[branch])
            self._latest[key] = max(moments)
        return self._latest[key]

    def _begin(self, path: str, seq: int) -> None:
        for outer in lineage(path):
            self._began[outer] = min(seq, self._began.get(outer, seq))

    def _add_write(self, call: Call, seq: int) -> None:
        same, by = (call.tool, call.digest), (call.step, call.tool)
        self._last_same[same] = max(seq, self._last_same.get(same, 0))
        self._last_on[call.path] = max(seq, self._last_on.get(call.path, 0))
        for branch in filter(None, lineage(call.path)):
            tools = self._branches.setdefault(parent(branch), {}).setdefault(branch, {})
            tools[by] = max(seq, tools.get(by, 0))
