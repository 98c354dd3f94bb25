"""Recorded calls as checks and guards see them."""

from collections.abc import Mapping, Sequence

from affidavit.actors.aside import are_large, aside
from affidavit.actors.custody import Custody
from affidavit.contracts.calls import Call, Calls
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.program import GrantedTool
from affidavit.contracts.reading.arguments import read_arguments, read_result
from affidavit.contracts.reading.details import read_detail
from affidavit.contracts.record.events import CallState
from affidavit.contracts.vocabulary import Visibility


async def seen_calls(
    custody: Custody, tenant: str, states: Sequence[CallState], tools: Mapping[str, GrantedTool]
) -> Calls:
    refs = (ref for s in states for ref in (s.call.arguments, s.result, s.error))
    payloads = await custody.fetch(tenant, refs)
    seen = (_seen(state, tools.get(state.call.tool), payloads) for state in states)
    return await aside(are_large(payloads.values()), lambda: Calls(seen))


def _seen(state: CallState, granted: GrantedTool | None, payloads: Mapping[Ref, bytes]) -> Call:
    tool = granted.tool if granted else None
    result = None
    if state.result is not None:
        result = read_result(payloads[state.result], tool, by_person=state.by is not None)
    return Call(
        tool=state.call.tool,
        effect=state.call.effect,
        arguments=read_arguments(payloads[state.call.arguments], tool),
        result=result,
        status=state.status,
        error=read_detail(payloads, state.error, Visibility.OPERATOR),
    )
