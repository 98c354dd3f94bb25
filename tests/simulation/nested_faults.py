"""Faults in the recovery of a write inside another tool."""

from affidavit.actors.executors.calls.recovery import Recovery
from affidavit.actors.executors.step_pass import StepPass
from affidavit.actors.planner.call_gate import CallGate


def resend_a_tool_while_its_writes_go_on(patch):
    async def wait_for_work_inside(*_):
        pass

    patch.setattr(StepPass, "wait_for_work_inside", wait_for_work_inside)
    patch.setattr(StepPass, "follow_ups_under", lambda *_: {})
    patch.setattr(CallGate, "_may_resend", lambda gate, call: gate._tool(call).spec.idempotent)


def recover_from_the_state_that_the_pass_began_with(patch):
    real = Recovery.recover

    async def recover(recovery):
        recovery._step_pass.recovered.clear()
        return await real(recovery)

    patch.setattr(Recovery, "recover", recover)


CAUGHT_ON = (
    (resend_a_tool_while_its_writes_go_on, "threads", "twin sent", 18),
    (resend_a_tool_while_its_writes_go_on, "trio", "unexpected error", 26),
    (recover_from_the_state_that_the_pass_began_with, "trio", "unexpected error", 11),
)
"""The backend, the rule that is broken, and a seed that is known to show it."""
