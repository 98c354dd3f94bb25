"""Noticing a tool that the step runs for the model without making a call.

A later pass would run it again, so it stops before it hands over the reply that asks for it.
"""

from collections.abc import Iterator
from typing import Any

from affidavit.actors.executors.step_api import Step
from affidavit.contracts.budgets import LONGEST_LABEL
from affidavit.contracts.vocabulary import Effect
from affidavit.integrations.clients.exchange import Exchange
from affidavit.integrations.meter.api import Body, dicts_in, part_of
from affidavit.integrations.meter.calls import ModelCalls

_IN_A_REPLY = (
    *("body", "data", "response", "choices", "message", "delta", "tool_calls"),
    *("output", "item", "content", "content_block"),
)
_ANSWERS = ("tool_call_id", "call_id", "tool_use_id")


class ToolResults:
    """Pairs each tool that a reply asks for with a recorded call that follows it.

    A tool that the step lists under that name is always recorded. Any other counts as recorded only
    if a call follows whose name the model wasn't offered, and which is no listed read: a function
    may read and then pay.
    """

    def __init__(self) -> None:
        self._open: dict[str, tuple[str, int]] = {}
        """By the model's id for it, a tool's name, and how many calls came before it was asked."""
        self._taken: set[int] = set()
        self._unrecorded: set[str] | None = None

    def check_reply(
        self, step: Step, exchange: Exchange, reply: Any, calls: ModelCalls
    ) -> str | None:
        """Note the tools that a reply asks for. Gives the reason to stop, if there is one."""
        for asked, name in _tools_asked(reply):
            is_listed = any(tool.spec.name == name for tool in step.tools)
            if is_listed or name in calls.meter.inline:
                continue
            if step.is_sample:
                return (
                    f"The model's reply asks for {name!r}, which is no tool of the step, so an "
                    "experiment can't keep it from running. Make it an af.tool of that name, or "
                    "name it in govern(client, inline=[...]) if it is safe to run"
                )
            if name not in _offered(exchange.body):
                continue
            if self._unrecorded is None:
                self._unrecorded = step.unrecorded_tools()
            if name in self._unrecorded and (step.is_replay or not exchange.sent):
                return (
                    f"The model's reply asks for {name!r}, which this run has run before without "
                    "recording a call, so it would run again. Name it in govern(client, "
                    "inline=[...]) if that is safe. For new runs, make it an af.tool"
                )
            self._open[asked] = name, len(step.calls_asked)
        return None

    def unrecorded_in(self, step: Step, body: Body) -> tuple[str, ...]:
        """The tools whose results this request sends back, with no call on record for them."""
        if not self._open:
            return ()
        items = dicts_in([body.get("messages"), body.get("input")], ("content",))
        ids = (str(item.get(key)) for item in items if not _is_asking(item) for key in _ANSWERS)
        results = [self._open.pop(asked) for asked in ids if asked in self._open]
        harmless = {tool.spec.name for tool in step.tools if tool.spec.effect is not Effect.WRITE}
        others = harmless | _offered(body) if results else set()
        return tuple(sorted({name for name, at in results if not self._take(step, at, others)}))

    def _take(self, step: Step, since: int, others: set[str]) -> bool:
        """Claim the first unclaimed call after `since` whose tool is not among `others`."""
        for index, asked in enumerate(step.calls_asked[since:], since):
            if asked not in others and index not in self._taken:
                self._taken.add(index)
                return True
        return False


def _tools_asked(reply: Any) -> Iterator[tuple[str, str]]:
    for part in filter(_is_asking, dicts_in(reply, _IN_A_REPLY)):
        asked, name = part.get("call_id") or part.get("id"), _name_of(part)
        if asked and name and name.isprintable() and len(name) <= LONGEST_LABEL:
            yield str(asked), name


def _is_asking(part: Body) -> bool:
    return "function" in part or part.get("type") in (
        *("custom", "custom_tool_call", "function_call", "tool_use"),
    )


def _name_of(part: Body) -> str | None:
    name = (part_of(part, "function") or part_of(part, "custom") or part).get("name")
    return name if isinstance(name, str) else None


def _offered(body: Body) -> set[str]:
    """The names of the tools in a request. A model may make up another, and then none runs."""
    items = dicts_in(body.get("input"), ())
    tools = dicts_in([body.get("tools"), *(item.get("tools") for item in items)], ("tools",))
    return {name for tool in tools if (name := _name_of(tool))}
