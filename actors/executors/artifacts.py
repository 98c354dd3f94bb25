"""`ctx.artifact`, `ctx.evidence`, `ctx.load` and `ctx.compile`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

from attrs import evolve

from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.calls.authority import check_authority
from affidavit.actors.executors.divergence import TEMPORARY_REFUSALS, park_at
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.offload import are_large, offload
from affidavit.actors.redaction import public_name
from affidavit.contracts.artifacts.context.compiler import ContextPackage, Source, compile_context
from affidavit.contracts.artifacts.records import (
    Artifact,
    ArtifactRecord,
    Evidence,
    artifact_at,
    artifact_id,
    artifact_run_id,
    as_evidence,
    not_live,
    split_id,
    with_payload,
)
from affidavit.contracts.names import as_printed, join, parent
from affidavit.contracts.payloads import withheld_for
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record import events as e
from affidavit.contracts.record.state import Product
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.values.codec import decode, decode_plain, is_large, read, write
from affidavit.contracts.values.converter import unstructure
from affidavit.contracts.values.jsontext import digest, loads
from affidavit.contracts.values.placeholders import Withheld
from affidavit.contracts.values.schemas import schema_of, schema_problem
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.vocabulary import Scope, Visibility

Citable: TypeAlias = ArtifactRecord | ContextPackage | str


class StepArtifacts:
    def __init__(self, site: CallSite) -> None:
        self._site = site
        self._step_pass = site.step_pass
        self._token = token = site.step_pass.token
        self._services = site.step_pass.services
        self._run_id = artifact_run_id(token.run_id, token.run)

    async def artifact(
        self,
        value: object,
        *,
        name: str | None,
        sources: Iterable[Citable],
        revises: Citable | None,
        visibility: str,
        role: str | None,
        narrative: str | None,
        scope: Scope = Scope.WORKING,
    ) -> Artifact:
        await self._check_site()
        redactor = self._services.vault.redactor
        if problem := schema_problem(value):
            raise Refusal("artifact.schema", f"The artifact doesn't fit its schema: {problem}.")
        annotation = own_type(value)
        large = is_large(value)
        data = await offload(
            large, partial(write, value, annotation, limits=self._step_pass.limits)
        )
        payload = await self._step_pass.add_payload(data, "an artifact")
        revised = None if revises is None else await self._cite(revises)
        cited = [await self._cite(source) for source in _as_list(sources)]
        narration = (
            await self._step_pass.add_payload(detail_of(narrative), "a narrative")
            if narrative
            else None
        )
        event = e.ArtifactMade(
            "",
            self._token.step,
            payload.ref,
            len(payload.data),
            *schema_of(value),
            scope=scope,
            name=None
            if name is None
            else public_name(redactor, "an artifact's name", as_printed(name)),
            sources=tuple(dict.fromkeys(record.id for record in (*cited, revised) if record)),
            revises=revised.id if revised else None,
            role=None if role is None else public_name(redactor, "a role", as_printed(role)),
            visibility=Visibility.narrowest(visibility, self._token.visibility),
        )
        event = evolve(
            event, path=self._path_for(event), narrative=narration.ref if narration else None
        )
        await self._record(event)
        record = await self._look_up(event.path)
        assert record is not None
        return with_payload(record, await offload(large, partial(read, payload.data, annotation)))

    async def evidence(
        self,
        kind: str,
        *,
        passed: bool,
        artifacts: Iterable[Citable],
        detail: str | None,
        deterministic: bool,
        blocking: bool,
    ) -> Evidence:
        await self._check_site()
        if any(type(flag) is not bool for flag in (passed, deterministic, blocking)):
            raise Refusal("option.invalid", "passed, deterministic and blocking must be bools.")
        about = tuple([(await self._cite(artifact)).id for artifact in _as_list(artifacts)])
        stored_detail = (
            await self._step_pass.add_payload(detail_of(str(detail)), "evidence")
            if detail
            else None
        )
        name = public_name(self._services.vault.redactor, "a kind of evidence", as_printed(kind))
        event = e.EvidenceGiven(
            "",
            self._token.step,
            name,
            passed,
            deterministic,
            about,
            stored_detail.ref if stored_detail else None,
        )
        event = evolve(event, path=self._path_for(event))
        product = await self._record(event, blocking=blocking)
        text = loads(stored_detail.data)["message"] if stored_detail else None
        return as_evidence(self._token.tenant, self._run_id, product, event, text)

    async def load(self, artifact: Citable, annotation: object) -> Artifact:
        await self._check_site()
        record = await self._cite(artifact)
        tree = await self._content(record)
        return with_payload(
            record, decode_plain(tree) if annotation is None else decode(tree, annotation)
        )

    async def as_stored(self, inputs: Mapping[str, object], child: Program) -> dict[str, object]:
        """A child's inputs, with each artifact as the record has it and not as it was handed in."""
        return {
            name: await self.load(given, child.types[name])
            if isinstance(given, ArtifactRecord)
            else given
            for name, given in inputs.items()
        }

    async def compile(
        self,
        limit: int,
        measure: Callable[[str], int] | None,
        inputs: Iterable[str] | None,
        extra: Mapping[str, object],
    ) -> ContextPackage:
        await self._check_site()
        declared = dict(self._step_pass.assignment.values)
        sources, levels = [], []
        for name in declared if inputs is None else _as_list(inputs):
            if name not in declared:
                raise Refusal(
                    "input.unknown",
                    f"Step {self._token.step!r} does not take {name!r}, so it can't compile it."
                    + suggestion(name, declared),
                )
            record = await self._look_up(join(parent(self._token.step), name))
            assert record is not None
            if inputs is not None or record.visibility is not Visibility.SECRET:
                value = decode(
                    await self._content(record), self._step_pass.assignment.program.types[name]
                )
                sources.append(Source(name, record.id, value))
                levels.append(record.visibility)
            else:
                sources.append(Source(name, record.id, Withheld("secret")))
        for name, given in extra.items():
            if isinstance(given, ArtifactRecord):
                loaded = await self.load(given, own_type(getattr(given, "payload", None)))
                sources.append(Source(name, loaded.id, loaded.payload))
                levels.append(loaded.visibility)
            else:
                sources.append(Source(name, None, given))
        package = compile_context(sources, limit=limit, measure=measure)
        made = await self.artifact(
            package,
            name=None,
            sources=[source.artifact_id for source in sources if source.artifact_id],
            revises=None,
            visibility=Visibility.narrowest(*levels),
            role=None,
            narrative=None,
            scope=Scope.CONTEXT,
        )
        compiled: ContextPackage = made.payload
        return evolve(compiled, id=made.id)

    async def _check_site(self) -> None:
        await check_authority(self._site)
        if self._site.call is not None:
            raise Refusal(
                "call.inside_tool",
                f"Tool {self._site.call.tool!r} can't make or read artifacts or evidence, since "
                "it isn't run again in a resume or replay. Return the value to the step.",
            )

    def _path_for(self, event: e.ArtifactMade | e.EvidenceGiven) -> str:
        """A path made from its content, so that a later pass makes the same record again."""
        visit = self._site.visit
        identity = digest(unstructure(event))
        return join(
            event.step, digest([visit.path, identity, visit.counts.take(event.kind, identity)])[:16]
        )

    async def _record(
        self, event: e.ArtifactMade | e.EvidenceGiven, *, blocking: bool = False
    ) -> Product:
        reply: Reply[Product | m.Parked] = Reply()
        await self._site.tell_planner(m.RecordProduct(self._token, event, blocking, reply))
        outcome = await reply.wait()
        if isinstance(outcome, m.Parked):
            self._step_pass.end_with(m.Suspended())
            await self._site.park()
        self._step_pass.cites[artifact_id(self._run_id, event.path)] = None
        if self._site.execution.policy.artifact_paths:
            driver = self._site.execution.drive()
            driver.matcher.made(event.path)
            driver.act()
        return outcome

    async def _look_up(self, path: str) -> ArtifactRecord | None:
        reply: Reply[ArtifactRecord | m.Parked | None] = Reply()
        await self._step_pass.tell_planner(m.FindArtifact(self._token, path, reply))
        outcome = await reply.wait()
        if isinstance(outcome, m.Parked):
            await self._site.park()
        return outcome

    async def _cite(self, given: Citable) -> ArtifactRecord:
        """Look an artifact up and add it to what the step cites. Refuses an unknown one."""
        wanted = given if isinstance(given, str) else getattr(given, "id", None)
        if not isinstance(wanted, str) or not wanted.isprintable():
            raise Refusal("artifact.unknown", f"{given!r:.80} is not an artifact or the id of one.")
        run_id, path = split_id(wanted)
        if run_id == self._run_id:
            record = await self._look_up(path)
        else:
            other = await self._services.store.record(self._token.key, run_id)
            record = artifact_at(other, path) if other else None
            if other and record:
                self._step_pass.unsent_events += not_live(wanted, other.started.mode)
        if record is None or record.id != wanted:
            raise Refusal(
                "artifact.unknown", f"Tenant {self._token.tenant!r} has no artifact {wanted!r}."
            )
        if run_id != self._run_id:
            self._step_pass.unsent_events.append(e.Cited(wanted))
        self._step_pass.cites[wanted] = None
        return record

    async def _content(self, record: ArtifactRecord) -> Any:
        mine = record.run_id == self._run_id
        if record.visibility is Visibility.SECRET or (
            record.visibility is Visibility.FLOW and not mine
        ):
            raise Refusal(
                "artifact.withheld",
                f"The visibility of artifact {record.id} is {record.visibility}, so this step "
                "can't read or compile it.",
            )
        try:
            payloads = await self._services.store.fetch(self._token.key, [record.content_hash])
        except Refusal as refusal:
            if refusal.code in TEMPORARY_REFUSALS:
                await park_at(self._site, refusal)
            raise
        tree = await offload(
            are_large(payloads.values()), lambda: loads(payloads[record.content_hash])
        )
        if reason := withheld_for(tree):
            raise Refusal("artifact.withheld", f"The payload of artifact {record.id} is {reason}.")
        return tree


def _as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | ArtifactRecord | ContextPackage) else list(given)
