"""Serving one job on a worker: loading the host's flow, claiming the job, and running its code."""

import inspect
import threading
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import anyio
from attrs import frozen

from affidavit.actors.executors.worker_api import current_proxy, invocation, with_context
from affidavit.actors.mail import loop
from affidavit.actors.settings import system_time_us
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.containment import Cancelled, Containment, Error, Outcome
from affidavit.actors.usercode.entropy import Entropy
from affidavit.contracts.plans.admission import environment_problems
from affidavit.contracts.plans.plan import code_fingerprint
from affidavit.contracts.plans.program import Function, GrantedTool, Program, Role
from affidavit.contracts.plans.undoing import with_undos
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.converter import unstructure
from affidavit.contracts.values.jsontext import Json, loads
from affidavit.flows.loader import load_flow
from affidavit.flows.sources import source_digest
from affidavit.workers.connection import HostConnection
from affidavit.workers.context import JobSession, WorkerSite
from affidavit.workers.jobs import codec_for
from affidavit.workers.protocol import PROTOCOL, HostLink, WireCodec

_ADVICE = "Give the workers the host's code, or resume the run without an executor."


@frozen
class Code:
    program: Program
    codec: WireCodec


_loaded: dict[str, Code] = {}


_Work = tuple[Callable[[], Any], bool]
"""What to call, and whether it is async."""


def serve(data: bytes, link: HostLink) -> None:
    """Returns only once the job's own code has ended."""
    job_spec = loads(data)
    host = HostConnection(link, job_spec["lease_seconds"], writes=job_spec["writes"])
    try:
        code = code_for(job_spec)
        function = function_for(code, job_spec["function"]) if "function" in job_spec else None
    except Refusal as mismatch:
        return host.send("unfit", mismatch.message)
    try:
        if (grant := host.claim(unstructure(code.program.plan.environment))) is None:
            return
        outcome = anyio.run(
            _run, job_spec, code, function, host, grant, backend=job_spec["backend"]
        )
        if isinstance(outcome, Cancelled):
            outcome = (
                outcome.late.result() if outcome.late else Error(TimeoutError("it was stopped"))
            )
        tool = with_undos(code.program.tools[job_spec["step"]]).get(job_spec.get("tool"))
        packed = code.codec.pack_outcome(outcome, tool.tool.raises if tool else ())
    finally:
        host.close()
    host.end(packed)


async def _run(
    job_spec: Json, code: Code, function: Any, host: HostConnection, grant: Json
) -> Outcome:
    program, step, facts = code.program, job_spec["step"], grant["place"]
    entropy = Entropy(facts["seed"], step, (), system_time_us)
    host.take_draws = lambda: [[d.path, d.source, d.index] for d in entropy.take_unsent()]
    session = JobSession(
        host=host,
        codec=code.codec,
        entropy=entropy,
        containment=Containment(1),
        facts=facts,
        step=step,
        tools=with_undos(program.tools[step]),
        spreads_items=job_spec["spreads"],
        loop_thread=threading.get_ident(),
    )
    site, canceller = WorkerSite(session, 0, facts["path"]), Canceller()
    current_proxy.set(site)
    host.on_stop = partial(loop.from_thread(), canceller.cancel)
    if host.stopped:
        canceller.cancel()
    try:
        given = code.codec.unpack(grant["given"])
    except Refusal as unreadable:
        return Error(unreadable)
    if function is not None:
        mapped = with_context(function)
        work, is_async = partial(mapped, given), inspect.iscoroutinefunction(mapped)
        return await session.containment.run(work, canceller, is_async=is_async)
    if "tool" in job_spec:
        call, is_async = _tool_work(session.tools[job_spec["tool"]], given, site)
    else:
        call, is_async = _step_work(program.steps[step], given, site)
    return await session.containment.run(call, canceller, is_async=is_async)


def _step_work(function: Function, given: dict[str, Any], site: WorkerSite) -> _Work:
    contexts = {p.name: site.context() for p in function.parameters if p.role is Role.CONTEXT}
    return partial(function.call, **given, **contexts), function.is_async


def _tool_work(granted: GrantedTool, given: dict[str, Any], site: WorkerSite) -> _Work:
    tool, parameters = granted.tool, granted.tool.signature.parameters
    own = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    own.update(zip(parameters, granted.receiver, strict=False))
    work = invocation(tool, {**own, **given}, site.context())
    return partial(_gathered, work) if tool.streams else work, tool.function.is_async


async def _gathered(stream: Callable[[], AsyncIterator[Any]]) -> list[Any]:
    return [chunk async for chunk in stream()]


def code_for(job_spec: Json) -> Code:
    """Refuses unless the plan is the host's, down to the source of each step, tool and check."""
    if job_spec["protocol"] != PROTOCOL:
        raise _mismatch("it has another version of Affidavit")
    key = repr([job_spec[name] for name in ("fingerprint", "targets")])
    if key not in _loaded:
        _loaded[key] = _load(job_spec)
    return _loaded[key]


def function_for(code: Code, wanted: Json) -> Any:
    function = code.codec.named(wanted["name"])
    if function is None or source_digest(function) != wanted["source"]:
        raise _mismatch(f"its {wanted['name'][1]} is missing, or differs from another worker's")
    return function


def _load(job_spec: Json) -> Code:
    name, faults = job_spec["flow"], []
    for target in job_spec["targets"]:
        try:
            program = load_flow(target).program()
        except Refusal as refusal:
            faults.append((refusal.code == "flow.not_found", refusal.message.rstrip(".")))
            continue
        manifest = program.plan.manifest
        if code_fingerprint(manifest) != job_spec["fingerprint"]:
            faults.append((False, f"the code of flow {name!r} in {target} is not the host's"))
        elif problems := list(environment_problems(manifest, program.plan.environment)):
            faults.append((False, problems[0].message.rstrip(".")))
        else:
            return Code(program, codec_for(program))
    why = min(faults)[1] if faults else f"flow {name!r} is in no file"
    raise _mismatch(f"{why}. A remote flow must be a variable at the top level of its module")


def _mismatch(why: str) -> Refusal:
    return Refusal("worker.mismatch", f"A worker can't run this, because {why}. {_ADVICE}")
