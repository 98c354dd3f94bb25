"""`ctx.run`: a child flow, which has a path of its own under the code that runs it."""

from collections.abc import Mapping
from functools import partial

from affidavit.actors.executors.artifacts import StepArtifacts
from affidavit.actors.executors.call_site import CallSite, callers_context
from affidavit.actors.executors.calls.authority import (
    check_authority,
    check_may_write,
    noting_refusals,
)
from affidavit.actors.executors.calls.open_call import OpenCall
from affidavit.actors.executors.divergence import diverge
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.offload import are_large, offload
from affidavit.actors.resolution import Resolvable, resolve
from affidavit.actors.usercode.cancellation import raise_if_cancelled
from affidavit.actors.usercode.containment import Error, Value
from affidavit.contracts.artifacts.inputs import admit
from affidavit.contracts.artifacts.records import artifact_id, artifact_run_id
from affidavit.contracts.matching.incoming import IncomingCall
from affidavit.contracts.names import CHILD_SEGMENT, branch_path, parent
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.changes import DRIFT_CODES
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.events import Admission
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.summaries.runs import refs_of_run, run_of
from affidavit.contracts.values.codec import is_large
from affidavit.contracts.values.jsontext import digest
from affidavit.contracts.vocabulary import Effect


async def run_child(site: CallSite, flow: Resolvable, inputs: Mapping[str, object]) -> Run:
    """The child runs to its end even if the caller stops waiting, and the step waits for it."""
    await check_authority(site)
    step_pass, token = site.step_pass, site.step_pass.token
    overlooked = DRIFT_CODES if step_pass.replaying else ()
    program = await resolve(flow, token.tenant, inputs, overlooked, limits=step_pass.limits)
    inputs = await StepArtifacts(site).as_stored(inputs, program)
    pack = step_pass.packed
    admitted = partial(admit, program, inputs, pack, step_pass.limits, token.visibility)
    admission, payloads = await offload(is_large(inputs), admitted)
    step_pass.warn_of_redactions("a child flow's input", *payloads)
    child = _Child(site, program, admission, payloads)
    if not child.is_on_record():
        # Nothing stops a child, so code that is being cancelled must not start one.
        await raise_if_cancelled()
    run: Run = await child.result()
    return run


class _Child(OpenCall):
    """Its path comes from its name and inputs, so children can be started in any order."""

    def __init__(
        self, site: CallSite, program: Program, admission: Admission, payloads: tuple[Payload, ...]
    ) -> None:
        self._program, self._admission, self.payloads = program, admission, payloads
        effects = {tool.effect for step in program.plan.manifest.tool_users for tool in step.tools}
        self._writes, self._what = Effect.WRITE in effects, f"child flow {admission.name!r}"
        if self._writes:
            with noting_refusals(site, self._what):
                check_may_write(site, self._what)
                site.before_write(self._what)
        incoming = IncomingCall(
            path=site.path,
            counts=site.visit.counts,
            tool=CHILD_SEGMENT,
            digest=digest([admission.name, admission.inputs_digest])[:16],
            effect=None,
            # Any step of a session's run may append, which its plan doesn't show.
            child_has_effects=bool(effects - {Effect.READ} or site.step_pass.token.run.session),
        )
        super().__init__(site, incoming)

    def is_on_record(self) -> bool:
        incoming = self.incoming
        number = incoming.counts.peek(incoming.tool, incoming.digest)
        path = branch_path(incoming.path, incoming.tool, incoming.digest, number)
        return self.driver.matcher.has_path(path)

    async def send(self, pending: PendingCall) -> m.Ruling | Value | Error:
        step_pass, token, path = self.step_pass, self.step_pass.token, self.incoming.key
        for outer in pending.lineage() if self._writes else ():
            outer.writes_inside[path] = None
        reply: Reply[Record | m.Parked | m.Unrecorded] = Reply()
        step_pass.unsent_payloads += self.payloads
        request = m.RunChild(token, path, self._program, self._admission, callers_context(), reply)
        askers = step_pass.services.child_askers
        askers[token.key, path] = self
        try:
            await self.site.tell_planner(request)
            with noting_refusals(self.site, self._what):
                record = await reply.wait()
        except Refusal as refusal:
            return Error(refusal)
        finally:
            if askers.get((token.key, path)) is self:
                del askers[token.key, path]
        if isinstance(record, m.Unrecorded):
            changed = f"The plan of {self._what} has changed. Run `affidavit upgrade FLOW`, "
            changed += "restore it, or fork the run"
            await diverge(step_pass, None, None, because=changed)
        if not isinstance(record, Record):
            return record if isinstance(record, m.Parked) else m.Parked()
        stored = await step_pass.services.store.fetch(token.key, refs_of_run(record, path))
        outputs = (s for s, state in record.steps.items() if state.output and parent(s) == path)
        owner = artifact_run_id(token.run_id, token.run)
        step_pass.cites.update({artifact_id(owner, step): None for step in outputs})
        run = partial(run_of, record, stored, flow=path, types=self._program.types, to_parent=True)
        return Value(await offload(are_large(stored.values()), run))
