"""How much of a run to show, and the warning that goes wherever an unsafe run is shown."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from attrs import define
from rich.text import Text
from rich.tree import Tree

from affidavit.cli.terminal import line
from affidavit.contracts.phrases import PREVIEW_LENGTH, counted, shortened
from affidavit.contracts.results import Run
from affidavit.contracts.vocabulary import Mode

_T = TypeVar("_T")
ROWS = 12
"""A list up to this long is shown whole."""
ENDS = 3
UNSAFE_STYLE = "bold red"


@define
class Brevity:
    """Shortens values and lists unless `everything` is asked for, and remembers if it did."""

    everything: bool
    left_out: bool = False

    @property
    def most_names(self) -> int | None:
        return None if self.everything else 4

    def cut(self, text: str, length: int = PREVIEW_LENGTH) -> str:
        return text if self.everything else shortened(text, length)

    def row(self, text: Text) -> Text:
        """Kept to one line of the terminal."""
        text.no_wrap = not self.everything
        text.overflow = "fold" if self.everything else "ellipsis"
        return text

    def add_some(
        self,
        branch: Tree,
        items: Sequence[_T],
        noun: str,
        label: Callable[[_T], Text],
        *,
        urgent: Callable[[_T], bool] = lambda _: False,
        notable: Callable[[_T], bool] = lambda _: False,
    ) -> list[tuple[_T, Tree]]:
        """Add both ends of a long list, its urgent items and then its notable ones."""
        added = []
        previous = -1
        for index in self._chosen(items, urgent, notable):
            if index > previous + 1:
                self.left_out = True
                branch.add(Text(f"… {counted(index - previous - 1, f'more {noun}')}", "dim"))
            added.append((items[index], branch.add(label(items[index]))))
            previous = index
        return added

    def _chosen(
        self, items: Sequence[_T], urgent: Callable[[_T], bool], notable: Callable[[_T], bool]
    ) -> Sequence[int]:
        every = range(len(items))
        if self.everything or len(items) <= ROWS:
            return every
        wanted = [index for test in (urgent, notable) for index in every if test(items[index])]
        chosen = {*every[:ENDS], *list(dict.fromkeys(wanted))[:ROWS], *every[-ENDS:]}
        # A line that stands for one item saves nothing.
        return sorted(chosen | {index + 1 for index in chosen if index + 2 in chosen})


def unsafe_warning(run: Run) -> str | None:
    if run.mode is not Mode.UNSAFE:
        return None
    return next((text for text in run.warnings if text.startswith("UNSAFE")), "UNSAFE")


def unsafe_view(run: Run, *, named: bool = False) -> Iterator[Text]:
    """`named` is for a view of several runs."""
    if warning := unsafe_warning(run):
        yield line(f"{run.id}  {warning}" if named else f"  {warning}", UNSAFE_STYLE)
