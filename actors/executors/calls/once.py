"""A call's part in `once_per`: its key, and waiting for the store to say who holds that."""

from functools import partial

import anyio
from attrs import evolve

from affidavit.actors.executors.bound_call import BoundCall
from affidavit.actors.executors.calls.tool_runner import ToolRunner
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.contracts.limits import KEY_WAIT_SECONDS
from affidavit.contracts.once.keys import key_hash
from affidavit.contracts.once.table import Lookup, Next, next_for
from affidavit.contracts.payloads import Payload
from affidavit.contracts.values.jsontext import digest, loads
from affidavit.contracts.vocabulary import KeyState


def once_key(tenant: str, bound: BoundCall) -> m.OnceKey | None:
    """It is of the arguments that would be sent, so it follows a person's edit."""
    if (rule := bound.tool.once_per) is None:
        return None
    key = key_hash(tenant, bound.tool.spec.name, bound.rule_call(rule)())
    preset = loads(bound.preset.data) if bound.preset else None
    return m.OnceKey(key, digest([key, loads(bound.sent.data), preset]))


class KeyWait:
    """For one proposal. It waits in the pass for a write in flight, but only for so long."""

    def __init__(self, runner: ToolRunner) -> None:
        self._runner, self._step_pass = runner, runner.step_pass
        self._run = runner.step_pass.token.key
        self._deadline = anyio.current_time() + KEY_WAIT_SECONDS

    async def after(self, claimed: m.Claimed, proposal: m.ProposeCall) -> m.ToPlanner | None:
        """What to tell the planner next, with the reply of `proposal`. `None` if it was stopped."""
        found, result = await claimed.found.wait(), None
        assert found is not None
        following = next_for(found, self._run[1], proposal.call, claimed.claim)
        is_under_way = found.live and found.holder.state == KeyState.HELD
        if following is Next.WAIT and is_under_way and await self._changes(claimed, found):
            return proposal
        if following is Next.REUSE and (result := await self._result(found)) is None:
            found = evolve(found, erased=True)
        if self._runner.pending.is_stopped:
            return None
        return m.KeyFound(
            self._step_pass.token, proposal, claimed.claim, claimed.seq, found, result
        )

    async def _changes(self, claimed: m.Claimed, found: Lookup) -> bool:
        changed: Reply[Lookup | None] = Reply()
        request = sm.FindKey(self._run[0], claimed.claim.key, changed, found.holder)
        await self._step_pass.services.planner.send(m.PassOn(request))
        with self._runner.pending.canceller.scope(), anyio.CancelScope(deadline=self._deadline):
            await changed.wait()
        is_in_time = anyio.current_time() < self._deadline
        return changed.answered and is_in_time and not self._runner.pending.is_stopped

    async def _result(self, found: Lookup) -> Payload | None:
        """This run stores its own copy, with the secrets that it knows masked too."""
        if (ref := found.holder.result) is None:
            return None
        fetch = partial(sm.Fetch, self._run[0], frozenset({ref}), from_disk=True)
        data = (await self._step_pass.services.store.ask(self._run, fetch)).get(ref)
        return None if data is None else self._step_pass.redactor.pack(data)
